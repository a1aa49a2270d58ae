"""The lock that makes restores take turns: in a rollback, broken, and held by a stranger."""

import errno
import os
import signal
import subprocess
from contextlib import contextmanager

import pytest
from campaign.simulated import fill
from helpers import cli, customised, eventually, start_cli, state
from waits import frozen_jobs

from ckpttui.control.runner import run
from ckpttui.host import procfs
from ckpttui.model import Goal
from ckpttui.model.events import Notice, Outcome, Request, StepStarted
from ckpttui.records.locks import LockHeld, Locks
from ckpttui.support.text import MIB


def lock_path(rig):
    return rig.host.ledger.directory / f"ckpttui-{rig.simulation.gpus[0].uuid}.lock"


@contextmanager
def squatting(rig):
    """Another program holds the lock, until the block ends or its input is closed."""
    lock_path(rig).touch(0o444)
    pipe = subprocess.PIPE
    with subprocess.Popen(["flock", lock_path(rig), "cat"], stdin=pipe, stdout=pipe) as squatter:
        os.write(squatter.stdin.fileno(), b"locked\n")
        squatter.stdout.readline()
        yield squatter


def failing_freeze(rig, size):
    """A request that checkpoints the job, fails on another, and so has to restore the job."""
    job, other = sorted((rig.start(size), rig.start(size)), key=lambda each: each.pid)
    other.order("fail", step="checkpoint", code=2)
    return Request(Goal.FREEZE, (job.pid, other.pid)), job, other


def test_a_rollback_and_a_thaw_cannot_both_take_the_last_room(make_rig):
    rig = make_rig(mib=100)
    (rival,) = frozen_jobs(rig, 40)
    request, job, _ = failing_freeze(rig, 36)
    refusals = []

    def race(event):
        if isinstance(event, StepStarted) and event.step == "restore":
            refusals.append(cli("thaw", rival.pid, code=3).stderr)

    assert run(request, rig.host, race).outcome is Outcome.FAILED
    assert (
        "is being restored" in refusals[0] and state(job.pid) == "running" and job.order("verify")
    )


SLOW_TO_ALLOCATE = """
import signal, threading
from ckpttui.demo.context import Context
go, allocate = threading.Event(), Context._allocate
signal.signal(signal.SIGUSR1, lambda *_: go.set())
Context._allocate = lambda self: go.wait() and allocate(self)
"""


def restoring_with_no_worker(rig, size):
    """The job's restore takes its room once it gets SIGUSR1."""
    job = rig.start(size, wrapper=customised(SLOW_TO_ALLOCATE))
    cli("freeze", job.pid)
    client = start_cli("thaw", job.pid)
    eventually(lambda: "restore" in job.order("report")["steps"])
    os.kill(rig.seen(job).ledger.record.runner.pid, signal.SIGKILL)
    client.communicate()
    return job


def test_a_restore_keeps_its_turn_when_its_worker_is_killed(make_rig):
    rig = make_rig(mib=64)
    (rival,) = frozen_jobs(rig, 38)
    job = restoring_with_no_worker(rig, 38)
    assert f"{job.pid} (stand-in) is being restored" in cli("thaw", rival.pid, code=3).stderr
    os.kill(job.pid, signal.SIGUSR1)
    cli("thaw", job.pid, "--wait")
    assert job.order("verify")


def test_a_restore_that_is_stopped_half_way_is_not_taken_for_over(make_rig):
    rig = make_rig(mib=64)
    (rival,) = frozen_jobs(rig, 38)
    job = restoring_with_no_worker(rig, 38)
    os.kill(job.pid, signal.SIGSTOP)
    eventually(lambda: rig.seen(job).service.stopped)
    events = []
    assert run(Request(Goal.THAW, (rival.pid,)), rig.host, events.append).outcome is Outcome.REFUSED
    assert f"{job.pid} (stand-in) is being restored" in events[-1].refusals[0].message
    os.kill(job.pid, signal.SIGCONT)
    os.kill(job.pid, signal.SIGUSR1)
    # Just after SIGCONT any thread may get the signal, but only the main one runs its handler.
    job.order("report")
    cli("thaw", job.pid, "--wait")
    assert job.order("verify")


def test_a_restore_records_the_memory_that_had_no_holder_before_it(make_rig):
    rig = make_rig(mib=128)
    fill(rig.simulation, leave=100 * MIB)
    record = rig.seen(restoring_with_no_worker(rig, 38)).ledger.record
    assert record.unlisted_before == ((rig.simulation.gpus[0].uuid, 28 * MIB),)


def test_a_rollback_does_not_wait_for_ever_on_a_restore_that_it_can_no_longer_see(rig, monkeypatch):
    unseen = restoring_with_no_worker(rig, 8)
    request, job, other = failing_freeze(rig, 8)
    status = procfs.status

    def failing_status(pid, *rest):
        if pid == unseen.pid:
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        return status(pid, *rest)

    def lose_sight(event):
        if isinstance(event, Notice) and f"still restoring {unseen.pid}" in event.text:
            monkeypatch.setattr(procfs, "status", failing_status)

    run(request, rig.host, lose_sight)
    assert procfs.status is failing_status and state(other.pid) == state(job.pid) == "running"


def test_a_lock_that_is_merely_held_stops_neither_a_thaw_nor_a_rollback(rig):
    (frozen,) = frozen_jobs(rig, 8)
    request, job, other = failing_freeze(rig, 8)
    with squatting(rig) as squatter:
        assert f"held by {squatter.pid} (flock" in cli("thaw", frozen.pid).stderr
        run(request, rig.host, lambda _: None)
    assert state(other.pid) == state(job.pid) == state(frozen.pid) == "running"


def test_without_the_lock_two_restores_still_cannot_count_on_the_same_room(make_rig):
    rig = make_rig(mib=64)
    rival, small = frozen_jobs(rig, 38, 8)
    job = rig.start(38, wrapper=customised(SLOW_TO_ALLOCATE))
    cli("freeze", job.pid)
    with squatting(rig):
        first = start_cli("thaw", job.pid)
        eventually(lambda: "restore" in job.order("report")["steps"])
        assert "is being restored" in cli("thaw", rival.pid, code=3).stderr
        cli("thaw", small.pid)
        os.kill(job.pid, signal.SIGUSR1)
        assert first.wait() == 0 and job.order("verify")


@pytest.mark.parametrize("damage", ["symlink", "fifo", "directory", "private", "no directory"])
def test_an_unusable_lock_is_reported_and_restores_still_take_turns(rig, tmp_path, damage):
    (job,) = frozen_jobs(rig, 8)
    path, uuid = lock_path(rig), rig.simulation.gpus[0].uuid
    {
        "symlink": lambda: path.symlink_to(tmp_path / "victim"),
        "fifo": lambda: os.mkfifo(path),
        "directory": path.mkdir,
        "private": lambda: path.touch(0o600),
        "no directory": lambda: path.parent.rename(path.parent.with_name("elsewhere")),
    }[damage]()
    with Locks(path.parent) as first, Locks(path.parent) as second:
        assert first.take_gpus([uuid])
        with pytest.raises(LockHeld) as held:
            second.take_gpus([uuid])
    assert held.value.holder == os.getpid()
    assert f"lock {path} is unusable" in cli("thaw", job.pid).stderr
    assert job.order("verify") and not (tmp_path / "victim").exists()


def test_whoever_waits_for_one_gpu_holds_no_other(tmp_path):
    with Locks(tmp_path) as first, Locks(tmp_path) as second:
        first.take_gpus(["a"])
        second.take_gpus(["b"])
        with pytest.raises(LockHeld):
            first.take_gpus(["b"])
        assert second.take_gpus(["a", "b"]) == []
