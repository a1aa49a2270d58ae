"""A throw-away host, for container runtimes, a kubelet and `service --install`.

Those write to /etc, to cgroups and to kernel settings such as kernel.panic. Here the root is a
tmpfs, /proc/sys and /sys are read-only, the cgroups are new ones, and the network is only
loopback. Of the host's disk, only one temporary directory can be written to.
"""

import io
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from daemon_namespaces import Namespaces, child_cgroup, sibling_cgroup
from helpers import ROOT, eventually, lacking

from ckpttui.demo import fleet
from ckpttui.demo.gpu import IN_CONTAINERS, Simulation
from ckpttui.support.text import GIB, MIB

RUNTIMES = ROOT / ".runtimes"
BUSYBOX = RUNTIMES / "debian/usr/bin/busybox"
SYSTEMD = Path("/lib/systemd/systemd")
SERVER = [sys.executable, "-B", str(Path(__file__).with_name("container_server.py"))]
# Containers run stand-ins and ckpttui from these. The checkout itself may be closed to their users.
_OF_CHECKOUT = [f"{ROOT}/{each}" for each in ("ckpttui", "themes", "tests")]
PROGRAMS = sorted({"/usr", sys.base_prefix, sys.prefix, *_OF_CHECKOUT})
_CONTROLLERS = ("cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "pids")
# The kubelet leaves these alone if they read like this, so it is shown plain files.
_KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
_CONFINED = [
    "setpriv",
    "--pdeathsig=keep",
    "--bounding-set=-sys_boot,-sys_module,-sys_time,-sys_rawio,-syslog,-mac_admin,-mac_override,"
    "-wake_alarm",
]
_SETUP = """
    mount -t tmpfs -o mode=755,size=3g root {top}
    cd {top}
    mkdir dev run
    mount -t tmpfs -o mode=755 dev dev
    mount -t tmpfs -o mode=755 run run
    mkdir -p etc proc sys dev/pts dev/shm run/lock tmp var/lib var/log var/tmp root old
    chmod 1777 tmp run/lock dev/shm
    mount --bind {directory}/disk var/tmp
    for each in {programs}; do mkdir -p ".$each"; mount --rbind -o ro "$each" ".$each"; done
    mkdir -p .{directory}
    mount --bind {directory} .{directory}
    for each in bin sbin lib lib64; do ln -s usr/$each $each; done
    ln -s /run var/run
    cp -L /etc/ld.so.cache /etc/os-release etc/
    cp -a /etc/alternatives etc/
    echo root:x:0:0::/root:/bin/sh >etc/passwd
    echo root:x:0: >etc/group
    echo 127.0.0.1 localhost node >etc/hosts
    touch etc/resolv.conf
    tr -d - </proc/sys/kernel/random/uuid >etc/machine-id
    for each in null:3 zero:5 full:7 random:8 urandom:9; do
        mknod -m 666 dev/${{each%:*}} c 1 ${{each#*:}}
    done
    mknod -m 666 dev/tty c 5 0
    ln -s null dev/kmsg
    ln -s null dev/console
    ln -s /proc/self/fd dev/fd
    ln -s pts/ptmx dev/ptmx
    mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
    mount -t proc proc proc
    mount --bind -o ro proc/sys proc/sys
    [ ! -e proc/sysrq-trigger ] || mount --bind dev/null proc/sysrq-trigger
    for each in {settings}; do
        file=$(mktemp -p run)
        echo ${{each#*=}} >$file
        mount --bind -o ro $file proc/sys/${{each%=*}}
    done
    mount -t sysfs -o ro sysfs sys
    {cgroups}
    hostname node
    ip link set lo up
    pivot_root . old
    cd /
    umount -l /old
    mount --make-rshared /
    mkdir -p /run/units /run/no-generators
    for each in sysinit basic multi-user; do
        printf '[Unit]\\nDefaultDependencies=no\\n' >/run/units/$each.target
    done
"""
_CGROUPS_FOR_RUNTIMES = f"""
    mount -t tmpfs -o mode=755 cgroups sys/fs/cgroup
    for each in {" ".join(_CONTROLLERS)}; do
        mkdir sys/fs/cgroup/$each
        mount -t cgroup -o $each cgroup sys/fs/cgroup/$each
    done
    mkdir sys/fs/cgroup/systemd sys/fs/cgroup/unified
    mount -t cgroup -o none,name=systemd cgroup sys/fs/cgroup/systemd
    mount -t cgroup2 cgroup2 sys/fs/cgroup/unified
"""
# Given the hierarchies of v1, systemd would add the missing ones, for the whole machine.
_ONLY_CGROUP_V2 = "mount -t cgroup2 cgroup2 sys/fs/cgroup"
_V2_AT_THE_TOP = Path("/sys/fs/cgroup/cgroup.controllers")
_BOOT = (
    "exec env -i container=test SYSTEMD_UNIT_PATH=/etc/systemd/system:/run/units "
    f"SYSTEMD_GENERATOR_PATH=/run/no-generators {shlex.join(_CONFINED)} {SYSTEMD} "
    "--unit=multi-user.target >/dev/null"
)


class Sandbox:
    """It has a simulated GPU."""

    def __init__(self, directory, namespaces, simulation):
        self.directory, self._namespaces, self.simulation = directory, namespaces, simulation
        self.path = namespaces.path
        folders = [f"{RUNTIMES}/debian/usr/{each}" for each in ("bin", "sbin")]
        self.environment = {
            "PATH": ":".join([*folders, f"{RUNTIMES}/conda/bin", "/usr/sbin", "/usr/bin"]),
            "HOME": "/root",
            "LANG": "C.UTF-8",
            "CKPTTUI_SIMULATION": str(simulation.directory),
        }

    def entering(self, *command):
        variables = (f"{name}={value}" for name, value in self.environment.items())
        return self._namespaces.entering([*_CONFINED, "env", "-i", *variables, *command])

    def attempt(self, *command, **options):
        return subprocess.run(self.entering(*command), capture_output=True, text=True, **options)

    def succeeds(self, *command):
        return self.attempt(*command).returncode == 0

    def run(self, *command, **options):
        done = self.attempt(*command, **options)
        assert done.returncode == 0, f"{command}:\n{done.stdout}\n{done.stderr}"
        return done.stdout

    def start(self, name, *command):
        """Starts a daemon. The end of its log is printed with the test's output."""
        variables = [f"{key}={value}" for key, value in self.environment.items()]
        with open(self.directory / f"{name}.log", "ab") as log:
            line = [*_CONFINED, "env", "-i", *variables, *command]
            self._namespaces.start(line, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def write(self, path, text):
        self.run("sh", "-ec", 'mkdir -p "$(dirname "$0")"; cat >"$0"', path, input=text)

    def attempt_ckpttui(self, *arguments):
        return self.attempt(sys.executable, "-m", "ckpttui", *arguments)

    def ckpttui(self, *arguments, code=0):
        done = self.attempt_ckpttui(*arguments)
        assert done.returncode == code and "Traceback" not in done.stderr, done.stderr
        return done

    def listed(self, title):
        """What `list --json` says of the stand-in with that title."""
        found = json.loads(self.ckpttui("list", "--json").stdout)["processes"]
        return next((each for each in found if each["command"] == title), {})

    def gpu_mounts(self):
        """What stands in for the mounts of NVIDIA's runtime, as (source, target, options).

        As on a real host, each container has device nodes of its own.
        """
        card = str(self.simulation.directory)
        return [
            *((each, each, ["rbind", "ro"]) for each in PROGRAMS),
            (card, card, ["rbind", "rw"]),
            ("tmpfs", f"{card}/dev", ["mode=1777"]),
        ]

    def server(self, title):
        """A container_server.py that is starting, or has started, under that title."""
        return Server(self.simulation.directory / "slots" / f"{title}.socket")

    def image(self, name, files=None):
        """Writes a root file system with a static shell and no C library, and returns its path."""
        applets = subprocess.check_output([BUSYBOX, "--list"], text=True).split()
        contents = {f"box/{each}": Path("busybox") for each in applets}
        contents |= {each: Path(f"usr/{each}") for each in ("bin", "lib", "lib64")}
        contents |= {"box/busybox": BUSYBOX.read_bytes(), **(files or {})}
        (path := self.directory / f"{name}.tar").write_bytes(archive(contents))
        return path


def oci_mounts(mounts):
    return [
        {"source": source, "destination": target, "options": options}
        | {"type": "tmpfs" if source == "tmpfs" else "bind"}
        for source, target, options in mounts
    ]


def archive(contents):
    """Each value is a file's bytes, or a symlink's target."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        for name, content in contents.items():
            entry = tarfile.TarInfo(name)
            entry.mode = 0o755
            if isinstance(content, Path):
                entry.type, entry.linkname, content = tarfile.SYMTYPE, str(content), b""
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return data.getvalue()


class Server:
    def __init__(self, path):
        self._path = path
        eventually(path.exists, timeout=120)

    def order(self, do, **details):
        with socket.socket(socket.AF_UNIX) as connection:
            eventually(lambda: connection.connect_ex(str(self._path)) == 0)
            connection.sendall(json.dumps({"do": do, **details}).encode() + b"\n")
            return json.loads(connection.makefile().readline())


@contextmanager
def sandbox(gpu_mib=256, systemd=False, most_memory=6 * GIB, for_criu=False):
    """For container runtimes or, with `systemd`, with that as its first process.

    `for_criu` leaves systemd's units the capability to give a loaded process its own clocks.
    """
    if not shutil.which("ip", path="/usr/sbin:/usr/bin"):
        lacking("needs iproute2")
    if systemd and not SYSTEMD.exists():
        lacking("needs systemd")
    if not (systemd or (RUNTIMES / "contents").exists()):
        lacking("needs container runtimes: run scripts/fetch-runtimes")
    with ExitStack() as cleanup:
        # On a disk, for images, and with a path that is short enough for a socket.
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        top = cleanup.enter_context(tempfile.TemporaryDirectory())
        cleanup.callback(_print_logs, directory)
        if only_v2 := _V2_AT_THE_TOP.exists():
            cgroups = [cleanup.enter_context(sibling_cgroup())]
            (cgroups[0] / "memory.max").write_text(str(most_memory))
        else:
            kinds = (*_CONTROLLERS, "name=systemd", "")
            cgroups = [cleanup.enter_context(child_cgroup(each)) for each in kinds]
            _limit(dict(zip(_CONTROLLERS, cgroups, strict=False)), most_memory)
        simulation = _simulate(directory, gpu_mib)
        setup = _SETUP.format(
            top=shlex.quote(top),
            directory=directory,
            programs=shlex.join(
                [str(ROOT), *PROGRAMS, *(str(x.resolve()) for x in ROOT.glob(".criu"))]
            ),
            settings=" ".join(f"{name}={value}" for name, value in _KERNEL_SETTINGS.items()),
            cgroups=_ONLY_CGROUP_V2 if systemd or only_v2 else _CGROUPS_FOR_RUNTIMES,
        )
        boot = _BOOT.replace("-sys_time,", "") if for_criu else _BOOT
        inside = cleanup.enter_context(Namespaces(setup, cgroups, *[boot] * systemd))
        assert not inside.path("/etc").samefile("/etc")
        if only_v2 and not systemd:
            inside.hand_on_controllers()
        made = Sandbox(directory, inside, simulation)
        eventually(lambda: not systemd or made.succeeds("systemctl", "is-system-running"))
        yield made


def _limit(cgroups, most_memory):
    for name in ("cpuset.cpus", "cpuset.mems"):
        (cgroups["cpuset"] / name).write_text((cgroups["cpuset"].parent / name).read_text())
    (cgroups["memory"] / "memory.limit_in_bytes").write_text(str(most_memory))
    (cgroups["pids"] / "pids.max").write_text("3000")


def _simulate(directory, gpu_mib):
    directory.chmod(0o755)
    for name in ("gpu", "disk"):
        (directory / name).mkdir()
    card = directory / "gpu"
    (card / IN_CONTAINERS).touch()
    simulation = Simulation.create(card, (fleet.simulated_gpu(0, gpu_mib * MIB, None),))
    (card / "slots").chmod(0o1777)
    # The ledger is where a real host has it, so a container has it only if it mounts that.
    (card / "ledger").rmdir()
    os.symlink("/run/lock", card / "ledger")
    return simulation


def _print_logs(directory):
    for log in directory.glob("*.log"):
        print(log.name, *log.read_text(errors="replace").splitlines()[-8:], sep="\n  ")
