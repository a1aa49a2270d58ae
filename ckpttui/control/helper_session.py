"""The helper's part in a transition, for one process."""

import errno
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckpttui.control.placement import Placement
from ckpttui.control.room import IMAGE_OVERHEAD
from ckpttui.driver import Driver
from ckpttui.errors import DriverError, NoAnswer, ProcessGone, StepFailed
from ckpttui.helper import image_file, library, numa
from ckpttui.helper.attach import attach
from ckpttui.helper.report import guard_obstacle
from ckpttui.helper.status import Command, GuardState, Option, Status
from ckpttui.host import procfs
from ckpttui.measure.ioctls import histogram
from ckpttui.model import Gpu, Step, Target
from ckpttui.model.events import Inside

_COMMAND_DEADLINE = 5.0
_STALL_DEADLINE = 5.0
_DISK_PATIENCE = 2.0
_LOOK_INTERVAL = 0.002
_NANOSECOND = 1e-9


class HelperSession:
    def __init__(self, target: Target, driver: Driver, trace: bool = False) -> None:
        """Attaches if need be. Raises `HelperUnavailable`."""
        self._target, self._driver = target, driver
        self.page = attach(target)
        self.inside: Inside | None = None
        self._options = Option(self.page.read().options & 0xFFFF) & ~Option.TRACE
        self._boosting, self._tracing = False, trace
        self._stalled_at: float | None = None
        self._cpu_limit = 0
        with suppress(OSError):
            self._cpu_limit = library.cpu_limit(target.id.pid)
        self.page.write(cpu_limit=self._cpu_limit, options=self.options)

    def boost(self, driver_version: str | None, keep_image: bool, gpus: tuple[Gpu, ...]) -> None:
        self._boosting = True
        self._options &= ~Option.ALL_SPEEDUPS
        self._options |= library.boost_options(driver_version) | (Option.KEEP_IMAGE * keep_image)
        if self.page.read_guard().state == GuardState.ABSENT:
            self._options &= ~Option.SPARSE  # the first release's helper stages everything
        else:
            self.page.write_near_cpus(numa.near_cpus(gpus))
        self.page.write(options=self.options)

    @property
    def stages_first(self) -> bool:
        """A sparse image is staged as it is copied, since only then is it known what is zero."""
        whole = Option.SPARSE not in self.options or Option.KEEP_IMAGE in self.options
        return whole and not self.page.read_store().file_fd

    def share_cpus(self, among: int) -> None:
        """Threads that spin need cores to themselves, so crews that run at once divide them."""
        cpus = self._cpu_limit or len(os.sched_getaffinity(self._target.service.tid))
        self.page.write(cpu_limit=max(1, cpus // among) if among > 1 else self._cpu_limit)

    def stop_keeping_the_image(self) -> None:
        self._options &= ~Option.KEEP_IMAGE

    @property
    def options(self) -> Option:
        """For this transition. Tracing, and doing without the speed-ups, do not outlast it."""
        options = self._options | (Option.TRACE * self._tracing)
        return options if self._boosting else options & ~Option.ALL_SPEEDUPS

    @property
    def guarded(self) -> bool:
        return self.page.read_guard().state == GuardState.ON

    def switch_guard(self, on: bool) -> str | None:
        """Returns why the process is not guarded, if it was meant to be and is not."""
        self._options = self._options & ~Option.GUARD | (Option.GUARD * on)
        self.page.write(options=self.options)
        if self.guarded != on:
            # The guard acts on a message, and learns the driver's state from the answer.
            self._driver.state(self._target, _COMMAND_DEADLINE)
        if self.guarded or not on:
            return None
        unheard = "the guard does not understand its driver's messages"
        return guard_obstacle(self.page.read_guard()) or unheard

    def close(self) -> None:
        self.page.write(options=self._options, cpu_limit=self._cpu_limit)
        self.page.close()

    def prepare(self, footprint: int) -> None:
        """Returns when the image is staged, or staging has stalled: the checkpoint finishes it."""
        self._command(Command.PREPARE, footprint + IMAGE_OVERHEAD)
        staged, progressed_at = 0, time.monotonic()
        while (status := self.page.read()).busy_threads and status.spare_bytes:
            if status.staged_bytes > staged:
                staged, progressed_at = status.staged_bytes, time.monotonic()
            if not procfs.is_alive(self._target.id):
                raise ProcessGone
            if time.monotonic() > progressed_at + _STALL_DEADLINE:
                return
            time.sleep(_LOOK_INTERVAL)

    def release(self) -> None:
        if self.page.read().spare_bytes:
            self._command(Command.RELEASE)

    def give_file(self, where: Placement) -> None:
        """For the next checkpoint, or for `spill`. Raises `OSError`."""
        pid = self._target.id.pid
        self.page.write(ram_budget=where.ram_budget, ram_limit=where.ram_limit, disk_error=0)
        if self.page.read_store().image_disk_bytes:
            return  # part of the image is in one already
        self.drop_file()
        self.release()
        with image_file.new_file(where.directory, pid, where.start, where.most_bytes) as file:
            self._command(Command.OFFER_SOCKET)
            sent = image_file.send(file, pid, self.page.read_store().socket_fd)
            self._command(Command.TAKE_FILE, 0 if sent else os.getpid() << 32 | file.fileno())
        if not (store := self.page.read_store()).file_fd:
            reason = image_file.describe(store.disk_error)
            raise OSError(errno.EIO, f"the process could not take the file ({reason})")

    def drop_file(self) -> None:
        """One that holds nothing, as a freeze that failed or was killed leaves it."""
        store = self.page.read_store()
        if store.file_fd and not store.image_disk_bytes:
            self._command(Command.DROP_FILE)

    def spill(self) -> None:
        self._command(Command.SPILL, patience=math.inf)

    def verify_file(self) -> None:
        """Before a restore, which could only stall at what cannot be read."""
        if self.page.read_store().image_disk_bytes:
            self._command(Command.VERIFY, patience=math.inf)
            if problem := self.disk_problem:
                raise DriverError(f"its image on disk cannot be read: {problem}. It stays frozen")

    @property
    def disk_problem(self) -> str | None:
        error = self.page.read_store().disk_error
        return image_file.describe(error) if error else None

    def check_not_stalled(self) -> None:
        """Ends our wait for a step that the disk holds up. The step itself cannot be ended."""
        if not self.page.read_store().stalled_threads:
            self._stalled_at = None
        elif time.monotonic() > (self._stalled_at or math.inf) + _DISK_PATIENCE:
            raise DriverError(
                f"its image's file fails: {self.disk_problem}. The process is alive, and tries "
                "again until that is mended. Then thaw it"
            )
        else:
            self._stalled_at = self._stalled_at or time.monotonic()

    @contextmanager
    def watching(self, step: Step) -> Iterator[None]:
        """Leaves what boost saw of the step in `inside`."""
        self.page.write(restoring=step is Step.RESTORE, copy_began_at=0, copy_ended_at=0)
        before, trace_before = self.page.read(), self.page.read_trace()
        try:
            yield
        finally:
            self.page.write(restoring=0)
            after = self.page.read()
            grown = Status(*(max(0, new - old) for old, new in zip(before, after, strict=True)))
            self.inside = Inside(
                mmap_seconds=grown.mapping_time * _NANOSECOND,
                copy_seconds=max(0, after.copy_ended_at - after.copy_began_at) * _NANOSECOND,
                memcpy_seconds=grown.copying_time * _NANOSECOND,
                munmap_seconds=grown.unmapping_time * _NANOSECOND,
                copied_bytes=grown.bytes_to_host + grown.bytes_to_gpu,
                ioctls=histogram(trace_before, self.page.read_trace()),
            )

    def _command(
        self, command: Command, size: int = 0, patience: float = _COMMAND_DEADLINE
    ) -> None:
        self.page.write(command_bytes=size, command=command)
        until = time.monotonic() + patience
        try:
            # The helper has no thread of its own: any message makes the service thread look.
            with suppress(NoAnswer):  # it may obey first, and answer long after
                self._driver.state(self._target, _COMMAND_DEADLINE)
            while self.page.read().command:
                if not procfs.is_alive(self._target.id):
                    raise ProcessGone
                if time.monotonic() > until:
                    raise DriverError("the helper did not take the command")
                time.sleep(_LOOK_INTERVAL / 4)
        finally:
            self.page.write(command=Command.NONE)


def give_files(helpers: dict[int, HelperSession], placements: dict[int, Placement]) -> None:
    """Called before any lock, so that a full disk or a quota touches nothing."""
    for pid, helper in helpers.items():
        if pid not in placements:
            helper.drop_file()
    for pid, where in placements.items():
        if pid not in helpers:
            raise StepFailed(f"The image of {pid} cannot go to disk without the helper")
        try:
            helpers[pid].give_file(where)
        except OSError as error:
            failed = f"No file for the image of {pid} in {where.directory}: {error.strerror}"
            raise StepFailed(f"{failed}. Name another directory") from None
