"""Sampling and diagnosis, on the signals of a real 8 GiB cycle and on stand-ins."""

import bisect
import json
from itertools import pairwise

import pynvml
import pytest
import samples
from helpers import ROOT, cli_json, failing, plotted
from hypothesis import given
from hypothesis import strategies as st

from ckpttui.demo.gpu import SimulatedNvml
from ckpttui.history.diagnosis import diagnose
from ckpttui.host.nvml import Traffic
from ckpttui.measure import ioctls, series
from ckpttui.measure.phases import PhaseTracker
from ckpttui.measure.timeline import Timeline
from ckpttui.measure.traffic import LinkMeter, counted
from ckpttui.model.events import Inside, Phase, Sample, Source, StepFinished, StepStarted, Task
from ckpttui.monitor.activity import ActivityTracker
from ckpttui.support.text import GIB, MIB

CAPTURE = json.loads((ROOT / "tests/captures/cycle-8gib.json").read_text())
LINK = samples.gpu().link_bytes_per_second


def captured_events(action, late=()):
    """As the sampler would make them. No sample is taken between the two `late` moments."""
    step = next(each for each in CAPTURE["steps"] if each["action"] == action)
    start, end = step["start"], step["start"] + step["seconds"]
    started = StepStarted(1, Task(action), start, CAPTURE["image_bytes"], LINK)
    tracker, rss = PhaseTracker(started), CAPTURE["rss_anon_kb"]
    looks = [
        (at, Traffic(sent, received), 1024 * rss[bisect.bisect(rss, [at]) - 1][1])
        for (at, sent), (_, received) in zip(
            CAPTURE["pcie_tx_counter"], CAPTURE["pcie_rx_counter"], strict=True
        )
        if start <= at <= end and not (late and late[0] < at < late[1])
    ]
    yield started
    for (then, before, rss_before), (now, after, rss_now) in pairwise(looks):
        to_host, to_gpu = counted(before, after, now - then, LINK) or (None, None)
        staged, moved = max(0, rss_now - rss_before), to_gpu if action == "restore" else to_host
        phase = tracker.advance(now - then, moved, staged, exact=False)
        yield Sample(1, now, now - then, to_host, to_gpu, staged, phase)
    yield StepFinished(1, started.step, end)


@pytest.mark.parametrize(
    ("action", "quantity", "phases"),
    [
        ("checkpoint", "to_host", ["stage", "copy", "release"]),
        ("restore", "to_gpu", ["rebuild", "copy", "release"]),
    ],
)
def test_a_real_steps_plot_adds_up_to_its_image_and_shows_its_phases(action, quantity, phases):
    timeline = Timeline.of(captured_events(action))
    assert plotted(timeline, quantity) == pytest.approx(CAPTURE["image_bytes"], rel=0.15)
    assert [mark.label for mark in series.marks(timeline)] == phases
    assert not series.unmeasured_moments(timeline)


def test_staging_is_its_own_series_and_comes_before_any_transfer():
    timeline = Timeline.of(captured_events("checkpoint"))
    assert plotted(timeline, "staged") == pytest.approx(CAPTURE["image_bytes"], rel=0.02)
    staging = [each for each in timeline.step_records[0].samples if each.phase is Phase.STAGE]
    assert sum(each.to_host for each in staging) < 0.02 * CAPTURE["image_bytes"]
    assert diagnose(timeline).startswith("56% of 4.6 s went to zeroing the image; boost")


def test_a_late_sample_is_a_gap_and_not_a_guess():
    timeline = Timeline.of(captured_events("restore", late=(6.0, 6.3)))
    assert series.unmeasured_moments(timeline) == [pytest.approx(6.15 - 5.4825, abs=0.02)]
    assert len(list(series.lines(timeline, "to_gpu", 0.05))) == 2
    assert plotted(timeline, "to_gpu") < 0.9 * CAPTURE["image_bytes"]


def test_time_left_is_right_half_way_through_a_real_copy():
    events = list(captured_events("restore"))
    copying = [each for each in events if getattr(each, "phase", None) is Phase.COPY]
    middle = copying[len(copying) // 2]
    progress = Timeline.of(events[: events.index(middle) + 1]).current.progress()
    assert progress.fraction == pytest.approx(0.5, abs=0.08)
    assert progress.seconds_left == pytest.approx(copying[-1].at - middle.at, abs=0.15)


@given(start=st.integers(0, (1 << 32) - 1), moved=st.integers(0, 3 * GIB))
def test_a_counter_may_wrap(start, moved):
    after = Traffic((start + moved) % (1 << 32), start)
    assert counted(Traffic(start, start), after, 0.06, LINK) == (moved, 0)
    assert counted(Traffic(start, start), after, 0.07, LINK) is None


@given(resolution=st.floats(0.001, 10))
def test_no_resolution_loses_or_invents_a_byte(resolution):
    timeline = Timeline.of(captured_events("restore"))
    sampled = sum(each.to_gpu for each in timeline.step_records[0].samples)
    assert plotted(timeline, "to_gpu", resolution) == pytest.approx(sampled)


def test_without_counters_the_throughput_call_serves_and_without_that_nothing(rig, monkeypatch):
    unsupported = failing(pynvml.NVML_ERROR_NOT_SUPPORTED)
    monkeypatch.setattr(SimulatedNvml, "nvmlDeviceGetFieldValues", unsupported)
    monkeypatch.setattr(SimulatedNvml, "nvmlDeviceGetPcieThroughput", lambda _, __, way: way * MIB)
    meter = LinkMeter(rig.host.nvml, rig.host.nvml.gpus()[0])
    traffic = meter.read()
    assert meter.source is Source.THROUGHPUT and traffic.to_gpu > traffic.to_host == 0
    monkeypatch.setattr(SimulatedNvml, "nvmlDeviceGetPcieThroughput", unsupported)
    assert (meter.read(), meter.source) == (None, Source.NONE)


def test_a_slow_lock_is_named_as_the_cause():
    lock = [StepStarted(1, Task.LOCK, -9.4), StepFinished(1, Task.LOCK, 0.6)]
    timeline = Timeline.of([*lock, *captured_events("checkpoint")])
    assert diagnose(timeline).startswith("69% of 14.6 s went to waiting for GPU work")


@pytest.mark.parametrize(
    ("share", "how", "memcpy", "words"),
    [
        (0.74, {"boosted": True}, 0.9, "85% of the link; only a faster link"),
        (0.71, {"boosted": True}, 0.9, "boost can reach 84-90% of a link"),
        (0.61, {"boosted": True}, 0.9, "boost can reach 84-90% of a link"),
        (0.30, {"boosted": True}, 0.2, "waiting for the driver or the link"),
        (0.10, {}, None, "boost copies on many threads"),
        (0.10, {}, 0.2, "waiting for the driver or the link"),
        (0.01, {}, None, "slow even for one thread"),
        (0.30, {"observed": True}, None, "Seen from outside: it copied at 17.6 GiB/s"),
    ],
)
def test_a_copy_is_blamed_only_on_what_its_figures_show(share, how, memcpy, words):
    moved = int(share * LINK)
    events = [
        StepStarted(1, Task.CHECKPOINT, 0, moved, LINK, **how),
        Sample(1, 1, 1, moved, 0, 0, Phase.COPY, Source.BOOST),
        StepFinished(1, Task.CHECKPOINT, 1, inside=memcpy and Inside(0, 1, memcpy, 0, moved)),
    ]
    assert words in diagnose(Timeline.of(events))


def test_a_failed_or_unfinished_transfer_gets_no_diagnosis():
    *running, end = captured_events("checkpoint")
    assert diagnose(Timeline.of(running)) is None
    assert diagnose(Timeline.of([*running, StepFinished(1, end.step, end.at, "no")])) is None


def test_a_live_transfer_is_sampled_whole(paced_rig):
    job = paced_rig.start(96)
    for goal, key in (("freeze", "to_host"), ("thaw", "to_gpu")):
        report = cli_json(goal, job.pid)
        events = cli_json("history", report["history_id"])["events"]
        assert sum(each.get(key) or 0 for each in events) == pytest.approx(96 * MIB, rel=0.15)


def test_cpu_use_is_not_taken_from_two_looks_in_quick_succession(rig):
    tracker = ActivityTracker(rig.host.nvml)
    looks = (
        samples.snapshot(samples.process(1, cpu_ticks=ticks), taken_at=at)
        for at, ticks in ((0, 0), (2, 100), (2.004, 120), (3, 300))
    )
    assert [tracker.add_to(x).processes[0].activity.cpu_percent for x in looks] == [
        None,
        50,
        50,
        200,
    ]


def test_ioctls_are_named_and_counted_for_one_step_only():
    def key(kind, number, allocated=0):
        return 1 << 63 | kind << 40 | number << 32 | allocated

    before = {key(0x46, 0x2A): (5, 1000), key(0x46, 0x29): (1, 1)}
    after = before | {key(0x46, 0x2A): (9, 3000), key(0x46, 0x2B, 0x40): (2, 9000)}
    rows = ioctls.histogram(before, after | {key(0, 33): (1, 10), key(0x46, 0x4E): (3, 20)})
    assert [(row.kind, row.detail, row.calls) for row in rows] == [
        ("RM_ALLOC", "0x0040 video memory", 2),
        ("RM_CONTROL", "", 4),
        ("NV_ESC", "RM_MAP_MEMORY", 3),
        ("UVM", "33", 1),
    ]
