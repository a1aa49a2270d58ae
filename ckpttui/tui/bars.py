"""Bars that are divided into labelled parts: a GPU's by holder, and a process's by place. Pure."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from ckpttui.measure.places import Places
from ckpttui.model import Gpu, Snapshot
from ckpttui.settings.columns import compact
from ckpttui.settings.themes import Palette
from ckpttui.support import text
from ckpttui.support.command_line import short_name
from ckpttui.tui import paint

_START_OF_NAME = re.compile(r"(\w{3,})[.-]")


class Part(NamedTuple):
    bytes: int
    colour: str
    label: Callable[[int], str] = lambda _: ""  # for so many cells


def divided(parts: Sequence[Part], total: int, width: int, palette: Palette) -> Text:
    """Each part ends at the cell nearest to its true end, so no rounding adds up."""
    sums = accumulate((each.bytes for each in parts), initial=0)
    edges = [min(width, round(each / max(1, total) * width)) for each in sums]
    cells: list[paint.Part] = []
    for part, (start, end) in zip(parts, pairwise(edges), strict=True):
        if label := part.label(end - start) if end > start else "":
            padding = " " * ((end - start - cell_len(label)) // 2)
            cells.append((set_cell_size(padding + label, end - start), f"reverse {part.colour}"))
        else:
            cells.append((paint.METER * (end - start), part.colour))
    return paint.line(*cells, ("░" * (width - edges[-1]), palette.border))


def holder_colours(snapshot: Snapshot, palette: Palette) -> dict[int, str]:
    """By pid. The frozen count too, so that nobody's colour changes at a switch."""
    colours = (palette.to_host, palette.to_gpu, palette.staging, palette.locked)
    # Each GPU starts at another colour, or the bars would merge with those above them.
    counts, found = Counter[tuple[str, ...]]({(x.uuid,): x.index for x in snapshot.gpus}), {}
    for process in snapshot.processes:
        gpu = process.gpu_uuids[:1]
        found[process.pid] = colours[counts[gpu] % len(colours)]
        counts[gpu] += 1
    return found


def of_gpu(
    gpu: Gpu, snapshot: Snapshot, colours: dict[int, str], width: int, palette: Palette
) -> Text:
    """The memory of no CUDA process comes last, in grey."""
    parts = [
        Part(share.bytes or 0, colours[each.pid], partial(_name, each.title, each.command))
        for each in snapshot.processes
        for share in each.shares or ()
        if share.gpu_uuid == gpu.uuid
    ]
    rest = (gpu.used_bytes or 0) - sum(each.bytes for each in parts)
    parts = [*parts, Part(max(0, rest), palette.muted)] if gpu.total_bytes else []
    return divided(parts, gpu.total_bytes or 0, width, palette)


def of_process(places: Places, width: int, palette: Palette) -> Text:
    parts = [
        Part(count, colour, partial(_place, name, count))
        for name, count, colour in (
            ("GPU", places.gpu, palette.to_gpu),
            ("RAM", places.ram, palette.to_host),
            ("disk", places.disk, palette.locked),
            ("zeros", places.zeros, palette.muted),
        )
    ]
    return divided(parts, sum(places), width, palette)


def _name(title: str | None, command: str, width: int) -> str:
    """Whole, or up to a dot or a hyphen, as in "thesis" for thesis.ipynb. A stump says nothing."""
    name = short_name(title, command, width)
    if name.endswith("…"):
        start = _START_OF_NAME.match(short_name(title, command, width + 2))
        name = start[1] if start else ""
    return name if cell_len(name) <= width else ""


def _place(name: str, count: int, width: int) -> str:
    labels = (f"{name} {text.size(count)}", f"{name} {compact(text.size(count))}", name, "")
    return next(each for each in labels if len(each) <= width)
