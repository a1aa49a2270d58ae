"""Prepares and releases host memory for a later freeze. Neither takes a driver step."""

from collections.abc import Callable, Iterator
from contextlib import closing

from ckpttui.control import checks
from ckpttui.control.checks import host_memory
from ckpttui.control.helper_session import HelperSession
from ckpttui.control.reporting import Reporter
from ckpttui.driver import Driver
from ckpttui.errors import CkpttuiError, DriverError, HelperUnavailable
from ckpttui.helper.status import Option
from ckpttui.model import AWAY, Goal, Process, Snapshot
from ckpttui.model.events import (
    Check,
    Event,
    Finished,
    Notice,
    Outcome,
    Plan,
    Request,
    Standing,
    Task,
    Verdict,
)
from ckpttui.records.host import Host


def check(request: Request, members: list[Process], snapshot: Snapshot) -> Iterator[Check]:
    """Checks a prepare or a release. Pure."""
    if request.goal is Goal.RELEASE:
        for pid in (each.pid for each in members if each.parked_bytes):
            kept = f"{pid} is parked, so its host copy is the only copy of its memory, and stays"
            yield checks.warn("state", kept, f"`ckpttui thaw {pid}` gives it back", pid)
        return
    for member in members:
        pid, obstacle = member.pid, member.traits and member.traits.helper_obstacle
        if member.state in AWAY:
            yield checks.refuse(
                "state",
                f"{pid} is {'parked' if member.parked else 'frozen'}, so it has its image",
                "Thaw it first",
                pid,
            )
        elif obstacle:
            yield checks.refuse(
                "boost", f"The helper cannot attach to {pid}: {obstacle}", None, pid
            )
        else:
            outcome = f"{pid} will have the helper, and RAM set aside for its image"
            yield Check("boost", Verdict.PASS, outcome, pid=pid)
    yield from host_memory.in_host_memory(members, snapshot)


def run(
    request: Request, plan: Plan, snapshot: Snapshot, host: Host, emit: Callable[[Event], None]
) -> Finished:
    standings = tuple(Standing(each.pid, each.state, each.state) for each in plan.members)
    reporter, driver = Reporter(host, emit, lambda *_: None), Driver(request.route)
    preparing = request.goal is Goal.PREPARE
    for member in plan.members:
        assert member.target, "the plan admits no member without a service thread"
        if not (
            preparing
            or member.helper.boosted
            or member.helper.spare_bytes
            or member.host_copy_bytes
        ):
            continue
        try:
            with closing(HelperSession(member.target, driver)) as helper:
                if preparing:
                    helper.boost(request.keep_image, snapshot.gpus_of(member))
                    if request.guard:
                        helper.switch_guard(on=True)
                    stage(member, helper, reporter, snapshot)
                else:
                    helper.stop_keeping_the_image()
                    release(member.pid, helper, emit)
                    if not member.parked_bytes:
                        helper.drop_copy()
        except (CkpttuiError, OSError) as error:
            words = str(error)
            if isinstance(error, HelperUnavailable):
                words = f"The helper cannot attach to {member.pid}: {error}"
            return Finished(Outcome.FAILED, standings, words)
    return Finished(Outcome.DONE, standings)


def stage(member: Process, helper: HelperSession, reporter: Reporter, snapshot: Snapshot) -> None:
    footprint = member.gpu_bytes or 0
    helper.drop_copy()  # the image takes its place in host memory
    if Option.PREPARE in helper.options and member.helper.spare_bytes < footprint:
        with reporter.step(member, Task.PREPARE, snapshot, helper, {}):
            helper.prepare(footprint)


def release(pid: int, helper: HelperSession, emit: Callable[[Event], None]) -> None:
    try:
        helper.release()
    except (DriverError, OSError) as error:
        emit(Notice(f"The image prepared for {pid} was not released: {error}"))
