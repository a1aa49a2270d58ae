"""NVIDIA's `cuda-checkpoint` flags. Any failure is one line on stderr, and exit 1."""

import click

from ckpttui import text
from ckpttui.cli import common
from ckpttui.errors import CkpttuiError
from ckpttui.events import DEFAULT_LOCK_TIMEOUT, Outcome, Request
from ckpttui.model import Goal, Process, State, Step


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--get-state", is_flag=True, help="Print the process's state.")
@click.option("--get-restore-tid", is_flag=True, help="Print its service thread's id.")
@click.option("--action", type=click.Choice([step.value for step in Step]), help="Take one step.")
@click.option("--toggle", is_flag=True, help="Freeze it if it runs, else thaw it.")
@click.option("--pid", "-p", type=common.PID, required=True, help="The process.")
@click.option(
    "--timeout",
    "-t",
    metavar="MS",
    type=click.IntRange(0, 0xFFFFFFFF),
    default=0,
    help="How long a lock waits for GPU work. 0 or none means 10000.",
)
@click.option(
    "--device-map",
    "-d",
    metavar="OLD=NEW,...",
    callback=common.parsed_by(text.parse_device_map),
    help="Restore onto other GPUs.",
)
@click.option("--readonly", is_flag=True, hidden=True)
@common.driver_option
@common.pass_globals
def _cuda_checkpoint(
    options: common.Globals,
    get_state: bool,
    get_restore_tid: bool,
    action: str | None,
    toggle: bool,
    pid: int,
    timeout: int,
    device_map: tuple[tuple[str, str], ...] | None,
    readonly: bool,
) -> None:
    """ckpttui in place of NVIDIA's cuda-checkpoint, with the checks that prevent a loss."""
    if get_state + get_restore_tid + toggle + bool(action) != 1:
        raise CkpttuiError("Give one of --get-state, --get-restore-tid, --action and --toggle")
    if get_restore_tid:
        return common.say(str(_service_tid(pid)))
    if get_state:
        return common.say(_state(options, pid))
    options.readonly = readonly
    options.require_writable()

    from ckpttui.control.client import Transition
    from ckpttui.measure.transfer import Transfer

    if action is None:
        action = Goal.FREEZE if _state(options, pid) is State.RUNNING else Goal.THAW
    request = Request(
        Goal(action),
        (pid,),
        lock_timeout=timeout / 1000 or DEFAULT_LOCK_TIMEOUT,
        device_map=device_map or (),
        route=options.route,
        allow_traced=True,
    )
    transfer = Transfer.of(Transition(request).events())
    if not transfer.finished or transfer.finished.outcome is not Outcome.DONE:
        raise CkpttuiError(". ".join(transfer.reasons()))
    return None


def run_as_cuda_checkpoint(arguments: list[str]) -> int:
    try:
        _cuda_checkpoint.main(arguments, prog_name="cuda-checkpoint", standalone_mode=False)
    except click.ClickException as error:
        common.tell(f"ckpttui: {' '.join(error.format_message().split())}")
    except (CkpttuiError, OSError, click.Abort) as error:
        common.tell(f"ckpttui: {error or 'interrupted'}")
    else:
        return common.DONE
    return common.FAILED


def _service_tid(pid: int) -> int:
    """From /proc alone: CRIU asks this of every process that it dumps, stopped or not."""
    from ckpttui.host.discovery import read_threads

    try:
        tid = read_threads(pid).service_tid
    except OSError:
        raise CkpttuiError(f"There is no process {pid}") from None
    if tid is None:
        raise CkpttuiError(f"{pid} has no service thread, so it does not use CUDA")
    return tid


def _state(options: common.Globals, pid: int) -> State:
    from ckpttui.monitor import Focus

    process: Process | None = options.monitor().snapshot(Focus((pid,))).process(pid)
    if process is None:
        raise CkpttuiError(f"There is no CUDA process {pid}. See `ckpttui list`")
    if process.state is None:
        raise CkpttuiError(f"The state of {pid} is unknown: {process.problem}")
    return process.state
