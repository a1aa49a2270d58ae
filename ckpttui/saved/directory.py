"""Creates a save's directory, checks who has access to it, and flushes it to the disk."""

import os
import shutil
import stat
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ckpttui.errors import BadFile
from ckpttui.host.system import user_name

_PAGES, _GPU_DATA = "pages-*.img", "gpu-*"
_GROUP_AND_OTHERS = stat.S_IRWXG | stat.S_IRWXO
_FLUSH_INTERVAL = 0.1


@contextmanager
def trusted(name: str) -> Iterator[Path]:
    """Yields a path that keeps leading to this directory, even if it or a parent is renamed.

    Raises `BadFile` if another user could have written to it, since a load runs what it holds.
    """
    fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY)
    try:
        directory = Path(f"/proc/{os.getpid()}/fd/{fd}")
        _require_trusted(name, os.fstat(fd))
        for entry in directory.iterdir():
            _require_trusted(os.path.join(name, entry.name), entry.lstat())
        yield directory
    finally:
        os.close(fd)


def _require_trusted(name: str, found: os.stat_result) -> None:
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
    """Yields an empty, private directory. If the block fails, what it wrote is removed."""
    existed = os.path.isdir(name)
    if not existed:
        os.mkdir(name, 0o700)
    with trusted(name) as directory:
        if any(directory.iterdir()):
            raise BadFile(f"{name} is not empty. Name a new directory")
        try:
            make_private(directory, ())
            if directory.stat().st_mode & _GROUP_AND_OTHERS:
                raise BadFile(
                    f"The file system of {name} ignores permissions, so other users could read "
                    "the process's memory. Name a directory on another file system"
                )
            yield directory
        except BaseException:
            with suppress(OSError):
                for entry in directory.iterdir():
                    entry.unlink()
                if not existed:
                    os.rmdir(name)
            raise


def make_private(directory: Path, names: Iterable[str]) -> None:
    """Closes these files to other users, and the directory too if it holds nothing else."""
    paths = {directory / name for name in names}
    if paths >= set(directory.iterdir()):
        paths.add(directory)
    for path in paths:
        if (mode := path.stat().st_mode) & _GROUP_AND_OTHERS:
            path.chmod(mode & stat.S_IRWXU)


def free_bytes(name: str) -> int:
    return shutil.disk_usage(_self_or_parent(name)).free


def is_in_memory(name: str) -> bool:
    device = os.stat(_self_or_parent(name)).st_dev
    mounts = (each for each in psutil.disk_partitions(all=True) if each.fstype == "tmpfs")
    return any(
        os.path.exists(x.mountpoint) and os.stat(x.mountpoint).st_dev == device for x in mounts
    )


def _self_or_parent(name: str) -> str:
    """Returns the parent if the directory does not exist yet."""
    return name if os.path.isdir(name) else os.path.dirname(name)


def page_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.glob(_PAGES))


def gpu_files(directory: Path) -> list[Path]:
    return sorted(directory.glob(_GPU_DATA))


def sync(*paths: Path) -> None:
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


@contextmanager
def flushing_early(directory: Path) -> Iterator[None]:
    """Flushes pages while the block writes them. When it ends, every file is on the disk."""
    stop = threading.Event()

    def flush() -> None:
        while not stop.wait(_FLUSH_INTERVAL):
            sync(*directory.glob(_PAGES))

    with ThreadPoolExecutor(1) as pool:
        flushing = pool.submit(flush)
        try:
            yield
        finally:
            stop.set()
        flushing.result()  # The kernel reports a write error only once.
    sync(*directory.iterdir(), directory)
