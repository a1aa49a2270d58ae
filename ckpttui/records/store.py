"""Typed, versioned files in a directory that every user of the host can write to.

The directory is sticky and belongs to root, so nobody can replace or remove another user's file.
Names end in random letters, so nobody can take one in advance either. Anybody can add files, so a
reader gets each file's author, and decides whom to trust.
"""

import math
import os
import random
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from io import FileIO
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import msgspec

RUN_LOCK = Path("/run/lock")
SHARED_MEMORY, TEMPORARY = Path("/dev/shm"), Path("/tmp")
DAMAGED = (ValueError, RecursionError, msgspec.DecodeError)
UNREADABLE = (OSError, *DAMAGED)
# Anybody can fill the directory, so one cleanup examines no more files than this.
_MOST_SWEPT = 200
_SWEEP_INTERVAL = 1.0
_STICKY_AND_OPEN = stat.S_ISVTX | stat.S_IWOTH
# File times are coarse, so a file that is younger than this may change again without showing it.
_SETTLED_NANOSECONDS = 100_000_000

T = TypeVar("T")


class Document(msgspec.Struct, kw_only=True):
    """The content of one file. Each kind of file is a subclass."""

    PREFIX: ClassVar[str]
    VERSION: ClassVar[int] = 1
    MAX_BYTES: ClassVar[int] = 16 << 10
    OUTLIVES_BOOT: ClassVar[bool] = False

    version: int = 0  # the store fills these two in
    boot: str = ""

    @classmethod
    def upgrade(cls, stored: dict[str, Any]) -> None:
        """Changes what an earlier version stored into this version's fields."""


D = TypeVar("D", bound=Document)


class Found(NamedTuple):
    path: str
    name: str


class Entry(Generic[D]):
    def __init__(self, path: str, author: int, content: D) -> None:
        self.path, self.author, self.content = path, author, content


def default_directories() -> tuple[Path, ...]:
    """The directory to write to, then the others that may hold files."""
    if chosen := os.environ.get("CKPTTUI_LEDGER_DIR"):
        return (Path(chosen),)
    if _is_open_to_all(RUN_LOCK):
        return (RUN_LOCK,)
    # Only root can make a directory there. Until root has, users write to /dev/shm, where old files
    # are not cleaned away as they are in /tmp. Release 0.1.0 wrote to the temporary directory.
    candidates = [RUN_LOCK / "ckpttui", SHARED_MEMORY, TEMPORARY]
    with suppress(OSError):
        candidates[0].mkdir()
        candidates[0].chmod(0o1777)
    return tuple(sorted(candidates, key=lambda each: not _is_open_to_all(each)))


def _is_open_to_all(directory: Path) -> bool:
    try:
        return os.stat(directory).st_mode & _STICKY_AND_OPEN == _STICKY_AND_OPEN
    except OSError:
        return False


class Store:
    def __init__(self, directory: Path, *also_read: Path) -> None:
        self.directory, self.directories = directory, (directory, *also_read)
        self._cache: dict[str, tuple[tuple[int, int], Entry[Any] | None]] = {}
        self._swept_at: dict[str, float] = {}

    @cached_property
    def boot(self) -> str:
        try:
            return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        except (FileNotFoundError, PermissionError):
            return ""

    def find(self, prefix: str) -> list[Found]:
        """Lists the files whose names start with `prefix`. Raises `OSError`."""
        found = []
        for directory in map(str, self.directories):
            with suppress(FileNotFoundError, NotADirectoryError):
                names = (name for name in os.listdir(directory) if name.startswith(prefix))
                found += [Found(f"{directory}/{name}", name) for name in names]
        if len(self._cache) > 2 * len(found) + 4096:
            self._cache.clear()
        return found

    def read(self, kind: type[D], path: str) -> Entry[D] | None:
        """`None` if the file is gone, damaged, of a later version or from an earlier boot.

        Raises `OSError` if the fault is ours, such as a lack of fds.
        """
        try:
            found = os.lstat(path)
            stamp = (found.st_ino, found.st_ctime_ns)
            if (cached := self._cache.get(path)) and cached[0] == stamp:
                return cached[1]
            entry = self._load(kind, path) if stat.S_ISREG(found.st_mode) else None
        except (FileNotFoundError, PermissionError, *DAMAGED):
            return None
        if time.time_ns() - found.st_ctime_ns > _SETTLED_NANOSECONDS:
            self._cache[path] = stamp, entry
        return entry

    def read_all(self, kind: type[D]) -> Iterator[Entry[D]]:
        return filter(None, (self.read(kind, each.path) for each in self.find(kind.PREFIX)))

    def write(self, name: str, content: Document) -> None:
        """Every user can read the file, and none ever sees it half-written."""
        draft = f"{self.directory}/ckpttui-0-0-{os.urandom(8).hex()}.json"
        try:
            with open(draft, "xb") as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(self.encode(content))
            os.rename(draft, f"{self.directory}/{name}")
        except BaseException:
            remove(draft)
            raise

    def encode(self, content: Document) -> bytes:
        stamped = msgspec.structs.replace(content, version=content.VERSION, boot=self.boot)
        return msgspec.json.encode(stamped)

    def is_sweep_due(self, prefix: str) -> bool:
        """Whether to remove old files of that kind now. A switch waits for it, so it is rare."""
        if time.monotonic() < self._swept_at.get(prefix, -math.inf) + _SWEEP_INTERVAL:
            return False
        self._swept_at[prefix] = time.monotonic()
        return True

    def own_files(self, kind: type[Document]) -> list[Path]:
        """This user's files of that kind in the directory that we write to."""
        paths = []
        for path in sorted(Path(each.path) for each in self.find(kind.PREFIX)):
            with suppress(FileNotFoundError):
                found = path.lstat()
                plain = stat.S_ISREG(found.st_mode) and found.st_nlink == 1
                if plain and found.st_uid == os.geteuid() and path.parent == self.directory:
                    paths.append(path)
        return paths

    def _load(self, kind: type[D], path: str) -> Entry[D] | None:
        with open_shared(path) as file:
            author, data = os.fstat(file.fileno()).st_uid, file.read(kind.MAX_BYTES)
        header = msgspec.json.decode(data, type=Document)
        if header.version > kind.VERSION or not (kind.OUTLIVES_BOOT or header.boot == self.boot):
            return None
        if header.version == kind.VERSION:
            return Entry(path, author, msgspec.json.decode(data, type=kind))
        stored = msgspec.json.decode(data)
        try:
            kind.upgrade(stored)
        except (LookupError, TypeError, AttributeError):  # it was not that version's shape
            return None
        return Entry(path, author, msgspec.convert(stored, kind))


def new_name(kind: type[Document]) -> str:
    return f"{kind.PREFIX}{os.urandom(8).hex()}.json"


def open_shared(path: str) -> FileIO:
    """Opens a file that anybody may have put there. Raises `ValueError` if it is no plain file."""
    safe_flags = os.O_NOFOLLOW | os.O_NONBLOCK
    file = FileIO(path, opener=lambda name, flags: os.open(name, flags | safe_flags))
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise ValueError("not a file")
    return file


def remove(path: str | Path) -> None:
    """Removes the file if it can. Another user's file, for one, stays."""
    with suppress(OSError):
        os.unlink(path)


def some_of(items: Sequence[T]) -> list[T]:
    """Picks a random sample for one cleanup, so that repeated cleanups reach every item."""
    return random.sample(items, min(len(items), _MOST_SWEPT))
