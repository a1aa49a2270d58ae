"""Samples one step on a thread of its own, from its start to its end."""

import threading
import time
from collections.abc import Callable

from ckpttui.helper.status import StatusPage
from ckpttui.host import procfs
from ckpttui.host.deadline import Deadlines
from ckpttui.host.nvml import Nvml, Traffic
from ckpttui.measure.phases import PhaseTracker
from ckpttui.measure.traffic import LinkMeter, wrap_time
from ckpttui.model import Gpu, total_bytes
from ckpttui.model.events import Phase, Sample, Source, StepStarted, Task
from ckpttui.support.py310 import Self

_INTERVAL = 0.015
_READ_DEADLINE = 0.5
_ROOM_INTERVAL = 0.25
_deadlines = Deadlines()


class Sampler:
    """Counts the process's own bytes if it has a status page, and otherwise the whole link's."""

    def __init__(
        self,
        started: StepStarted,
        nvml: Nvml,
        gpus: tuple[Gpu, ...],
        page: StatusPage | None,
        emit: Callable[[Sample], None],
    ) -> None:
        self._started, self._nvml, self._gpus, self._page = started, nvml, gpus, page
        self._emit = emit
        self._meters = [] if page else [LinkMeter(nvml, gpu) for gpu in gpus]
        self._tracker = PhaseTracker(started)
        self._copied = self._copied_at_start = self._exact_totals()
        self._store = self._store_at_start = page.read_store() if page else None
        self._rss_anon = self._read_rss_anon()
        self._sampled_at = started.at
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._thread.join()

    def _run(self) -> None:
        interval = min(_INTERVAL, wrap_time(self._started.link_bytes_per_second) / 4)
        over = waiting = False
        while not over:
            over = self._over.wait(_ROOM_INTERVAL if waiting else interval)
            sample = self._sample()
            waiting = sample.phase is Phase.WAIT
            self._emit(sample)

    def _sample(self) -> Sample:
        source, traffic = self._traffic()
        now, rss_anon = time.monotonic(), self._read_rss_anon()
        staged = None
        if rss_anon is not None and self._rss_anon is not None:
            staged = max(0, rss_anon - self._rss_anon)
        seconds, self._sampled_at, self._rss_anon = now - self._sampled_at, now, rss_anon
        to_host, to_gpu = traffic or (None, None)
        moved = to_gpu if self._started.step.copies_in else to_host
        phase = self._tracker.advance(seconds, moved, staged, exact=source is Source.BOOST)
        if self._is_limited_by_disk(phase):
            phase = Phase.DISK
        lacking = None
        if self._page and (wanted := self._page.read().waiting_bytes):
            phase, lacking = Phase.WAIT, self._lacking(wanted)
        pid = self._started.pid
        return Sample(pid, now, seconds, to_host, to_gpu, staged, phase, source, lacking)

    def _is_limited_by_disk(self, phase: Phase) -> bool:
        """An image fills host memory first, and only the rest of it goes to its file."""
        first, before = self._store_at_start, self._store
        if not (self._page and first and before):
            return False
        if self._started.step is Task.RESTORE:
            returned = self._copied.to_gpu - self._copied_at_start.to_gpu
            from_file = first.image_disk_bytes > 0 and returned > first.image_ram_bytes
            return phase is Phase.COPY and from_file
        self._store = now = self._page.read_store()
        # The last writes end after the copy does.
        return now.bytes_to_disk > (first if phase is Phase.COPY else before).bytes_to_disk

    def _traffic(self) -> tuple[Source, Traffic | None]:
        if self._page:
            before, self._copied = self._copied, self._exact_totals()
            grown = (max(0, new - old) for old, new in zip(before, self._copied, strict=True))
            return Source.BOOST, Traffic(*grown)
        readings = [meter.read() for meter in self._meters]
        source = self._meters[0].source if self._meters else Source.NONE
        if not readings or None in readings:
            return source, None
        return source, Traffic(*map(sum, zip(*filter(None, readings), strict=True)))

    def _exact_totals(self) -> Traffic:
        status = self._page.read() if self._page else None
        return Traffic(status.bytes_to_host, status.bytes_to_gpu) if status else Traffic(0, 0)

    def _lacking(self, wanted: int) -> int | None:
        """Returns the bytes that others must free. `wanted` is only the current allocation."""
        uuids = {gpu.uuid for gpu in self._gpus}
        gpus = [gpu for gpu in self._nvml.gpus() if gpu.uuid in uuids]
        if not gpus or any(gpu.free_bytes is None for gpu in gpus):
            return None
        # NVML omits a process during its restore, so memory with no holder is this restore's.
        others = sum(total_bytes(gpu.shares) or 0 for gpu in gpus)
        free = sum(gpu.free_bytes or 0 for gpu in gpus)
        ours = sum(gpu.used_bytes or 0 for gpu in gpus) - others
        lacking = max((self._started.image_bytes or 0) - ours, wanted) - free
        return lacking if lacking > 0 else wanted

    def _read_rss_anon(self) -> int | None:
        pid = self._started.pid
        try:
            return _deadlines.call(pid, _READ_DEADLINE, lambda: procfs.status(pid)).number(
                "RssAnon"
            )
        except OSError:
            return None
