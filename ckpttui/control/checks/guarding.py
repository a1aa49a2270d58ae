"""Which members get the helper, and what it means for one that cannot be guarded. Pure."""

from collections.abc import Iterator

from ckpttui.control.checks import refuse, risky, warn
from ckpttui.model import AWAY, Goal, Process, State, Step
from ckpttui.model.events import Check, Move, Request, Verdict

GUARD, BOOST = "guard", "boost"


def stays_frozen(member: Process, request: Request) -> bool:
    """Whether a freeze or a swap asks to freeze this member, which is frozen already."""
    freezes = request.goal in (Goal.FREEZE, Goal.PARK, Goal.SWAP)
    return freezes and member.state is State.CHECKPOINTED and request.destination(member) in AWAY


def ends_frozen(member: Process, request: Request, moves: tuple[Move, ...]) -> bool:
    return stays_frozen(member, request) or Move(member.pid, Step.CHECKPOINT) in moves


def wants_helper(member: Process, request: Request, moves: tuple[Move, ...]) -> bool:
    """Whether to load the helper. A lock needs it too, since a checkpoint usually follows."""
    if any(move.pid == member.pid and move.step is not Step.UNLOCK for move in moves):
        return bool(request.guard or request.boost or request.trace or request.disk)
    return bool(request.guard or request.disk) and ends_frozen(member, request, moves)


def check_helper(member: Process, request: Request, moves: tuple[Move, ...]) -> Iterator[Check]:
    pid, wanted = member.pid, wants_helper(member, request, moves)
    obstacle = member.traits.helper_obstacle if member.traits and wanted else None
    if obstacle:
        yield from without_helper(member, request, moves, obstacle)
    elif ends_frozen(member, request, moves) and not request.guard:
        if member.state is not State.CHECKPOINTED or not member.helper.guarded:
            yield _guard_switched_off(member, request)
    elif ends_frozen(member, request, moves) and member.helper.guard_obstacle:
        yield unguarded(member, request, member.helper.guard_obstacle)
    elif wanted:
        jobs = {
            GUARD: request.guard and not member.helper.guard_obstacle,
            BOOST: request.boost,
        }
        named = " and ".join(job for job, on in jobs.items() if on) or "tracing"
        if member.helper.guarded or member.helper.boosted:
            yield Check(BOOST, Verdict.PASS, f"{pid} has the helper already: {named}", pid=pid)
        else:
            loading = f"The helper will be loaded into {pid}, and stay: {named}"
            yield Check(BOOST, Verdict.PASS, loading, pid=pid)


def without_helper(
    member: Process, request: Request, moves: tuple[Move, ...], obstacle: str
) -> Iterator[Check]:
    copies = any(move.pid == member.pid and move.step.moves_bytes for move in moves)
    if ends_frozen(member, request, moves) and not member.helper.guarded:
        yield (
            unguarded(member, request, obstacle)
            if request.guard
            else _guard_switched_off(member, request)
        )
    if copies and (request.boost or request.trace):
        yield warn(
            BOOST, f"No boost for {member.pid}: {obstacle}", "Using the stock path", member.pid
        )


def unguarded(member: Process, request: Request, why: str) -> Check:
    """Judges a process that should be guarded while frozen, but cannot be."""
    pid = member.pid
    message = f"{pid} cannot be guarded, so {_danger(member)}"
    cause = why[:1].upper() + why[1:]
    if request.wake:  # only the guard can say that a frozen process has work
        return refuse(GUARD, f"--wake needs the guard, and {pid} cannot have it", cause, pid)
    # Refusing would not help one that is frozen already. CRIU holds every thread of a process
    # that it traces, so that one makes no call while it is frozen.
    if member.state is State.CHECKPOINTED or member.tracer_pid:
        return warn(GUARD, message, cause, pid)
    anyway = "--force" if member.usage.dies_unguarded else "--no-guard"
    return risky(GUARD, message, f"{cause}. To freeze it all the same, use {anyway}", pid)


def _guard_switched_off(member: Process, request: Request) -> Check:
    message = f"{member.pid} is not guarded, so {_danger(member)}"
    certain = member.usage.dies_unguarded and member.state is not State.CHECKPOINTED
    remedy = "The guard is switched off. Leave out --no-guard"
    if request.wake:
        return unguarded(member, request, remedy)
    return (risky if certain else warn)(GUARD, message, remedy, member.pid)


def _danger(member: Process) -> str:
    if member.usage.dies_unguarded:
        return "a freeze kills it: JAX and XLA query the GPU every 5 s"
    return "a CUDA query or synchronisation while frozen kills it"
