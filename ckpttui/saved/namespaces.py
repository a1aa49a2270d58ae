"""Gives a loaded tree a pid namespace of its own, for when its pids are taken.

The tree also gets a mount namespace, so that its /proc has the pids that it knows.
"""

import errno
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ckpttui.errors import StepFailed
from ckpttui.host import procfs

_INIT_NAME = "ckpttui-init"
_INIT = Path(__file__).with_name("namespace_init.py")
_OWN_KINDS, _SHARED_KINDS = ("pid", "mnt"), ("net", "user")


class Namespace(NamedTuple):
    init: int | None = None  # Its first process, or `None` for the one that ckpttui runs in.

    def command(self, command: Sequence[str]) -> list[str]:
        """The command line that runs this one inside, in a session that it can see."""
        entry = ["nsenter", "--pid", "--mount", f"--target={self.init}", "setsid", "--wait"]
        return [*(entry if self.init else ()), *command]

    def open(self, path: Path, flags: int) -> int:
        """CRIU can save an open file only if it was opened through the namespace's own mounts."""
        root = f"/proc/{self.init}/root" if self.init else ""
        fd = os.open(root + os.path.realpath(path), flags | os.O_NOFOLLOW | os.O_NONBLOCK)
        if not os.path.samestat(os.fstat(fd), path.stat()):
            os.close(fd)
            raise OSError(errno.ESTALE, "the saved processes do not see that directory")
        os.set_blocking(fd, True)
        return fd

    def holds(self, pid: int) -> bool:
        return _are_alike(pid, self.init or os.getpid(), (*_OWN_KINDS, *_SHARED_KINDS))

    def status(self, own_pid: int) -> procfs.Status:
        """Of the process that has this pid inside. It comes from the namespace's own /proc."""
        if not self.init:
            return procfs.status(own_pid)
        return procfs.Status(procfs.read(self.init, f"root/proc/{own_pid}/status"))

    def outer_pids(self, own_pids: Sequence[int]) -> dict[int, int]:
        """Maps the pids that its processes know to those that ckpttui sees."""
        if not self.init:
            return {pid: pid for pid in own_pids}
        found = {}
        for pid in procfs.pids():
            with suppress(*procfs.GONE, PermissionError):
                if self.holds(pid):
                    found[procfs.own_pid(pid)] = pid
        return {pid: found[pid] for pid in own_pids if pid in found}


OURS = Namespace()


def of(pid: int) -> Namespace:
    """The namespace that a load made for this process, or else ours."""
    for ancestor in procfs.ancestors(pid):
        with suppress(*procfs.GONE, PermissionError):
            # Root runs programs from that namespace's file system, so that has to be our own.
            if (
                procfs.stat(ancestor).name == _INIT_NAME
                and procfs.status(ancestor).uid == 0
                and _are_alike(ancestor, os.getpid(), _SHARED_KINDS)
                and os.path.samefile(f"/proc/{ancestor}/root", "/")
            ):
                return Namespace(ancestor)
    return OURS


@contextmanager
def created(last_saved_pid: int) -> Iterator[Namespace]:
    """The namespace lasts for as long as the block, or any process that the block leaves in it."""
    unshare = ["unshare", "--pid", "--fork", "--mount-proc", "--propagation=slave"]
    with subprocess.Popen(
        [*unshare, sys.executable, "-I", "-S", _INIT, _INIT_NAME, str(last_saved_pid)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd="/",
        start_new_session=True,
    ) as parent:
        assert parent.stdout
        if (said := parent.stdout.readline()) != b"\n":
            cause = (said + parent.stdout.read()).decode(errors="replace").strip()
            raise StepFailed(f"Its pids are taken, and no pid namespace can be made: {cause}")
        try:
            (init,) = psutil.Process(parent.pid).children()
        finally:
            parent.kill()  # It would only wait for the namespace to end.
        yield Namespace(init.pid)


def _are_alike(one: int, other: int, kinds: Sequence[str]) -> bool:
    return all(os.path.samefile(f"/proc/{one}/ns/{x}", f"/proc/{other}/ns/{x}") for x in kinds)
