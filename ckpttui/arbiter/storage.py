"""Works out how much of a process's GPU memory a sharer could put into host memory and on disk."""

from collections import Counter

from msgspec.structs import replace

from ckpttui.control.checks import host_memory, placement
from ckpttui.model import Goal, Process, Snapshot, Step, Traits
from ckpttui.model.events import Move, Request, Verdict
from ckpttui.room import account, budget
from ckpttui.room.budget import HOST_MEMORY

_Rooms = dict[str, int]  # bytes, by a limit's name


def storable_bytes(process: Process, snapshot: Snapshot) -> int:
    """How much of its GPU memory a park could put away now. No more of it counts as movable."""
    rooms = _rooms_for_data(process, snapshot)
    # A parked process that is coming in gives its own pages up.
    waiters = (x for x in snapshot.processes if x.parked and x.waiting and x.id != process.id)
    choices = [rooms, *(_with_pages_of(each, each.host_copy_bytes, rooms) for each in waiters)]
    return max(min(each.values()) for each in choices) + process.zero_bytes


def is_storable(process: Process, snapshot: Snapshot) -> bool:
    """Whether its image has room. That is set aside before anything is known to be zeros."""
    fits = min(_rooms_for_data(process, snapshot).values()) >= (process.gpu_bytes or 0)
    return fits and has_room_for_image(process, snapshot)


def can_freeze(process: Process, snapshot: Snapshot) -> bool:
    return account.can_checkpoint(process, snapshot) and is_storable(process, snapshot)


def most_movable_bytes(process: Process, snapshot: Snapshot) -> int:
    """How much it may hold on its GPU, and still make way for whichever sleeper comes back.

    That sleeper hands its own pages over, and needs no more room than it has when it runs. The
    same holds for both sides of a switch that is under way.
    """
    rooms, sleepers = _rooms_for_data(process, snapshot), []
    for each in (x for x in snapshot.processes if x.id != process.id):
        if each.ledger.in_transition and (record := each.ledger.record):
            count = each.host_copy_bytes + (record.host_claim_bytes or 0)
            rooms = _with_pages_of(each, count, rooms)
        elif each.is_asleep and {*each.gpu_uuids} & {*process.gpu_uuids}:
            sleepers.append(each)

    def most_beside(sleeper: Process) -> int:
        count = sleeper.host_copy_bytes - budget.spare_copy_bytes(sleeper)
        return min(_with_pages_of(sleeper, count, rooms).values()) + process.zero_bytes

    limits = [(most_beside(each), each.footprint_bytes or 0) for each in sleepers]
    if binding := [most for most, need in limits if most < need]:
        return min(binding)
    return max((most for most, _ in limits), default=min(rooms.values()) + process.zero_bytes)


def has_room_for_image(process: Process, snapshot: Snapshot) -> bool:
    """Runs a freeze's own checks for host memory and disk, as if the spare copies had gone."""
    spare, traits = _spare_copies_beside(process, snapshot), process.traits or Traits()
    limits = tuple(replace(x, room_bytes=x.room_bytes + spare[x.name]) for x in traits.limits)
    process = replace(process, traits=replace(traits, limits=limits))
    available = (snapshot.memory_available_bytes or 0) + spare[HOST_MEMORY]
    snapshot = replace(snapshot, memory_available_bytes=available)
    request = Request(Goal.FREEZE, (process.pid,), spill=snapshot.image_directory)
    files = placement.place(request, (process,), (Move(process.pid, Step.CHECKPOINT),), snapshot)
    if sum(each.file_bytes for each in files.values()) > (snapshot.disk_room_bytes or 0):
        return False
    checks = host_memory.in_host_memory([process], snapshot, files)
    return all(each.verdict is not Verdict.REFUSE for each in checks)


def _rooms_for_data(process: Process, snapshot: Snapshot) -> _Rooms:
    """How much more of its data could leave the GPU under each of its limits, with the disk."""
    own = 0 if process.parked else process.host_copy_bytes + process.host_copy_disk_bytes
    spare, traits = _spare_copies_beside(process, snapshot), process.traits or Traits()
    disk = snapshot.disk_room_bytes or 0
    if traits.file_size_limit is not None:
        disk = min(disk, max(0, traits.file_size_limit - process.host_copy_disk_bytes))
    on_addresses = {each.name for each in traits.limits if each.on_addresses}
    return {
        name: own + max(0, room + spare[name]) + (0 if name in on_addresses else disk)
        for name, room in budget.rooms_for_copy(process, snapshot).items()
    }


def _with_pages_of(giver: Process, count: int, rooms: _Rooms) -> _Rooms:
    """What one process gives back makes room only under the limits that it is under itself."""
    if not count:
        return rooms
    names = budget.limit_names(giver)
    return {name: room + count * (name in names) for name, room in rooms.items()}


def _spare_copies_beside(process: Process, snapshot: Snapshot) -> Counter[str]:
    """A sharer has its members give these back before a move that needs the memory."""
    spare: Counter[str] = Counter()
    for each in (x for x in snapshot.processes if x.host_copy_bytes and x.sharing):
        if each.id != process.id and not each.ledger.in_transition:
            spare.update(dict.fromkeys(budget.limit_names(each), budget.spare_copy_bytes(each)))
    return spare
