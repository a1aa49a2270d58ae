"""The arbiter's one function: from its state and an event to its next state and the effects."""

from msgspec.structs import replace

from ckpttui.arbiter import holders, members
from ckpttui.arbiter.events import Done, Effect, Event, Observed, SetReserve, Stopping, Thaw
from ckpttui.arbiter.round import Round
from ckpttui.arbiter.states import Arbiter, Member
from ckpttui.model import AWAY, Sharing
from ckpttui.room import obstacles
from ckpttui.room.account import Account, needed


def step(state: Arbiter, event: Event) -> tuple[Arbiter, list[Effect]]:
    """The caller publishes the new state's promises before it carries the effects out."""
    match event:
        case Observed():
            return _observe(state, event)
        case Done():
            return _conclude(state, event)
        case Stopping():
            return _thaw_what_fits(state, event)


def _observe(state: Arbiter, seen: Observed) -> tuple[Arbiter, list[Effect]]:
    effects: list[Effect] = []
    present = {}
    for identity, (process, terms) in seen.members.items():
        if not (member := state.members.get(identity)):
            earlier = seen.inherited.get(identity, Sharing(state.sharer))
            member = members.admit(process, terms, replace(earlier, sharer=state.sharer), seen.now)
        present[identity] = members.observe(member, process, terms, seen.snapshot, effects)
    dropped = (x.process for key, x in state.members.items() if key not in present)
    effects += (SetReserve(each, None) for each in dropped if each.helper.reserves)
    state = replace(state, members=holders.with_immovability(present, seen))
    if seen.is_stopping:
        silent = {key: _without_reason(each) for key, each in state.members.items()}
        return Arbiter(state.sharer, silent), effects
    return Round(state, seen, effects).decide(), effects


def _without_reason(member: Member) -> Member:
    return replace(member, sharing=replace(member.sharing, waits_for=None))


def _conclude(state: Arbiter, done: Done) -> tuple[Arbiter, list[Effect]]:
    effects: list[Effect] = []
    ids = {each.id for each in done.order.processes} & state.members.keys()
    if done.failure and done.failure.pids.isdisjoint(each.pid for each in ids):
        done = replace(done, failure=replace(done.failure, pids=frozenset()))
    changed = {each: members.conclude(state.members[each], done, effects) for each in ids}
    return replace(state, members={**state.members, **changed}), effects


def _thaw_what_fits(state: Arbiter, stopping: Stopping) -> tuple[Arbiter, list[Effect]]:
    snapshot, room, fitting = stopping.snapshot, Account(stopping.snapshot), []
    for process in sorted(stopping.sleepers, key=lambda each: not each.waiting):
        is_sound = process.state in AWAY and not process.alarm
        if is_sound and not obstacles.in_the_way([process], snapshot, room):
            fitting.append(process)
            room.promise(needed([process], snapshot))
    reason = "its sharer was stopping"
    order = Thaw(tuple(fitting), snapshot.uptime or 0.0, reason, keep_copy=False)
    ids = {each.id for each in fitting} & state.members.keys()
    changed = {each: members.returning(state.members[each], order, snapshot) for each in ids}
    return replace(state, members={**state.members, **changed}), [order] if fitting else []
