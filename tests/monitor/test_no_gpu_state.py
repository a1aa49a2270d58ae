"""Processes that have a service thread, but no GPU or no context on one."""

import os
from contextlib import closing

import pytest
from helpers import by_another_tool, cli, cli_json, customised, listed, state

import ckpttui
from ckpttui.control.runner import run
from ckpttui.host.holdings import Holdings
from ckpttui.model import Goal, Route
from ckpttui.model.events import Request, StepFinished
from ckpttui.monitor import reading
from ckpttui.wake.watcher import WakeWatcher


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["freeze", "--force"], 3),
        (["lock", "--force"], 3),
        (["prepare"], 3),
        (["--toggle", "--force", "--pid"], 1),
        (["--action", "lock", "--pid"], 1),
        (["--get-restore-tid", "--pid"], 1),  # so that CRIU dumps it as a plain process
    ],
)
def test_one_whose_init_failed_is_sent_no_step(rig, arguments, code):
    job = rig.start(progress="init failed")
    assert "no GPU" in cli(*arguments, job.pid, code=code).stderr
    assert job.order("report")["steps"] == []


@pytest.mark.parametrize("progress", ["init failed", "nvml only"])
def test_it_is_not_listed_and_a_tree_goes_on_without_it(rig, progress):
    worker, job = rig.start(progress=progress), rig.start()
    assert [each.pid for each in ckpttui.list_processes()] == [job.pid]
    frozen = cli_json("freeze", os.getpid(), "--tree")["processes"]
    assert [(each["pid"], each["state"]) for each in frozen] == [(job.pid, "checkpointed")]
    cli("swap", worker.pid, job.pid, code=3)
    assert worker.order("report")["steps"] == []


@pytest.mark.parametrize("freezer", ["ckpttui", "another tool"])
def test_a_heap_is_never_taken_for_an_image(make_rig, freezer):
    rig = make_rig(mib=32)
    job = rig.start(progress="init only", wrapper=customised("heap = b'x' * (64 << 20)"))
    if freezer == "ckpttui":
        assert "MiB" not in cli("freeze", job.pid).stdout
    else:
        by_another_tool(job.pid, "lock", "checkpoint")
    rig.start(32)
    seen = listed(job.pid)
    assert (seen["frozen_bytes"], seen["frozen_bytes_estimated"]) == (0, False)
    assert "no image" in cli("image", "map", job.pid, code=3).stderr
    assert cli("thaw", job.pid).stdout == f"{job.pid} running\n" and state(job.pid) == "running"


EVENT_THREAD = """
import threading, time
from contextlib import closing
from ckpttui.control.runner import run
from ckpttui.wake.watcher import WakeWatcher
from ckpttui.host.holdings import Holdings
from ckpttui.monitor import reading
from ckpttui.model import Goal, Route
from ckpttui.model.events import Request, StepFinished
from ckpttui.host.system import name_this_thread
threading.Thread(target=lambda: (name_this_thread("cuda-EvtHandlr"), time.sleep(600))).start()
heap = b"x" * (64 << 20)
"""


def test_nor_where_only_the_record_shows_that_it_held_nothing(rig):
    job = rig.start(progress="init only", wrapper=customised(EVENT_THREAD))
    cli("freeze", job.pid)
    seen = listed(job.pid)
    assert (seen["frozen_bytes"], seen["image_ram_bytes"]) == (0, 0)


def test_a_watcher_does_not_lose_sight_of_a_process_between_two_steps(rig):
    job, seen = rig.start(), []
    with closing(WakeWatcher(rig.host, Route.AUTO, lambda _: False)) as watcher:
        watcher.poll()
        for goal in (Goal.FREEZE, Goal.THAW):
            run(Request(goal, (job.pid,)), rig.host, lambda event: watch(watcher, event, seen))
    assert len(seen) == 4 and all(each.process(job.pid) for each in seen)


def test_one_torn_reading_does_not_hide_a_process_that_has_initialised_cuda(rig, monkeypatch):
    job = rig.start(progress="init only")
    assert rig.seen(job)
    monkeypatch.setattr(reading, "_HOLDINGS_MAX_AGE", 0)
    monkeypatch.setattr(reading, "read_holdings", lambda *_: Holdings(nvidia_fds=5, nvidia_vmas=3))
    assert rig.seen(job)


def watch(watcher, event, seen):
    if isinstance(event, StepFinished):
        seen.append(watcher.poll())
