"""What `ckpttui share` tells of a process that it looks after."""

from msgspec import Struct

from ckpttui.model.identity import ProcessId
from ckpttui.model.terms import Terms


class Stay(Struct, frozen=True, array_like=True):
    """One turn on the GPU. Times are seconds since boot, like `Snapshot.uptime`."""

    began: float
    ended: float | None = None


class Sharing(Struct, frozen=True):
    sharer: ProcessId
    asleep: bool = False  # it is frozen, and comes back by itself
    left_alone: str | None = None  # why the sharer does not freeze or thaw it now
    wakes: int = 0
    waited_seconds: float = 0.0  # from a held call to running again, over all its wakes
    stay: Stay | None = None  # the latest, which the next sharer goes on from
    waits_for: str | None = None  # who or what keeps its work waiting
    sharer_is_stopped: bool = False  # whoever reads the roster adds this
    terms: Terms | None = None  # an earlier release's sharer does not tell

    @property
    def is_exempt(self) -> bool:
        """By a rule or an override, and not just because it is no longer selected."""
        return bool(self.terms and self.terms.exemption and self.terms.origin("exempt"))

    @property
    def status(self) -> str:
        return "asleep" if self.asleep else "left alone" if self.left_alone else "awake"
