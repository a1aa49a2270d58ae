"""The directory of a save: who may have written it, and moving its bytes to and from the disk."""

import os
import shutil
import stat
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ckpttui.errors import BadFile
from ckpttui.host.system import user_name
from ckpttui.support.text import MIB

_PAGES = "pages-*.img"
_CHUNK = 32 * MIB
_READERS = 8
_FLUSH_INTERVAL = 0.1


@contextmanager
def trusted(name: str) -> Iterator[Path]:
    """A path that keeps leading to this very directory, whoever renames what lies above it.

    Raises `BadFile` if another user could have written to it, since a load runs what it holds.
    """
    fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY)
    try:
        directory = Path(f"/proc/{os.getpid()}/fd/{fd}")
        _require_ours(name, os.fstat(fd))
        for entry in directory.iterdir():
            _require_ours(os.path.join(name, entry.name), entry.lstat())
        yield directory
    finally:
        os.close(fd)


def _require_ours(name: str, found: os.stat_result) -> None:
    if found.st_uid not in (0, os.geteuid()):
        fault = f"belongs to {user_name(found.st_uid)}"
    elif not (stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode)):
        fault = "is not a plain file"
    elif found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        fault = "can be written by other users"
    else:
        return
    raise BadFile(
        f"{name} {fault}, and a load runs whatever the directory holds, as root. "
        "Use a directory that only root can write to"
    )


@contextmanager
def created(name: str) -> Iterator[Path]:
    """An empty directory for root alone. If the block fails, what it wrote is removed."""
    existed = os.path.isdir(name)
    if not existed:
        os.mkdir(name, 0o700)
    with trusted(name) as directory:
        if any(directory.iterdir()):
            raise BadFile(f"{name} is not empty. Name a new directory")
        directory.chmod(0o700)
        try:
            yield directory
        except BaseException:
            with suppress(OSError):
                for entry in directory.iterdir():
                    entry.unlink()
                if not existed:
                    os.rmdir(name)
            raise


def free_bytes(name: str) -> int:
    return shutil.disk_usage(_or_parent(name)).free


def is_in_memory(name: str) -> bool:
    device = os.stat(_or_parent(name)).st_dev
    mounts = (each for each in psutil.disk_partitions(all=True) if each.fstype == "tmpfs")
    return any(
        os.path.exists(x.mountpoint) and os.stat(x.mountpoint).st_dev == device for x in mounts
    )


def _or_parent(name: str) -> str:
    """A save's directory may not exist yet."""
    return name if os.path.isdir(name) else os.path.dirname(name)


def page_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.glob(_PAGES))


def sync(*paths: Path) -> None:
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


@contextmanager
def writing_through(directory: Path) -> Iterator[None]:
    """Keeps the disk busy while the block writes. At its end, every file is on the disk."""
    over = threading.Event()

    def flush() -> None:
        while not over.wait(_FLUSH_INTERVAL):
            sync(*directory.glob(_PAGES))

    with ThreadPoolExecutor(1) as pool:
        flushing = pool.submit(flush)
        try:
            yield
        finally:
            over.set()
        flushing.result()  # the kernel reports a write error only once
    sync(*directory.iterdir(), directory)


@contextmanager
def reading_ahead(directory: Path, most_bytes: int) -> Iterator[None]:
    """Fills the page cache during the block: CRIU's one reader cannot keep a disk busy."""
    # CRIU needs the small files first, and its reads of them would queue behind ours.
    pages = sorted(directory.glob(_PAGES))
    others = [(path, 0) for path in directory.iterdir() if path not in pages]
    chunks = [(path, offset) for path in pages for offset in range(0, path.stat().st_size, _CHUNK)]
    pool = ThreadPoolExecutor(_READERS)
    try:
        # A read that fails here is left for CRIU to meet and report.
        for path, offset in others + chunks[: max(0, most_bytes) // _CHUNK]:
            pool.submit(_cache, path, offset)
        yield
    finally:
        pool.shutdown(cancel_futures=True)


def _cache(path: Path, offset: int) -> None:
    with path.open("rb") as file, open(os.devnull, "wb") as nowhere:
        os.posix_fadvise(file.fileno(), offset, _CHUNK, os.POSIX_FADV_SEQUENTIAL)
        os.sendfile(nowhere.fileno(), file.fileno(), offset, _CHUNK)
