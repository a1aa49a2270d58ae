"""Host-wide records of who did what to which process.

They lie directly in a sticky directory that belongs to root, where nobody can replace or remove
another user's file. Names end in random letters, so nobody can take one in advance either.
"""

import os
import random
import re
import stat
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from io import FileIO
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ckpttui.host import clock, procfs
from ckpttui.model import Death, ProcessId, Record

VERSION = 1
_MAX_RECORD_BYTES = 16 << 10
# Anybody can fill the directory, and a step must not wait while all of that is looked through.
_SWEPT_PER_WRITE = 200
_NAME = re.compile(r"ckpttui-([0-9]{1,10})-([0-9]{1,20})-[0-9a-f]+\.json")

_WARILY = os.O_NOFOLLOW | os.O_NONBLOCK
_DAMAGED = (ValueError, RecursionError, msgspec.DecodeError)
UNREADABLE = (OSError, *_DAMAGED)

Index = dict[ProcessId, list[str]]


class _Stored(msgspec.Struct):
    version: int
    boot: str
    record: Record


def default_directory() -> Path:
    """Every user of a host arrives at the same answer."""
    if chosen := os.environ.get("CKPTTUI_LEDGER_DIR"):
        return Path(chosen)
    shared = stat.S_ISVTX | stat.S_IWOTH
    with suppress(OSError):
        if os.stat("/run/lock").st_mode & shared == shared:
            return Path("/run/lock")
    return Path("/tmp")


def open_shared(path: Path) -> FileIO:
    """Opens a file that anybody may have put there."""
    file = FileIO(path, opener=lambda name, flags: os.open(name, flags | _WARILY))
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise ValueError("not a file")
    return file


def read_shared(path: Path, limit: int = _MAX_RECORD_BYTES) -> tuple[int, bytes]:
    """The owner and the start of such a file."""
    with open_shared(path) as file:
        return os.fstat(file.fileno()).st_uid, file.read(limit)


class Ledger:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._suffix = os.urandom(8).hex()

    @cached_property
    def boot(self) -> str:
        try:
            return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        except (FileNotFoundError, PermissionError):
            return ""

    def index(self, pids: Iterable[int] | None = None) -> Index:
        """The files about these pids, or about all. Raises `OSError` if it cannot tell."""
        names = self.names()
        if pids is not None:
            prefixes = tuple(f"ckpttui-{pid}-" for pid in pids)
            names = [name for name in names if name.startswith(prefixes)]
        return _by_process(names)

    def latest(self, process: ProcessId, owner: int, index: Index) -> Record | None:
        """The newest sound record that root or the process's owner wrote."""
        records = [self._read(name, owner) for name in index.get(process, ())]
        sound = [record for record in records if record and record.process == process]
        if all(record.uptime for record in sound):
            return max(sound, key=lambda record: record.uptime or 0, default=None)
        return max(sound, key=lambda record: record.written_at)  # an earlier release wrote one

    def records_of(self, pids: Iterable[int]) -> dict[int, Record]:
        """The latest record of each process that has one of these pids now."""
        records, index = {}, self.index(pids)
        for pid in {process.pid for process in index}:
            with suppress(*procfs.GONE, PermissionError):
                owner = procfs.status(pid).uid
                if record := self.latest(procfs.identify(pid), owner, index):
                    records[pid] = record
        return records

    def deaths(self, pids: Iterable[int] | None = None) -> tuple[Death, ...]:
        """Those whose last record says frozen, and who have gone. The next write forgets them."""
        index, found = self.index(pids), []
        for process in sorted(index, key=lambda each: each.pid)[:_SWEPT_PER_WRITE]:
            with suppress(PermissionError):
                if process.pid and not procfs.is_alive(process):
                    record = self.latest(process, os.geteuid(), index)
                    if record and record.freezer and not record.step:
                        found.append(Death(process.pid, record.guarded))
        return tuple(found)

    def write(self, record: Record) -> None:
        """Replace this user's record of the process, and drop those of dead processes."""
        process = record.process
        record = replace(record, uptime=clock.uptime(), booted_at=clock.booted_at())
        # The name stays the same from step to step, so that a reader never misses the record.
        name = f"ckpttui-{process.pid}-{process.started}-{self._suffix}.json"
        self.publish(name, msgspec.json.encode(_Stored(VERSION, self.boot, record)))
        with suppress(OSError):  # the record is written; the next write can tidy up
            self._sweep(process, name)

    def _sweep(self, process: ProcessId, kept: str) -> None:
        names = [name for name in self.names() if name != kept]
        prefix = f"ckpttui-{process.pid}-{process.started}-"
        earlier = [name for name in names if name.startswith(prefix)]
        for other, outdated in _by_process(some_of(earlier) + some_of(names)).items():
            with suppress(PermissionError):
                if other == process or (other.pid and not procfs.is_alive(other)):
                    for name in outdated:
                        with suppress(OSError):
                            (self.directory / name).unlink()

    def publish(self, name: str, data: bytes) -> None:
        """Write a file that every user can read, and that none ever sees half-written."""
        draft = self.directory / f"ckpttui-0-0-{os.urandom(8).hex()}.json"
        try:
            with draft.open("xb") as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(data)
            draft.rename(self.directory / name)
        finally:
            draft.unlink(missing_ok=True)

    def names(self, prefix: str = "ckpttui-") -> list[str]:
        try:
            return [name for name in os.listdir(self.directory) if name.startswith(prefix)]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _read(self, name: str, owner: int) -> Record | None:
        path = self.directory / name
        try:
            found = os.lstat(path)
            if found.st_uid not in (0, owner) or not stat.S_ISREG(found.st_mode):
                return None
            author, data = read_shared(path)
            stored = msgspec.json.decode(data, type=_Stored)
        except (FileNotFoundError, PermissionError, *_DAMAGED):
            return None
        believed = author in (0, owner) and stored.version == VERSION and stored.boot == self.boot
        return stored.record if believed else None


def _by_process(names: list[str]) -> Index:
    index: Index = defaultdict(list)
    for name in names:
        if match := _NAME.fullmatch(name):
            index[ProcessId(int(match[1]), int(match[2]))].append(name)
    return index


def some_of(names: list[str]) -> list[str]:
    """Chosen by chance, so that files which cannot be removed do not shield the rest."""
    return random.sample(names, min(len(names), _SWEPT_PER_WRITE))
