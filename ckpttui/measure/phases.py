"""Infers a step's phase: first RssAnon grows, then the link carries bytes, and then neither."""

from ckpttui.model.events import Phase, StepStarted, Task
from ckpttui.support.text import MIB

_NOISE = 200 * MIB  # bytes a second; an idle link carries a few MiB
_NEARLY_ALL = 0.9
# These move bytes between host memory and files, and none over the link.
FILE_STEPS = (Task.SPILL, Task.DUMP, Task.LOAD)


def first_phase(step: Task) -> Phase:
    if step in FILE_STEPS:
        return Phase.DISK
    return Phase.REBUILD if step.copies_in else Phase.STAGE


class PhaseTracker:
    def __init__(self, started: StepStarted) -> None:
        self._step = started.step
        self._nearly_all = _NEARLY_ALL * (started.image_bytes or 0)
        self._noise = min(_NOISE, 0.05 * (started.link_bytes_per_second or float("inf")))
        self._phase = first_phase(started.step)
        self._copied = 0

    def advance(self, seconds: float, moved: int | None, staged: int | None, exact: bool) -> Phase:
        """`moved` is the traffic in the step's direction. If `exact`, the step caused it all."""
        if self._step in (Task.PREPARE, *FILE_STEPS) or moved is None:
            return self._phase
        threshold = 0 if exact else self._noise * seconds
        # While the image is still being mapped, any traffic is another process's.
        staging = self._phase is Phase.STAGE and not exact and (staged or 0) > max(threshold, moved)
        if moved > threshold and not staging and (exact or self._phase is not Phase.RELEASE):
            self._phase = Phase.COPY
            self._copied += moved
        elif self._phase is Phase.COPY and self._copied >= self._nearly_all > 0:
            self._phase = Phase.RELEASE
        return self._phase
