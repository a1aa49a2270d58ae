"""Draws one transfer as SVG, or several on the same axes."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, tostring

from ckpttui.history import describe
from ckpttui.history.recording import Recording
from ckpttui.measure import series
from ckpttui.measure.timeline import Timeline
from ckpttui.model.events import Task
from ckpttui.settings.themes import ROLES, Palette, load_palettes
from ckpttui.support import text

# Each transfer in a comparison gets one of these theme roles.
COLOURS = ("to_host", "to_gpu", "staging", "running", "danger")
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 900, 56, 884, 64, 324
_RULER_HEIGHT, _LETTER_WIDTH, _POINTS = 26, 7, 300
_HIGHEST_RATE = 1e15  # A damaged recording can give any rate, even an infinite one.
_DIRECTIONS: dict[Task, tuple[series.Quantity, str]] = {
    Task.CHECKPOINT: ("to_host", "GPU → host"),
    Task.RESTORE: ("to_gpu", "host → GPU"),
    Task.PARK: ("to_host", "GPU → host"),
    Task.UNPARK: ("to_gpu", "host → GPU"),
}
_HOST_CURVES = (
    (
        {Task.CHECKPOINT, Task.PARK, Task.PREPARE},
        "staging (RssAnon rising, not transfer)",
        "staging",
    ),
    ({Task.DUMP}, "host → files", "running"),
    ({Task.LOAD}, "files → host", "running"),
)


class _Curve(NamedTuple):
    name: str
    colour: str
    runs: list[list[series.Point]]
    filled: bool = True


class _Axes(NamedTuple):
    seconds: float
    rate: float

    def x(self, at: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * min(1.0, max(0.0, at / self.seconds))

    def y(self, rate: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * min(1.0, rate / self.rate)


def as_file(recordings: Sequence[Recording]) -> bytes:
    figure = plot(recordings)
    figure.insert(0, _tag("style", theme_css()))
    return tostring(figure, encoding="unicode").encode() + b"\n"


def theme_css() -> str:
    """Defines a class and a variable for each theme role, light or dark as the reader prefers."""

    def rules(palette: Palette) -> str:
        variables = "".join(f"--{role}:{getattr(palette, role)};" for role in ROLES)
        classes = "".join(f".{role}{{color:{getattr(palette, role)}}}" for role in ROLES)
        return f":root{{{variables}}}{classes}"

    palettes = load_palettes()[0]
    light, dark = rules(palettes.get("light", palettes["dark"])), rules(palettes["dark"])
    return f"{light}@media(prefers-color-scheme:dark){{{dark}}}"


def plot(recordings: Sequence[Recording]) -> Element:
    timelines = [Timeline.of(each.events) for each in recordings]
    seconds = max(0.001, *(each.seconds for each in timelines))
    curves = list(_curves(recordings, timelines, seconds / _POINTS))
    step_records = [step_record for each in timelines for step_record in each.step_records]
    links = {each.started.link_bytes_per_second for each in step_records} - {None}
    link = series.link_rate(step_records)
    peak = max((point.rate for curve in curves for run in curve.runs for point in run), default=0)
    top = max(peak, link) if link and series.shows_link(link, peak) else peak
    axes = _Axes(seconds, 1.05 * min(_HIGHEST_RATE, max(top, text.MIB)))
    height = _BOTTOM + 36 + _RULER_HEIGHT * len(timelines)
    title = " vs ".join(map(describe.name, recordings))
    figure = _tag(
        "svg",
        _tag("title", title),
        _tag("rect", width=_WIDTH, height=height, class_="background", fill="currentColor"),
        _label(title, _LEFT, 20, "text", font_weight="bold", font_size=14),
        *_grid(axes),
        *(shape for curve in curves for shape in _shapes(curve, axes)),
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {_WIDTH} {height}",
        role="img",
        font_family="system-ui, sans-serif",
        font_size=12,
    )
    legend = [(f"{'■' if each.filled else '┄'} {each.name}", each.colour) for each in curves]
    if link:
        words = f"{'fastest link' if len(links) > 1 else 'link'} {text.rate(link)}"
        if link <= axes.rate:
            figure.append(_line(_LEFT, axes.y(link), _RIGHT, axes.y(link), "muted", dashes="6 4"))
            figure.append(_label(words, _RIGHT, axes.y(link) - 5, "muted", text_anchor="end"))
        else:
            figure.append(_label(f"↑ {words}", _RIGHT, _TOP - 5, "muted", text_anchor="end"))
    if unmeasured := [axes.x(at) for each in timelines for at in series.unmeasured_moments(each)]:
        figure.extend(_line(x, _BOTTOM - 8, x, _BOTTOM, "danger") for x in unmeasured)
        legend.append(("| late sample", "danger"))
    keys = [
        _tag("tspan", words, class_=colour, dx=16, fill="currentColor") for words, colour in legend
    ]
    figure.append(_tag("text", *keys, x=_LEFT - 16, y=42))
    for row, timeline in enumerate(timelines):
        colour = COLOURS[row] if len(timelines) > 1 else "muted"
        figure.extend(_ruler(timeline, axes, _BOTTOM + 30 + row * _RULER_HEIGHT, colour))
    return figure


def _curves(
    recordings: Sequence[Recording], timelines: list[Timeline], resolution: float
) -> Iterator[_Curve]:
    """A comparison shows only the bytes over the link, which keeps it readable."""
    for recording, timeline, colour in zip(recordings, timelines, COLOURS, strict=False):
        steps = {step_record.step for step_record in timeline.step_records}
        moved = [
            _Curve(words, quantity, list(series.lines(timeline, quantity, resolution)))
            for step, (quantity, words) in _DIRECTIONS.items()
            if step in steps
        ]
        if len(recordings) > 1:
            runs = [run for curve in moved for run in curve.runs]
            yield _Curve(f"{recording.id} {describe.path_words(recording)}", colour, runs)
            continue
        yield from moved
        for tasks, words, role in _HOST_CURVES:
            if steps & tasks:
                runs = list(series.lines(timeline, "staged", resolution, tasks))
                yield _Curve(words, role, runs, filled=False)


def _shapes(curve: _Curve, axes: _Axes) -> Iterator[Element]:
    """Draws each point level for the time that it covers, so that areas stand for bytes."""
    for run in filter(None, curve.runs):
        corners = [
            f"{axes.x(at):.1f},{axes.y(point.rate):.1f}"
            for point in run
            for at in (point.end - point.seconds, point.end)
        ]
        first, last = axes.x(run[0].end - run[0].seconds), axes.x(run[-1].end)
        points = f"{first:.1f},{_BOTTOM} {' '.join(corners)} {last:.1f},{_BOTTOM}"
        yield _tag(
            "polyline",
            points=points,
            class_=curve.colour,
            fill="currentColor" if curve.filled else "none",
            fill_opacity="0.3",
            stroke="currentColor",
            stroke_dasharray="none" if curve.filled else "3 2",
        )


def _grid(axes: _Axes) -> Iterator[Element]:
    for gib in _ticks(axes.rate / text.GIB):
        y = axes.y(gib * text.GIB)
        yield _line(_LEFT, y, _RIGHT, y, "panel" if gib else "border")
        yield _label(f"{gib:g}", _LEFT - 8, y + 4, "muted", text_anchor="end")
    yield _label("GiB/s", _LEFT - 8, _TOP - 10, "muted", text_anchor="end")
    for at in _ticks(axes.seconds):
        yield _line(axes.x(at), _BOTTOM, axes.x(at), _BOTTOM + 4, "border")
        yield _label(f"{at:g} s", axes.x(at), _BOTTOM + 18, "muted", text_anchor="middle")


def _ticks(end: float) -> list[float]:
    """Returns at most eight round values, starting at zero."""
    power = 10.0 ** math.floor(math.log10(end / 7))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if end / (power * factor) <= 7)
    return [step * number for number in range(int(end / step) + 1)]


def _ruler(timeline: Timeline, axes: _Axes, y: float, colour: str) -> Iterator[Element]:
    """Draws a band for each phase. One that is too narrow for its name has only a tooltip."""
    marks = list(series.marks(timeline))
    ends = [mark.at for mark in marks[1:]] + [timeline.seconds]
    for mark, end in zip(marks, ends, strict=False):
        x, width = axes.x(mark.at), max(1.0, axes.x(end) - axes.x(mark.at) - 1)
        box = {"x": x, "y": y, "width": width, "height": 20, "rx": 3}
        style = {"class_": colour, "fill": "currentColor", "fill_opacity": "0.25"}
        yield _tag("rect", _tag("title", mark.label), **box, **style)
        if width > _LETTER_WIDTH * (len(mark.label) + 1):
            yield _label(mark.label, x + 5, y + 14, "text")


def _label(words: str, x: float, y: float, colour: str, **style: str | float) -> Element:
    return _tag("text", words, x=x, y=y, class_=colour, fill="currentColor", **style)


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, dashes: str = "none") -> Element:
    ends = {"x1": x1, "y1": y1, "x2": x2, "y2": y2}
    return _tag("line", **ends, class_=colour, stroke="currentColor", stroke_dasharray=dashes)


def _tag(name: str, /, *content: Element | str, **attributes: str | float) -> Element:
    """Builds an element. In an attribute's name, `_` stands for `-`, and `class_` for `class`."""
    element = Element(name)
    for key, value in attributes.items():
        shown = f"{value:.1f}" if isinstance(value, float) else str(value)
        element.set(key.rstrip("_").replace("_", "-"), shown)
    element.text = text.printable("".join(part for part in content if isinstance(part, str)))
    element.extend(part for part in content if not isinstance(part, str))
    return element
