"""Moves a frozen process's GPU data into files of the save, so that CRIU never sees it.

The helper goes on reading from those files: after the save, and again after each load. It checks
what it reads on the way to the GPU.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from ckpttui.control.helper_session import HelperSession
from ckpttui.driver import Driver
from ckpttui.errors import HelperUnavailable, StepFailed
from ckpttui.helper import library
from ckpttui.helper.status import StatusPage
from ckpttui.host.procfs import own_pid
from ckpttui.model import Process
from ckpttui.saved import directory
from ckpttui.saved.namespaces import Namespace


def disk_bytes(member: Process) -> int:
    """How much of its GPU data is in files of the helper's, which CRIU cannot save."""
    parked = member.host_copy_disk_bytes if member.bytes_in_host_copy else 0
    return (member.image_disk_bytes or 0) + parked


def is_movable(member: Process) -> bool:
    """Otherwise its GPU data is saved by CRIU, as a part of its memory."""
    traits = member.traits
    if not traits or traits.file_size_limit is not None:
        return False
    if not (member.image_disk_bytes or library.can_use_disk(traits.libcuda_branch)):
        return False
    with suppress(HelperUnavailable, OSError):
        if page := StatusPage.find(member.pid):
            with page:
                return bool(page.read().save.can_move_data)
    return False


def move(member: Process, path: Path, namespace: Namespace, driver: Driver) -> int:
    """Returns the bytes that are now in files. A failure leaves the data where it was."""
    assert member.target, "a frozen process has a service thread"
    if not is_movable(member):
        if disk_bytes(member):
            raise StepFailed(f"Host memory is too short for the image of {member.pid}. Free some")
        return 0
    image, copy = (path / f"gpu-{own_pid(member.pid)}-{x}" for x in ("image", "parked"))
    with closing(HelperSession(member.target, driver)) as helper:
        status = helper.page.read()
        if status.image_bytes:
            with _opened(image, namespace, os.O_RDWR) as file:
                helper.save_image(file)
        if status.park.parked_bytes:
            # The helper drops a page from memory once it is written, so an error must show by then.
            with _opened(copy, namespace, os.O_RDWR | os.O_DSYNC) as file:
                if status.copy.copy_fd:
                    shutil.copyfile(f"/proc/{member.pid}/fd/{status.copy.copy_fd}", copy)
                    directory.sync(copy)
                helper.replace_copy_file(file)
            try:
                if problem := helper.write_copy_out():
                    raise StepFailed(f"The parked data of {member.pid} was not saved: {problem}")
            finally:  # It must not discard the save's pages as they come back.
                with _opened(copy, namespace, os.O_RDONLY) as file:
                    helper.replace_copy_file(file)
    return sum(each.stat().st_size for each in (image, copy) if each.exists())


@contextmanager
def _opened(path: Path, namespace: Namespace, flags: int) -> Iterator[IO[bytes]]:
    path.touch(mode=0o600)
    with open(namespace.open(path, flags), "rb", buffering=0) as file:
        yield file
