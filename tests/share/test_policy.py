from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from ckpttui.model import ProcessId
from ckpttui.settings.config import ShareConfig
from ckpttui.share.policy import Tenant, decide, seconds_to_next

RULES = ShareConfig(idle=20, turn=5, quiet=2)
GPUS, CAPACITY = ("a", "b"), 10


def tenant(pid, size, **facts):
    return Tenant((ProcessId(pid, 0),), {"a": size}, **facts)


def moved(tenants, free):
    decision = decide(tenants, {"a": free}, RULES)
    back = decision and decision.returning
    return decision and ([each.name for each in decision.leaving], back and back.name)


def test_the_least_recently_used_leave_and_no_more_than_needed():
    holders = [tenant(1, 3, quiet=3), tenant(2, 3, quiet=9), tenant(3, 3, quiet=6)]
    assert moved([*holders, tenant(4, 1, asleep=True, waited=0)], 1) == ([], "4")
    assert moved([*holders, tenant(4, 4, asleep=True, waited=0)], 1) == (["2"], "4")
    assert moved([*holders, tenant(4, 5, asleep=True, waited=0)], 1) == (["2", "3"], "4")


def test_a_turn_ends_when_it_is_over_or_its_holder_is_quiet():
    waiter = tenant(2, 6, asleep=True, waited=1)
    in_a_gap = [tenant(1, 6, turn=3, quiet=1.5), waiter]
    assert moved(in_a_gap, 4) is None
    assert seconds_to_next(in_a_gap, RULES) == 0.5
    assert moved([tenant(1, 6, turn=3, quiet=2), waiter], 4) == (["1"], "2")
    assert moved([tenant(1, 6, turn=3, quiet=2, patience=3), waiter], 4) is None
    assert moved([tenant(1, 6, turn=5), waiter], 4) == (["1"], "2")
    assert moved([tenant(1, 6), replace(waiter, asked_for=True)], 4) == (["1"], "2")


def test_a_waiter_that_can_never_fit_moves_and_delays_nobody():
    hopeless = [tenant(1, 3, turn=9), tenant(2, 9, asleep=True, waited=9)]
    assert moved(hopeless, 2) is None
    assert moved([*hopeless, tenant(3, 2, asleep=True, waited=1)], 2) == ([], "3")


def test_a_later_waiter_passes_only_where_that_cannot_delay_an_earlier_one():
    holder, small = tenant(1, 5, turn=4), tenant(3, 2, asleep=True, waited=1)
    assert moved([holder, tenant(2, 8, asleep=True, waited=3), small], 5) == ([], "3")
    assert moved([holder, tenant(2, 9, asleep=True, waited=3), small], 5) is None
    passed = tenant(4, 2, turn=1)
    assert moved([holder, passed, tenant(2, 8, asleep=True, waited=3), small], 3) is None


def test_quiet_is_not_idle():
    assert moved([tenant(1, 3, turn=99, quiet=99, idle=19)], 0) is None
    assert moved([tenant(1, 3, idle=20)], 0) == (["1"], None)


memories = st.dictionaries(st.sampled_from(GPUS), st.integers(1, CAPACITY), min_size=1)
# Each works in every nth second.
jobs = st.lists(st.tuples(memories, st.sampled_from([1, 1, 2, 3, 7, 30])), min_size=2, max_size=6)


@given(jobs)
def test_memory_is_never_exceeded_turns_are_kept_and_every_waiter_is_served(jobs):
    tenants = {n: Tenant((ProcessId(n, 0),), job[0], asleep=True) for n, job in enumerate(jobs)}

    def free():
        awake = [each for each in tenants.values() if not each.asleep]
        return {gpu: CAPACITY - sum(each.memory.get(gpu, 0) for each in awake) for gpu in GPUS}

    for second in range(90):
        for n, each in tenants.items():
            works = (second + n) % jobs[n][1] == 0
            if not each.asleep:
                rest = 0 if works else each.quiet + 1
                tenants[n] = replace(each, turn=each.turn + 1, quiet=rest, idle=rest)
            elif each.waited is not None or works:
                tenants[n] = replace(each, waited=(each.waited or 0) + 1)
                assert tenants[n].waited <= len(jobs) * (RULES.turn + 1)
        while decision := decide(list(tenants.values()), free(), RULES):
            for each in decision.leaving:
                assert each in tenants.values() and not each.asleep
                assert each.turn >= RULES.turn or each.quiet >= RULES.quiet
                tenants[each.members[0].pid] = Tenant(each.members, each.memory, asleep=True)
            if back := decision.returning:
                assert back in tenants.values() and back.waited is not None
                tenants[back.members[0].pid] = Tenant(back.members, back.memory)
            assert min(free().values()) >= 0
