"""When a frozen process comes back, and who has a claim on a GPU meanwhile."""

from msgspec import Struct

from ckpttui.model.identity import ProcessId
from ckpttui.support.text import age


class WakeRule(Struct, frozen=True):
    """A frozen process is due at whichever of these occasions comes first.

    A process that has no rule comes back only by hand.
    """

    on_work: bool = False  # when it has work
    seconds: float | None = None  # this long after `since`
    borrower: ProcessId | None = None  # when this process ends

    owner: ProcessId | None = None  # the ckpttui process that watches the rule, and thaws
    operator: str = ""
    since: float = 0.0  # in seconds since boot
    # A sharer made the rule, so any later sharer may take it over. Other rules with the same owner
    # came from one command, and their processes come back together.
    shared: bool = False

    @property
    def due_at(self) -> float | None:
        return None if self.seconds is None else self.since + self.seconds

    def outlook(self, now: float | None = None) -> str:
        """Such as "thaws in 12 min, or when it has work". Without `now`, as at the freeze."""
        occasions = []
        if self.seconds is not None:
            occasions.append(f"in {age(self.seconds - (now - self.since if now else 0))}")
        if self.on_work:
            occasions.append("when it has work")
        if self.borrower:
            occasions.append(f"when {self.borrower.pid} ends")
        return f"thaws {', or '.join(occasions)}"


class Reservation(Struct, frozen=True):
    """Room that is kept for one process and its descendants. No other waiting thaw takes it."""

    gpu_uuids: tuple[str, ...]
    process: ProcessId
    loan: bool = False  # otherwise a sharer is making room for the process
    ready: bool = True  # that room is free by now
