"""Keeps operators out of each other's way. The kernel drops these locks when their holder dies."""

import fcntl
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Self


class Locks:
    def __init__(self, shared_directory: Path) -> None:
        self._directory = shared_directory
        self._held: dict[int | str, int | None] = {}

    def __contains__(self, key: int | str) -> bool:
        return key in self._held

    def take_process(self, pid: int) -> bool:
        """Exactly those who may act on a process can open this directory of it."""
        return self._take(pid, Path(f"/proc/{pid}/fd"))

    def take_gpu(self, uuid: str) -> bool:
        """For a restore: two of them could each find room for one."""
        path = self._directory / f"ckpttui-{re.sub(r'[^A-Za-z0-9-]', '', uuid)}.lock"
        with suppress(OSError), path.open("x") as file:
            os.fchmod(file.fileno(), 0o444)
        return self._take(uuid, path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for fd in self._held.values():
            if fd is not None:
                os.close(fd)

    def _take(self, key: int | str, path: Path) -> bool:
        """False only if somebody holds it. A lock that cannot be had at all blocks nothing."""
        if key in self._held:
            return True
        try:
            fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            self._held[key] = None
            return True
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            return False
        self._held[key] = fd
        return True
