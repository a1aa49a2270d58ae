"""Who is parked, who is frozen and who keeps a host copy, from made-up snapshots of 80 GiB."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from samples import changed, gpu, parkable, process, snapshot

from ckpttui.model import ProcessId, Sharing, State, WakeRule, waits
from ckpttui.model.gpu import CHECKPOINT_ROOM
from ckpttui.settings.config import ShareConfig
from ckpttui.share.contest import Contest
from ckpttui.share.member import Member, Turn
from ckpttui.share.room import host_copies
from ckpttui.share.room.capacity import Capacity
from ckpttui.share.room.evictions import parkable_bytes, plan_evictions
from ckpttui.share.terms import terms_of
from ckpttui.support.text import GIB, MIB

GPU, SHARER, NOW = gpu().uuid, ProcessId(99, 1), 10_000
RULE = WakeRule(on_work=True, owner=SHARER, shared=True)
TERMS = ShareConfig(idle=600)


def evictions(leaving, lacking_gib, *others, wished_gib=0, may_park=True):
    """The GiB that each pid parks, or `None` for a freeze."""
    room = ({GPU: int(each * GIB)} for each in (lacking_gib, wished_gib))
    found = plan_evictions(leaving, *room, snapshot(*leaving, *others), may_park)
    return {x.process.pid: x.park_bytes and x.park_bytes / GIB for x in found}


def filler(*processes, leaving):
    """An unshared process that takes all but so many bytes of what these leave free."""
    return process(50, gib=(80 * GIB - sum(x.gpu_bytes or 0 for x in processes) - leaving) / GIB)


def member(process):
    shared = changed(process, sharing=Sharing(SHARER))
    new = Member(shared, Sharing(SHARER), Turn(0), terms_of([], TERMS, None), shared)
    new.observe(shared, 0)
    return new


def contest(members, *others):
    host = snapshot(*(each.process for each in members), *others, uptime=NOW)
    by_id, capacity = {each.process.id: each for each in members}, Capacity()
    capacity.update(host, by_id)
    return Contest(host, by_id, waits.find_due(host), (), TERMS, capacity, polled_at=0)


@st.composite
def holders(draw):
    found = []
    for pid in range(1, draw(st.integers(1, 5)) + 1):
        gib, context = draw(st.integers(8, 15)), draw(st.sampled_from([0.5, 3, 6]))
        running, parked = (parkable(pid, gib, each, context) for each in (0, 1))
        found.append(draw(st.sampled_from([running, parked, process(pid, gib=gib)])))
    return found


@given(holders(), st.floats(0.01, 1), st.integers(0, 20), st.booleans())
def test_evictions_free_what_is_lacking_and_parks_no_more_than_is_wished(
    leaving, share, wished_gib, may_park
):
    host = snapshot(*leaving)
    most = sum(parkable_bytes(x, host) if x.parked else x.gpu_bytes for x in leaving)
    lacking, wished = int(share * most), wished_gib * GIB
    found = plan_evictions(leaving, {GPU: lacking}, {GPU: wished}, host, may_park)
    parks = {each.process: each.park_bytes for each in found if each.park_bytes is not None}
    frozen = [each.process for each in found if each.park_bytes is None]
    by_freezes = sum(each.gpu_bytes for each in frozen)
    assert len({each.process.pid for each in found}) == len(found)
    assert by_freezes + sum(parks.values()) >= lacking
    assert sum(parks.values()) <= max(0, max(lacking, wished) - by_freezes)
    assert all(0 < count <= parkable_bytes(each, host) for each, count in parks.items())
    assert not any(each.parked for each in frozen)
    assert may_park or all(each.parked for each in parks)


def test_the_least_recently_used_parks_first_and_one_that_grows_gets_more():
    two = [parkable(1, 20.5), parkable(2, 20.5)]
    assert evictions(two, 25) == {1: 20, 2: 5}
    assert evictions(two, 25, wished_gib=30) == {1: 20, 2: 10}
    assert evictions(two, 40.25) == {1: None, 2: 19.75}
    assert evictions(two, 25, may_park=False) == {1: None, 2: None}


def test_it_is_frozen_if_a_park_frees_under_half_or_contexts_take_an_eighth_of_the_gpu():
    assert evictions([parkable(1, 4, context_gib=2)], 1) == {1: 1}
    assert evictions([parkable(1, 4, context_gib=2.5)], 1) == {1: None}
    for context_gib, expected in ((9.5, 1), (9.75, None)):
        other = parkable(2, 30, 30 - context_gib, context_gib)
        assert evictions([parkable(1, 20)], 1, other) == {1: expected}


@pytest.mark.parametrize("context_gib", [0.5, 3])
def test_without_room_for_a_checkpoint_it_parks_what_it_can(context_gib):
    job = parkable(1, 4, context_gib=context_gib)
    assert evictions([job], 4, filler(job, leaving=CHECKPOINT_ROOM)) == {1: None}
    assert evictions([job], 4, filler(job, leaving=CHECKPOINT_ROOM - MIB)) == {1: 4 - context_gib}


def sleeper(pid, gib, **facts):
    return member(parkable(pid, gib, gib - 0.5, **{"wake": RULE, "seconds_since_work": 1} | facts))


@pytest.mark.parametrize(("spare_mib", "fits"), [(28, True), (20, False)])
def test_a_context_is_freed_before_a_thaw_leaves_no_room_for_a_checkpoint(spare_mib, fits):
    parked = sleeper(1, 10)
    waiter = member(process(2, State.CHECKPOINTED, 40, wake=RULE, waiting=True))
    other = filler(parked.process, leaving=40 * GIB + spare_mib * MIB)
    decision = contest([parked, waiter], other).decide()
    assert (bool(decision.grants), parked.must_freeze) == (fits, not fits)


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_thaw_takes_the_room_of_a_checkpoint_only_if_it_could_never_fit_otherwise(is_shared):
    holder = member(process(1, gib=10, guarded=True))
    holder.retry_at = NOW + 1  # for the moment it cannot be moved
    waiter = member(process(2, State.CHECKPOINTED, 40, wake=RULE, waiting=True))
    other = filler(holder.process, leaving=40 * GIB + 20 * MIB)
    found = (
        contest([holder, waiter], other) if is_shared else contest([waiter], holder.process, other)
    )
    assert bool(found.decide().grants) != is_shared


@pytest.mark.parametrize(("spare_mib", "fits"), [(28, True), (20, False)])
def test_a_parked_one_comes_back_for_a_freeze_only_with_room_for_the_checkpoint(spare_mib, fits):
    parked = sleeper(1, 10.5)
    parked.must_freeze = True
    other = filler(parked.process, leaving=10 * GIB + spare_mib * MIB)
    assert bool(contest([parked], other).decide().grants) == fits


def test_a_parked_one_that_polls_nvml_is_not_frozen_for_being_idle():
    parked = sleeper(1, 10, seconds_since_work=TERMS.idle)
    assert contest([parked]).to_freeze
    parked.polls_nvml = True
    assert not contest([parked]).to_freeze


@pytest.mark.parametrize("rule", [None, replace(RULE, seconds=60), replace(RULE, borrower=SHARER)])
def test_one_that_is_parked_for_another_reason_is_not_frozen(rule):
    assert not contest([sleeper(1, 10, wake=rule, seconds_since_work=TERMS.idle)]).to_freeze


def idle(pid, gib=45, seconds=10, **facts):
    return member(parkable(pid, gib, gpu_idle_seconds=seconds, seconds_since_work=seconds, **facts))


def host_of(members, available_gib=400):
    available = int(available_gib * GIB)
    return snapshot(*(x.process for x in members), uptime=NOW, memory_available_bytes=available)


def test_only_an_idle_one_on_a_filling_gpu_is_copied_and_only_once_for_each_spell_of_work():
    def is_copied(job):
        return host_copies.to_copy([job], host_of([job])) is job

    assert not any(map(is_copied, (idle(1, seconds=2), idle(1, seconds=600), idle(1, gib=39))))
    assert not is_copied(idle(1, parked_gib=1)) and not is_copied(idle(1, parking=None))
    job = idle(1)
    for ago, expected in ((11, True), (9, False)):
        job.copied_at = NOW - ago
        assert is_copied(job) == expected
    job.copied_at, job.is_deselected = 0, True
    assert not is_copied(job)


@given(st.lists(st.tuples(st.integers(14, 26), st.booleans()), min_size=3, max_size=3), st.data())
def test_a_copy_ahead_leaves_room_for_any_freeze_and_so_is_not_dropped_again(kinds, data):
    members = [idle(n, gib, copy_gib=10 * kept) for n, (gib, kept) in enumerate(kinds, 1)]
    available = data.draw(st.integers(0, 60))
    if chosen := host_copies.to_copy(members, host_of(members, available)):
        before = chosen.process
        whole = before.helper.parking.parkable_bytes
        available -= (whole - before.host_copy_bytes) / GIB
        chosen.process = changed(before, parking=replace(before.helper.parking, copy_bytes=whole))
        assert not host_copies.to_drop(members, host_of(members, available))
    images = (each.process.gpu_bytes - each.process.host_copy_bytes for each in members)
    is_short = available * GIB < max(images) + GIB
    dropped = host_copies.to_drop(members, host_of(members, available))
    largest = max(each.process.host_copy_bytes for each in members)
    assert (dropped.process.host_copy_bytes if dropped else 0) == (largest if is_short else 0)


def test_a_copy_that_cannot_be_dropped_does_not_keep_the_others():
    stopped = replace(process(2).service, stopped=True)
    small, tried = idle(4, 5, copy_gib=1), idle(3, 10, copy_gib=9)
    members = [idle(1, 20, parked_gib=19, copy_gib=19), idle(2, 20, copy_gib=19, service=stopped)]
    members += [tried, small]
    for ago, expected in ((1, small), (60, tried)):
        tried.drop_tried_at = NOW - ago
        assert host_copies.to_drop(members, host_of(members, 0)) is expected
