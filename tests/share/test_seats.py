"""From made-up snapshots to the policy's tenants."""

import os

import samples
from msgspec.structs import replace

from ckpttui.host import procfs, rosters
from ckpttui.host.ledger import Ledger
from ckpttui.model import Freezer, Goal, ProcessId, Record, Selection, Sharing, State
from ckpttui.share.seats import Seat, tenants_of


def running(pid, **facts):
    return samples.process(pid, **{"guarded": True} | facts)


def frozen(pid, note, **facts):
    record = Record(ProcessId(pid, 1000), 0, "ml", Goal.FREEZE, Freezer("ml", 0, note))
    return samples.process(pid, State.CHECKPOINTED, record=record, **facts)


def seated(process):
    seat = Seat(process, Sharing(process.id), turn_began=0)
    seat.observe(process, 0)
    return seat


def tenants(*seats, selection=None):
    snapshot = samples.snapshot(*(seat.process for seat in seats))
    return tenants_of(seats, selection or Selection(all=True), snapshot, now=100)


def test_a_tree_moves_as_one_and_is_as_busy_as_its_busiest():
    parent = seated(running(10, ancestors=(5,), gpu_idle_seconds=90))
    child = seated(running(11, ancestors=(10, 5), gpu_idle_seconds=2))
    sibling = seated(running(12, ancestors=(5,), gpu_idle_seconds=50))
    found = tenants(parent, child, sibling)
    assert [(each.name, each.idle) for each in found] == [("10, 11", 2), ("12", 50)]
    (whole,) = tenants(parent, child, sibling, selection=Selection((5,), tree=True))
    assert whole.name == "10, 11, 12"
    assert not tenants(parent, seated(running(11, ancestors=(10, 5), guarded=False)))


def test_only_its_own_sleepers_are_woken_even_once_their_record_is_lost():
    ours, by_hand = seated(frozen(1, "share: idle")), seated(frozen(2, "lent", waiting=True))
    ours.observe(samples.process(1, State.CHECKPOINTED, waiting=True, waiting_seconds=1), 98)
    assert [(each.name, each.waited) for each in tenants(ours, by_hand)] == [("1", 3)]
    ours.observe(frozen(1, None, waiting=True), 99)
    assert not tenants(ours)


def test_one_that_was_back_before_the_switch_ended_gets_longer_pauses():
    for held_for, patience in ((3, 1.0), (1, 0.0)):
        seat = seated(running(1))
        seat.moved_out(10)
        facts = {"waiting": True, "waiting_seconds": held_for, "seconds_since_work": held_for + 0.5}
        seat.observe(frozen(1, "share: 2 has work", **facts), 12)
        seat.observe(running(1), 20)
        assert tenants(seat)[0].patience == patience
        assert (seat.sharing.wakes, seat.sharing.waited_seconds) == (1, 8 + held_for)


def test_a_roster_counts_only_if_it_is_sound_live_and_by_root_or_the_owner(tmp_path, root):
    ledger, us, name = Ledger(tmp_path), procfs.identify(os.getpid()), rosters.new_name()
    sound = rosters.Roster(rosters.VERSION, ledger.boot, us, Selection(), [(us, Sharing(us))])
    for change in ({"version": 2}, {"boot": "another"}, {"sharer": replace(us, started=1)}, {}):
        rosters.write(ledger, name, replace(sound, **change))
        assert bool(rosters.shared_processes(ledger)) == (not change)
    os.chown(tmp_path / name, 12345, 12345)
    ledger.publish(rosters.new_name(), b"{")
    assert not rosters.shared_processes(ledger)
