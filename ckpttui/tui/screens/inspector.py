"""One process in depth: its messages, its last steps, and what it has open of the driver."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import VerticalScroll

from ckpttui.driver.pipes import PipeDriver
from ckpttui.history import describe
from ckpttui.measure import ioctls
from ckpttui.measure.timeline import StepRecord
from ckpttui.model import Goal, Process
from ckpttui.model.messages import HOW_TO_READ, PipeMessage
from ckpttui.monitor.inspection import Inspection, inspect
from ckpttui.records.host import Host
from ckpttui.settings.themes import Palette
from ckpttui.support import text
from ckpttui.support.command_line import one_line
from ckpttui.tui import paint
from ckpttui.tui.base import Painted, in_background, in_order, palette_of, post
from ckpttui.tui.memory import ScreenMemory
from ckpttui.tui.screens.page import Page

_REFRESH, _LIVE_REFRESH, _ASK_DEADLINE = 2.0, 0.1, 5.0
_BAR_WIDTH = 20
_PARTS_SHOWN = 4


class InspectScreen(Page):
    BINDINGS = in_order(
        ("a", "ask", "ask for its state"),
        ("f", "trace('freeze')", "trace a freeze"),
        ("r", "trace('thaw')", "trace a thaw"),
    )

    def __init__(
        self,
        process: Process,
        host: Host,
        memory: ScreenMemory,
        trace: Callable[[Goal], None] | None,
    ) -> None:
        """`trace` opens an action's dialog. There is none in read-only mode."""
        super().__init__()
        self._memory, self._trace = memory, trace
        self._asked: list[PipeMessage | str] = []  # the last question's messages, or its failure
        self._timeline_at_opening = memory.timeline_for(process.pid)
        self._shown_live: list[tuple[int, bool]] = []
        self.found: Inspection | None = None
        self._process, self._host = process, host
        self._problem = "Looking…"

    def compose_body(self) -> ComposeResult:
        with VerticalScroll(classes="page"):
            yield Painted(id="report", classes="lines")

    def on_mount(self) -> None:
        self._inspect()
        self.set_interval(_LIVE_REFRESH, self._follow)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "trace" or self._trace is not None

    def action_trace(self, goal: str) -> None:
        if self._trace:
            self._asked = []
            self._trace(Goal(goal))

    def action_ask(self) -> None:
        asked = self._asked = []

        def add(line: PipeMessage | str) -> None:
            asked.append(line)
            self.redraw()

        if not (target := self._process.target):
            return add("It has no service thread to ask.")
        driver = PipeDriver(lambda message: post(self, add, message))
        ask = partial(driver.state, target, _ASK_DEADLINE)
        return in_background(self, ask, lambda _: None, add)

    def _live_steps(self) -> list[StepRecord]:
        """Those of a transition that has begun or ended since the page was opened."""
        timeline = self._memory.timeline_for(self._process.pid)
        if not timeline or (timeline is self._timeline_at_opening and timeline.finished):
            return []
        return [each for each in timeline.step_records if each.started.pid == self._process.pid]

    def _follow(self) -> None:
        signs = [(len(each.messages), bool(each.finished)) for each in self._live_steps()]
        if signs != self._shown_live:
            self._shown_live = signs
            self.redraw()

    def redraw(self) -> None:
        process = self._process
        self.frame(f"{process.pid} {one_line(process.name)}", self._host.simulated)
        report = paint.line(self._problem)
        if found := self.found:
            found = found._replace(step_records=self._live_steps() or found.step_records)
            report = _report(found, self._asked, palette_of(self))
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


def _report(found: Inspection, asked: list[PipeMessage | str], palette: Palette) -> Text:
    def heading(words: str) -> list[paint.Part]:
        return ["", (words, f"bold {palette.accent}")]

    lines = heading("Service thread")[1:]
    if service := found.service:
        lines.append(
            f"  {service.tid} {service.name}, waits in {service.wait_channel or 'nothing: it runs'}"
        )
    lines += [f"  {role} fd {fd}: {target}" for role, fd, target in found.pipes]
    if asked or any(each.messages for each in found.step_records):
        lines.append((f"  {HOW_TO_READ}", palette.muted))
    lines += [_message_line(each, palette) for each in asked]
    lines += heading(f"RssAnon, its own memory in RAM: {text.size(found.rss_anon_bytes)}")
    lines += heading("Your last steps")
    if not found.step_records:
        lines.append("  None yet. A traced one shows its messages and the driver's ioctls.")
    for step_record in found.step_records:
        lines.append(paint.line((f"  {step_record}", "bold"), f"  {describe.changes(step_record)}"))
        lines += [_message_line(each, palette) for each in step_record.messages]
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


def _message_line(message: PipeMessage | str, palette: Palette) -> Text:
    if isinstance(message, str):
        return paint.line((f"    {message}", palette.locked))
    colour = palette.to_host if message.is_answer else palette.to_gpu
    route, meaning = (f"    {message.route} ", palette.muted), (f"  {message.meaning}", colour)
    return paint.line(route, message.hex, meaning)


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
