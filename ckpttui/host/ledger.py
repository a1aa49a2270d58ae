"""Host-wide records of who did what to which process.

They lie directly in a sticky directory that belongs to root, where nobody can replace or remove
another user's file. Names end in random letters, so nobody can take one in advance either.
"""

import os
import re
import stat
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import msgspec

from ckpttui.host import procfs
from ckpttui.model import ProcessId, Record

VERSION = 1
_MAX_RECORD_BYTES = 16 << 10
_NAME = re.compile(r"ckpttui-([0-9]+)-([0-9]+)-[0-9a-f]+\.json")

UNREADABLE = (OSError, ValueError, RecursionError, msgspec.DecodeError)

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


def read_shared(path: Path) -> tuple[int, bytes]:
    """The owner and the start of a file that anybody may have put there."""
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        found = os.fstat(file.fileno())
        if not stat.S_ISREG(found.st_mode):
            raise ValueError("not a file")
        return found.st_uid, file.read(_MAX_RECORD_BYTES)


class Ledger:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._suffix = os.urandom(8).hex()
        self._boot = ""
        with suppress(OSError):
            self._boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()

    def index(self) -> Index:
        index: Index = defaultdict(list)
        with suppress(OSError):
            for name in os.listdir(self.directory):
                if match := _NAME.fullmatch(name):
                    index[ProcessId(int(match[1]), int(match[2]))].append(name)
        return index

    def latest(self, process: ProcessId, owner: int, index: Index) -> Record | None:
        """The newest sound record that root or the process's owner wrote."""
        records = [self._read(name, owner) for name in index.get(process, ())]
        sound = [record for record in records if record and record.process == process]
        return max(sound, key=lambda record: record.written_at, default=None)

    def write(self, record: Record) -> None:
        """Replace this user's record of the process, and drop those of dead processes."""
        process = record.process
        # The name stays the same from step to step, so that a reader never misses the record.
        name = f"ckpttui-{process.pid}-{process.started}-{self._suffix}.json"
        draft = self.directory / f"ckpttui-0-0-{os.urandom(8).hex()}.json"
        try:
            with draft.open("xb") as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(msgspec.json.encode(_Stored(VERSION, self._boot, record)))
            draft.rename(self.directory / name)
        finally:
            draft.unlink(missing_ok=True)
        for other, names in self.index().items():
            if other == process or (other.pid and not procfs.is_alive(other)):
                for outdated in set(names) - {name}:
                    with suppress(OSError):
                        (self.directory / outdated).unlink()

    def _read(self, name: str, owner: int) -> Record | None:
        try:
            author, data = read_shared(self.directory / name)
            if author not in (0, owner):
                return None
            stored = msgspec.json.decode(data, type=_Stored)
        except UNREADABLE:
            return None
        return stored.record if stored.version == VERSION and stored.boot == self._boot else None
