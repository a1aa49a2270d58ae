"""ckpttui in place of cuda-checkpoint, with CRIU as the caller."""

import os
import shlex
import shutil
import signal
import subprocess
from contextlib import ExitStack

import criu_plugin as criu
import psutil
import pytest
from helpers import by_another_tool, cli, command, eventually, state

from ckpttui.host import procfs
from ckpttui.host.discovery import target_of
from ckpttui.support import log


@pytest.fixture(autouse=True)
def tool(as_cuda_checkpoint, monkeypatch):
    monkeypatch.setenv("PATH", f"{as_cuda_checkpoint.parent}:{os.defpath}")
    return as_cuda_checkpoint


def forget_everything(rig):
    """A process that CRIU has restored is a new one to the ledger."""
    for record in rig.host.ledger.directory.glob("*.json"):
        record.unlink()


def test_a_dump_and_a_restore_of_a_tree(rig, may_ptrace):
    jobs = [rig.start(), rig.start()]
    pids = [job.pid for job in jobs]
    assert criu.is_enabled() and criu.restore_tid(os.getpid()) is None
    with ExitStack() as dump:
        for pid in pids:
            assert criu.pause(pid) == "running"
            dump.enter_context(criu.seized(pid))
        for pid in pids:
            criu.checkpoint(pid)
    assert list(map(state, pids)) == ["checkpointed"] * 2
    forget_everything(rig)
    with criu.seized(pids[0]), criu.seized(pids[1]):
        for pid in pids:
            criu.resume(pid)
    for job in jobs:
        assert job.order("verify")
        assert job.order("report")["steps"] == ["lock", "checkpoint", "restore", "unlock"]


def test_a_dump_that_leaves_a_boosted_process_running(rig, helper_built):
    job = rig.start()
    cli("prepare", job.pid)
    eventually(lambda: "ckpttui-boost" not in procfs.thread_names(job.pid).values())
    criu.pause(job.pid)
    with criu.seized(job.pid):
        criu.checkpoint(job.pid)
        criu.resume(job.pid)
    assert job.order("verify")


def test_criu_learns_of_a_state_that_the_process_was_in_already(rig):
    job = rig.start()
    for step, expected in (("lock", "locked"), ("checkpoint", "checkpointed")):
        by_another_tool(job.pid, step)
        assert criu.pause(job.pid) == expected


def test_criu_accepts_a_wrapper_that_runs_ckpttui_under_its_own_name(tool):
    tool.write_text(f'#!/bin/sh\nexec {shlex.join(command())} "$@"\n')
    assert criu.is_enabled()


def test_only_the_service_thread_stands_for_its_process_in_an_action(rig):
    job = rig.start()
    service = target_of(job.pid).service.tid
    (other,) = set(procfs.thread_names(job.pid)) - {job.pid, service}
    code, said = criu.call("--action", "lock", "--pid", other)
    assert code == 1 and f"thread of {job.pid}" in said
    criu.act("lock", service)
    assert state(job.pid) == "locked"


@pytest.mark.parametrize(
    ("kernel_seconds", "timeout", "steps"), [(3, 60_000, ["lock", "unlock"]), (600, 3000, ["lock"])]
)
def test_the_unlock_after_a_slow_locks_client_was_killed(rig, kernel_seconds, timeout, steps):
    job = rig.start()
    job.order("kernel", seconds=kernel_seconds)
    with criu.start("--action", "lock", "--pid", job.pid, "--timeout", timeout) as client:
        eventually(lambda: job.order("report")["steps"])
        client.kill()
    criu.act("unlock", job.pid)
    assert state(job.pid) == "running" and job.order("report")["steps"] == steps


def test_an_unlock_of_a_process_that_nobody_locked_fails(rig):
    code, said = criu.call("--action", "unlock", "--pid", rig.start().pid)
    assert code == 1 and "is running" in said


def test_a_question_waits_for_a_step_to_end(rig):
    job = rig.start()
    job.order("kernel", seconds=3)
    with criu.start("--action", "lock", "--pid", job.pid):
        eventually(lambda: job.order("report")["steps"])
        assert criu.call("--get-state", "--pid", job.pid) == (0, "locked\n")


@pytest.fixture
def crowded_out(make_rig):
    rig = make_rig(mib=40)
    frozen = rig.start(12)
    by_another_tool(frozen.pid, "lock", "checkpoint")
    return frozen, rig.start(32)


def test_a_refusal_gives_criu_the_cause_and_the_log_all_of_it(crowded_out):
    frozen, holder = crowded_out
    code, said = criu.call("--action", "restore", "--pid", frozen.pid)
    assert code == 1 and "8 MiB free" in said
    assert str(holder.pid) in log.path().read_text()


def has_waited_for(client, job):
    """A wait shows as repeated questions to the process."""
    before = job.order("report")["queries"]
    eventually(lambda: client.poll() is not None or job.order("report")["queries"] > before + 4)
    return client.poll() is None


@pytest.mark.parametrize("flags", [["--wait"], []])
def test_a_restore_waits_for_room(crowded_out, flags, monkeypatch):
    frozen, holder = crowded_out
    monkeypatch.setenv("CKPTTUI_WAIT", "0" if flags else "1")
    with criu.start("--action", "restore", "--pid", frozen.pid, *flags) as client:
        assert has_waited_for(client, frozen)
        holder.close()
        assert (client.stdout.read(), client.wait()) == (b"", 0)
    assert state(frozen.pid) == "locked"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_wait_can_be_cancelled(crowded_out, number):
    frozen, _ = crowded_out
    with criu.start("--action", "restore", "--pid", frozen.pid, "--wait") as client:
        assert has_waited_for(client, frozen)
        (worker,) = psutil.Process(client.pid).children()
        runner = procfs.identify(worker.pid)
        client.send_signal(number)
    eventually(lambda: not procfs.is_alive(runner))
    assert client.returncode == -number and state(frozen.pid) == "checkpointed"


@pytest.mark.parametrize("flags", [["--force"], []])
def test_a_restore_can_be_forced(make_rig, flags, monkeypatch):
    rig = make_rig(mib=40)
    job = rig.start(12)
    by_another_tool(job.pid, "lock", "checkpoint")
    rig.start(27)  # the job still fits, but its image is larger than the room
    assert criu.call("--action", "restore", "--pid", job.pid)[0] == 1
    monkeypatch.setenv("CKPTTUI_FORCE", "" if flags else "yes")
    criu.act("restore", job.pid, *flags)
    assert state(job.pid) == "locked"


def test_a_device_map_from_the_environment(make_rig, monkeypatch):
    rig = make_rig(gpus=2)
    job = rig.start()
    monkeypatch.setenv("CKPTTUI_DEVICE_MAP", "0=1,1=0")
    for step in ("lock", "checkpoint", "restore", "unlock"):
        criu.act(step, job.pid)
    assert rig.seen(job).gpu_uuids == (rig.simulation.gpus[1].uuid,)


@pytest.mark.parametrize("name", ["CKPTTUI_FORCE", "CKPTTUI_WAIT", "CKPTTUI_DEVICE_MAP"])
def test_a_bad_variable_stops_a_lock_but_no_question_and_no_unlock(rig, name, monkeypatch):
    job = rig.start()
    monkeypatch.setenv(name, "perhaps")
    code, said = criu.call("--action", "lock", "--pid", job.pid)
    assert code == 1 and f"{name}: 'perhaps'" in said
    by_another_tool(job.pid, "lock")
    assert criu.is_enabled() and criu.pause(job.pid) == "locked"
    criu.act("unlock", job.pid)


def test_launch_job_becomes_the_command_on_a_driver_without_jobs(rig):
    script = 'echo $$ "$@"; exit 7'
    with criu.start("--launch-job", "sh", "-c", script, "sh", "-h", "--pid") as job:
        warning, said = job.stdout.read().decode().splitlines()
    assert (job.returncode, said) == (7, f"{job.pid} -h --pid") and "outside a job" in warning
    assert cli("--launch-job", "--", "echo", "run").stdout == "run\n"
    assert "cannot run" in cli("--launch-job", "/no/such/program", code=1).stderr
    assert "needs a command" in cli("--launch-job", code=1).stderr


def test_launch_job_is_left_to_nvidias_tool_on_a_driver_with_jobs(make_rig, tmp_path, monkeypatch):
    make_rig(driver="610.43.02")
    code, said = criu.call("--launch-job", "true")
    assert code == 1 and "Put it on PATH" in said
    shutil.copy(shutil.which("echo"), tmp_path / "cuda-checkpoint")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{tmp_path}")
    done = subprocess.run(["cuda-checkpoint", "--launch-job", "a", "-b"], capture_output=True)
    assert done.stdout == b"--launch-job a -b\n"
