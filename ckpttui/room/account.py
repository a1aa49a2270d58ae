"""Counts the room on each GPU: what is free, promised and coming. Pure. Every margin is here."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from ckpttui.model import Gpu, Process, ProcessId, Snapshot, State, Step
from ckpttui.model.demand import RoomRequest
from ckpttui.model.gpu import CHECKPOINT_ROOM, ComputeMode
from ckpttui.model.gpu import LEAST_FREE as LEAST_FREE
from ckpttui.room.budget import HOST_RESERVE
from ckpttui.support.text import MIB

Room = Mapping[str, int]  # bytes, by a GPU's UUID

# A restore succeeded with 6 MiB more than the footprint free, and failed with 2 MiB less.
THAW_MARGIN = 8 * MIB
FIRST_PARK_ROOM = 36 * MIB  # for the trial on scratch memory. A later park needs none
# A parked process is checkpointed with a placeholder mapped at its parked addresses. Its helper
# takes the large one if the GPU has room to spare at the lock.
_SMALL_PLACEHOLDER, _LARGE_PLACEHOLDER = 2 * MIB, 32 * MIB
_MOST_MARGIN = 768 * MIB
_CONTEXT_BYTES = 640 * MIB  # one takes up to 0.6 GiB on the largest cards
_FIRST_EXTRA = 8 * MIB
# A freeze leaves `HOST_RESERVE` free. The thaw asks for less, so that it passes afterwards.
_UNIFIED_RESERVE = HOST_RESERVE // 2


def is_divisible(gpu: Gpu) -> bool:
    """Whether processes divide its own memory among them, so that one can give another a part."""
    return not gpu.unified and gpu.compute_mode is not ComputeMode.EXCLUSIVE


def is_known(gpu: Gpu) -> bool:
    return gpu.identified and None not in (gpu.free_bytes, gpu.used_bytes, gpu.shares)


def margin(gpu: Gpu) -> int:
    """What a sharer keeps free where it can, for what a process takes without asking."""
    return max(LEAST_FREE, min(_MOST_MARGIN, (gpu.total_bytes or 0) // 64))


def free_bytes(gpu: Gpu, snapshot: Snapshot) -> int | None:
    if gpu.unified and snapshot.memory_available_bytes is not None:
        return max(0, snapshot.memory_available_bytes - _UNIFIED_RESERVE)
    return gpu.free_bytes


def checkpoint_bytes(process: Process, gpu: Gpu, placeholder: int = _SMALL_PLACEHOLDER) -> int:
    """What has to be free for its checkpoint, beside its own reserve."""
    placeholder = placeholder if process.parked_bytes else 0
    return CHECKPOINT_ROOM + placeholder - process.reserve_bytes(gpu.uuid)


def largest_placeholder(process: Process) -> Room:
    return dict.fromkeys(process.gpu_uuids, _LARGE_PLACEHOLDER) if process.parked_bytes else {}


def lacks_checkpoint_room(process: Process, gpu: Gpu) -> bool:
    return gpu.free_bytes is not None and gpu.free_bytes < checkpoint_bytes(process, gpu)


def can_checkpoint(process: Process, snapshot: Snapshot) -> bool:
    return not any(lacks_checkpoint_room(process, gpu) for gpu in snapshot.gpus_of(process))


def held(process: Process, snapshot: Snapshot) -> Room:
    """The room that it takes up now."""
    return {
        gpu.uuid: _taken_by(share.bytes or 0, gpu)
        for share in process.shares or ()
        if (gpu := snapshot.gpu(share.gpu_uuid)) and not gpu.unified
    }


def needed(members: Iterable[Process], snapshot: Snapshot) -> Room:
    """The room that their thaw takes. One whose GPU is not recorded needs it on every one."""
    needs: Counter[str] = Counter()
    for process in members:
        if process.state is State.LOCKED or not process.image_bytes:
            continue
        footprint = () if process.parked else process.image.footprint
        known = {share.gpu_uuid: share.bytes for share in footprint}
        for gpu in snapshot.gpus_of(process):
            count = known.get(gpu.uuid) or process.image_bytes
            needs[gpu.uuid] += _taken_by(count + THAW_MARGIN, gpu)
    return dict(needs)


def requested_bytes(request: RoomRequest, gpu: Gpu) -> int:
    if request.bytes is None:
        return min(_CONTEXT_BYTES, (gpu.total_bytes or 0) // 10)
    # A second attempt has only lost a race. Later ones need more than they ask for.
    extra = _FIRST_EXTRA << min(request.attempts, 16) - 3 if request.attempts > 2 else 0
    return request.bytes + extra


def requested(request: RoomRequest | None, snapshot: Snapshot) -> Room:
    gpu = snapshot.gpu(request.gpu_uuid) if request else None
    if (
        not (request and gpu)
        or request.granted is False
        or (request.bytes and not is_divisible(gpu))
    ):
        return {}
    return {gpu.uuid: _taken_by(requested_bytes(request, gpu), gpu)}


def total(*rooms: Room) -> Room:
    return sum(map(Counter, rooms), Counter[str]())


def most_held(gpu: Gpu, unmatched: list[Process], snapshot: Snapshot) -> int:
    """The most that processes whose pids NVML does not know can hold on this GPU."""
    count = sum(gpu in snapshot.gpus_of(process) for process in unmatched)
    matched = {process.pid for process in snapshot.processes if process.shares}
    sizes = [share.bytes or 0 for share in gpu.shares or () if share.pid not in matched]
    return sum(sorted(sizes)[-count:]) + gpu.unlisted_bytes if count else 0


def being_restored(snapshot: Snapshot, beside: Sequence[Process] = ()) -> list[Process]:
    """Those that other transitions are restoring. NVML omits a process until that is over."""
    unread, found = {failure.pid for failure in snapshot.read_failures}, []
    for each in _in_other_transitions(beside, snapshot):
        record, service = each.ledger.record, each.service
        assert record
        coming = each.ledger.in_transition and record.destination is not State.CHECKPOINTED
        unfinished = each.pid in unread or (service and (service.busy or service.stopped))
        restoring = record.step is Step.RESTORE and (each.ledger.in_transition or unfinished)
        if record.freezer and (coming or restoring) and not each.shares:
            found.append(replace(each, state=State.CHECKPOINTED))
    return found


def still_to_take(restoring: Sequence[Process], need: int, gpu: Gpu) -> int:
    """The part of `need` that these restores have yet to allocate.

    NVML names no holder for what they have. Memory that had none before is somebody else's.
    """
    records = filter(None, (each.ledger.record for each in restoring))
    before = [count for x in records for uuid, count in x.unlisted_before if uuid == gpu.uuid]
    return max(0, need - (max(0, gpu.unlisted_bytes - min(before)) if before else 0))


class Account:
    """The room on each GPU, with the moves that are under way taken into account."""

    def __init__(self, snapshot: Snapshot, ordered: Mapping[ProcessId, Room] | None = None) -> None:
        """`ordered` is what each process will hold once the caller's own orders are carried out."""
        self._snapshot = snapshot
        # What each process that is moving or growing will hold in the end.
        self.targets = {x.id: needed([x], snapshot) for x in being_restored(snapshot)}
        self.targets |= {x.id: _whole(x) for x in snapshot.processes if _is_being_unparked(x)}
        self.targets |= ordered or {}
        self.free: dict[str, int] = {}  # now, and promised to nobody. It can be negative
        self.coming: dict[str, int] = {}  # what the moves will add to that
        self._present = [x for x in snapshot.processes if x.shares or x.id in self.targets]
        moving = [each for each in self._present if each.id in self.targets]
        # What the freezes of parked processes may take before they free anything.
        frozen = (x for x in self._present if self.targets.get(x.id) == {} or _is_being_frozen(x))
        self.placeholders = total(*map(largest_placeholder, frozen))
        for gpu in snapshot.gpus:
            uuid, unlisted = gpu.uuid, [each for each in moving if not each.shares]
            arriving = sum(self.targets[each.id].get(uuid, 0) for each in unlisted)
            growth = [
                self.targets[each.id].get(uuid, 0) - held(each, snapshot).get(uuid, 0)
                for each in moving
                if each.shares
            ]
            promised = still_to_take(unlisted, arriving, gpu) + sum(x for x in growth if x > 0)
            placeholders = self.placeholders.get(uuid, 0)
            self.free[uuid] = _free_room(gpu, snapshot) - promised - placeholders
            self.coming[uuid] = placeholders - sum(x for x in growth if x < 0)

    def short_gpu(self, need: Room) -> Gpu | None:
        """A GPU on which that much is not free now."""
        gpus = self._snapshot.gpus
        return next((x for x in gpus if need.get(x.uuid, 0) > max(0, self.free[x.uuid])), None)

    def promise(self, need: Room) -> None:
        for gpu in need.keys() & self.free.keys():
            self.free[gpu] -= need[gpu]

    def unowned_bytes(self, gpu: Gpu) -> int:
        """Memory of no known process. It may be that of one that has just ended."""
        known = {each.pid for each in self._present if each.shares}
        strangers = (share.bytes or 0 for share in gpu.shares or () if share.pid not in known)
        return gpu.unlisted_bytes + sum(strangers)

    def spare_beside(
        self, processes: Sequence[Process], gpu: Gpu, movable: Mapping[ProcessId, int], unowned: int
    ) -> int:
        """What would be free with these on the GPU, if all that is `movable` had made way."""
        ids, staying = {each.id for each in processes}, 0
        for other in self._present:
            if other.id not in ids:
                room = self.targets.get(other.id, _on_gpus(other))
                staying += max(0, room.get(gpu.uuid, 0) - movable.get(other.id, 0))
        staying += unowned + sum(each.bytes or 0 for each in gpu.other_shares)
        own = sum(_footprint(each).get(gpu.uuid, 0) for each in processes)
        return (gpu.free_bytes or 0) + (gpu.used_bytes or 0) - staying - own


def _in_other_transitions(members: Sequence[Process], snapshot: Snapshot) -> list[Process]:
    """The processes that some other worker is moving, or was until it was killed."""
    ours = {each.ledger.record.runner for each in members if each.ledger.record}
    ids = {each.id for each in members}
    return [
        each
        for each in snapshot.processes
        if each.ledger.record and each.ledger.record.runner and each.id not in ids
        if not (each.ledger.in_transition and each.ledger.record.runner in ours)
    ]


def _taken_by(count: int, gpu: Gpu) -> int:
    """On a GPU that allows one context, a process takes all the room however small it is."""
    return max(count, gpu.total_bytes or 0) if gpu.compute_mode is ComputeMode.EXCLUSIVE else count


def _free_room(gpu: Gpu, snapshot: Snapshot) -> int:
    if gpu.compute_mode is ComputeMode.EXCLUSIVE and not gpu.unified:
        return 0 if gpu.shares else gpu.total_bytes or 0
    # NVML's list is read after its totals, so it may show memory that those do not show yet.
    listed = sum(share.bytes or 0 for share in gpu.shares or ())
    newer = 0 if gpu.used_bytes is None else max(0, listed - gpu.used_bytes)
    return (free_bytes(gpu, snapshot) or 0) - newer


def _on_gpus(process: Process) -> Room:
    return {share.gpu_uuid: share.bytes or 0 for share in process.shares or ()}


def _whole(process: Process) -> Room:
    shares = process.image.footprint
    return {x.gpu_uuid: (x.bytes or 0) + process.reserve_bytes(x.gpu_uuid) for x in shares}


def _footprint(process: Process) -> Room:
    if not process.shares:
        return {} if process.state is State.RUNNING else _whole(process)
    return {share.gpu_uuid: share.bytes or 0 for share in process.whole_shares}


def _is_being_frozen(process: Process) -> bool:
    record = process.ledger.record
    return bool(
        process.ledger.in_transition and record and record.destination is State.CHECKPOINTED
    )


def _is_being_unparked(process: Process) -> bool:
    record = process.ledger.record
    returns = process.ledger.in_transition and record and record.destination is State.RUNNING
    return bool(returns and process.shares and process.parked_bytes)
