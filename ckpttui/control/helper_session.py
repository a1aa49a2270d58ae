"""The helper's part in a transition, for one process."""

import errno
import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from ckpttui.control.checks.placement import Placement
from ckpttui.control.signals import send_signal
from ckpttui.driver import Driver
from ckpttui.errors import DriverError, NoAnswer, ProcessGone, StepFailed
from ckpttui.helper import image_file, library, numa
from ckpttui.helper.attach import attach
from ckpttui.helper.layout import Gate, ParkResult
from ckpttui.helper.report import UNKNOWN_MESSAGES, guard_obstacle
from ckpttui.helper.status import Command, GuardState, Option
from ckpttui.host import procfs
from ckpttui.measure.ioctls import histogram
from ckpttui.model import Gpu, State, Step, Target
from ckpttui.model.events import Inside
from ckpttui.room import spill
from ckpttui.room.budget import IMAGE_OVERHEAD
from ckpttui.support import log
from ckpttui.support.text import printable

_COMMAND_DEADLINE = 5.0
_STALL_DEADLINE = 5.0
_DISK_STALL_TIMEOUT = 2.0
_POLL_INTERVAL = 0.002
_NANOSECOND = 1e-9


class HelperSession:
    def __init__(self, target: Target, driver: Driver, trace: bool = False) -> None:
        """Attaches if need be. Raises `HelperUnavailable`."""
        self._target, self._driver = target, driver
        self.page = attach(target)
        self.inside: Inside | None = None
        self._options = Option(self.page.read().options & 0xFFFF) & ~Option.TRACE
        self._options |= Option.WAIT_FOR_ROOM
        self.guard_confirmed = False  # by the last `switch_guard`
        self._boosting, self._tracing = False, trace
        self._stalled_at: float | None = None
        self._cpu_limit = 0
        with suppress(OSError):
            self._cpu_limit = library.cpu_limit(target.id.pid)
        self.page.write(cpu_limit=self._cpu_limit, options=self.options)
        # A worker that was killed may have left a park waiting for the unlock.
        self.page.write(is_coming=0, command=Command.NONE)

    def boost(self, keep_image: bool, gpus: tuple[Gpu, ...]) -> None:
        self._boosting = True
        self._options = self._options & ~Option.ALL_SPEEDUPS | library.boost_options()
        if keep_image:
            self._options |= Option.KEEP_IMAGE
        self.page.write(near_cpus=numa.near_cpus(gpus), options=self.options)

    @property
    def stages_first(self) -> bool:
        """A sparse image is staged as it is copied, since only then is it known what is zero."""
        whole = Option.SPARSE not in self.options or Option.KEEP_IMAGE in self.options
        return whole and not self.page.read_store().file_fd

    def share_cpus(self, among: int) -> None:
        """Threads that spin need cores to themselves, so copies that run at once divide them."""
        with suppress(ProcessLookupError):  # the step then says which process has exited
            cpus = self._cpu_limit or len(os.sched_getaffinity(self._target.service.tid))
            self.page.write(cpu_limit=max(1, cpus // among) if among > 1 else self._cpu_limit)

    def stop_keeping_the_image(self) -> None:
        self._options &= ~Option.KEEP_IMAGE

    @property
    def options(self) -> Option:
        """For this transition. Tracing, and doing without the speed-ups, do not outlast it."""
        options = self._options | Option.TRACE if self._tracing else self._options
        return options if self._boosting else options & ~Option.ALL_SPEEDUPS

    @property
    def guarded(self) -> bool:
        return self.page.read_guard().state == GuardState.ON

    @property
    def gate_is_closed(self) -> bool:
        guard = self.page.read_guard()
        return bool(guard.state == GuardState.ON and guard.gate)

    def switch_guard(self, on: bool) -> str | None:
        """Returns why the process is not guarded, if it was meant to be and is not."""
        if on and Option.GUARD in self._options and self._is_guarded_and_unlocked():
            self.guard_confirmed = True
            return None
        self._options = self._options | Option.GUARD if on else self._options & ~Option.GUARD
        self.page.write(options=self.options)
        # The guard acts on a message, and learns the driver's state from the answer.
        state = self._driver.state(self._target, _COMMAND_DEADLINE)
        paused = state in (State.LOCKED, State.CHECKPOINTED)
        self.guard_confirmed = on and (self.gate_is_closed if paused else self.guarded)
        if self.guard_confirmed or not on:
            return None
        return guard_obstacle(self.page.read_guard()) or UNKNOWN_MESSAGES

    def _is_guarded_and_unlocked(self) -> bool:
        """Such a guard has followed every message. A park that is pending needs one to end."""
        status = self.page.read()
        at_rest = Gate.PARKED if status.park.parked_bytes else Gate.OPEN
        return bool(status.guard.state == GuardState.ON and status.guard.gate == at_rest)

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
            time.sleep(_POLL_INTERVAL)

    def release(self) -> None:
        if self.page.read().spare_bytes:
            self._command(Command.RELEASE)

    @property
    def parked_bytes(self) -> int:
        return int(self.page.read().park.parked_bytes)

    @contextmanager
    def locking_for_park(self) -> Iterator[None]:
        """A lock inside the block leaves the host copy alone."""
        self.page.write(is_coming=1)
        try:
            yield
        finally:
            self.page.write(is_coming=0)

    def unlock(self) -> None:
        self._driver.perform(self._target, Step.UNLOCK, _COMMAND_DEADLINE)

    def park(self, count: int, ahead: int) -> tuple[ParkResult, str]:
        """The process is locked or parked. If it is locked, it parks at the unlock.

        With a `count` of 0, the copy is only made ready for a park of `ahead` bytes, or of all.
        """
        self.page.write(ahead_bytes=ahead)
        is_parked = self.page.read_guard().gate == Gate.PARKED
        self._command(Command.PARK, count, math.inf, None if is_parked else self.unlock)
        return self._park_result()

    def unpark(self, seconds_for_room: float) -> tuple[ParkResult, str]:
        self._command(Command.UNPARK, int(seconds_for_room / _NANOSECOND), math.inf)
        return self._park_result()

    def drop_copy(self) -> None:
        """The process must be running."""
        status = self.page.read()
        if (status.park.copy_bytes or status.copy.copy_fd) and not status.guard.gate:
            self._command(Command.DROP_COPY, timeout=math.inf)

    def shrink_copy(self, keep: int, spill_directory: str | None = None) -> None:
        """Gives host memory back. With a directory, parked pages go to the disk for that."""
        status = self.page.read()
        if status.park.copy_bytes <= keep:
            return
        if not status.copy.has_slices:
            self.drop_copy()
            return
        self._allow_spilling(spill_directory)
        self._command(Command.SHRINK_COPY, keep, math.inf)

    def write_copy_ahead(self, count: int, spill_directory: str | None) -> None:
        """Parked pages go to the disk and stay in memory too, so a later shrink is quick."""
        self._allow_spilling(spill_directory)
        self._command(Command.WRITE_COPY, count, math.inf)

    def _allow_spilling(self, directory: str | None) -> None:
        self.give_copy_file(directory)
        self.page.write(disk_limit=self.page.read().copy.disk_bytes + spill.disk_room(directory))

    def give_copy_file(self, directory: str | None) -> None:
        """It can do without one, and says so if host memory then turns out to be short."""
        copy = self.page.read().copy
        if not directory or copy.copy_fd or not (copy.has_slices and spill.disk_room(directory)):
            return
        try:
            self._hand_over(Command.TAKE_COPY_FILE, directory, 0, 0)
        except OSError as error:
            log.write(f"No file for the host copy of {self._target.id.pid} in {directory}", error)

    def _park_result(self) -> tuple[ParkResult, str]:
        status = self.page.read()
        result = ParkResult(min(status.park.result, ParkResult.IMPOSSIBLE))
        return result, printable(status.park_problem.decode(errors="replace"))

    def give_file(self, where: Placement) -> None:
        """For the next checkpoint, or for `spill`. Raises `OSError`."""
        self.page.write(ram_budget=where.ram_budget, ram_limit=where.ram_limit, disk_error=0)
        if self.page.read_store().image_disk_bytes:
            return  # part of the image is in one already
        self.drop_file()
        self.release()
        self._hand_over(Command.TAKE_FILE, where.directory, where.start, where.most_bytes)
        if not (store := self.page.read_store()).file_fd:
            reason = image_file.describe(store.disk_error)
            raise OSError(errno.EIO, f"the process could not take the file ({reason})")

    def _hand_over(self, command: Command, directory: str, start: int, end: int) -> None:
        with image_file.new_file(directory, self._target.id.pid, start, end) as file:
            self._send_file(command, file)

    def _send_file(
        self, command: Command, file: IO[bytes], timeout: float = _COMMAND_DEADLINE
    ) -> None:
        self._command(Command.OFFER_SOCKET)
        sent = image_file.send(file, self._target.id.pid, self.page.read_store().socket_fd)
        self._command(command, 0 if sent else os.getpid() << 32 | file.fileno(), timeout)

    def save_image(self, file: IO[bytes]) -> None:
        """From now on the image is in that file. Raises `OSError`, with nothing changed."""
        self._send_file(Command.SAVE_IMAGE, file, math.inf)
        self._raise_disk_error()

    def replace_copy_file(self, file: IO[bytes]) -> None:
        """The file holds what the host copy's earlier one does, if there is one."""
        self._send_file(Command.REPLACE_COPY_FILE, file)
        self._raise_disk_error()

    def write_copy_out(self) -> str | None:
        """Moves the parked pages to the host copy's file. Returns the problem, if there is one."""
        self.page.write(disk_limit=self.page.read().copy.disk_bytes + self.parked_bytes)
        self._command(Command.SHRINK_COPY, 0, math.inf)
        result, problem = self._park_result()
        return None if result is ParkResult.DONE else problem

    def _raise_disk_error(self) -> None:
        if error := self.page.read_store().disk_error:
            self.page.write(disk_error=0)
            raise OSError(error, image_file.describe(error))

    def end_if_damaged(self) -> None:
        """A loaded process whose save is damaged can never run, and would keep its GPU memory."""
        if self.page.read().save.is_damaged:
            send_signal(self._target.id, signal.SIGKILL)
            raise DriverError("its save is damaged, so it was ended. Copy or save it again")

    def drop_file(self) -> None:
        """Closes a file that holds nothing, as a freeze that failed or was killed leaves one."""
        store = self.page.read_store()
        if store.file_fd and not store.image_disk_bytes:
            self._command(Command.DROP_FILE)

    def spill(self) -> None:
        self._command(Command.SPILL, timeout=math.inf)

    def verify_file(self) -> None:
        """Checks the file before a restore, which would stall at whatever cannot be read."""
        if self.page.read_store().image_disk_bytes:
            self._command(Command.VERIFY, timeout=math.inf)
            if problem := self.disk_problem:
                raise DriverError(f"its image on disk cannot be read: {problem}. It stays frozen")

    @property
    def disk_problem(self) -> str | None:
        error = self.page.read_store().disk_error
        return image_file.describe(error) if error else None

    @property
    def has_unconfirmed_bytes(self) -> bool:
        """Whether part of the image is only on a disk that has reported a failure for it."""
        status = self.page.read()
        store = status.store
        failed = status.sync_failed or (store.disk_error and not store.image_ram_bytes)
        return bool(failed and store.image_disk_bytes)

    @property
    def exceeds_file_size_limit(self) -> bool:
        """Whether the helper turned the image down, since neither file nor memory could hold it."""
        status = self.page.read()
        has_empty_file = status.store.file_fd and not status.image_bytes
        return bool(has_empty_file and status.store.disk_error == errno.EFBIG)

    def check_not_stalled(self) -> None:
        """Ends our wait for a step that the disk holds up. The step itself cannot be ended."""
        self.end_if_damaged()
        if not self.page.read_store().stalled_threads:
            self._stalled_at = None
        elif time.monotonic() > (self._stalled_at or math.inf) + _DISK_STALL_TIMEOUT:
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
        before = self.page.read()
        try:
            yield
        finally:
            self.page.write(restoring=0)
            after = self.page.read()

            def growth(field: str) -> int:
                return max(0, int(getattr(after, field) - getattr(before, field)))

            self.inside = Inside(
                mmap_seconds=growth("mapping_time") * _NANOSECOND,
                copy_seconds=max(0, after.copy_ended_at - after.copy_began_at) * _NANOSECOND,
                memcpy_seconds=growth("copying_time") * _NANOSECOND,
                munmap_seconds=growth("unmapping_time") * _NANOSECOND,
                copied_bytes=growth("bytes_to_host") + growth("bytes_to_gpu"),
                ioctls=histogram(before.traced_calls, after.traced_calls),
                parked_bytes=max(0, after.park.parked_bytes - before.park.parked_bytes),
                read_bytes=max(0, after.copy.bytes_from_disk - before.copy.bytes_from_disk)
                + (before.store.image_disk_bytes if step is Step.RESTORE else 0),
                read_wait_seconds=growth("disk_waiting_time") * _NANOSECOND,
            )

    def _command(
        self,
        command: Command,
        size: int = 0,
        timeout: float = _COMMAND_DEADLINE,
        send_message: Callable[[], None] | None = None,
    ) -> None:
        self.page.write(command_bytes=size, command=command)
        until = time.monotonic() + timeout
        try:
            # The helper runs a command after any message.
            if send_message:
                send_message()
            else:
                with suppress(NoAnswer):  # it may run the command first, and answer late
                    self._driver.state(self._target, _COMMAND_DEADLINE)
            while self.page.read().command:
                if not procfs.is_alive(self._target.id):
                    raise ProcessGone
                if time.monotonic() > until:
                    raise DriverError("the helper did not take the command")
                time.sleep(_POLL_INTERVAL / 4)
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
