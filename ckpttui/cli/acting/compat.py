"""NVIDIA's `cuda-checkpoint` flags. Any failure is one line on stderr, and exit 1.

CRIU reads stdout and stderr as one text and parses its start, so a question prints the answer
and nothing else. See docs/cuda-checkpoint.md.
"""

import os
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import click

from ckpttui.cli import common
from ckpttui.errors import CkpttuiError
from ckpttui.host import procfs
from ckpttui.host.discovery import read_threads
from ckpttui.model import DRIVER_STEPS, Goal, Route, State, Step, Target
from ckpttui.model.events import DEFAULT_LOCK_TIMEOUT, Outcome, Request
from ckpttui.support import log, text

if TYPE_CHECKING:
    from ckpttui.measure.timeline import Timeline

T = TypeVar("T")

_RETRY_INTERVAL = 0.2
_STATE_PATIENCE = DEFAULT_LOCK_TIMEOUT


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--get-state", is_flag=True, help="Print the process's state.")
@click.option("--get-restore-tid", is_flag=True, help="Print its service thread's id.")
@click.option(
    "--action", type=click.Choice([step.value for step in DRIVER_STEPS]), help="Take one step."
)
@click.option("--toggle", is_flag=True, help="Freeze it if it runs, else thaw it.")
@click.option(
    "--pid",
    "-p",
    "given",
    type=common.PID,
    required=True,
    multiple=True,
    help="The process, or its service thread. Repeat it for several, which move together.",
)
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
    multiple=True,
    callback=common.device_map_callback,
    help="Restore onto other GPUs. Or set CKPTTUI_DEVICE_MAP.",
)
@click.option("--wait", is_flag=True, help="Wait for room on the GPU. Or set CKPTTUI_WAIT=1.")
@click.option("--force", is_flag=True, help="Override refusals about risk. Or set CKPTTUI_FORCE=1.")
@common.guard_option
@common.boost_option
@click.option("--readonly", is_flag=True, hidden=True)
@common.driver_option
@common.pass_globals
def _cuda_checkpoint(
    options: common.Globals,
    get_state: bool,
    get_restore_tid: bool,
    action: str | None,
    toggle: bool,
    given: tuple[int, ...],
    timeout: int,
    device_map: tuple[tuple[str, str], ...] | None,
    wait: bool,
    force: bool,
    guard: bool | None,
    boost: bool | None,
    readonly: bool,
) -> None:
    """ckpttui in place of NVIDIA's cuda-checkpoint, with the checks that prevent a loss.

    `cuda-checkpoint --launch-job COMMAND...` starts a program in a job.
    """
    if get_state + get_restore_tid + toggle + bool(action) != 1:
        raise CkpttuiError("Give one of --get-state, --get-restore-tid, --action and --toggle")
    pids = tuple(map(_process_of, given))
    if get_restore_tid or get_state:
        # Nothing is printed unless every answer is known.
        for answer in [_state(options, pid) if get_state else _restore_tid(pid) for pid in pids]:
            common.print_out(str(answer))
        return None
    for named, pid in zip(given, pids, strict=True):
        if named != pid and named != _service_tid(pid):
            raise CkpttuiError(f"{named} is a thread of {pid}. Name the process")
    options.readonly = readonly
    options.require_writable()
    if action == Step.UNLOCK:
        return _unlock(Request(Goal.UNLOCK, pids, route=options.route, allow_traced=True))

    if action is None:
        running = {_state(options, pid) is State.RUNNING for pid in pids}
        if len(running) > 1:
            raise CkpttuiError("Some of these run and some do not. Toggle each kind on its own")
        action = Goal.FREEZE if running.pop() else Goal.THAW
    # CRIU passes no flags of ours, hence the variables. They are read only here: CRIU would take
    # a failed question to mean "no CUDA", and a failed unlock would leave the process locked.
    force = force or bool(_variable("CKPTTUI_FORCE", click.BOOL))
    wait = wait or bool(_variable("CKPTTUI_WAIT", click.BOOL))
    device_map = device_map or _variable("CKPTTUI_DEVICE_MAP", text.parse_device_map)
    request = Request(
        Goal(action),
        pids,
        lock_timeout=timeout / 1000 or DEFAULT_LOCK_TIMEOUT,
        wait=wait and action in (Goal.RESTORE, Goal.THAW),
        force=force,
        guard=options.config.guard if guard is None else guard,
        boost=options.config.boost if boost is None else boost,
        device_map=device_map or (),
        route=options.route,
        allow_traced=True,
    )
    # A toggle has started NVML to ask for the state, and that does not survive a fork.
    return _require_done(_perform(request, fork=not toggle))


def run_as_cuda_checkpoint(arguments: list[str], options: common.Globals) -> int:
    try:
        if arguments[:1] == ["--launch-job"]:
            from ckpttui.cli.acting.launch_job import launch_job

            launch_job(arguments[2:] if arguments[1:2] == ["--"] else arguments[1:])
        _cuda_checkpoint.main(
            arguments, prog_name="cuda-checkpoint", standalone_mode=False, obj=options
        )
    except click.ClickException as error:
        common.print_err(f"ckpttui: {' '.join(error.format_message().split())}")
    except (CkpttuiError, OSError, click.Abort) as error:
        common.print_err(f"ckpttui: {str(error) or 'interrupted'}")
    else:
        return common.DONE
    return common.FAILED


def _variable(name: str, parse: Callable[[str], T]) -> T | None:
    value = os.environ.get(name)
    try:
        return parse(value) if value else None
    except (ValueError, click.BadParameter) as error:
        raise CkpttuiError(f"{name}: {error}") from None


def _process_of(pid_or_tid: int) -> int:
    """CRIU names the service thread, not the process, when it asks for the state."""
    try:
        return procfs.status(pid_or_tid).number("Tgid") or pid_or_tid
    except (FileNotFoundError, ProcessLookupError):
        raise CkpttuiError(f"There is no process {pid_or_tid}. See `ckpttui list`") from None


def _service_tid(pid: int) -> int:
    """From /proc alone: CRIU asks this of every process that it dumps, stopped or not."""
    tid = read_threads(pid).service_tid
    if tid is None:
        raise CkpttuiError(f"{pid} has no service thread, so it does not use CUDA")
    return tid


def _restore_tid(pid: int) -> int:
    """A failure makes CRIU dump the process as a plain one, with no lock that could kill it."""
    tid = _service_tid(pid)
    if not read_threads(pid).event_tid and _has_no_gpu(pid, tid):
        raise CkpttuiError(f"{pid} has no GPU: it has not initialised CUDA, or failed to")
    return tid


def _has_no_gpu(pid: int, tid: int) -> bool:
    """In /proc, a frozen process that never made a context looks just the same."""
    from ckpttui.driver import Driver
    from ckpttui.host.holdings import read_holdings
    from ckpttui.monitor.wiring import open_host

    holdings = read_holdings(pid, open_host().device_prefix)
    if holdings.cuda_is_initialised is not False:
        return False
    target = Target(procfs.identify(pid), procfs.service_thread(pid, tid))
    if target.service.stopped:
        return holdings.helper_fd is None  # it cannot be asked, but a lock brings the helper
    return Driver(Route.AUTO).state(target, _STATE_PATIENCE) is State.RUNNING


def _state(options: common.Globals, pid: int) -> State:
    from ckpttui.model import Selection

    monitor, until = options.monitor(), time.monotonic() + _STATE_PATIENCE
    while process := monitor.snapshot(Selection((pid,))).process(pid):
        if process.state:
            return process.state.of_driver
        if not (process.service and process.service.busy) or time.monotonic() > until:
            raise CkpttuiError(f"The state of {pid} is unknown: {process.problem}")
        time.sleep(_RETRY_INTERVAL)
    raise CkpttuiError(f"There is no CUDA process {pid}. See `ckpttui list`")


def _unlock(request: Request) -> None:
    """CRIU kills the client of a lock that takes too long, and unlocks while that lock goes on."""
    from msgspec.structs import replace

    from ckpttui.control.checks import BUSY

    waited = False
    while True:
        timeline = _perform(request, fork=True)
        plan = timeline.plan
        if not (plan and any(check.name == BUSY for check in plan.refusals)):
            break
        waited = True
        request = replace(request, seen=request.seen or tuple(each.id for each in plan.members))
        time.sleep(_RETRY_INTERVAL)
    # If the lock timed out, the process runs already, which is what the caller wants.
    runs = plan and {each.state for each in plan.members} == {State.RUNNING}
    if not (waited and runs):
        _require_done(timeline)


def _perform(request: Request, fork: bool) -> "Timeline":
    from ckpttui.measure.timeline import Timeline
    from ckpttui.worker.client import WorkerClient

    worker = WorkerClient(request, fork=fork)

    def cancel_and_die(number: int, _frame: object) -> None:
        # A step that has begun goes on, so exit 1 would claim a failure that may not come.
        worker.stop_waiting()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, cancel_and_die)
    return Timeline.of(worker.events())


def _require_done(timeline: "Timeline") -> None:
    if timeline.finished and timeline.finished.outcome is Outcome.DONE:
        for warning in timeline.warnings("guard"):
            common.print_err(f"ckpttui: warning: {warning}")
        return
    reason = ". ".join(timeline.reasons())
    log.write(f"As cuda-checkpoint: {reason}")  # CRIU's own log keeps only the first 127 bytes
    raise CkpttuiError(reason)
