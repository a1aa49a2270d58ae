"""The main screen's keys, and what they start."""

import signal
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

from textual.app import ComposeResult
from textual.events import Key
from textual.screen import Screen
from textual.widgets import Input

from ckpttui.control.signals import send_signal
from ckpttui.host.system import Host
from ckpttui.model import Goal, Process, Route, State
from ckpttui.model.events import Request
from ckpttui.monitor.snapshots import Monitor
from ckpttui.settings.config import Config
from ckpttui.support import files
from ckpttui.tui import commands, paint
from ckpttui.tui.base import Painted, in_background, palette_of
from ckpttui.tui.dialogs import SignalDialog, TextDialog
from ckpttui.tui.memory import ScreenMemory, Tone
from ckpttui.tui.overview import Overview


class Transitions(Protocol):
    def start(self, request: Request) -> None: ...

    def stop_waiting(self) -> None: ...


class MainScreen(Screen[None]):
    """The other screens are imported when they are opened, so the first list comes sooner."""

    AUTO_FOCUS = "RowList"

    def __init__(
        self,
        monitor: Monitor,
        host: Host,
        route: Route,
        config: Config,
        readonly: bool,
        memory: ScreenMemory,
        transitions: Transitions,
    ) -> None:
        super().__init__()
        self.overview = Overview(config, memory, readonly)
        self._host, self._route = host, route
        self._monitor, self._config, self._readonly = monitor, config, readonly
        self._memory, self._transitions = memory, transitions
        self._filter = Input(placeholder="text, user:NAME, gpu:0, state:frozen")
        self._filter.display = self._filter.cursor_blink = False
        self._footer = Painted(classes="bar")
        by_key = {
            config.keys[name]: each.action for name, each in commands.available(readonly).items()
        }
        self._actions = {"escape": "clear"} | by_key

    def compose(self) -> ComposeResult:
        yield from (self.overview, self._filter, self._footer)

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self.redraw())

    def on_resize(self) -> None:
        self.redraw()

    def action_for(self, key: Key) -> str | None:
        """Keys come from the config, so they are looked up here rather than bound."""
        action = self._actions.get(key.key) or self._actions.get(key.character or "")
        return action if self.focused is not self._filter or action == "clear" else None

    def redraw(self) -> None:
        self.overview.redraw()
        palette, wide = palette_of(self), self.size.width >= 120
        self._footer.show(commands.footer(self._config.keys, self._readonly, wide, palette))

    def say(self, words: str, tone: Tone = Tone.WARNING) -> None:
        self._memory.say(words, tone)
        self.overview.redraw_log()

    def action_act(self, goal: str) -> None:
        if chosen := self._chosen():
            self._confirm([self._request(Goal(goal), chosen)])

    def action_swap(self) -> None:
        chosen, snapshot = self._chosen(), self.overview.snapshot
        if not (chosen and snapshot):
            return
        pool = chosen if len(chosen) > 1 else snapshot.processes
        pairs = [
            (out, into)
            for out in pool
            for into in pool
            if out.state in (State.RUNNING, State.LOCKED) and into.state is State.CHECKPOINTED
            if out in chosen or into in chosen
        ]
        # The likeliest partner first: on the same GPU, and the largest there.
        pairs.sort(
            key=lambda pair: (
                set(pair[0].gpu_uuids).isdisjoint(pair[1].gpu_uuids),
                -(pair[0].gpu_bytes or 0),
            )
        )
        if pairs:
            self._confirm([self._request(Goal.SWAP, list(pair)) for pair in pairs])
        else:
            self.say("A swap needs one running process and one frozen process.")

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
            self._filter.value, self._filter.display = "", False
            self.set_focus(self.overview.table)
        elif self.overview.table.marked:
            self.overview.table.marked.clear()
            self.overview.table.refresh()
        else:
            self._transitions.stop_waiting()

    def action_screenshot(self) -> None:
        wanted = Path(time.strftime("ckpttui-%Y%m%d-%H%M%S.svg"))
        picture = self.app.export_screenshot().encode(errors="replace")
        in_background(
            self,
            partial(files.write_new, wanted, picture),
            lambda path: self.say(f"Saved {path}", Tone.NEWS),
            lambda reason: self.say(f"No screenshot was saved: {reason}", Tone.FAILURE),
        )

    def on_input_changed(self, event: Input.Changed) -> None:
        self.overview.view.query = event.value
        self.overview.redraw()

    def on_input_submitted(self) -> None:
        self._filter.display = bool(self._filter.value)
        self.set_focus(self.overview.table)

    def _chosen(self) -> list[Process]:
        """The marked processes or, with no marks, the selected one."""
        table, snapshot = self.overview.table, self.overview.snapshot
        keys = table.marked or {table.selected}
        chosen = [each for each in (snapshot.processes if snapshot else ()) if each.id in keys]
        if not chosen:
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
        )

    def _confirm(self, requests: list[Request]) -> None:
        from ckpttui.tui.confirm import ActionDialog

        def start(request: Request | None) -> None:
            if request:
                self.overview.table.marked.clear()
                self._transitions.start(request)

        self.app.push_screen(ActionDialog(requests, self._monitor, self._host.simulated), start)

    def _in_background(self, work: Callable[[], object], when_done: Callable[[], object]) -> None:
        in_background(self, work, lambda _: when_done(), partial(self.say, tone=Tone.FAILURE))
