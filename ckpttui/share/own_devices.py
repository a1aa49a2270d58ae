"""Notices a process that starts CUDA in a /dev of its own, as in a container.

Such a /dev has its own node for the control device, and a watch on the host's node never fires for
it. Nothing announces a new container either, so this looks at each new process.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from inotify_simple import INotify, flags

from ckpttui.host import procfs

# A context comes no sooner than 0.2 s after the device is opened.
_INTERVAL_MILLISECONDS = 100
# A container's first process is there before its /dev, for as long as the runtime's hooks take.
_SETTLING_SECONDS = 30.0
_MOST_PIDS_GUESSED = 256


class OwnDevices:
    """Where this cannot be done, a sharer's regular polls still find the process."""

    def __init__(self, control_device: str, notify: Callable[[], None]) -> None:
        self._device, self._notify = control_device, notify
        self._young: dict[int, float] = {}  # each pid, with the time at which it has settled
        self._last_pid = self._newest_watch = 0
        self._closed = False
        with suppress(OSError, RuntimeError):  # the last: no more threads
            threading.Thread(target=self._run, args=(INotify(),), daemon=True).start()

    def close(self) -> None:
        self._closed = True

    def _run(self, files: INotify) -> None:
        with files:
            while not self._closed:
                with suppress(OSError):
                    self._watch_new_devices(files)
                if any(each.mask & flags.OPEN for each in files.read(_INTERVAL_MILLISECONDS, 2)):
                    self._notify()

    def _watch_new_devices(self, files: INotify) -> None:
        now = time.monotonic()
        self._young |= dict.fromkeys(self._new_pids(), now + _SETTLING_SECONDS)
        for pid, settled_at in list(self._young.items()):
            try:
                path = f"{procfs.ROOT}/{pid}/root{self._device}"
                watch = files.add_watch(path, flags.OPEN | flags.DONT_FOLLOW)
            except OSError:
                watch = 0
            if now > settled_at or not (watch or os.path.exists(f"{procfs.ROOT}/{pid}")):
                del self._young[pid]
            if watch > self._newest_watch:  # it may have been opened already
                self._newest_watch = watch
                self._notify()

    def _new_pids(self) -> Iterable[int]:
        """These may include some that have ended, or are not new."""
        before = self._last_pid
        self._last_pid = int(Path(f"{procfs.ROOT}/loadavg").read_text().split()[-1])
        if before and 0 <= self._last_pid - before <= _MOST_PIDS_GUESSED:
            return range(before + 1, self._last_pid + 1)
        return [pid for pid in procfs.pids() if pid > before or self._last_pid < before]
