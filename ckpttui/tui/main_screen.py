"""The main screen's keys, and what they start."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

from msgspec.structs import replace
from textual.app import ComposeResult
from textual.message import Message
from textual.screen import Screen
from textual.widgets import Footer

from ckpttui.control.signals import send_signal
from ckpttui.host.system import Host
from ckpttui.model import Goal, Process, Route, State
from ckpttui.model.events import Request
from ckpttui.monitor.snapshots import Monitor
from ckpttui.settings.config import Config
from ckpttui.settings.keys import COMMANDS
from ckpttui.support import files
from ckpttui.tui import advice, commands, filtering, paint
from ckpttui.tui.advice import Proposal
from ckpttui.tui.base import in_background, in_order, palette_of
from ckpttui.tui.dialogs import DirectoryDialog, SignalDialog, TextDialog
from ckpttui.tui.field import Field
from ckpttui.tui.memory import ScreenMemory, Tone
from ckpttui.tui.overview import Overview

_DANGEROUS = {each.action for each in COMMANDS.values() if each.dangerous}


class MainScreen(Screen[None]):
    """The other screens are imported when they are opened, so the first list comes sooner."""

    AUTO_FOCUS = "RowList"
    BINDINGS: ClassVar = [*commands.bindings(), *in_order(("escape", "clear"))]

    @dataclass
    class Confirmed(Message):
        request: Request

    @dataclass
    class ActivationAsked(Message):
        process: Process

    class CancelAsked(Message):
        pass

    def __init__(
        self,
        monitor: Monitor,
        host: Host,
        route: Route,
        config: Config,
        readonly: bool,
        memory: ScreenMemory,
    ) -> None:
        super().__init__()
        self.overview = Overview(config, memory, readonly)
        self._host, self._route = host, route
        self._monitor, self._config, self._readonly = monitor, config, readonly
        self._memory = memory
        self._filter = Field(self._accept_filter, placeholder=filtering.EXAMPLES)
        self._filter.display = self._filter.cursor_blink = False

    def compose(self) -> ComposeResult:
        yield from (self.overview, self._filter, Footer(show_command_palette=False, compact=True))

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self.overview.redraw())

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """While a filter is typed, the keys that are not text must not be commands either."""
        called = f"{action}({parameters[0]!r})" if parameters else action
        forbidden = self._readonly and called in _DANGEROUS
        return action == "clear" or not (forbidden or self.focused is self._filter)

    def say(self, words: str, tone: Tone = Tone.WARNING) -> None:
        self._memory.say(words, tone)
        self.overview.redraw_log()

    def action_act(self, goal: str) -> None:
        if chosen := self._chosen():
            self._confirm(Proposal(self._request(Goal(goal), chosen)))

    def action_swap(self) -> None:
        chosen, snapshot = self._chosen(), self.overview.snapshot
        if not (chosen and snapshot):
            return
        if pairings := advice.swap_pairings(chosen, snapshot):
            requests = (self._request(Goal.SWAP, [x.leaving, x.returning]) for x in pairings)
            self._confirm(*map(Proposal, requests, (each.why for each in pairings)))
        else:
            self.say("A swap needs one running process and one frozen process.")

    def action_activate(self) -> None:
        if process := self.overview.selected:
            self.post_message(self.ActivationAsked(process))
        else:
            self.say("No process is selected.")

    def action_save(self) -> None:
        chosen = self._chosen()
        if len(chosen) > 1:
            self.say("A save takes one process, with its children. Esc clears the marks.")
        elif chosen:
            request = replace(self._request(Goal.SAVE, chosen), tree=True)
            self._confirm_with_directory(f"Save {chosen[0].pid} in a new directory", request)

    def action_load(self) -> None:
        self._confirm_with_directory("Load from a directory", self._request(Goal.LOAD, []))

    def _confirm_with_directory(self, question: str, request: Request) -> None:
        def answered(directory: str) -> None:
            self._confirm(Proposal(replace(request, saved_in=directory)))

        self.app.push_screen(DirectoryDialog(question, answered))

    def action_signal(self) -> None:
        def send(number: signal.Signals | None) -> None:
            for process in chosen if number else ():
                assert number
                told = partial(self.say, f"Sent {number.name} to {process.pid}", Tone.NEWS)
                self._in_background(partial(send_signal, process.id, number), told)

        if chosen := self._chosen():
            self.app.push_screen(SignalDialog(chosen), send)

    def action_inspect(self) -> None:
        from ckpttui.tui.inspector import InspectScreen

        if process := self.overview.selected:
            self.app.push_screen(InspectScreen(process, self._host))

    def action_image(self) -> None:
        from ckpttui.tui.image import ImageScreen

        process = self.overview.selected
        if process and (process.state is State.CHECKPOINTED or process.ledger.in_transition):
            self.app.push_screen(
                ImageScreen(process.pid, self._monitor.sibling(), self._host, self._readonly)
            )
        else:
            self.say("Only a frozen process has an image. Select one, or freeze this one.")

    def action_history(self) -> None:
        from ckpttui.tui.history import HistoryScreen

        self.app.push_screen(HistoryScreen(self._host))

    def action_log(self) -> None:
        entries = reversed(self._memory.entries)
        lines = [line for entry in entries for line in self.overview.log_lines(entry, 73)]
        self.app.push_screen(
            TextDialog("Log, newest first", paint.block(lines or ["Nothing yet."]))
        )

    def action_help(self) -> None:
        body = commands.help_text(self._config.keys, self._readonly, palette_of(self))
        self.app.push_screen(TextDialog("Keys", body))

    def action_mark(self) -> None:
        self.overview.table.toggle_mark()

    def action_tree(self) -> None:
        self.overview.view.tree = not self.overview.view.tree
        self.say(f"Tree view {'on' if self.overview.view.tree else 'off'}", Tone.QUIET)
        self.overview.redraw()

    def action_group(self) -> None:
        self.overview.view.by_gpu = not self.overview.view.by_gpu
        self.overview.redraw()

    def action_plot(self) -> None:
        memory, process = self._memory, self.overview.selected
        if memory.result:
            memory.result = None
        elif process and (latest := memory.timeline_for(process.pid)):
            memory.result = latest
        else:
            self.say("This screen has seen no transfer of it. Earlier ones are in the history.")
        self.overview.replot()

    def action_sort(self, by: int) -> None:
        view = self.overview.view
        if by:
            view.shift_sort(by)
        else:
            view.sort_on(view.sort_by)
        self.overview.redraw()

    def action_filter(self) -> None:
        self._filter.display = True
        self.set_focus(self._filter)

    def action_clear(self) -> None:
        if self._filter.display:
            self._filter.value = ""
            self._accept_filter("")
        elif self.overview.table.marked:
            self.overview.table.marked.clear()
            self.overview.table.refresh()
            self.overview.redraw()
        elif self._memory.result and not self._anything_queued():
            self.action_plot()
        else:
            self.post_message(self.CancelAsked())

    def action_screenshot(self) -> None:
        wanted = Path(time.strftime("ckpttui-%Y%m%d-%H%M%S.svg"))
        picture = self.app.export_screenshot().encode(errors="replace")
        in_background(
            self,
            partial(files.write_new, wanted, picture),
            lambda path: self.say(f"Saved {path}", Tone.NEWS),
            lambda reason: self.say(f"No screenshot was saved: {reason}", Tone.FAILURE),
        )

    def on_input_changed(self) -> None:
        self.overview.view.query = self._filter.value
        self.overview.redraw()

    def _accept_filter(self, query: str) -> None:
        self.overview.view.query, self._filter.display = query, bool(query)
        self.set_focus(self.overview.table)
        self.overview.redraw()

    def _anything_queued(self) -> bool:
        process = self.overview.selected
        pending = process.ledger.pending if process else None
        return bool(self._memory.own or (pending and not pending.schedule))

    def _chosen(self) -> list[Process]:
        """The marked processes that the filter shows or, with no marks, the selected one."""
        table, snapshot = self.overview.table, self.overview.snapshot
        keys = table.marked - self.overview.hidden_marks if table.marked else {table.selected}
        chosen = [each for each in (snapshot.processes if snapshot else ()) if each.id in keys]
        if table.marked and not chosen:
            self.say("The filter hides every marked process. Esc clears it, and again the marks.")
        elif not chosen:
            self.say("No process is selected.")
        return chosen

    def _request(self, goal: Goal, processes: list[Process]) -> Request:
        return Request(
            goal,
            tuple(process.pid for process in processes),
            seen=tuple(process.id for process in processes),
            guard=self._config.guard,
            boost=self._config.boost,
            lock_timeout=self._config.lock_timeout,
            route=self._route,
            spill=self._config.spill_directory,
        )

    def _confirm(self, *proposals: Proposal) -> None:
        from ckpttui.tui.confirm import ActionDialog

        def start(request: Request | None) -> None:
            if request:
                self.overview.table.marked -= set(request.seen)
                self.overview.table.refresh()
                self.post_message(self.Confirmed(request))

        if snapshot := self.overview.snapshot:
            self.app.push_screen(ActionDialog(proposals, self._monitor, snapshot), start)

    def _in_background(self, work: Callable[[], object], when_done: Callable[[], object]) -> None:
        in_background(self, work, lambda _: when_done(), partial(self.say, tone=Tone.FAILURE))
