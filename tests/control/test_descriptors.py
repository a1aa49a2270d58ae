"""ckpttui itself is short of file descriptors."""

import os
import resource
import subprocess
from contextlib import suppress

import pytest
from helpers import cli, command, state

from ckpttui.control.runner import run
from ckpttui.model import Goal
from ckpttui.model.events import Outcome, Request, StepFinished


def limited_to(soft, hard):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_under_any_limit_a_tree_is_frozen_whole_or_refused(paced_rig):
    jobs = [paced_rig.start(24) for _ in range(6)]  # slow enough for all their steps to overlap
    for limit in (*range(6, 14), *range(19, 300, 8)):
        line = command("freeze", os.getpid(), "--tree")
        done = subprocess.run(line, capture_output=True, preexec_fn=limited_to(limit, limit))
        if done.returncode == 0:
            break
        assert done.returncode == 3 and b"ulimit" in done.stderr, (limit, done.stderr)
        assert not any(job.order("report")["steps"] for job in jobs)
    assert [state(job.pid) for job in jobs] == ["checkpointed"] * 6


def test_a_low_soft_limit_is_raised(rig):
    job = rig.start()
    cli("freeze", job.pid, preexec_fn=limited_to(12, 256))
    assert state(job.pid) == "checkpointed"


# Boosted members checkpoint together, so only without boost can the fds run out between them.
@pytest.mark.parametrize("boost, step, member", [(False, "checkpoint", 0), (True, "lock", 1)])
def test_a_rollback_works_when_they_all_run_out_in_mid_transition(rig, boost, step, member):
    jobs, hoard = [rig.start(), rig.start()], []
    request = Request(Goal.FREEZE, tuple(job.pid for job in jobs), boost=boost)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)

    def exhaust(event):
        if isinstance(event, StepFinished) and (event.step, event.pid) == (step, jobs[member].pid):
            highest = max(map(int, os.listdir("/proc/self/fd")))
            resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 8, limits[1]))
            with suppress(OSError):
                while True:
                    hoard.append(os.open("/", os.O_PATH))

    try:
        finished = run(request, rig.host, exhaust)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for fd in hoard:
            os.close(fd)
    assert finished.outcome is Outcome.FAILED and "exited" not in finished.error
    assert [state(job.pid) for job in jobs] == ["running"] * 2
    assert all(job.order("verify") for job in jobs)
