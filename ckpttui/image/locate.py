"""Finds the image among a frozen process's mappings, and reads it."""

import ctypes
import os
import stat
import struct
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import numpy as np

from ckpttui.errors import CkpttuiError, Refused, how_to_get_permission
from ckpttui.helper.status import StatusPage
from ckpttui.host import procfs
from ckpttui.host.holdings import read_holdings
from ckpttui.model import Process, Selection, Span, State, Work
from ckpttui.monitor.snapshots import Monitor
from ckpttui.records.host import Host
from ckpttui.room.budget import IMAGE_OVERHEAD
from ckpttui.support.text import MIB, size

PAGE = 4096
_SMALLEST_IMAGE = 4 * MIB
_PAGEMAP_BATCH = 1 << 18
_PRESENT_OR_SWAPPED = 62  # These two flags are the top bits of a pagemap entry.
_IS_MMAPPED = 2  # glibc sets this bit in the size of a chunk that has its own mapping.
_NEEDS_PTRACE = "Reading another process's memory needs ptrace rights"

_libc = ctypes.CDLL(None, use_errno=True)
_Word = ctypes.c_size_t
_Vector = _Word * 2
_libc.process_vm_readv.argtypes = [ctypes.c_int, _Vector, _Word, _Vector, _Word, _Word]
_libc.process_vm_readv.restype = ctypes.c_ssize_t


@dataclass(frozen=True)
class Image:
    process: Process
    span: Span
    work: Work
    simulated: bool
    doubt: str | None = None  # This says why its bounds or its bytes are not certain.
    ambiguous: bool = False  # Another mapping could be the image instead.
    file_fd: int = 0  # If part of the image is on disk, this is the process's fd for that file.

    @property
    def size(self) -> int:
        return self.span.size

    def check_range(self, offset: int, count: int) -> None:
        if not 0 <= offset <= offset + count <= self.size:
            raise Refused(
                f"{count} bytes at {offset:#x} are outside the image, which ends at {self.size:#x}"
            )

    def read_into(self, address: int, offset: int, count: int) -> None:
        """Copies straight to `address` in our memory, which is twice as fast as /proc/PID/mem."""
        local, remote = _Vector(address, count), _Vector(self.span.start + offset, count)
        if _libc.process_vm_readv(self.process.pid, local, 1, remote, 1, 0) != count:
            self.check_unchanged()
            raise CkpttuiError(
                f"The image cannot be read. {_NEEDS_PTRACE}. {how_to_get_permission()}"
            )
        if self.file_fd:
            self._add_from_file(address, offset, count)

    def _add_from_file(self, address: int, offset: int, count: int) -> None:
        """Merges in the part on disk. Each byte is in one of the two, and zero in the other."""
        path = f"/proc/{self.process.pid}/fd/{self.file_fd}"
        with ExitStack() as cleanup:
            handle = os.open(path, os.O_PATH)
            cleanup.callback(os.close, handle)
            # The process names the fd, and opening a device or a FIFO could have effects.
            if not stat.S_ISREG(os.fstat(handle).st_mode):
                raise CkpttuiError(f"{self.process.pid} no longer holds its image's file")
            file = cleanup.enter_context(open(f"/proc/self/fd/{handle}", "rb", 0))
            stored = np.frombuffer(os.pread(file.fileno(), count, offset), np.uint8)
        np.ctypeslib.as_array((ctypes.c_uint8 * len(stored)).from_address(address))[:] |= stored

    def read(self, offset: int, count: int) -> bytes:
        self.check_range(offset, count)
        buffer = ctypes.create_string_buffer(count)
        self.read_into(ctypes.addressof(buffer), offset, count)
        self.check_unchanged()
        return buffer.raw

    def check_unchanged(self) -> None:
        """Raises if the process has been thawed, as these addresses then hold something else."""
        pid, service = self.process.pid, self.process.service
        with suppress(OSError):
            if (
                service
                and procfs.is_alive(self.process.id)
                and not procfs.stat(pid, service.tid).work.transferred_since(self.work)
                and any(x.start <= self.span.start < x.end for x in procfs.mappings(pid))
            ):
                return
        raise CkpttuiError(f"{pid} was thawed or has exited, so its image is gone")


def open_image(monitor: Monitor, host: Host, pid: int) -> Image:
    snapshot = monitor.snapshot(Selection((pid,)))
    process = snapshot.process(pid)
    if process is None or (process.service is None and not snapshot.read_failures):
        raise Refused(f"There is no CUDA process {pid}. See `ckpttui list`")
    if process.state is not State.CHECKPOINTED or process.ledger.in_transition:
        now = "in a transition" if process.ledger.in_transition else process.state
        now = now or f"in an unknown state ({process.problem})"
        raise Refused(f"{pid} is {now}, and only a frozen process has an image. Freeze it first")
    if process.image_bytes == 0:
        raise Refused(f"{pid} has no image: it held nothing on a GPU when it was frozen")
    assert process.service, "only a service thread can have told its state"
    try:
        work = procfs.stat(pid, process.service.tid).work
        if span := _known_span(process):
            return Image(
                process,
                span,
                work,
                snapshot.simulated,
                _doubt_if_parked(process),
                file_fd=_file_fd(process),
            )
        spans = read_holdings(pid, host.device_prefix).private_memory or ()
        found = _candidates(pid, spans)
    except PermissionError:
        raise Refused(f"{_NEEDS_PTRACE}. {how_to_get_permission()}") from None
    if not found:
        raise CkpttuiError(
            f"None of {pid}'s mappings looks like an image. It may hold no GPU state"
        )
    doubt = "Another tool froze it, so the image's bounds are inferred and may take in a neighbour"
    # A context alone makes a large image, so only a large mapping could be mistaken for it.
    others = [each for each in found[1:] if each.size > min(found[0].size // 2, 256 * MIB)]
    if others:
        doubt = f"Unsure: a mapping of {size(others[0].size)} could be the image instead"
    return Image(process, found[0], work, snapshot.simulated, doubt, ambiguous=bool(others))


def _doubt_if_parked(process: Process) -> str | None:
    if not (count := process.bytes_in_host_copy):
        return None
    return f"{size(count)} of it was parked. That reads as zeros here, and a write to it is lost"


def _file_fd(process: Process) -> int:
    page = StatusPage.find(process.pid) if process.image_disk_bytes else None
    if page is None:
        return 0
    with page:
        return page.read_store().file_fd


def _known_span(process: Process) -> Span | None:
    if process.image.span:
        return process.image.span
    span = process.ledger.record.image if process.ledger.record else None
    if span and not process.image_is_estimate:
        # The process's own threads may have mapped something larger during the checkpoint.
        footprint = process.image_bytes or 0
        return span if abs(span.size - footprint) <= 4 * IMAGE_OVERHEAD + footprint // 50 else None
    return None


def _candidates(pid: int, spans: tuple[Span, ...]) -> list[Span]:
    """Lists the fully populated ranges that malloc did not make, largest first."""
    large = (span for span in spans if span.size >= _SMALLEST_IMAGE)
    with (
        open(f"/proc/{pid}/mem", "rb", 0) as memory,
        open(f"/proc/{pid}/pagemap", "rb", 0) as pages,
    ):
        trimmed = (_after_malloc_chunks(memory.fileno(), span) for span in large)
        runs = [_longest_populated_run(pages.fileno(), span) for span in trimmed]
    return sorted((run for run in runs if run.size >= _SMALLEST_IMAGE), key=lambda run: -run.size)


def _after_malloc_chunks(memory: int, span: Span) -> Span:
    while span.size:
        previous, word = struct.unpack("=QQ", os.pread(memory, 16, span.start))
        chunk = word - _IS_MMAPPED
        if previous or chunk % PAGE or not 0 < chunk <= span.size:
            break
        span = Span(span.start + chunk, span.size - chunk)
    return span


def _longest_populated_run(pagemap: int, span: Span) -> Span:
    page = os.sysconf("SC_PAGE_SIZE")
    first, end = span.start // page, span.end // page
    best, run_start = Span(span.start, 0), first
    for batch in range(first, end, _PAGEMAP_BATCH):
        count = min(_PAGEMAP_BATCH, end - batch)
        entries = np.frombuffer(os.pread(pagemap, 8 * count, 8 * batch), np.uint64)
        holes = batch + np.flatnonzero(entries >> np.uint64(_PRESENT_OR_SWAPPED) == 0)
        edges = np.concatenate(([run_start - 1], holes, [batch + count]))
        longest = int(np.diff(edges).argmax())
        start, stop = int(edges[longest]) + 1, int(edges[longest + 1])
        if (stop - start) * page > best.size:
            best = Span(start * page, (stop - start) * page)
        run_start = int(edges[-2]) + 1
    return best
