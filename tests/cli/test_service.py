"""The unit that `ckpttui service` prints, under a real systemd in namespaces of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from daemon_namespaces import Namespaces, child_cgroup
from helpers import ROOT, cli, copy_package, eventually, lacking

from ckpttui.demo import fleet
from ckpttui.support.text import MIB

UNIT = "ckpttui-share.service"
SYSTEMD = Path("/lib/systemd/systemd")
# This systemd can change nothing outside the temporary directory, and sees only our units.
SETUP = """
    mount --bind {temporary} {temporary}
    mount -t tmpfs tmpfs /run
    mount -t tmpfs tmpfs /dev
    mknod -m 666 /dev/null c 1 3
    mknod -m 666 /dev/urandom c 1 9
    ln -s null /dev/console
    mount -t sysfs -o ro sysfs /sys
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    mount --bind -o ro /proc/sys /proc/sys
    mount -o remount,bind,ro /
    mkdir /run/no-generators
"""
BOOT = """exec env -i container=test SYSTEMD_UNIT_PATH={units} \
    SYSTEMD_GENERATOR_PATH=/run/no-generators \
    setpriv --pdeathsig=keep --bounding-set=-sys_module,-sys_time,-sys_boot \
    {systemd} --unit=multi-user.target >/dev/null"""


class Systemd:
    def __init__(self, directory, rig):
        self._rig, self._units, self._output = rig, directory / "units", directory / "output"
        (self._units / f"{UNIT}.d").mkdir(parents=True)
        for target in ("sysinit", "basic", "multi-user"):
            (self._units / f"{target}.target").write_text("[Unit]\nDefaultDependencies=no\n")
        (self._units / f"{UNIT}.d" / "test.conf").write_text(
            f"[Service]\nStandardOutput=append:{self._output}\nRestartSec=0.1\n"
            f"Environment=XDG_STATE_HOME={directory}\n"
        )
        self._output.touch()
        cgroup = rig.cleanup.enter_context(child_cgroup(""))
        setup = SETUP.format(temporary=tempfile.gettempdir())
        boot = BOOT.format(units=self._units, systemd=SYSTEMD)
        self.inside = rig.cleanup.enter_context(Namespaces(setup, [cgroup], boot))
        eventually(lambda: self.inside.run(["systemctl", "is-system-running"]).returncode == 0)

    def __call__(self, *arguments):
        done = self.inside.run(["systemctl", *arguments])
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def install(self, unit):
        (self._units / UNIT).write_text(unit)
        self("daemon-reload")

    def said(self):
        return self._output.read_text()

    @property
    def main_pid(self):
        return int(self("show", "--property=MainPID", "--value", UNIT))

    def start_stand_in(self, title):
        wrapper = self.inside.entering([])
        child = fleet.start_stand_in(self._rig.simulation, title, 16 * MIB, wrapper=wrapper)
        return self._rig.cleanup.enter_context(child)

    def listed(self, job):
        done = self.inside.run([sys.executable, "-m", "ckpttui", "list", "--json"])
        return next(x for x in json.loads(done.stdout)["processes"] if x["pid"] == job.pid)


@pytest.fixture
def systemd(namespaces, helper_built, rig, tmp_path):
    if not SYSTEMD.exists():
        lacking("needs systemd")
    running = Systemd(tmp_path, rig)
    yield running
    print(running.said())


def install_a_copy(directory):
    """An installation that Python does not find by itself."""
    shutil.rmtree(directory, ignore_errors=True)
    copy_package(directory)


def test_a_restart_an_upgrade_and_a_kill_wake_nobody_and_lose_nobody(systemd, tmp_path):
    copy = tmp_path / "the 100% $copy"
    install_a_copy(copy)
    printing = [sys.executable, "-m", "ckpttui", "service", "--match", "kernel", "--idle", "0.5s"]
    unit = subprocess.run(printing, cwd=copy, capture_output=True, text=True, check=True).stdout
    assert "the 100%% $copy" in unit
    systemd.install(unit)
    job = systemd.start_stand_in("kernel")
    systemd("start", UNIT)
    eventually(lambda: systemd.listed(job)["sharing"] == "asleep")
    steps = job.order("report")["steps"]

    def upgrade():
        install_a_copy(copy)
        systemd("restart", UNIT)

    def send(number):
        return lambda: systemd("kill", "--kill-who=main", f"--signal={number}", UNIT)

    for end in (upgrade, send(signal.SIGKILL)):
        before = systemd.main_pid
        end()
        eventually(lambda old=before: systemd.main_pid not in (0, old))
        eventually(lambda: systemd.listed(job)["sharing"] == "asleep")
        assert job.order("report")["steps"] == steps
    assert job.order("verify")


def test_a_stop_wakes_the_sleepers_even_straight_after_a_restart(systemd):
    systemd.install(cli("service", "--all", "--idle", "0.5s").stdout)
    job = systemd.start_stand_in("kernel")
    systemd("start", UNIT)
    eventually(lambda: systemd.listed(job)["sharing"] == "asleep")
    systemd.inside.run(["sh", "-c", f"systemctl restart {UNIT}; systemctl stop {UNIT}"])
    assert systemd.main_pid == 0 and systemd.listed(job)["state"] == "running"
    assert job.order("verify")


def test_a_thaw_outlives_its_sharer(systemd):
    systemd.install(cli("service", "--all", "--idle", "0.5s").stdout)
    job = systemd.start_stand_in("kernel")
    systemd("start", UNIT)
    eventually(lambda: systemd.listed(job)["sharing"] == "asleep")
    job.order("pause restore")
    job.order("work", percent=50)
    eventually(lambda: systemd.listed(job)["step"] == "restore")
    before = systemd.main_pid
    systemd("kill", "--kill-who=main", "--signal=KILL", UNIT)
    eventually(lambda: systemd.main_pid not in (0, before))
    assert systemd.listed(job)["step"] == "restore"
    job.order("continue restore")
    assert job.order("verify")


def test_systemd_reads_every_word_back_as_it_was_given(systemd, tmp_path):
    words = ["--match", ";", "--match", "a b\"c'\\\\ %n $HOME ${HOME} é\nExecStartPre=/bin/false"]
    config = tmp_path / "my config.toml"
    config.write_text("boost = true\n")
    unit = cli("--config", config.name, "service", "--no-boost", *words, cwd=tmp_path).stdout
    systemd.install(unit)
    systemd("start", UNIT)
    command = systemd.inside.path(f"/proc/{systemd.main_pid}/cmdline")
    eventually(lambda: "--no-boost" in command.read_text())
    options = ["--config", str(config), "--no-boost", "share"]
    assert command.read_text().split("\0")[3:-1] == [*options, *words]


def test_systemd_analyze_finds_no_fault(rig, tmp_path):
    if not shutil.which("systemd-analyze"):
        lacking("needs systemd")
    (unit := tmp_path / UNIT).write_text(cli("service", "--all").stdout)
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr


def test_the_users_own_config_is_named_and_a_warning_says_if_it_is_not_roots(rig, root):
    config = Path(os.environ["XDG_CONFIG_HOME"]) / "ckpttui" / "config.toml"
    config.parent.mkdir()
    config.write_text('[share]\nmatch = "ipykernel"\n')
    os.chown(config, 54321, -1)
    done = cli("service")
    assert f"--config {config} share" in done.stdout and "is not root's" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Say which processes to share"),
        (["4121"], "takes no pids"),
        (["--all", "--keep-asleep"], "restart the service"),
        (["--all", "--load", "."], "needs --install"),
        (["--all", "--turn", "soon"], "not a duration"),
        (["--all", "--no-such-option"], "No such option"),
        (["--all", "--no-guard"], "cannot run with"),
        (["--all", "--config", "/no/such.toml"], "/no/such.toml"),
        (["--all", "--after-thaw", "scripts/run"], "Give its full path"),
    ],
)
def test_no_unit_is_printed_that_would_not_start(rig, arguments, cause):
    done = cli("service", *arguments, code=2, cwd=ROOT)
    assert cause in done.stderr and not done.stdout
