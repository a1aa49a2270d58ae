"""Who keeps how much of a host copy, from made-up snapshots of a GPU of 80 GiB."""

from arbiters import SHARER
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from samples import changed, parkable, process, snapshot

from ckpttui.arbiter.evictions import Eviction
from ckpttui.model import Limit, Sharing, Traits, WakeRule
from ckpttui.settings.config import ShareConfig
from ckpttui.share import host_copies
from ckpttui.share.member import Member
from ckpttui.share.terms import terms_of
from ckpttui.support.text import GIB, MIB

NOW = 10_000
RESERVE = 512 / 32 + 0.25  # what copies leave free of the host's 512 GiB


def member(process):
    shared = changed(process, sharing=Sharing(SHARER))
    return Member(shared, terms_of([], ShareConfig(idle=600), None), shared)


def idle(pid, gib=45, seconds=10, **facts):
    return member(parkable(pid, gib, gpu_idle_seconds=seconds, seconds_since_work=seconds, **facts))


def sleeper(pid, seconds, gib=20):
    return idle(pid, gib + 0.5, seconds, parked_gib=gib, copy_gib=gib, wake=WakeRule(on_work=True))


def host_of(members, room_gib=300, disk_gib=100):
    sizes = {"memory_available_bytes": RESERVE + room_gib, "disk_room_bytes": disk_gib}
    processes = (each.process for each in members)
    return snapshot(*processes, uptime=NOW, **{k: int(x * GIB) for k, x in sizes.items()})


def copied_gib(members, is_calm=True, **host):
    found = host_copies.to_copy(members, host_of(members, **host), is_calm)
    return found and round(found.park_bytes / GIB, 1)


def shrunk(members, **host):
    found = host_copies.to_shrink(members, host_of(members, **host))
    return found and (found.member.process.pid, round(found.keep_bytes / GIB, 1))


def test_only_an_idle_one_on_a_filling_gpu_is_copied_and_only_once_for_each_spell_of_work():
    others = idle(1, seconds=2), idle(1, seconds=600), idle(1, gib=39), idle(1, parked_gib=1)
    assert not any(copied_gib([each]) for each in (*others, idle(1, parking=None)))
    job = idle(1)
    assert not copied_gib([job], is_calm=False)
    for ago, expected in ((11, True), (9, False)):
        job.copied_at = NOW - ago
        assert bool(copied_gib([job])) == expected
    job.copied_at, job.is_deselected = 0, True
    assert not copied_gib([job])


def test_the_copy_is_for_what_the_largest_sleeper_would_lack_or_else_a_twin():
    assert copied_gib([idle(1)]) == 10.8
    assert copied_gib([idle(1, 70), sleeper(2, 10, gib=15), sleeper(3, 10)]) == 11.8
    assert copied_gib([idle(1)], room_gib=5) == 4


def test_the_zeros_of_one_that_seems_too_large_to_store_are_counted_while_others_wait():
    job = idle(1, 78)
    assert host_copies.to_copy([job], host_of([job], 20, 0), is_calm=False).park_bytes == 1
    job.process = changed(
        job.process, parking=replace(job.process.helper.parking, zero_bytes=60 * GIB)
    )
    assert host_copies.to_copy([job], host_of([job], 20, 0), is_calm=False) is None


@given(st.integers(41, 79), st.integers(0, 60), st.booleans())
def test_a_copy_ahead_is_not_shrunk_again(gib, room, has_limit):
    def limited(room_bytes):
        return Traits(limits=(Limit("memory.max", room_bytes),) if has_limit else ())

    job = idle(1, gib, traits=limited(room * GIB))
    found = host_copies.to_copy([job], host_of([job], room), is_calm=True)
    count = found.park_bytes // MIB * MIB if found else 0
    assert count <= room * GIB / (2 if has_limit else 1)
    parking = replace(job.process.helper.parking, copy_bytes=count)
    job.process = changed(job.process, parking=parking, traits=limited(room * GIB - count))
    assert not shrunk([job], room_gib=room - count / GIB)


def test_a_running_copy_goes_first_and_then_the_longest_idle_sleeper_goes_to_disk():
    sleepers = [sleeper(2, 5), sleeper(3, 30), sleeper(4, 10)]
    assert shrunk([idle(1, 10, copy_gib=9), *sleepers], room_gib=-1) == (1, 7)
    assert shrunk([idle(1, 10), *sleepers], room_gib=-1) == (3, 19.5)
    assert not shrunk([idle(1, 10), *sleepers], room_gib=-1, disk_gib=0)


def written(member, gib):
    """That much of its copy is on disk too."""
    known, count = member.process.helper.parking, int(gib * GIB)
    parking = replace(known, spare_bytes=count, unwritten_bytes=known.copy_bytes - count)
    member.process = changed(member.process, parking=parking)
    return member


def test_what_the_next_switch_would_send_to_disk_is_written_ahead_the_longest_idle_first():
    def written_next(*sleepers, **host):
        members = [idle(1, 78), *sleepers]
        found = host_copies.to_write_ahead(members, host_of(members, **host))
        return found and found.member.process.pid

    on_disk = idle(4, 20.5, 99, parked_gib=20, wake=WakeRule(on_work=True))
    assert written_next(sleeper(2, 5), sleeper(3, 9, gib=10), on_disk, room_gib=5) == 3
    assert written_next(sleeper(2, 5), written(sleeper(3, 9, 10), 10), on_disk, room_gib=5) == 2
    assert not written_next(sleeper(2, 5), written(sleeper(3, 9), 17), on_disk, room_gib=5)
    assert not written_next(sleeper(2, 5), sleeper(3, 9), on_disk, room_gib=25)
    assert not written_next(sleeper(2, 5), sleeper(3, 9), on_disk, room_gib=5, disk_gib=0)
    # Whichever of these comes back hands its own pages over.
    assert not written_next(sleeper(2, 5), sleeper(3, 9), room_gib=5)
    assert not written_next(sleeper(3, 9), room_gib=0)


def freed_for(park_gib, members, coming=(), leaver=None, **host):
    leaver = leaver or idle(1, 60)
    eviction = Eviction(leaver.process, park_gib and park_gib * GIB - 256 * MIB)
    seen, arriving = host_of([leaver, *members, *coming], **host), [x.process for x in coming]
    found = host_copies.before_moves([eviction], arriving, members, seen)
    return [(x.process.pid, round((x.process.host_copy_bytes - keep) / GIB)) for x, keep in found]


def test_a_park_takes_the_memory_of_running_copies_and_then_of_the_longest_idle():
    others = [sleeper(2, 5), sleeper(3, 30), idle(4, 10, copy_gib=4)]
    assert freed_for(30, others, room_gib=1) == [(4, 4), (3, 20), (2, 5)]
    assert freed_for(30, others, [sleeper(5, 99)], room_gib=1) == [(4, 4), (3, 5)]
    assert freed_for(30, others, room_gib=1, disk_gib=7) == [(4, 4), (3, 7)]
    assert not freed_for(30, others, room_gib=30)


def test_nothing_is_written_for_the_sake_of_an_image():
    others = [written(sleeper(2, 5), 3), sleeper(3, 30), idle(4, 10, copy_gib=4)]
    assert freed_for(None, others, room_gib=1) == [(4, 4), (2, 3)]


def test_only_those_under_the_limit_that_is_short_give_way():
    in_group = Traits(limits=(Limit("memory.max", GIB),))
    inside, leaver = sleeper(2, 5), idle(1, 60, traits=in_group)
    inside.process = changed(inside.process, traits=in_group)
    assert freed_for(10, [inside, sleeper(3, 30)], leaver=leaver) == [(2, 9)]


def test_a_copy_that_cannot_be_shrunk_does_not_keep_the_others():
    stopped = replace(process(2).service, stopped=True)
    tried = idle(3, 10, copy_gib=9)
    members = [idle(2, 20, copy_gib=19, service=stopped), tried, idle(4, 5, copy_gib=1)]
    for ago, expected in ((1, 4), (60, 3)):
        tried.shrink_failed_at = NOW - ago
        assert shrunk(members, room_gib=-10) == (expected, 0)
