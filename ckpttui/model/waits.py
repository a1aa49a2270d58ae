"""Which frozen processes are due to come back, and what is in their way. Pure."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from ckpttui.model.gpu import ComputeMode, Gpu
from ckpttui.model.identity import ProcessId
from ckpttui.model.process import Process
from ckpttui.model.snapshot import Snapshot
from ckpttui.model.states import State
from ckpttui.model.wake import Reservation
from ckpttui.support.text import MIB, duration, size

# A restore succeeded with 6 MiB more than the footprint free, and failed with 2 MiB less.
GPU_MARGIN = 8 * MIB
_HOLDERS_NAMED = 3

Room = dict[str, int]  # bytes, by a GPU's UUID


class Due(Struct, frozen=True):
    """Processes that are to come back together, as soon as there is room."""

    members: tuple[Process, ...]
    reason: str
    owner: ProcessId  # the process that will thaw them
    since: float  # in seconds since boot
    by_hand: bool = False  # somebody asked for it just now, as with `thaw --wait`

    @property
    def ids(self) -> tuple[ProcessId, ...]:
        return tuple(member.id for member in self.members)


def find_due(snapshot: Snapshot) -> list[Due]:
    """By a wake rule or by a queued thaw, whoever owns it. Those that were due first come first."""
    now, due = snapshot.uptime or 0.0, []
    groups: dict[tuple[ProcessId, ProcessId | None], list[Process]] = defaultdict(list)
    queued: dict[ProcessId, list[Process]] = defaultdict(list)
    for process in snapshot.processes:
        rule, pending = process.ledger.wake, process.ledger.pending
        if process.state is State.RUNNING:
            continue
        if pending and pending.needs_room:
            queued[pending.runner].append(process)
        elif rule and rule.owner:
            groups[rule.owner, process.id if rule.shared else None].append(process)
    for runner, members in queued.items():
        pending = members[0].ledger.pending
        assert pending
        since = now - (snapshot.taken_at - pending.since)
        reason = f"{pending.operator} asked for {members[0].pid}"
        due.append(Due(tuple(members), reason, runner, since, pending.by_hand))
    for (owner, _), members in groups.items():
        if occasions := [found for each in members if (found := occasion(each, now))]:
            since, reason = min(occasions)
            due.append(Due(tuple(members), reason, owner, since))
    return sorted(due, key=lambda each: each.since)


def occasion(process: Process, now: float) -> tuple[float, str] | None:
    """Since when and why the process's own wake rule holds, if it does."""
    if not (rule := process.ledger.wake):
        return None
    if process.state is State.LOCKED and not process.ledger.in_transition:
        return now, f"{process.pid} was left locked"
    if rule.on_work and process.waiting:
        return now - (process.waiting_seconds or 0), f"{process.pid} had work"
    if rule.due_at is not None and rule.due_at <= now:
        frozen_for = f"it was frozen for {duration(rule.seconds)}" if rule.seconds else None
        return rule.due_at, frozen_for or "the process that was to wake it was told to end"
    if rule.borrower and rule.borrower not in process.ledger.loans:
        return now, f"{rule.borrower.pid}, which had borrowed the GPU, ended"
    return None


def room_needed(members: Iterable[Process], snapshot: Snapshot, margin: int = GPU_MARGIN) -> Room:
    """Where nothing records a process's GPU, it needs room on each that it may be on."""
    needs: Counter[str] = Counter()
    for process in members:
        if process.state is State.LOCKED or not process.image_bytes:
            continue
        footprint = () if process.parked else process.image.footprint
        known = {share.gpu_uuid: share.bytes for share in footprint}
        for gpu in snapshot.gpus_of(process):
            need = (known.get(gpu.uuid) or process.image_bytes) + margin
            needs[gpu.uuid] += share_of(gpu, need)
    return dict(needs)


def taken_so_far(restoring: Iterable[Process], gpu: Gpu) -> int:
    """What these restores have allocated, which NVML names no holder for until each is over.

    Memory that had no holder before they began is somebody else's.
    """
    records = filter(None, (each.ledger.record for each in restoring))
    before = [count for x in records for uuid, count in x.unlisted_before if uuid == gpu.uuid]
    return max(0, gpu.unlisted_bytes - min(before)) if before else 0


def share_of(gpu: Gpu, count: int) -> int:
    """On a GPU that allows one context, a process takes all the room however small it is."""
    return max(count, gpu.total_bytes or 0) if gpu.compute_mode is ComputeMode.EXCLUSIVE else count


def free_room(snapshot: Snapshot) -> Room:
    """What is free on each GPU. Memory that no process is listed for may be a restore's."""
    free = {}
    for gpu in snapshot.gpus:
        if gpu.unified:
            free[gpu.uuid] = snapshot.memory_available_bytes or 0
        elif gpu.compute_mode is ComputeMode.EXCLUSIVE:
            free[gpu.uuid] = 0 if gpu.shares else gpu.total_bytes or 0
        else:
            free[gpu.uuid] = gpu.free_bytes or 0
    return free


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


def in_the_way(members: Sequence[Process], snapshot: Snapshot, free: Room) -> str | None:
    """What keeps these processes from coming back now. It holds no figure that goes out of date."""
    for member in members:
        if member.is_stopped:
            return f"{member.pid} is stopped"
    need = room_needed(members, snapshot)
    if reservation := reservation_against(members, need, snapshot):
        return describe_reservation(reservation)
    for gpu in (each for each in snapshot.gpus if need.get(each.uuid, 0) > free[each.uuid]):
        return never_fits(gpu, need[gpu.uuid]) or no_room(gpu, snapshot)
    return None


def describe_reservation(reservation: Reservation) -> str:
    if reservation.loan:
        return f"The GPU is lent until {reservation.process.pid} ends"
    return f"The room on the GPU is being made for {reservation.process.pid}"


def never_fits(gpu: Gpu, need: int) -> str | None:
    if not gpu.total_bytes or need <= gpu.total_bytes:
        return None
    return (
        f"It can never fit: it needs {size(need)}, and GPU {gpu.index} has {size(gpu.total_bytes)}"
    )


def no_room(gpu: Gpu, snapshot: Snapshot, ignoring: Iterable[int] = ()) -> str:
    """Names the largest holders, other than the pids in `ignoring`."""
    ignored = set(ignoring)
    shares = [x for x in (*(gpu.shares or ()), *gpu.other_shares) if x.pid not in ignored]
    shares.sort(key=lambda share: -(share.bytes or 0))
    holders = [
        process.label if (process := snapshot.process(share.pid)) else str(share.pid)
        for share in shares[:_HOLDERS_NAMED]
    ]
    if more := shares[_HOLDERS_NAMED:]:
        holders.append(f"{len(more)} more")
    held = f", which is held by {', '.join(holders)}" if holders else ""
    return f"There is no room on GPU {gpu.index}{held}"


def why_waiting(process: Process, snapshot: Snapshot) -> str | None:
    """For whoever looks at a process that has work, or is due: why it does not run yet."""
    entry = process.ledger
    if process.sharing and process.sharing.waits_for:
        return process.sharing.waits_for
    if process.state is State.RUNNING and process.room_request:
        return "Room is being made for it on the GPU"
    if process.state is State.RUNNING or entry.in_transition:
        return None
    if any(each.process == process.id and not each.loan for each in snapshot.reservations):
        return "Room is being made for it on the GPU"
    if entry.pending or occasion(process, snapshot.uptime or 0):
        found = in_the_way([process], snapshot, free_room(snapshot))
        return found or (entry.pending.reason if entry.pending else None)
    if not process.waiting:
        return None
    if entry.wake:
        return f"It {entry.wake.outlook(snapshot.uptime)}"
    return f"Nothing will thaw it by itself. Run: ckpttui thaw {process.pid}"
