"""A large process takes seconds to exit. Meanwhile it must not pass for one that lives on."""

import ctypes
import os
import signal
import subprocess
from contextlib import contextmanager

import pytest
from helpers import cli, command, customised, eventually, lacking, listed
from sharers import asleep, sharing

from ckpttui.host import procfs
from ckpttui.host.discovery import read_threads
from ckpttui.monitor.snapshots import Monitor

pytestmark = pytest.mark.usefixtures("helper_built")

PTRACE_SEIZE, WAIT_FOR_THREADS_TOO = 0x4206, 0x40000000
END_THE_MAIN_THREAD = """
import ctypes, signal
signal.signal(signal.SIGUSR1, lambda *_: ctypes.CDLL(None).pthread_exit(None))
"""


@contextmanager
def exiting(job):
    """Kills the job. Its exit lasts for the block, since a traced thread waits for its tracer."""
    identity, tid = procfs.identify(job.pid), read_threads(job.pid).event_tid
    if ctypes.CDLL(None).ptrace(PTRACE_SEIZE, tid, None, None):
        lacking("needs ptrace")
    os.kill(job.pid, signal.SIGKILL)
    try:
        eventually(lambda: procfs.stat(job.pid).threads == 2)
        assert procfs.is_alive(identity)
        yield
    finally:
        os.waitpid(tid, WAIT_FOR_THREADS_TOO)


def test_a_sharer_tells_of_the_death_and_its_record_stays(rig):
    job = asleep(rig.start())
    with sharing("--all") as sharer:
        sharer.await_status("asleep", job.pid)
        with exiting(job):
            eventually(lambda: f"{job.pid} (stand-in) died while frozen" in sharer.said())
            assert f"{job.pid} died" in cli("list").stderr


def test_it_does_not_pass_for_one_that_has_changed_its_title(rig):
    job = rig.start()
    before = rig.seen(job)
    with exiting(job):
        assert "overwritten" not in cli("list", "--match", "^another-program").stderr
        during = rig.seen(job)
    assert during.command == before.command and not during.retitled


@pytest.mark.parametrize("slowly", [False, True])
def test_one_that_is_thawed_and_ends_between_two_polls_did_not_die_frozen(rig, slowly):
    job, ledger = asleep(rig.start()), rig.host.ledger
    with sharing("--all") as sharer:
        sharer.await_status("asleep", job.pid)
        eventually(lambda: ledger.records_of([job.pid])[job.pid].wake.owner.pid != 1)
        assert listed(job.pid)["state"] == "checkpointed"
        sharer.process.send_signal(signal.SIGSTOP)
        cli("thaw", job.pid, "--force")
        if slowly:
            with exiting(job):
                sharer.process.send_signal(signal.SIGCONT)
                eventually(lambda: "alone: it is ending" in sharer.said())
                # Any ckpttui may remove its record before the sharer sees that it has gone.
                for path in ledger.directory.glob(f"ckpttui-{job.pid}-*"):
                    path.unlink()
        job.close()
        sharer.process.send_signal(signal.SIGCONT)
        eventually(lambda: sharer.of(job.pid) is None)
        eventually(lambda: "it has ended" in sharer.said())
        assert "died" not in sharer.said()


def test_a_snapshot_outlasts_a_death_before_any_of_its_reads(rig, monkeypatch):
    """Some files of a process that is exiting are there, and empty."""
    read, names = procfs.read, set()

    def has_killed_before_a_new_file(job):
        def kill_and_read(pid, path, *rest):
            name = path.rpartition("/")[2]
            if pid == job.pid and name not in names and len(names) == known:
                names.add(name)
                os.kill(pid, signal.SIGKILL)
                os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            return read(pid, path, *rest)

        known = len(names)
        with monkeypatch.context() as patched:
            patched.setattr(procfs, "read", kill_and_read)
            assert not Monitor(rig.host).snapshot().read_failures
        return len(names) > known

    while has_killed_before_a_new_file(job := asleep(rig.start())):
        job.close()
    assert {"stat", "status", "timens_offsets"} <= names


def test_a_loan_fails(rig):
    job, pipe = rig.start(), subprocess.PIPE
    lending = command("lend", job.pid, "--", "sh", "-c", "echo lent; cat")
    with subprocess.Popen(lending, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as lend:
        assert lend.stdout.readline() == "lent\n"
        with exiting(job):
            said = lend.communicate()[1]
    assert lend.returncode == 1 and "died while frozen" in said


def test_a_thaw_names_the_death(rig):
    job = rig.start()
    cli("freeze", job.pid)
    with exiting(job):
        assert "died while frozen" in cli("thaw", job.pid, code=3).stderr


def test_a_process_lives_on_without_its_main_thread(rig):
    job = rig.start(wrapper=customised(END_THE_MAIN_THREAD))
    os.kill(job.pid, signal.SIGUSR1)
    eventually(lambda: procfs.stat(job.pid).state == "Z")
    assert not procfs.has_exited(procfs.identify(job.pid))
    seen = listed(job.pid)
    assert seen["gpu_bytes"] and seen["nvidia_fds"] is None
    assert "its main thread has ended" in seen["problem"]
    assert "its main thread has ended" in cli("freeze", job.pid, code=3).stderr
