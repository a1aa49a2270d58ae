"""The helper's part in a transition, for one process."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckpttui.control.room import IMAGE_OVERHEAD
from ckpttui.driver import Driver
from ckpttui.errors import DriverError, ProcessGone
from ckpttui.helper import library
from ckpttui.helper.attach import attach
from ckpttui.helper.report import guard_obstacle
from ckpttui.helper.status import Command, GuardState, Option, Status
from ckpttui.host import procfs
from ckpttui.measure.ioctls import histogram
from ckpttui.model import Step, Target
from ckpttui.model.events import Inside

_COMMAND_DEADLINE = 5.0
_STALL_DEADLINE = 5.0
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
        cpus = 0
        with suppress(OSError):
            cpus = library.cpu_limit(target.id.pid)
        self.page.write(cpu_limit=cpus, options=self.options)

    def boost(self, driver_version: str | None, keep_image: bool) -> None:
        self._boosting = True
        self._options &= ~Option.ALL_SPEEDUPS
        self._options |= library.boost_options(driver_version) | (Option.KEEP_IMAGE * keep_image)
        self.page.write(options=self.options)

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
        self.page.write(options=self._options)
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

    def _command(self, command: Command, size: int = 0) -> None:
        self.page.write(command_bytes=size, command=command)
        until = time.monotonic() + _COMMAND_DEADLINE
        try:
            # Boost has no thread of its own to wake: any message makes the service thread look.
            self._driver.state(self._target, _COMMAND_DEADLINE)
            while self.page.read().command:
                if time.monotonic() > until:
                    raise DriverError("boost did not take the command")
                time.sleep(_LOOK_INTERVAL / 4)
        finally:
            self.page.write(command=Command.NONE)
