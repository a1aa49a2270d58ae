"""What the ledger stores. See docs/architecture.md before changing a field."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from ckpttui.model.gpu import Share
from ckpttui.model.identity import ProcessId
from ckpttui.model.states import Goal, State, Step
from ckpttui.model.wake import WakeRule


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


class Pending(Struct, frozen=True):
    """A request that has not begun: it waits for room, or for its turn."""

    runner: ProcessId  # the process that waits, and will run it
    operator: str
    goal: Goal
    since: float
    reason: str
    needs_room: bool = True  # it is a thaw, and a sharer could make room for it
    by_hand: bool = False  # a person asked for it, so a sharer lets it go first


class Record(Struct, frozen=True):
    """What ckpttui last did to a process, kept where every operator sees it."""

    process: ProcessId
    written_at: float
    operator: str
    goal: Goal
    freezer: Freezer | None = None
    footprint: tuple[Share, ...] = ()
    image: Span | None = None
    held_nothing: bool = False  # it had no GPU memory at the freeze, so it has no image
    # While a transition runs: the process that runs it, and its current step.
    runner: ProcessId | None = None
    step: Step | None = None
    # Where that transition takes the process, and the names of the limits on its host memory. With
    # these, other transitions leave room for it.
    destination: State | None = None
    memory_limits: tuple[str, ...] = ()
    # The host memory that its park may still take, and what it would like to. With `None`, that is
    # as much as the process has on the GPU.
    host_claim_bytes: int | None = None
    host_wanted_bytes: int = 0
    unlisted_before: tuple[tuple[str, int], ...] = ()  # each GPU's `unlisted_bytes` at its start
    # The service thread's totals when the transition ended. If they have grown much since, another
    # tool has made a transfer, and this record is out of date.
    work: Work | None = None
    pending: Pending | None = None
    wake: WakeRule | None = None
    loans: tuple[ProcessId, ...] = ()  # the borrowers that its GPUs are lent to
    guarded: bool | None = None  # at the freeze
    cause: str | None = None  # of a freeze or a thaw that no person asked for just then
    # The ledger adds these as it writes, so that setting the clock changes no order and no age.
    uptime: float | None = None
    booted_at: float | None = None

    def at_rest(self) -> Record:
        """With no transition under way."""
        record = replace(self, host_claim_bytes=None, host_wanted_bytes=0)
        return replace(
            record, runner=None, step=None, destination=None, memory_limits=(), unlisted_before=()
        )

    def unfrozen(self) -> Record:
        """Without what held only while the process was frozen."""
        return replace(
            self, freezer=None, footprint=(), image=None, held_nothing=False, wake=None, loans=()
        )


class Death(Struct, frozen=True):
    """A process that has gone, and was frozen or parked when last heard of."""

    pid: int
    guarded: bool | None
    parked: bool = False

    @property
    def likely_cause(self) -> str:
        killed = "it ended by itself, or was killed, by someone or for lack of memory (see `dmesg`)"
        if self.guarded:
            return f"It was guarded, so most likely {killed}"
        crashed = "a CUDA query or synchronisation, which crashes a frozen process"
        if self.guarded is None:
            return f"The likely cause is {crashed}, or {killed}"
        return f"It was frozen without the guard, so the likely cause is {crashed}"

    def describe(self, name: str, doubt: str = "") -> str:
        if self.parked:
            return f"{name} has ended while parked"
        return f"{name} died while frozen{doubt}. {self.likely_cause}"

    @property
    def message(self) -> str:
        """The ledger cannot know of another tool's thaw after the process has gone."""
        return self.describe(str(self.pid), ", unless another tool thawed it")
