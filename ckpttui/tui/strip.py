"""The host's line and the GPUs' lines at the top of the screen."""

from rich.text import Text

from ckpttui.model import Gpu, Snapshot, State
from ckpttui.settings.themes import Palette
from ckpttui.support import text
from ckpttui.support.text import GIB, MIB
from ckpttui.tui import chart, paint
from ckpttui.tui.trends import Trends

_HOT_CELSIUS = 83
# In the order in which a narrow terminal gives them up.
_DISPENSABLE = ("link", "name", "history", "power", "traffic", "frozen", "heat", "bar", "load")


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
        images = min(used, sum(each.image_ram_bytes or 0 for each in snapshot.processes))
        filled, held = round(used / total * bar_width), round(images / total * bar_width)
        memory = paint.line(
            ("  RAM ", palette.muted),
            (paint.METER * (filled - held), paint.load_colour(used / total, palette)),
            ("▒" * held, palette.frozen),
            ("░" * (bar_width - filled), palette.border),
            f" {used / GIB:.0f}/{total / GIB:.0f} GiB",
            (f"  {text.size(images)} in images" * bool(images), palette.frozen),
        )
    driver = snapshot.driver_version or ("?" if snapshot.nvml_failed or snapshot.gpus else "none")
    facts = {"driver": driver, "THP": snapshot.thp or "?"}
    line = paint.line(
        ("ckpttui " * (width > 100), f"bold {palette.accent}"),
        *[paint.badge("SIMULATED", palette.locked)] * snapshot.simulated,
        *[paint.badge("READ-ONLY", palette.frozen)] * readonly,
        (text.clip(snapshot.hostname, 20 if width > 100 else 12), "bold"),
        load,
        memory,
    )
    for name, value in facts.items():
        if line.cell_len + len(f"  {name} {value}") <= width:
            line = paint.line(line, (f"  {name} ", palette.muted), value)
    return line


class GpuStrip:
    def __init__(self, trends: Trends) -> None:
        self._trends = trends

    def lines(self, snapshot: Snapshot, width: int, most: int, palette: Palette) -> list[Text]:
        """At most `most` lines: the GPUs go side by side if they must."""
        if not (gpus := snapshot.gpus):
            return []
        across = max(1, -(-len(gpus) // most))
        each_width = (width - 2 * (across - 1)) // across
        parts = [self._parts(gpu, snapshot, each_width, palette) for gpu in gpus]
        # The same parts for every GPU, so that they line up.
        widths = {name: max(part[name].cell_len for part in parts) for name in parts[0]}
        for name in _DISPENSABLE:
            if sum(width + 1 for width in widths.values() if width) - 1 > each_width:
                widths.pop(name)
        cells = []
        for gpu, part in zip(gpus, parts, strict=True):
            for name, part_width in widths.items():
                part[name].truncate(part_width, pad=True)
            cell = Text(" ").join(part[name] for name in widths if widths[name])
            if gpu.problem:
                cell = paint.line(part["index"], (f" {gpu.problem}", palette.danger))
            cell.truncate(max(1, each_width), overflow="ellipsis", pad=True)
            cells.append(cell)
        return [Text("  ").join(cells[at : at + across]) for at in range(0, len(cells), across)]

    def _parts(self, gpu: Gpu, snapshot: Snapshot, width: int, palette: Palette) -> dict[str, Text]:
        used, total = gpu.used_bytes, gpu.total_bytes
        known = used is not None and total
        unit, amounts = "GiB", f"{(used or 0) / GIB:4.1f}/{(total or 0) / GIB:.1f}"
        if total and total < GIB:
            unit, amounts = "MiB", f"{(used or 0) // MIB:4}/{total // MIB}"
        frozen = sum(
            each.image_bytes or 0
            for each in snapshot.processes
            if each.state is State.CHECKPOINTED and snapshot.gpu_indexes(each) == (gpu.index,)
        )
        loads = self._trends.recent_loads(gpu, 16 if width > 150 else 8)
        (sparks,) = chart.area([load and load / 100 for load in loads], rows=1)
        full = used / total if used and total else None
        busy = paint.load_colour((gpu.utilization or 0) / 100, palette)
        hot = palette.danger if (gpu.celsius or 0) >= _HOT_CELSIUS else ""

        def figure(value: float | None, unit: str, digits: int, colour: str = "") -> Text:
            shown = text.UNKNOWN if value is None else f"{value:.0f}"
            return paint.line((shown.rjust(digits), colour), (unit, palette.muted))

        name = gpu.name.removeprefix("NVIDIA ")
        bar_width = 24 if width > 150 else 12 if width > 60 else 6
        return {
            "index": paint.line((f"GPU {gpu.index}", "bold")),
            "name": paint.line((text.clip(name, 20), palette.muted)),
            "bar": paint.meter(full, bar_width, palette),
            "memory": paint.line(("host memory", palette.muted))
            if gpu.unified
            else paint.line(amounts if known else "?", (f" {unit}", palette.muted)),
            "load": figure(gpu.utilization, "%", 3, busy),
            "history": paint.line((sparks, busy)),
            "heat": figure(gpu.celsius, "°C", 3, hot),
            "power": figure(gpu.watts, "W", 3),
            "link": paint.line((f" {gpu.link}", palette.muted)),
            "traffic": paint.line(
                *((" ↑", palette.to_host), _traffic(gpu.to_host_rate)),
                *((" ↓", palette.to_gpu), _traffic(gpu.to_gpu_rate), ("GiB/s", palette.muted)),
            ),
            "frozen": paint.line(
                ((f" frozen {text.size(frozen)}" * bool(frozen)).ljust(16), palette.frozen)
            ),
        }


def _traffic(rate: float | None) -> str:
    return "  ? " if rate is None else f"{rate / GIB:<4.{int(rate < 9.95 * GIB)}f}"
