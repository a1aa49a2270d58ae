from msgspec.structs import replace

from ckpttui.arbiter.policy import Holder, Waiter, decide
from ckpttui.model import ProcessId

TURN, QUIET, IDLE = 5, 2, 20
CAPACITY = 10


def holder(pid, size, **facts):
    memory = size if isinstance(size, dict) else {"a": size}
    return replace(Holder(ProcessId(pid, 0), memory, TURN, QUIET, idle_limit=IDLE), **facts)


def waiter(pid, size, waited=0, **facts):
    need = size if isinstance(size, dict) else {"a": size}
    return Waiter((ProcessId(pid, 0),), need, waited, **facts)


def decided(parties, free, coming=0):
    holders = [each for each in parties if isinstance(each, Holder)]
    waiters = [each for each in parties if isinstance(each, Waiter)]
    return decide(holders, waiters, {"a": free, "b": CAPACITY}, {"a": coming})


def granted(*arguments):
    """For each waiter that gets room, those who leave for it."""
    grants = decided(*arguments).grants
    return {x.waiter.ids[0].pid: [each.id.pid for each in x.leaving] for x in grants}


def test_the_least_recently_used_leave_and_no_more_than_needed():
    holders = [holder(1, 3, quiet=3), holder(2, 3, quiet=9), holder(3, 3, quiet=6)]
    assert granted([*holders, waiter(4, 1)], 1) == {4: []}
    assert granted([*holders, waiter(4, 4)], 1) == {4: [2]}
    assert granted([*holders, waiter(4, 5)], 1) == {4: [2, 3]}


def test_a_turn_ends_when_it_is_over_or_its_holder_is_quiet():
    next_one = waiter(2, 6, 1)
    in_a_gap = decided([holder(1, 6, turn=3, quiet=1.5), next_one], 4)
    assert not in_a_gap.grants and in_a_gap.seconds_valid == 0.5
    assert granted([holder(1, 6, turn=3, quiet=2), next_one], 4) == {2: [1]}
    assert not granted([holder(1, 6, turn=3, quiet=2, least_quiet=3), next_one], 4)
    assert not granted([holder(1, 6, turn=3, quiet=3, asked_for=True), next_one], 4)
    assert granted([holder(1, 6, turn=5), next_one], 4) == {2: [1]}
    assert granted([holder(1, 6), replace(next_one, goes_first=True)], 4) == {2: [1]}
    assert not granted([holder(1, 6, turn=9, pinned=True), next_one], 4)


def test_nobody_leaves_for_room_that_is_coming_and_it_is_not_ready_until_it_is_free():
    (grant,) = decided([holder(1, 3, quiet=9), waiter(2, 6)], 1, 6).grants
    assert (grant.leaving, grant.ready) == ((), False)


def test_waiters_that_do_not_depend_on_each_other_are_served_side_by_side():
    parties = [holder(1, 6, quiet=9), waiter(2, 8, 3), waiter(3, {"b": 9}, 2), waiter(4, 2, 1)]
    assert granted(parties, 4) == {2: [1], 3: [], 4: []}
    assert [grant.ready for grant in decided(parties, 4).grants] == [False, True, True]


def test_a_waiter_that_can_never_fit_moves_and_delays_nobody():
    hopeless = [holder(1, 3, turn=9), waiter(2, 9, 9)]
    assert not granted(hopeless, 2)
    assert granted([*hopeless, waiter(3, 2, 1)], 2) == {3: []}


def test_a_later_waiter_passes_only_where_that_cannot_delay_an_earlier_one():
    busy, small = holder(1, 5, turn=4), waiter(3, 2, 1)
    assert granted([busy, waiter(2, 8, 3), small], 5) == {3: []}
    blocked = decided([busy, waiter(2, 9, 3), small], 5)
    assert not blocked.grants and blocked.delays[1].behind.ids[0].pid == 2
    assert not granted([busy, holder(4, 2, turn=1), waiter(2, 8, 3), small], 3)


def test_quiet_is_not_idle():
    assert not decided([holder(1, 3, turn=99, quiet=99, idle=19)], 0).idle
    assert decided([holder(1, 3, idle=20)], 0).idle


def test_a_higher_priority_waits_out_no_turn_and_a_lower_one_is_not_starved():
    assert granted([holder(1, 6), waiter(2, 6, priority=1)], 4) == {2: [1]}
    assert not granted([holder(1, 6, was_overdue=True), waiter(2, 6, priority=1)], 4)
    important = holder(1, 6, turn=99, priority=1)
    assert not granted([important, waiter(2, 6)], 4)
    assert granted([replace(important, quiet=2), waiter(2, 6)], 4) == {2: [1]}
    assert granted([important, waiter(3, 6, priority=5), waiter(2, 6, overdue=True)], 4) == {2: [1]}


def test_of_two_that_grow_the_later_one_gives_way():
    both = [holder(1, 5, quiet=9), holder(2, 5, quiet=9), waiter(1, 3, 2), waiter(2, 3, 1)]
    assert granted(both, 0) == {1: [2]}


def test_a_waiter_waits_out_only_the_turns_that_it_needs_to():
    def waited_for(size, *holders):
        (delay,) = decided([*holders, waiter(9, size)], 0).delays
        return [each.id.pid for each in delay.holders]

    large, small, earlier = holder(1, 6, turn=1), holder(2, 1, turn=4), holder(3, 3, turn=2)
    assert waited_for(5, large, small) == [1] and waited_for(7, large, small) == [1, 2]
    assert waited_for(3, large, earlier) == [3]
    assert granted([replace(large, turn=TURN), small, waiter(9, 5)], 0) == {9: [1]}
