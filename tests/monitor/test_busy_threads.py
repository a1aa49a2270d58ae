"""The quick look for busy service threads."""

import errno
import threading

import pytest
from helpers import by_another_tool, eventually

from ckpttui.host import procfs
from ckpttui.monitor.busy_threads import BusyThreads


@pytest.fixture
def full_looks(monkeypatch):
    """The pids whose service thread has been looked at in full."""
    pids, look = [], procfs.service_thread
    monkeypatch.setattr(
        procfs, "service_thread", lambda pid, tid: pids.append(pid) or look(pid, tid)
    )
    return pids


def begin_a_long_lock(job):
    job.order("kernel", seconds=5)
    locking = threading.Thread(target=by_another_tool, args=(job.pid, "lock"))
    locking.start()
    eventually(lambda: job.order("report")["steps"])
    return locking


def test_a_thread_that_has_not_run_is_not_looked_at_again(rig, full_looks):
    processes, glance = [rig.seen(rig.start())], BusyThreads()

    def looks_of_one_glance():
        full_looks.clear()
        glance.busy_among(processes)
        return len(full_looks)

    assert looks_of_one_glance() == 1
    eventually(lambda: looks_of_one_glance() == 0)


@pytest.mark.parametrize("kernel_counts", [True, False])
def test_a_thread_that_rested_is_busy_for_as_long_as_its_step(rig, monkeypatch, kernel_counts):
    read = procfs.read

    def without_counts(pid, name, *limit):
        return "0 0 0\n" if name.endswith("schedstat") else read(pid, name, *limit)

    if not kernel_counts:
        monkeypatch.setattr(procfs, "read", without_counts)
    job = rig.start()
    processes, glance = [rig.seen(rig.start()), rig.seen(job)], BusyThreads()
    eventually(lambda: not glance.busy_among(processes))
    locking = begin_a_long_lock(job)
    for _ in range(3):
        eventually(lambda: glance.busy_among(processes) == processes[1:])
    locking.join()
    eventually(lambda: not glance.busy_among(processes))


def test_a_look_that_failed_is_not_taken_for_a_thread_at_rest(rig, monkeypatch):
    def out_of_fds(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    job = rig.start()
    process, glance = rig.seen(job), BusyThreads()
    locking = begin_a_long_lock(job)
    eventually(lambda: "futex" in (procfs.wait_channel(job.pid, process.service.tid) or ""))
    with monkeypatch.context() as failing:
        failing.setattr(procfs, "service_thread", out_of_fds)
        assert glance.busy_among([process]) == []
    assert glance.busy_among([process]) == [process]
    locking.join()
