"""Tells of each step as events: its start, its samples, and what /proc shows on either side."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ckpttui.control.helper_session import HelperSession
from ckpttui.control.turns import gpus_filled_by
from ckpttui.errors import DriverError, StepFailed
from ckpttui.helper.status import Option
from ckpttui.host import procfs
from ckpttui.host.deadline import Deadlines
from ckpttui.host.holdings import largest_addition, read_holdings
from ckpttui.host.system import Host
from ckpttui.measure.sampler import Sampler
from ckpttui.model import Process, Snapshot, Span
from ckpttui.model.events import Event, Figures, StepFinished, StepStarted, Task

_LOOK_DEADLINE = 0.5


class _Look(NamedTuple):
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
        self._looks: dict[int, _Look] = {}

    @contextmanager
    def step(
        self,
        member: Process,
        task: Task,
        snapshot: Snapshot,
        boost: HelperSession | None,
        pairs: dict[str, str],
    ) -> Iterator[None]:
        """The block takes the step. A `DriverError` from it becomes `StepFailed`."""
        pid, uuids = member.pid, gpus_filled_by([member], snapshot, pairs)
        gpus = tuple(gpu for gpu in snapshot.gpus if gpu.uuid in uuids)
        before = self._looks.get(pid) or self._look(pid)
        sampled = task not in (Task.LOCK, Task.UNLOCK, Task.SPILL)
        started = StepStarted(
            pid,
            task,
            time.monotonic(),
            member.image_bytes if sampled else None,
            snapshot.link_of(member),
            boosted=bool(boost and boost.options & Option.ALL_SPEEDUPS),
            estimated=sampled and member.image_is_estimate,
        )
        self._emit(started)
        error = None
        with ExitStack() as sampling:
            if sampled:
                page = boost.page if boost else None
                sampling.enter_context(Sampler(started, self._host.nvml, gpus, page, self._emit))
            try:
                yield
            except DriverError as failure:
                error = str(failure)
            ended_at = time.monotonic()
        inside = boost.inside if boost and task in (Task.CHECKPOINT, Task.RESTORE) else None
        after = self._look(pid)
        if task is Task.CHECKPOINT and not error:
            self._found_image(pid, largest_addition(before.memory, after.memory))
        self._emit(StepFinished(pid, task, ended_at, error, inside, before.figures, after.figures))
        if error:
            raise StepFailed(f"The {task} of {pid} failed: {error}")

    def _look(self, pid: int) -> _Look:
        def read() -> _Look:
            held = read_holdings(pid, self._host.device_prefix)
            rss_anon = procfs.status(pid).number("RssAnon")
            figures = Figures(held.nvidia_fds, held.nvidia_vmas, rss_anon)
            return _Look(figures, held.private_memory or ())

        try:
            self._looks[pid] = self._deadlines.call(pid, _LOOK_DEADLINE, read)
        except (OSError, RuntimeError):  # the second: no thread could be started
            self._looks[pid] = _Look()
        return self._looks[pid]
