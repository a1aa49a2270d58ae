"""Builds a transition's timeline from its events, for the plot, the bar and the history."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ckpttui.measure.estimate import copy_seconds
from ckpttui.measure.phases import FILE_STEPS, first_phase
from ckpttui.model import State
from ckpttui.model.events import (
    Check,
    Event,
    Finished,
    Inside,
    Notice,
    Phase,
    Plan,
    Sample,
    Source,
    Standing,
    StepFinished,
    StepStarted,
    Task,
    Verdict,
)
from ckpttui.model.messages import PipeMessage
from ckpttui.support import text
from ckpttui.support.py310 import Self

# NVML counts packet headers too.
_WIRE_OVERHEAD = 1.085


class StepProgress(NamedTuple):
    phase: Phase
    fraction: float | None  # of this phase's bytes
    seconds_left: float | None  # of the whole step
    lacking_bytes: int | None = None

    def __str__(self) -> str:
        if self.phase is Phase.WAIT:
            return f"waiting for {text.size(self.lacking_bytes)} more on the GPU"
        done = "" if self.fraction is None else f" {self.fraction:.0%}"
        left = "" if self.seconds_left is None else f", {self.seconds_left:.1f} s left"
        return f"{self.phase}{done}{left}"


@dataclass
class StepRecord:
    """One step of one process."""

    started: StepStarted
    samples: list[Sample] = field(default_factory=list)
    finished: StepFinished | None = None
    phase_seconds: dict[Phase, float] = field(default_factory=dict)
    staged_bytes: int = 0  # in a dump or a load, the bytes of its files so far
    copied_bytes: float = 0
    messages: list[PipeMessage] = field(default_factory=list)  # if it was traced
    _disk_bytes: int = 0  # the part of those that was copied at the disk's pace

    @property
    def step(self) -> Task:
        return self.started.step

    @property
    def copies(self) -> bool:
        return self.step.copies_out or self.step.copies_in

    @property
    def size_bytes(self) -> int | None:
        """Only at its end does a park know which allocations it could give back."""
        inside = self.finished.inside if self.finished else None
        return inside.parked_bytes if inside and inside.parked_bytes else self.started.image_bytes

    @property
    def file_bytes(self) -> int | None:
        """What a dump wrote, or what a load read."""
        return {Task.DUMP: self.staged_bytes, Task.LOAD: self.started.image_bytes}.get(self.step)

    @property
    def ended_at(self) -> float:
        if self.finished:
            return self.finished.at
        return self.samples[-1].at if self.samples else self.started.at

    @property
    def seconds(self) -> float:
        return self.ended_at - self.started.at

    @property
    def bytes_per_second(self) -> float | None:
        """The whole step's rate. It is `None` unless the step was seen in full and succeeded."""
        whole = self.finished and not self.finished.error and not self.started.observed
        if not (whole and self.copies and self.started.image_bytes and self.seconds > 0):
            return None
        return self.copied_in_all / self.seconds

    @property
    def copied_in_all(self) -> int:
        """Of a step that has ended. A park leaves out zeros, and what it has copied before."""
        if not self.step.is_parking:
            return self.started.image_bytes or 0
        inside = self.finished.inside if self.finished else None
        return inside.copied_bytes if inside else int(self.copied_bytes)

    def moved(self, sample: Sample) -> int | None:
        return sample.to_gpu if self.step.copies_in else sample.to_host

    def add(self, sample: Sample) -> None:
        self.samples.append(sample)
        self.phase_seconds[sample.phase] = self.phase_seconds.get(sample.phase, 0) + sample.seconds
        self.staged_bytes += sample.staged or 0
        if sample.phase in (Phase.COPY, Phase.DISK):
            overhead = 1 if sample.source is Source.BOOST else _WIRE_OVERHEAD
            self.copied_bytes += (self.moved(sample) or 0) / overhead
        if sample.phase is Phase.DISK:
            self._disk_bytes += self.moved(sample) or 0

    def phases(self) -> dict[Phase, float]:
        """Returns the seconds in each phase. Boost's own timings, if any, refine the samples."""
        if self.step in FILE_STEPS:
            return self.phase_seconds or {Phase.DISK: self.seconds}
        inside = self.finished.inside if self.finished else None
        if inside and self.step.is_parking:  # its phases alternate, faster than the samples
            phases = {
                first_phase(self.step): inside.mmap_seconds,
                Phase.COPY: inside.memcpy_seconds,
            }
            if self.step is Task.UNPARK:  # it allocates while it copies
                phases[Phase.REBUILD] = max(0, self.seconds - inside.memcpy_seconds)
                return phases
            return phases | {Phase.RELEASE: max(0, self.seconds - sum(phases.values()))}
        # Boost's timings do not separate the disk's time from the link's.
        if not inside or not inside.copied_bytes or Phase.DISK in self.phase_seconds:
            return self.phase_seconds
        phases = self.phase_seconds | {Phase.COPY: inside.copy_seconds}
        if self.step is Task.CHECKPOINT:
            phases[Phase.STAGE] = inside.mmap_seconds
        phases[Phase.RELEASE] = 0
        phases[Phase.RELEASE] = max(0, self.seconds - sum(phases.values()))
        return phases

    def progress(self) -> StepProgress:
        last = self.samples[-1] if self.samples else None
        phase = last.phase if last else first_phase(self.step)
        size = self.started.image_bytes
        done = recent = 0.0
        if phase is Phase.STAGE or self.step in FILE_STEPS:
            done = recent = self.staged_bytes
        elif phase in (Phase.COPY, Phase.DISK):
            # What went to or from host memory says nothing of the disk's pace.
            done = self.copied_bytes
            recent = self._disk_bytes if phase is Phase.DISK else done
        if not size or not done:
            return StepProgress(phase, None, None, last.lacking_bytes if last else None)
        spent = self.seconds if self.step in FILE_STEPS else self.phase_seconds[phase]
        left = max(0, size - done) * spent / (recent or done)
        if phase is Phase.STAGE:
            left += copy_seconds(size, self.started.boosted, self.started.link_bytes_per_second)
        return StepProgress(phase, min(1.0, done / size), left)

    def __str__(self) -> str:
        at_least = "≥" if self.started.observed else ""
        line = f"{self.step} {at_least}{text.duration(self.seconds)}"
        if self.finished and self.finished.error:
            return f"{line} failed"
        return f"{line} ({text.rate(self.bytes_per_second)})" if self.bytes_per_second else line


@dataclass
class Timeline:
    plan: Plan | None = None
    step_records: list[StepRecord] = field(default_factory=list)
    finished: Finished | None = None
    late_checks: list[Check] = field(default_factory=list)
    _latest_index: dict[int, int] = field(default_factory=dict)  # in `step_records`, by pid

    @classmethod
    def of(cls, events: Iterable[Event]) -> Self:
        timeline = cls()
        for event in events:
            timeline.apply(event)
        return timeline

    def apply(self, event: Event) -> None:
        match event:
            case Plan():
                self.plan = event
            case Notice(check=Check() as check):
                self.late_checks.append(check)
            case Notice(message=PipeMessage() as message):
                step_record = self.latest_record(message.pid)
                if step_record and not step_record.finished:
                    step_record.messages.append(message)
            case StepStarted():
                self._latest_index[event.pid] = len(self.step_records)
                self.step_records.append(StepRecord(event))
            case Sample() if step_record := self.latest_record(event.pid):
                step_record.add(event)
            case StepFinished() if step_record := self.latest_record(event.pid):
                step_record.finished = event
            case Finished():
                self.finished = event

    def latest_record(self, pid: int) -> StepRecord | None:
        """Goes by pid, since several members of a group may be in a step at the same time."""
        index = self._latest_index.get(pid)
        return None if index is None else self.step_records[index]

    def frozen_copy(self) -> Self:
        """Returns a copy that another thread can read while more events arrive."""
        step_records = [
            replace(
                step_record,
                samples=list(step_record.samples),
                phase_seconds=dict(step_record.phase_seconds),
            )
            for step_record in self.step_records
        ]
        return replace(self, step_records=step_records, _latest_index=dict(self._latest_index))

    @property
    def current(self) -> StepRecord | None:
        unfinished = (step_record for step_record in self.step_records if not step_record.finished)
        return None if self.finished else next(unfinished, None)

    @property
    def seconds(self) -> float:
        if not self.step_records:
            return 0.0
        return (
            max(step_record.ended_at for step_record in self.step_records)
            - self.step_records[0].started.at
        )

    def batches(self) -> list[list[StepRecord]]:
        """The steps in order, with those that ran at the same time together."""
        batches: list[list[StepRecord]] = []
        for step_record in self.step_records:
            if batches and any(
                not x.finished or x.ended_at > step_record.started.at for x in batches[-1]
            ):
                batches[-1].append(step_record)
            else:
                batches.append([step_record])
        return batches

    @property
    def pids(self) -> list[int]:
        return list(dict.fromkeys(step_record.started.pid for step_record in self.step_records))

    @property
    def insides(self) -> list[Inside]:
        return [x.finished.inside for x in self.step_records if x.finished and x.finished.inside]

    @property
    def file_bytes(self) -> int | None:
        """What a save wrote, or what a load read, its GPU data included."""
        own = next((x for x in self.step_records if x.file_bytes is not None), None)
        if own and own.step is Task.LOAD:
            return (own.file_bytes or 0) + sum(each.read_bytes for each in self.insides)
        return own.file_bytes if own else None

    @property
    def boosted(self) -> bool:
        return any(step_record.started.boosted for step_record in self.step_records)

    def reasons(self) -> list[str]:
        """Why it was refused, or why it failed."""
        error = [self.finished.error] if self.finished and self.finished.error else []
        return [check.text for check in (self.plan.refusals if self.plan else ())] + error

    def warnings(self, name: str) -> list[str]:
        """What the check of this name warned of, in the plan or later."""
        checks = (*(self.plan.checks if self.plan else ()), *self.late_checks)
        return [each.text for each in checks if each.name == name and each.verdict is Verdict.WARN]

    def results(self) -> list[str]:
        """A line for each member: where it is now, and what it took."""
        lines = []
        for standing in self.finished.standings if self.finished else ():
            step_records = [
                step_record
                for step_record in self.step_records
                if step_record.started.pid == standing.pid
            ]
            line = f"{standing.pid} {standing.state or 'in an unknown state'}"
            copies = [step_record for step_record in step_records if step_record.bytes_per_second]
            if standing.problem:
                line += f": {standing.problem}"
            elif parks := [
                x
                for x in step_records[-1:]
                if x.step.is_parking and x.finished and not x.finished.error
            ]:
                took = text.duration(sum(x.seconds for x in step_records))
                if standing.state is State.PARKED or parks[0].step is Task.UNPARK:
                    line += f": {text.size(parks[0].size_bytes)} in {took}"
                    line += f", of which {text.size(parks[0].copied_in_all)} had to be copied"
                else:
                    line += f": {text.size(parks[0].copied_in_all)} copied ahead in {took}"
            elif standing.state is standing.before and all(
                x.step is not Task.SPILL for x in step_records
            ):
                line += ", as before"
            elif copies:
                size, seconds = (
                    copies[-1].started.image_bytes or 0,
                    sum(x.seconds for x in step_records),
                )
                speed = text.rate(size / seconds)
                if copies[-1].started.boosted:
                    speed += ", boosted"
                about = "about " if copies[-1].started.estimated else ""
                line += f": {about}{text.size(size)} in {text.duration(seconds)} ({speed})"
            lines.append(line + _where_the_image_is(standing) if step_records else line)
        return lines


def _where_the_image_is(standing: Standing) -> str:
    places = {"in RAM": standing.image_ram_bytes, "on disk": standing.image_disk_bytes}
    held = [f"{text.size(count)} {place}" for place, count in places.items() if count]
    return f"; it takes {' and '.join(held)}" if held else ""
