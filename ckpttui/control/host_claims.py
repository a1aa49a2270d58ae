"""Gets host memory and disk for a park while it runs, and has an unpark give its own up.

How much a park needs is known only once the helper has told zeros from data. So the helper asks,
and waits. A claim is written to the ledger before the others' claims are read. Of two parks at the
same moment, at least one therefore sees the other.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from ckpttui.control.bookkeeping import Bookkeeper
from ckpttui.errors import HelperUnavailable
from ckpttui.helper.layout import Status
from ckpttui.helper.status import StatusPage
from ckpttui.host import procfs, system
from ckpttui.host.holdings import LimitReader
from ckpttui.model import LedgerEntry, Process, Snapshot, Traits
from ckpttui.records.ledger import Ledger
from ckpttui.room import budget, spill
from ckpttui.support.text import MIB, size

_FIRST_INTERVAL, _INTERVAL = 0.002, 0.015
_SMALLEST_GRANT = 8 * MIB
# The helper waits for a moment after each grant, so beside a disk it gets few and large ones.
_MOST_GRANTS_BESIDE_A_DISK = 128
_NO_LIMIT = (1 << 64) - 1


@contextmanager
def _repeating(action: Callable[[], float]) -> Iterator[None]:
    """Runs the action on a thread for as long as the block runs. It returns the next pause."""
    ended = threading.Event()

    def repeat() -> None:
        pause = _FIRST_INTERVAL
        while not ended.wait(pause):
            with suppress(OSError, HelperUnavailable):  # the helper then goes on without more
                pause = action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


class HostClaim:
    def __init__(
        self,
        member: Process,
        page: StatusPage,
        snapshot: Snapshot,
        ledger: Ledger,
        bookkeeper: Bookkeeper,
        spill_directory: str | None,
    ) -> None:
        self._member, self._page, self._snapshot = member, page, snapshot
        self._ledger, self._bookkeeper, self._directory = ledger, bookkeeper, spill_directory
        self._image_bytes = 0
        self.shortage: str | None = None  # why the park was granted nothing

    @contextmanager
    def for_park(self, count: int, image_bytes: int = 0) -> Iterator[None]:
        """The block parks up to `count` bytes, and leaves room for the image of a freeze after it.

        Nobody hands pages over to such a park, so it gets all that it needs or nothing.
        """
        self._image_bytes = image_bytes
        status = self._page.read()
        self._page.write(host_limit=status.park.copy_bytes, has_answered=0, keep_bytes=_NO_LIMIT)
        try:
            if not status.copy.has_slices:  # a helper from before slices never asks
                self._grant(self._page.read(), status.park.copy_bytes + count + _SMALLEST_GRANT)
            with _repeating(self._answer_park):
                yield
        finally:
            self._bookkeeper.claim(self._member.pid, image_bytes, 0)

    @contextmanager
    def for_unpark(self) -> Iterator[None]:
        self._page.write(keep_bytes=_NO_LIMIT)
        with _repeating(self._give_way):
            yield

    def _answer_park(self) -> float:
        status = self._page.read()
        if not status.copy.host_wanted:
            return _FIRST_INTERVAL
        self._grant(status, status.copy.host_wanted)
        return _INTERVAL

    def _give_way(self) -> float:
        copy = self._page.read().park.copy_bytes
        lacking = budget.others_lack(*self._look_again())
        self._page.write(keep_bytes=max(0, copy - lacking) if lacking else _NO_LIMIT)
        return _INTERVAL

    def keepable_bytes(self) -> int:
        copy = self._page.read().park.copy_bytes
        try:
            return budget.keepable_bytes(*self._look_again(), copy)
        except OSError:
            return 0

    def _grant(self, status: Status, wanted: int) -> None:
        pid, copy, limit = self._member.pid, status.park.copy_bytes, status.park.host_limit
        lacking, image = max(0, wanted - copy), self._image_bytes
        if limit < wanted:
            disk = status.copy.disk_bytes + spill.disk_room(self._directory)
            self._bookkeeper.claim(pid, lacking + image, lacking)
            most = min(wanted, copy + budget.room_for_copy(*self._look_again()) - image)
            room = max(0, most) + (disk if status.copy.copy_fd else 0)
            if image and room < wanted and not status.copy.has_answered:
                data = f"{size(wanted)} of it is not zeros"
                self.shortage = f"{data}, and host memory and the disk have room for {size(room)}"
            if self.shortage:
                most = disk = 0
            large = wanted // _MOST_GRANTS_BESIDE_A_DISK if status.copy.copy_fd else 0
            if most == wanted or most >= limit + max(_SMALLEST_GRANT, large):
                self._page.write(host_limit=(limit := most))
            self._page.write(disk_limit=disk, has_answered=1)
        self._bookkeeper.claim(pid, max(0, limit - copy) + image, lacking)

    def _look_again(self) -> tuple[Process, Snapshot]:
        """Reads only what the budget needs, and the claims before the free memory.

        A whole snapshot would wait for the busy service thread, and hold up the driver.
        """
        known = {each.id: each for each in self._snapshot.processes}
        moving = (
            replace(
                known.get(record.process) or Process(record.process, "", ""),
                ledger=LedgerEntry(record, in_transition=True),
            )
            for record in self._ledger.records_of(each.pid for each in known).values()
            if record.runner and procfs.may_be_alive(record.runner)
        )
        processes = tuple(moving)
        limits = LimitReader().read(self._member.pid)
        traits = replace(self._member.traits or Traits(), limits=limits)
        snapshot = replace(
            self._snapshot, processes=processes, memory_available_bytes=system.memory()[1]
        )
        return replace(self._member, traits=traits), snapshot
