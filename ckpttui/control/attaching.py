"""Gets the helper into the members of a transition, before its first step."""

from collections.abc import Callable
from contextlib import ExitStack

from msgspec.structs import replace

from ckpttui.control.checks import guarding, risky
from ckpttui.control.helper_session import HelperSession
from ckpttui.driver import Driver
from ckpttui.errors import HelperHindered, HelperUnavailable, StepFailed
from ckpttui.model import Process, Snapshot, Step
from ckpttui.model.events import Check, Event, Move, Notice, Plan, Request, Verdict


def attach_members(
    request: Request,
    plan: Plan,
    driver: Driver,
    snapshot: Snapshot,
    cleanup: ExitStack,
    emit: Callable[[Event], None],
) -> dict[int, HelperSession]:
    """Returns a session for each pid that has the helper.

    An obstacle that shows only now gets the verdict that the plan would have given it.
    """

    def apply_verdict(check: Check) -> None:
        if check.verdict is Verdict.REFUSE and not (request.force and check.forceable):
            raise StepFailed(check.text)
        if not any(each.name == check.name and each.pid == check.pid for each in foreseen):
            emit(Notice(f"warning: {check.text}", check=replace(check, verdict=Verdict.WARN)))

    foreseen = [check for check in plan.checks if check.verdict is Verdict.WARN]
    helpers = {}
    for member in filter(lambda each: _gets_helper(each, request, plan), plan.members):
        assert member.target, "the plan admits no member without a service thread"
        freezing = guarding.ends_frozen(member, request, plan.moves)
        try:
            helper = HelperSession(member.target, driver, request.trace)
        except (HelperUnavailable, OSError) as error:  # neither may stand in the way of a thaw
            temporary = isinstance(error, HelperHindered | OSError)
            if member.helper.parking and member.helper.parking.is_pending:
                pending = f"An unlock would park {member.pid}, and its helper cannot be reached"
                raise StepFailed(f"{pending}: {error}. Try again") from None
            if temporary and request.guard and Move(member.pid, Step.CHECKPOINT) in plan.moves:
                unguarded = f"{member.pid} cannot be guarded just now"
                check = risky(guarding.GUARD, unguarded, f"The cause: {error}", member.pid)
                apply_verdict(replace(check, forceable=not request.wake))
                continue
            for check in guarding.without_helper(member, request, plan.moves, str(error)):
                apply_verdict(check)
            continue
        cleanup.callback(helper.close)
        helpers[member.pid] = helper
        if request.boost or request.keep_image or request.disk:
            helper.boost(request.keep_image, snapshot.gpus_of(member))
        pausing = any(move.pid == member.pid and move.step.pauses for move in plan.moves)
        if request.guard and (obstacle := helper.switch_guard(on=True)) and freezing:
            apply_verdict(guarding.unguarded(member, request, obstacle))
        elif not request.guard and pausing and Move(member.pid, Step.PARK) not in plan.moves:
            helper.switch_guard(on=False)
    return helpers


def _gets_helper(member: Process, request: Request, plan: Plan) -> bool:
    if member.traits and member.traits.helper_obstacle:
        return False  # the plan has said so
    if member.helper.parking and member.helper.parking.is_pending:
        return True  # opening a session calls that park off
    moving = any(move.pid == member.pid and move.step is not Step.UNLOCK for move in plan.moves)
    # A helper that is already loaded needs a session too, to learn what is switched off.
    has_one = member.helper.boosted or member.helper.guarded or member.image.span
    return bool(has_one and moving) or guarding.wants_helper(member, request, plan.moves)
