"""The host's line and the GPUs' lines at the top of the screen."""

from collections import defaultdict, deque

from rich.text import Text

from ckpttui.model import Gpu, Snapshot, State
from ckpttui.settings.themes import Palette
from ckpttui.support import text
from ckpttui.support.text import GIB
from ckpttui.tui import paint

_SPARKS = "▁▂▃▄▅▆▇█"
_HISTORY = 20
# In the order in which a narrow terminal gives them up.
_DISPENSABLE = ("link", "name", "history", "power", "traffic", "frozen", "heat", "bar", "load")


def host_line(snapshot: Snapshot, readonly: bool, palette: Palette) -> Text:
    total, available = snapshot.memory_total_bytes, snapshot.memory_available_bytes
    memory = (
        f"{(total - available) / GIB:.0f}/{total / GIB:.0f} GiB" if total and available else "?"
    )
    driver = snapshot.driver_version or ("?" if snapshot.nvml_failed or snapshot.gpus else "none")
    facts = {"driver": driver, "RAM": memory, "THP": snapshot.thp or "?"}
    return paint.line(
        ("ckpttui ", f"bold {palette.accent}"),
        *[paint.badge("SIMULATED", palette.locked)] * snapshot.simulated,
        *[paint.badge("READ-ONLY", palette.frozen)] * readonly,
        (f" {text.clip(snapshot.hostname, 20)}", "bold"),
        *(paint.line((f"  {name} ", palette.muted), value) for name, value in facts.items()),
    )


class GpuStrip:
    def __init__(self) -> None:
        self._loads: dict[int, deque[int | None]] = defaultdict(lambda: deque(maxlen=_HISTORY))

    def remember(self, snapshot: Snapshot) -> None:
        for gpu in snapshot.gpus:
            self._loads[gpu.index].append(gpu.utilization)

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
        frozen = sum(
            each.image_bytes or 0
            for each in snapshot.processes
            if each.state is State.CHECKPOINTED and snapshot.gpu_indexes(each) == (gpu.index,)
        )
        loads = list(self._loads[gpu.index])[-(_HISTORY if width > 150 else 8) :]
        sparks = "".join(
            " " if load is None else _SPARKS[min(7, load * 8 // 100)] for load in loads
        )

        def figure(value: float | None, unit: str, digits: int) -> Text:
            shown = text.UNKNOWN if value is None else f"{value:.0f}"
            return paint.line(shown.rjust(digits), (unit, palette.muted))

        name = gpu.name.removeprefix("NVIDIA ")
        bar_width = 24 if width > 150 else 12 if width > 60 else 6
        return {
            "index": paint.line((f"GPU {gpu.index}", "bold")),
            "name": paint.line((text.clip(name, 20), palette.muted)),
            "bar": paint.bar(
                used / total if used and total else 0, bar_width, palette.accent, palette
            ),
            "memory": paint.line(("host memory", palette.muted))
            if gpu.unified
            else paint.line(
                f"{(used or 0) / GIB:4.1f}/{(total or 0) / GIB:.1f}" if known else "?",
                (" GiB", palette.muted),
            ),
            "load": figure(gpu.utilization, "%", 3),
            "history": paint.line((sparks.rjust(8) if sparks.strip() else "", palette.accent)),
            "heat": figure(gpu.celsius, "°C", 3),
            "power": figure(gpu.watts, "W", 3),
            "link": paint.line((f" {gpu.link}", palette.muted)),
            "traffic": paint.line(
                *((" ↑", palette.to_host), _traffic(gpu.to_host_rate)),
                *((" ↓", palette.to_gpu), _traffic(gpu.to_gpu_rate), ("GiB/s", palette.muted)),
            ),
            "frozen": paint.line((f" frozen {text.size(frozen)}" * bool(frozen), palette.frozen)),
        }


def _traffic(rate: float | None) -> str:
    return "  ? " if rate is None else f"{rate / GIB:<4.{int(rate < 9.95 * GIB)}f}"
