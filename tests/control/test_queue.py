"""Requests that wait: what keeps them going, what shows them, and what ends them."""

import os
import signal
import subprocess
import threading

import pytest
from helpers import by_another_tool, cli, cli_json, eventually, listed, state
from msgspec.structs import replace
from pictures import until
from screens import headless, watching
from waits import crowded_out, frozen_jobs, queue

from ckpttui.control import queueing
from ckpttui.control.runner import run
from ckpttui.errors import CkpttuiError
from ckpttui.host import procfs
from ckpttui.model import Goal, Pending, Selection
from ckpttui.model.events import Notice, Outcome, Plan, Request, StepFinished
from ckpttui.support import log


def is_queued(event):
    return isinstance(event, Notice) and event.queued


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
def test_a_queued_thaw_outlives_its_terminal_and_shows_everywhere(make_rig, number):
    rig, job, hog = crowded_out(make_rig)
    client = queue("thaw", job.pid, "--wait")
    os.kill(rig.seen(job).ledger.pending.runner.pid, signal.SIGHUP)
    os.killpg(client.pid, number)
    client.communicate()
    found = listed(job.pid)
    assert (found["queued_goal"], found["queued_by"]) == ("thaw", found["frozen_by"])
    assert "no room" in found["queued_reason"] and found["queued_seconds"] > 0
    assert (found["state"], found["frozen_bytes_estimated"]) == ("checkpointed", False)
    assert "thaw queued" in cli("list").stdout
    assert f'ckpttui_process_queued_seconds{{pid="{job.pid}"' in cli("metrics", "--once").stdout
    hog.close()
    eventually(lambda: f"The thaw of {job.pid}: done" in log.path().read_text())
    assert job.order("verify") and listed(job.pid)["queued_goal"] is None


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_command_cancels_it(make_rig, number):
    rig, job, _ = crowded_out(make_rig)
    client = queue("thaw", job.pid, "--wait")
    runner = rig.seen(job).ledger.pending.runner
    client.send_signal(number)
    assert client.wait() == (3 if number is signal.SIGINT else -number)
    eventually(lambda: not procfs.is_alive(runner))
    assert rig.seen(job).freezer and not rig.seen(job).ledger.record.pending


def test_another_terminal_cancels_every_queued_request(make_rig):
    rig, job, _ = crowded_out(make_rig)
    assert "Nothing is queued" in cli("thaw", "--cancel", job.pid, code=3).stderr
    clients = [queue(goal, job.pid, "--wait") for goal in ("thaw", "restore")]
    cli("--readonly", "thaw", "--cancel", job.pid, code=3)
    cli("thaw", "--cancel", job.pid, "--force", code=2)
    assert "would   cancel the thaw" in cli("thaw", "--cancel", job.pid, "--dry-run").stdout
    assert rig.seen(job).ledger.pending
    assert cli_json("thaw", "--cancel", job.pid)["cancelled"] == [job.pid]
    assert not rig.seen(job).ledger.pending and [client.wait() for client in clients] == [3, 3]


def test_a_forged_record_cannot_make_cancel_kill_a_bystander(rig, monkeypatch):
    (job,) = frozen_jobs(rig, 8)
    monkeypatch.setattr(queueing, "_CANCEL_DEADLINE", 0.3)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        forged = Pending(procfs.identify(bystander.pid), "root", Goal.THAW, 0, "")
        rig.host.ledger.write(replace(rig.seen(job).ledger.record, pending=forged))
        with pytest.raises(CkpttuiError, match="does not answer"):
            queueing.cancel(rig.host, rig.monitor, Selection((job.pid,)))
    assert bystander.returncode == 0


def test_a_deadline_ends_the_wait(make_rig):
    rig, job, _ = crowded_out(make_rig)
    error = cli_json("thaw", job.pid, "--wait-timeout", "300ms", code=3)["error"]
    assert error == "Gave up after 300 ms. There is no room on the GPU. Nothing was touched"
    assert not rig.seen(job).ledger.pending


def test_a_queued_thaw_does_not_keep_a_swap_out(make_rig):
    _, job, hog = crowded_out(make_rig)
    client = queue("thaw", job.pid, "--wait")
    cli("swap", hog.pid, job.pid)
    assert client.wait() == 0 and job.order("verify")


def test_a_queued_thaw_outlasts_a_pause_of_its_process(make_rig):
    rig, job, hog = crowded_out(make_rig)
    client = queue("thaw", job.pid, "--wait")
    os.kill(job.pid, signal.SIGSTOP)
    eventually(lambda: "stopped" in rig.seen(job).ledger.pending.reason)
    hog.close()
    os.kill(job.pid, signal.SIGCONT)
    assert client.wait() == 0 and job.order("verify")


def test_a_thaw_that_waits_also_waits_out_a_process_that_is_stopped_already(rig):
    (job,) = frozen_jobs(rig, 8)
    os.kill(job.pid, signal.SIGSTOP)
    client = queue("thaw", job.pid, "--wait")
    os.kill(job.pid, signal.SIGCONT)
    assert client.wait() == 0 and job.order("verify")


def test_a_wait_for_a_process_that_another_tool_froze_claims_no_freeze(make_rig):
    rig = make_rig(mib=64)
    job = rig.start(32)
    by_another_tool(job.pid, "lock", "checkpoint")
    rig.start(40)
    client = queue("thaw", job.pid, "--wait")
    assert (listed(job.pid)["queued_goal"], listed(job.pid)["frozen_by"]) == ("thaw", None)
    job.close()
    assert client.wait() == 3 and f"of {job.pid}: refused" in log.path().read_text()


@pytest.mark.parametrize("shape", ["one", "group", "swap"])
@pytest.mark.parametrize("cancel", [False, True])
def test_the_wait_goes_on_when_the_room_goes_between_the_checks(make_rig, shape, cancel):
    rig = make_rig(mib=96)
    big, small = frozen_jobs(rig, 56, 8)
    if shape == "swap":
        cli("thaw", small.pid)
    pids = (big.pid,) if shape == "one" else (small.pid, big.pid)
    hogs, while_queued, cancelled = [], [], threading.Event()

    def interfere(event):
        if isinstance(event, Plan) and not hogs:
            hogs.append(rig.start(48))
        elif is_queued(event):
            while_queued.append(
                (state(small.pid), state(big.pid), rig.seen(big).ledger.pending.goal)
            )
            cancelled.set() if cancel else hogs[0].close()

    goal = Goal.SWAP if shape == "swap" else Goal.THAW
    finished = run(Request(goal, pids, wait=True), rig.host, interfere, cancelled)
    assert while_queued == [
        ("running" if shape == "swap" else "checkpointed", "checkpointed", goal)
    ]
    assert not rig.seen(big).ledger.pending
    if not cancel:
        assert finished.outcome is Outcome.DONE and big.order("verify")
        assert state(small.pid) == ("running" if shape == "group" else "checkpointed")
    elif shape == "swap":
        assert finished.outcome is Outcome.FAILED and "touched" not in finished.error
    elif shape == "one":
        assert finished.outcome is Outcome.REFUSED


def test_a_group_that_loses_the_room_half_way_goes_back_and_waits(make_rig):
    rig = make_rig(mib=96)
    jobs, hogs, while_queued = frozen_jobs(rig, 32, 32), [], []

    def interfere(event):
        if isinstance(event, StepFinished) and not hogs:
            hogs.append(rig.start(38))
        elif is_queued(event):
            while_queued.extend(state(job.pid) for job in jobs)
            hogs[0].close()

    # Without boost they are restored one after the other, so there is a half-way.
    request = Request(Goal.THAW, tuple(job.pid for job in jobs), boost=False, wait=True)
    assert run(request, rig.host, interfere).outcome is Outcome.DONE
    assert while_queued == ["checkpointed"] * 2 and all(job.order("verify") for job in jobs)


@headless
async def test_the_screen_shows_a_queued_thaw_which_quitting_keeps_and_escape_cancels(make_rig):
    rig, job, hog = crowded_out(make_rig)
    request = Request(Goal.THAW, (job.pid,), wait=True)
    async with watching(rig, job, hog) as pilot:
        pilot.app.start(request)
        await until(pilot, "○ thaw queued")
        await pilot.press("escape")
        await until(pilot, "Stopped waiting")
        pilot.app.start(request)
        advice = f"ckpttui thaw --cancel {job.pid}"
        await until(pilot, lambda: any(advice in each for each in pilot.app.exit_summary_lines()))
    for readonly in (True, False):
        async with watching(rig, job, hog, readonly=readonly) as pilot:
            await pilot.press("slash", *"state:queued", "enter")
            await until(pilot, lambda: len(pilot.app.main.overview.table.rows) == 1)
            await until(pilot, f"{job.pid} thaw queued by")
            await until(pilot, "queued a thaw")
            pilot.app.stop_waiting()
            if not readonly:
                await until(pilot, f"Cancelled the thaw of {job.pid}")
        assert bool(rig.seen(job).ledger.pending) == readonly
