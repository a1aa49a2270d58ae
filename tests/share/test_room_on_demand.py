"""Processes that start and grow on a shared card. The simulated one has 256 MiB."""

import os
import random
import signal
import time

import pytest
from helpers import cli, cli_json, command, eventually, in_background, listed, side_by_side, state
from sharers import asleep, claimed, newcomer, sharing, write_config

from ckpttui.helper.status import StatusPage
from ckpttui.model import State
from ckpttui.support.text import MIB

pytestmark = pytest.mark.usefixtures("helper_built")

OUT_OF_MEMORY = 2


def steps(job):
    return job.order("report")["steps"]


def started_with_env(rig, title="newcomer"):
    return newcomer(rig, title, environment=os.environ | cli_json("env"))


def test_without_a_sharer_the_stand_in_runs_out_of_memory(rig):
    rig.start(250)
    job = started_with_env(rig)
    assert job.order("make context") == OUT_OF_MEMORY


@pytest.mark.parametrize("way", ["plain", "mapped", "pool"])
def test_one_that_grows_gets_the_room_of_an_idle_one(rig, way):
    idle, growing = rig.start(150, zeros=0.9), rig.start(20, zeros=0.9)
    with sharing("--all") as sharer:
        claimed(rig, idle, growing)
        assert growing.order("allocate", mib=20, way=way) == 0 and not steps(idle)
        assert growing.order("allocate", mib=100, way=way) == 0
        assert state(idle.pid) is State.CHECKPOINTED
        assert idle.order("verify") and growing.order("verify")
        assert f"{growing.pid} asked for 100 MiB more" in sharer.said()


def test_a_checkpoint_that_loses_its_room_once_is_repeated_without_a_warning(rig):
    idle, growing = rig.start(150, zeros=0.9), rig.start(20, zeros=0.9)
    idle.order("fail", step="checkpoint", code=OUT_OF_MEMORY)
    with sharing("--all", "--no-park") as sharer:
        claimed(rig, idle, growing)
        assert growing.order("allocate", mib=100) == 0 and steps(idle).count("checkpoint") == 2
        assert "Leaving" not in sharer.said()


def test_a_newcomer_is_noticed_and_gets_room_for_its_context(rig):
    idle = rig.start(224, zeros=0.9)
    with sharing("--all") as sharer:
        claimed(rig, idle)
        job = newcomer(rig)
        claimed(rig, job)
        assert job.order("make context") == 0 and state(idle.pid) is State.CHECKPOINTED
        assert f"{job.pid} asked for a context" in sharer.said()


@pytest.mark.parametrize("way", ["env", "run"])
def test_one_that_starts_with_the_helper_waits_until_the_sharer_has_seen_it(rig, way):
    idle = rig.start(224, zeros=0.9)
    with sharing("--all") as sharer:
        claimed(rig, idle)
        sharer.process.send_signal(signal.SIGSTOP)
        job = started_with_env(rig) if way == "env" else newcomer(rig, wrapper=command("run", "--"))
        made = in_background(job.order, "make context")
        eventually(lambda: made.done() or rig.seen(job).helper.demand.awaits_sharer)
        sharer.process.send_signal(signal.SIGCONT)
        assert made.result() == 0 and state(idle.pid) is State.CHECKPOINTED


def test_one_that_no_sharer_wants_is_told_so_and_left_out(rig):
    with sharing("--all", "--exclude", "private") as sharer:
        claimed(rig, rig.start())
        job = started_with_env(rig, "private")
        assert job.order("make context") == 0
        with StatusPage.find(job.pid) as page:
            assert page.read().room.declined
        assert not sharer.of(job.pid)


def test_a_sharer_of_one_gpu_guards_a_newcomer_until_it_has_chosen(make_rig):
    rig = make_rig(gpus=2)
    idle = rig.start(224, zeros=0.9)
    with sharing("--gpu", "0") as sharer:
        here, elsewhere = newcomer(rig), newcomer(rig, gpu=1)
        claimed(rig, idle, here, elsewhere)
        assert elsewhere.order("make context") == 0 and not steps(idle)
        assert here.order("make context") == 0 and state(idle.pid) is State.CHECKPOINTED
        eventually(lambda: sharer.of(here.pid) and not sharer.of(elsewhere.pid))


@pytest.mark.parametrize("mib", [10_000, 150])
def test_what_no_eviction_could_help_fails_and_freezes_nobody(rig, mib):
    rig.start(100, "outsider", zeros=1)
    idle, greedy = rig.start(40, "shared"), rig.start(10, "shared")
    with sharing("--match", "shared"):
        claimed(rig, idle, greedy)
        assert greedy.order("allocate", mib=mib) == OUT_OF_MEMORY
        assert not steps(idle) and greedy.order("allocate", mib=100) == 0


@pytest.mark.parametrize("way", ["plain", "mapped", "pool"])
def test_the_room_for_a_checkpoint_is_never_given_away(rig, way):
    job = rig.start(200, zeros=1)
    with sharing("--all"):
        claimed(rig, job)
        while job.order("allocate", mib=4, way=way) == 0:
            assert rig.simulation.free_bytes(0) >= 26 * MIB
        assert rig.simulation.free_bytes(0) == 28 * MIB
        cli("freeze", job.pid)


@pytest.mark.parametrize("ending", ["killed", "stopped", "timed out"])
def test_a_wait_ends_with_the_sharer_or_after_the_stated_time(rig, ending):
    write_config(f'[share]\nroom_wait = "{"1s" if ending == "timed out" else "1h"}"')
    busy, job = rig.start(200, zeros=1), rig.start(10)
    busy.order("work", percent=90)
    with sharing("--all", "--turn", "1h", "--quiet", "1h") as sharer:
        claimed(rig, busy, job)
        result = in_background(job.order, "allocate", mib=100)
        if ending != "timed out":
            eventually(lambda: f"turn of {busy.pid}" in (listed(job.pid)["waiting_for"] or ""))
            seen = listed(job.pid)
            assert (seen["state"], seen["waiting"]) == ("running", True)
            assert seen["waiting_for_bytes"] == 100 * MIB
            sharer.kill() if ending == "killed" else sharer.stop()
        assert result.result() == OUT_OF_MEMORY and not steps(busy)
        assert listed(job.pid)["waiting"] is False


def test_two_that_grow_at_once_do_not_deadlock(rig):
    jobs = [rig.start(100, zeros=0.9), rig.start(100, zeros=0.9)]
    with sharing("--all"):
        claimed(rig, *jobs)
        assert side_by_side(lambda job: job.order("allocate", mib=100), jobs) == [0, 0]
        assert all(job.order("verify") for job in jobs)


def test_a_pool_that_fails_does_not_keep_the_room_that_a_checkpoint_needs(rig):
    idle, growing = rig.start(130, zeros=1), rig.start(10)
    with sharing("--all"):
        claimed(rig, idle, growing)
        assert growing.order("allocate", mib=150, way="pool", zeros=True) == 0
        assert state(idle.pid) is State.CHECKPOINTED


def test_a_restore_whose_room_was_taken_gets_more(rig):
    sleeper, idle = rig.start(100, "shared", zeros=1), rig.start(60, "shared", zeros=1)
    with sharing("--match", "shared") as sharer:
        claimed(rig, sleeper, idle)
        cli("freeze", sleeper.pid, "--wake")
        sleeper.order("pause restore")
        sleeper.order("keep calling", names=["cuLaunchKernel"], interval=60)
        eventually(lambda: "restore" in steps(sleeper))
        rig.start(120, "outsider", zeros=1)
        sleeper.order("continue restore")
        assert in_background(sleeper.order, "verify").result(60)
        assert "needs the room" in eventually(lambda: "Froze" in sharer.said() and sharer.said())


def test_a_shared_process_is_told_what_it_could_have(rig):
    rig.start(40, "outsider", zeros=1)
    idle, job = rig.start(150, "shared", zeros=1), rig.start(20, "shared", zeros=1)
    assert job.order("figures")["free"] == 46 * MIB
    with sharing("--match", "shared") as sharer:
        claimed(rig, idle, job)
        could_have = 256 - 40 - 20 - 28
        assert job.order("figures") == {"result": 0, "free": could_have * MIB, "total": 256 * MIB}
        assert not steps(idle) and job.order("allocate", mib=could_have) == 0
        assert job.order("figures")["free"] == 0
        job.order("free")
        assert job.order("figures")["free"] == could_have * MIB
        sharer.kill()
        during_restart = in_background(job.order, "figures")
        with sharing("--match", "shared") as sharer:
            assert during_restart.result()["free"] == could_have * MIB
            assert sharer.stop() == 0
        assert job.order("figures")["free"] == rig.simulation.free_bytes(0)


def test_one_that_polls_sleeps_and_its_polls_go_on_and_stay_true(rig):
    job = rig.start(20, "shared")
    with sharing("--match", "shared", "--idle", "1s") as sharer:
        job.order("keep polling", interval=0.05)
        sharer.await_status("asleep", job.pid)
        asleep_since, wakes = len(job.order("polls")), sharer.of(job.pid).wakes
        rig.start(100, "outsider", zeros=1)
        eventually(lambda: job.order("polls")[-1][0]["free"] == (256 - 100 - 20 - 28) * MIB)
        eventually(lambda: len(job.order("polls")) > asleep_since + 10)
        assert {(each[0]["result"], *each[1]) for each in job.order("polls")} == {
            (0, 0, 0, 1016, "Simulated GPU")
        }
        assert (sharer.of(job.pid).wakes, state(job.pid)) == (wakes, State.CHECKPOINTED)


def test_the_last_call_that_counted_as_work_is_shown(rig):
    job = rig.start(wrapper=command("run", "--"))
    assert listed(job.pid)["last_work_call"] is None
    for name in ("cuLaunchKernel", "cuMemcpyDtoH_v2", "cuStreamQuery", "cuMemGetInfo_v2"):
        job.order("call", name=name)
    assert listed(job.pid)["last_work_call"] == "cuMemcpyDtoH_v2"


def test_three_that_each_take_half_the_card_start_at_once(rig):
    def start_and_answer(number):
        job = started_with_env(rig, f"server {number}")
        assert job.order("make context") == 0
        assert [job.order("allocate", mib=30) for _ in range(4)] == [0] * 4
        return job

    with sharing("--all", "--turn", "1s"):
        claimed(rig, rig.start())
        servers = side_by_side(start_and_answer, range(3))
        assert all(side_by_side(lambda job: job.order("verify"), servers))


@pytest.mark.parametrize("eviction", ["--no-park", "--park"])
def test_five_that_grow_free_and_work_at_random_never_run_out(rig, eviction):
    def live(seed):
        chance, extra = random.Random(seed), 0
        time.sleep(chance.uniform(0, 1))
        job = newcomer(rig, zeros=0.9)
        claimed(rig, job)
        assert job.order("make context") == job.order("allocate", mib=60) == 0
        for _ in range(6):
            action = chance.choice(["grow", "grow", "free", "work"])
            if action == "grow" and extra < 3:
                way = chance.choice(["plain", "mapped", "pool"])
                assert job.order("allocate", mib=chance.choice([10, 40]), way=way) == 0
                extra += 1
            elif action == "free" and extra:
                assert job.order("free") == 0
                extra -= 1
            assert job.order("verify")
            time.sleep(chance.uniform(0, 0.3))

    with sharing("--all", "--turn", "1s", eviction) as sharer:
        side_by_side(live, range(5))
        assert "Made room" in sharer.said() and "Leaving" not in sharer.said()


def test_a_thaw_leaves_the_room_that_the_next_checkpoint_needs(make_rig):
    rig = make_rig(mib=76)
    jobs = [asleep(rig.start(30)) for _ in range(3)]
    with sharing("--all", "--turn", "0.3s"):
        for _ in range(2):
            assert all(side_by_side(lambda job: job.order("verify"), jobs))


def test_one_that_loads_with_pauses_lends_its_turn_at_each_and_gets_it_back(rig):
    """No turn ends here, so the loader would never come back if a pause cost it its own."""
    busy, loader = asleep(rig.start(150, "busy", zeros=1)), rig.start(120, "loader", zeros=1)
    with sharing("--all", "--turn", "1h", "--quiet", "0.5s") as sharer:
        claimed(rig, busy, loader)
        busy.order("work", percent=90)
        for pauses in (1, 2):
            eventually(lambda x=pauses: sharer.of(busy.pid).wakes >= x)
            assert in_background(loader.order, "allocate", mib=10).result(60) == 0
