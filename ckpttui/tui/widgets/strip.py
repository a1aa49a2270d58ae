"""The host's line and the GPUs' lines at the top of the screen."""

from collections.abc import Iterable

from rich.text import Text

from ckpttui.model import AWAY, Gpu, Process, Snapshot
from ckpttui.settings.themes import Palette
from ckpttui.support import text
from ckpttui.support.text import GIB, MIB
from ckpttui.tui import bars, paint
from ckpttui.tui.plots.trends import Trends

_HOT_CELSIUS = 83
# The parts of a GPU's cell, the most important first. Each is shown if there is room left for it.
_BY_IMPORTANCE = (
    *("index", "memory", "load", "bar", "heat", "power"),
    *("frozen", "name", "traffic", "history", "link"),
)
_SHORTEST_BAR, _LONGEST_BAR = 3, 100
_BARS_SHARE = 0.3  # of a GPU's cell, so that there is room for the names of its holders
_NARROW_CELL = 45  # below this, the memory is in whole GiB


def host_line(snapshot: Snapshot, readonly: bool, width: int, palette: Palette) -> Text:
    total, available = snapshot.memory_total_bytes, snapshot.memory_available_bytes
    cpu, bar_width = snapshot.cpu_percent, 20 if width > 150 else 10 if width > 100 else 5
    load = paint.line(
        ("  CPU ", palette.muted),
        paint.meter(cpu and cpu / 100, bar_width, palette),
        f"{text.UNKNOWN if cpu is None else round(cpu):>4}%",
    )
    memory = paint.line(("  RAM ", palette.muted), text.UNKNOWN)
    if total and available is not None:
        used = total - available
        copies = sum(each.host_copy_bytes for each in snapshot.processes)
        images = min(used, copies + sum(each.image_ram_bytes or 0 for each in snapshot.processes))
        filled, held = round(used / total * bar_width), round(images / total * bar_width)
        memory = paint.line(
            ("  RAM ", palette.muted),
            (paint.METER * (filled - held), paint.load_colour(used / total, palette)),
            ("▒" * held, palette.frozen),
            ("░" * (bar_width - filled), palette.border),
            f" {used / GIB:.0f}/{total / GIB:.0f} GiB",
            ((f"  {text.size(images)} in images" if images else ""), palette.frozen),
        )
    driver = snapshot.driver_version or ("?" if snapshot.nvml_failed or snapshot.gpus else "none")
    facts = {"driver": driver, "THP": snapshot.thp or "?"}
    line = paint.line(
        (("ckpttui " if width > 100 else ""), f"bold {palette.accent}"),
        paint.simulated_badge(snapshot.simulated, palette),
        paint.badge("READ-ONLY", palette.frozen) if readonly else "",
        (text.clip(snapshot.hostname, 20 if width > 100 else 12), "bold"),
        load,
        memory,
    )
    for name, value in facts.items():
        if line.cell_len + len(f"  {name} {value}") <= width:
            line = paint.line(line, (f"  {name} ", palette.muted), value)
    return line


def gpu_lines(
    snapshot: Snapshot, trends: Trends, width: int, most: int, palette: Palette
) -> list[Text]:
    """At most `most` lines: the GPUs go side by side if they must."""
    if not (gpus := snapshot.gpus):
        return []
    across = max(1, -(-len(gpus) // most))
    each_width = (width - 2 * (across - 1)) // across
    parts = [_parts(gpu, snapshot, trends, each_width, palette) for gpu in gpus]
    widths = _fitting(parts, each_width)
    cells, colours = [], bars.holder_colours(snapshot, palette)
    for gpu, part in zip(gpus, parts, strict=True):
        part["bar"] = bars.of_gpu(gpu, snapshot, colours, widths.get("bar", 0), palette)
        for name, part_width in widths.items():
            part[name].truncate(part_width, pad=True)
        cell = Text(" ").join(part[name] for name in part if name in widths)
        if gpu.problem:
            cell = paint.line(part["index"], (f" {gpu.problem}", palette.danger))
        cell.truncate(max(1, each_width), overflow="ellipsis", pad=True)
        cells.append(cell)
    return [Text("  ").join(cells[at : at + across]) for at in range(0, len(cells), across)]


def _fitting(parts: list[dict[str, Text]], width: int) -> dict[str, int]:
    """The same parts for every GPU, so that they line up. The bar takes what is left."""
    widths: dict[str, int] = {}
    left = width + 1
    for name in _BY_IMPORTANCE:
        needed = max(part[name].cell_len for part in parts)
        if name == "bar":
            needed = _SHORTEST_BAR
        elif name == "frozen" and "bar" in widths:  # a readable bar matters more than the rest
            more = min(left, max(0, int(width * _BARS_SHARE) - widths["bar"]))
            widths["bar"], left = widths["bar"] + more, left - more
        if 0 < needed < left:
            widths[name], left = needed, left - needed - 1
    if "bar" in widths:
        widths["bar"] = min(widths["bar"] + left, _LONGEST_BAR)
    return widths


def _parts(
    gpu: Gpu, snapshot: Snapshot, trends: Trends, width: int, palette: Palette
) -> dict[str, Text]:
    """In the order in which they are shown."""
    on_it = (each for each in snapshot.processes if snapshot.gpu_indexes(each) == (gpu.index,))
    loads = trends.recent_loads(gpu, 16 if width > 150 else 8)
    (sparks,) = paint.area([load and load / 100 for load in loads], rows=1)
    busy = paint.load_colour((gpu.utilization or 0) / 100, palette)
    hot = palette.danger if (gpu.celsius or 0) >= _HOT_CELSIUS else ""

    def figure(value: float | None, unit: str, digits: int, colour: str = "") -> Text:
        shown = text.UNKNOWN if value is None else f"{value:.0f}"
        return paint.line((shown.rjust(digits), colour), (unit, palette.muted))

    return {
        "index": paint.line((f"GPU {gpu.index}", "bold")),
        "name": paint.line((text.clip(gpu.name.removeprefix("NVIDIA "), 20), palette.muted)),
        "bar": Text(),
        "memory": _memory(gpu, width, palette),
        "load": figure(gpu.utilization, "%", 3, busy),
        "history": paint.line((sparks, busy)),
        "heat": figure(gpu.celsius, "°C", 2, hot),
        "power": figure(gpu.watts, "W", 3),
        "link": paint.line((f" {gpu.link}", palette.muted)),
        "traffic": paint.line(
            *((" ↑", palette.to_host), _traffic(gpu.to_host_rate)),
            *((" ↓", palette.to_gpu), _traffic(gpu.to_gpu_rate), ("GiB/s", palette.muted)),
        ),
        "frozen": paint.line((_given_back(on_it), palette.frozen)),
    }


def _given_back(processes: Iterable[Process]) -> str:
    away = [each for each in processes if each.state in AWAY and each.image_bytes]
    kinds = {"parked" if each.parked else "frozen" for each in away}
    size = text.size(sum(each.image_bytes or 0 for each in away))
    return f" {size:>8} {kinds.pop() if len(kinds) == 1 else 'off GPU'}" if away else ""


def _memory(gpu: Gpu, width: int, palette: Palette) -> Text:
    used, total = gpu.used_bytes, gpu.total_bytes
    if gpu.unified:
        return paint.line(("host memory", palette.muted))
    if used is None or not total:
        return paint.line(text.UNKNOWN, (" GiB", palette.muted))
    unit, name = (MIB, "MiB") if total < GIB else (GIB, "GiB")
    decimals = int(unit == GIB and (width >= _NARROW_CELL or total < 10 * GIB))
    whole = f"{total / unit:.{decimals}f}"
    amounts = f"{used / unit:{len(whole)}.{decimals}f}/{whole}"
    return paint.line(
        (amounts, paint.load_colour(used / total, palette)), (f" {name}", palette.muted)
    )


def _traffic(rate: float | None) -> str:
    return "  ? " if rate is None else f"{rate / GIB:<4.{int(rate < 9.95 * GIB)}f}"
