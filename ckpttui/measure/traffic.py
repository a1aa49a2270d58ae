"""Reads from NVML how many bytes have crossed the link since the last reading."""

import time

from ckpttui.host.deadline import Overdue
from ckpttui.host.nvml import Nvml, Traffic
from ckpttui.model import Gpu
from ckpttui.model.events import Source

_COUNTER_RANGE = 1 << 32
_ASSUMED_LINK = 64e9  # PCIe 5 x16, where NVML will not say


def wrap_time(link_bytes_per_second: float | None) -> float:
    """The shortest time in which a 32-bit byte counter can wrap around."""
    return _COUNTER_RANGE / (link_bytes_per_second or _ASSUMED_LINK)


def counted(before: Traffic, after: Traffic, seconds: float, link: float | None) -> Traffic | None:
    """Returns the bytes between two readings, or `None` if a wrap could have gone unseen."""
    if seconds >= wrap_time(link):
        return None
    return Traffic(*((new - old) % _COUNTER_RANGE for old, new in zip(before, after, strict=True)))


class LinkMeter:
    """One GPU's traffic: from its counters or, failing those, from its throughput."""

    def __init__(self, nvml: Nvml, gpu: Gpu) -> None:
        self.source = Source.COUNTERS
        self._nvml, self._gpu = nvml, gpu
        self._counters: Traffic | None = None
        self._asked_at = self._answered_at = time.monotonic()
        self.read()

    def spot_rates(self) -> tuple[float, float] | None:
        """Returns the rates since the last reading, from the counters only.

        NVML's throughput call would block for too long.
        """
        since = self._answered_at
        traffic = self.read() if self.source is Source.COUNTERS else None
        seconds = self._answered_at - since
        return (traffic.to_host / seconds, traffic.to_gpu / seconds) if traffic else None

    def read(self) -> Traffic | None:
        asked_at = time.monotonic()
        before, self._counters = self._counters, None
        try:
            if self.source is Source.COUNTERS:
                self._counters = self._nvml.pcie_counters(self._gpu.index)
                if self._counters is None and before is None:
                    self.source = Source.THROUGHPUT
                if before is None or self._counters is None:
                    return None
                # The readings are at most this far apart: from before the earlier call to after
                # this one.
                longest = time.monotonic() - self._asked_at
                return counted(before, self._counters, longest, self._gpu.link_bytes_per_second)
            rates = self._nvml.pcie_throughput(self._gpu.index)
            self.source = Source.THROUGHPUT if rates else Source.NONE
            seconds = time.monotonic() - self._answered_at
            return rates and Traffic(*(int(rate * seconds) for rate in rates))
        except Overdue:
            return None
        finally:
            self._asked_at, self._answered_at = asked_at, time.monotonic()
