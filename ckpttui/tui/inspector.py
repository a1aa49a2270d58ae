"""One process in depth: what its last steps did, and what it has open of the driver."""

from collections import defaultdict

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import VerticalScroll

from ckpttui.history import story
from ckpttui.host.system import Host
from ckpttui.measure import ioctls
from ckpttui.measure.timeline import Leg
from ckpttui.model import Process
from ckpttui.monitor.inspection import Inspection, inspect
from ckpttui.settings.themes import Palette
from ckpttui.support import text
from ckpttui.support.command_line import one_line
from ckpttui.tui import paint
from ckpttui.tui.base import Painted, in_background, palette_of
from ckpttui.tui.page import Page

_REFRESH = 2.0
_BAR_WIDTH = 20
_PARTS_SHOWN = 4


class InspectScreen(Page):
    def __init__(self, process: Process, host: Host) -> None:
        super().__init__()
        self.found: Inspection | None = None
        self._process, self._host = process, host
        self._problem = "Looking…"

    def compose_body(self) -> ComposeResult:
        with VerticalScroll(classes="page"):
            yield Painted(id="report", classes="lines")

    def on_mount(self) -> None:
        self._look()

    def redraw(self) -> None:
        process = self._process
        self.frame(f"{process.pid} {one_line(process.command)}", self._host.simulated)
        report = _report(self.found, palette_of(self)) if self.found else paint.line(self._problem)
        self.query_one("#report", Painted).show(report)

    def _look(self) -> None:
        earlier = self.found
        in_background(
            self, lambda: inspect(self._process, self._host, earlier), self._looked, self._failed
        )

    def _looked(self, found: Inspection) -> None:
        self.found = found
        self.redraw()
        self.set_timer(_REFRESH, self._look)

    def _failed(self, problem: str) -> None:
        self.found, self._problem = None, problem
        self.redraw()


def _report(found: Inspection, palette: Palette) -> Text:
    def heading(words: str) -> list[paint.Part]:
        return ["", (words, f"bold {palette.accent}")]

    lines = heading("Service thread")[1:]
    if service := found.service:
        lines.append(
            f"  {service.tid} {service.name}, waits in {service.wait_channel or 'nothing: it runs'}"
        )
    lines += [f"  {role} fd {fd}: {target}" for role, fd, target in found.pipes]
    lines += heading("Your last steps")
    if not found.legs:
        lines.append("  None yet. For the driver's ioctls, switch trace on in an action's dialog.")
    for leg in found.legs:
        lines.append(paint.line((f"  {leg}", "bold"), f"  {story.changes(leg)}"))
        lines += _histogram(leg, palette)
    lines += heading(f"NVIDIA fds: {len(found.fds)}")
    by_path = defaultdict(list)
    for fd, path in found.fds.items():
        by_path[path].append(str(fd))
    lines += [f"  {path}: {' '.join(fds)}" for path, fds in by_path.items()]
    lines += heading(f"NVIDIA VMAs: {len(found.vmas)}")
    lines += [
        f"  {x.start:012x}-{x.end:012x} {x.permissions} {text.size(x.size):>9}  {x.path}"
        for x in found.vmas
    ]
    return paint.block(lines)


def _histogram(leg: Leg, palette: Palette) -> list[Text]:
    rows = (
        ioctls.describe(leg.finished.inside, _PARTS_SHOWN)
        if leg.finished and leg.finished.inside
        else []
    )
    longest = max((row.seconds for row in rows), default=0) or 1
    lines = []
    for row in rows:
        label, calls, time = row.cells
        style = palette.muted if label.startswith(" ") else palette.text
        length = round(row.seconds / longest * _BAR_WIDTH)
        bar = ("█" * length or "▎", palette.border if label.startswith(" ") else palette.to_host)
        lines.append(
            paint.line((f"    {text.clip(label, 32):<32}{calls:>6}{time:>11} ", style), bar)
        )
    return lines
