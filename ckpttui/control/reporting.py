"""Reports each step as events: its start, its samples, and /proc's figures before and after."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ckpttui.control.checks.room import gpus_filled_by
from ckpttui.control.helper_session import HelperSession
from ckpttui.control.rechecks import Obstructed
from ckpttui.driver.interface import OUT_OF_MEMORY
from ckpttui.errors import DriverError, StepFailed
from ckpttui.helper.status import Option
from ckpttui.host import procfs
from ckpttui.host.deadline import Deadlines
from ckpttui.host.holdings import Holdings, largest_addition, read_holdings
from ckpttui.measure.sampler import Sampler
from ckpttui.model import Process, Snapshot, Span
from ckpttui.model.events import Event, Figures, StepFinished, StepStarted, Task
from ckpttui.records.host import Host

_READ_DEADLINE = 0.5


class _Reading(NamedTuple):
    figures: Figures | None = None
    memory: tuple[Span, ...] = ()


class Reporter:
    def __init__(
        self,
        host: Host,
        emit: Callable[[Event], None],
        found_image: Callable[[int, Span | None], None],
    ) -> None:
        self._host, self._emit, self._found_image = host, emit, found_image
        self._deadlines = Deadlines()
        self._readings: dict[int, _Reading] = {}

    @contextmanager
    def step(
        self,
        member: Process,
        task: Task,
        snapshot: Snapshot,
        boost: HelperSession | None,
        pairs: dict[str, str],
        size: int | None = None,
    ) -> Iterator[None]:
        """The block takes the step. A `DriverError` from it becomes `StepFailed`.

        `size` is for a step that does not move the whole image.
        """
        pid, uuids = member.pid, gpus_filled_by([member], snapshot, pairs)
        gpus = tuple(gpu for gpu in snapshot.gpus if gpu.uuid in uuids)
        # Reading a large process's mappings takes long, and only a checkpoint needs them first.
        before = self._read(pid) if task is Task.CHECKPOINT else self._readings.get(pid)
        usage = member.usage
        before = before or _Reading(
            Figures(usage.nvidia_fds, usage.nvidia_vmas, usage.rss_anon_bytes)
        )
        sampled = task not in (Task.LOCK, Task.UNLOCK, Task.SPILL)
        started = StepStarted(
            pid,
            task,
            time.monotonic(),
            (size or member.image_bytes) if sampled else None,
            snapshot.link_of(member),
            boosted=bool(boost and boost.options & Option.ALL_SPEEDUPS),
            estimated=sampled and member.image_is_estimate,
        )
        self._emit(started)
        error, obstructed, lacked = None, None, False
        with ExitStack() as sampling:
            if sampled:
                page = boost.page if boost else None
                sampling.enter_context(Sampler(started, self._host.nvml, gpus, page, self._emit))
            try:
                yield
            except DriverError as failure:
                error, lacked = str(failure), failure.code == OUT_OF_MEMORY
            except Obstructed as failure:
                error, obstructed = str(failure), failure
            ended_at = time.monotonic()
        inside = boost.inside if boost and (task.copies_out or task.copies_in) else None
        # A lock changes none of these figures.
        after = before if task is Task.LOCK else self._read(pid, task.is_parking)
        if task is Task.CHECKPOINT and not error:
            self._found_image(pid, largest_addition(before.memory, after.memory))
        figures = before.figures, after.figures
        self._emit(StepFinished(pid, task, ended_at, error, inside, *figures, lacked))
        if error:
            raise obstructed or StepFailed(f"The {task} of {pid} failed: {error}")

    def _read(self, pid: int, only_rss: bool = False) -> _Reading:
        def read() -> _Reading:
            held = Holdings() if only_rss else read_holdings(pid, self._host.device_prefix)
            rss_anon = procfs.status(pid).number("RssAnon")
            figures = Figures(held.nvidia_fds, held.nvidia_vmas, rss_anon)
            return _Reading(figures, held.private_memory or ())

        try:
            self._readings[pid] = self._deadlines.call(pid, _READ_DEADLINE, read)
        except (OSError, RuntimeError):  # the second: no thread could be started
            self._readings[pid] = _Reading()
        return self._readings[pid]
