"""What the ledger stores. See docs/architecture.md before changing a field."""

from __future__ import annotations

from msgspec import Struct

from ckpttui.model.gpu import Share
from ckpttui.model.identity import ProcessId
from ckpttui.model.states import Goal, Step
from ckpttui.support.text import age


class Work(Struct, frozen=True):
    """What a service thread has done so far. Queries barely move it; a transfer does."""

    cpu_ticks: int
    page_faults: int

    def transferred_since(self, earlier: Work) -> bool:
        # Hours of polling add up to some CPU time too, but touch no new memory. The
        # smallest real cycle, boosted with a kept image, made 33 faults.
        worked = self.cpu_ticks - earlier.cpu_ticks > 10
        return self.page_faults - earlier.page_faults > (8 if worked else 256)


class Span(Struct, frozen=True):
    """A range of a process's addresses."""

    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size


class Freezer(Struct, frozen=True):
    """Who froze a process, when and why."""

    operator: str
    at: float
    note: str | None = None


class Schedule(Struct, frozen=True):
    """When a freeze ends by itself: with whichever of these comes first."""

    wake: bool = False  # when a member has work
    seconds: float | None = None  # this long after the schedule was made
    borrower: int | None = None  # when this pid ends

    def outlook(self, elapsed: float = 0.0) -> str:
        """Such as "thaws in 12 min, or when it has work"."""
        occasions = (
            self.seconds is not None and f"in {age(self.seconds - elapsed)}",
            self.wake and "when it has work",
            self.borrower and f"when {self.borrower} ends",
        )
        return "thaws " + ", or ".join(each for each in occasions if isinstance(each, str))

    @property
    def reason(self) -> str:
        """It is stored, so it holds no figure that could go out of date."""
        return "It thaws by itself" if self.seconds is not None else f"It {self.outlook()}"


class Pending(Struct, frozen=True):
    """A request that has not begun: it waits for room, for its turn, or until it is due."""

    runner: ProcessId  # the process that waits, and will run it
    operator: str
    goal: Goal
    since: float
    reason: str
    schedule: Schedule | None = None  # set until it is due

    def outlook(self, now: float) -> str:
        """What monitors say of it: "thaw queued", or "thaws in 12 min"."""
        return self.schedule.outlook(now - self.since) if self.schedule else f"{self.goal} queued"


class Record(Struct, frozen=True):
    """What ckpttui last did to a process, kept where every operator sees it."""

    process: ProcessId
    written_at: float
    operator: str
    goal: Goal
    freezer: Freezer | None = None
    footprint: tuple[Share, ...] = ()
    image: Span | None = None
    # While a transition runs: the process that runs it, and its current step.
    runner: ProcessId | None = None
    step: Step | None = None
    # The service thread's totals when the transition ended. If they have grown much since, another
    # tool has made a transfer, and this record is out of date.
    work: Work | None = None
    pending: Pending | None = None
    guarded: bool | None = None  # at the freeze
    # The ledger adds these as it writes, so that setting the clock changes no order and no age.
    uptime: float | None = None
    booted_at: float | None = None


class Death(Struct, frozen=True):
    """A process that has gone, and was frozen when last heard of."""

    pid: int
    guarded: bool | None

    @property
    def likely_cause(self) -> str:
        killed = "it ended by itself, or was killed, by someone or for lack of memory (see `dmesg`)"
        if self.guarded:
            return f"It was guarded, so most likely {killed}"
        crashed = "a CUDA query or synchronisation, which crashes a frozen process"
        if self.guarded is None:
            return f"The likely cause is {crashed}, or {killed}"
        return f"It was frozen without the guard, so the likely cause is {crashed}"

    @property
    def message(self) -> str:
        """The ledger cannot know of another tool's thaw after the process has gone."""
        return f"{self.pid} died while frozen, unless another tool thawed it. {self.likely_cause}"
