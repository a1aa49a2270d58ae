"""The commands. Each is imported only when it is called, which keeps the others quick."""

import gc
import os
import sys
from contextlib import suppress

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

    if arguments[:1] == ["list"]:
        # Scripts poll this one, and most of its time goes to imports and to starting NVML.
        gc.disable()
        from ckpttui.host.nvml import warm_up

        warm_up()
    from ckpttui.cli.root import root

    try:
        root(prog_name="ckpttui")
    except SystemExit as end:
        # Everything is closed by now. Taking the interpreter and NVML apart would only cost time.
        with suppress(OSError):
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(int(end.code or 0))
        raise
