"""Which processes the table shows, in what order, and in which columns. No widgets."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rich.cells import cell_len, set_cell_size

from ckpttui.model import Process, Snapshot, State
from ckpttui.settings.columns import COLUMNS, state_mark, state_words
from ckpttui.settings.themes import Palette
from ckpttui.support import text
from ckpttui.tui import paint
from ckpttui.tui.rowlist import Cells, Row

_ONLY_WHEN_FILLED = ("container", "frozen")
_COMMAND_ROOM = {False: 24, True: 10}  # by whether the terminal is narrow
_NARROW = 100
# In the order in which they are given up, each with the room it must leave to the command.
_DISPENSABLE = {
    **dict.fromkeys(("container", "cpu"), _COMMAND_ROOM[False]),
    **dict.fromkeys(("frozen", "gpu_util", "idle", "service", "vmas", "fds", "gpu"), 16),
}
_STATE_WIDTH = len("◐ checkpointing")
_IMAGE_WIDTH_WITHOUT_NOTE = len("16.0 GiB, root, 10 min ago…")


@dataclass
class TableLayout:
    chosen_columns: tuple[str, ...] | None = None
    sort_by: str = "pid"
    reverse: bool = False
    query: str = ""
    tree: bool = False
    widths: dict[str, int] = field(default_factory=dict)  # of the columns last laid out
    _gap: int = 1

    def sort_on(self, column: str) -> None:
        self.reverse = not self.reverse if column == self.sort_by else False
        self.sort_by = column

    def shift_sort(self, by: int) -> None:
        if names := list(self.widths):
            at = names.index(self.sort_by) if self.sort_by in names else -by
            self.sort_by, self.reverse = names[(at + by) % len(names)], False

    def column_at(self, x: int) -> str | None:
        for name, width in self.widths.items():
            if (x := x - width - self._gap) < 0:
                return name
        return None

    def arrange(self, snapshot: Snapshot) -> list[tuple[Process, str]]:
        """The processes to show, each with its branch of the tree."""
        shown = [each for each in snapshot.processes if matches(self.query, each, snapshot)]
        column = COLUMNS[self.sort_by]
        if amount := column.amount:
            sign = 1 if self.reverse else -1
            shown.sort(key=lambda each: (amount(each) is None, sign * (amount(each) or 0)))
        else:
            shown.sort(key=lambda each: column.cell(each, snapshot).lower(), reverse=self.reverse)
        return list(_as_tree(shown)) if self.tree else [(each, "") for each in shown]

    def lay_out(self, snapshot: Snapshot, room: int, palette: Palette) -> tuple[Cells, list[Row]]:
        arranged, narrow = self.arrange(snapshot), room < _NARROW
        table = {
            name: [_cell(name, each, branch, snapshot, narrow) for each, branch in arranged]
            for name in self.chosen_columns or COLUMNS
        }
        self.widths = self._fit(table, room, narrow)
        heading = tuple(self._title(name, palette) for name in self.widths)
        rows = []
        for index, (process, _) in enumerate(arranged):
            styles = {"state": paint.state_colour(process, palette), "frozen": palette.frozen}
            cells = (
                (self._pad(name, table[name][index]), styles.get(name, "")) for name in self.widths
            )
            rows.append(Row(process.id, tuple(cells)))
        return heading, rows

    def _fit(self, table: dict[str, list[str]], room: int, narrow: bool) -> dict[str, int]:
        widths = {}
        for name, cells in table.items():
            if self.chosen_columns or name not in _ONLY_WHEN_FILLED or any(cells):
                column = COLUMNS[name]
                least = _STATE_WIDTH if name == "state" else len(column.title)
                widths[name] = min(column.widest, max([least, *map(cell_len, cells)]))

        def left_for_command(gap: int = 1) -> int:
            return room - sum(width + gap for name, width in widths.items() if name != "command")

        # A note gets only spare room, so that a long one costs no column, least of all its own.
        note_width = max(0, widths.get("frozen", 0) - _IMAGE_WIDTH_WITHOUT_NOTE)
        if note_width:
            widths["frozen"] -= note_width
        for name in () if self.chosen_columns else _DISPENSABLE:
            if left_for_command() < (_COMMAND_ROOM[True] if narrow else _DISPENSABLE[name]):
                widths.pop(name, None)
        if "frozen" in widths:
            widths["frozen"] += max(0, min(note_width, left_for_command() - _COMMAND_ROOM[narrow]))
        self._gap = 1 + (left_for_command() - len(widths) >= _COMMAND_ROOM[False])
        if "command" in widths:
            widths["command"] = max(_COMMAND_ROOM[True], left_for_command(self._gap))
        return widths

    def _title(self, name: str, palette: Palette) -> tuple[str, str]:
        title = self._pad(name, COLUMNS[name].title)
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
        return set_cell_size(cell.rjust(width) if flush_right else cell, width + self._gap)


def matches(query: str, process: Process, snapshot: Snapshot) -> bool:
    """Every word must match: `user:NAME`, `gpu:INDEX`, `state:WORD`, or any text."""
    for word in query.lower().split():
        field_name, _, wanted = word.partition(":")
        if field_name == "user":
            found = process.user.lower().startswith(wanted)
        elif field_name == "gpu":
            found = not wanted or wanted in map(str, snapshot.gpu_indexes(process) or ())
        elif field_name == "state":
            names = [state_words(process), process.state or ""]
            names += ["frozen"] * (process.state is State.CHECKPOINTED)
            names += ["queued"] * bool(process.ledger.pending)
            found = any(name.startswith(wanted) for name in names)
        else:
            note = process.freezer.note if process.freezer else None
            about = (str(process.pid), process.user, process.command, process.container, note)
            found = any(word in each.lower() for each in about if each)
        if not found:
            return False
    return True


def _cell(name: str, process: Process, branch: str, snapshot: Snapshot, narrow: bool) -> str:
    cell = text.printable(COLUMNS[name].cell(process, snapshot)[:512])
    if name == "state":
        return f"{state_mark(process)} {cell}"
    if name == "command":
        return branch + cell
    if narrow and name == "service":
        return cell.rpartition(" ")[2]  # its tid is in the detail pane
    if narrow and name in ("gpu_mem", "rss_anon"):
        return cell.replace(" ", "").removesuffix("iB")
    return cell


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
