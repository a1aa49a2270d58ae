"""The hooks' decisions in cases that the test cluster cannot produce at will."""

import pytest
from msgspec.structs import replace

from ckpttui.model import (
    Gpu,
    ImagePlace,
    LedgerEntry,
    Process,
    ProcessId,
    ReadFailure,
    Share,
    Snapshot,
    State,
)
from ckpttui.model.usage import GiveWay
from ckpttui.slurm import plan
from ckpttui.slurm.jobs import Job, JobState, Queue
from ckpttui.slurm.node_state import Displaced, NodeState
from ckpttui.support.text import GIB


def job(number, tier, *gpus, state=JobState.RUNNING, **more):
    return Job(number, number, "ann", tier, state, "n1", {"n1": frozenset(gpus)}, **more)


def running(pid, gpu, job="1", gib=40):
    shares = (Share(pid, f"GPU-{gpu}", gib * GIB),)
    return Process(ProcessId(pid, 1), "ann", "train", job=job, state=State.RUNNING, shares=shares)


def frozen(pid, gpu):
    was = running(pid, gpu)
    return replace(was, state=State.CHECKPOINTED, shares=(), image=ImagePlace(was.shares))


def snapshot(*processes, **changes):
    gpus = []
    for index in range(2):
        shares = tuple(x for p in processes for x in p.shares if x.gpu_uuid == f"GPU-{index}")
        used = sum(share.bytes for share in shares)
        gpu = Gpu(index, f"GPU-{index}", "card", 80 * GIB, used, 80 * GIB - used, shares=shares)
        gpus.append(replace(gpu, **changes))
    return Snapshot(0, "n1", gpus=tuple(gpus), processes=processes, uptime=100)


LONG, URGENT = job("1", 1, 0), job("2", 2, 0)
SUSPENDED = replace(LONG, state=JobState.SUSPENDED)


def before_start(seen, *others, suspended=()):
    queue = Queue("n1", 1, (URGENT, *others))
    return plan.before_start(URGENT, queue, NodeState(node="n1"), seen, {}, suspended)


def for_return(seen, *jobs, **entry):
    displaced = Displaced("1", {"2": GiveWay(0, "ann", "1", "ann", "2", 0)}, (ProcessId(7, 1),))
    displaced = replace(displaced, **entry)
    return plan.for_return(displaced, Queue("n1", 1, jobs), seen)


def test_of_a_job_with_two_gpus_only_the_processes_on_the_needed_one_are_frozen():
    both = job("1", 1, 0, 1)
    step = before_start(snapshot(running(7, 0), running(8, 1)), both)
    assert step == plan.Freeze(both, (ProcessId(7, 1),))


def test_a_job_that_holds_nothing_yet_is_suspended_once_it_has_started():
    assert before_start(snapshot(), LONG) == plan.Suspend(LONG)
    assert isinstance(before_start(snapshot(), replace(LONG, in_prolog=True)), plan.Wait)


def test_a_job_that_another_node_has_resumed_for_its_freeze_is_not_suspended_again():
    assert before_start(snapshot(frozen(7, 0)), LONG, suspended={"1"}) == plan.Start()


def test_a_process_that_is_being_restored_counts_although_nvml_omits_it():
    restoring = replace(frozen(7, 0), ledger=LedgerEntry(in_transition=True))
    assert isinstance(before_start(snapshot(restoring), SUSPENDED), plan.Freeze)


@pytest.mark.parametrize("unknown", ["shares", "used_bytes"])
def test_a_gpu_that_nvml_is_silent_about_is_not_taken_for_empty(unknown):
    assert isinstance(before_start(snapshot(**{unknown: None}), SUSPENDED), plan.Wait)


def test_a_small_holder_is_tolerated_and_an_ending_job_is_waited_for():
    assert before_start(snapshot(running(9, 0, job=None, gib=1))) == plan.Start()
    ending = replace(LONG, state=JobState.ENDING)
    assert isinstance(before_start(snapshot(running(7, 0)), ending), plan.Wait)


def test_with_three_tiers_the_lowest_job_waits_for_the_middle_one():
    middle = replace(URGENT, state=JobState.SUSPENDED)
    assert for_return(snapshot(frozen(7, 0)), SUSPENDED, middle, owes_resume=True) == plan.Keep()


def test_a_job_that_was_resumed_as_an_urgent_one_arrived_is_suspended_again():
    step = for_return(snapshot(frozen(7, 0)), LONG, URGENT, owes_resume=True)
    assert step == plan.Suspend(LONG)


def test_a_killed_hook_leaves_a_job_suspended_if_it_found_it_so():
    assert for_return(snapshot(running(7, 0)), LONG, owes_suspend=True) == plan.Suspend(LONG)


def test_a_job_is_not_forgotten_while_a_killed_hooks_freeze_may_still_begin():
    seen = snapshot(running(7, 0))
    assert isinstance(for_return(seen, LONG, freeze_may_begin_until=101), plan.Wait)
    assert for_return(seen, LONG, freeze_may_begin_until=99) == plan.Forget()


def test_a_process_that_could_not_be_read_is_not_taken_for_gone():
    seen = replace(snapshot(), read_failures=(ReadFailure(7, "no fds", "Try again"),))
    assert isinstance(for_return(seen, LONG), plan.Wait)


def test_a_process_that_outlives_its_job_is_thawed_after_the_urgent_job():
    assert for_return(snapshot(frozen(7, 0)), URGENT) == plan.Keep()
    assert for_return(snapshot(frozen(7, 0))) == plan.Thaw((ProcessId(7, 1),))


def test_a_parked_process_is_frozen_for_its_context_and_one_left_parked_is_thawed():
    parked = replace(running(7, 0, gib=1), state=State.PARKED)
    assert before_start(snapshot(parked), LONG) == plan.Freeze(LONG, (ProcessId(7, 1),))
    assert for_return(snapshot(parked), LONG) == plan.Thaw((ProcessId(7, 1),))
