"""From the arbiter's steps to the journal's events."""

import pytest
import samples
from arbiters import Stepper, asking, frozen, only, running
from msgspec.structs import replace

from ckpttui.arbiter.events import Done, Evict, Observed, Thaw
from ckpttui.journal import wording
from ckpttui.model import Freezer, Goal, Record, State
from ckpttui.model.journal import Kind, Place
from ckpttui.share.journaling import Journaler
from ckpttui.support import labels
from ckpttui.support.text import GIB


class Journaled(Stepper):
    def __init__(self, **config):
        super().__init__(**config)
        self.journaler, self.events = Journaler("boot"), []

    def tell(self, event):
        effects = super().tell(event)
        if isinstance(event, Observed):
            snapshot = replace(event.snapshot, taken_at=event.now)
            self.events += self.journaler.compare(self.state.members, effects, snapshot)
        else:
            self.journaler.note_done(event)
        return effects

    def story(self, pid):
        own = (x for x in self.events if x.subject.pid == pid and x.kind is not Kind.SHARED)
        return [(each.at, wording.sentence(each)) for each in own]


def test_a_switch_is_a_wait_a_sleep_and_a_wake_that_name_each_other():
    def waiter(at):
        return frozen(2, 50, waiting=True, waiting_seconds=at - 1, command="b.py")

    arbiter, holder = Journaled(turn=10), running(1, 50, command="a.py")
    arbiter.observe(holder, frozen(2, 50, command="b.py"))
    arbiter.observe(holder, waiter(2), at=2)
    (eviction,) = only(Evict, arbiter.settle(holder, waiter(11), at=11))
    arbiter.tell(Done(eviction, 12))
    (thaw,) = only(Thaw, arbiter.settle(frozen(1, 50, command="a.py"), waiter(12), at=12))
    arbiter.tell(Done(thaw, 13))
    arbiter.observe(frozen(1, 50, command="a.py"), running(2, 50, command="b.py"), at=13)
    assert arbiter.story(1) == [
        (12, "went to sleep, which frees 50.0 GiB: b.py (2) needs the room")
    ]
    assert arbiter.story(2) == [
        (1, "waits for 50.0 GiB. It waits for the turn of a.py (1) to end"),
        (13, "woke after a wait of 12.0 s: it had work"),
    ]
    assert not any(".py" in each.reason for each in arbiter.events)
    assert {x.pid: count for x, count in arbiter.journaler.shared.items()} == {1: 50 * GIB, 2: 0}


def test_a_process_that_is_not_shared_is_named_where_it_is_in_the_way():
    arbiter = Journaled()
    arbiter.observe(frozen(1, 50, waiting=True), others=[running(7, 50, command="hog (x) y")])
    assert [each.command for each in arbiter.events[-1].others] == ["hog (x) y"]
    assert arbiter.events[-1].reason == (
        "There is no room on GPU 0, which is held by 7. The sharer cannot make enough"
    )


@pytest.mark.parametrize("ending", ["exit", "timeout", "stop"])
def test_a_wait_that_is_given_up_has_its_length(ending):
    arbiter, holder, job = Journaled(turn=1000), running(1, 50), running(2, 10)
    arbiter.observe(holder, asking(job, 30))
    if ending == "stop":
        arbiter.events += arbiter.journaler.stop(300)
    else:
        arbiter.observe(holder, *[job] * (ending == "timeout"), at=300)
    assert [(x.kind, x.wait_seconds) for x in arbiter.events if x.wait_seconds] == [
        (Kind.GAVE_UP, 300)
    ]


def test_a_wait_that_ends_in_a_refusal_is_counted_once():
    arbiter, holder, job = Journaled(turn=1000, room_wait=60), running(1, 50), running(2, 10)
    for at in (0, 61, 62):
        arbiter.observe(holder, asking(job, 30), at=at)
    assert arbiter.story(2)[1:] == [
        (
            61,
            "was refused 30.0 GiB after a wait of 61.0 s: "
            "it has waited for as long as room_wait allows",
        )
    ]
    assert arbiter.events[-1].place is Place.AWAKE


def test_a_request_that_has_room_at_once_is_no_event():
    arbiter, job = Journaled(), running(1, 10)
    arbiter.settle(asking(job, 1))
    arbiter.observe(job, at=1)
    assert not arbiter.story(1)


def test_a_flood_of_refusals_is_counted_in_few_events():
    arbiter, job = Journaled(), running(1, 10)
    for serial in range(50):
        asker = asking(job, 100, at=serial / 10)
        request = replace(asker.room_request, serial=serial)
        demand = replace(asker.helper.demand, request=request)
        arbiter.observe(samples.changed(asker, demand=demand), at=serial / 10)
    arbiter.observe(job, at=11)
    first, rest = arbiter.story(1)
    assert first[1].startswith("was refused 100.0 GiB: at most")
    assert rest[1].endswith("This happened 49 more times")


def test_what_somebody_else_does_leaves_no_gap():
    arbiter, job = Journaled(), running(1)
    by_ops = Record(job.id, 5, "ops", Goal.FREEZE, Freezer("ops", 5))
    arbiter.observe(job)
    arbiter.observe(samples.process(1, State.CHECKPOINTED, 1, record=by_ops), at=5)
    arbiter.observe(samples.changed(job, record=Record(job.id, 9, "eve", Goal.THAW)), at=9)
    arbiter.observe(at=20)
    assert [each for each in arbiter.story(1) if "left alone" not in each[1]] == [
        (5, "was frozen, which frees 1.0 GiB: ops asked for it"),
        (9, "was thawed: eve asked for it"),
        (20, "is no longer shared: it ended"),
    ]


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_thaw_is_put_down_to_its_author_though_one_snapshot_had_no_state(is_ours):
    """A service thread may still be busy when the thaw's last record is there already."""
    arbiter, job = Journaled(), running(1)
    record = Record(job.id, 5, "ops", Goal.FREEZE, Freezer("ops", 5))
    arbiter.observe(samples.process(1, State.CHECKPOINTED, 1, record=record))
    back = samples.changed(job, record=Record(job.id, 9, "eve", Goal.THAW) if is_ours else record)
    arbiter.observe(replace(back, state=None), at=8)
    arbiter.observe(back, at=9)
    author = "eve" if is_ours else "another tool"
    assert (9, f"was thawed: {author} asked for it") in arbiter.story(1)


@pytest.mark.parametrize(
    ("reason", "left"),
    [
        ("held by 12 (a), 112 (a) --token x), 3 more", "held by 12, 112, 3 more"),
        ("held by 12 (a), 99 (new --token x) and 12 (a)", "held by 12, 99"),
        ("held by 212 (a) --token x)", "held by 212"),
    ],
)
def test_no_part_of_a_label_is_left_in_a_reason(reason, left):
    assert labels.without_names(reason, ["12 (a)", "112 (a) --token x)"]) == left


def test_only_pids_become_names():
    reason = "GPU 7 has 7 MiB, 7.7 GiB and 7 more: 7 needs 17, held by 7."
    assert labels.with_names(reason, {7: "x"}) == (
        "GPU 7 has 7 MiB, 7.7 GiB and 7 more: x needs 17, held by x."
    )
