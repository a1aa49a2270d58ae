"""The pane that plots a transfer: live, finished, replayed, or two of them overlaid."""

import math
import textwrap
import time
from functools import partial

from rich.text import Text

from ckpttui.measure import series
from ckpttui.measure.timeline import StepRecord, Timeline
from ckpttui.model.events import Source, Task
from ckpttui.settings.themes import Palette
from ckpttui.support import text
from ckpttui.tui import paint
from ckpttui.tui.base import in_background, palette_of
from ckpttui.tui.plots import chart
from ckpttui.tui.widgets.lines import Lines

_REDRAW_INTERVAL = 0.15
_BAR_WIDTH = 14


class TransferPlot(Lines):
    def __init__(self, when_empty: str = "") -> None:
        super().__init__(classes="pane")
        self.timelines: list[Timeline] = []
        self._names: list[str] = []
        self._simulated = False
        self._span: float | None = None
        self._when_empty = when_empty
        self._drawing = self._stale = False
        self._drawn_at = 0.0

    def plot(
        self,
        timelines: list[Timeline],
        names: list[str],
        simulated: bool,
        span: float | None = None,
    ) -> None:
        self.timelines, self._names, self._simulated, self._span = timelines, names, simulated, span
        self.redraw()

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self.redraw())

    def on_resize(self) -> None:
        self.redraw()

    @property
    def settled(self) -> bool:
        return not self._drawing

    def redraw(self) -> None:
        """However often it is asked, one drawing is under way at a time, and the last is fresh."""
        self._stale = True
        if not self._drawing:
            self._drawing = True
            self.set_timer(
                max(0.001, self._drawn_at + _REDRAW_INTERVAL - time.monotonic()), self._draw
            )

    def _draw(self) -> None:
        self._stale, self._drawn_at = False, time.monotonic()
        palette = palette_of(self)
        badge = paint.simulated_badge(self._simulated, palette)
        self.entitle(
            paint.line(badge, " vs ".join(self._names) or "transfer", (", GiB/s", palette.muted))
        )
        timelines = [timeline.frozen_copy() for timeline in self.timelines if timeline.step_records]
        if not timelines:
            return self._drawn(
                paint.block(
                    (line, palette.muted)
                    for line in [
                        "",
                        *textwrap.wrap(self._when_empty, max(1, self.content_size.width)),
                    ]
                )
            )
        work = partial(_compose, timelines, self._names, self._span, self.content_size, palette)
        return in_background(self, work, self._drawn, lambda error: self._drawn(paint.line(error)))

    def _drawn(self, picture: Text) -> None:
        self.show(list(picture.split(allow_blank=True)))
        self._drawing = False
        if self._stale:
            self.redraw()


def _compose(
    timelines: list[Timeline],
    names: list[str],
    span: float | None,
    size: tuple[int, int],
    palette: Palette,
) -> Text:
    width, height = size
    span = span or max(map(_span_of, timelines))
    resolution = span / max(1, width)
    first = timelines[0]
    ceiling = series.link_rate(first.step_records)
    unmeasured = [at for timeline in timelines for at in series.unmeasured_moments(timeline)]

    def runs(timeline: Timeline, quantity: series.Quantity) -> list[list[series.Point]]:
        return list(series.lines(timeline, quantity, resolution))

    if len(timelines) == 1:
        link = [
            chart.Curve(runs(first, "to_gpu"), palette.to_gpu),
            chart.Curve(runs(first, "to_host"), palette.to_host),
        ]
        # A step's own direction goes on top of the little that flows the other way.
        restores = any(step_record.step.copies_in for step_record in first.step_records)
        staging = chart.Curve(runs(first, "staged"), palette.staging, chart.DOTS)
        curves = [*link[:: -1 if restores else 1], staging]
        is_two_way = any(map(_is_two_way, first.batches()))
        legend = _legend(first, ceiling, unmeasured, width, palette, is_two_way)
        status = [_status(first, width, palette)]
        if is_two_way:  # one area would hide the other, so each gets half of the height
            out, back = (chart.Chart([each], unmeasured, [], ceiling, span) for each in link[::-1])
            half = (height - 3) // 2
            upper = chart.draw(out, width, half + 1, palette)[:-1]  # without its time axis
            lower = chart.draw(back, width, height - 2 - half, palette)
            return paint.block([legend, *upper, *lower, *status] if upper else status)
    else:
        looks = ((palette.to_host, chart.AREA), (palette.locked, chart.DOTS))
        curves, status = [], []
        for timeline, name, (colour, marker) in zip(timelines, names, looks, strict=False):
            if any(step_record.step.copies_out for step_record in timeline.step_records):
                curves.append(chart.Curve(runs(timeline, "to_host"), colour, marker))
            if any(step_record.step.copies_in for step_record in timeline.step_records):
                curves.append(chart.Curve(runs(timeline, "to_gpu"), colour, marker))
            summary = _status(timeline, width - len(name) - 4, palette)
            status.append(paint.line((f"{marker} {name}: ", colour), summary))
        legend = paint.line(("Bytes over the link; staging is left out", palette.muted))
    rulers = [list(series.marks(timeline)) for timeline in timelines]
    drawn = chart.draw(
        chart.Chart(curves, unmeasured, rulers, ceiling, span),
        width,
        height - 1 - len(status),
        palette,
    )
    return paint.block([legend, *drawn, *status] if drawn else status)


def _is_two_way(batch: list[StepRecord]) -> bool:
    return any(x.step.copies_out for x in batch) and any(x.step.copies_in for x in batch)


def _span_of(timeline: Timeline) -> float:
    """A running transfer gets room for what is left, in steps, so that the axis holds still."""
    if not (step_record := timeline.current):
        return timeline.seconds
    expected = max(0.5, timeline.seconds + (step_record.progress().seconds_left or 0))
    return float(1.5 ** math.ceil(math.log(expected, 1.5)))


def _legend(
    timeline: Timeline,
    ceiling: float | None,
    unmeasured: list[float],
    width: int,
    palette: Palette,
    is_two_way: bool,
) -> Text:
    steps = {step_record.step for step_record in timeline.step_records}
    sources = [
        step_record.samples[-1].source
        for step_record in timeline.step_records
        if step_record.samples
    ]
    wide = width > 70
    parts = []
    if steps & {Task.CHECKPOINT, Task.PARK, Task.PREPARE}:
        if not is_two_way:
            parts.append((f"• staging{' (RssAnon)' if wide else ''}", palette.staging))
        parts.append(("█ GPU→host", palette.to_host))
    if steps & {Task.RESTORE, Task.UNPARK}:
        parts.append(("█ host→GPU", palette.to_gpu))
    if steps & {Task.SPILL, Task.DUMP, Task.LOAD}:
        parts.append(("• files", palette.staging))
    if ceiling:
        parts.append((f"┄ link {text.rate(ceiling).split()[0]}", palette.muted))
    if unmeasured:
        parts.append((f"{chart.GAP} late sample", palette.danger))
    if sources and (wide or sources[-1] is Source.NONE):
        parts.append((f"({sources[-1]})", palette.muted))
    return Text("  ").join(map(paint.line, parts))


def _status(timeline: Timeline, width: int, palette: Palette) -> Text:
    if step_record := timeline.current:
        if not step_record.samples:
            return paint.line(f"{text.ongoing(step_record.step)} {step_record.started.pid}")
        progress = step_record.progress()
        return paint.line(
            paint.bar(progress.fraction, _BAR_WIDTH, palette.accent, palette), f" {progress}"
        )
    failed = any(
        step_record.finished and step_record.finished.error for step_record in timeline.step_records
    )
    summary = ", ".join(map(str, timeline.step_records))
    if len(summary) > width:
        summary = (
            ", ".join(
                str(step_record) for step_record in timeline.step_records if step_record.copies
            )
            or summary
        )
    return paint.line((summary, palette.danger if failed else "bold"))
