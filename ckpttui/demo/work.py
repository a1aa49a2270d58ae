"""A stand-in's GPU work: launches through its libcuda, which show as utilisation."""

import random
import threading
import time

from ckpttui.demo.context import Context

_LAUNCH_INTERVAL = 0.15  # about as often as NVML samples a process
_WOBBLE = 0.08  # no real job's load is a flat line


class Work:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._stop = threading.Event()

    def start(self, percent: int, bursts: tuple[float, float] | None = None) -> None:
        """Replaces any earlier work. `bursts` is the seconds of work, then of rest, repeated."""
        self._stop.set()
        self._stop = threading.Event()
        if percent:
            arguments = (self._stop, percent, *(bursts or (float("inf"), 0)))
            threading.Thread(target=self._run, args=arguments, daemon=True).start()

    def _run(self, stop: threading.Event, percent: int, busy: float, rest: float) -> None:
        while True:
            burst_ends_at = time.monotonic() + busy
            while time.monotonic() < burst_ends_at:
                self._context.launch(round(percent * random.uniform(1 - _WOBBLE, 1)) or 1)
                if stop.wait(_LAUNCH_INTERVAL):
                    return
            if stop.wait(rest):
                return
