"""A transfer's samples as lines to plot: rates over time, broken wherever a sample is missing."""

from collections.abc import Container, Iterator
from itertools import groupby
from typing import Literal, NamedTuple

from msgspec.structs import replace

from ckpttui.measure.timeline import Leg, Timeline
from ckpttui.model.events import Sample, Source, Task
from ckpttui.support.text import MIB

Quantity = Literal["to_host", "to_gpu", "staged"]
# The driver copies 2 MiB at a time: a bucket with only a few pieces would show their rounding.
_SMALLEST_BUCKET = 16 * MIB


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
    """Unbroken runs of points at least `resolution` seconds long. No byte is lost or made up."""
    for legs in (batch for batch in timeline.batches() if batch[0].step in steps):
        start = timeline.legs[0].started.at
        link, samples = legs[0].started.link_bytes_per_second, _as_one(legs)
        shortest = max(resolution, _SMALLEST_BUCKET / link if link else 0)
        for missing, run in groupby(samples, lambda each: getattr(each, quantity) is None):
            if not missing:
                yield [
                    Point(bucket[-1].at - start, seconds, _total(bucket, quantity) / seconds)
                    for bucket, seconds in _buckets(list(run), shortest)
                    if seconds > 0
                ]


def gaps(timeline: Timeline) -> list[float]:
    """The moments at which the link's traffic is unknown, because a sample came too late."""
    return [
        sample.at - sample.seconds / 2 - timeline.legs[0].started.at
        for leg in timeline.legs
        for sample in leg.samples
        if sample.to_host is None and sample.source is not Source.NONE
    ]


def marks(timeline: Timeline) -> Iterator[Mark]:
    """Where each step, or each phase of a copying step, begins."""
    for leg, *_ in timeline.batches():
        start = timeline.legs[0].started.at
        if not (leg.copies and leg.samples):
            yield Mark(leg.started.at - start, leg.step)
            continue
        for phase, run in groupby(leg.samples, lambda sample: sample.phase):
            first = next(run)
            yield Mark(max(0.0, first.at - first.seconds - start), phase)


def _as_one(legs: list[Leg]) -> list[Sample]:
    """The samples of all in order, each covering the time since the one before."""
    if len(legs) == 1:
        return legs[0].samples
    samples = sorted((sample for leg in legs for sample in leg.samples), key=lambda x: x.at)
    starts = [legs[0].started.at, *(sample.at for sample in samples)]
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
    if held:  # too short to stand alone, if it can join the one before
        earlier, earlier_seconds = buckets.pop() if buckets else ([], 0.0)
        buckets.append((earlier + held, earlier_seconds + seconds))
    return buckets


def _total(samples: list[Sample], quantity: Quantity) -> int:
    return sum(getattr(sample, quantity) for sample in samples)
