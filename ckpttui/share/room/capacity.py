"""How much of each GPU a shared process could have, if every other one made way for it."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping

from ckpttui.model import Gpu, Process, ProcessId, Snapshot, State
from ckpttui.model.demand import RoomRequest
from ckpttui.share.member import Member
from ckpttui.support.text import MIB, size

LEAST_FREE = 28 * MIB  # the helper's own figure: what a checkpoint needs, in whole pages
_CONTEXT_BYTES = 768 * MIB  # one takes up to 0.6 GiB on the largest cards
_MOST_ATTEMPTS, _FIRST_EXTRA = 8, 8 * MIB
# Memory that NVML lists no process for counts as taken once it has stayed for this long. Until
# then it may be that of a process that has just ended.
_SETTLING_SECONDS = 10.0


def margin(gpu: Gpu) -> int:
    """What is kept free where that is possible, for what a process takes without asking."""
    return max(LEAST_FREE, min(_CONTEXT_BYTES, (gpu.total_bytes or 0) // 64))


def bytes_wanted(request: RoomRequest, gpu: Gpu) -> int:
    if request.bytes is None:
        return min(_CONTEXT_BYTES, (gpu.total_bytes or 0) // 8)
    # A second attempt has only lost a race. Later ones need more than they ask for.
    return request.bytes + (
        _FIRST_EXTRA << min(request.attempts, 16) - 3 if request.attempts > 2 else 0
    )


def held_on(process: Process, gpu_uuid: str) -> int:
    """What it holds there or, if it is frozen, will hold again."""
    shares = process.image.footprint if process.state is not State.RUNNING else ()
    here = [x.bytes or 0 for x in process.shares or shares if x.gpu_uuid == gpu_uuid]
    return sum(here) + (process.parked_bytes if here else 0)


def allowance(member: Member) -> int | None:
    """How much more its `max_memory` lets it take."""
    limit = member.terms.max_memory
    return None if limit is None else max(0, limit - (member.process.footprint_bytes or 0))


def exceeds_cap(member: Member, request: RoomRequest, gpu: Gpu | None) -> bool:
    """A context takes at least two thirds of the room that is made for one."""
    least = request.bytes or (bytes_wanted(request, gpu) * 2 // 3 if gpu else 0)
    return (allowed := allowance(member)) is not None and least > allowed


class Capacity:
    def __init__(self) -> None:
        self._unowned: dict[str, deque[tuple[float, int]]] = defaultdict(deque)
        self._for_members: dict[str, int] = {}
        self._staying: set[int] = set()

    def update(self, snapshot: Snapshot, members: Mapping[ProcessId, Member]) -> None:
        now, on_gpus = snapshot.uptime or 0.0, [x for x in snapshot.processes if x.shares]
        movable = {x.pid for x in on_gpus if x.id in members and members[x.id].can_leave(snapshot)}
        self._staying = {each.pid for each in on_gpus} - movable
        calm = not any(
            x.ledger.in_transition or (x.service and x.service.busy) for x in snapshot.processes
        )
        self._for_members = {}
        for gpu in snapshot.gpus:
            if gpu.free_bytes is None or gpu.used_bytes is None or gpu.shares is None:
                continue
            staying = sum(x.bytes or 0 for x in gpu.shares if x.pid in self._staying)
            staying += sum(each.bytes or 0 for each in gpu.other_shares)
            leaving = sum(each.bytes or 0 for each in gpu.shares if each.pid in movable)
            history = self._unowned[gpu.uuid]
            if calm:
                history.append((now, max(0, gpu.used_bytes - staying - leaving)))
            while len(history) > 1 and history[0][0] < now - _SETTLING_SECONDS:
                history.popleft()
            unowned = min((count for _, count in history), default=0)
            self._for_members[gpu.uuid] = gpu.free_bytes + gpu.used_bytes - staying - unowned

    def knows(self, gpu: Gpu) -> bool:
        return gpu.identified and gpu.uuid in self._for_members

    def obtainable(self, member: Member, gpu: Gpu) -> int:
        """What the member is told that it could still have."""
        most = self.spare_beside([member.process], gpu.uuid) - margin(gpu)
        allowed = allowance(member)
        return max(0, most if allowed is None else min(most, allowed))

    def refusal(self, member: Member, request: RoomRequest, gpu: Gpu | None) -> str | None:
        """Why no eviction could help."""
        if gpu is None or not self.knows(gpu):
            return "NVML cannot tell how much is free on its GPU"
        most = self.spare_beside([member.process], gpu.uuid) - LEAST_FREE
        if exceeds_cap(member, request, gpu):
            return f"its max_memory is {size(member.terms.max_memory)}"
        if request.attempts > _MOST_ATTEMPTS:
            return "the driver keeps refusing it, although there is room"
        if request.bytes is None:  # a context is smaller than estimated, so any room may do
            return None if most > 0 else f"no room can be made on GPU {gpu.index}"
        if bytes_wanted(request, gpu) > most:
            return f"at most {size(max(0, most))} more can be made free on GPU {gpu.index}"
        return None

    def spare_beside(self, processes: Iterable[Process], gpu_uuid: str) -> int:
        """What would be free if these were on the GPU, and every other member had made way."""
        own = (
            x.parked_bytes if x.pid in self._staying else held_on(x, gpu_uuid) for x in processes
        )
        return self._for_members.get(gpu_uuid, 0) - sum(own)
