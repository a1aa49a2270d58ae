"""The actions that a sharer has under way. None of them waits for another, or holds up its loop."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from ckpttui.errors import CkpttuiError
from ckpttui.host import clock
from ckpttui.model import Process
from ckpttui.share.actions import Failure
from ckpttui.share.member import Member
from ckpttui.share.policy import Room
from ckpttui.support import log


class Kind(Enum):
    GUARD = auto()
    CHECK = auto()
    COPY = auto()  # it makes or drops a host copy
    FREEZE = auto()  # or a park
    THAW = auto()


@dataclass(eq=False)
class Job:
    kind: Kind
    members: Sequence[Member]
    reason: str = ""
    room: Room = field(default_factory=dict)  # what a thaw takes
    park_bytes: int | None = None  # what a park is to free
    is_early: bool = False  # an unpark that runs beside the parks that make its room
    probing: bool = False  # a freeze that ends a turn early, for being quiet
    began: float = field(default_factory=clock.uptime)
    ended: float | None = None
    failure: Failure | None = None
    processes: Sequence[Process] = field(init=False)  # its members, as they were when it began

    def __post_init__(self) -> None:
        self.processes = [each.process for each in self.members]

    @property
    def moves_members(self) -> bool:
        return self.kind in (Kind.FREEZE, Kind.THAW)

    @property
    def is_stalled(self) -> bool:
        """A stopped process holds its step up for as long as it stays stopped."""
        return any(each.process.is_stopped for each in self.members)


class Jobs:
    def __init__(self, on_end: Callable[[], None]) -> None:
        self.running: list[Job] = []
        self._on_end = on_end

    def start(self, job: Job, action: Callable[[], Failure | None]) -> None:
        def run() -> None:
            try:
                job.failure = action()
            except (CkpttuiError, OSError) as error:
                job.failure = Failure(str(error))
            except Exception as error:
                job.failure = Failure(log.unexpected(error))
            job.ended = clock.uptime()
            self._on_end()

        self.running.append(job)
        try:
            threading.Thread(target=run, daemon=True).start()
        except RuntimeError:
            job.failure, job.ended = Failure("no thread can be started"), job.began

    def take_ended(self) -> list[Job]:
        ended = [job for job in self.running if job.ended is not None]
        self.running = [job for job in self.running if job not in ended]
        return ended

    def busy_members(self) -> set[Member]:
        return {member for job in self.running for member in job.members}

    def count(self, kind: Kind) -> int:
        return sum(job.kind is kind and not job.is_stalled for job in self.running)
