"""Whole transitions on stand-ins: groups, failures, interruptions and the ledger."""

import os
import random
import resource
import signal

import psutil
import pytest
from helpers import by_another_tool, cli, cli_json, eventually, listed, start_cli, state
from own_processes import own
from waits import frozen_jobs

from ckpttui.control.plan import make_plan
from ckpttui.control.runner import run
from ckpttui.host import procfs
from ckpttui.model import Goal, State
from ckpttui.model.events import Outcome, Request, StepFinished, StepStarted
from ckpttui.monitor.snapshots import Monitor
from ckpttui.support.text import MIB

PATHS = {State.RUNNING: (), State.LOCKED: ("lock",), State.CHECKPOINTED: ("lock", "checkpoint")}


def step_of(rig, job):
    return rig.seen(job).step


def test_freeze_and_thaw_keep_every_byte_and_do_nothing_twice(rig):
    job = rig.start()
    assert cli("freeze", job.pid).stdout.startswith(f"{job.pid} checkpointed: 8 MiB in")
    assert cli("freeze", job.pid).stdout == f"{job.pid} checkpointed, as before\n"
    cli("thaw", job.pid)
    cli("thaw", job.pid)
    assert job.order("report")["steps"] == ["lock", "checkpoint", "restore", "unlock"]
    assert job.order("verify")


def test_a_dry_run_shows_checks_and_steps_and_touches_nothing(rig):
    job = rig.start()
    output = cli("freeze", job.pid, "--dry-run").stdout
    assert "pass    Host memory" in output and f"would   checkpoint {job.pid}" in output
    assert "needs it checkpointed" in cli("restore", job.pid, "--dry-run", code=3).stdout
    cli("--readonly", "freeze", job.pid, code=3)
    assert job.order("report")["steps"] == []


def test_a_thaw_with_no_room_is_refused_and_wait_thaws_when_there_is(make_rig):
    rig = make_rig(mib=64)
    job = rig.start(32)
    cli("freeze", job.pid)
    hog = rig.start(40, "hog")
    assert f"{hog.pid} (hog) holds 40 MiB" in cli("thaw", job.pid, code=3).stderr

    impatient = start_cli("thaw", job.pid, "--wait")
    assert "Waiting" in impatient.stderr.readline()
    impatient.send_signal(signal.SIGINT)
    assert impatient.wait() == 3 and "restore" not in job.order("report")["steps"]

    patient = start_cli("thaw", job.pid, "--wait")
    assert "Waiting" in patient.stderr.readline()
    hog.close()
    assert patient.wait() == 0 and job.order("verify")


def test_a_forced_restore_strands_the_process_and_says_so(make_rig):
    rig = make_rig(mib=64)
    job = rig.start(32)
    cli("freeze", job.pid, "--note", "lent", "--no-guard", "--no-boost")
    rig.start(40)
    stock = ("--force", "--no-guard", "--no-boost")  # with the helper it would wait for room
    assert "ran out of memory" in cli("thaw", job.pid, *stock, code=1).stderr
    assert (listed(job.pid)["alarm"], listed(job.pid)["note"]) == ("stranded", "lent")


def test_room_is_checked_again_just_before_the_restore_and_the_swap_is_undone(make_rig):
    rig = make_rig(mib=96)
    into = rig.start(56)
    cli("freeze", into.pid)
    out = rig.start(24)

    def intrude(event):
        if isinstance(event, StepFinished) and event.step == "checkpoint":
            rig.start(48)

    finished = run(Request(Goal.SWAP, (out.pid, into.pid)), rig.host, intrude)
    assert finished.outcome is Outcome.FAILED and "would destroy" in finished.error
    assert (state(out.pid), state(into.pid)) == ("running", "checkpointed")
    assert "restore" not in into.order("report")["steps"] and out.order("verify")


def test_two_thaws_cannot_both_take_the_last_room(make_rig):
    rig = make_rig(mib=96)
    first, second = frozen_jobs(rig, 56, 56)
    refusals = []

    def race(event):
        # The first has seen room and has not taken it yet, so NVML shows the second the same room.
        if isinstance(event, StepStarted) and event.step == "restore":
            refusals.append(cli("thaw", second.pid, code=3).stderr)

    assert run(Request(Goal.THAW, (first.pid,)), rig.host, race).outcome is Outcome.DONE
    assert f"{first.pid} (stand-in) is being restored" in refusals[0]
    assert "restore" not in second.order("report")["steps"]
    assert first.order("verify")


def test_a_tree_is_frozen_through_a_launcher_that_uses_no_gpu(rig):
    jobs = [rig.start(), rig.start()]
    steps = cli_json("freeze", os.getpid(), "--tree", "--no-boost")["steps"]
    assert [each["step"] for each in steps] == ["lock", "lock", "checkpoint", "checkpoint"]
    steps = cli_json("thaw", os.getpid(), "--tree")["steps"]
    assert [each["step"] for each in steps] == ["restore", "restore", "unlock", "unlock"]
    assert all(job.order("verify") for job in jobs)


@pytest.mark.parametrize("seed", range(6))
def test_after_a_failure_at_any_step_every_state_is_reported_truly(rig, seed):
    chance = random.Random(seed)
    jobs = {job.pid: job for job in (rig.start(1) for _ in range(3))}

    def put(pid, wanted):
        back = {State.CHECKPOINTED: ("restore", "unlock"), State.LOCKED: ("unlock",)}
        by_another_tool(pid, *back.get(state(pid), ()), *PATHS[wanted])

    tried = 0
    while tried < 8:
        goal = chance.choice([Goal.FREEZE, Goal.THAW, Goal.SWAP])
        request = Request(
            goal, tuple(chance.sample(list(jobs), 2 if goal is Goal.SWAP else chance.randint(1, 3)))
        )
        start = {pid: chance.choice(list(PATHS)) for pid in jobs}
        for pid in jobs:
            put(pid, start[pid])
        moves = make_plan(request, Monitor(rig.host).snapshot(request.selection)).moves
        for failing in range(len(moves)):
            # Sometimes a step of the way back fails too.
            second = chance.choice([None, failing + 1, failing + 2])
            begun = []

            def sabotage(event, begun=begun, doomed=(failing, second)):
                if isinstance(event, StepStarted) and event.step != "prepare":
                    if len(begun) in doomed:
                        jobs[event.pid].order(
                            "fail", step=event.step, code=chance.choice([1, 2, 304, 999])
                        )
                    begun.append(event)

            finished = run(request, rig.host, sabotage)
            truth = {pid: job.order("report")["state"] for pid, job in jobs.items()}
            assert finished.outcome is Outcome.FAILED
            assert truth == start | {each.pid: each.state for each in finished.standings}
            assert truth == start or (second is not None and second < len(begun))
            for pid in jobs:
                put(pid, start[pid])
            tried += 1
    for pid, job in jobs.items():
        put(pid, State.RUNNING)
        assert job.order("verify")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP, signal.SIGINT, signal.SIGSTOP])
def test_a_transition_outlives_its_client(paced_rig, number):
    job = paced_rig.start(16)
    job.order("kernel", seconds=1)
    client = start_cli("freeze", job.pid)
    eventually(lambda: step_of(paced_rig, job))
    os.killpg(client.pid, number)
    eventually(lambda: paced_rig.seen(job).freezer and not paced_rig.seen(job).ledger.in_transition)
    client.kill()
    client.communicate()
    assert state(job.pid) == "checkpointed"


def test_a_second_operator_cannot_interleave_even_without_the_ledger(rig, tmp_path):
    job = rig.start()
    refusals = []

    def interfere(event):
        if isinstance(event, StepFinished) and event.step == "lock":
            refusals.append(cli("unlock", job.pid, "--force", code=3).stderr)
            for path in rig.host.ledger.directory.iterdir():
                path.unlink()
            refusals.append(cli("unlock", job.pid, "--force", code=3).stderr)

    assert run(Request(Goal.FREEZE, (job.pid,)), rig.host, interfere).outcome is Outcome.DONE
    assert "is running a freeze" in refusals[0] and "Another ckpttui" in refusals[1]


def test_a_killed_runner_leaves_a_flag_and_no_lock(rig):
    job = rig.start()
    job.order("kernel", seconds=1.5)
    client = start_cli("freeze", job.pid)
    eventually(lambda: job.order("report")["steps"])
    os.kill(rig.seen(job).ledger.record.runner.pid, signal.SIGKILL)
    assert client.wait() == 1 and "died" in client.stderr.read()
    eventually(lambda: rig.seen(job).alarm == "left locked")
    cli("thaw", job.pid)


def test_a_death_in_mid_step_is_reported_and_the_others_go_back(rig):
    other, doomed = rig.start(), rig.start()
    doomed.order("kernel", seconds=600)
    client = start_cli("freeze", other.pid, doomed.pid, "--timeout", "10m")
    eventually(lambda: doomed.order("report")["steps"])
    os.kill(doomed.pid, signal.SIGKILL)
    output, errors = client.communicate()
    assert client.returncode == 1 and "has exited" in errors
    assert (
        f"{other.pid} running, as before" in output
        and f"{doomed.pid} in an unknown state" in output
    )


def test_a_stopped_target_is_refused_even_by_force(rig):
    job = rig.start()
    os.kill(job.pid, signal.SIGSTOP)
    eventually(lambda: rig.seen(job).service.stopped)
    assert "kill -CONT" in cli("freeze", job.pid, "--force", code=3).stderr


def test_an_address_space_limit_is_foreseen_and_survived(rig):
    job = rig.start(64)
    limit = procfs.stat(job.pid).virtual_bytes + 16 * MIB
    psutil.Process(job.pid).rlimit(resource.RLIMIT_AS, (limit, limit))
    assert "RLIMIT_AS" in cli("freeze", job.pid, code=3).stderr
    assert "within the process's limits" in cli("freeze", job.pid, "--force", code=1).stderr
    assert state(job.pid) == "running"


def test_the_ledger_remembers_who_and_why_until_another_tool_takes_over(rig):
    job = rig.start(16)
    cli("freeze", job.pid, "--note", "lent to eval")
    found = listed(job.pid)
    assert (found["frozen_by"], found["note"], found["frozen_bytes"]) == (
        found["user"],
        "lent to eval",
        16 * MIB,
    )
    assert 0 <= found["frozen_seconds"] < 100 and "lent to eval" in cli("list").stdout
    by_another_tool(job.pid, "restore", "unlock", "lock", "checkpoint")
    assert listed(job.pid)["frozen_by"] is None and listed(job.pid)["frozen_bytes_estimated"]


def test_a_record_outlasts_polling(rig):
    job = rig.start()
    cli("freeze", job.pid)
    before = rig.seen(job)
    while (
        procfs.stat(job.pid, before.service.tid).work.cpu_ticks
        < before.ledger.record.work.cpu_ticks + 15
    ):
        state(job.pid)
    assert rig.seen(job).freezer == before.freezer


def test_the_record_is_written_before_the_step_and_the_ledger_stays_small(rig):
    gone, job, seen = rig.start(), rig.start(), []
    cli("freeze", gone.pid)
    gone.close()

    def look(event):
        if isinstance(event, StepStarted) and event.step != "prepare":
            seen.append(Monitor(rig.host).snapshot().process(job.pid).step)

    for goal in (Goal.FREEZE, Goal.THAW) * 2:
        run(Request(goal, (job.pid,)), rig.simulation.host(), look)
    assert seen == ["lock", "checkpoint", "restore", "unlock"] * 2
    assert [(each.pid, len(names)) for each, names in rig.host.ledger.index().items()] == [
        (job.pid, 1)
    ]


@pytest.mark.parametrize(
    "damage", [b"", b"{", b'{"version": 9}', b"[" * 99999, "fifo", "unwritable"], ids=range(6)
)
def test_a_damaged_record_never_blocks_a_thaw(rig, damage):
    job, directory = rig.start(), rig.host.ledger.directory
    cli("freeze", job.pid)
    (record,) = directory.glob(f"ckpttui-{job.pid}-*")
    record.unlink()
    if damage == "fifo":
        os.mkfifo(record)
    elif damage == "unwritable":
        directory.rename(directory.with_name("elsewhere"))
    else:
        record.write_bytes(damage)
    assert ("unrecorded" in cli("thaw", job.pid).stderr) == (damage == "unwritable")
    assert job.order("verify")


def test_a_full_disk_never_blocks_a_thaw(rig):
    job = rig.start()
    cli("freeze", job.pid)
    no_room = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # noqa: E731
    errors = cli("thaw", job.pid, preexec_fn=no_room).stderr
    assert "unrecorded" in errors and "Not saved in the history" in errors
    assert job.order("verify")


def test_a_dead_context_is_called_what_it_is(rig):
    job = rig.start()
    job.order("fail", step="lock", code=710)
    said = cli("freeze", job.pid, code=1).stderr
    assert "context is dead. Only restarting it frees" in said and "Xid" not in said


@pytest.mark.parametrize(("code", "cause"), [(801, "CUDA graph"), (999, "an earlier checkpoint")])
def test_a_failed_checkpoint_names_its_known_cause(rig, code, cause):
    job = rig.start()
    job.order("fail", step="checkpoint", code=code)
    assert cause in cli("freeze", job.pid, code=1).stderr and job.order("verify")


def test_a_swap_moves_the_image_of_one_that_is_frozen_already_to_disk(rig, helper_built, disk):
    leaving, coming = rig.start(), rig.start()
    cli("freeze", leaving.pid, coming.pid)
    cli("swap", leaving.pid, coming.pid, "--disk", disk)
    assert rig.seen(leaving).image_disk_bytes
    assert coming.order("verify")
    cli("thaw", leaving.pid)
    assert leaving.order("verify")


def test_messages_name_the_script_and_not_the_path_of_its_python(rig):
    job = rig.start(8, "/opt/conda/envs/research-2026/bin/python3 /home/ml/train.py")
    said = cli("lend", job.pid, "--", "kill", "-KILL", own(job.pid), code=1).stderr
    assert f"{job.pid} (python3 /home/ml/train.py)" in said
