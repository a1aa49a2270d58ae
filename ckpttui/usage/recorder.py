"""Collects a sharer's figures, and writes them on its own thread, so a slow disk delays nobody."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from ckpttui.errors import BadFile
from ckpttui.model import Process
from ckpttui.model.usage import UserUsage
from ckpttui.usage.account import DAY, Account, Additions

RECENT_DAYS = 7
_WRITE_INTERVAL, _SHORTEST_INTERVAL = 10.0, 0.5
_MOST_UNWRITTEN_WAITS = 100_000
_REST_PER_READ = 500  # `recent` is read again after this many times what that last took


class UsageRecorder:
    def __init__(self, account: Account, complain: Callable[[str], None]) -> None:
        self.recent: tuple[UserUsage, ...] = ()  # the totals of the last `RECENT_DAYS`
        self._account, self._complain = account, complain
        self._unwritten: dict[str, Additions] = defaultdict(Additions)
        self._lock, self._has_news, self._closed = (
            threading.Lock(),
            threading.Event(),
            threading.Event(),
        )
        self._sleepers: list[Process] = []
        self._counted_at = self._next_read_at = 0.0
        self._writer = threading.Thread(target=self._keep_writing, daemon=True)
        self._writer.start()

    def count_sleepers(self, sleepers: Iterable[Process]) -> None:
        """These are asleep from now on, until the next call."""
        with self._lock:
            self._count_freed_memory()
            self._sleepers = list(sleepers)

    def add(self, user: str, sleeps: int = 0, wakes: int = 0, waited: float | None = None) -> None:
        with self._lock:
            additions = self._unwritten[user]
            additions.sleeps += sleeps
            additions.wakes += wakes
            if waited is not None and len(additions.waits) < _MOST_UNWRITTEN_WAITS:
                additions.waits.append(waited)
        self._has_news.set()

    def close(self) -> None:
        self._closed.set()
        self._has_news.set()
        self._writer.join(_WRITE_INTERVAL)

    def _count_freed_memory(self) -> None:
        now = time.monotonic()
        for process in self._sleepers:
            freed = (process.image_bytes or 0) * (now - self._counted_at)
            self._unwritten[process.user].freed_byte_seconds += freed
        self._counted_at = now

    def _keep_writing(self) -> None:
        while not self._closed.is_set():
            self._write()
            self._closed.wait(_SHORTEST_INTERVAL)
            self._has_news.wait(_WRITE_INTERVAL)
        self._write()

    def _write(self) -> None:
        with self._lock:
            if not self._closed.is_set():
                self._has_news.clear()
            self._count_freed_memory()
            taken, self._unwritten = self._unwritten, defaultdict(Additions)
        try:
            if taken:
                self._account.add(taken, time.time())
                taken = {}
            if (began := time.monotonic()) >= self._next_read_at:
                self.recent = tuple(self._account.users(time.time() - RECENT_DAYS * DAY))
                self._next_read_at = began + _REST_PER_READ * (time.monotonic() - began)
        except BadFile as error:
            self._complain(f"The account of usage is not being written. {error}")
            self._put_back(taken)

    def _put_back(self, taken: dict[str, Additions]) -> None:
        with self._lock:
            for user, old in taken.items():
                new = self._unwritten[user]
                new.freed_byte_seconds += old.freed_byte_seconds
                new.sleeps, new.wakes = new.sleeps + old.sleeps, new.wakes + old.wakes
                new.waits = [*old.waits, *new.waits][:_MOST_UNWRITTEN_WAITS]
