"""The commands. Each is imported only when it is called, which keeps the others quick."""

import os
import sys

_COMPATIBLE_FLAGS = ("--get-state", "--get-restore-tid", "--action", "--toggle", "--pid", "-p")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if stream and hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    arguments = sys.argv[1:]
    flags = {word.partition("=")[0] for word in arguments}
    as_nvidias = os.path.basename(sys.argv[0]) == "cuda-checkpoint" or (
        not flags.isdisjoint(_COMPATIBLE_FLAGS)
        and arguments[0].startswith("-")
        and "run" not in flags
    )
    if as_nvidias:
        from ckpttui.cli.compat import run_as_cuda_checkpoint

        sys.exit(run_as_cuda_checkpoint(arguments))

    from ckpttui.cli.root import root

    root(prog_name="ckpttui")
