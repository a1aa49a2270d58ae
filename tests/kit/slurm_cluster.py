"""Debian's slurmctld, slurmd and munged, in namespaces that have only a loopback interface.

Each of the two nodes has two simulated GPUs. n1 tracks jobs with cgroups, so that a suspend uses
the freezer and --mem is enforced. n2 tracks them by parentage, and suspends them with signals.
"""

import json
import select
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import helpers
from daemon_namespaces import Namespaces, child_cgroup
from helpers import ROOT, lacking, write_entry_point

from ckpttui.demo import fleet
from ckpttui.demo.gpu import Simulation
from ckpttui.slurm import node_state
from ckpttui.support.text import MIB

SLURM = ROOT / ".slurm"
NODES, GPU_MIB = ("n1", "n2"), 512
CONTROLLERS = ("memory", "freezer")

CONFIG = """\
ClusterName=test
SlurmctldHost=controller(127.0.0.2)
SlurmUser=root
AuthInfo=socket=/run/munge.socket,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/%n/spool
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/%n/slurmd.log
SlurmdPidFile=/run/slurmd-%n.pid
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
DebugFlags=NO_CONF_HASH
MailProg=/bin/true
MpiDefault=none
ReturnToService=2
ProctrackType=proctrack/{proctrack}
TaskPlugin=task/{task}
DefMemPerNode=2000
NodeName=n1 NodeAddr=127.0.0.2 Port=7001 CPUs=2 RealMemory=20000 Gres=gpu:2,shard:6
NodeName=n2 NodeAddr=127.0.0.2 Port=7002 CPUs=2 RealMemory=20000 Gres=gpu:2,shard:6
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
GresTypes=gpu,shard
Prolog={directory}/prolog
Epilog={directory}/epilog
PrologFlags=Alloc,DeferBatch
PartitionName=long Nodes=ALL PriorityTier=1 OverSubscribe=FORCE:2 Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2 OverSubscribe=FORCE:2
"""
# The last line is the one in docs/slurm.md.
HOOK = """\
#!/bin/sh
export CKPTTUI_SIMULATION={directory}/$SLURMD_NODENAME/gpu XDG_STATE_HOME={directory}
export XDG_CONFIG_HOME={directory} PATH={directory}/hooks-bin:{directory}/bin:/usr/bin:/bin
exec >>{directory}/hooks.log 2>&1
ckpttui slurm {name} || ckpttui slurm {name}
"""
# With this, a test can stop a hook just before one of scontrol's commands, make that fail, or
# add to the settings that it prints.
SCONTROL = """\
#!/bin/sh
while [ -e {directory}/hold-$1 ]; do touch {directory}/reached-$1; sleep 0.05; done
[ ! -e {directory}/fail-$1 ] || {{ touch {directory}/reached-$1; exit 1; }}
[ "$*" != "show config" ] || cat {directory}/more-settings 2>/dev/null
exec /usr/bin/scontrol "$@"
"""


def eventually(condition):
    """Most conditions here start a program, so they are not tried as often as elsewhere."""
    return helpers.eventually(lambda: condition() or time.sleep(0.1))


@contextmanager
def running_cluster():
    if not SLURM.exists():
        lacking("needs Slurm from scripts/fetch-slurm")
    with ExitStack() as cleanup:
        # This is on a disk, for the images, and short enough for a socket's name.
        directory = cleanup.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))
        yield Cluster(Path(directory), cleanup)


class Task:
    """One stand-in of a job."""

    def __init__(self, connection, cluster, mib):
        connection.settimeout(25)
        self._file = connection.makefile("rw")
        connection.close()
        greeting = json.loads(self._file.readline())
        self.node, self.gpu = greeting["node"], greeting["gpu"]
        self.found_gpu_empty = greeting["free"][self.gpu] == GPU_MIB * MIB
        self._simulation = cluster.simulations[self.node]
        spec = {"directory": str(self._simulation.directory), "title": "task", "size": mib * MIB}
        spec |= {"gpu": self.gpu, "counter": False, "tidy": False, "progress": "context"}
        self.pid = self._exchange(spec)["pid"]

    @property
    def holds_gpu(self):
        """This can be asked while the process is suspended."""
        return any(x.pid == self.pid and x.held_bytes for x in self._simulation.slots())

    @property
    def is_being_locked(self):
        files = (self._simulation.directory / "ledger").glob(f"ckpttui-{self.pid}-*.json")
        return any(json.loads(each.read_text())["record"]["step"] == "lock" for each in files)

    def order(self, do, **details):
        return self._exchange({"do": do, **details})

    def end(self):
        with suppress(OSError):
            self._file.close()

    def _exchange(self, message):
        print(json.dumps(message), file=self._file, flush=True)
        return json.loads(self._file.readline())


class Job:
    def __init__(self, cluster, listener, number):
        self._cluster, self._listener, self.id, self.tasks = cluster, listener, number, []

    def started(self, mib=16, tasks=1):
        """Waits until its tasks hold their GPU memory."""
        for _ in range(tasks):
            self.tasks.append(Task(self._listener.accept()[0], self._cluster, mib))
        self.tasks.sort(key=lambda task: task.node)
        self.task = self.tasks[0]
        return self

    @property
    def has_started(self):
        return bool(self.tasks or select.select([self._listener], [], [], 0)[0])

    def field(self, name):
        options = ("--noheader", "--states=all", f"--jobs={self.id}", f"--Format={name}:500")
        return self._cluster.run("squeue", *options).strip()

    def update(self, setting):
        self._cluster.run("scontrol", "update", f"JobId={self.id}", setting)

    def goes_on(self):
        """Waits until it runs again, and tells whether each task has its GPU memory as it was."""
        eventually(lambda: all(task.holds_gpu for task in self.tasks))
        return all(task.order("verify") for task in self.tasks) and self.state == "RUNNING"

    def was_requeued(self):
        eventually(lambda: self.field("RestartCnt") != "0" and self.state == "PENDING")
        return not self.has_started

    @property
    def state(self):
        return self.field("State")

    def await_state(self, state):
        eventually(lambda: self.state == state)

    def end(self):
        for task in self.tasks:
            task.end()

    def cancel(self):
        self._cluster.run("scancel", self.id)


class Cluster:
    def __init__(self, directory, cleanup: ExitStack):
        self.directory, self._cleanup, self._submitted = directory, cleanup, 0
        self.simulations, self._daemons = {}, {}
        self._write_files()
        cgroups = [cleanup.enter_context(child_cgroup(each)) for each in CONTROLLERS]
        self._environment = {"SLURM_CONF": str(directory / "n2" / "slurm.conf")}
        self._environment["PATH"] = f"{directory}/bin:/usr/sbin:/usr/bin"
        self._inside = cleanup.enter_context(Namespaces(self._setup(), cgroups))
        files = (f"--{kind}-file=/run/munge.{kind}" for kind in ("key", "pid", "seed"))
        self._start("munged", "munged", "-F", "--force", "--socket=/run/munge.socket", *files)
        eventually(lambda: self._inside.path("/run/munge.socket").exists())
        self._start("slurmctld", "slurmctld", "-D", "-i")
        for node in NODES:
            self.start_slurmd(node)
        self.await_idle()

    def _write_files(self):
        directory = self.directory
        directory.chmod(0o755)
        for name in ("state", "bin", "hooks-bin", "ckpttui", "images"):
            (directory / name).mkdir()
        write_entry_point(directory / "bin" / "ckpttui")
        (directory / "ckpttui/config.toml").write_text(f'spill_directory = "{directory}/images"')
        for name, text in {"prolog": HOOK, "epilog": HOOK, "hooks-bin/scontrol": SCONTROL}.items():
            (directory / name).write_text(text.format(directory=directory, name=name))
            (directory / name).chmod(0o755)
        for node, plugins in zip(NODES, (("cgroup", "cgroup"), ("linuxproc", "none")), strict=True):
            home = directory / node
            (home / "gpu").mkdir(parents=True)
            cards = tuple(fleet.simulated_gpu(n, GPU_MIB * MIB, None) for n in range(2))
            self.simulations[node] = Simulation.create(home / "gpu", cards, "580.178.04")
            (home / "gpu").chmod(0o755)
            for shared in ("slots", "ledger"):
                (home / "gpu" / shared).chmod(0o1777)
            config = CONFIG.format(directory=directory, proctrack=plugins[0], task=plugins[1])
            (home / "slurm.conf").write_text(config)
            (home / "gres.conf").write_text("Name=gpu File=/run/nvidia[0-1]\nName=shard Count=6\n")
            (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nConstrainRAMSpace=yes\n")

    def _setup(self):
        hosts = self.directory / "hosts"
        hosts.write_text("127.0.0.1 localhost\n127.0.0.2 controller n1 n2\n")
        return f"""
            mount -t overlay -o lowerdir={shlex.quote(str(SLURM))}/usr:/usr overlay /usr
            mount -t tmpfs tmpfs /run
            mount -t tmpfs tmpfs /sys/fs/cgroup
            for controller in {" ".join(CONTROLLERS)}; do
                mkdir /sys/fs/cgroup/$controller
                mount -t cgroup -o $controller cgroup /sys/fs/cgroup/$controller
            done
            mount --bind {hosts} /etc/hosts
            echo controller >/proc/sys/kernel/hostname
            ip link set lo up
            ip address add 127.0.0.2/8 dev lo
            mknod /run/nvidia0 c 1 3
            mknod /run/nvidia1 c 1 5
            mungekey --create --keyfile=/run/munge.key
        """

    def _start(self, name, *command, **variables):
        quiet = subprocess.DEVNULL
        self._daemons[name] = self._inside.start(
            command, env=self._environment | variables, stdout=quiet, stderr=quiet
        )

    def start_slurmd(self, node):
        config = str(self.directory / node / "slurm.conf")
        self._start(node, "slurmd", "-D", "-N", node, SLURM_CONF=config)

    def stop(self, daemon, number):
        self._inside.signal(self._daemons[daemon], number)
        self._daemons[daemon].wait()

    def start_outside_slurm(self, node, mib):
        """A stand-in on the node's first GPU that belongs to no job."""
        simulation, wrapper = self.simulations[node], self._inside.entering([])
        return fleet.start_stand_in(simulation, "outsider", mib * MIB, wrapper=wrapper)

    @contextmanager
    def scontrol(self, how, command):
        """`how` is "hold" or "fail". Yields a function that waits until a hook has got there."""
        switch, reached = (self.directory / f"{each}-{command}" for each in (how, "reached"))
        reached.unlink(missing_ok=True)
        switch.touch()
        try:
            yield lambda: eventually(reached.exists)
        finally:
            switch.unlink()

    def try_to_run(self, *command, **variables):
        return self._inside.run(command, env=self._environment | variables)

    def run(self, *command, code=0, **variables):
        done = self.try_to_run(*command, **variables)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == code, f"exit {done.returncode}:\n{done.stdout}\n{done.stderr}"
        return done.stdout

    def ckpttui(self, node, *arguments, code=0):
        return self.run("ckpttui", *arguments, code=code, **self._variables_on(node))

    def screen(self, node):
        """The command that opens the screen on a node."""
        variables = (f"{name}={value}" for name, value in self._variables_on(node).items())
        return self._inside.entering(["env", "-uCOLUMNS", "-uLINES", *variables, "ckpttui"])

    def _variables_on(self, node):
        variables = self._environment | {"SLURMD_NODENAME": node}
        variables |= dict.fromkeys(("XDG_STATE_HOME", "XDG_CONFIG_HOME"), str(self.directory))
        variables["CKPTTUI_SIMULATION"] = str(self.simulations[node].directory)
        variables["PATH"] = f"{self.directory}/hooks-bin:{self._environment['PATH']}"
        return variables

    def listed(self, task):
        processes = json.loads(self.ckpttui(task.node, "list", "--json"))["processes"]
        return next(each for each in processes if each["pid"] == task.pid)

    def processes(self, *words):
        return self._inside.processes(*words)

    def submit(self, partition, nodes, *options, script="{task}"):
        """A long job asks for two of a GPU's three shards, and an urgent one for the third."""
        self._submitted += 1
        address = self.directory / f"job-{self._submitted}"
        listener = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(address))
        listener.listen()
        listener.settimeout(25)
        task = shlex.join([sys.executable, str(Path(__file__).with_name("slurm_job.py"))])
        number = self.run(
            *("sbatch", "--parsable", f"--partition={partition}", f"--nodelist={nodes}"),
            *(f"--gres=shard:{2 if partition == 'long' else 1}", "--chdir", self.directory),
            *options,
            f"--wrap={script.format(task=f'{task} {address}')}",
        )
        return Job(self, listener, number.strip())

    def node_states(self):
        return self.try_to_run("sinfo", "-hNp", "long", "-o%T").stdout.split()

    def await_idle(self):
        eventually(lambda: self.node_states() == ["idle"] * len(NODES))

    def log(self):
        return "".join(each.read_text() for each in self._log_files())

    def _log_files(self):
        return sorted(self.directory.glob("**/*.log"))

    def clear(self):
        """Ends every job, and waits until the hooks have nothing left to undo."""
        self.run("scancel", "--user=root", "--quiet")
        for node, state in zip(NODES, self.node_states(), strict=True):
            if state.startswith("drain"):
                self.run("scontrol", "update", f"NodeName={node}", "State=RESUME")
        self.await_idle()
        for simulation in self.simulations.values():
            store = simulation.host().ledger.store
            eventually(lambda x=store: not any(y.content.displaced for y in node_state.read_all(x)))
        for each in self._log_files():
            each.write_text("")
