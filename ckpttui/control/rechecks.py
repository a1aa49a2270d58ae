"""Checks again just before a step moves bytes, since the host changes after a plan is made."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from ckpttui.control.checks import room
from ckpttui.control.helper_session import HelperSession
from ckpttui.errors import StepFailed
from ckpttui.helper import library
from ckpttui.model import Process, Snapshot, Step
from ckpttui.model.events import Check, Move, Verdict


class Obstructed(StepFailed):
    """A restore did not begin, for a reason that may pass."""

    def __init__(self, message: str, check: Check) -> None:
        super().__init__(message)
        self.check = check


def still_ready(planned: Process, step: Step, snapshot: Snapshot) -> Process:
    """Returns the process as it is now. Raises `StepFailed` if it cannot take the step."""
    member = snapshot.process(planned.pid)
    if member is None or member.id != planned.id:
        raise StepFailed(f"{planned.pid} exited before its {step}")
    if member.state is not step.before:
        found = member.state or f"unknown ({member.problem})"
        raise StepFailed(f"The state of {planned.pid} changed to {found} before its {step}")
    return member


def refuse_on(checks: Iterable[Check], moves: list[Move]) -> None:
    for check in checks:
        if check.verdict is Verdict.REFUSE:
            step, pids = moves[0].step, ", ".join(str(move.pid) for move in moves)
            message = f"No {step} for {pids}: {check.text}"
            raise Obstructed(message, check) if step is Step.RESTORE else StepFailed(message)


def despite_force(
    members: list[Process],
    helpers: Mapping[int, HelperSession],
    snapshot: Snapshot,
    pairs: dict[str, str],
) -> list[Check]:
    """Refuses a forced restore that lacks room, if the helper cannot make it wait.

    With the helper on, --force asks for a restore that waits, and not for one that destroys the
    process.
    """
    if not any(_cannot_wait(each, helpers.get(each.pid), snapshot) for each in members):
        return []
    remedy = "The helper cannot make it wait. Use --wait, or add --no-guard --no-boost to go ahead"
    return [replace(check, remedy=remedy) for check in room.on_gpus(members, [], snapshot, pairs)]


def _cannot_wait(member: Process, helper: HelperSession | None, snapshot: Snapshot) -> bool:
    """Returns True only if both the free memory and the footprint are known exactly."""
    is_known = member.traits and library.can_wait_for_room(member.traits.libcuda_branch)
    # A trial has shown that the helper understands this libcuda's allocations.
    if helper and (is_known or (member.helper.parking and member.helper.parking.is_proven)):
        return False
    gpus = snapshot.gpus_of(member)
    measured = bool(gpus) and all(gpu.free_bytes is not None for gpu in gpus)
    return measured and not member.image_is_estimate
