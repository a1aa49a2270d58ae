"""Where the timeline stands: its stretch of time, its cursor and its selected process."""

import time
from typing import NamedTuple

from ckpttui.journal.account import DAYS_IN_DETAIL
from ckpttui.journal.database import DAY
from ckpttui.journal.reader import Reader
from ckpttui.journal.waits import Wait, waits_in
from ckpttui.model.journal import Event, Life, Spent

HOUR = 3600
# The seconds that one column may stand for.
STEPS = (
    *(0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 120, 300, 600, 1200),
    *(HOUR, 2 * HOUR, 6 * HOUR, 12 * HOUR, DAY),
)
_FIRST_SECONDS, _LEAST_FIRST_SECONDS = 600, 30
_LAG = 60  # the journal is written at most this much later than things happen
_MOMENT, _LEAD_COLUMNS = 0.001, 4


class Window(NamedTuple):
    """Each column is a fixed slot of local time, so that nothing wavers as it scrolls."""

    start: float
    step: float
    columns: int

    @classmethod
    def placing(cls, at: float, column: int, step: float, columns: int) -> "Window":
        offset = time.localtime(at).tm_gmtoff
        return cls(((at + offset) // step - column) * step - offset, step, columns)

    @property
    def end(self) -> float:
        return self.time_of(self.columns)

    def time_of(self, column: float) -> float:
        return self.start + column * self.step

    def column_of(self, at: float) -> int:
        return int((at - self.start) // self.step)


class View(NamedTuple):
    window: Window
    now: float
    cursor: float
    lives: list[Life]  # every process of the window
    top: int  # the first of them that is shown
    spent: dict[int, list[Spent]]  # for those that are shown
    selected: Life | None
    wait: Wait | None  # under the cursor
    events: list[Event]  # the selected process's latest, up to the end of the cursor's column
    remark: str  # on the last command


class Browser:
    """Its methods read the journal, so they may be slow and may raise `BadFile`."""

    def __init__(self, journal: Reader, columns: int, rows: int, pid: int | None = None) -> None:
        """It opens on the last minutes in which anything was shared, and on `pid` if it can."""
        self._journal, self._rows, self._top, self._remark = journal, rows, 0, ""
        self._cursor: float | None = None  # with none, it follows the present
        self._loaded: tuple[Window, list[Life]] | None = None
        self._loaded_at = 0.0
        end = now = time.time()
        if not (lives := journal.lives(now - _FIRST_SECONDS, now)):
            for event in journal.latest(1):
                end = self._cursor = min(event.at, now)
                lives = journal.lives(end - _FIRST_SECONDS, end)
        known = end - min((each.first_at for each in lives), default=0)
        seconds = max(_LEAST_FIRST_SECONDS, min(known, _FIRST_SECONDS))
        step = next((each for each in STEPS if each * (columns - 1) >= seconds), STEPS[-1])
        self._window = Window.placing(end, columns - 1, step, columns)
        chosen = max(lives, key=lambda x: (x.subject.pid == pid, x.last_at), default=None)
        self._selected = chosen

    def resize(self, columns: int, rows: int) -> None:
        old, self._rows = self._window, rows
        self._window = Window.placing(
            old.time_of(old.columns - 0.5), columns - 1, old.step, columns
        )
        self._reveal_cursor()

    def move(self, columns: int) -> None:
        window = self._window
        self._put_cursor(window.time_of(window.column_of(self._at) + columns + 0.5))
        column = window.column_of(self._at)
        self._place_cursor(max(0, min(column, window.columns - 1)), window.step)

    def scroll(self, direction: int) -> None:
        """By half of the width."""
        window, column = self._window, self._window.column_of(self._at)
        self._put_cursor(self._at + direction * (window.columns // 2) * window.step)
        self._place_cursor(column, window.step)

    def zoom(self, direction: int) -> None:
        window = self._window
        step = STEPS[max(0, min(STEPS.index(window.step) - direction, len(STEPS) - 1))]
        if direction > 0 or window.end - window.start < DAYS_IN_DETAIL * DAY:
            self._place_cursor(window.column_of(self._at), step)

    def go_to(self, at: float) -> None:
        self._put_cursor(at)
        self._reveal_cursor()

    def select(self, by: int) -> None:
        if lives := self._lives():
            self._selected = lives[max(0, min(self._index(lives) + by, len(lives) - 1))]

    def page(self, direction: int) -> None:
        self.select(direction * self._rows)

    def point(self, column: int, row: int) -> None:
        """A place outside the columns or the rows changes only the other of the two."""
        if 0 <= row < min(self._rows, len(lives := self._lives()) - self._top):
            self._selected = lives[self._top + row]
        if 0 <= column < self._window.columns:
            self._put_cursor(self._window.time_of(column + 0.5))

    def go_to_wait(self, direction: int) -> None:
        """To the selected process's next wait, or to its previous one."""
        if not (life := self._selected):
            return
        here, later = self._under_cursor(life)[0], direction > 0
        at = (here.ended_at if later else here.began_at) if here else self._at
        if found := self._journal.nearest_wait(life.subject.key, at, later):
            self.go_to(found.at)
        else:
            self._remark = f"It has no {'later' if later else 'earlier'} wait."

    def go_to_longest_wait(self) -> None:
        """Of any process, among the waits that ended in the window."""
        if ending := self._journal.longest_wait(self._window.start, self._window.end):
            self._selected = Life(ending.subject, ending.at, ending.at)
            self.go_to(ending.at - min(_MOMENT, (ending.wait_seconds or 0) / 2))
        else:
            self._remark = "No wait ended in this time. Press - to see more of it."

    def renew(self) -> None:
        """Takes in what has happened since the last view."""
        if self._cursor is None:
            self._place_cursor(self._window.columns - 1, self._window.step)
        now = time.time()
        if self._loaded and self._window.end > now - _FIRST_SECONDS:
            # A month may have tens of thousands of processes, and few of them can have changed.
            window, lives = self._loaded
            fresh = self._journal.lives(max(window.start, self._loaded_at - _LAG), window.end)
            by_key = {each.subject.key: each for each in (*lives, *fresh)}
            self._loaded, self._loaded_at = (window, sorted(by_key.values(), key=_order)), now

    def view(self) -> View:
        window, lives = self._window, self._lives()
        index = self._index(lives)
        self._selected = selected = lives[index] if lives else None
        around = self._rows // 4  # its neighbours are the likeliest to be in its way
        top = max(self._top, index + around - self._rows + 1)
        top = min(top, index - around, len(lives) - self._rows)
        self._top = top = max(0, top)
        keys = [each.subject.key for each in lives[top : top + self._rows]]
        spent = self._journal.spent(keys, *window)
        wait, events = self._under_cursor(selected) if selected else (None, [])
        remark, self._remark = self._remark, ""
        return View(
            window, time.time(), self._at, lives, top, spent, selected, wait, events, remark
        )

    @property
    def _at(self) -> float:
        last_moment = self._window.end - _MOMENT
        return min(time.time(), last_moment) if self._cursor is None else self._cursor

    def _put_cursor(self, at: float) -> None:
        now = time.time()
        self._cursor = None if at >= now else max(at, 0.0)
        if self._cursor is None:
            self._window = Window.placing(now, self._window.columns - 1, *self._window[1:])

    def _place_cursor(self, column: int, step: float) -> None:
        """Scrolls until the cursor is in that column, but never into the future."""
        columns, now = self._window.columns, time.time()
        latest = Window.placing(now, columns - 1, step, columns)
        at = now if self._cursor is None else self._cursor
        self._window = min(Window.placing(at, column, step, columns), latest)
        if self._cursor is None:
            self._window = latest

    def _reveal_cursor(self) -> None:
        """With some of what came before it."""
        if not self._window.time_of(_LEAD_COLUMNS) <= self._at < self._window.end:
            self._place_cursor(self._window.columns // 2, self._window.step)

    def _lives(self) -> list[Life]:
        if not (self._loaded and self._loaded[0] == self._window):
            self._loaded_at = time.time()
            lives = self._journal.lives(self._window.start, self._window.end)
            self._loaded = self._window, sorted(lives, key=_order)
        return self._loaded[1]

    def _index(self, lives: list[Life]) -> int:
        key = self._selected.subject.key if self._selected else None
        return next((index for index, each in enumerate(lives) if each.subject.key == key), 0)

    def _under_cursor(self, life: Life) -> tuple[Wait | None, list[Event]]:
        """Where the cursor is not right on a wait, the longest one in its column counts."""
        at, column = self._at, self._window.column_of(self._at)
        since, until = self._window.time_of(column), self._window.time_of(column + 1)
        events = self._journal.around(life.subject.key, since, until)
        waits = (x for x in waits_in(events, life.last_at) if x.began_at < until)
        wait = max(
            (each for each in waits if each.ended_at > since),
            key=lambda each: (each.began_at <= at <= each.ended_at, each.seconds),
            default=None,
        )
        return wait, [each for each in events if each.at < until]


def _order(life: Life) -> tuple[bool, tuple[int, ...], float]:
    """Those of one GPU are together, since they are in each other's way."""
    return not life.subject.gpus, life.subject.gpus, life.first_at
