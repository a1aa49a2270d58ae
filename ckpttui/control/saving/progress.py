"""Reports a dump or a load with the same events as the driver's steps."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ckpttui.errors import BadFile, CkpttuiError, StepFailed
from ckpttui.model.events import Emit, Phase, Sample, Source, StepFinished, StepStarted, Task

_SAMPLE_INTERVAL = 0.05


class Progress:
    def __init__(self, pid: int, emit: Emit) -> None:
        self._pid, self._emit, self._lock = pid, emit, threading.Lock()
        self._phase, self._sampled_at, self._counted = Phase.DISK, time.monotonic(), 0
        self._bytes_so_far: Callable[[], int] = int

    def begin(self, phase: Phase, bytes_so_far: Callable[[], int]) -> None:
        """The bytes are those of the whole step."""
        if phase is not self._phase:
            self.sample()
        self._phase, self._bytes_so_far = phase, bytes_so_far

    def sample(self) -> None:
        with self._lock:
            try:
                grown = max(0, self._bytes_so_far() - self._counted)
            except OSError:
                grown = None
            now, self._counted = time.monotonic(), self._counted + (grown or 0)
            seconds, self._sampled_at = now - self._sampled_at, now
            self._emit(Sample(self._pid, now, seconds, None, None, grown, self._phase, Source.NONE))


@contextmanager
def reported(pid: int, task: Task, expected: int, emit: Emit) -> Iterator[Progress]:
    """Any failure of the block but `BadFile` becomes `StepFailed`."""
    emit(StepStarted(pid, task, time.monotonic(), expected))
    progress, stop = Progress(pid, emit), threading.Event()

    def sample() -> None:
        while not stop.wait(_SAMPLE_INTERVAL):
            progress.sample()
        progress.sample()

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    failure = error = None
    try:
        yield progress
    except (CkpttuiError, OSError) as raised:
        failure, error = raised, getattr(raised, "strerror", None) or str(raised)
    finally:
        stop.set()
        sampler.join()
    emit(StepFinished(pid, task, time.monotonic(), error))
    if isinstance(failure, BadFile):
        raise failure
    if failure:
        raise StepFailed(f"The {task} of {pid} failed. {error}")
