"""The arbiter's decisions on made-up snapshots of a GPU with 80 GiB."""

import pytest
import samples
from arbiters import (
    GPU,
    RULE,
    SHARER,
    Stepper,
    asking,
    filler,
    frozen,
    only,
    parked,
    running,
    stopped,
)
from msgspec.structs import replace
from samples import changed, parkable

from ckpttui.arbiter.events import (
    Answer,
    Done,
    Evict,
    FailHeldCalls,
    Failure,
    Log,
    SetReserve,
    Thaw,
)
from ckpttui.control.checks import room
from ckpttui.model import Freezer, Goal, Limit, Pending, ProcessId, Record, State, Traits
from ckpttui.model.demand import Demand
from ckpttui.model.events import Request, Verdict
from ckpttui.model.gpu import CHECKPOINT_ROOM, ComputeMode
from ckpttui.room import account
from ckpttui.settings.config import ShareRule
from ckpttui.support.text import GIB, MIB

ASKED = Pending(ProcessId(98, 1), "ml", Goal.THAW, samples.NOW, "", by_hand=True)
MARGIN = 768 * MIB


def evicted(effects):
    """The GiB that each pid parks, or `None` for a freeze."""
    orders = only(Evict, effects)
    return {y.pid: x.park_bytes and x.park_bytes / GIB for x in orders for y in x.processes}


def after_a_turn(*members, config=None, **options):
    """The effects once these have been as they are for longer than a turn."""
    arbiter = Stepper(**config or {})
    arbiter.observe(*(changed(x, waiting=False, demand=None) for x in members), **options)
    return arbiter.settle(*members, at=40, **options)


def short_by(gib, *holders):
    """A sleeper with work that lacks this much beside the holders, the margin included."""
    free = 80 * GIB - sum(each.gpu_bytes for each in holders)
    return frozen(9, gib + (free - MARGIN - account.THAW_MARGIN) / GIB, waiting=True)


def quiet(process, seconds):
    return changed(process, seconds_since_work=seconds)


def test_the_least_recently_used_parks_first_and_only_the_shortfall():
    two = quiet(parkable(1, 20.5), 9), quiet(parkable(2, 20.5), 5)
    assert evicted(after_a_turn(*two, short_by(3, *two))) == {1: 3}
    assert evicted(after_a_turn(*two, short_by(25, *two))) == {1: 20, 2: 5}
    assert evicted(after_a_turn(*two, short_by(40.25, *two))) == {1: None, 2: 19.75}
    no_park = after_a_turn(*two, short_by(25, *two), config={"park": False})
    assert evicted(no_park) == {1: None, 2: None}


def test_one_that_grows_gets_the_shortfall_and_then_twice_as_much_up_to_an_eighth_of_the_gpu():
    arbiter, size, parked_gib, parks = Stepper(), 9.25, 0, []
    arbiter.observe(parkable(1, 70), running(2, size))
    for now in range(40, 47):
        holder = parkable(1, 70, parked_gib, wake=RULE if parked_gib else None)
        job = asking(running(2, size), 1 / 32, at=now)
        (order,) = only(Evict, arbiter.observe(holder, job, at=now))
        arbiter.tell(Done(order, now))
        parks.append(order.park_bytes / GIB)
        size, parked_gib = size + parks[-1], parked_gib + parks[-1]
        assert only(Answer, arbiter.observe(parkable(1, 70, parked_gib, wake=RULE), job, at=now))
    assert parks == [1 / 32, 0.625, 1.25, 2.5, 5, 10, 10]


def test_it_is_frozen_if_a_park_frees_under_half_or_contexts_take_an_eighth_of_the_gpu():
    for context_gib, expected in ((2, 1), (2.5, None)):
        job = parkable(1, 4, context_gib=context_gib)
        assert evicted(after_a_turn(job, short_by(1, job))) == {1: expected}
    for context_gib, expected in ((9.5, 1), (9.75, None)):
        both = parkable(1, 20), parkable(2, 30, 30 - context_gib, context_gib, wake=RULE)
        assert evicted(after_a_turn(*both, short_by(1, *both))) == {1: expected}


def test_without_room_for_a_checkpoint_a_park_makes_some_first():
    big, small = running(1, 40), parkable(2, 4)
    waiter = frozen(3, 30, waiting=True)
    for free, expected in ((CHECKPOINT_ROOM, {1: None}), (14 * MIB, {2: 28 / 1024})):
        others = [filler(big, small, leaving=free)]
        assert evicted(after_a_turn(big, small, waiter, others=others)) == expected


def test_on_a_card_with_no_way_out_nothing_is_promised_and_the_reason_is_given():
    arbiter, idle, job = Stepper(), running(1, 40), running(2)
    others = [filler(idle, job, leaving=14 * MIB)]
    arbiter.observe(idle, job, others=others)
    (answer,) = only(Answer, arbiter.observe(idle, asking(job, 1, at=3), at=3, others=others))
    assert not answer.granted and "that a checkpoint needs" in arbiter[1].sharing.left_alone


def test_a_context_that_could_be_frozen_only_into_an_exempt_ones_room_is_not_promised():
    arbiter, sleeper = Stepper(rules=(ShareRule(match=("hog",), exempt=True),)), parked(1, 40)
    job = running(2)
    exempt = changed(filler(sleeper, job, leaving=14 * MIB), guarded=True)
    arbiter.observe(sleeper, job, exempt)
    effects = arbiter.observe(sleeper, asking(job, 0.25, at=3), exempt, at=3)
    assert [each.granted for each in only(Answer, effects)] == [False] and not evicted(effects)
    assert arbiter[2].obtainable == {GPU: 0}


def test_a_waiter_is_parked_a_little_if_nobody_else_can_make_the_room_for_a_checkpoint():
    big, job = running(1, 40), asking(parkable(2, 4), 30, at=40)
    others = [filler(big, job, leaving=14 * MIB)]
    assert evicted(after_a_turn(big, job, others=others)) == {2: 28 / 1024}


def reserves_set(effects):
    return {each.process.pid: each.gpu_uuid for each in only(SetReserve, effects)}


@pytest.mark.parametrize(
    ("count", "free_mib", "takers"), [(1, 28, 1), (1, 27, 0), (2, 55, 0), (2, 56, 1), (2, 84, 2)]
)
def test_reserves_leave_a_checkpoints_room_free_for_a_neighbour(count, free_mib, takers):
    jobs = [running(pid, reserves=()) for pid in range(1, count + 1)]
    effects = Stepper().settle(*jobs, others=[filler(*jobs, leaving=free_mib * MIB)])
    assert [each.gpu_uuid for each in only(SetReserve, effects)] == [GPU] * takers


def test_its_own_reserve_is_among_what_a_process_is_told_that_it_could_have():
    arbiter = Stepper()
    arbiter.observe(asking(running(1, 10, reserves=(GPU,)), 1))
    assert arbiter[1].obtainable == {GPU: 70 * GIB + account.LEAST_FREE - MARGIN}


def test_no_reserve_is_taken_from_room_that_is_meant_for_a_waiter():
    arbiter, both = Stepper(), (running(1, reserves=()), frozen(2, waiting=True))
    effects = arbiter.settle(*both)
    effects += arbiter.observe(*both, others=[filler(*both, leaving=GIB + 48 * MIB)])
    assert only(Thaw, effects) and not reserves_set(effects)


def test_a_reserve_is_given_up_by_one_that_will_not_be_frozen_or_is_no_longer_shared():
    arbiter, job = Stepper(), running(1, reserves=(GPU,))
    assert not reserves_set(arbiter.observe(job))
    assert reserves_set(arbiter.observe(others=[job])) == {1: None}
    assert reserves_set(arbiter.observe(changed(job, guard_obstacle="it is odd"))) == {1: None}


def test_on_a_full_card_a_freeze_uses_its_own_reserve_or_else_a_neighbours():
    def effects(own):
        both = running(1, 40, reserves=own), running(2, 4, reserves=(GPU,))
        others = [filler(*both, leaving=14 * MIB)]
        return after_a_turn(*both, frozen(3, 30, waiting=True), others=others)

    assert (evicted(effects((GPU,))), reserves_set(effects((GPU,)))) == ({1: None}, {})
    assert (evicted(effects(())), reserves_set(effects(()))) == ({}, {2: None})


def test_a_parked_waiter_gives_up_its_reserve_only_if_that_lets_it_fit():
    for lacking_mib, expected in ((20, {1: None}), (22, {})):
        waiter = parked(1, 10, waiting=True, reserves=(GPU,))
        others = [filler(waiter, leaving=waiter.parked_bytes - lacking_mib * MIB)]
        assert reserves_set(Stepper().settle(waiter, others=others)) == expected


def limited(process, room_gib):
    limit = Limit(f"memory.max of {process.pid}", room_gib * GIB)
    return changed(process, traits=replace(process.traits, limits=(limit,)))


def test_an_idle_one_that_cannot_be_frozen_is_said_to_be_left_alone():
    def reason(free, room_gib=100):
        arbiter, job = Stepper(), limited(parkable(1, 4, gpu_idle_seconds=600), room_gib)
        effects = arbiter.observe(job, others=[filler(job, leaving=free)])
        assert not evicted(effects) and "Leaving 1 " in only(Log, effects)[0].line
        return arbiter[1].sharing.left_alone

    assert "that a checkpoint needs" in reason(14 * MIB)
    assert "neither in host memory nor on disk" in reason(GIB, room_gib=1)


@pytest.mark.parametrize("cause", ["a trial keeps memory", "NVML's totals are older than its list"])
def test_nobody_else_is_moved_for_a_waiter_until_its_parks_are_over(cause):
    arbiter, two = Stepper(), (quiet(parkable(1, 20.5), 9), quiet(parkable(2, 20.5), 5))
    waiter = short_by(25, *two)
    arbiter.observe(*two)
    first, second = only(Evict, arbiter.settle(*two, waiter, at=40))
    arbiter.tell(Done(first, 41))
    kept = 1 / 256 if "trial" in cause else 0
    done = parkable(1, 20.5 + kept, 20, 0.5 + kept, wake=RULE, seconds_since_work=10)
    host = samples.snapshot(done, parkable(2, 20.5, 1), waiter, uptime=41)
    (gpu,), late = host.gpus, 0 if kept else GIB // 8
    gpu = replace(gpu, used_bytes=gpu.used_bytes + late, free_bytes=gpu.free_bytes - late)
    assert not evicted(arbiter.show(replace(host, gpus=(gpu,)), host.processes))
    arbiter.tell(Done(second, 42))
    effects = arbiter.settle(done, parkable(2, 20.5, 5, wake=RULE), waiter, at=42)
    assert (evicted(effects), bool(only(Thaw, effects))) == ({2: kept} if kept else {}, not kept)


def test_room_that_was_coming_anyway_is_not_logged_as_made():
    arbiter, job = Stepper(), running(2, 9)
    arbiter.observe(parkable(1, 70), job)
    (park,) = only(Evict, arbiter.observe(parkable(1, 70), asking(job, 10, at=40), at=40))
    for parked_gib, is_logged in ((2, True), (3, False)):
        arbiter.observe(parkable(1, 70, parked_gib - 2), asking(job, 2, at=41), at=41)
        effects = arbiter.settle(parkable(1, 70, parked_gib), asking(job, 2, at=41), at=41)
        assert only(Answer, effects)
        assert any("Made room" in each.line for each in only(Log, effects)) == is_logged
    assert arbiter[1].place.order is park


def test_a_context_never_gets_the_room_of_a_checkpoint():
    newcomer = asking(running(1, shares=()), None)
    for free_mib, granted in ((668, True), (667, False)):
        effects = Stepper().settle(newcomer, others=[filler(leaving=free_mib * MIB)])
        assert only(Answer, effects)[0].granted == granted


@pytest.mark.parametrize(("spare_mib", "fits"), [(28, True), (20, False)])
def test_a_context_is_freed_before_a_thaw_leaves_no_room_for_a_checkpoint(spare_mib, fits):
    sleeper = parked(1, 10)
    others = [filler(sleeper, leaving=40 * GIB + spare_mib * MIB)]
    effects = Stepper().settle(sleeper, frozen(2, 40, waiting=True), others=others)
    assert (bool(only(Thaw, effects)), evicted(effects)) == (fits, {} if fits else {1: None})


@pytest.mark.parametrize(("spare_mib", "beside"), [(58, True), (57, False)])
def test_a_freeze_waits_for_a_thaw_that_would_leave_no_room_for_its_placeholder(spare_mib, beside):
    arbiter, waiter = Stepper(), frozen(3, 1, waiting=True)
    idle = parked(1, 10, seconds_since_work=600)
    others = [filler(idle, leaving=GIB + account.THAW_MARGIN + spare_mib * MIB)]
    (thaw,) = only(Thaw, arbiter.settle(waiter, others=[idle, *others]))
    assert evicted(arbiter.observe(idle, waiter, others=others)) == ({1: None} if beside else {})
    arbiter.tell(Done(thaw, 1))
    assert beside or evicted(arbiter.observe(idle, running(3), at=1, others=others)) == {1: None}


def test_room_for_a_placeholder_is_kept_from_the_others_until_the_freeze_is_over():
    idle, arbiter = parked(1, 10, seconds_since_work=600), Stepper()
    others = [filler(idle, running(2), leaving=GIB + MARGIN + 31 * MIB)]
    (freeze,) = only(Evict, arbiter.observe(idle, running(2), others=others))
    assert arbiter.state.promised[SHARER] == {GPU: 32 * MIB}
    growing = asking(running(2), 1)
    assert not only(Answer, arbiter.settle(idle, growing, others=others))
    arbiter.tell(Done(freeze, 1))
    assert only(Answer, arbiter.settle(frozen(1, 10), growing, at=1, others=others))[0].granted


@pytest.mark.parametrize(("free_mib", "frozen_pids"), [(90, {1, 2}), (89, {1}), (28, {1})])
def test_parked_ones_are_frozen_together_only_with_room_for_each_placeholder(free_mib, frozen_pids):
    idle = [parked(pid, 10, seconds_since_work=900 - pid) for pid in (1, 2)]
    effects = Stepper().observe(*idle, others=[filler(*idle, leaving=free_mib * MIB)])
    assert evicted(effects).keys() == frozen_pids


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_thaw_takes_the_room_of_a_checkpoint_only_if_it_could_never_fit_otherwise(is_shared):
    holder, waiter = running(1, 10, guarded=False), frozen(2, 40, waiting=True)
    hog = filler(holder, leaving=40 * GIB + 20 * MIB)
    members, others = ([holder, waiter], [hog]) if is_shared else ([waiter], [holder, hog])
    assert bool(only(Thaw, Stepper().settle(*members, others=others))) != is_shared


@pytest.mark.parametrize("is_proven", [True, False])
def test_an_unpark_overlaps_the_park_once_the_trial_of_a_first_park_is_over(is_proven):
    proven = parkable(1, 45)
    holder = changed(proven, parking=replace(proven.helper.parking, is_proven=is_proven))
    arbiter, waiter = Stepper(), parked(2, 45, waiting=True)
    arbiter.observe(holder)
    effects = arbiter.observe(holder, waiter, at=40)
    assert evicted(effects) and bool(only(Thaw, effects)) == is_proven
    (thaw,) = only(Thaw, effects + arbiter.observe(proven, waiter, at=40.1))
    assert thaw.overlaps


def test_a_parked_one_is_frozen_for_being_idle_unless_another_rule_holds_it():
    rules = (RULE, None, replace(RULE, seconds=6000), replace(RULE, borrower=SHARER))
    for rule in rules:
        sleeper = parked(1, 10, wake=rule, loans=(SHARER,), seconds_since_work=600)
        assert evicted(Stepper().observe(sleeper)) == ({1: None} if rule is RULE else {})


def test_the_context_of_one_whose_helper_cannot_freeze_it_while_parked_is_not_promised():
    arbiter, new = Stepper(), parked(1, 10, seconds_since_work=600)
    old = changed(new, parking=replace(new.helper.parking, has_slices=False))
    assert not evicted(arbiter.observe(old, asking(running(2, 10), 1)))
    assert arbiter[2].obtainable == {GPU: 69.5 * GIB - MARGIN}


def test_one_whose_nvml_call_a_freeze_has_blocked_is_not_frozen_for_being_idle():
    arbiter = Stepper()
    arbiter.observe(frozen(1, 10, held_by_driver=True))
    assert not evicted(arbiter.observe(parked(1, 10, seconds_since_work=600), at=1))


IMMOVABLE = {
    "stopped": stopped,
    "unguardable": lambda x: changed(x, guard_obstacle="its libcuda is odd"),
    "failed": lambda x: replace(x, state=State.FAILED),
    "unknown": lambda x: replace(x, state=None, problem="no answer"),
    "parked by hand": lambda x: replace(x, state=State.PARKED),
    "under MPS": lambda x: replace(x, command="nvidia-cuda-mps-server"),
    "on two GPUs with NCCL": lambda x: changed(x, uses_nccl=True, ipc_files=frozenset("a")),
}


@pytest.mark.parametrize("change", IMMOVABLE.values(), ids=IMMOVABLE)
def test_memory_that_cannot_be_moved_is_neither_promised_nor_waited_for(change):
    arbiter, holder = Stepper(), change(running(1, 50))
    job = asking(running(2, 10, ipc_files=holder.usage.ipc_files), 30)
    effects = arbiter.observe(holder, job)
    assert arbiter[2].obtainable == {GPU: 20 * GIB - MARGIN} and not evicted(effects)
    (answer, *_) = only(Answer, effects + arbiter.observe(holder, job, at=2))
    assert not answer.granted and arbiter[1].sharing.left_alone


def test_memory_that_the_host_cannot_take_is_neither_promised_nor_granted():
    def obtainable(room_gib):
        arbiter, jobs = Stepper(), (parkable(1, 30), running(2, 30), asking(running(3, 5), 1))
        arbiter.observe(*(limited(each, room_gib[each.pid]) for each in jobs))
        return round(arbiter[3].obtainable[GPU] / GIB)

    assert obtainable({1: 10, 2: 10, 3: 80}) == 15 + 10 - 1
    assert obtainable({1: 31, 2: 31, 3: 30}) == 25 - 1
    assert obtainable({1: 31, 2: 31, 3: 0}) == 15 - 1


@pytest.mark.parametrize(("tracer_pid", "evictions"), [(0, 1), (7, 0)])
def test_nobody_makes_way_for_a_sleeper_under_a_debugger(tracer_pid, evictions):
    sleeper = parked(2, 60, waiting=True, traits=Traits(tracer_pid=tracer_pid))
    arbiter, holder = Stepper(), quiet(parkable(1, 60), 9)
    arbiter.observe(holder, changed(sleeper, waiting=False))
    effects = arbiter.settle(holder, sleeper, at=40)
    assert len(only(Evict, effects)) == evictions


def test_one_whose_moves_keep_failing_is_given_up_on():
    arbiter, holder, now = Stepper(), running(1, 50), 40
    arbiter.observe(holder)
    job = asking(running(2, 10), 30, at=now)
    while not (answers := only(Answer, effects := arbiter.observe(holder, job, at=now))):
        for order in only(Evict, effects):
            arbiter.tell(Done(order, now, Failure("the host is out of memory")))
        now += 0.25
    assert not answers[0].granted and now < 43


def test_a_grant_that_is_never_taken_runs_out():
    arbiter, sleeper = Stepper(), frozen(1, 50, waiting=True)
    cancelled = asking(running(2), 60, granted=True)
    assert not only(Thaw, arbiter.settle(sleeper, cancelled))
    assert only(Thaw, arbiter.settle(sleeper, cancelled, at=10))


def test_room_that_another_ckpttui_never_thaws_into_goes_to_the_next_waiter():
    arbiter, theirs = Stepper(), replace(RULE, owner=ProcessId(98, 1), shared=False)
    first = frozen(1, 50, waiting=True, waiting_seconds=5, wake=theirs)
    second = frozen(2, 50, waiting=True)
    assert not only(
        Thaw, arbiter.settle(first, second, at=10) + arbiter.settle(first, second, at=19)
    )
    assert arbiter.state.next_step_at == 20
    (order,) = only(
        Thaw, arbiter.observe(first, second, at=20) + arbiter.settle(first, second, at=20)
    )
    assert order.processes == (second,) and "did not take the room" in arbiter[1].sharing.waits_for


def test_nobody_counts_for_ever_on_a_move_that_hangs():
    arbiter, holder = Stepper(room_wait=1e6), running(1, 50)
    arbiter.observe(holder)
    job = asking(running(2, 10), 30, at=40)
    assert evicted(arbiter.observe(holder, job, at=40))
    assert not only(Answer, arbiter.observe(holder, job, at=100))
    (answer,) = only(Answer, arbiter.observe(holder, job, at=arbiter.state.next_step_at))
    assert not answer.granted and arbiter[1].sharing.left_alone == "its move takes too long"


def test_a_restore_that_another_tool_began_gets_room():
    restoring = replace(frozen(2, 30, wake=None, waiting_bytes=30 * GIB), state=None)
    assert evicted(Stepper().settle(running(1, 60), restoring)) == {1: None}


def test_a_forced_unpark_gets_room():
    record = Record(ProcessId(2, 1000), 0, "ml", Goal.THAW, destination=State.RUNNING)
    forced = parked(2, 30, record=record, in_transition=True, footprint=running(2, 30).shares)
    assert evicted(Stepper().settle(running(1, 60), forced)) == {1: None}


def signalled(process, at):
    return changed(process, demand=Demand(signalled_at=at))


def test_one_that_is_signalled_goes_first_or_has_its_calls_failed():
    waiter = frozen(2, 50, waiting=True)
    assert not evicted(Stepper().settle(running(1, 50), waiter))
    assert evicted(Stepper().settle(running(1, 50), signalled(waiter, 0))) == {1: None}
    for job, fails in ((waiter, False), (signalled(waiter, 0), True)):
        effects = Stepper().observe(job, others=[running(1, 50)])
        assert bool(only(FailHeldCalls, effects)) == fails


def test_signals_give_a_process_one_second_of_the_gpu_in_five():
    arbiter = Stepper()
    (order,) = only(
        Evict, arbiter.settle(running(1, 50), signalled(frozen(2, 50, waiting=True), 0))
    )
    arbiter.tell(Done(order, 0))
    rival, job = frozen(1, 50, waiting=True), running(2, 50)
    assert not evicted(arbiter.settle(rival, job, at=1) + arbiter.settle(rival, job, at=1.9))
    (order,) = only(Evict, arbiter.settle(rival, job, at=2))
    arbiter.tell(Done(order, 2))
    again = running(1, 50), signalled(frozen(2, 50, waiting=True), 3)
    assert not evicted(arbiter.settle(*again, at=3) + arbiter.settle(*again, at=6))
    assert evicted(arbiter.settle(*again, at=6.1)) == {1: None}


def test_one_that_was_moved_during_a_short_pause_must_be_quiet_for_longer():
    arbiter, rival = Stepper(), frozen(2, 50, waiting=True)
    arbiter.observe(running(1, 50))
    (order,) = only(Evict, arbiter.settle(quiet(running(1, 50), 0.3), rival, at=9))
    arbiter.tell(Done(order, 10))
    arbiter.observe(frozen(1, 50, waiting=True, waiting_seconds=3, seconds_since_work=3.5), at=12)
    arbiter.observe(running(1, 50), at=20)
    assert (arbiter[1].sharing.wakes, arbiter[1].sharing.waited_seconds) == (1, 11)
    assert not evicted(arbiter.settle(quiet(running(1, 50), 0.9), rival, at=22))
    assert evicted(arbiter.settle(quiet(running(1, 50), 1), rival, at=22))


def test_one_that_lent_its_turn_does_not_take_back_the_room_that_was_made_for_another():
    arbiter, rival = Stepper(), frozen(2, 50, waiting=True)
    arbiter.observe(running(1, 50))
    (order,) = only(Evict, arbiter.settle(quiet(running(1, 50), 1), rival, at=9))
    arbiter.tell(Done(order, 10))
    (thaw,) = only(Thaw, arbiter.settle(frozen(1, 50, waiting=True), rival, at=10))
    assert thaw.processes == (rival,)


def test_a_freeze_by_hand_is_not_woken_by_work():
    arbiter = Stepper()
    record = Record(ProcessId(1, 1000), 0, "ml", Goal.FREEZE, Freezer("ml", 0))
    assert not only(Thaw, arbiter.settle(frozen(1, wake=None, record=record, waiting=True)))
    assert arbiter[1].sharing.left_alone == "it was frozen by hand"


def test_one_that_a_load_has_yet_to_record_is_not_called_frozen_by_hand():
    arbiter, unrecorded = Stepper(), frozen(1, wake=None, record=None)
    assert not only(Log, arbiter.observe(unrecorded) + arbiter.observe(unrecorded, at=4))
    (said,) = only(Log, arbiter.observe(unrecorded, at=5))
    assert said.line.endswith("it was frozen by hand")


def test_the_freeze_within_a_save_is_not_called_one_by_hand():
    arbiter, request = Stepper(), Request(Goal.FREEZE, (1,), saved_in="/saves/a")
    record = Record(ProcessId(1, 1000), 0, "ml", request.goal, cause=request.cause)
    arbiter.observe(frozen(1, wake=None, record=record))
    assert arbiter[1].sharing.left_alone == "it was frozen for a save"


def test_its_own_freeze_is_not_called_one_by_hand_before_the_record_is_read():
    arbiter = Stepper()
    assert evicted(arbiter.observe(running(1, gpu_idle_seconds=600)))
    arbiter.observe(frozen(1, wake=None), at=1)
    assert arbiter[1].sharing.left_alone is None


def test_a_thaw_by_hand_gets_its_whole_turn_although_one_snapshot_lacks_its_state():
    arbiter, job, rival = Stepper(), quiet(running(1, 50), 9), frozen(2, 50, waiting=True)
    arbiter.settle(frozen(1, 50, pending=replace(ASKED, needs_room=True)))
    arbiter.observe(replace(job, state=None, service=replace(job.service, busy=True)), at=1)
    arbiter.observe(job, at=2)
    assert not evicted(arbiter.settle(job, rival, at=20))
    assert evicted(arbiter.settle(job, rival, at=32))


def test_a_repeated_request_goes_first_only_once_in_a_round():
    arbiter, asker = Stepper(), frozen(1, 50, pending=ASKED)
    (order,) = only(Evict, arbiter.settle(asker, running(2, 50), at=100))
    arbiter.tell(Done(order, 100))
    arbiter.observe(running(1, 50), frozen(2, 50), at=101)
    assert not evicted(arbiter.settle(asker, running(2, 50), at=133))
    assert arbiter[1].sharing.waits_for == "It waits for the turn of 2 (python train.py) to end"
    assert evicted(arbiter.settle(asker, running(2, 50), at=162))


def test_a_waiter_is_told_what_it_cannot_get_past():
    def reason(gib, **host):
        arbiter = Stepper()
        arbiter.observe(frozen(1, gib, waiting=True), **host)
        return arbiter[1].sharing.waits_for

    assert reason(81).startswith("It can never fit: it needs 81.0 GiB, and GPU 0 has 80.0 GiB")
    assert "held by 7 (hog)" in reason(50, others=[running(7, 50, command="hog")])


def test_memory_of_a_process_that_has_just_ended_is_not_yet_called_out_of_reach():
    arbiter, waiter = Stepper(), frozen(1, 50, waiting=True)
    arbiter.observe(changed(waiter, waiting=False))

    def reason(at):
        host = samples.snapshot(waiter, running(7, 50), uptime=at)
        arbiter.show(replace(host, processes=(waiter,)), [waiter])
        return arbiter[1].sharing.waits_for

    assert reason(1).endswith("may be about to come free")
    assert reason(12).endswith("The sharer cannot make enough")


def test_room_is_entered_only_after_a_snapshot_that_follows_its_promise():
    """An allocation between the snapshot and the promise would otherwise share that room."""
    arbiter, waiter = Stepper(), frozen(1, waiting=True)
    assert not only(Thaw, arbiter.observe(waiter)) and waiter.id in arbiter.state.promised
    assert only(Thaw, arbiter.observe(waiter))


def test_on_an_exclusive_gpu_the_holder_leaves_however_small_it_is():
    gpus, waiter = (samples.gpu(compute_mode=ComputeMode.EXCLUSIVE),), frozen(1, waiting=True)
    assert evicted(after_a_turn(waiter, running(2), gpus=gpus)) == {2: None}
    assert only(Thaw, Stepper().settle(waiter, frozen(2), gpus=gpus))


@pytest.mark.parametrize(("unlisted_before_gib", "fits"), [(0, True), (30, False), (None, False)])
def test_a_restore_under_way_is_not_credited_with_a_strangers_memory(unlisted_before_gib, fits):
    """30 GiB have no holder. Either the restore has taken them, or it has yet to take its own."""
    before = () if unlisted_before_gib is None else ((GPU, unlisted_before_gib * GIB),)
    record = Record(ProcessId(1, 1000), 0, "ml", Goal.THAW, Freezer("ml", 0), runner=SHARER)
    record = replace(record, destination=State.RUNNING, unlisted_before=before)
    restoring = frozen(1, 30, record=record, in_transition=True, wake=None)
    waiter = frozen(2, 30, waiting=True)
    host = samples.snapshot(restoring, waiter, uptime=100)
    host = replace(host, gpus=(replace(host.gpus[0], used_bytes=30 * GIB, free_bytes=50 * GIB),))

    (check,) = room.on_gpus([waiter], [], host, {})
    assert (check.verdict is Verdict.PASS) == fits
    arbiter = Stepper()
    arbiter.show(host, host.processes)
    assert bool(only(Thaw, arbiter.show(host, host.processes))) == fits
