"""The commands. Each is imported only when it is called, which keeps the others quick."""

import gc
import os
import sys
import threading
from typing import TYPE_CHECKING

from ckpttui.cli.streams import Streams

if TYPE_CHECKING:
    from ckpttui.cli.common import Globals

_COMPATIBLE_FLAGS = ("--get-state", "--get-restore-tid", "--action", "--toggle", "--pid", "-p")
_HASTY = ("freeze", "park", "thaw", "swap")


def main() -> None:
    streams = Streams()
    threading.excepthook = _log_thread_error
    arguments = sys.argv[1:]
    try:
        if arguments[:1] in (["list"], []):
            # Most of the time until a list is shown goes to imports and to starting NVML.
            gc.disable()
            from ckpttui.host.nvml import warm_up

            warm_up()
        elif arguments and arguments[0] in _HASTY and "--demo" not in arguments:
            gc.disable()  # the worker waits for these imports, which make no garbage
            from ckpttui.worker.client import start_worker_early

            start_worker_early()
            gc.enable()
        from ckpttui.cli import common

        options = common.Globals()
        code = _run(arguments, options)
        if lost := streams.finish():
            # A reader that has left, such as `head`, has had all it wanted.
            if not isinstance(lost, BrokenPipeError):
                common.print_err(f"ckpttui: cannot write to standard output: {lost.strerror}")
            if options.output_is_the_result:
                code = code or common.FAILED
    except KeyboardInterrupt:
        code = 1
    except Exception as error:
        from ckpttui.support import log, text

        print(text.printable(log.unexpected(error)), file=sys.stderr)
        code = 1
    streams.finish()
    # Everything is closed by now. Taking the interpreter and NVML apart would only cost time.
    os._exit(code)


def _run(arguments: list[str], options: "Globals") -> int:
    if _has_nvidias_form(arguments):
        from ckpttui.cli.acting.compat import run_as_cuda_checkpoint

        return run_as_cuda_checkpoint(arguments, options)
    from ckpttui.cli.root import root

    try:
        root(arguments, prog_name="ckpttui", obj=options)
    except SystemExit as end:
        return int(end.code or 0)
    return 0


def _has_nvidias_form(arguments: list[str]) -> bool:
    if os.path.basename(sys.argv[0]) == "cuda-checkpoint" or arguments[:1] == ["--launch-job"]:
        return True
    flags = {word.partition("=")[0] for word in arguments}
    return (
        not flags.isdisjoint(_COMPATIBLE_FLAGS)
        and arguments[0].startswith("-")
        # What follows these two is another program's command line.
        and flags.isdisjoint(("run", "--"))
    )


def _log_thread_error(failure: threading.ExceptHookArgs) -> None:
    from ckpttui.support import log, text

    if isinstance(failure.exc_value, Exception):
        print(text.printable(log.unexpected(failure.exc_value)), file=sys.stderr)
