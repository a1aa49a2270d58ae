"""The monitor app: it connects the watcher's and the workers' threads to the main screen."""

import queue
import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from textual import on
from textual.app import SystemCommand
from textual.message import Message
from textual.screen import Screen

from ckpttui.control import queueing
from ckpttui.errors import CkpttuiError
from ckpttui.host.system import operator_name
from ckpttui.model import ProcessId, Route, Selection, Snapshot
from ckpttui.model.events import Event, Finished, Notice, Outcome, Plan, Request, Sample
from ckpttui.monitor.snapshots import Monitor
from ckpttui.monitor.watcher import Watcher
from ckpttui.records.host import Host
from ckpttui.settings.config import Config
from ckpttui.settings.keys import available
from ckpttui.settings.preferences import PreferenceFile, Preferences
from ckpttui.support import log
from ckpttui.tui import commands, exit_summary
from ckpttui.tui.base import Appearance, BaseApp, in_background, post, send
from ckpttui.tui.first_frame import FirstFrame
from ckpttui.tui.memory import ScreenMemory, Tone
from ckpttui.tui.plots.trends import KEPT_SECONDS
from ckpttui.tui.screens.main_screen import MainScreen
from ckpttui.tui.widgets.overview import Overview
from ckpttui.worker.client import WorkerClient

if TYPE_CHECKING:
    from ckpttui.share.launching import Launcher

_EVENTS_IN_LOG = 300
# A second snapshot would hold up the first drawing, and so any key that has been typed already.
_SECONDS_FOR_FIRST_KEYS = 0.2


class MonitorApp(BaseApp):
    # What was drawn before Textual was imported, and the snapshot that it showed.
    first_frame: FirstFrame | None = None
    first_snapshot: Snapshot | None = None
    make_launcher: Callable[[], "Launcher"] | None = None  # for a sharer with our own options

    @dataclass
    class SnapshotTaken(Message):
        snapshot: Snapshot

    class EventsWaiting(Message):
        pass

    def __init__(
        self,
        monitor: Monitor,
        host: Host,
        config: Config,
        appearance: Appearance,
        readonly: bool = False,
        route: Route = Route.AUTO,
        preferences: Preferences | None = None,
        preference_file: PreferenceFile | None = None,
    ) -> None:
        """Without a file, the preferences last only for this run."""
        super().__init__(appearance)
        self._preferences, self._preference_file = preferences or Preferences(), preference_file
        self.memory = ScreenMemory()
        self._host, self._route = host, route
        self._monitor, self._config, self._readonly = monitor, config, readonly
        self._transitions: dict[WorkerClient, Request] = {}
        self._queued: set[WorkerClient] = set()
        self._to_be_thawed: set[ProcessId] = set()  # by workers that this screen does not follow
        self._last_error: str | None = None
        self._newest: Snapshot | None = None
        self._events: queue.SimpleQueue[tuple[Hashable, Event]] = queue.SimpleQueue()
        self._events_announced = False
        self._journal_is_due, self._follows_journal = threading.Event(), True
        self.watcher = Watcher(
            monitor,
            host,
            config.refresh,
            self.offer_snapshot,
            self.offer_event,
            self._offer_error,
        )

    def get_default_screen(self) -> Screen[None]:
        self.main = MainScreen(
            self._monitor,
            self._host,
            self._route,
            self._config,
            self._readonly,
            self.memory,
            self._preferences,
        )
        self.main.make_launcher = self.make_launcher
        return self.main

    def on_mount(self) -> None:
        self.set_keymap(commands.keymap(self._config.keys))
        for problem in self.theme_problems:
            self.memory.add_message(problem, Tone.WARNING)
        self._theme_at_start = self.theme
        self.theme_changed_signal.subscribe(self, lambda _: self._remember_theme())
        if self.first_snapshot:
            self._show(self.first_snapshot)
        if self.first_frame and self.first_frame.selected is not None:
            self.main.overview.table.select(self.first_frame.selected)
        if self.first_frame and self.first_frame.shows_help:
            self.main.action_help()
        if self.first_snapshot:
            self.set_timer(_SECONDS_FOR_FIRST_KEYS, self._start_threads)
        else:
            self._start_threads()

    def _start_threads(self) -> None:
        self.watcher.start()
        in_background(self, self._follow_journal, lambda _: None, self.main.add_message)

    def on_unmount(self) -> None:
        self.watcher.stop()
        self._follows_journal = False
        self._journal_is_due.set()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """A config may have another use for Ctrl-C on the main screen."""
        rebound = "ctrl+c" in self._config.keys.values()
        return not (action == "interrupt" and rebound and self.screen is self.main)

    def get_system_commands(self, screen: Screen[object]) -> Iterable[SystemCommand]:
        if screen is self.main:
            for name, command in available(self._readonly).items():
                run = partial(self.main.run_action, command.action)
                yield SystemCommand(command.meaning, f"Key: {self._config.keys[name]}", run)
        for name in self.palettes:
            if name.isidentifier():  # a file name could hold markup
                yield SystemCommand(f"Theme: {name}", "", partial(setattr, self, "theme", name))

    def exit_summary_lines(self) -> list[str]:
        unfinished = dict(self._transitions)
        lines = [
            exit_summary.of_request(x, worker in self._queued) for worker, x in unfinished.items()
        ]
        later = self._to_be_thawed - {each for x in unfinished.values() for each in x.seen}
        if later:
            try:  # the last list may be older than the freeze
                snapshot = self._monitor.sibling().snapshot(Selection(tuple(x.pid for x in later)))
                lines += exit_summary.of_thaws_to_come(later, snapshot)
            except (CkpttuiError, OSError) as error:
                lines.append(f"Could not tell which thaws are still to come: {error}")
        return lines

    def _remember_theme(self) -> None:
        """Only one that was chosen here: `--theme` is for one run."""
        if self.theme != self._theme_at_start:
            self._theme_at_start = ""
            self._preferences.theme = self.theme
            self._preferences.theme_in_config = self._config.theme
            self._save_preferences()

    @on(Overview.PreferencesChanged)
    def _save_preferences(self) -> None:
        if file := self._preference_file:
            try:
                file.save(self._preferences)
            except OSError as error:
                self._preference_file = None
                self.main.add_message(f"This will not be remembered: {error.strerror}: {file.path}")

    @on(MainScreen.Confirmed)
    def _start_confirmed(self, message: MainScreen.Confirmed) -> None:
        self.start(message.request)

    def start(self, request: Request) -> None:
        def follow() -> None:
            worker = WorkerClient(request)
            self._transitions[worker] = request
            self.memory.own.add(worker)
            for event in worker.events():
                if isinstance(event, Notice) and event.queued:
                    self._queued.add(worker)
                elif isinstance(event, Plan):
                    self._queued.discard(worker)
                self.offer_event(worker, event)
            if request.saved_in and isinstance(event, Finished) and event.outcome is Outcome.DONE:
                done = f"{request.pids[0]} saved in" if request.pids else "Loaded from"
                post(self, self.main.add_message, f"{done} {request.saved_in}", Tone.NEWS)
            self._queued.discard(worker)
            del self._transitions[worker]

        self._to_be_thawed.update(request.seen if request.wake_rule else ())
        in_background(
            self, follow, lambda _: None, partial(self.main.add_message, tone=Tone.FAILURE)
        )

    @on(MainScreen.ActivationAsked)
    def _activate(self, message: MainScreen.ActivationAsked) -> None:
        from ckpttui.share.activation import make_active

        process = message.process

        def ended(finished: Finished) -> None:
            self.watcher.poke()
            if finished.outcome is Outcome.DONE:
                self.main.add_message(f"{process.pid} is awake, and has a whole turn", Tone.NEWS)
            else:
                why = finished.error or f"`ckpttui thaw --dry-run {process.pid}` says why"
                self.main.add_message(f"{process.pid} was not woken: {why}", Tone.FAILURE)

        if process.sharing and process.is_asleep:
            self._to_be_thawed.add(process.id)
            self.main.add_message(f"Waking {process.pid}", Tone.NEWS)
        in_background(
            self, partial(make_active, process, self._route), ended, self.main.add_message
        )

    @on(MainScreen.RefreshAsked)
    def _refresh_now(self) -> None:
        self.watcher.poke()

    @on(MainScreen.CancelAsked)
    def stop_waiting(self) -> None:
        """Cancels this screen's own requests or, if it has none, the selected process's."""
        own, selected = list(self._transitions), self.main.overview.selected
        for worker in own:
            worker.stop_waiting()
        if own or self._readonly or not selected:
            return
        pid, pending = selected.pid, selected.ledger.pending
        # Esc is pressed too casually to undo somebody else's request, or to leave frozen for
        # good a process that was to come back by itself.
        if not pending:
            if selected.ledger.wake:
                self.main.add_message(f"To keep {pid} frozen: ckpttui freeze {pid}", Tone.QUIET)
            return
        if pending.operator != operator_name():
            self.main.add_message(
                f"{pending.operator} queued it. To cancel: ckpttui thaw --cancel {pid}"
            )
            return
        in_background(
            self,
            partial(queueing.cancel, self._host, self._monitor.sibling(), Selection((pid,))),
            lambda _: self.main.add_message(f"Cancelled the {pending.goal} of {pid}", Tone.NEWS),
            partial(self.main.add_message, tone=Tone.FAILURE),
        )

    def offer_snapshot(self, snapshot: Snapshot) -> None:
        """From any thread."""
        self._newest = snapshot
        send(self, self.SnapshotTaken(snapshot))

    def offer_event(self, source: Hashable, event: Event) -> None:
        """From any thread. Samples come faster than the screen is drawn, so they are batched."""
        self._events.put((source, event))
        if not self._events_announced:
            self._events_announced = True
            send(self, self.EventsWaiting())

    def _offer_error(self, error: Exception) -> None:
        if repr(error) != self._last_error:  # it may come again at every refresh
            self._last_error = repr(error)
            log.write("The list could not be refreshed", error)
        known = isinstance(error, CkpttuiError | OSError)
        cause = str(error) if known else f"{error!r}. Please report it, with {log.path()}"
        post(self, self.main.add_message, f"The list is out of date: {cause}", Tone.FAILURE)

    @on(SnapshotTaken)
    def _take_snapshot(self, message: SnapshotTaken) -> None:
        if message.snapshot is self._newest:  # or a fresher one is right behind it
            self._show(message.snapshot)

    def _show(self, snapshot: Snapshot) -> None:
        self.memory.compare(snapshot)
        self.main.overview.receive(snapshot)
        self._journal_is_due.set()

    def _follow_journal(self) -> None:
        """After each snapshot, on a thread of its own, since the file may be on a slow disk."""
        from ckpttui.journal.database import Locations
        from ckpttui.journal.feed import Feed
        from ckpttui.journal.reader import Reader

        feed, told = Feed(Reader(Locations.on(self._host)), _EVENTS_IN_LOG, KEPT_SECONDS), ""
        while self._journal_is_due.wait():
            self._journal_is_due.clear()
            if not self._follows_journal:
                return
            try:
                if recent := feed.poll():
                    post(self, self.main.overview.receive_journal, recent)
            except (CkpttuiError, OSError) as error:
                if (words := f"The log lacks the sharer's events. {error}") != told:
                    post(self, self.main.add_message, told := words, Tone.FAILURE)

    @on(EventsWaiting)
    def _take_events(self) -> None:
        self._events_announced = False
        while not self._events.empty():
            source, event = self._events.get()
            self.memory.apply(source, event)
            if isinstance(event, Sample):
                self.main.overview.receive_sample(event)
            else:
                self.watcher.own_pids = self.memory.own_pids()
                self.watcher.poke()
                self.main.overview.redraw_log()
        self.main.overview.replot()
