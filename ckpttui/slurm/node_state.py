"""What the hooks of one node have done, and so must undo. It is written before they act."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ckpttui.errors import CkpttuiError
from ckpttui.model import ProcessId
from ckpttui.model.usage import GiveWay
from ckpttui.records.locks import try_lock
from ckpttui.records.store import Document, Entry, Store, new_name
from ckpttui.support.files import private

# Only root can make a file here, so no user can hold the hooks up.
LOCK_DIRECTORY = Path("/run")
_LOCK_INTERVAL, _LOCK_TIMEOUT = 0.05, 300.0


class Displaced(Struct, frozen=True):
    """A job that has given way on this node."""

    job: str
    give_ways: dict[str, GiveWay] = {}  # by the id of each job that has started in its place
    processes: tuple[ProcessId, ...] = ()  # those that the hooks froze
    owes_resume: bool = False  # the hooks suspended it
    owes_suspend: bool = False  # somebody else suspended it, and the hooks resumed it for a freeze
    # The worker of a hook that was killed may begin its freeze until then, in seconds since boot.
    freeze_may_begin_until: float = 0.0


class NodeState(Document):
    PREFIX = "ckpttui-slurm-"
    MAX_BYTES = 1 << 20

    node: str
    displaced: dict[str, Displaced] = {}  # noqa: RUF012 (msgspec copies it)
    started: tuple[str, ...] = ()  # jobs above the lowest tier that the prolog has let start
    returner: ProcessId | None = None  # the latest process that was started to give GPUs back


def read_all(store: Store) -> list[Entry[NodeState]]:
    """Only root is believed."""
    return [each for each in store.read_all(NodeState) if each.author == 0]


class LockedState:
    """The node's state, while its lock is held."""

    def __init__(self, store: Store, node: str) -> None:
        found = next((each for each in read_all(store) if each.content.node == node), None)
        self._store = store
        self._name = os.path.basename(found.path) if found else new_name(NodeState)
        self.now = found.content if found else NodeState(node=node)

    def job(self, job: str) -> Displaced:
        """An empty entry for a job that has not given way."""
        return self.now.displaced.get(job) or Displaced(job)

    def update(self, **changes: object) -> None:
        if (changed := replace(self.now, **changes)) != self.now:
            self._store.write(self._name, changed)
            self.now = changed

    def update_job(self, job: str, **changes: object) -> None:
        entry = replace(self.job(job), **changes)
        self.update(displaced=self.now.displaced | {job: entry})

    def forget_job(self, job: str) -> None:
        self.update(displaced={k: v for k, v in self.now.displaced.items() if k != job})


@contextmanager
def locked(store: Store, node: str) -> Iterator[LockedState]:
    path = LOCK_DIRECTORY / f"ckpttui-slurm-{re.sub(r'[^A-Za-z0-9.-]', '_', node)}.lock"
    with open(path, "ab", opener=private) as file:
        until = time.monotonic() + _LOCK_TIMEOUT
        while not try_lock(file.fileno()):
            if time.monotonic() > until:
                raise CkpttuiError(f"Another job's freeze or thaw on {node} takes too long")
            time.sleep(_LOCK_INTERVAL)
        yield LockedState(store, node)
