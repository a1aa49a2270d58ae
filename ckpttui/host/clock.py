"""The wall clock can be set back or forward. The time since boot cannot."""

import os
import time

from ckpttui.host import procfs
from ckpttui.model import Record


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def booted_at() -> float:
    """It moves only when the wall clock is set, and by just as much."""
    return time.time() - uptime()


def monotonic_lead(pid: int) -> float:
    """How far that process's monotonic clock is ahead of ours, as after a restore by CRIU."""

    def offset(pid: int) -> float:
        try:
            _, seconds, nanoseconds = procfs.read(pid, "timens_offsets").split()[:3]
        except FileNotFoundError:  # a kernel without time namespaces
            return 0.0
        return int(seconds) + int(nanoseconds) / 1e9

    return offset(pid) - offset(os.getpid())


def on_todays_clock(moment: float, record: Record) -> float:
    """A time that the record holds, as the clock would tell it now. Never in the future."""
    # Whole seconds, so that the result is the same at every look.
    step = 0 if record.booted_at is None else round(booted_at() - record.booted_at, 0)
    return min(moment + step, time.time())
