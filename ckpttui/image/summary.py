"""Formats an image's map and totals, for both the screen and the command."""

from ckpttui.image.locate import PAGE, Image
from ckpttui.image.scan import Bytes, PageClass, dominant
from ckpttui.support import text

MARKS = {PageClass.ZERO: "·", PageClass.SPARSE: "░", PageClass.UNIFORM: "▒", PageClass.DENSE: "█"}


def cells(classes: Bytes, pages_per_cell: int) -> list[PageClass]:
    starts = range(0, len(classes), pages_per_cell)
    return [dominant(classes[start : start + pages_per_cell]) for start in starts]


def headline(image: Image) -> str:
    process = image.process
    line = f"Image of {process.pid}: {text.size(image.size)} at {image.span.start:#x}"
    if process.image.ram_bytes is not None:
        held = (process.image_ram_bytes or 0) + (process.image_disk_bytes or 0)
        line += f", held in {text.size(held)}"
    if process.image_is_estimate:
        return f"{line}; its GPU footprint was not recorded"
    footprint = process.image_bytes or 0
    more = (
        f"{text.size(abs(image.size - footprint))} {'more' if image.size >= footprint else 'less'}"
    )
    return f"{line}, {more} than its {text.size(footprint)} on the GPU"


def share(kind: PageClass, counts: dict[PageClass, int]) -> str:
    percent = counts[kind] / sum(counts.values())
    return f"{kind.name.lower()} {text.size(counts[kind] * PAGE)} ({percent:.1%})"
