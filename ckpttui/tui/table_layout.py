"""Which processes the table shows, in what order, and in which columns. No widgets."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial

from rich.cells import cell_len, set_cell_size

from ckpttui.model import Process, Snapshot, State
from ckpttui.settings.columns import COLUMNS, NOTHING, state_mark
from ckpttui.settings.themes import Palette
from ckpttui.support import text
from ckpttui.support.command_line import shorten
from ckpttui.tui import advice, filtering, paint
from ckpttui.tui.rowlist import Cells, Row

# Unless the config names them, these are part of the command's cell.
_WITH_THE_COMMAND = ("container", "title")
_NARROW = 160  # below this, figures lose their units' tails and SERVICE its tid
_NARROW_WIDTHS = {"state": 15, "gpu_mem": 6, "idle": 5, "age": 4, "rss_anon": 7, "service": 5}
_NARROW_TITLES = {"gpu_mem": "GPUMEM", "service": "SVC"}
_LEAST_FOR_COMMAND = 9
# In the order in which they are given up, each with the room that it must leave to the command.
_DISPENSABLE = {
    "guard": 52,
    **dict.fromkeys(("cpu", "age"), 32),
    "gpu_util": 16,
    **dict.fromkeys(("user", "gpu", "service", "vmas", "fds", "idle"), _LEAST_FOR_COMMAND),
}
_ROOM_BESIDE_IMAGE, _LEAST_FOR_IMAGE = 11, len("16.0 GiB, ops, 10 min ago…")


@dataclass
class TableLayout:
    chosen_columns: tuple[str, ...] | None = None
    sort_by: str = "pid"
    reverse: bool = False
    query: str = ""
    tree: bool = False
    by_gpu: bool = False
    found: filtering.Found = field(default=filtering.Found(()))  # by the query, when last laid out
    widths: dict[str, int] = field(default_factory=dict)  # of the columns last laid out
    # The longest value that each column has held. A column never shrinks, so it does not jump.
    _longest: dict[str, int] = field(default_factory=dict)
    _narrow: bool = False

    def sort_on(self, column: str) -> None:
        self.reverse = not self.reverse if column == self.sort_by else False
        self.sort_by = column

    def shift_sort(self, by: int) -> None:
        if names := list(self.widths):
            at = names.index(self.sort_by) if self.sort_by in names else -by
            self.sort_by, self.reverse = names[(at + by) % len(names)], False

    def column_at(self, x: int) -> str | None:
        for name, width in self.widths.items():
            if (x := x - width - 1) < 0:
                return name
        return None

    def _in_order(self, snapshot: Snapshot) -> list[Process]:
        shown = list(self.found.processes)
        column = COLUMNS[self.sort_by]
        if amount := column.amount:
            sign = 1 if self.reverse else -1
            shown.sort(key=lambda each: (amount(each) is None, sign * (amount(each) or 0)))
        else:
            shown.sort(key=lambda each: column.cell(each, snapshot).lower(), reverse=self.reverse)
        return shown

    def lay_out(self, snapshot: Snapshot, room: int, palette: Palette) -> tuple[Cells, list[Row]]:
        self._narrow, self.found = room < _NARROW, filtering.find(self.query, snapshot)
        self.widths = self._fit(snapshot, room)
        groups: dict[tuple[int, ...] | None, list[Process]] = {}
        for process in self._in_order(snapshot):
            indexes = snapshot.gpu_indexes(process) if self.by_gpu else ()
            groups.setdefault(indexes, []).append(process)
        wasteful, rows = advice.most_worth_freezing(snapshot), []
        for indexes in sorted(groups, key=lambda each: (not each, each or ())):
            members = groups[indexes]
            if self.by_gpu:
                rows.append(Row(None, partial(_caption, indexes, members, palette)))
            for process, branch in _as_tree(members) if self.tree else ((x, "") for x in members):
                cells = partial(
                    self._cells, process, branch, process is wasteful, snapshot, palette
                )
                rows.append(Row(process.id, cache(cells)))
        return tuple(self._heading(name, palette) for name in self.widths), rows

    def _width(self, name: str, snapshot: Snapshot) -> int:
        column = COLUMNS[name]
        if self._narrow and name in _NARROW_WIDTHS:
            return _NARROW_WIDTHS[name]
        if column.width or name == "command":
            return column.width
        lengths = (cell_len(column.cell(each, snapshot)) for each in snapshot.processes)
        self._longest[name] = max([self._longest.get(name, len(column.title)), *lengths])
        return min(self._longest[name], 7 if self._narrow and name == "user" else column.widest)

    def _fit(self, snapshot: Snapshot, room: int) -> dict[str, int]:
        unwanted = (*_WITH_THE_COMMAND, "frozen", *["gpu"] * (len(snapshot.gpus) == 1))
        names = self.chosen_columns or [name for name in COLUMNS if name not in unwanted]
        widths = {name: self._width(name, snapshot) for name in names}

        def left_for_command() -> int:
            return room - sum(width + 1 for name, width in widths.items() if name != "command")

        if not self.chosen_columns:
            for name, needed in _DISPENSABLE.items():
                if left_for_command() < needed:
                    widths.pop(name, None)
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

    def _cells(
        self, process: Process, branch: str, wasteful: bool, snapshot: Snapshot, palette: Palette
    ) -> Cells:
        idle = f"bold {palette.locked}" if wasteful else palette.locked
        styles = {
            "state": paint.state_colour(process, palette),
            "gpu_mem": idle if wasteful else "",
            "gpu_util": paint.load_colour((process.activity.gpu_percent or 0) / 100, palette),
            "idle": f"{idle}{' reverse' * wasteful}" if advice.idle_seconds(process) else "",
            "title": palette.staging,
            "frozen": palette.frozen,
            **dict.fromkeys(("age", "fds", "vmas", "service", "guard"), palette.muted),
        }
        cells: list[tuple[str, str]] = []
        for name, width in self.widths.items():
            if name == "command":
                # A row with no image lets its command run on through that column.
                runs_on = "frozen" in self.widths and not self.chosen_columns
                if runs_on and not self._cell("frozen", process, snapshot):
                    return (
                        *cells,
                        *self._command(process, branch, width + self.widths["frozen"], palette),
                    )
                cells += self._command(process, branch, width, palette)
                continue
            cell = self._cell(name, process, snapshot)
            style = palette.muted if cell in (NOTHING, text.UNKNOWN) else styles.get(name, "")
            cells += [(self._pad(name, cell), style), (" ", "")]
        return tuple(cells)

    def _cell(self, name: str, process: Process, snapshot: Snapshot) -> str:
        cell = text.printable(COLUMNS[name].cell(process, snapshot)[:512])
        if name == "state":
            return f"{state_mark(process)} {cell.replace(' min', 'm') if self._narrow else cell}"
        if self._narrow and name == "service":
            return cell.rpartition(" ")[2]  # its tid is in the detail pane
        if self._narrow and name in _NARROW_WIDTHS:
            return cell.replace(" ", "").removesuffix("iB").removesuffix("in")
        return cell

    def _command(self, process: Process, branch: str, width: int, palette: Palette) -> Cells:
        has_column = any(name in self.widths for name in _WITH_THE_COMMAND)
        title = None if has_column else process.title or process.container
        named = branch + (f"{text.printable(title)} " if title else "")
        # Where both do not fit, the title says more than a stump of the command would.
        room = width - cell_len(named)
        if room < _LEAST_FOR_COMMAND - 3 and title:
            return ((set_cell_size(text.clip(named.rstrip(), width), width + 1), palette.staging),)
        command = shorten(process.command, room)
        return (named, palette.staging), (set_cell_size(command, max(0, room + 1)), "")

    def _heading(self, name: str, palette: Palette) -> tuple[str, str]:
        short = _NARROW_TITLES.get(name) if self._narrow else None
        title = self._pad(name, short or COLUMNS[name].title) + " "
        if name != self.sort_by:
            return title, palette.muted
        descending = self.reverse != (bool(COLUMNS[name].amount) and name not in ("pid", "service"))
        arrow = "▼" if descending else "▲"
        return (title.rstrip() + arrow).ljust(len(title)), palette.accent

    def _pad(self, name: str, cell: str) -> str:
        width = self.widths[name]
        if cell_len(cell) > width:
            cell = set_cell_size(cell, width - 1) + "…"
        flush_right = COLUMNS[name].amount or name == "gpu"
        return set_cell_size(cell.rjust(width) if flush_right else cell, width)


def _caption(indexes: tuple[int, ...] | None, members: list[Process], palette: Palette) -> Cells:
    name = f"GPU {','.join(map(str, indexes))}" if indexes else "On no GPU"
    idle = sum(each.gpu_bytes or 0 for each in members if advice.idle_seconds(each))
    return (
        ("GPU unknown" if indexes is None else name, f"bold {palette.accent}"),
        (f"  {census(members)}", palette.muted),
        (f", {text.size(idle)} idle" * bool(idle), palette.locked),
    )


def census(processes: list[Process]) -> str:
    frozen = sum(each.state is State.CHECKPOINTED for each in processes)
    waiting = sum(bool(each.waiting) for each in processes)
    counted = f"{len(processes)} process{'es' * (len(processes) != 1)}"
    shared = sum(bool(each.sharing) for each in processes)
    some = {"frozen": frozen, "waiting": waiting, "shared": shared}
    return counted + "".join(f", {count} {word}" for word, count in some.items() if count)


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
