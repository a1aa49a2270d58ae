"""The timeline's lines. Pure."""

import math
import textwrap
import time
from collections.abc import Iterator
from typing import NamedTuple

from rich.text import Text

from ckpttui.journal import wording
from ckpttui.journal.database import DAY
from ckpttui.journal.waits import Wait
from ckpttui.model.journal import Event, Life
from ckpttui.settings.themes import Palette
from ckpttui.support import moments, text
from ckpttui.tui import paint
from ckpttui.tui.plots import chart
from ckpttui.tui.table.rows import CURSOR
from ckpttui.tui.timeline import signs
from ckpttui.tui.timeline.browser import HOUR, View, Window

HEADING_LINES = 2
_TICK_SECONDS = (
    *(1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR),
    *(DAY, 2 * DAY, 7 * DAY, 14 * DAY),
)
_LEAST_TICK_COLUMNS = 11


class Margin(NamedTuple):
    """The widths of what stands to the left of the time. With 0, a column is left out."""

    name: int
    pid: int
    user: int
    gpu: int

    @classmethod
    def of(cls, width: int) -> "Margin":
        if width < 100:
            return cls(16, 0, 7, 4)
        return cls(20, 8, 9, 4) if width < 160 else cls(32, 8, 13, 4)

    @property
    def width(self) -> int:
        return 2 + sum(self)

    def cells(self, *words: str) -> list[str]:
        widths = zip(words, self, strict=True)
        return [paint.fitted(each, width - 1) + " " if width else "" for each, width in widths]


def title(view: View) -> str:
    window = view.window
    form = "%b %d %H:%M:%S" if window.step < 60 else "%b %d %H:%M"
    start, end = (moments.local(each, form) for each in (window.start, window.end))
    end = "now" if window.end > view.now else end.removeprefix(start[:7])
    return f"Timeline: {start} to {end}, {_length(window.step)} a column"


def lines(view: View, margin: Margin, palette: Palette) -> list[Text]:
    window, column = view.window, view.window.column_of(view.cursor)
    stamp = moments.stamp(view.cursor, view.now)
    pointer = f"▼ {stamp}" if column + len(stamp) + 2 <= window.columns else f"{stamp} ▼"
    indent = margin.width + column - pointer.index("▼")
    titles = "".join(margin.cells("PROCESS", "PID", "USER", "GPU"))
    heading = [
        paint.line(" " * indent, (pointer, f"bold {palette.accent}")),
        paint.line(("  " + titles, "bold"), (_ticks(window), palette.muted)),
    ]
    blockers = {each.key for each in view.wait.in_the_way} if view.wait else set()
    shown = view.lives[view.top : view.top + len(view.spent)]
    return [*heading, *(_row(x, view, x.subject.key in blockers, margin, palette) for x in shown)]


def legend(view: View, palette: Palette) -> Text:
    meanings = {
        signs.AWAKE + signs.PARTLY_AWAKE: "awake",
        signs.WAITING + signs.BRIEFLY_WAITING: "waiting",
        signs.AWAY: "asleep or frozen",
        signs.IN_THE_WAY: "in the way",
    }
    parts = [
        paint.line(signs.coloured(each, palette), (f" {meaning}  ", palette.muted))
        for each, meaning in meanings.items()
    ]
    shown, count = len(view.spent), len(view.lives)
    rows = f"rows {view.top + 1}-{view.top + shown} of {count}" if shown < count else ""
    return paint.line("  ", *parts, rows)


def explanation(view: View, width: int, height: int, palette: Palette) -> tuple[Text, list[Text]]:
    """The title and the lines of the pane that tells what is under the cursor."""
    remark = [paint.line((view.remark, f"bold {palette.locked}"))] if view.remark else []
    if not (life := view.selected):
        advice = "`ckpttui share` records what happens to the processes that it looks after."
        return Text(), [*remark, paint.line("Nothing was shared in this time."), paint.line(advice)]
    subject = life.subject
    name = paint.line((wording.label(subject), "bold"), (f" of {subject.user}", palette.muted))
    if view.wait:
        top, events = [*_summary(view.wait, view.now, palette)], view.wait.events
    else:
        is_known = life.first_at <= view.cursor <= life.last_at + view.window.step
        state = "It did not wait here." if is_known else "It was not shared at this time."
        keys = paint.hints([("p", "previous wait"), ("n", "next wait")], palette)
        top, events = [paint.line(state, "  ", keys)], view.events
    room = max(0, height - len(remark) - len(top))
    told = [line for each in events[-room:] for line in _told(each, view.now, width, palette)]
    if view.wait and len(events) > 1 and (len(told) > room or len(events) > room):
        # Its first cause and its end say the most.
        first, last = (_told(events[x], view.now, width, palette) for x in (0, -1))
        between = f"{text.counted(len(events) - 2, 'more event')}: `ckpttui log` has them"
        told = [*first, *[paint.line((between, palette.muted))] * (len(events) > 2), *last][:room]
    return name, [*remark, *top, *told[-room:]][:height]


def _summary(wait: Wait, now: float, palette: Palette) -> Iterator[Text]:
    length, since = text.duration(wait.seconds), moments.stamp(wait.ended_at - wait.seconds, now)
    verb = "Waited" if wait.is_over else "Has waited"
    yield paint.line((f"{verb} {length}", f"bold {palette.locked}"), f", from {since} on")
    names = [
        f"{wording.label(x)} of {x.user}"
        if x.command and x.user != text.UNKNOWN
        else wording.label(x)
        for x in wait.in_the_way
    ]
    if names:
        yield paint.line("In the way: ", (", ".join(names), f"bold {palette.danger}"))


def _told(event: Event, now: float, width: int, palette: Palette) -> list[Text]:
    stamp = f"{moments.stamp(event.at, now)} "
    parts = textwrap.wrap(wording.sentence(event), max(10, width - len(stamp)))
    return [
        paint.line((" " * len(stamp) if index else stamp, palette.muted), part)
        for index, part in enumerate(parts)
    ]


def _row(life: Life, view: View, is_in_the_way: bool, margin: Margin, palette: Palette) -> Text:
    subject, window, is_selected = life.subject, view.window, life is view.selected
    back = f"on {palette.selection}" if is_selected else ""
    gutter = CURSOR if is_selected else signs.IN_THE_WAY if is_in_the_way else " "
    colour = palette.danger if is_in_the_way else palette.text
    name, *facts = margin.cells(
        wording.name(subject, margin.name - 1),
        str(subject.pid),
        subject.user,
        ",".join(map(str, subject.gpus)) or "-",
    )
    cells = [signs.sign(each, window.step) for each in view.spent[subject.key]]
    column = window.column_of(view.cursor)
    under = cells[column] if cells[column] != " " else "│"
    return paint.line(
        (f"{gutter} ", f"bold {palette.accent if is_selected else colour} {back}"),
        (name, f"{'bold' * (is_selected or is_in_the_way)} {colour} {back}"),
        ("".join(facts), f"{palette.muted} {back}"),
        signs.coloured(cells[:column], palette, back),
        signs.coloured(under, palette, f"on {palette.text if is_selected else palette.border}"),
        signs.coloured(cells[column + 1 :], palette, back),
    )


def _ticks(window: Window) -> str:
    """Midnight is marked with its date."""
    least = _LEAST_TICK_COLUMNS * window.step
    every = next((each for each in _TICK_SECONDS if each >= least), _TICK_SECONDS[-1])
    offset, placed = time.localtime(max(0, window.start)).tm_gmtoff, []
    for count in range(math.ceil((window.start + offset) / every), 1 << 62):
        at = count * every - time.localtime(max(0, count * every - offset)).tm_gmtoff
        if at >= window.end:
            break
        form = "%b %d" if count * every % DAY == 0 else "%H:%M" if every >= 60 else "%H:%M:%S"
        placed.append((window.column_of(at + window.step / 100), f"│{moments.local(at, form)}"))
    return chart.labels(placed, window.columns)


def _length(seconds: float) -> str:
    units = (("d", DAY), ("h", HOUR), ("min", 60))
    unit, length = next((each for each in units if seconds >= each[1]), ("s", 1))
    return f"{seconds / length:g} {unit}"
