"""Which processes the table shows, in what order, and in which columns."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial

from rich.cells import cell_len, set_cell_size

from ckpttui.model import Process, Snapshot
from ckpttui.settings.columns import COLUMNS, NOTHING, compact, state_mark
from ckpttui.settings.preferences import Grouping, Preferences
from ckpttui.settings.themes import Palette
from ckpttui.support import text
from ckpttui.support.command_line import short_name, shorten
from ckpttui.tui import advice, bars, paint
from ckpttui.tui.table import filtering, owners, totals
from ckpttui.tui.table.owners import OtherOwner
from ckpttui.tui.table.rows import Cells, Row

# Unless the config names them, these are part of the command's cell.
_WITH_THE_COMMAND = ("container", "title")
_NARROW = 160  # below this, figures lose their units' tails and SERVICE its tid
_NARROW_WIDTHS = {"state": 15, "gpu_mem": 7, "idle": 5, "age": 4, "rss_anon": 7, "service": 7}
_LEAST_FOR_COMMAND = 9
# Columns that are given up together, in that order, unless they leave this much to the command.
_DISPENSABLE = (
    (("guard",), 64),
    (("cpu", "age"), 60),
    (("fds", "vmas", "service"), 56),
    (("rss_anon",), 36),
    *(((name,), _LEAST_FOR_COMMAND) for name in ("idle", "user", "gpu", "gpu_util")),
)
_DISPENSABLE_BESIDE_DRIVER_COLUMNS = (
    (("cpu", "age"), 48),
    (("gpu_util", "idle"), 24),
    *(((name,), _LEAST_FOR_COMMAND) for name in ("user", "gpu", "guard")),
)
_ROOM_BESIDE_IMAGE, _LEAST_FOR_IMAGE = 24, len("24.0G parked, 24.0G in RAM")
_UNIT = re.compile(r"(?<=[0-9]) ([KMG]iB|s|min|h|d)\b")
_SWATCH = "▊"
_OF_OTHER_OWNERS = ("pid", "user", "gpu", "gpu_mem", "age")

_Group = tuple[bool, tuple[int, ...], str]  # whether it comes last, its GPUs, and its name


@dataclass
class TableLayout:
    chosen_columns: tuple[str, ...] | None = None
    preferences: Preferences = field(default_factory=Preferences)
    query: str = ""
    # These are from when it was last laid out.
    found: filtering.Found = field(default=filtering.Found(()))
    others: list[OtherOwner] = field(default_factory=list)
    widths: dict[str, int] = field(default_factory=dict)
    # The longest value that each column has held. A column never shrinks, so it does not jump.
    _longest: dict[str, int] = field(default_factory=dict)
    _narrow: bool = False
    _colours: dict[int, str] = field(default_factory=dict)  # as in the GPUs' bars

    def sort_on(self, column: str) -> None:
        chosen = self.preferences
        chosen.reverse, chosen.sort_by = column == chosen.sort_by and not chosen.reverse, column

    def shift_sort(self, by: int) -> None:
        if names := list(self.widths):
            chosen = self.preferences
            at = names.index(chosen.sort_by) if chosen.sort_by in names else -by
            chosen.sort_by, chosen.reverse = names[(at + by) % len(names)], False

    def column_at(self, x: int) -> str | None:
        for name, width in self.widths.items():
            if (x := x - width - 1) < 0:
                return name
        return None

    def lay_out(self, snapshot: Snapshot, room: int, palette: Palette) -> tuple[Cells, list[Row]]:
        grouping = self.preferences.grouping
        self.others = owners.other_owners(snapshot, remainder_by_gpu=grouping is Grouping.GPU)
        self._narrow, self.found = room < _NARROW, filtering.find(self.query, snapshot, self.others)
        self.widths, self._colours = (
            self._fit(snapshot, room),
            bars.holder_colours(snapshot, palette),
        )
        groups: dict[_Group, list[Process]] = {}
        for process in self._in_order(snapshot):
            groups.setdefault(_group_of(process, grouping, snapshot), []).append(process)
        wasteful, rows = advice.most_worth_freezing(snapshot), []
        for (*_, name), members in sorted(groups.items()):
            if grouping is not Grouping.NONE:
                rows.append(Row(None, partial(_caption, name, members, palette)))
            branches = _as_tree(members) if self.preferences.tree else ((x, "") for x in members)
            for process, branch in branches:
                cells = partial(
                    self._cells, process, branch, process is wasteful, snapshot, palette
                )
                rows.append(Row(owners.row_key(process), cache(cells)))
        return tuple(self._heading(name, palette) for name in self.widths), rows

    def _in_order(self, snapshot: Snapshot) -> list[Process]:
        shown, reverse = list(self.found.processes), self.preferences.reverse
        column = COLUMNS[self.preferences.sort_by]
        if amount := column.amount:
            sign = 1 if reverse else -1
            shown.sort(key=lambda each: (amount(each) is None, sign * (amount(each) or 0)))
        else:
            shown.sort(key=lambda each: column.cell(each, snapshot).lower(), reverse=reverse)
        # Those that cannot be frozen come after those that can.
        return sorted(shown, key=lambda x: (isinstance(x, OtherOwner), owners.is_remainder(x)))

    def _width(self, name: str, snapshot: Snapshot) -> int:
        column = COLUMNS[name]
        if self._narrow and name in _NARROW_WIDTHS:
            return _NARROW_WIDTHS[name]
        if column.width or name == "command":
            return column.width
        named = (*snapshot.processes, *(x for x in self.others if not owners.is_remainder(x)))
        lengths = (cell_len(column.cell(each, snapshot)) for each in named)
        self._longest[name] = max([self._longest.get(name, len(column.title)), *lengths])
        return min(self._longest[name], 7 if self._narrow and name == "user" else column.widest)

    def _fit(self, snapshot: Snapshot, room: int) -> dict[str, int]:
        unwanted = [*_WITH_THE_COMMAND, "frozen"]
        if len(snapshot.gpus) == 1:
            unwanted.append("gpu")
        names = self._configured or [name for name in COLUMNS if name not in unwanted]
        widths = {name: self._width(name, snapshot) for name in names}

        def left_for_command() -> int:
            return room - sum(width + 1 for name, width in widths.items() if name != "command")

        if not self._configured:
            driver = self.preferences.driver_columns
            for some, needed in _DISPENSABLE_BESIDE_DRIVER_COLUMNS if driver else _DISPENSABLE:
                if left_for_command() < needed:
                    widths = {name: width for name, width in widths.items() if name not in some}
            # IMAGE comes last and takes only the command's tail, so nothing moves when it appears.
            spare = left_for_command() - _ROOM_BESIDE_IMAGE - 1
            image = COLUMNS["frozen"]
            if spare >= _LEAST_FOR_IMAGE and any(
                image.cell(x, snapshot) for x in snapshot.processes
            ):
                widths["frozen"] = min(image.width, max(_LEAST_FOR_IMAGE, left_for_command() // 2))
        if "command" in widths:
            widths["command"] = max(_LEAST_FOR_COMMAND, left_for_command())
        return widths

    @property
    def _configured(self) -> tuple[str, ...] | None:
        return None if self.preferences.driver_columns else self.chosen_columns

    def _cells(
        self, process: Process, branch: str, wasteful: bool, snapshot: Snapshot, palette: Palette
    ) -> Cells:
        idle = f"bold {palette.locked}" if wasteful else palette.locked
        styles = {
            "state": paint.state_colour(process, palette),
            "gpu_mem": idle if wasteful else "",
            "gpu_util": paint.load_colour((process.activity.gpu_percent or 0) / 100, palette),
            "idle": f"{idle}{' reverse' if wasteful else ''}"
            if advice.idle_seconds(process)
            else "",
            "title": palette.staging,
            "frozen": palette.frozen,
            **dict.fromkeys(("age", "fds", "vmas", "service", "guard"), palette.muted),
        }
        cells: list[tuple[str, str]] = []
        for name, width in self.widths.items():
            if name == "command":
                # A row with no image lets its command run on through that column.
                runs_on = "frozen" in self.widths and not self._configured
                if runs_on and not self._cell("frozen", process, snapshot):
                    return (
                        *cells,
                        *self._command(process, branch, width + self.widths["frozen"], palette),
                    )
                cells += self._command(process, branch, width, palette)
                continue
            cell = self._cell(name, process, snapshot)
            style = palette.muted if cell in (NOTHING, text.UNKNOWN) else styles.get(name, "")
            padded = self._pad(name, _whole_phrases(cell, width) if name == "frozen" else cell)
            if name == "gpu_mem" and process.gpu_bytes and padded.startswith(" "):
                is_cuda = not isinstance(process, OtherOwner)
                cells.append((_SWATCH, self._colours[process.pid] if is_cuda else palette.muted))
                padded = padded[1:]
            cells += [(padded, style), (" ", "")]
        return tuple(cells)

    def _cell(self, name: str, process: Process, snapshot: Snapshot) -> str:
        if isinstance(process, OtherOwner):
            if name == "state":
                return f"· {process.kind}"
            nobody = owners.is_remainder(process) and name in ("pid", "age")
            if nobody or name not in _OF_OTHER_OWNERS:
                return ""
        cell = text.printable(COLUMNS[name].cell(process, snapshot)[:512])
        if name == "state":
            return f"{state_mark(process)} {cell.replace(' min', 'm') if self._narrow else cell}"
        if self._narrow and name == "service":
            return cell.rpartition(" ")[2]  # its tid is in the detail pane
        if self._narrow and name in _NARROW_WIDTHS:
            return compact(cell)
        return cell

    def _command(self, process: Process, branch: str, width: int, palette: Palette) -> Cells:
        has_column = any(name in self.widths for name in _WITH_THE_COMMAND)
        title = None if has_column else process.title or process.container
        named = branch + (f"{text.printable(title)} " if title else "")
        # Where both do not fit, the title says more than a stump of the command would.
        room = width - cell_len(named)
        command = _readable(process.command, room)
        if title and (room < _LEAST_FOR_COMMAND or command.endswith("…")):
            if room < -1:
                named = branch + short_name(title, "", width - len(branch))
            return ((set_cell_size(named, width + 1), palette.staging),)
        command = set_cell_size(command, max(0, room + 1))
        style = palette.muted if isinstance(process, OtherOwner) else ""
        return (named, palette.staging), (command, style)

    def _heading(self, name: str, palette: Palette) -> tuple[str, str]:
        title, chosen = self._pad(name, COLUMNS[name].title) + " ", self.preferences
        if name != chosen.sort_by:
            return title, palette.muted
        largest_first = bool(COLUMNS[name].amount) and name not in ("pid", "service")
        arrow = "▼" if chosen.reverse != largest_first else "▲"
        return (title.rstrip() + arrow).ljust(len(title)), palette.accent

    def _pad(self, name: str, cell: str) -> str:
        width = self.widths[name]
        if cell_len(cell) > width:
            cell = set_cell_size(cell, width - 1) + "…"
        flush_right = COLUMNS[name].amount or name == "gpu"
        return set_cell_size(cell.rjust(width) if flush_right else cell, width)


def _readable(command: str, width: int) -> str:
    """It may lose the middle of its options, but of the words before them only whole ones."""
    short, name = shorten(command, width), short_name(None, command, len(command))
    return short if "…" not in short or name in short else short_name(None, command, width)


def _whole_phrases(cell: str, width: int) -> str:
    """Shortens the units, and then leaves phrases out from the end. The details have them all."""
    if cell_len(cell) <= width:
        return cell
    facts, colon, note = cell.partition(": ")
    cell = _UNIT.sub(lambda found: compact(found[0]), facts) + colon + note
    if cell_len(cell) > width:
        cell = cell.partition(": ")[0]
    while cell_len(cell) > width and ", " in cell:
        cell = cell.rpartition(", ")[0]
    return cell


def _group_of(process: Process, grouping: Grouping, snapshot: Snapshot) -> _Group:
    if grouping is Grouping.NONE:
        return False, (), ""
    if grouping is Grouping.USER:
        return not process.user, (), process.user or "No user"
    if indexes := snapshot.gpu_indexes(process):
        return False, indexes, f"GPU {','.join(map(str, indexes))}"
    return True, (), "GPU unknown" if indexes is None else "On no GPU"


def _caption(name: str, members: list[Process], palette: Palette) -> Cells:
    added = totals.add_up(members)
    facts = [totals.census(members)] if added.processes else []
    if added.gpu_bytes != 0:
        facts.append(f"{text.size(added.gpu_bytes)} of GPU memory")
    return (
        (text.printable(name), f"bold {palette.accent}"),
        (f"  {', '.join(facts)}", palette.muted),
        ((f", {text.size(added.idle_bytes)} idle" if added.idle_bytes else ""), palette.locked),
    )


def _as_tree(processes: list[Process]) -> Iterator[tuple[Process, str]]:
    pids = {process.pid for process in processes}
    children: dict[int | None, list[Process]] = {}
    for process in processes:
        parent = next((pid for pid in process.ancestors if pid in pids), None)
        children.setdefault(parent, []).append(process)

    def below(parent: int | None, indent: str) -> Iterator[tuple[Process, str]]:
        family = children.pop(parent, [])
        for process in family:
            last = process is family[-1]
            yield process, "" if parent is None else indent + ("└ " if last else "├ ")
            yield from below(
                process.pid, "" if parent is None else indent + ("  " if last else "│ ")
            )

    yield from below(None, "")
    # Reused pids can make ancestors form a ring, which has no top.
    yield from ((process, "") for family in children.values() for process in family)
