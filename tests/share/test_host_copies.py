"""Who keeps a host copy, from made-up snapshots of 80 GiB."""

from arbiters import SHARER
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from samples import changed, parkable, process, snapshot

from ckpttui.model import Sharing
from ckpttui.settings.config import ShareConfig
from ckpttui.share.member import Member
from ckpttui.share.room import host_copies
from ckpttui.share.terms import terms_of
from ckpttui.support.text import GIB

NOW = 10_000


def member(process):
    shared = changed(process, sharing=Sharing(SHARER))
    return Member(shared, terms_of([], ShareConfig(idle=600), None), shared)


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
