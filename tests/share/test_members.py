"""From made-up snapshots to the policy's holders and waiters."""

import pytest
import samples
from msgspec.structs import replace

from ckpttui.control.checks import room
from ckpttui.model import Freezer, Goal, Pending, ProcessId, Record, Sharing, State, WakeRule, waits
from ckpttui.model.events import Verdict
from ckpttui.model.gpu import ComputeMode
from ckpttui.settings.config import ShareConfig
from ckpttui.share.contest import Contest
from ckpttui.share.member import Member, Turn
from ckpttui.share.room.capacity import Capacity
from ckpttui.share.terms import terms_of
from ckpttui.support.text import GIB

SHARER = ProcessId(99, 1)
RULE = WakeRule(on_work=True, owner=SHARER, shared=True)
ASKED = Pending(ProcessId(98, 1), "ml", Goal.THAW, samples.NOW, "", by_hand=True)
TERMS = ShareConfig(turn=30)


def running(pid, **facts):
    return samples.process(pid, **{"guarded": True, "seconds_since_work": 0} | facts)


def frozen(pid, **facts):
    return samples.process(pid, State.CHECKPOINTED, **{"wake": RULE} | facts)


def member(process, now=0):
    new = Member(process, Sharing(SHARER), Turn(now), terms_of([], TERMS, None), process)
    new.observe(process, now)
    return new


def contest(*members, now=100, others=(), **host):
    snapshot = samples.snapshot(*(x.process for x in members), *others, uptime=now, **host)
    by_id = {each.process.id: each for each in members}
    capacity = Capacity()
    capacity.update(snapshot, by_id)
    return Contest(snapshot, by_id, waits.find_due(snapshot), (), TERMS, capacity, polled_at=0)


def test_one_that_was_back_before_its_freeze_ended_gets_longer_pauses():
    for held_for, least_quiet in ((3, 1.0), (1, TERMS.quiet)):
        job = member(running(1))
        job.evicted_at = 10
        facts = {"waiting": True, "waiting_seconds": held_for, "seconds_since_work": held_for + 0.5}
        job.observe(frozen(1, **facts), 12)
        contest(job, now=12)
        assert job.observe(running(1), 20) == 8 + held_for
        assert job.as_holder(samples.snapshot(), 20).least_quiet == least_quiet
        assert (job.sharing.wakes, job.sharing.waited_seconds) == (1, 8 + held_for)


def test_a_freeze_by_hand_is_not_woken_by_work():
    assert not contest(member(frozen(1, wake=None, waiting=True))).decide().grants


def test_the_sharers_own_freeze_is_not_called_one_by_hand_before_its_record_is_read():
    job = member(frozen(1, wake=None))
    assert job.obstacle == "it was frozen by hand"
    job.is_being_moved = True
    assert job.obstacle is None


def test_a_repeated_request_goes_first_only_once_in_a_round():
    asker = member(frozen(1, gib=50, pending=ASKED))
    (grant,) = contest(asker, member(running(2, gib=50), now=99)).decide().grants
    assert grant.leaving
    asker.observe(running(1, gib=50), 101)
    asker.observe(frozen(1, gib=50, pending=ASKED), 131)
    again = contest(asker, member(running(2, gib=50), now=132), now=133)
    (delay,) = again.decide().delays
    assert again.explain(delay) == "It waits for the turn of 2 (python train.py) to end"
    assert contest(asker, member(running(2, gib=50), now=199), now=200).decide().grants


def test_a_waiter_is_told_what_it_cannot_get_past():
    def reason(gib, **host):
        found = contest(member(frozen(1, gib=gib, waiting=True)), **host)
        return found.explain(*found.decide().delays)

    assert reason(81).startswith("It can never fit: it needs 81.0 GiB, and GPU 0 has 80.0 GiB")
    assert "held by 7 (hog)" in reason(50, others=[running(7, gib=50, command="hog")])


def test_on_an_exclusive_gpu_the_holder_leaves_however_small_it_is():
    card = samples.gpu(compute_mode=ComputeMode.EXCLUSIVE)
    waiter, holder = member(frozen(1, waiting=True)), member(running(2))
    (grant,) = contest(waiter, holder, gpus=(card,)).decide().grants
    assert [each.id.pid for each in grant.leaving] == [2]
    holder.process = replace(frozen(2), waiting=False)
    (grant,) = contest(waiter, holder, gpus=(card,)).decide().grants
    assert grant.ready


@pytest.mark.parametrize(("unlisted_before_gib", "fits"), [(0, True), (30, False), (None, False)])
def test_a_restore_under_way_is_not_credited_with_a_strangers_memory(unlisted_before_gib, fits):
    """30 GiB have no holder. Either the restore has taken them, or it has yet to take its own."""
    uuid = samples.gpu().uuid
    before = () if unlisted_before_gib is None else ((uuid, unlisted_before_gib * GIB),)
    record = Record(
        ProcessId(1, 1000),
        0,
        "ml",
        Goal.THAW,
        Freezer("ml", 0),
        runner=SHARER,
        destination=State.RUNNING,
        unlisted_before=before,
    )
    restoring = frozen(1, gib=30, record=record, in_transition=True, wake=None)
    waiter = frozen(2, gib=30, waiting=True)
    host = samples.snapshot(restoring, waiter, uptime=100)
    host = replace(host, gpus=(replace(host.gpus[0], used_bytes=30 * GIB, free_bytes=50 * GIB),))

    (check,) = room.on_gpus([waiter], [], host, {})
    assert (check.verdict is Verdict.PASS) == fits
    members, capacity = {x.id: member(x) for x in (restoring, waiter)}, Capacity()
    capacity.update(host, members)
    found = Contest(host, members, waits.find_due(host), (), TERMS, capacity, polled_at=0)
    assert bool(found.decide().grants) == fits
