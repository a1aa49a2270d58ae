"""Memory that cannot be moved is neither promised nor waited for. The card has 256 MiB."""

import ctypes
import os
import resource
import signal
from contextlib import contextmanager

import psutil
import pytest
from daemon_namespaces import child_cgroup
from helpers import cli, eventually
from sharers import claimed, parkable, sharing, write_config
from short_hosts import shorten

from ckpttui.support.text import MIB

pytestmark = pytest.mark.usefixtures("helper_built")

OUT_OF_MEMORY = 2
PTRACE_SEIZE, PTRACE_INTERRUPT, PTRACE_DETACH = 0x4206, 0x4207, 17
HELD, OWN, MARGIN = 150, 20, 28


def free_mib(job):
    return job.order("figures")["free"] // MIB


def assert_not_counted_on(holder, job):
    """The figure comes first, since a failed move would teach the sharer too."""

    def steps_after_work():
        """An idle holder would soon be locked for a copy ahead of need."""
        assert holder.order("call", name="cuEventElapsedTime") == 0
        return holder.order("report")["steps"]

    def is_left_out():
        assert steps_after_work() == steps
        return free_mib(job) <= 256 - HELD - OWN - MARGIN

    steps = steps_after_work()
    eventually(is_left_out, timeout=20)
    assert job.order("allocate", mib=100) == OUT_OF_MEMORY
    assert holder.order("report")["steps"] == steps


def assert_counted_on(job):
    eventually(lambda: free_mib(job) > HELD, timeout=20)
    assert job.order("allocate", mib=100, zeros=True) == 0


@contextmanager
def traced(job):
    ptrace = ctypes.CDLL(None).ptrace
    assert ptrace(PTRACE_SEIZE, job.pid, None, None) == 0
    try:
        yield
    finally:
        assert ptrace(PTRACE_INTERRUPT, job.pid, None, None) == 0
        os.waitpid(job.pid, 0)
        assert ptrace(PTRACE_DETACH, job.pid, None, None) == 0


@contextmanager
def limited(job, kind, soft):
    before = resource.prlimit(job.pid, kind)
    resource.prlimit(job.pid, kind, (soft, before[1]))
    yield
    resource.prlimit(job.pid, kind, before)


@contextmanager
def in_cgroup(job, controller):
    with child_cgroup(controller) as group:
        (group / "cgroup.procs").write_text(str(job.pid))
        try:
            yield group
        finally:
            (group.parent / "cgroup.procs").write_text(str(job.pid))


def short_of_addresses(job):
    mapped = psutil.Process(job.pid).memory_info().vms
    return limited(job, resource.RLIMIT_AS, mapped + 100 * MIB)


def test_a_stopped_process(rig):
    holder, job = rig.start(HELD, zeros=1), rig.start(OWN, zeros=1)
    with sharing("--all") as sharer:
        claimed(rig, holder, job)
        holder.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, holder.pid, os.WSTOPPED)  # a signal takes effect some time later
        assert free_mib(job) == 256 - HELD - OWN - MARGIN
        assert job.order("allocate", mib=100) == OUT_OF_MEMORY
        sharer.await_status("left alone", holder.pid)
        holder.process.send_signal(signal.SIGCONT)
        sharer.await_status("awake", holder.pid)
        assert job.order("allocate", mib=100) == 0


@pytest.mark.parametrize("hindered", [traced, short_of_addresses])
def test_one_that_is_hindered_for_a_while(rig, hindered):
    holder, job = rig.start(HELD), rig.start(OWN)
    with sharing("--all"):
        claimed(rig, holder, job)
        with hindered(holder):
            assert_not_counted_on(holder, job)
        assert_counted_on(job)


def test_one_whose_file_size_limit_keeps_its_copy_off_the_disk(rig, disk, monkeypatch, tmp_path):
    write_config(f'spill_directory = "{disk}"')
    holder, job = parkable(rig.start(HELD)), rig.start(OWN)
    shorten(monkeypatch, tmp_path, [holder.pid], 0)
    with sharing("--all"):
        claimed(rig, holder, job)
        with limited(holder, resource.RLIMIT_FSIZE, MIB // 2):
            assert_not_counted_on(holder, job)


def test_one_in_a_paused_container(rig, root):
    holder, job = rig.start(HELD), rig.start(OWN)
    with in_cgroup(holder, "freezer") as group, sharing("--all") as sharer:
        claimed(rig, holder, job)
        (group / "freezer.state").write_text("FROZEN")
        try:
            sharer.await_status("left alone", holder.pid)
            assert free_mib(job) == 256 - HELD - OWN - MARGIN
            assert job.order("allocate", mib=100) == OUT_OF_MEMORY
        finally:
            (group / "freezer.state").write_text("THAWED")
        assert_counted_on(job)


def test_one_under_a_memory_limit_with_no_disk(rig, root):
    write_config("spill_directory = false")
    holder, job = parkable(rig.start(HELD)), rig.start(OWN)
    with in_cgroup(holder, "memory") as group, sharing("--all"):
        claimed(rig, holder, job)
        (group / "memory.limit_in_bytes").write_text(str(60 * MIB))
        assert_not_counted_on(holder, job)
        (group / "memory.limit_in_bytes").write_text(str(600 * MIB))
        assert_counted_on(job)


def test_nobody_makes_way_for_more_than_a_memory_limit_could_take_back(rig, root):
    write_config("spill_directory = false")
    idle, job = rig.start(HELD), rig.start(OWN)
    with in_cgroup(job, "memory") as group:
        (group / "memory.limit_in_bytes").write_text(str(140 * MIB))
        with sharing("--all") as sharer:
            claimed(rig, idle, job)
            assert job.order("allocate", mib=200, zeros=True) == OUT_OF_MEMORY
            assert not idle.order("report")["steps"]
            eventually(lambda: "Raise its memory limit" in sharer.said())


def test_an_image_that_needs_the_disk(make_rig, disk, monkeypatch, tmp_path):
    def would_be_frozen(config):
        write_config(config)
        said = cli("share", "--all", "--idle", "0.1s", "--dry-run").stdout
        return f"Would freeze {job.pid}" in said

    rig, spill = make_rig(mib=512), f'spill_directory = "{disk}"'
    job = rig.start(400, zeros=1)
    eventually(lambda: (rig.seen(job).activity.gpu_idle_seconds or 0) > 0.2)
    shorten(monkeypatch, tmp_path, [job.pid], 300)
    assert would_be_frozen(spill)
    assert not would_be_frozen("spill_directory = false")
    assert not would_be_frozen(f"{spill}\nboost = false")
    with limited(job, resource.RLIMIT_FSIZE, 100 * MIB):
        assert not would_be_frozen(spill)
