"""A transfer's samples as lines to plot: rates over time, broken wherever a sample is missing."""

from collections.abc import Container, Iterable, Iterator
from itertools import groupby
from typing import Literal, NamedTuple

from msgspec.structs import replace

from ckpttui.measure.timeline import StepRecord, Timeline
from ckpttui.model.events import Sample, Source, Task
from ckpttui.support.text import MIB

Quantity = Literal["to_host", "to_gpu", "staged"]
# The driver copies 2 MiB at a time: a bucket with only a few pieces would show their rounding.
_SMALLEST_BUCKET = 16 * MIB
# A plain copy from pinned memory reaches this share of a link's signalling rate.
PINNED_SHARE = 0.87
_LINK_WITHIN = 2


class Point(NamedTuple):
    end: float  # seconds into the transfer
    seconds: float
    rate: float  # bytes a second


class Mark(NamedTuple):
    at: float
    label: str


def lines(
    timeline: Timeline, quantity: Quantity, resolution: float, steps: Container[Task] = tuple(Task)
) -> Iterator[list[Point]]:
    """Yields each run without gaps, as points that cover at least `resolution` seconds.

    The area under the points equals the bytes that were sampled.
    """
    for step_records in (batch for batch in timeline.batches() if batch[0].step in steps):
        start = timeline.step_records[0].started.at
        link, samples = step_records[0].started.link_bytes_per_second, _merged_samples(step_records)
        shortest = max(resolution, _SMALLEST_BUCKET / link if link else 0)
        for missing, run in groupby(samples, lambda each: getattr(each, quantity) is None):
            if not missing:
                yield [
                    Point(bucket[-1].at - start, seconds, _total(bucket, quantity) / seconds)
                    for bucket, seconds in _buckets(list(run), shortest)
                    if seconds > 0
                ]


def link_rate(step_records: Iterable[StepRecord]) -> float | None:
    """What the fastest of their links can carry: the baseline of every plot and diagnosis."""
    rates = (each.started.link_bytes_per_second for each in step_records)
    signalling = max(filter(None, rates), default=None)
    return signalling and signalling * PINNED_SHARE


def shows_link(link: float | None, peak: float) -> bool:
    """Whether a plot's axis should reach the link's rate, which would flatten a slow transfer."""
    return link is not None and (not peak or link <= _LINK_WITHIN * peak)


def unmeasured_moments(timeline: Timeline) -> list[float]:
    """The moments at which the link's traffic is unknown, because a sample came too late."""
    return [
        sample.at - sample.seconds / 2 - timeline.step_records[0].started.at
        for step_record in timeline.step_records
        for sample in step_record.samples
        if sample.to_host is None and sample.source is not Source.NONE
    ]


def marks(timeline: Timeline) -> Iterator[Mark]:
    """Where each step, or each phase of a copying step or a load, begins."""
    for step_record, *_ in timeline.batches():
        start = timeline.step_records[0].started.at
        if not ((step_record.copies or step_record.step is Task.LOAD) and step_record.samples):
            yield Mark(step_record.started.at - start, step_record.step)
            continue
        for phase, run in groupby(step_record.samples, lambda sample: sample.phase):
            first = next(run)
            yield Mark(max(0.0, first.at - first.seconds - start), phase)


def _merged_samples(step_records: list[StepRecord]) -> list[Sample]:
    """Merges the steps' samples in order. Each then covers the time since the one before."""
    if len(step_records) == 1:
        return step_records[0].samples
    samples = sorted(
        (sample for step_record in step_records for sample in step_record.samples),
        key=lambda x: x.at,
    )
    starts = [step_records[0].started.at, *(sample.at for sample in samples)]
    return [replace(x, seconds=x.at - start) for x, start in zip(samples, starts, strict=False)]


def _buckets(samples: list[Sample], shortest: float) -> list[tuple[list[Sample], float]]:
    buckets: list[tuple[list[Sample], float]] = []
    held: list[Sample] = []
    seconds = 0.0
    for sample in samples:
        held.append(sample)
        seconds += sample.seconds
        if seconds >= shortest:
            buckets.append((held, seconds))
            held, seconds = [], 0.0
    if held:  # The rest is too short for a bucket, so it joins the last one.
        earlier, earlier_seconds = buckets.pop() if buckets else ([], 0.0)
        buckets.append((earlier + held, earlier_seconds + seconds))
    return buckets


def _total(samples: list[Sample], quantity: Quantity) -> int:
    return sum(getattr(sample, quantity) for sample in samples)
