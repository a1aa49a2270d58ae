"""What the arbiter remembers. Times are seconds since boot."""

import math
from collections.abc import Iterator, Mapping
from enum import Enum, auto

from msgspec import Struct

from ckpttui.arbiter.events import CheckThaw, Evict, Guard, Thaw
from ckpttui.model import Process, ProcessId, Reservation, Sharing, Terms
from ckpttui.room.account import Room
from ckpttui.settings.config import ShareConfig


class Urgency(Enum):
    """Why a waiter does not have to wait for anybody's turn."""

    BY_HAND = auto()  # a person asked for its thaw
    SIGNAL = auto()  # it has been told to end, or interrupted


class Turn(Struct, frozen=True):
    began: float
    urgency: Urgency | None = None
    was_overdue: bool = False
    longest_pause: float = 0.0  # it is known to pause for this long in the middle of its work
    runs_long_kernels: bool = False


class Grant(Struct, frozen=True):
    """Room for a request, which is kept until the request ends or the deadline passes."""

    serial: int
    deadline: float


class Running(Struct, frozen=True):
    turn: Turn
    returned_at: float = -math.inf  # if it has been away
    thaw_began_at: float = math.inf  # if the arbiter thawed it. Any later work is this turn's
    grant: Grant | None = None
    freed_for_growth: int = 0  # by the last eviction for it


class Away(Struct, frozen=True):
    """Frozen or parked."""

    left_at: float = -math.inf  # if the arbiter moved it
    lent_turn: Turn | None = None  # it left before this ended, and may come back for the rest
    thaw_began_at: float = math.inf  # the thaw is over, and no snapshot has shown that yet


class Leaving(Struct, frozen=True):
    order: Evict
    before: Running | Away
    lent_turn: Turn | None
    target: Room  # what it will still hold
    deadline: float  # after this, nobody counts on its room


class Returning(Struct, frozen=True):
    order: Thaw
    before: Away
    target: Room
    deadline: float  # after this, nobody waits until it can be moved again


class Immovable(Struct, frozen=True):
    """Others wait for its memory until the deadline, and from then on do without."""

    reason: str
    since: float
    patience: float

    @property
    def deadline(self) -> float:
        return self.since + self.patience


class Wait(Struct, frozen=True):
    """It lasts from the moment that a process is due, or asks for room, until it has that room."""

    since: float
    urgency: Urgency | None = None
    overdue: bool = False
    pause_before: float = 0.0  # the pause in its work during which it was moved
    checked: bool = False  # nothing but room is known to stand in the way of its thaw
    ready_since: float | None = None  # the room is there, for another ckpttui to thaw it into
    logged: frozenset[str] = frozenset()
    is_announced: bool = False  # its owner has been told
    may_overlap: bool = True  # false once an unpark beside the parks has failed
    was_delayed: bool = False  # somebody was in its way, or had to move for it
    in_the_way: tuple[int, ...] = ()  # their pids, when that was last worked out


class Setback(Struct, frozen=True):
    """Orders for the process have failed. They are repeated ever more rarely."""

    failures: int = 0
    trouble: str | None = None
    retry_at: float = 0.0
    of_thaw: bool = False  # otherwise it is about an eviction or a guard


class Member(Struct, frozen=True):
    process: Process
    terms: Terms
    sharing: Sharing
    place: Running | Away | Leaving | Returning
    wait: Wait | None = None
    immovable: Immovable | None = None
    chore: Guard | CheckThaw | None = None
    setback: Setback = Setback()
    unlogged: tuple[Evict | Thaw, float] | None = None  # a move that has ended, and its seconds
    obtainable: Room = {}  # what it is told that it could have. This stands still while it moves
    unguardable: str | None = None
    polls_nvml: bool = False  # a freeze has been seen to block it, so it is parked instead
    owes_after_thaw: bool = False
    clean_exits: int = 0  # evictions in a row that interrupted no work
    went_first_at: float = -math.inf
    refusal_logged_at: float = -math.inf
    reserve_set_at: float = -math.inf

    @property
    def is_moving(self) -> bool:
        return isinstance(self.place, Leaving | Returning)

    @property
    def is_busy(self) -> bool:
        """It takes no order now."""
        return self.is_moving or bool(self.chore) or self.process.ledger.in_transition

    def deadlines(self, config: ShareConfig) -> Iterator[float]:
        """The times at which what holds for it changes by itself."""
        place = self.place
        yield self.setback.retry_at
        if self.immovable:
            yield self.immovable.deadline
        if isinstance(place, Leaving | Returning):
            yield place.deadline
        if isinstance(place, Running) and place.grant and self.process.room_request:
            yield place.grant.deadline
        if self.wait:
            yield self.wait.since + config.long_wait

    def is_stalled(self, now: float) -> bool:
        """A stopped process holds its move up for as long as it stays stopped."""
        place = self.place
        is_late = isinstance(place, Leaving | Returning) and now >= place.deadline
        return is_late or self.process.is_stopped


class Arbiter(Struct, frozen=True):
    sharer: ProcessId
    members: Mapping[ProcessId, Member] = {}
    # The room that is being made or kept for each process, which the others must leave alone.
    # What is kept for its freezes stands under the sharer's own id.
    promised: Mapping[ProcessId, Room] = {}
    reservations: tuple[Reservation, ...] = ()
    # For each GPU, when memory of no known process was seen and how much. The least comes first.
    unowned: Mapping[str, tuple[tuple[float, int], ...]] = {}
    next_step_at: float = math.inf  # the soonest that time alone can change anything
