"""What goes wrong around one process must not hold up the others, or lose anybody."""

import os
import re
import signal
import subprocess
import sys
import termios

import psutil
import pytest
from confinement import OWNER, becoming, start_as_owner
from helpers import ROOT, cli, command, customised, eventually, in_background, listed, state
from sharers import asleep, sharing, two_that_do_not_fit

from ckpttui.host import procfs
from ckpttui.support.spawn import python_module

pytestmark = pytest.mark.usefixtures("helper_built")

# The step waits until the process gets SIGUSR1.
SLOW_STEP = """
import signal, threading
from ckpttui.demo.context import Context
go, take = threading.Event(), Context.take
signal.signal(signal.SIGUSR1, lambda *_: go.set())
Context.take = lambda self, step, *rest: (step != "{}" or go.wait()) and take(self, step, *rest)
"""


@pytest.fixture
def rig(make_rig):
    return make_rig(mib=64)


def slow_at(rig, step, mib=8):
    return rig.start(mib, "slow", wrapper=customised(SLOW_STEP.format(step)))


def await_step(job, step):
    eventually(lambda: step in job.order("report")["steps"])


def finish_step(job):
    os.kill(job.pid, signal.SIGCONT)
    os.kill(job.pid, signal.SIGUSR1)
    job.order("report")  # only the main thread runs the handler


@pytest.mark.parametrize("step", ["checkpoint", "restore"])
def test_one_that_is_stopped_in_mid_step_delays_nobody(rig, step):
    stuck, other = slow_at(rig, step), asleep(rig.start())
    with sharing("--all", "--idle", "0.5s") as sharer:
        if step == "restore":
            sharer.await_status("asleep", stuck.pid)
            stuck.order("time events")
        await_step(stuck, step)
        os.kill(stuck.pid, signal.SIGSTOP)
        assert other.order("verify")
        assert sharer.stop() == 0
    finish_step(stuck)
    assert stuck.order("verify")


def test_a_slow_hook_delays_only_its_own_process(rig, tmp_path):
    slow, other = rig.start(title="slow"), asleep(rig.start(title="other"))
    os.mkfifo(pipe := tmp_path / "pipe")
    with sharing("--all", "--idle", "0.2s", "--before-freeze", f"head -n1 {pipe}") as sharer:
        with pipe.open("w") as hook_input:  # it opens once the hook runs
            assert other.order("verify") and state(slow.pid) == "running"
            hook_input.write("drained\n")
        sharer.await_status("asleep", slow.pid)
        assert "head: drained" in sharer.said()


def test_a_terminal_that_takes_no_output_delays_nobody(rig):
    first, second = two_that_do_not_fit(rig)
    ours, theirs = os.openpty()
    line = command("share", "--all", "--before-freeze", "echo draining")
    with subprocess.Popen(line, stdout=theirs, stderr=theirs) as sharer:
        try:
            os.read(ours, 1)
            termios.tcflow(theirs, termios.TCOOFF)  # as Ctrl-S does
            assert first.order("verify") and second.order("verify") and first.order("verify")
        finally:
            sharer.kill()
            os.close(ours), os.close(theirs)


def test_nobody_is_evicted_for_a_thaw_that_is_known_to_fail(rig, disk):
    broken = asleep(rig.start(36), disk=str(disk))
    (fd,) = (fd for fd, path in procfs.open_files(broken.pid).items() if str(disk) in path)
    os.truncate(f"/proc/{broken.pid}/fd/{fd}", 4096)
    holder = rig.start(36)
    with sharing("--all") as sharer:
        broken.order("time events")
        eventually(lambda: sharer.said().count("its image on disk cannot be read") >= 2)
        eventually(lambda: "cannot be read" in listed(broken.pid)["waiting_for"])
    assert not holder.order("report")["steps"]


@pytest.mark.parametrize("step", ["lock", "checkpoint", "restore"])
def test_it_finishes_after_its_own_killed_worker(rig, step):
    job = slow_at(rig, step)
    with sharing("--all", "--idle", "0.5s") as sharer:
        if step == "restore":
            sharer.await_status("asleep", job.pid)
            job.order("time events")
        await_step(job, step)
        os.kill(rig.seen(job).ledger.record.runner.pid, signal.SIGKILL)
        finish_step(job)
        if step == "checkpoint":
            eventually(lambda: (seen := rig.seen(job)).is_asleep and not seen.ledger.record.runner)
            assert not listed(job.pid)["frozen_bytes_estimated"]
        assert job.order("verify")


def test_it_rewrites_the_files_that_vanish(rig):
    job = rig.start()
    with sharing("--all", "--idle", "0.2s") as sharer:
        sharer.await_status("asleep", job.pid)
        for path in rig.host.ledger.directory.iterdir():
            path.unlink(missing_ok=True)
        eventually(lambda: (seen := rig.seen(job)).is_asleep and seen.sharing)
        assert listed(job.pid)["note"].startswith("share: idle") and job.order("verify")


BECOME_CAT = (
    "import os, signal; signal.signal(signal.SIGUSR1, lambda *_: os.execvp('cat', ['cat']))"
)


def test_it_tells_of_a_sleeper_that_dies_or_becomes_another_program(rig):
    dying, changing = asleep(rig.start()), asleep(rig.start(wrapper=customised(BECOME_CAT)))
    with sharing("--all") as sharer:
        sharer.await_status("asleep", dying.pid, changing.pid)
        dying.close()
        os.kill(changing.pid, signal.SIGUSR1)
        # It has its new name in the log if the sharer looked during the exec.
        told = rf"{changing.pid} \(.*\) has become another program"
        eventually(lambda: re.search(told, sharer.said()))
        assert f"{dying.pid} (stand-in) died while frozen" in sharer.said()
        assert sharer.stop() == 0 and "stays frozen" not in sharer.said()
    changing.close()
    assert f"{changing.pid} died" not in cli("list").stderr


RETITLE = """
import signal, setproctitle, ckpttui.demo.standin
ckpttui.demo.standin._retitle = setproctitle.setproctitle
signal.signal(signal.SIGUSR1, lambda *_: setproctitle.setproctitle("VLLM::EngineCore"))
"""


def test_a_member_that_overwrites_its_command_line_stays_one_even_across_a_restart(rig):
    job = rig.start(title="serve model-a", wrapper=customised(RETITLE))
    with sharing("--match", "model-a") as sharer:
        sharer.await_status("awake", job.pid)
        os.kill(job.pid, signal.SIGUSR1)
        # During an attach any thread may get the signal, but only the main one runs its handler.
        job.order("report")
        eventually(lambda: "VLLM" in listed(job.pid)["command"])
        cli("freeze", job.pid, "--wake")
        sharer.await_status("asleep", job.pid)
        assert job.order("verify")
    with sharing("--match", "model-a", "--idle", "0.2s") as sharer:
        sharer.await_status("asleep", job.pid)


# Everything is loaded first, since that user may not be able to read it.
USERS_SHARER = f"""
import ckpttui.monitor.wiring, ckpttui.settings.config, ckpttui.share.sharer, logging.handlers
from ckpttui.model import Route, Selection
from ckpttui.share.settings import Settings, SettingsSource
host, config = ckpttui.monitor.wiring.open_host(), ckpttui.settings.config.Config()
{becoming(OWNER)}
say = lambda line: print(line, flush=True)
settings = SettingsSource(None, lambda: Settings(Selection(all=True), config))
ckpttui.share.sharer.Sharer(settings, host, Route.AUTO, say).run()
"""


def test_roots_sharer_starts_beside_a_users_own_and_takes_over(rig, root):
    job = start_as_owner(rig)
    with subprocess.Popen([sys.executable, "-c", USERS_SHARER], stdout=subprocess.PIPE) as theirs:
        try:
            eventually(lambda: rig.seen(job).sharing)
            with sharing("--all", "--idle", "0.2s") as sharer:
                sharer.await_status("asleep", job.pid)
                assert any(b"another sharer has it" in line for line in theirs.stdout)
                assert job.order("verify")
        finally:
            theirs.kill()


def test_a_stop_leaves_one_process_for_all_that_do_not_fit(rig):
    sleepers = [asleep(rig.start(36)) for _ in range(3)]
    hog = rig.start(36, "hog")
    with sharing("--match", "stand-in") as sharer:
        sharer.await_status("asleep", *(each.pid for each in sleepers))
        assert sharer.stop() == 0
    (waker,) = {rig.seen(each).ledger.wake.owner for each in sleepers}
    assert cli("list").stdout.count("thaw queued") == 3
    cli("thaw", "--cancel", (cancelled := sleepers.pop()).pid)
    hog.close()
    while sleepers:
        woken = eventually(lambda: [x for x in sleepers if x.order("report")["state"] == "running"])
        sleepers.remove(woken[0])
        woken[0].close()
    eventually(lambda: not procfs.is_alive(waker))
    assert state(cancelled.pid) == "checkpointed"


UPGRADED = """
import os, pynvml
from ckpttui.demo.gpu import SimulatedNvml
def start(self):
    if os.path.exists("{}"):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
SimulatedNvml.nvmlInit = start
"""


def test_sleepers_wake_and_nobody_else_sleeps_once_nvml_fails_in_new_processes(
    make_rig, tmp_path, monkeypatch
):
    rig, upgraded = make_rig(), tmp_path / "upgraded"
    *sleepers, last = [asleep(rig.start()) for _ in range(5)]
    (tmp_path / "sitecustomize.py").write_text(UPGRADED.format(upgraded))
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT}", prepend=os.pathsep)
    with sharing("--all", "--idle", "1s", "--keep-asleep") as sharer:
        sharer.await_status("asleep", *(each.pid for each in sleepers))
        workers = eventually(psutil.Process(sharer.process.pid).children)
        upgraded.touch()
        for worker in workers:
            worker.kill()
        assert all(each.order("verify") for each in sleepers)
        assert "NVML fails in new processes" in sharer.said()
        eventually(lambda: (rig.seen(sleepers[0]).activity.gpu_idle_seconds or 0) > 4)
        assert "Froze" not in sharer.said() and sharer.stop() == 0
    assert last.order("report")["state"] == "running"


def test_what_a_stopped_sharer_last_said_of_a_wait_is_not_passed_on(rig):
    sleeper, holder = two_that_do_not_fit(rig)
    holder.order("work", percent=90)
    with sharing("--all", "--turn", "1h", "--quiet", "1h") as sharer:
        in_background(sleeper.order, "verify")
        eventually(lambda: (shared := rig.seen(sleeper).sharing) and shared.waits_for)
        sharer.process.send_signal(signal.SIGSTOP)
        eventually(lambda: rig.seen(sleeper).sharing.sharer_is_stopped)
        assert sharer.of(sleeper.pid).waits_for and not rig.seen(sleeper).sharing.waits_for


def test_a_worker_whose_sharer_stops_while_it_starts_ends_quietly(rig):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(python_module("ckpttui.worker.pool"), **pipes) as worker:
        worker.stdin.close()
        worker.stdout.close()
        assert (worker.stderr.read(), worker.wait()) == (b"", 0)
