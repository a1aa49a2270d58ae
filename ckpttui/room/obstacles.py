"""Says what keeps a process from coming back to the GPU. Pure."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ckpttui.model import Gpu, Process, Reservation, Share, Snapshot, State
from ckpttui.model.waits import occasion
from ckpttui.room.account import Account, needed
from ckpttui.support import labels
from ckpttui.support.command_line import shorten
from ckpttui.support.text import size

_HOLDERS_NAMED = 3
_LABELLED_PID = re.compile(r"([0-9]{1,10}) \(")


class Obstacle(NamedTuple):
    cause: str
    holders: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        return self.cause + (f", which is held by {', '.join(self.holders)}" * bool(self.holders))


def reservation_against(
    members: Sequence[Process], gpu_uuids: Iterable[str], snapshot: Snapshot
) -> Reservation | None:
    """One that keeps a waiting thaw of these processes off those GPUs. A loan comes first."""
    ours = {pid for each in members for pid in (each.pid, *each.ancestors)}
    relevant = [x for x in snapshot.reservations if not set(x.gpu_uuids).isdisjoint(gpu_uuids)]
    # A sharer that reserves room for several processes has found that they fit together.
    granted = any(each.ready and not each.loan and each.process.pid in ours for each in relevant)
    against = (x for x in relevant if x.process.pid not in ours and (x.loan or not granted))
    return max(against, key=lambda each: each.loan, default=None)


def in_the_way(
    members: Sequence[Process], snapshot: Snapshot, account: Account | None = None
) -> Obstacle | None:
    """What keeps these processes from coming back now. It holds no figure that goes out of date."""
    for member in members:
        if member.is_stopped:
            return Obstacle(f"{member.pid} is stopped")
    need = needed(members, snapshot)
    if reservation := reservation_against(members, need, snapshot):
        return Obstacle(describe_reservation(reservation))
    if gpu := (account or Account(snapshot)).short_gpu(need):
        return no_room(gpu, need[gpu.uuid], snapshot)
    return None


def describe_reservation(reservation: Reservation) -> str:
    if reservation.loan:
        return f"The GPU is lent until {reservation.process.pid} ends"
    return f"The room on the GPU is being made for {reservation.process.pid}"


def no_room(gpu: Gpu, need: int, snapshot: Snapshot, ignoring: Iterable[int] = ()) -> Obstacle:
    """Names the largest holders, other than the pids in `ignoring`."""
    if gpu.total_bytes and need > gpu.total_bytes:
        has = f"GPU {gpu.index} has {size(gpu.total_bytes)}"
        return Obstacle(f"It can never fit: it needs {size(need)}, and {has}")
    named, more = largest_holders(gpu, ignoring)
    holders = [holder_label(share.pid, snapshot) for share in named]
    if more:
        holders.append(f"{len(more)} more")
    return Obstacle(f"There is no room on GPU {gpu.index}", tuple(holders))


def largest_holders(gpu: Gpu, ignoring: Iterable[int]) -> tuple[list[Share], list[Share]]:
    """The few that a message names, the largest first, and the rest."""
    ignored = set(ignoring)
    shares = [x for x in (*(gpu.shares or ()), *gpu.other_shares) if x.pid not in ignored]
    shares.sort(key=lambda share: -(share.bytes or 0))
    return shares[:_HOLDERS_NAMED], shares[_HOLDERS_NAMED:]


def holder_label(pid: int, snapshot: Snapshot) -> str:
    if (process := snapshot.process(pid)) and process.shares:
        return process.label
    name = snapshot.holder_names.get(pid)
    return f"{pid} ({shorten(name, 30)})" if name else str(pid)


def with_pids_only(reason: str, snapshot: Snapshot) -> str:
    """For what every user can read."""
    return labels.without_names(reason, _labels_of(_labelled_pids(reason), snapshot))


def with_own_names_only(reason: str, snapshot: Snapshot, uid: int | None) -> str:
    """For one user to read. Only the processes of that user keep their names."""
    own = {each.pid for each in snapshot.processes if uid is not None and each.uid == uid}
    return labels.without_labels(reason, _labels_of(_labelled_pids(reason) - own, snapshot))


def _labelled_pids(reason: str) -> set[int]:
    return set(map(int, _LABELLED_PID.findall(reason)))


def _labels_of(pids: Iterable[int], snapshot: Snapshot) -> Iterator[str]:
    for pid in pids:
        yield holder_label(pid, snapshot)
        if process := snapshot.process(pid):
            yield from process.labels


def _with_labels(reason: str, snapshot: Snapshot) -> str:
    """Each reader adds the names that it may see."""
    reason = with_pids_only(reason, snapshot)
    known = {pid: snapshot.process(pid) for pid in labels.bare_pids(reason)}
    names = {pid: x.labels[-1] if x else holder_label(pid, snapshot) for pid, x in known.items()}
    return labels.with_names(reason, names)


def why_waiting(process: Process, snapshot: Snapshot) -> str | None:
    """For whoever looks at a process that has work, or is due: why it does not run yet."""
    entry, sharing = process.ledger, process.sharing
    if sharing and sharing.sharer_is_stopped and process.waiting and not entry.in_transition:
        return f"Its sharer is stopped. Continue it: kill -CONT {sharing.sharer.pid}"
    if sharing and sharing.waits_for:
        return _with_labels(sharing.waits_for, snapshot)
    if process.state is State.RUNNING and process.room_request:
        return "It has asked its sharer for room"
    if process.state is State.RUNNING or entry.in_transition:
        return None
    if entry.pending or occasion(process, snapshot.uptime or 0):
        if found := in_the_way([process], snapshot):
            return found.text
        return entry.pending.reason if entry.pending else None
    if not process.waiting:
        return None
    if entry.wake:
        return f"It {entry.wake.outlook(snapshot.uptime)}"
    return f"Nothing will thaw it by itself. Run: ckpttui thaw {process.pid}"
