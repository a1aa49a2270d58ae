"""Freezes that end by themselves: `--wake`, `--for`, `lend` and the API's `frozen`."""

import os
import signal
import subprocess
import sys
import time

import pytest
from helpers import cli, cli_json, command, eventually, listed, start_cli, state, with_libcuda
from waits import frozen_jobs

import ckpttui
from ckpttui.control.runner import run
from ckpttui.host import procfs
from ckpttui.model import Goal
from ckpttui.model.events import Request

pytestmark = pytest.mark.usefixtures("helper_built")


def give_work(job):
    job.order("time events")


def sleeper_of(rig, job):
    return rig.seen(job).ledger.pending.runner


def await_exit(process):
    eventually(lambda: not procfs.is_alive(process))


def await_no_room(rig, job):
    eventually(lambda: (pending := rig.seen(job).ledger.pending) and "no room" in pending.reason)


def at_once(rig, goal, job):
    assert run(Request(goal, (job.pid,)), rig.host, lambda _: None).outcome == "done"


def last_note():
    return max(cli_json("history")["transitions"], key=lambda each: each["began_at"])["note"]


def test_work_for_one_wakes_the_group_and_a_heartbeat_does_not(rig):
    first, second = rig.start(), rig.start()
    first.order("keep calling", names=["cuStreamQuery"], interval=0.01)
    said = cli("freeze", first.pid, second.pid, "--wake", "--for", "30m").stderr
    assert "thaws in 30 min, or when it has work" in said
    sleeper, beats = sleeper_of(rig, first), first.order("results")["cuStreamQuery"]["0"]
    os.kill(sleeper.pid, signal.SIGHUP)
    eventually(lambda: first.order("results")["cuStreamQuery"]["0"] > beats + 10)
    shown = listed(first.pid)
    assert shown["state"] == "checkpointed" and shown["thaws_on_work"]
    assert shown["thaws_at"] == pytest.approx(time.time() + 1800, abs=60)
    give_work(second)
    await_exit(sleeper)
    assert state(first.pid) == state(second.pid) == "running" and second.order("verify")
    assert last_note() == f"{second.pid} had work" and not rig.seen(first).ledger.pending


def test_wake_is_refused_without_the_guard_even_by_force(rig):
    job = rig.start()
    refusal = cli("freeze", job.pid, "--wake", "--no-guard", "--force", code=3).stderr
    assert "--wake needs the guard" in refusal and not job.order("report")["steps"]


def test_wake_is_refused_if_attaching_finds_that_the_guard_does_not_fit(rig, tmp_path):
    job = rig.start(wrapper=with_libcuda(tmp_path, "-DSTANDIN_ODD_ENTRY"))
    assert "--wake needs the guard" in cli("freeze", job.pid, "--wake", code=3).stderr
    assert not job.order("report")["steps"]


def test_a_group_that_could_never_return_together_is_refused(make_rig):
    rig = make_rig(mib=64)
    (earlier,) = frozen_jobs(rig, 40)
    with pytest.raises(ckpttui.Refused, match="never be thawed together"):
        ckpttui.freeze(earlier.pid, rig.start(40).pid, thaw_after=60)


def test_a_timed_thaw_waits_for_room_and_outlasts_a_member(make_rig):
    rig = make_rig(mib=64)
    survivor, victim = rig.start(8), rig.start(32)
    ckpttui.freeze(survivor.pid, victim.pid, thaw_after=3600)
    earlier = sleeper_of(rig, survivor)
    rig.start(40)
    ckpttui.freeze(survivor.pid, victim.pid, thaw_after=0.05)
    await_no_room(rig, survivor)
    sleeper = sleeper_of(rig, survivor)
    victim.close()
    await_exit(sleeper)
    assert state(survivor.pid) == "running" and last_note() == "it was frozen for 50 ms"
    os.kill(earlier.pid, signal.SIGTERM)


def test_the_rest_sleep_on_if_the_one_with_work_exits_while_there_is_no_room(make_rig):
    rig = make_rig(mib=64)
    quiet, busy = rig.start(8), rig.start(32)
    ckpttui.freeze(quiet.pid, busy.pid, wake=True)
    rig.start(40)
    give_work(busy)
    await_no_room(rig, quiet)
    busy.close()
    eventually(lambda: (pending := rig.seen(quiet).ledger.pending) and pending.schedule)
    assert quiet.order("report")["steps"] == ["lock", "checkpoint"]
    sleeper = sleeper_of(rig, quiet)
    give_work(quiet)
    await_exit(sleeper)
    assert state(quiet.pid) == "running"


def test_a_thaw_ends_it_so_that_a_later_freeze_is_not_woken(rig):
    job = rig.start()
    ckpttui.freeze(job.pid, wake=True)
    sleeper = sleeper_of(rig, job)
    at_once(rig, Goal.THAW, job)
    assert not rig.seen(job).ledger.pending
    at_once(rig, Goal.FREEZE, job)
    give_work(job)
    await_exit(sleeper)
    assert state(job.pid) == "checkpointed"


def test_a_later_schedule_replaces_it_and_cancel_leaves_it_frozen(rig):
    job = rig.start()
    ckpttui.freeze(job.pid, wake=True)
    earlier = sleeper_of(rig, job)
    ckpttui.freeze(job.pid, thaw_after=3600)
    later = sleeper_of(rig, job)
    give_work(job)
    await_exit(earlier)
    assert "still thaws in 59 min" in cli("freeze", job.pid).stderr
    cli("thaw", "--cancel", job.pid)
    await_exit(later)
    assert state(job.pid) == "checkpointed" and not rig.seen(job).ledger.pending


def test_a_worker_that_is_told_to_end_thaws_first(rig):
    job = rig.start()
    ckpttui.freeze(job.pid, wake=True)
    os.kill((sleeper := sleeper_of(rig, job)).pid, signal.SIGTERM)
    await_exit(sleeper)
    assert state(job.pid) == "running"


def test_lend_gives_the_command_its_streams_and_gives_back_only_what_it_took(rig):
    (stays,), job = frozen_jobs(rig, 8), rig.start()
    cli("lend", job.pid, "--", "/no/such/program", code=127)
    cli("lend", job.pid, "true", code=2)
    assert not job.order("report")["steps"]
    script = ("sh", "-c", 'cat; "$@"; exit 7', "sh", *command("--get-state", "--pid", job.pid))
    done = cli("lend", "--all", "--yes", "--", *script, input="typed\n", code=7)
    assert done.stdout == "typed\ncheckpointed\n"
    assert (state(job.pid), state(stays.pid)) == ("running", "checkpointed")


def start_loan(job, *program):
    """The command is running by the time this returns its pid."""
    lender = start_cli("lend", job.pid, "--", *program or ("sh", "-c", "echo $$; exec sleep 60"))
    return lender, int(lender.stdout.readline())


@pytest.mark.parametrize("victim", ["command", "lender", "worker"])
def test_lend_thaws_and_ends_by_the_signal_that_ended_the_command(rig, victim):
    job = rig.start()
    lender, borrower = start_loan(job)
    if victim == "worker":
        os.kill(sleeper_of(rig, job).pid, signal.SIGKILL)
    number = signal.SIGTERM if victim == "lender" else signal.SIGKILL
    os.kill(lender.pid if victim == "lender" else borrower, number)
    lender.communicate()
    assert lender.returncode == -number and state(job.pid) == "running"


HOLDS_THE_GPU = """
import os, signal
from pathlib import Path
from ckpttui.demo import fleet, gpu
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
with fleet.start_stand_in(gpu.Simulation(Path(os.environ["CKPTTUI_SIMULATION"])), "eval", 8 << 20):
    print(os.getpid(), flush=True)
    signal.sigtimedwait([signal.SIGUSR1], 60)
signal.sigtimedwait([signal.SIGUSR1], 60)
"""


def test_after_the_lender_is_killed_the_thaw_waits_only_while_the_command_uses_the_gpu(rig):
    job = rig.start()
    lender, borrower = start_loan(job, sys.executable, "-c", HOLDS_THE_GPU)
    sleeper, questions = sleeper_of(rig, job), job.order("report")["queries"]
    lender.kill()
    eventually(lambda: job.order("report")["queries"] >= questions + 2)  # two looks
    assert job.order("report")["steps"] == ["lock", "checkpoint"]
    os.kill(borrower, signal.SIGUSR1)
    await_exit(sleeper)
    assert state(job.pid) == "running" and procfs.is_process(borrower)
    os.kill(borrower, signal.SIGKILL)
    lender.communicate()


def test_frozen_thaws_when_its_caller_is_killed(rig):
    job = rig.start()
    program = f"import ckpttui, os\nwith ckpttui.frozen({job.pid}): os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    eventually(lambda: job.order("report")["steps"] == ["lock", "checkpoint", "restore", "unlock"])


def test_a_thaw_that_is_not_due_does_not_count_as_queued_in_the_metrics(rig):
    job = rig.start()
    cli("freeze", job.pid, "--for", "1h")
    assert "ckpttui_process_queued_seconds{" not in cli("metrics", "--once").stdout
    assert listed(job.pid)["thaws_at"]
    cli("thaw", job.pid)


def test_lend_gives_the_command_the_terminal_and_thaws_after_ctrl_c(rig, tmux):
    job = rig.start()
    script = 'echo ready; read word; echo "got $word"; sleep 600'
    tmux.start("lend", job.pid, "--", "sh", "-c", script)
    tmux.wait_for("ready")
    tmux("send-keys", "hello", "Enter")
    tmux.wait_for("got hello")
    assert state(job.pid) == "checkpointed"
    tmux("send-keys", "C-c")
    eventually(lambda: listed(job.pid)["state"] == "running")
