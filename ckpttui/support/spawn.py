"""The command line for running one of ckpttui's own modules as a program."""

import sys
from pathlib import Path

# `-c` puts the working directory first on the path, and under sudo that may be anybody's, so it
# is dropped before anything is imported. The package's own parent goes last, for a checkout
# that was never installed.
_BOOTSTRAP = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv.pop(1)]; import runpy; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)


def python_module(module: str, *arguments: object) -> list[str]:
    parent = str(Path(__file__).parents[2])
    return [sys.executable, "-c", _BOOTSTRAP, parent, module, *map(str, arguments)]
