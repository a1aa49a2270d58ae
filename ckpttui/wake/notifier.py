"""Ends a watcher's sleep when a process has work, or when its record in the ledger changes."""

import queue
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from inotify_simple import INotify, flags

from ckpttui.errors import HelperUnavailable
from ckpttui.helper.status import StatusPage
from ckpttui.model import Process, ProcessId
from ckpttui.records import ledger, overrides
from ckpttui.records.store import Store

_LISTEN_SECONDS = 3600.0
_GATHER_MILLISECONDS = 20  # a transition writes several records in a row
_GATHER_OPENS_MILLISECONDS = 2


class Notifier:
    """Where something cannot be listened to, the watcher's regular polls still find the change."""

    def __init__(self, store: Store, concerns: Callable[[int], bool]) -> None:
        # Unlike an event, this queue may be used from a signal handler.
        self._notices: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._notified: set[ProcessId] = set()
        self._pages: dict[ProcessId, StatusPage] = {}
        self._closed = self._has_seen_open = False
        self._opens: INotify | None = None
        with suppress(OSError, RuntimeError):
            files = INotify()
            for directory in filter(lambda each: each.is_dir(), store.directories):
                files.add_watch(directory, flags.MOVED_TO)
            threading.Thread(
                target=self._watch_records, args=(files, concerns), daemon=True
            ).start()

    def watch_opens(self, paths: Iterable[str]) -> None:
        """Also notifies when one of these files is opened. Call it again if one is replaced."""
        with suppress(OSError, RuntimeError):
            if not self._opens:
                self._opens = INotify()
                threading.Thread(target=self._watch_opens, args=(self._opens,), daemon=True).start()
        for path in paths if self._opens else ():
            with suppress(OSError):
                assert self._opens
                self._opens.add_watch(path, flags.OPEN)

    def notify(self) -> None:
        self._notices.put(None)

    def wait(self, seconds: float) -> None:
        with suppress(queue.Empty):
            self._notices.get(timeout=seconds)
            while True:
                self._notices.get_nowait()

    def take_notified(self) -> set[ProcessId]:
        """The processes that have had work since the last call."""
        return {self._notified.pop() for _ in range(len(self._notified))}

    def take_open(self) -> bool:
        """Whether a watched file has been opened since the last call."""
        if seen := self._has_seen_open:
            self._has_seen_open = False
        return seen

    def listen_to(self, processes: Iterable[Process]) -> None:
        """Each gets a thread, which uses no CPU and holds no file descriptor while it waits."""
        wanted = {x.id: x.helper.bell for x in processes}
        for process in set(self._pages) - set(wanted):
            if page := self._pages.pop(process, None):
                page.close()
        for process in set(wanted) - set(self._pages):
            with suppress(OSError, HelperUnavailable, RuntimeError):  # the last: no more threads
                if page := StatusPage.find(process.pid):
                    self._pages[process] = page
                    arguments = (process, page, wanted[process])
                    threading.Thread(target=self._listen, args=arguments, daemon=True).start()

    def close(self) -> None:
        self._closed = True
        self.listen_to(())

    def _listen(self, process: ProcessId, page: StatusPage, bell: int) -> None:
        with suppress(OSError, HelperUnavailable):
            while self._pages.get(process) is page:
                if page.await_work(_LISTEN_SECONDS, bell):
                    self._pages.pop(process, None)
                    page.close()
                    self._notified.add(process)
                    self.notify()

    def _watch_opens(self, files: INotify) -> None:
        with files:
            while not self._closed:
                if files.read(int(_LISTEN_SECONDS * 1000), _GATHER_OPENS_MILLISECONDS):
                    self._has_seen_open = True
                    self.notify()

    def _watch_records(self, files: INotify, concerns: Callable[[int], bool]) -> None:
        with files:
            while not self._closed:
                events = files.read(int(_LISTEN_SECONDS * 1000), _GATHER_MILLISECONDS)
                kinds = (ledger.NAME, overrides.NAME)
                names = filter(None, (x.fullmatch(each.name) for each in events for x in kinds))
                if any(concerns(int(name[1])) for name in names):
                    self.notify()
