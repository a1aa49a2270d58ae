"""What is said of groups, of staging during the copy, and of disks. The figures are made up."""

import pytest
import samples
from msgspec.structs import replace

from ckpttui.control.checks import placement
from ckpttui.history import figure, recording
from ckpttui.history.diagnosis import advice, diagnose
from ckpttui.measure.estimate import plan_seconds
from ckpttui.measure.timeline import Timeline
from ckpttui.model import ImagePlace, Step
from ckpttui.model.events import (
    Check,
    Inside,
    Move,
    Phase,
    Plan,
    Sample,
    Source,
    StepFinished,
    StepStarted,
    Task,
    Verdict,
)
from ckpttui.support.text import GIB

LINK = samples.gpu().link_bytes_per_second


def boosted(step, gib, seconds, pid=1, at=0, staged=0, phase=Phase.COPY):
    size, end = gib * GIB, at + seconds
    traffic = (0, size) if step is Task.RESTORE else (size, 0)
    return [
        StepStarted(pid, step, at, size, LINK, boosted=True),
        Sample(pid, end, seconds, *traffic, staged * GIB, phase, Source.BOOST),
        StepFinished(pid, step, end, inside=Inside(0, seconds, 0.9 * seconds, 0, size)),
    ]


def by_criu(step, gib, seconds):
    return [
        StepStarted(1, step, 0, gib * GIB),
        Sample(1, seconds, seconds, None, None, gib * GIB, Phase.DISK, Source.NONE),
        StepFinished(1, step, seconds),
    ]


def said(*step_records):
    return diagnose(Timeline.of(event for step_record in step_records for event in step_record))


def test_prepare_is_the_remedy_only_if_the_image_got_its_memory_during_the_copy():
    assert "`ckpttui prepare` or --keep-image" in said(boosted(Task.CHECKPOINT, 22, 1, staged=22))
    assert "prepare" not in said(boosted(Task.CHECKPOINT, 22, 1))
    assert "prepare" not in said(boosted(Task.RESTORE, 22, 1, staged=22))


@pytest.mark.parametrize(
    ("events", "advised"),
    [
        (boosted(Task.CHECKPOINT, 64, 3, staged=64), "ckpttui prepare"),
        (boosted(Task.CHECKPOINT, 8, 0.4, staged=8), None),  # too little to gain
        (boosted(Task.RESTORE, 86, 2), None),  # at the link's ceiling
        (boosted(Task.RESTORE, 70, 2), None),
        (boosted(Task.RESTORE, 20, 2), "ckpttui doctor"),
        (boosted(Task.CHECKPOINT, 8, 8, phase=Phase.DISK), None),
        (recording.load(recording.SHIPPED / "stock.json").events, "boost does that"),
    ],
)
def test_only_a_diagnosis_that_the_user_can_act_on_is_advice(events, advised):
    timeline = Timeline.of(events)
    assert diagnose(timeline)
    assert advised in advice(timeline) if advised else advice(timeline) is None


@pytest.mark.parametrize(("gib", "top_label"), [(1, "1"), (40, "50")])
def test_the_plots_axis_reaches_the_link_only_if_the_transfer_comes_near_it(gib, top_label):
    stock = recording.load(recording.SHIPPED / "stock.json")
    plot = figure.plot([replace(stock, events=tuple(boosted(Task.RESTORE, gib, 1)))])
    labels = [each.text for each in plot.iter("text") if each.get("text-anchor") == "end"]
    assert labels[labels.index("GiB/s") - 1] == top_label
    assert labels[-1].endswith("link 51.1 GiB/s")


def test_a_park_is_not_told_of_an_image_or_of_a_context():
    *begun, finished = boosted(Task.PARK, 8, 3)
    staging = said(begun, [replace(finished, inside=Inside(2, 1, 1, 0, 8 * GIB))])
    assert "`ckpttui prepare --park`" in staging and "image" not in staging
    assert "a park leaves out zeros" in said(boosted(Task.UNPARK, 8, 1))


def test_legs_that_overlap_count_their_seconds_once_and_their_bytes_together():
    group = [boosted(Task.RESTORE, 20, 1, pid) for pid in (1, 2)]
    unlock = [StepStarted(1, Task.UNLOCK, 1), StepFinished(1, Task.UNLOCK, 2)]
    words = said(*group, unlock)
    assert words.startswith("50% of 2.0 s went to copying at 40.0 GiB/s in all, 2 processes at")
    assert "of the link" not in words and "doctor" not in words


@pytest.mark.parametrize(
    ("step_records", "words"),
    [
        (
            [by_criu(Task.LOAD, 9, 9), boosted(Task.RESTORE, 8, 1, at=9)],
            "90% of 10.0 s went to reading and checking the save at 1.0 GiB/s",
        ),
        ([by_criu(Task.DUMP, 8, 4)], "writing the save at 2.0 GiB/s"),
        ([[StepStarted(1, Task.SPILL, 0), StepFinished(1, Task.SPILL, 3)]], "moving the image"),
        ([boosted(Task.CHECKPOINT, 8, 8, phase=Phase.DISK)], "writing the image to disk"),
        ([boosted(Task.RESTORE, 8, 8, phase=Phase.DISK)], "reading the image from disk"),
    ],
)
def test_the_disks_time_is_put_down_to_the_disk(step_records, words):
    assert words in said(*step_records) and "the disk sets that pace" in said(*step_records)


def test_a_load_is_put_down_to_criu_or_the_driver_when_the_reading_was_quick():
    started, read, finished = by_criu(Task.LOAD, 1, 1)
    made = Sample(1, 5, 4, None, None, 0, Phase.CRIU, Source.NONE)
    assert "80% of 5.0 s went to CRIU" in said([started, read, made, replace(finished, at=5)])

    def with_restore(waited):
        *restore, end = boosted(Task.RESTORE, 40, 4, at=1, phase=Phase.DISK)
        inside = replace(end.inside, read_bytes=9 * GIB, read_wait_seconds=waited)
        return said([started, read, finished], [*restore, replace(end, inside=inside)])

    assert "the save at 2.0 GiB/s; the disk sets that pace" in with_restore(waited=3)
    assert "the reading kept up" in with_restore(waited=0.1)


def test_time_left_follows_the_disk_once_the_image_has_outgrown_memory():
    started, in_memory, _ = boosted(Task.CHECKPOINT, 20, 1)
    on_disk = Sample(1, 3, 2, 2 * GIB, 0, 0, Phase.DISK, Source.BOOST)
    timeline = Timeline.of([replace(started, image_bytes=44 * GIB), in_memory, on_disk])
    assert str(timeline.current.progress()) == "disk 50%, 22.0 s left"


def test_the_plot_of_a_load_shows_its_files_and_no_staging():
    stock = recording.load(recording.SHIPPED / "stock.json")
    plot = figure.as_file([replace(stock, events=tuple(by_criu(Task.LOAD, 9, 9)))]).decode()
    assert "files → host" in plot and "<polyline" in plot and "RssAnon" not in plot


def test_the_estimate_knows_a_prepared_image_and_makes_no_guess_about_a_disk():
    plain = samples.process(1)
    prepared = replace(plain, helper=replace(plain.helper, spare_bytes=plain.image_bytes))
    on_disk = replace(plain, image=ImagePlace(plain.shares, disk_bytes=GIB))

    def estimate(member, step, *checks):
        plan = Plan((member,), (Move(1, step),), checks)
        return plan_seconds(plan, samples.snapshot(member), boost=True)

    for member, rate in ((plain, 22), (prepared, 43)):
        copying = plain.image_bytes / GIB / rate
        assert 0.15 <= estimate(member, Step.CHECKPOINT) - copying <= 0.2
    assert estimate(on_disk, Step.RESTORE) is None
    assert estimate(plain, Step.CHECKPOINT, Check(placement.DISK, Verdict.PASS, "")) is None
