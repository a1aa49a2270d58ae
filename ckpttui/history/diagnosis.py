"""Says in one line where a transfer's time went, from that transfer's own measurements."""

from typing import NamedTuple

from ckpttui.measure.series import link_rate
from ckpttui.measure.timeline import Timeline
from ckpttui.model.events import Phase, Source, Task
from ckpttui.support import text

# A share of what the link can carry. The driver's two small buffers allow no more than about this.
_AT_THE_CEILING = 0.83
# Advice that could save less than this is not worth a line after every transfer.
_SECONDS_WORTH_ADVICE = 1.0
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
    Phase.CRIU: "CRIU making the processes again",
}
_DOING_ON_DISK = {
    Task.CHECKPOINT: "writing the image to disk",
    Task.RESTORE: "reading the image from disk",
    Task.SPILL: "moving the image to disk",
    Task.DUMP: "writing the save",
    Task.LOAD: "reading and checking the save",
}


class _Remedy(NamedTuple):
    words: str
    is_advice: bool  # whether it names something that the user can do next time


class _Diagnosis(NamedTuple):
    line: str
    is_advice: bool = False


def diagnose(timeline: Timeline) -> str | None:
    found = _diagnose(timeline)
    return found.line if found else None


def advice(timeline: Timeline) -> str | None:
    """The diagnosis, but only if the user can do something about it that is worth the trouble."""
    found = _diagnose(timeline)
    return found.line if found and found.is_advice else None


def _diagnose(timeline: Timeline) -> _Diagnosis | None:
    copies = [step_record for step_record in timeline.step_records if step_record.copies]
    whole = all(
        step_record.finished and not step_record.finished.error
        for step_record in timeline.step_records
    )
    measured = all(
        step_record.samples and step_record.samples[-1].source is not Source.NONE
        for step_record in copies
    )
    spent = _seconds_by_phase(timeline)
    if not (
        whole and measured and timeline.seconds > 0 and spent.keys() & {Phase.COPY, Phase.DISK}
    ):
        return None
    if any(step_record.started.observed for step_record in copies):
        # Another tool ran it and its start was not seen, so only the copy can be described.
        how = " with its image on disk" if Phase.DISK in spent else ""
        return _Diagnosis(f"Seen from outside: it copied {_Copying(timeline, spent).pace}{how}")
    locking = sum(
        step_record.seconds
        for step_record in timeline.step_records
        if step_record.step is Task.LOCK
    )
    phase = max(spent, key=lambda each: spent[each])

    def went(seconds: float, doing: str, remedy: _Remedy) -> _Diagnosis:
        share = f"{min(1, seconds / timeline.seconds):.0%} of {text.duration(timeline.seconds)}"
        matters = remedy.is_advice and seconds >= _SECONDS_WORTH_ADVICE
        return _Diagnosis(f"{share} went to {doing}; {remedy.words}", matters)

    if locking > spent[phase]:
        idle = _Remedy("freeze it when it is idle", True)
        return went(locking, "waiting for GPU work to end", idle)
    if phase is Phase.DISK:
        return went(spent[phase], *_on_disk(timeline, spent[phase]))
    if any(step_record.step.is_parking for step_record in copies):
        return went(spent[phase], *_while_parking(phase, _Copying(timeline, spent).pace))
    if phase is Phase.COPY:
        copying = _Copying(timeline, spent)
        return went(spent[phase], f"{_DOING[phase]} {copying.pace}", copying.remedy)
    remedy = _Remedy("that is the driver's own work", False)
    if phase is Phase.STAGE:
        with_boost = "boost does that on many threads while it copies, and leaves zeros out"
        remedy = _Remedy(_PREPARE if timeline.boosted else with_boost, True)
    elif phase is Phase.CRIU:
        remedy = _Remedy("that grows with their own memory, threads and mappings", False)
    elif phase is Phase.WAIT:
        remedy = _Remedy("free the GPU first, or swap", True)
    return went(spent[phase], _DOING[phase], remedy)


def _seconds_by_phase(timeline: Timeline) -> dict[Phase, float]:
    """Adds up wall-clock time. Steps that ran at once share the time that they took together."""
    spent: dict[Phase, float] = {}
    for batch in timeline.batches():
        together = max(step_record.ended_at for step_record in batch) - batch[0].started.at
        weight = together / (sum(step_record.seconds for step_record in batch) or 1)
        for step_record in batch:
            for phase, seconds in step_record.phases().items():
                spent[phase] = spent.get(phase, 0) + seconds * weight
    return spent


def _while_parking(phase: Phase, pace: str) -> tuple[str, _Remedy]:
    if phase is Phase.COPY:
        return f"copying {pace}", _Remedy(
            "a park leaves out zeros and what it has a copy of", False
        )
    if phase is Phase.STAGE:
        ahead = _Remedy("`ckpttui prepare --park` makes the host copy ahead of time", True)
        return "finding what to copy, and host memory for it", ahead
    if phase is Phase.WAIT:
        return _DOING[phase], _Remedy("free the GPU first, or swap", True)
    doing = "allocating GPU memory again" if phase is Phase.REBUILD else _DOING[phase]
    return doing, _Remedy("that is the driver's own work", False)


def _on_disk(timeline: Timeline, seconds: float) -> tuple[str, _Remedy]:
    steps = dict.fromkeys(x.step for x in timeline.step_records if Phase.DISK in x.phases())
    doing = " and ".join(_DOING_ON_DISK.get(step, "the disk") for step in steps)
    remedy = "the disk sets that pace, not the link or the threads"
    if Task.LOAD in steps:
        doing, remedy = _DOING_ON_DISK[Task.LOAD], "the disk sets that pace, or the page cache"
    elif Task.DUMP in steps:
        remedy = "the disk sets that pace, or CRIU if the disk is faster"
    waited = sum(each.read_wait_seconds for each in timeline.insides)
    restoring = sum(x.seconds for x in timeline.step_records if x.step is Task.RESTORE)
    if 0 < waited < restoring / 3 and restoring > seconds / 2:
        remedy = "the reading kept up, so the driver's copy set that pace"
    if size := timeline.file_bytes:
        doing += f" at {text.rate(size / max(seconds, 1e-6))}"
    return doing, _Remedy(remedy, False)


class _Copying:
    """Judges the speed of all the copies of a transfer together."""

    def __init__(self, timeline: Timeline, spent: dict[Phase, float]) -> None:
        self._step_records = step_records = [
            step_record for step_record in timeline.step_records if step_record.copies
        ]
        self._at_once = max((len(x) for x in timeline.batches() if x[0].copies), default=1)
        self._streamed = any(Phase.DISK in step_record.phases() for step_record in step_records)
        seconds = spent.get(Phase.COPY, 0) + (spent.get(Phase.DISK, 0) if self._streamed else 0)
        self._speed = sum(step_record.copied_bytes for step_record in step_records) / max(
            seconds, 1e-6
        )
        # A recording does not say whether a group's members were on one link or on several.
        alone = self._at_once == 1 and not self._streamed
        self._link = link_rate(step_records) if alone else None

    @property
    def pace(self) -> str:
        words = f"at {text.rate(self._speed)}"
        if self._at_once > 1:
            return f"{words} in all, {self._at_once} processes at once"
        return words + (f", {self._speed / self._link:.0%} of the link" if self._link else "")

    @property
    def remedy(self) -> _Remedy:
        boosted = any(step_record.started.boosted for step_record in self._step_records)
        if self._streamed:
            return _Remedy("the part of the image that is on disk slowed that", False)
        if self._link and self._speed >= _AT_THE_CEILING * self._link:
            return _Remedy("only a faster link would help", False)
        if self._at_once == 1 and self._mostly_waited():
            waited = (
                "most of that was waiting for the driver or the link, which others may be using"
            )
            return _Remedy(waited, False)
        if boosted and self._staged_meanwhile():
            return _Remedy(f"the image got its memory meanwhile, and {_PREPARE}", True)
        if self._at_once > 1:
            return _Remedy("they share the CPUs, and those on one GPU share its link", False)
        if boosted:
            is_slow = self._link is not None and self._speed < self._link / 2
            return _Remedy("boost can reach 84-90% of a link; see `ckpttui doctor`", is_slow)
        if self._speed < _SLOW_FOR_ONE_THREAD:
            slow = "that is slow even for one thread; look for a busy CPU, a busy link or swapping"
            return _Remedy(slow, True)
        return _Remedy("boost copies on many threads", True)

    def _mostly_waited(self) -> bool:
        insides = [
            x.finished.inside for x in self._step_records if x.finished and x.finished.inside
        ]
        working = sum(inside.memcpy_seconds for inside in insides)
        seconds = sum(inside.copy_seconds for inside in insides)
        return len(insides) == len(self._step_records) and 0 < working < seconds / 3

    def _staged_meanwhile(self) -> bool:
        checkpoints = [
            step_record for step_record in self._step_records if step_record.step is Task.CHECKPOINT
        ]
        staged = sum(
            x.staged or 0
            for step_record in checkpoints
            for x in step_record.samples
            if x.phase is Phase.COPY
        )
        return staged > _SHARE_WORTH_PREPARING * sum(
            step_record.copied_bytes for step_record in checkpoints
        )
