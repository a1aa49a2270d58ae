"""A sharer's side of a status page: its terms, and its answers to the helper's requests."""

import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ckpttui.errors import HelperUnavailable
from ckpttui.helper.futex import Mapping
from ckpttui.helper.layout import (
    MAX_GPUS,
    NOTICE_BYTES,
    PATH_BYTES,
    GpuTerms,
    NoticeStatus,
    ReserveStatus,
    Status,
)
from ckpttui.helper.status import StatusPage
from ckpttui.host import cgroups, gpu_users, procfs
from ckpttui.model import ProcessId
from ckpttui.support import text


class GpuOffer(NamedTuple):
    uuid: str
    keep_free: int
    obtainable: int


class Offer(NamedTuple):
    timeout: float
    max_memory: int | None
    gpus: Sequence[GpuOffer]
    makes_room: bool = True  # otherwise the process only keeps to its `max_memory`
    may_park: bool = False  # then it makes its large allocations as slices
    spill_directory: str | None = None  # for the data of an allocation that it makes whole


class Claim:
    """While it is open, the process asks this sharer for room. It holds no file descriptor.

    Its methods, like this module's functions, raise `OSError` and `HelperUnavailable`.
    """

    def __init__(self, process: ProcessId, offer: Offer) -> None:
        self._process = process
        self._offer: Offer | None = None
        self.update(offer)
        with _page_of(process) as page:
            self._lock: Mapping = page.hold_lock()

    def update(self, offer: Offer) -> None:
        if offer == self._offer:
            return
        table = (GpuTerms * MAX_GPUS)()
        for row, gpu in zip(table, offer.gpus, strict=False):
            row.uuid[:] = _uuid_bytes(gpu.uuid)
            row.keep_free, row.obtainable = gpu.keep_free, gpu.obtainable
        with _page_of(self._process) as page:
            page.write_bytes(Status.gpus.offset, bytes(table))
            if not self._offer or offer.max_memory != self._offer.max_memory:
                page.write(allowance=0, max_memory=offer.max_memory or 0)
            page.write(only_caps=not offer.makes_room, may_park=offer.may_park)
            if offer.may_park != (self._offer and self._offer.may_park):
                # A device that takes GPU pages from the kernel needs each allocation in one piece.
                may_slice = offer.may_park and not gpu_users.has_peer_memory()
                page.write(memory_ceiling=_memory_ceiling(self._process.pid), may_slice=may_slice)
            if offer.spill_directory != (self._offer and self._offer.spill_directory):
                path = os.fsencode(offer.spill_directory or "")
                path = path if len(path) < PATH_BYTES else b""
                page.write_bytes(Status.spill_directory.offset, path + b"\0")
            page.write(timeout=int(offer.timeout * 1e9))
        self._offer = offer

    def answer(self, serial: int, granted: bool, allowance: int | None) -> None:
        with _page_of(self._process) as page:
            page.write(allowance=allowance or 0, answer=serial << 1 | granted)

    def confirm_figures(self, question: int) -> None:
        """Says that the last offer takes in all that the process had allocated when it asked."""
        with _page_of(self._process) as page:
            page.write(figures_answered=question)

    def close(self, release: bool = True) -> None:
        """Without `release`, the process keeps its terms, and waits a while for the next sharer."""
        if release:
            with suppress(OSError, HelperUnavailable), _page_of(self._process) as page:
                page.write(timeout=0, max_memory=0, may_park=0, may_slice=0)
        self._lock.close()


def _memory_ceiling(pid: int) -> int:
    """The most that its RssAnon can be under its cgroups' limits, or 0 if it has none."""
    rooms = [each.room_bytes for each in cgroups.memory_limits(pid)]
    return min(rooms) + (procfs.status(pid).number("RssAnon") or 1) if rooms else 0


def decline(process: ProcessId) -> None:
    """Tells a process that waits for a sharer that none will take it."""
    with _page_of(process) as page:
        page.write(declined=1)


def fail_held_calls(process: ProcessId) -> None:
    """The calls that were held when its last signal came return "out of memory"."""
    with _page_of(process) as page:
        page.write(given_up_at=page.read().interrupt.signalled_at)


def ask_for_reserve(process: ProcessId, gpu_uuid: str | None) -> None:
    """`None` gives them all up. The helper acts when its service thread next gets a message."""
    at = Status.reserve.offset
    with _page_of(process) as page:
        wanted = _uuid_bytes(gpu_uuid) if gpu_uuid else bytes(ReserveStatus.wanted.size)
        page.write_bytes(at + ReserveStatus.wanted.offset, wanted)
        page.write_bytes(at + ReserveStatus.is_asked.offset, b"\1")


def send_notice(process: ProcessId, line: str) -> None:
    """A thread of the process that waits for the GPU prints the line on its stderr."""
    plain = text.ascii_only(text.clip(text.printable(line), NOTICE_BYTES))[: NOTICE_BYTES - 2]
    with _page_of(process) as page:
        notice = NoticeStatus(f"{plain}\n".encode(), time.monotonic_ns())
        page.write_bytes(Status.notice.offset, bytes(notice))


def _uuid_bytes(gpu_uuid: str) -> bytes:
    return uuid.UUID(gpu_uuid.removeprefix("GPU-")).bytes


@contextmanager
def _page_of(process: ProcessId) -> Iterator[StatusPage]:
    if not (page := StatusPage.find(process.pid)):
        raise HelperUnavailable("it has no helper")
    with page:
        if not procfs.is_alive(process):  # then the page is another process's
            raise ProcessLookupError(process.pid)
        yield page
