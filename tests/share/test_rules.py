"""`[[share.rules]]`, a config that changes, and a restart. The simulated GPU has 256 MiB."""

import pytest
from helpers import cli, eventually, in_background, listed, state
from sharers import claimed, newcomer, sharing, write_config

from ckpttui.helper.status import StatusPage
from ckpttui.model import State
from ckpttui.support.text import MIB

pytestmark = pytest.mark.usefixtures("helper_built")

OUT_OF_MEMORY = 2


def steps(job):
    return job.order("report")["steps"]


def rules(*each, share=""):
    return write_config(f"[share]\n{share}\n" + "".join(f"[[share.rules]]\n{x}\n" for x in each))


def busy(job):
    job.order("work", percent=90)
    return job


def test_the_first_rule_that_matches_counts(rig):
    rules('match = "database"\nexempt = true', 'match = "notebook"\nidle = "0.2s"', 'idle = "1h"')
    exempt, quick, slow = (rig.start(8, x) for x in ("notebook database", "notebook", "trainer"))
    with sharing("--all", "--idle", "0.1s") as sharer:
        sharer.await_status("asleep", quick.pid)
        sharer.await_status("left alone", exempt.pid)
        assert "rule 1 exempts it" in sharer.said() and not steps(exempt) and not steps(slow)


def test_an_exempt_process_gets_room_and_gives_none(rig):
    rules('match = "database"\nexempt = true')
    exempt, other = rig.start(100, "database", zeros=1), rig.start(100, zeros=1)
    with sharing("--all"):
        claimed(rig, exempt, other)
        assert other.order("allocate", mib=100) == OUT_OF_MEMORY
        assert exempt.order("allocate", mib=100) == 0
        assert not steps(exempt) and state(other.pid) is State.CHECKPOINTED


def test_a_rule_keeps_slurm_jobs_out(rig, monkeypatch):
    rules('job = "*"\nexempt = true')
    other = rig.start()
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    job = rig.start()
    monkeypatch.delenv("SLURM_JOB_ID")
    with sharing("--all", "--idle", "0.2s") as sharer:
        sharer.await_status("asleep", other.pid)
        sharer.await_status("left alone", job.pid)
        assert not steps(job)


@pytest.mark.parametrize("way", ["plain", "mapped", "pool"])
def test_max_memory_caps_what_it_is_told_of_and_what_it_gets(rig, way):
    rules('max_memory = "64MiB"')
    job = rig.start(20, zeros=1)
    with sharing("--all") as sharer:
        claimed(rig, job)
        assert job.order("figures") == {"result": 0, "free": 44 * MIB, "total": 64 * MIB}
        assert job.order("allocate", mib=40, way=way) == 0
        assert job.order("allocate", mib=6, way=way) == OUT_OF_MEMORY
        assert rig.simulation.free_bytes(0) == 196 * MIB
        eventually(lambda: "its max_memory is 64 MiB" in sharer.said())
        assert job.order("free") == job.order("allocate", mib=44, way=way) == 0


def test_max_memory_covers_arrays_and_the_size_of_the_device(rig):
    rules('max_memory = "64MiB"')
    with sharing("--all"):
        claimed(rig, job := rig.start(20, zeros=1))
        assert job.order("total memory") == 64 * MIB
        assert job.order("allocate", mib=50, way="array") == OUT_OF_MEMORY
        assert job.order("allocate", mib=30, way="array") == 0


@pytest.mark.parametrize("on_demand", ["true", "false"])
def test_max_memory_counts_the_context_and_holds_without_room_on_demand(rig, on_demand):
    rules('max_memory = "100MiB"', share=f"room_on_demand = {on_demand}")
    with sharing("--all"):
        claimed(rig, job := newcomer(rig))
        assert job.order("make context") == 0
        assert job.order("allocate", mib=100) == OUT_OF_MEMORY
        with StatusPage.find(job.pid) as page:
            assert b"its max_memory is 100 MiB" in page.read().notice.text
        assert job.order("allocate", mib=86) == 0
        assert 96 * MIB <= listed(job.pid)["gpu_bytes"] <= 100 * MIB  # the helper takes 3 MiB


def test_a_context_that_does_not_fit_under_max_memory_is_refused(rig):
    rules('max_memory = "1MiB"')
    with sharing("--all"):
        claimed(rig, job := newcomer(rig))
        assert job.order("make context") == OUT_OF_MEMORY
        with StatusPage.find(job.pid) as page:
            assert b"its max_memory is 1" in page.read().notice.text
        assert rig.simulation.free_bytes(0) == 256 * MIB


def test_without_room_on_demand_nobody_is_moved_for_an_allocation(rig):
    rules(share="room_on_demand = false")
    idle, growing = rig.start(200, zeros=1), rig.start(10)
    with sharing("--all"):
        claimed(rig, idle, growing)
        assert growing.order("allocate", mib=100) == OUT_OF_MEMORY and not steps(idle)


def test_a_higher_priority_does_not_wait_out_a_turn(rig):
    rules('match = "urgent"\npriority = 5')
    low, high = busy(rig.start(200, zeros=1)), rig.start(10, "urgent")
    with sharing("--all", "--turn", "1h", "--quiet", "1h"):
        claimed(rig, low, high)
        assert high.order("allocate", mib=100) == 0 and state(low.pid) is State.CHECKPOINTED


def test_a_lower_priority_is_not_starved(rig):
    rules('match = "urgent"\npriority = 5')
    high, low = busy(rig.start(200, "urgent", zeros=1)), rig.start(10)
    with sharing("--all", "--turn", "0.5s", "--quiet", "1h"):
        claimed(rig, low, high)
        assert low.order("allocate", mib=100) == 0 and "checkpoint" in steps(high)


def test_a_changed_config_is_read_again_and_a_bad_one_is_named(rig):
    path = rules('match = "kept"\nexempt = true', share='all = true\nidle = "0.2s"')
    job = rig.start(8, "kept")
    with sharing() as sharer:
        sharer.await_status("left alone", job.pid)
        path.write_text("[share]\nidel = 3")
        eventually(lambda: "Keeping the old settings" in sharer.said())
        assert str(path) in sharer.said() and "idel" in sharer.said()
        path.unlink()
        eventually(lambda: "has gone" in sharer.said())
        assert not steps(job)
        rules(share='all = true\nidle = "0.2s"')
        sharer.await_status("asleep", job.pid)


def test_a_sleeper_that_a_new_config_leaves_out_still_wakes(rig):
    rules(share='match = "old"\nidle = "0.2s"')
    job = rig.start(8, "old")
    with sharing() as sharer:
        sharer.await_status("asleep", job.pid)
        rules(share='match = "new"\nidle = "0.2s"')
        eventually(lambda: "again" in sharer.said())
        assert job.order("verify")
        eventually(lambda: not sharer.of(job.pid))
        assert state(job.pid) is State.RUNNING


def test_keep_asleep_wakes_nobody_and_idle_times_survive_it(rig):
    rules('match = "awake"\nidle = "1h"')
    sleeper, awake = rig.start(8, "sleeper"), rig.start(8, "awake")
    with sharing("--all", "--idle", "0.2s", "--keep-asleep") as sharer:
        sharer.await_status("asleep", sleeper.pid)
        idle = eventually(lambda: (x := listed(awake.pid)["idle_seconds"]) and x > 3 and x)
        assert sharer.stop() == 0 and steps(sleeper) == ["lock", "checkpoint"]
    work = in_background(sleeper.order, "verify")
    with sharing("--all") as sharer:
        assert work.result() and "Leaving" not in sharer.said()
        assert listed(awake.pid)["idle_seconds"] > idle


@pytest.mark.parametrize(
    ("rule", "named"),
    [
        ('priority = "high"', "priority"),
        ('max_memory = "lots"', "max_memory"),
        ('match = "("', "match"),
        ("exmept = true", "exmept"),
    ],
)
def test_a_bad_rule_is_named(rig, rule, named):
    rules(rule)
    assert named in cli("share", "--all", code=2).stderr
