"""How much room there could be for a process, if the other members made way for it."""

from collections import Counter
from collections.abc import Sequence

from ckpttui.arbiter import holders, storage
from ckpttui.arbiter.events import Observed
from ckpttui.arbiter.states import Arbiter
from ckpttui.model import Gpu, Process, ProcessId
from ckpttui.room import account
from ckpttui.room.account import Account, Room

# Memory of no known process counts as taken once it has stayed for this long.
_SETTLING_SECONDS = 10.0


class Supply:
    def __init__(self, state: Arbiter, seen: Observed) -> None:
        self._members, self._snapshot = state.members, seen.snapshot
        self.account = Account(seen.snapshot, holders.targets(state.members, seen))
        self.holders = [
            each
            for member in state.members.values()
            for each in holders.holders_of(member, self.account, seen)
        ]
        self.unowned = dict(state.unowned)
        services = (each.service for each in seen.snapshot.processes if each.service)
        in_transition = any(each.ledger.in_transition for each in seen.snapshot.processes)
        is_calm = not (self.account.targets or in_transition or any(x.busy for x in services))
        for gpu in seen.snapshot.gpus if is_calm else ():
            count, since = self.account.unowned_bytes(gpu), seen.now - _SETTLING_SECONDS
            lower = (x for x in state.unowned.get(gpu.uuid, ()) if x[0] > since and x[1] < count)
            self.unowned[gpu.uuid] = (*lower, (seen.now, count))

    @property
    def free_beyond_margin(self) -> Room:
        return {
            gpu.uuid: self.account.free[gpu.uuid] - account.margin(gpu) * account.is_divisible(gpu)
            for gpu in self._snapshot.gpus
        }

    def spare(self, processes: Sequence[Process], gpu: Gpu, for_certain: bool = False) -> int:
        """What would be free beside these, if every other member that can had made way."""
        movable: Counter[ProcessId] = Counter()
        for holder in self.holders:
            if not for_certain or holders.is_dependable(self._members[holder.id]):
                movable[holder.id] += holder.memory.get(gpu.uuid, 0)
        history = self.unowned.get(gpu.uuid)
        return self.account.spare_beside(processes, gpu, movable, history[0][1] if history else 0)

    def spare_for_growth(self, process: Process, gpu: Gpu, for_certain: bool = False) -> int:
        """Nobody makes way for memory that could not be moved again."""
        spare = self.spare([process], gpu, for_certain)
        wait = self._members[process.id].wait
        if wait and wait.was_delayed and not for_certain:
            return spare  # that was judged at first, and its own moves have taken host memory since
        storable = storage.most_movable_bytes(process, self._snapshot) - (process.gpu_bytes or 0)
        return min(spare, max(self._free_soon(gpu.uuid), storable + account.LEAST_FREE))

    def obtainable(self, process: Process, allowance: int | None) -> Room:
        """What the process is told that it could still have."""
        found = {}
        for gpu in self._snapshot.gpus:
            most = self.spare_for_growth(process, gpu, for_certain=True) - account.margin(gpu)
            found[gpu.uuid] = max(0, most if allowance is None else min(most, allowance))
        return found

    def beyond_margin(self, processes: Sequence[Process], need: Room, is_thaw: bool) -> Room:
        """The need, less whatever part of the margin these have to do without.

        They also leave a checkpoint's room, unless they are asleep and could never fit beside it.
        """
        ids, found = {each.id for each in processes}, dict(need)
        for gpu in (x for x in self._snapshot.gpus if x.uuid in need and account.is_divisible(x)):
            count, margin, least = need[gpu.uuid], account.margin(gpu), account.LEAST_FREE
            others = (x for x in self.holders if x.id not in ids and not x.is_context)
            reach = self._free_soon(gpu.uuid) + sum(x.memory.get(gpu.uuid, 0) for x in others)
            if is_thaw:  # it takes no more than it gave back
                least = least - account.THAW_MARGIN if self.spare(processes, gpu) >= least else 0
            found[gpu.uuid] = max(count + least, min(count + margin, reach)) - margin
        return found

    def _free_soon(self, gpu: str) -> int:
        return self.account.free[gpu] + self.account.coming[gpu]
