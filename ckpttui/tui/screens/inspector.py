"""One process in depth: what its last steps did, and what it has open of the driver."""

from collections import defaultdict

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import VerticalScroll

from ckpttui.history import describe
from ckpttui.host.system import Host
from ckpttui.measure import ioctls
from ckpttui.measure.timeline import StepRecord
from ckpttui.model import Process
from ckpttui.monitor.inspection import Inspection, inspect
from ckpttui.settings.themes import Palette
from ckpttui.support import text
from ckpttui.support.command_line import one_line
from ckpttui.tui import paint
from ckpttui.tui.base import Painted, in_background, palette_of
from ckpttui.tui.screens.page import Page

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
        self._inspect()

    def redraw(self) -> None:
        process = self._process
        self.frame(f"{process.pid} {one_line(process.name)}", self._host.simulated)
        report = _report(self.found, palette_of(self)) if self.found else paint.line(self._problem)
        self.query_one("#report", Painted).show(report)

    def _inspect(self) -> None:
        earlier = self.found
        in_background(
            self, lambda: inspect(self._process, self._host, earlier), self._inspected, self._failed
        )

    def _inspected(self, found: Inspection) -> None:
        self.found = found
        self.redraw()
        self.set_timer(_REFRESH, self._inspect)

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
    lines += heading(f"RssAnon, its own memory in RAM: {text.size(found.rss_anon_bytes)}")
    lines += heading("Your last steps")
    if not found.step_records:
        lines.append("  None yet. For the driver's ioctls, switch trace on in an action's dialog.")
    for step_record in found.step_records:
        lines.append(paint.line((f"  {step_record}", "bold"), f"  {describe.changes(step_record)}"))
        lines += _histogram(step_record, palette)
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


def _histogram(step_record: StepRecord, palette: Palette) -> list[Text]:
    rows = (
        ioctls.describe(step_record.finished.inside, _PARTS_SHOWN)
        if step_record.finished and step_record.finished.inside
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
