"""Keeps times right when the wall clock is set, by using the time since boot."""

import os
import time

from ckpttui.host import procfs
from ckpttui.model import Record


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def booted_at() -> float:
    """Returns the wall-clock time of the boot. Setting the clock shifts it by the same amount."""
    return time.time() - uptime()


def monotonic_lead(pid: int) -> float:
    """How far that process's monotonic clock is ahead of ours, as after a restore by CRIU."""

    def offset(pid: int) -> float:
        try:
            words = procfs.read(pid, "timens_offsets").split()
        except FileNotFoundError:  # a kernel without time namespaces
            return 0.0
        if not words:  # a process leaves its namespaces as it exits
            raise ProcessLookupError(pid)
        return int(words[1]) + int(words[2]) / 1e9

    return offset(pid) - offset(os.getpid())


def on_todays_clock(moment: float, record: Record) -> float:
    """Corrects a time in the record for any setting of the clock since it was written.

    The result is never in the future.
    """
    # The correction is rounded to seconds, so that every call gives the same result.
    step = 0 if record.booted_at is None else round(booted_at() - record.booted_at, 0)
    return min(moment + step, time.time())
