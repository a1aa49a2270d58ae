"""Namespaces for the daemons that a test runs: Slurm's, and systemd.

They have their own pids, mounts and cgroups, and no network. Everything in them ends with the test.
"""

import os
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from helpers import eventually, lacking

KINDS = ("--mount", "--net", "--pid", "--uts", "--ipc", "--cgroup")
# The first process reaps orphans, and ends the namespace when the test's pipe closes.
_WAIT = "exec 3<&0; cat <&3 >/dev/null & wait"


@contextmanager
def child_cgroup(controller):
    """A new cgroup below this process's own. `controller` is a v1 name, or "" for v2."""
    lines = (each.split(":", 2) for each in Path("/proc/self/cgroup").read_text().splitlines())
    own = next((path for _, names, path in lines if controller in names.split(",")), None)
    mounts = [
        each.mountpoint
        for each in psutil.disk_partitions(all=True)
        if each.fstype == ("cgroup" if controller else "cgroup2")
        if not controller or controller in each.opts.split(",")
    ]
    if not (own and mounts):
        lacking(f"needs cgroup v1's {controller} controller" if controller else "needs cgroup v2")
    with _new_cgroup(mounts[0] + own) as directory:
        yield directory


@contextmanager
def sibling_cgroup():
    """A new v2 cgroup beside this process's own, which cannot hand a controller to a child."""
    own = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()
    parent = f"/sys/fs/cgroup{os.path.dirname(own)}"
    if "memory" not in Path(parent, "cgroup.subtree_control").read_text():
        lacking("needs cgroup v2's memory controller")
    with _new_cgroup(parent) as directory:
        yield directory


@contextmanager
def _new_cgroup(parent):
    directory = Path(tempfile.mkdtemp(prefix="ckpttui-test-", dir=parent))
    try:
        yield directory
    finally:
        eventually(lambda: _remove_cgroup(directory))


def _remove_cgroup(directory):
    for each, _, _ in os.walk(directory, topdown=False):
        with suppress(OSError):
            os.rmdir(each)
    return not directory.exists()


class Namespaces:
    def __init__(self, setup, cgroups, then=_WAIT):
        """`setup` and `then` are shell code, which the namespace's first process runs."""
        self._cgroups = cgroups
        unshare = ["unshare", *KINDS, "--fork", "--kill-child", "--mount-proc"]
        script = f"PATH=/usr/sbin:/usr/bin\n{setup}\necho ready\n{then}"
        pipe = subprocess.PIPE
        self._unshare = subprocess.Popen(
            self._in_cgroups([*unshare, "sh", "-ec", script]), stdin=pipe, stdout=pipe
        )
        assert self._unshare.stdout.readline() == b"ready\n"
        (self._first,) = psutil.Process(self._unshare.pid).children()
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(psutil.NoSuchProcess):
            self._first.kill()
        # A process in a frozen v1 cgroup cannot die until that is thawed.
        for state in (x for each in self._cgroups for x in each.glob("*/**/freezer.state")):
            with suppress(OSError):
                state.write_text("THAWED")
        for process in (*self._started, self._unshare):
            process.communicate()

    def hand_on_controllers(self):
        """Moves its processes to a child of its one v2 cgroup, so that others can have limits."""
        (top,) = self._cgroups
        (leaf := top / "init").mkdir()
        while pids := (top / "cgroup.procs").read_text().split():
            (leaf / "cgroup.procs").write_text(pids[0])
        for name in (top / "cgroup.controllers").read_text().split():
            (top / "cgroup.subtree_control").write_text(f"+{name}")
        self._cgroups = [leaf]

    def _in_cgroups(self, command):
        joins = "".join(f"echo $$ >'{each}/cgroup.procs'; " for each in self._cgroups)
        return ["sh", "-ec", f'{joins}exec "$@"', "sh", *map(str, command)]

    def entering(self, command):
        return self._in_cgroups(["nsenter", f"--target={self._first.pid}", *KINDS, *command])

    def run(self, command, **options):
        return subprocess.run(self.entering(command), capture_output=True, text=True, **options)

    def start(self, command, **options):
        self._started.append(subprocess.Popen(self.entering(command), text=True, **options))
        return self._started[-1]

    def signal(self, started, number):
        """Signals the program that `start` ran, which is a child of nsenter."""
        psutil.Process(started.pid).children()[0].send_signal(number)

    def path(self, path):
        return Path(f"/proc/{self._first.pid}/root{path}")

    def processes(self, *words):
        """The processes in these namespaces whose command lines have all the words."""
        found = []
        for pid in (self._cgroups[0] / "cgroup.procs").read_text().split():
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(int(pid))
                if set(words) <= set(process.cmdline()):
                    found.append(process)
        return found
