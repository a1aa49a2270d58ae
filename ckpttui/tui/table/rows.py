"""The rows of a list, before they are drawn."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

CURSOR = "▸"
GUTTER = 2  # the columns before the cells, for the cursor and the mark

# Text and its style, cell by cell. Cheap to compare; made into `Text` only when it is drawn.
Cells = tuple[tuple[str, str], ...]


class Row(NamedTuple):
    key: Hashable | None  # a row with none is a caption, which the cursor passes over
    cells: Callable[[], Cells]  # asked for only while the row is in view


def room_for_cells(width: int) -> int:
    """Leaves a column for the scrollbar."""
    return width - GUTTER - 1
