"""Keeps a freeze from beginning while others are taking the GPU memory that it will need."""

from collections import Counter
from collections.abc import Iterable

from ckpttui.arbiter.events import Observed
from ckpttui.arbiter.states import Member, Returning, Running
from ckpttui.model import Process
from ckpttui.room import account
from ckpttui.room.account import Account, Room


class CheckpointRoom:
    """For one round. After a checkpoint that lacked memory, the driver may refuse the next too."""

    def __init__(self, room: Account, members: Iterable[Member], seen: Observed) -> None:
        self.placeholders = Counter(room.placeholders)  # with those of this round's freezes
        self._snapshot, self._left = seen.snapshot, Counter(room.free)
        # On these GPUs, less may soon be free than the snapshot shows.
        self._filling = set(self.placeholders)
        for member in members:
            if (target := room.targets.get(member.process.id)) and _is_arriving(member, seen.now):
                self._filling.update(target)

    def promise(self, need: Room) -> None:
        self._left.subtract(need)
        self._filling.update(need)

    def take_for_freeze(self, process: Process) -> bool:
        """Returns False if the freeze has to wait until the others have what they are taking."""
        placeholder = account.largest_placeholder(process)
        for gpu in self._snapshot.gpus_of(process):
            need = account.checkpoint_bytes(process, gpu, placeholder.get(gpu.uuid, 0))
            if gpu.uuid in self._filling and self._left[gpu.uuid] < need:
                return False
        self.placeholders.update(placeholder)
        self.promise(placeholder)
        return True


def _is_arriving(member: Member, now: float) -> bool:
    """A restore that has found the GPU full is not, since it may be waiting for the freeze."""
    if isinstance(member.place, Running):
        return member.place.grant is not None
    is_stuck = member.is_stalled(now) or member.process.helper.waiting_bytes
    return isinstance(member.place, Returning) and not is_stuck
