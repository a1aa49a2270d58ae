"""The main screen's keys, and what they start."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from msgspec.structs import replace
from textual.app import ComposeResult
from textual.message import Message
from textual.screen import Screen

from ckpttui.control.signals import send_signal
from ckpttui.model import Goal, Process, Route, State
from ckpttui.model.events import Request
from ckpttui.monitor.snapshots import Monitor
from ckpttui.records.host import Host
from ckpttui.settings.config import Config
from ckpttui.settings.keys import COMMANDS
from ckpttui.settings.preferences import Grouping, Preferences
from ckpttui.support import files
from ckpttui.tui import advice, commands, paint
from ckpttui.tui.advice import Proposal
from ckpttui.tui.base import in_background, in_order
from ckpttui.tui.memory import ScreenMemory, Tone
from ckpttui.tui.screens.dialogs import DirectoryDialog, SignalDialog, TextDialog
from ckpttui.tui.table import filtering, owners
from ckpttui.tui.widgets.field import Field
from ckpttui.tui.widgets.key_bar import KeyBar
from ckpttui.tui.widgets.overview import Overview

if TYPE_CHECKING:
    from ckpttui.share.launching import Launcher

_DANGEROUS = {each.action for each in COMMANDS.values() if each.dangerous}


class MainScreen(Screen[None]):
    """The other screens are imported when they are opened, so the first list comes sooner."""

    AUTO_FOCUS = "RowList"
    BINDINGS: ClassVar = [*commands.bindings(), *in_order(("escape", "clear"))]
    make_launcher: Callable[[], "Launcher"] | None = None

    @dataclass
    class Confirmed(Message):
        request: Request

    @dataclass
    class ActivationAsked(Message):
        process: Process

    class RefreshAsked(Message):
        pass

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
        preferences: Preferences,
    ) -> None:
        super().__init__()
        self.overview = Overview(config, memory, readonly, preferences)
        self._host, self._route = host, route
        self._monitor, self._config, self._readonly = monitor, config, readonly
        self._memory, self._preferences = memory, preferences
        self._filter = Field(self._accept_filter, placeholder=filtering.EXAMPLES)
        self._filter.display = self._filter.cursor_blink = False
        self._key_bar = KeyBar(config.keys, readonly)

    def compose(self) -> ComposeResult:
        yield from (self.overview, self._filter, self._key_bar)

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self._redraw())
        self._redraw_keys()

    def on_resize(self) -> None:
        self._redraw_keys()

    def on_descendant_focus(self) -> None:
        self._redraw_keys()

    def _redraw(self) -> None:
        self.overview.redraw()
        self._redraw_keys()

    def _redraw_keys(self) -> None:
        self._key_bar.redraw(typing=self.focused is self._filter)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """While a filter is typed, the keys that are not text must not be commands either."""
        called = f"{action}({parameters[0]!r})" if parameters else action
        forbidden = self._readonly and called in _DANGEROUS
        return action == "clear" or not (forbidden or self.focused is self._filter)

    def add_message(self, words: str, tone: Tone = Tone.WARNING) -> None:
        self._memory.add_message(words, tone)
        self.overview.redraw_log()

    def action_act(self, goal: str) -> None:
        if not (chosen := self._chosen()):
            return
        request, snapshot = self._request(Goal(goal), chosen), self.overview.snapshot
        proposals = [Proposal(request)]
        is_one_thaw = request.goal is Goal.THAW and len(chosen) == 1
        if snapshot and is_one_thaw and (move := advice.move_elsewhere(chosen[0], snapshot)):
            proposals.insert(0, Proposal(replace(request, device_map=move.device_map), move.why))
        self._confirm(*proposals)

    def action_share(self) -> None:
        from ckpttui.share.launching import Launcher
        from ckpttui.tui import steering

        marked = self._chosen() if self.overview.table.marked else []
        if marked or not self.overview.table.marked:
            launcher = self.make_launcher() if self.make_launcher else Launcher()
            steering.open_sharing(self, marked, self._config.share, launcher)

    def action_set(self) -> None:
        from ckpttui.tui import steering

        if chosen := self._chosen():
            steering.open_terms(self, chosen, self._host)

    def action_swap(self) -> None:
        chosen, snapshot = self._chosen(), self.overview.snapshot
        if not (chosen and snapshot):
            return
        proposals = [
            Proposal(self._request(Goal.SWAP, [each.leaving, each.returning]), each.why)
            for each in advice.swap_pairings(chosen, snapshot)
        ]
        if len(chosen) == 1 and advice.fits_already(chosen[0], snapshot):
            why = f"There is room for {chosen[0].pid} already, so nobody needs to be frozen"
            proposals.insert(0, Proposal(self._request(Goal.THAW, chosen), why))
        if proposals:
            self._confirm(*proposals)
        else:
            self.add_message(
                "A swap needs a running process, and a frozen or parked one of its GPU."
            )

    def action_activate(self) -> None:
        if process := self.overview.selected:
            self.post_message(self.ActivationAsked(process))
        else:
            self._explain_no_selection()

    def action_save(self) -> None:
        chosen = self._chosen()
        if len(chosen) > 1:
            self.add_message("A save takes one process, with its children. Esc clears the marks.")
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
                told = partial(self.add_message, f"Sent {number.name} to {process.pid}", Tone.NEWS)
                self._in_background(partial(send_signal, process.id, number), told)

        other = None if self.overview.table.marked else self.overview.selected_other
        chosen: list[Process] = [other] if other and other.started_at else self._chosen()
        if chosen:
            self.app.push_screen(SignalDialog(chosen), send)

    def action_inspect(self) -> None:
        from ckpttui.tui.screens.inspector import InspectScreen

        def trace(goal: Goal) -> None:
            assert process
            self._confirm(Proposal(replace(self._request(goal, [process]), trace=True)))

        if process := self.overview.selected:
            act = None if self._readonly else trace
            self.app.push_screen(InspectScreen(process, self._host, self._memory, act))
        else:
            self._explain_no_selection()

    def action_image(self) -> None:
        from ckpttui.tui.screens.image import ImageScreen

        process = self.overview.selected
        if process and (process.state is State.CHECKPOINTED or process.ledger.in_transition):
            self.app.push_screen(
                ImageScreen(process.pid, self._monitor.sibling(), self._host, self._readonly)
            )
        else:
            self.add_message("Only a frozen process has an image. Select one, or freeze this one.")

    def action_history(self) -> None:
        from ckpttui.tui.screens.history import HistoryScreen

        self.app.push_screen(HistoryScreen(self._host))

    def action_timeline(self) -> None:
        from ckpttui.tui.screens.timeline import TimelineScreen

        pid = self.overview.selected.pid if self.overview.selected else None
        self.app.push_screen(TimelineScreen(self._host, pid, self._config.refresh))

    def action_log(self) -> None:
        entries = reversed(self._memory.log)
        lines = [line for entry in entries for line in self.overview.log_lines(entry, 73)]
        self.app.push_screen(
            TextDialog("Log, newest first", paint.block(lines or ["Nothing yet."]))
        )

    def action_help(self) -> None:
        from ckpttui.tui.screens.help import HelpDialog

        self.app.push_screen(HelpDialog(self._config.keys, self._readonly))

    def action_users(self) -> None:
        from ckpttui.tui.screens.users import UsersDialog

        def show_only(user: str | None) -> None:
            if user is not None:
                self._filter.value = filtering.for_user(self._filter.value, user)
                self._accept_filter(self._filter.value)

        dialog = UsersDialog(lambda: self.overview.snapshot, self._config.refresh)
        self.app.push_screen(dialog, show_only)

    def action_mark(self) -> None:
        if self.overview.selected_other:
            self.overview.table.action_move(1)
        else:
            self.overview.table.toggle_mark()

    def action_tree(self) -> None:
        self._preferences.tree = not self._preferences.tree
        self.add_message(f"Tree view {'on' if self._preferences.tree else 'off'}", Tone.QUIET)
        self.overview.change_preferences()

    def action_group(self) -> None:
        order = [*Grouping, Grouping.NONE]
        self._preferences.grouping = order[order.index(self._preferences.grouping) + 1]
        self.overview.change_preferences()

    def action_driver(self) -> None:
        before = self.overview.view.widths.keys()
        self._preferences.driver_columns = not self._preferences.driver_columns
        self.overview.change_preferences()
        if self.overview.view.widths.keys() == before:
            self.add_message("The driver's columns fit anyway at this width.", Tone.QUIET)

    def action_details(self) -> None:
        self.overview.toggle_panes()

    def action_plot(self) -> None:
        memory, process = self._memory, self.overview.selected
        if memory.result:
            memory.result = None
        elif process and (latest := memory.switch_for(process.pid)):
            memory.result = latest
            if self._preferences.details is False:
                self.overview.toggle_panes()
        else:
            self.add_message(
                "This screen has seen no transfer of it. Earlier ones are in the history."
            )
        self.overview.replot()

    def action_sort(self, by: int) -> None:
        view = self.overview.view
        if by:
            view.shift_sort(by)
        else:
            view.sort_on(self._preferences.sort_by)
        self.overview.change_preferences()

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
            lambda path: self.add_message(f"Saved {path}", Tone.NEWS),
            lambda reason: self.add_message(f"No screenshot was saved: {reason}", Tone.FAILURE),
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
        return bool(self._memory.own or pending)

    def _chosen(self) -> list[Process]:
        """The marked processes that the filter shows or, with no marks, the selected one."""
        table, snapshot = self.overview.table, self.overview.snapshot
        keys = table.marked - self.overview.hidden_marks if table.marked else {table.selected}
        chosen = [each for each in (snapshot.processes if snapshot else ()) if each.id in keys]
        if table.marked and not chosen:
            self.add_message(
                "The filter hides every marked process. Esc clears it, and again the marks."
            )
        elif not chosen:
            self._explain_no_selection()
        return chosen

    def _explain_no_selection(self) -> None:
        other = self.overview.selected_other
        self.add_message(owners.EXPLANATIONS[other.kind] if other else "No process is selected.")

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
        from ckpttui.tui.screens.confirm import ActionDialog

        def start(request: Request | None) -> None:
            if request:
                self.overview.table.marked -= set(request.seen)
                self.overview.table.refresh()
                self.post_message(self.Confirmed(request))

        if snapshot := self.overview.snapshot:
            self.app.push_screen(ActionDialog(proposals, self._monitor, snapshot), start)

    def _in_background(self, work: Callable[[], object], when_done: Callable[[], object]) -> None:
        in_background(
            self, work, lambda _: when_done(), partial(self.add_message, tone=Tone.FAILURE)
        )
