"""The image screen's map: which range it shows, where its cursor is, and how it looks."""

from dataclasses import dataclass, field

from rich.text import Text

from ckpttui.image import summary
from ckpttui.image.locate import PAGE
from ckpttui.image.scan import Bytes, PageClass
from ckpttui.settings.themes import Palette
from ckpttui.tui import paint

_ZOOM = 16
_OFFSET_WIDTH = 11


def colour(kind: PageClass, palette: Palette) -> str:
    return (palette.muted, palette.locked, palette.staging, palette.to_host)[kind]


@dataclass
class ImageMap:
    classes: Bytes
    offset: int = 0  # the cursor, in bytes
    zoom: int = 0
    columns: int = 64
    rows: int = 8
    _cells: dict[tuple[int, int, int], list[PageClass]] = field(default_factory=dict)

    def fit(self, width: int, height: int) -> None:
        self.columns, self.rows = max(8, (width - _OFFSET_WIDTH) // 8 * 8), max(1, height)

    @property
    def pages_per_cell(self) -> int:
        whole = -(-len(self.classes) // (self.columns * self.rows))
        return max(1, whole // int(_ZOOM**self.zoom))

    def zoom_by(self, levels: int) -> None:
        if levels < 0 or self.pages_per_cell > 1:
            self.zoom = max(0, self.zoom + levels)

    def move(self, columns: int, rows: int) -> None:
        cell = self.offset // PAGE // self.pages_per_cell + columns + rows * self.columns
        first = cell * self.pages_per_cell
        if 0 <= first < len(self.classes):
            # To what there is to see in the cell, rather than to its leading zeros.
            self.offset = (
                first + int((self.classes[first:][: self.pages_per_cell] != 0).argmax())
            ) * PAGE

    def draw(self, palette: Palette) -> Text:
        per_cell, count = self.pages_per_cell, self.columns * self.rows
        window, cursor = divmod(self.offset // PAGE // per_cell, count)
        first = window * count * per_cell
        key = (first, per_cell, count)
        if key not in self._cells:
            self._cells = {key: summary.cells(self.classes[first:][: count * per_cell], per_cell)}
        cells = [(summary.MARKS[kind], colour(kind, palette)) for kind in self._cells[key]]
        cells[cursor] = ("+", f"bold reverse {palette.accent}")
        return paint.block(
            paint.line(
                (f"{(first + at * per_cell) * PAGE:010x} ", palette.muted),
                *cells[at : at + self.columns],
            )
            for at in range(0, len(cells), self.columns)
        )
