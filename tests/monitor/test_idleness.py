"""Idle time is never more than the truth, and outlives the monitor that counted it."""

import os
from types import SimpleNamespace

import pynvml
import pytest
from faulty import monitor_with
from helpers import by_another_tool, failing
from hypothesis import given
from hypothesis import strategies as st

from ckpttui.host import clock
from ckpttui.model import HelperState, Process, ProcessId, Usage
from ckpttui.monitor.idleness import SAMPLES_REACH, Load, sight
from ckpttui.schema import process_info


def idle_times(looks, work, guarded=False, sleeps=False):
    """What each look finds, where `work` holds the start and the end of each kernel."""
    earlier, found = [], []
    for now in looks:
        begun = [start for start, _ in work if start <= now]
        since = max([now - SAMPLES_REACH] + [look.at for look in earlier])
        busy = any(start <= now and end > since for start, end in work)
        process = Process(
            ProcessId(1, 0),
            "ml",
            "train",
            usage=Usage(own_cpu_nanoseconds=len(begun) if sleeps else now),
            helper=HelperState(seconds_since_work=now - max(begun, default=0) if guarded else None),
        )
        earlier = [sight(process, Load(50 * busy, since), now, earlier)]
        found.append(now - earlier[0].idle_since)
    return found


def test_it_counts_from_the_last_work_and_starts_again_after_a_gap():
    assert idle_times([100, 105, 110, 118, 500], [(99, 101)]) == [0, 0, 5, 13, 10]


def test_the_guard_covers_a_gap_and_sees_work_too_small_for_nvml():
    assert idle_times([500, 900], [(100, 100)], guarded=True) == [400, 800]
    assert idle_times([100, 105], [(100, 100)], guarded=True)[1] == 5


def test_a_process_that_never_ran_was_idle_in_the_gap():
    assert idle_times([100, 900], [], sleeps=True) == [10, 810]


@pytest.mark.parametrize("source", ["guarded", "sleeps"])
def test_a_long_kernel_is_not_idle_even_if_it_ends_in_a_gap(source):
    assert idle_times([400, 900, 1000], [(100, 880)], **{source: True}) == [0, 10, 110]


moments = st.lists(st.integers(20, 200), unique=True, max_size=20).map(sorted)


@given(moments, moments, st.booleans(), st.booleans())
def test_it_never_overstates(looks, edges, guarded, sleeps):
    work = list(zip(edges[::2], edges[1::2], strict=False))
    for now, idle in zip(looks, idle_times(looks, work, guarded, sleeps), strict=True):
        # Of a kernel that no look found running, the guard knows only the start.
        ends = [
            min(end, now) if not guarded or any(start <= x <= end for x in looks) else start
            for start, end in work
            if start <= now
        ]
        assert 0 <= idle <= now - max(ends, default=0)


@pytest.fixture
def look(rig, monkeypatch):
    """A new monitor's look at a job, so many seconds from now."""
    uptime = clock.uptime

    def at(job, later, **calls):
        monkeypatch.setattr(clock, "uptime", lambda: uptime() + later)
        calls = {"nvmlDeviceGetProcessUtilization": lambda *_: []} | calls
        snapshot = monitor_with(rig, **calls).snapshot()
        return process_info(snapshot.process(job.pid), snapshot)

    return at


def test_a_new_monitor_builds_on_the_last_unless_the_process_ran_meanwhile(rig, look):
    job = rig.start()
    job.order("report")
    first = look(job, 1000)
    assert (first.idle_seconds, first.idle_is_lower_bound) == (pytest.approx(10), True)
    look(job, 2000)  # by now it has surely gone to sleep
    assert look(job, 3000).idle_seconds > 1000
    job.order("report")
    assert look(job, 4000).idle_seconds == pytest.approx(10)
    busy = [SimpleNamespace(pid=job.pid, smUtil=40, encUtil=0, decUtil=0)]
    assert look(job, 4001, nvmlDeviceGetProcessUtilization=lambda *_: busy).idle_seconds == 0
    by_another_tool(job.pid, "lock", "checkpoint")
    assert look(job, 4002).idle_seconds is None


@pytest.mark.parametrize("engine", ["encUtil", "decUtil"])
def test_work_for_a_video_engine_is_work(rig, look, engine):
    job = rig.start()
    sample = SimpleNamespace(
        **{"pid": job.pid, "smUtil": 0, "encUtil": 0, "decUtil": 0, engine: 60}
    )
    assert look(job, 1000, nvmlDeviceGetProcessUtilization=lambda *_: [sample]).idle_seconds == 0


@pytest.mark.parametrize(
    "busy",
    [
        {"nvmlDeviceGetUtilizationRates": lambda _: SimpleNamespace(gpu=84)},
        {"nvmlDeviceGetEncoderUtilization": lambda _: [84, 167000]},
    ],
)
def test_no_samples_from_a_busy_gpu_make_nobody_idle(rig, look, busy):
    none = {"nvmlDeviceGetProcessUtilization": failing(pynvml.NVML_ERROR_NOT_FOUND)}
    assert look(rig.start(), 1000, **none, **busy).idle_seconds is None


def test_it_is_unknown_where_nvml_cannot_say_whose_work_runs(rig, look):
    job, unsupported = rig.start(), failing(pynvml.NVML_ERROR_NOT_SUPPORTED)
    for percent in (0, 80):
        seen = look(
            job,
            1000,
            nvmlDeviceGetProcessUtilization=unsupported,
            nvmlDeviceGetUtilizationRates=lambda _, percent=percent: SimpleNamespace(gpu=percent),
        )
        assert seen.idle_seconds is None


@pytest.mark.parametrize("fault", ["another user's", "damaged"])
def test_notes_that_cannot_be_believed_are_passed_over(rig, look, root, fault):
    job = rig.start()
    look(job, 1000)
    (notes,) = rig.host.ledger.directory.glob("ckpttui-idle-*")
    notes.write_text("{") if fault == "damaged" else os.chown(notes, 12345, -1)
    assert look(job, 1005).idle_seconds == pytest.approx(10)
