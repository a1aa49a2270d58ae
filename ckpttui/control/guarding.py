"""Which members get the helper, and what it means for one that cannot be guarded. Pure."""

from collections.abc import Iterator

from ckpttui.control.checks import risky, warn
from ckpttui.model import Goal, Process, State, Step
from ckpttui.model.events import Check, Move, Request, Verdict

GUARD, BOOST = "guard", "boost"


def ends_frozen(member: Process, request: Request, moves: tuple[Move, ...]) -> bool:
    already = request.goal is Goal.FREEZE and member.state is State.CHECKPOINTED
    return already or Move(member.pid, Step.CHECKPOINT) in moves


def wants_helper(member: Process, request: Request, moves: tuple[Move, ...]) -> bool:
    """Whether to load it if it is not there. A lock counts, since a checkpoint comes next."""
    if any(move.pid == member.pid and move.step is not Step.UNLOCK for move in moves):
        return bool(request.guard or request.boost or request.trace or request.disk)
    return bool(request.guard or request.disk) and ends_frozen(member, request, moves)


def check_helper(member: Process, request: Request, moves: tuple[Move, ...]) -> Iterator[Check]:
    """At most one warning, however many things the same obstacle takes away."""
    pid, wanted = member.pid, wants_helper(member, request, moves)
    obstacle = member.traits.helper_obstacle if member.traits and wanted else None
    if obstacle:
        yield from without_helper(member, request, moves, obstacle)
    elif ends_frozen(member, request, moves) and not request.guard:
        if member.state is not State.CHECKPOINTED or not member.helper.guarded:
            yield unguarded(member, "the guard is switched off. Leave out --no-guard")
    elif ends_frozen(member, request, moves) and member.helper.guard_obstacle:
        yield unguarded(member, member.helper.guard_obstacle)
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
        yield unguarded(member, obstacle, stock_too=copies and request.boost)
    elif copies and (request.boost or request.trace):
        yield warn(
            BOOST, f"No boost for {member.pid}: {obstacle}", "Using the stock path", member.pid
        )


def unguarded(member: Process, why: str, stock_too: bool = False) -> Check:
    pid = member.pid
    lacks = f"{pid} is not guarded{' or boosted' * stock_too}"
    remedy = why[:1].upper() + why[1:]
    # Refusing would not help one that is frozen already.
    if member.usage.dies_unguarded and member.state is not State.CHECKPOINTED:
        certain = "JAX and XLA query the GPU every 5 s, which kills a frozen process"
        return risky(GUARD, f"{lacks}, and {certain}", remedy, pid)
    return warn(
        GUARD, f"{lacks}, so a CUDA query or synchronisation while frozen kills it", remedy, pid
    )
