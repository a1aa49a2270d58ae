"""Freezes that end by themselves: `--wake`, `--for`, `lend` and the API's `frozen`."""

import os
import shlex
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
from helpers import cli, cli_json, command, eventually, listed, start_cli, state, with_libcuda
from own_processes import own
from waits import frozen_jobs, queue

import ckpttui
from ckpttui.control.runner import run
from ckpttui.host import procfs
from ckpttui.model import Goal, WakeRule
from ckpttui.model.events import Request
from ckpttui.monitor.snapshots import Monitor
from ckpttui.room import obstacles
from ckpttui.support import log
from ckpttui.wake.waker import Waker

pytestmark = pytest.mark.usefixtures("helper_built")


def give_work(job):
    job.order("time events")


def sleeper_of(rig, job):
    return rig.seen(job).ledger.wake.owner


def await_exit(process):
    eventually(lambda: not procfs.is_alive(process))


def waits_for(rig, job):
    snapshot = rig.monitor.snapshot()
    return obstacles.why_waiting(snapshot.process(job.pid), snapshot)


def await_no_room(rig, job):
    eventually(lambda: "no room on GPU 0, which is held by" in (waits_for(rig, job) or ""))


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
    assert last_note() == f"{second.pid} had work" and not rig.seen(first).ledger.wake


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
    (earlier,) = frozen_jobs(rig, 38)
    with pytest.raises(ckpttui.Refused, match="never be thawed together"):
        ckpttui.freeze(earlier.pid, rig.start(38).pid, thaw_after=60)


def test_a_timed_thaw_waits_for_room_and_outlasts_a_member(make_rig):
    rig = make_rig(mib=64)
    survivor, victim = rig.start(8), rig.start(28)
    ckpttui.freeze(survivor.pid, victim.pid, thaw_after=3600)
    earlier = sleeper_of(rig, survivor)
    rig.start(40)
    ckpttui.freeze(survivor.pid, victim.pid, thaw_after=0.05)
    await_no_room(rig, victim)
    sleeper = sleeper_of(rig, survivor)
    victim.close()
    await_exit(sleeper)
    assert state(survivor.pid) == "running" and last_note() == "it was frozen for 50 ms"
    await_exit(earlier)


def test_the_rest_sleep_on_if_the_one_with_work_exits_while_there_is_no_room(make_rig):
    rig = make_rig(mib=64)
    quiet, busy = rig.start(8), rig.start(28)
    ckpttui.freeze(quiet.pid, busy.pid, wake=True)
    rig.start(40)
    give_work(busy)
    await_no_room(rig, busy)
    busy.close()
    eventually(lambda: not procfs.is_process(busy.pid))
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
    assert not rig.seen(job).ledger.wake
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
    cli("thaw", "--cancel", job.pid)
    await_exit(later)
    assert state(job.pid) == "checkpointed" and not rig.seen(job).ledger.wake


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


def test_lend_runs_the_command_when_nothing_matches(rig):
    job = rig.start()
    line = ("--match", "no-such-program", "--", "sh", "-c", "cat; exit 7")
    done = cli("lend", *line, input="typed\n", code=7)
    assert done.stdout == "typed\n" and "no loan" in done.stderr
    assert not cli("lend", "--dry-run", *line, input="typed\n", code=3).stdout
    assert not job.order("report")["steps"]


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


def end(pid):
    os.kill(pid, signal.SIGKILL)


def test_a_killed_lender_keeps_the_loan_until_its_command_has_ended(rig):
    job = rig.start()
    lender, borrower = start_loan(job)
    sleeper = sleeper_of(rig, job)
    lender.kill()
    lender.wait()
    time.sleep(2.5)  # for two of the worker's looks
    assert listed(job.pid)["lent_to"] == borrower and state(job.pid) == "checkpointed"
    end(borrower)
    await_exit(sleeper)
    assert state(job.pid) == "running"


def test_no_sleeper_is_thawed_into_a_loan(rig):
    lent, sleeper, queued = rig.start(), rig.start(), rig.start()
    cli("freeze", sleeper.pid, "--wake")
    cli("freeze", queued.pid)
    lender, borrower = start_loan(lent)
    give_work(sleeper)
    client = queue("thaw", queued.pid, "--wait")
    eventually(lambda: f"waits: The GPU is lent until {borrower} ends" in log.path().read_text())
    assert f"{sleeper.pid} waits. The GPU is lent until {borrower} ends" in cli("list").stderr
    assert state(sleeper.pid) == state(queued.pid) == "checkpointed"
    end(borrower)
    lender.communicate()
    assert client.wait() == 0 and sleeper.order("verify") and state(lent.pid) == "running"


@pytest.mark.parametrize("ends_first", [0, 1])
def test_an_overlapping_loan_ends_no_other_early(rig, ends_first):
    job = rig.start()
    loans = [start_loan(job), start_loan(job)]
    lender, borrower = loans.pop(ends_first)
    end(borrower)
    said = "Waiting: The GPU is lent" if ends_first == 0 else "will not thaw it"
    assert any(said in line for line in lender.stderr)
    if ends_first:
        lender.wait()
    assert state(job.pid) == "checkpointed"
    end(loans[0][1])
    loans[0][0].communicate()
    lender.wait()
    assert state(job.pid) == "running"


def test_a_loan_does_not_hold_up_the_loans_of_its_own_command(rig):
    outer, inner = rig.start(), rig.start()
    nested = command("lend", outer.pid, inner.pid, "--", "true")
    states = command("--get-state", "--pid", outer.pid, "--pid", inner.pid)
    script = f"{shlex.join(nested)} && {shlex.join(states)}"
    assert cli("lend", outer.pid, "--", "sh", "-c", script).stdout == "checkpointed\nrunning\n"


def test_the_thaw_comes_even_after_a_poll_has_met_a_bug(rig, monkeypatch):
    job, events, working = rig.start(), [], Monitor.snapshot
    cli("freeze", job.pid)
    frozen = [rig.seen(job)]

    def fail_once(*_):
        monkeypatch.setattr(Monitor, "snapshot", working)
        raise ValueError("a bug")

    monkeypatch.setattr(Monitor, "snapshot", fail_once)
    thaw = partial(run, host=rig.host, emit=lambda _: None)
    waker = Waker(Request(Goal.FREEZE, (job.pid,)), rig.host, thaw, events.append)
    waker.begin(frozen, WakeRule(seconds=0), frozen)
    assert not waker.run().error and state(job.pid) == "running"
    assert "ValueError('a bug')" in events[0].text


def test_lend_fails_if_the_lent_process_dies(rig):
    job, survivor = rig.start(), rig.start()
    killing = ("kill", "-KILL", own(job.pid))
    said = cli("lend", job.pid, survivor.pid, "--", *killing, code=1).stderr
    assert f"{job.pid} (stand-in) died while frozen" in said and state(survivor.pid) == "running"


def test_a_plain_freeze_keeps_a_sleeper_frozen(rig):
    job = rig.start()
    cli("freeze", job.pid, "--wake")
    sleeper = sleeper_of(rig, job)
    assert "This freeze keeps it frozen" in cli("freeze", job.pid).stderr
    give_work(job)
    await_exit(sleeper)
    assert state(job.pid) == "checkpointed"
    assert f"ckpttui thaw {job.pid}" in listed(job.pid)["waiting_for"]


def test_a_rule_outlasts_its_ledger_file(rig):
    job = rig.start()
    cli("freeze", job.pid, "--wake", "--note", "kept")
    for path in rig.host.ledger.directory.glob(f"ckpttui-{job.pid}-*"):
        path.unlink()
    eventually(lambda: rig.seen(job).is_asleep)
    assert listed(job.pid)["note"] == "kept" and job.order("verify")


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
