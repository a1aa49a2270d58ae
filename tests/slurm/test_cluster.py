"""The hooks under Debian's real Slurm, with stand-ins as jobs."""

import json
import os
import shlex
import signal

import pytest
from slurm_cluster import NODES, eventually, running_cluster

from ckpttui.support.text import MIB

pytestmark = pytest.mark.privileged

RETURNER = "ckpttui.slurm.epilog"


@pytest.fixture(scope="module")
def shared_cluster():
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    log, states = shared_cluster.log(), shared_cluster.node_states()
    print(log)
    shared_cluster.clear()
    assert "Traceback" not in log
    assert not [state for state in states if state.startswith("drain")]


def long_job(cluster, node, *options, **more):
    return cluster.submit("long", node, *options, **more).started(mib=64)


def start_in_place_of(urgent, long):
    """Waits for the urgent job, and checks that the long one has given way to it."""
    assert urgent.started().task.found_gpu_empty
    assert long.state == "SUSPENDED" and urgent.field("RestartCnt") == "0"
    return urgent


def test_each_urgent_job_takes_one_gpu_and_the_long_jobs_lose_nothing(cluster):
    # The second task of an array has the id of the whole array.
    array = cluster.submit("long", "n1", "--array=0-1").started(mib=64, tasks=2)
    first, second = sorted(array.tasks, key=lambda task: task.gpu)
    # Its name imitates the lines that say which GPU it has.
    name = "x\n   UserId=0\n   JOB_GRES=\n     Nodes=n1 Mem=1 GRES=shard:2(IDX:0-1)\n"
    failing = cluster.submit("urgent", "n1", f"--job-name={name}", script="{task}; exit 1")
    assert failing.started().task.found_gpu_empty and failing.task.gpu == 0
    assert sorted(array.state.split()) == ["RUNNING", "SUSPENDED"]
    assert not first.holds_gpu and not second.order("report")["steps"]

    cancelled = cluster.submit("urgent", "n1").started()
    assert cancelled.task.found_gpu_empty and array.state.split() == ["SUSPENDED"] * 2
    clocks = array.field("TimeUsed").split()
    cancelled.cancel()
    assert second.order("verify") and not first.holds_gpu
    (suspended,) = cluster.run("squeue", "-h", "-tSUSPENDED", "-OTimeUsed").split()
    assert suspended in clocks

    failing.end()
    assert first.order("verify") and sorted(array.state.split()) == ["RUNNING", "RUNNING"]
    assert failing.state == "FAILED"
    notes = cluster.ckpttui("n1", "history", "--json")
    assert f"job {array.id}_0 gave way to job {failing.id}" in notes


def give_ways(cluster, job):
    rows = json.loads(cluster.ckpttui(job.task.node, "usage", "--json"))["gave_way"]
    return [each for each in rows if each["job"] == job.id]


def rightmost_pane(tmux):
    """Its text, with the lines joined."""
    rows = (line.split("│") for line in tmux("capture-pane", "-p").splitlines())
    return " ".join(cells[-2].strip() for cells in rows if len(cells) > 2)


@pytest.mark.parametrize("node", NODES)
def test_list_the_screen_and_usage_say_who_gave_way_to_whom(cluster, tmux, node):
    long = long_job(cluster, node, script="srun {task}")
    urgent = start_in_place_of(cluster.submit("urgent", node), long)
    # On n1, the freezer follows the signal.
    state, status = "State:\tD" if node == "n1" else "State:\tT", f"/proc/{long.task.pid}/status"
    eventually(lambda: state in cluster.run("cat", status))
    note = f"job {long.id} gave way to job {urgent.id}"
    listing = cluster.ckpttui(node, "list")
    assert "checkpointed, stopped" in listing and note in listing
    tmux("new-session", "-d", "-x120", "-y36", shlex.join(cluster.screen(node)))
    eventually(lambda: note in rightmost_pane(tmux))
    (row,) = give_ways(cluster, long)
    assert (row["to_job"], row["gpu_bytes"], row["seconds"]) == (urgent.id, 64 * MIB, None)
    urgent.end()
    assert long.goes_on()
    eventually(lambda: give_ways(cluster, long)[0]["seconds"])
    line = f"Job {long.id} (root, 64 MiB) gave way to job {urgent.id} (root) for "
    assert cluster.ckpttui(node, "usage").count(line) == len(give_ways(cluster, long)) == 1


def test_an_urgent_job_that_follows_another_gets_its_own_line_in_usage(cluster):
    long = long_job(cluster, "n1")
    first = start_in_place_of(cluster.submit("urgent", "n1"), long)
    with cluster.scontrol("fail", "resume"):
        first.end()
        first.await_state("COMPLETED")  # or the second would get the other GPU
        second = start_in_place_of(cluster.submit("urgent", "n1"), long)
    found = [(each["to_job"], each["seconds"] is None) for each in give_ways(cluster, long)]
    assert found == [(first.id, False), (second.id, True)]
    long.cancel()
    second.end()
    eventually(lambda: all(each["seconds"] for each in give_ways(cluster, long)))


def test_a_damaged_account_of_usage_holds_no_job_up(cluster):
    account = cluster.simulations["n1"].directory / "usage.sqlite"
    account.write_text("not a database" * 100)
    try:
        long = long_job(cluster, "n1")
        start_in_place_of(cluster.submit("urgent", "n1"), long).end()
        assert long.goes_on() and "Move it away" in cluster.log()
    finally:
        account.unlink()


def test_a_gpu_serves_one_of_two_urgent_jobs_and_no_long_job_meanwhile(cluster):
    both = [cluster.submit("urgent", "n2", "--hold", "--no-requeue") for _ in range(2)]
    cluster.run("scontrol", "release", ",".join(job.id for job in both))
    winner = eventually(lambda: next((job for job in both if job.has_started), None)).started()
    (loser,) = (job for job in both if job is not winner)
    assert loser.was_requeued() and loser.field("Requeue") == "0"
    assert f"Job {winner.id}, of the same tier, has its GPU" in loser.field("Comment")
    loser.cancel()

    long = cluster.submit("long", "n2", "--comment=mine", "--gres=shard:1")
    assert long.was_requeued() and long.field("Comment") == "mine"
    winner.end()
    assert long.started().task.found_gpu_empty


def test_a_job_on_two_nodes_waits_for_the_urgent_jobs_on_both(cluster):
    long = cluster.submit("long", "n1,n2", script="srun {task}").started(mib=64, tasks=2)
    on_n1 = start_in_place_of(cluster.submit("urgent", "n1"), long)
    assert [task.holds_gpu for task in long.tasks] == [False, True]
    on_n2 = start_in_place_of(cluster.submit("urgent", "n2"), long)
    on_n1.end()
    eventually(lambda: "It has also given way on n2" in cluster.log())
    assert long.state == "SUSPENDED" and not any(task.holds_gpu for task in long.tasks)
    on_n2.end()
    assert long.goes_on()
    eventually(lambda: not cluster.processes(RETURNER))


def test_one_node_suspends_a_job_that_the_other_is_still_freezing(cluster):
    long = cluster.submit("long", "n1,n2", script="srun {task}").started(mib=64, tasks=2)
    with cluster.scontrol("hold", "suspend") as reached:
        long.tasks[1].order("kernel", seconds=5)
        urgent = cluster.submit("urgent", "n1,n2", script="srun {task}")
        reached()
        eventually(lambda: long.tasks[1].is_being_locked)
    assert all(task.found_gpu_empty for task in urgent.started(tasks=2).tasks)
    assert long.state == "SUSPENDED"
    urgent.end()
    assert long.goes_on()


def test_an_urgent_job_is_cancelled_between_the_freeze_and_the_suspend(cluster):
    long = long_job(cluster, "n1")
    with cluster.scontrol("hold", "suspend") as reached:
        urgent = cluster.submit("urgent", "n1")
        reached()
        urgent.cancel()
    assert long.goes_on() and not urgent.has_started


def test_a_long_job_fails_during_its_freeze_and_another_is_cancelled_while_frozen(cluster):
    failing, cancelled = long_job(cluster, "n1"), long_job(cluster, "n2")
    failing.task.order("kernel", seconds=60)
    urgent = [cluster.submit("urgent", node) for node in ("n1", "n2")]
    eventually(lambda: failing.task.is_being_locked)
    cluster.run("kill", "-KILL", failing.task.pid)
    assert urgent[0].started().task.found_gpu_empty
    start_in_place_of(urgent[1], cancelled)
    cancelled.cancel()
    cancelled.await_state("CANCELLED")
    assert failing.state == "FAILED" and all(job.task.order("verify") for job in urgent)


def test_a_prolog_that_is_killed_during_the_freeze_is_taken_up_by_the_second_try(cluster):
    long = long_job(cluster, "n1")
    long.task.order("kernel", seconds=3)
    urgent = cluster.submit("urgent", "n1")
    eventually(lambda: long.task.is_being_locked)
    (hook,) = cluster.processes("slurm", "prolog")
    hook.kill()
    start_in_place_of(urgent, long).end()
    assert long.goes_on()


def test_a_prolog_that_is_killed_with_its_script_costs_the_long_job_nothing(cluster):
    long = long_job(cluster, "n1")
    with cluster.scontrol("hold", "suspend") as reached:
        urgent = cluster.submit("urgent", "n1")
        reached()
        (hook,) = cluster.processes("slurm", "prolog")
        os.killpg(os.getpgid(hook.pid), signal.SIGKILL)
    assert long.goes_on() and not urgent.has_started
    assert cluster.node_states()[0] == "draining"  # Slurm does this for any prolog that fails
    cluster.run("scontrol", "update", "NodeName=n1", "State=RESUME")


def test_a_return_outlasts_slurms_errors_and_doctor_finds_one_that_was_killed(cluster):
    long = long_job(cluster, "n1")
    urgent = start_in_place_of(cluster.submit("urgent", "n1"), long)
    assert [each["level"] for each in slurm_findings(cluster)] == ["ok"]
    with cluster.scontrol("fail", "resume") as reached:
        urgent.end()
        reached()
        (returner,) = cluster.processes(RETURNER)
        returner.kill()
    (finding,) = slurm_findings(cluster)
    assert f"job {long.id} has given way, and nothing is bringing it back" in finding["message"]
    with cluster.scontrol("fail", "resume") as reached:
        cluster.ckpttui("n1", "slurm", "epilog")
        reached()
    assert long.goes_on()


def test_slurmd_is_restarted_during_a_prolog_and_killed_while_a_job_is_frozen(cluster):
    long = long_job(cluster, "n1")
    urgent = start_in_place_of(cluster.submit("urgent", "n1"), long)
    cluster.stop("n1", signal.SIGKILL)
    cluster.start_slurmd("n1")
    urgent.end()
    assert long.goes_on()

    with cluster.scontrol("hold", "suspend") as reached:
        urgent = cluster.submit("urgent", "n1")
        reached()
        cluster.stop("n1", signal.SIGKILL)
        cluster.start_slurmd("n1")
    long.await_state("SUSPENDED")
    urgent.cancel()
    assert long.goes_on()


def test_an_image_that_does_not_fit_the_jobs_memory_goes_to_the_spill_directory(cluster):
    # A stand-in's GPU memory counts against its limit too, which leaves no room for all its image.
    long = cluster.submit("long", "n1", "--mem=830").started(mib=400)
    with cluster.scontrol("hold", "suspend") as reached:
        urgent = cluster.submit("urgent", "n1")
        reached()
        assert cluster.listed(long.task)["image_disk_bytes"] > 300 * MIB
    start_in_place_of(urgent, long).end()
    assert long.goes_on()


def test_a_job_that_cannot_be_frozen_is_not_touched_and_the_urgent_one_does_not_start(cluster):
    long = long_job(cluster, "n1", script="WORLD_SIZE=8 {task} nccl")
    urgent = cluster.submit("urgent", "n1")
    assert urgent.was_requeued() and "uses NCCL" in urgent.field("Comment")
    urgent.cancel()
    ran = cluster.directory / "ran"
    srun = cluster.try_to_run("srun", "-purgent", "-wn1", "--gres=shard:1", "touch", ran)
    assert srun.returncode and not ran.exists()
    assert f"Job {long.id} cannot give way" in srun.stderr
    assert long.goes_on() and not long.task.order("report")["steps"]
    assert "SuspendTime=None" in cluster.run("scontrol", "show", "job", long.id)


def test_no_job_is_frozen_where_slurm_would_kill_it_for_its_image(cluster):
    long, settings = long_job(cluster, "n2"), cluster.directory / "more-settings"
    settings.write_text("JobAcctGatherParams = OverMemoryKill\n")
    try:
        urgent = cluster.submit("urgent", "n2")
        assert urgent.was_requeued() and "OverMemoryKill" in urgent.field("Comment")
    finally:
        settings.unlink()
    assert not long.task.order("report")["steps"]


def test_a_process_outside_slurm_keeps_either_job_off_the_gpu(cluster):
    long = long_job(cluster, "n2")
    urgent = start_in_place_of(cluster.submit("urgent", "n2"), long)
    with cluster.start_outside_slurm("n2", mib=460) as outsider:
        urgent.end()
        eventually(lambda: "There is no room on GPU 0" in cluster.log())
        assert long.state == "SUSPENDED"
        refused = cluster.submit("urgent", "n2")
        assert refused.was_requeued() and f"by pid {outsider.pid}" in refused.field("Comment")
        refused.cancel()
        assert not outsider.order("report")["steps"]
    cluster.ckpttui("n2", "slurm", "epilog")  # this only saves waiting for the next look
    assert long.goes_on()


def test_a_job_that_somebody_else_suspended_is_frozen_and_stays_suspended(cluster):
    # Without the variable, only its ancestors say which job it is.
    long = long_job(cluster, "n2", script="env -u SLURM_JOB_ID {task}")
    cluster.run("scontrol", "suspend", long.id)
    start_in_place_of(cluster.submit("urgent", "n2"), long).end()
    eventually(lambda: "This node did not suspend it" in cluster.log())
    assert long.state == "SUSPENDED"
    cluster.run("scontrol", "resume", long.id)
    assert long.goes_on()


def slurm_findings(cluster):
    findings = json.loads(cluster.ckpttui("n1", "doctor", "--json"))["findings"]
    return [each for each in findings if each["topic"] == "Slurm"]


def test_doctor_reads_the_live_settings(cluster):
    change = ("scontrol", "update", "PartitionName=urgent")
    cluster.run(*change, "PriorityTier=1", "OverSubscribe=NO")
    try:
        fixes = [each["fix"] for each in slurm_findings(cluster)]
    finally:
        cluster.run(*change, "PriorityTier=2", "OverSubscribe=FORCE:2")
    assert fixes == [
        "Give the urgent partition a higher PriorityTier",
        "Set OverSubscribe=FORCE:2 for urgent",
    ]


def test_either_job_times_out(cluster):
    """Slurm checks time limits only every 30 s."""
    survivor, expiring = long_job(cluster, "n1"), long_job(cluster, "n2", "--time=5")
    too_slow = start_in_place_of(cluster.submit("urgent", "n1", "--time=5"), survivor)
    with cluster.scontrol("hold", "suspend") as reached:
        urgent = cluster.submit("urgent", "n2")
        reached()
        for job in (too_slow, expiring):
            job.update("TimeLimit=-5")
        eventually(lambda: expiring.state != "RUNNING")
    assert urgent.started().task.found_gpu_empty and survivor.goes_on()
    for job in (too_slow, expiring):
        job.await_state("TIMEOUT")
