"""Host-wide counts of transitions, for the exporter: one small file for each user."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec

from ckpttui.host.ledger import UNREADABLE, VERSION, read_shared
from ckpttui.model import Goal
from ckpttui.model.events import Outcome

_PATTERN = "ckpttui-tally-*.json"
_LOCK_ATTEMPTS = 20


class Count(msgspec.Struct):
    transitions: Annotated[int, msgspec.Meta(ge=0, le=1 << 53)] = 0
    seconds: Annotated[float, msgspec.Meta(ge=0)] = 0.0


class _Stored(msgspec.Struct):
    version: int = VERSION
    counts: dict[Goal, dict[Outcome, Count]] = {}


def read(directory: Path) -> Iterator[tuple[int, Goal, Outcome, Count]]:
    """Each count with its author's uid: a user can misreport nobody's but their own."""
    for path in directory.glob(_PATTERN):
        with suppress(*UNREADABLE):
            author, data = read_shared(path)
            for goal, outcomes in msgspec.json.decode(data, type=_Stored).counts.items():
                yield from ((author, goal, outcome, count) for outcome, count in outcomes.items())


def add(directory: Path, goal: Goal, outcome: Outcome, seconds: float) -> None:
    own = (path for path in directory.glob(_PATTERN) if _is_own_file(path))
    path = next(own, directory / _PATTERN.replace("*", os.urandom(8).hex()))
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW), "r+b") as file:
        os.fchmod(file.fileno(), 0o644)
        _lock(file.fileno())
        stored = _Stored()
        with suppress(*UNREADABLE):
            stored = msgspec.json.decode(file.read(), type=_Stored)
        count = stored.counts.setdefault(goal, {}).setdefault(outcome, Count())
        count.transitions += 1
        count.seconds += seconds
        # Padded rather than truncated, so that a reader never finds it empty.
        os.pwrite(file.fileno(), msgspec.json.encode(stored).ljust(file.tell()), 0)


def _is_own_file(path: Path) -> bool:
    found = path.lstat()
    return found.st_uid == os.geteuid() and found.st_nlink == 1 and not path.is_symlink()


def _lock(fd: int) -> None:
    """Anybody can open the file and hold its lock, so do not wait for long."""
    for _ in range(_LOCK_ATTEMPTS):
        with suppress(BlockingIOError):
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.002)
    return None
