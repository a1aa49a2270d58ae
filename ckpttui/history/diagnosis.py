"""One line on where a transfer's time went, from that transfer's own measurements."""

from ckpttui.measure.timeline import Timeline
from ckpttui.model.events import Phase, Source, Task
from ckpttui.support import text

# As shares of the link's signalling rate: a pinned copy reaches 87%, and the driver's two small
# buffers allow 85% of that. See docs/performance.md.
_CEILING, _AT_THE_CEILING = 0.74, 0.72
# One thread copied faster than this on every host measured.
_SLOW_FOR_ONE_THREAD = 2.5 * text.GIB
# If less of an image than this needed new memory, preparing it would gain little.
_SHARE_WORTH_PREPARING = 1 / 3
_PREPARE = "`ckpttui prepare` or --keep-image does that ahead of time"
_DOING = {
    Phase.STAGE: "zeroing the image",
    Phase.REBUILD: "rebuilding the context",
    Phase.WAIT: "waiting for room on the GPU",
    Phase.COPY: "copying",
    Phase.RELEASE: "giving memory back",
}
_DOING_ON_DISK = {
    Task.CHECKPOINT: "writing the image to disk",
    Task.RESTORE: "reading the image from disk",
    Task.SPILL: "moving the image to disk",
    Task.DUMP: "writing the save",
    Task.LOAD: "reading the save",
}


def diagnose(timeline: Timeline) -> str | None:
    copies = [leg for leg in timeline.legs if leg.copies]
    whole = all(leg.finished and not leg.finished.error for leg in timeline.legs)
    measured = all(leg.samples and leg.samples[-1].source is not Source.NONE for leg in copies)
    spent = _seconds_by_phase(timeline)
    if not (
        whole and measured and timeline.seconds > 0 and spent.keys() & {Phase.COPY, Phase.DISK}
    ):
        return None
    if any(leg.started.observed for leg in copies):
        # Its start was missed, and how it was made is not known, so only the copy can be told of.
        how = " with its image on disk" * (Phase.DISK in spent)
        return f"Seen from outside: it copied {_Copying(timeline, spent).pace}{how}"
    locking = sum(leg.seconds for leg in timeline.legs if leg.step is Task.LOCK)
    phase = max(spent, key=lambda each: spent[each])

    def share(seconds: float) -> str:
        return f"{min(1, seconds / timeline.seconds):.0%} of {text.duration(timeline.seconds)}"

    if locking > spent[phase]:
        return f"{share(locking)} went to waiting for GPU work to end; freeze it when it is idle"
    if phase is Phase.DISK:
        return f"{share(spent[phase])} went to {_on_disk(timeline)}"
    went = f"{share(spent[phase])} went to {_DOING[phase]}"
    if phase is Phase.COPY:
        copying = _Copying(timeline, spent)
        went += f" {copying.pace}"
        remedy = copying.remedy
    elif phase is Phase.STAGE and timeline.boosted:
        remedy = _PREPARE
    elif phase is Phase.STAGE:
        remedy = "boost does that on many threads while it copies, and leaves zeros out"
    elif phase is Phase.WAIT:
        remedy = "free the GPU first, or swap"
    else:
        remedy = "that is the driver's own work"
    return f"{went}; {remedy}"


def _seconds_by_phase(timeline: Timeline) -> dict[Phase, float]:
    """By the clock: legs that ran at the same time share the seconds that they took together."""
    spent: dict[Phase, float] = {}
    for batch in timeline.batches():
        together = max(leg.ended_at for leg in batch) - batch[0].started.at
        weight = together / (sum(leg.seconds for leg in batch) or 1)
        for leg in batch:
            for phase, seconds in leg.phases().items():
                spent[phase] = spent.get(phase, 0) + seconds * weight
    return spent


def _on_disk(timeline: Timeline) -> str:
    legs = [leg for leg in timeline.legs if Phase.DISK in leg.phases()]
    doing = " and ".join(dict.fromkeys(_DOING_ON_DISK.get(leg.step, "the disk") for leg in legs))
    if size := legs[0].file_bytes:
        pace = text.rate(size / max(legs[0].seconds, 1e-6))
        return f"{doing} at {pace}; the disk sets that pace, or CRIU if the disk is faster"
    return f"{doing}; the disk sets that pace, not the link or the threads"


class _Copying:
    """All the copies of a transfer, taken together."""

    def __init__(self, timeline: Timeline, spent: dict[Phase, float]) -> None:
        self._legs = legs = [leg for leg in timeline.legs if leg.copies]
        self._at_once = max((len(x) for x in timeline.batches() if x[0].copies), default=1)
        self._streamed = any(Phase.DISK in leg.phases() for leg in legs)
        seconds = spent.get(Phase.COPY, 0) + spent.get(Phase.DISK, 0) * self._streamed
        self._speed = sum(leg.copied_bytes for leg in legs) / max(seconds, 1e-6)
        # A recording does not say whether a group's members were on one link or on several.
        alone = self._at_once == 1 and not self._streamed
        self._link = legs[0].started.link_bytes_per_second if legs and alone else None

    @property
    def pace(self) -> str:
        words = f"at {text.rate(self._speed)}"
        if self._at_once > 1:
            return f"{words} in all, {self._at_once} processes at once"
        return words + (f", {self._speed / self._link:.0%} of the link" if self._link else "")

    @property
    def remedy(self) -> str:
        boosted = any(leg.started.boosted for leg in self._legs)
        if self._streamed:
            return "the part of the image that is on disk slowed that"
        if self._link and self._speed >= _AT_THE_CEILING * self._link:
            return "only a faster link would help"
        if self._at_once == 1 and self._mostly_waited():
            return "most of that was waiting for the driver or the link, which others may be using"
        if boosted and self._staged_meanwhile():
            return f"the image got its memory meanwhile, and {_PREPARE}"
        if self._at_once > 1:
            return "they share the CPUs, and those on one GPU share its link"
        if boosted:
            return f"boost reaches about {_CEILING:.0%} of a link at best; see `ckpttui doctor`"
        if self._speed < _SLOW_FOR_ONE_THREAD:
            return "that is slow even for one thread; look for a busy CPU, a busy link or swapping"
        return "boost copies on many threads"

    def _mostly_waited(self) -> bool:
        insides = [x.finished.inside for x in self._legs if x.finished and x.finished.inside]
        working = sum(inside.memcpy_seconds for inside in insides)
        seconds = sum(inside.copy_seconds for inside in insides)
        return len(insides) == len(self._legs) and 0 < working < seconds / 3

    def _staged_meanwhile(self) -> bool:
        leaving = [leg for leg in self._legs if leg.step is Task.CHECKPOINT]
        staged = sum(x.staged or 0 for leg in leaving for x in leg.samples if x.phase is Phase.COPY)
        return staged > _SHARE_WORTH_PREPARING * sum(leg.copied_bytes for leg in leaving)
