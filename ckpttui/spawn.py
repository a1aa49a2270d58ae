"""The command line for one of ckpttui's own helper processes."""

import sys
from pathlib import Path

# -P keeps the working directory off the path: under sudo it may be anybody's. The package's
# own parent goes last, for a checkout that was never installed.
_BOOTSTRAP = (
    "import runpy, sys; sys.path.append(sys.argv.pop(1)); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)


def python_module(module: str, *arguments: object) -> list[str]:
    parent = str(Path(__file__).parent.parent)
    return [sys.executable, "-P", "-c", _BOOTSTRAP, parent, module, *map(str, arguments)]
