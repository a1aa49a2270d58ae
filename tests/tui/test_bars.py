"""The GPUs' bars, the selected process's bar, a switch's plot, and names at 120 columns."""

import time

import pytest
import samples
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from pictures import screen_text, settle, until
from screens import headless, showing, watching

from ckpttui.host import clock
from ckpttui.measure.places import Places, places_of
from ckpttui.measure.timeline import Timeline
from ckpttui.model import Freezer, Goal, Record, Sharing, State, Step
from ckpttui.model.events import (
    Finished,
    Outcome,
    Phase,
    Plan,
    Sample,
    Source,
    StepFinished,
    StepStarted,
    Task,
)
from ckpttui.settings.themes import load_palettes
from ckpttui.support.text import GIB
from ckpttui.tui import bars
from ckpttui.tui.plots.trends import TimeAxis, Trends
from ckpttui.tui.table.layout import TableLayout

DARK = load_palettes()[0]["dark"]
THESIS = samples.process(1, gib=20, title="notebook thesis.ipynb")
SERVER = samples.process(2, gib=40, command="python -m serve llama")


def gpu_bar(*processes, width):
    host = samples.snapshot(*processes)
    return bars.of_gpu(host.gpus[0], host, bars.holder_colours(host, DARK), width, DARK)


@pytest.mark.parametrize(
    ("width", "shown"),
    [
        (48, "thesis.ipynb      serve llama       ░░░░░░░░░░░░"),
        (24, "thesisserve llama ░░░░░░"),
        (8, "▇▇▇▇▇▇░░"),
    ],
)
def test_a_gpus_bar_names_each_holder_in_its_share(width, shown):
    bar = gpu_bar(THESIS, SERVER, width=width)
    assert bar.plain == shown and bar.spans[0].style != bar.spans[1].style


@given(st.lists(st.floats(0, 30), max_size=8), st.integers(0, 90), st.text(max_size=12))
def test_a_gpus_bar_is_as_wide_and_as_full_as_it_should_be(sizes, width, name):
    processes = [samples.process(n, gib=x, command=name) for n, x in enumerate(sizes, 1)]
    bar, full = gpu_bar(*processes, width=width), min(1, sum(sizes) / 80)
    free = bar.spans[-1].end - bar.spans[-1].start if bar.plain.endswith("░") else 0
    assert bar.cell_len == width and abs(width - free - full * width) <= 0.51


def test_a_holder_keeps_its_colour_when_another_is_frozen():
    frozen = samples.process(1, State.CHECKPOINTED)
    assert (
        gpu_bar(THESIS, SERVER, width=8)
        .spans[1]
        .style.endswith(bars.holder_colours(samples.snapshot(frozen, SERVER), DARK)[2])
    )


def in_step(step, process):
    """Its footprint is 16 GiB, whatever the helper and NVML add up to just now."""
    record = Record(process.id, 0, "ops", Goal.THAW, step=step)
    whole = samples.process(1, gib=16).shares
    return samples.changed(process, record=record, in_transition=True, footprint=whole)


def half_way(step, pid=1, at=0.0):
    out, back = (4 * GIB, 0) if step.copies_out else (0, 4 * GIB)
    sample = Sample(pid, at + 1, 1, out, back, 0, Phase.COPY, Source.BOOST)
    return [StepStarted(pid, step, at, 16 * GIB), sample]


@pytest.mark.parametrize(
    ("process", "step", "gib"),
    [
        (samples.process(1, gib=16), None, (16, 0, 0, 0)),
        (samples.process(1, State.CHECKPOINTED, 16), None, (0, 16, 0, 0)),
        (samples.process(1, State.CHECKPOINTED, 16, ram_bytes=GIB, disk_bytes=3 * GIB), None,
         (0, 1, 3, 12)),
        (samples.parkable(1, 16, parked_gib=12, copy_gib=5), None, (4, 5, 0, 7)),
        (samples.parkable(1, 16, copy_gib=5), None, (16, 0, 0, 0)),
        (samples.process(1, None, 16), Task.CHECKPOINT, (12, 4, 0, 0)),
        (samples.process(1, None, 16, shares=()), Task.RESTORE, (4, 12, 0, 0)),
        (in_step(Step.UNPARK, samples.parkable(1, 24, parked_gib=12, copy_gib=12)), None,
         (12, 4, 0, 0)),
        (in_step(Step.PARK, samples.parkable(1, 10, copy_gib=4)), None, (10, 4, 0, 2)),
        (samples.process(1, None, shares=None), None, None),
    ],
)  # fmt: skip
def test_a_processs_state_is_on_the_gpu_in_ram_on_disk_or_zeros(process, step, gib):
    record = step and Timeline.of(half_way(step)).current
    assert places_of(process, record) == (gib and Places(*(each * GIB for each in gib)))


@pytest.mark.parametrize(
    ("staged", "rss", "ram"),
    [(4, 1, 4), (0, 17, 4), (1, 0.5, 1)],
    ids=["a new image", "a prepared image", "mostly zeros"],
)
def test_data_is_not_called_zeros_before_the_helper_has_counted_it(staged, rss, ram):
    process = samples.process(1, None, 16, ram_bytes=0, rss_anon_bytes=int(rss * GIB))
    started, sample = half_way(Task.CHECKPOINT)
    record = Timeline.of([started, replace(sample, staged=staged * GIB)]).current
    assert places_of(process, record) == (12 * GIB, ram * GIB, 0, (4 - ram) * GIB)


@headless
async def test_a_freeze_that_is_still_adding_the_guard_gives_no_warning():
    process = in_step(None, samples.process(1, None, 16, guarded=False))
    async with showing(samples.snapshot(process), (200, 50)) as pilot:
        await until(pilot, "A freeze adds the guard")


@headless
async def test_the_bar_moves_during_a_transfer():
    async with showing(samples.snapshot(samples.process(1, gib=16)), (200, 50)) as pilot:
        await until(pilot, "GPU 16.0 GiB")
        for event in half_way(Task.CHECKPOINT):
            pilot.app.offer_event("worker", event)
        pilot.app.offer_snapshot(pilot.app.main.overview.snapshot)
        await until(pilot, "RAM 4.0 GiB")
        await until(pilot, "checkpoint of train.py")
        assert "GPU 12.0 GiB" in screen_text(pilot.app)


@headless
async def test_the_bar_follows_a_real_freeze(rig, helper_built):
    job = rig.start(64, zeros=0.5)
    async with watching(rig, job, size=(200, 50)) as pilot:
        await until(pilot, "GPU 64 MiB")
        pilot.app.start(pilot.app.main._request(Goal.FREEZE, [rig.seen(job)]))
        await until(pilot, lambda: all(x in screen_text(pilot.app) for x in ("RAM 3", "zeros 3")))


@headless
async def test_both_halves_of_a_switch_are_in_one_plot():
    sharing = Sharing(samples.process(9).id)
    halves = {
        Task.PARK: samples.process(1, command="llm-a", sharing=sharing),
        Task.UNPARK: samples.process(2, command="llm-b", sharing=sharing),
    }
    async with showing(samples.snapshot(*halves.values()), (120, 35)) as pilot:
        assert "↑ to host" in screen_text(pilot.app) and "↓ to GPU" in screen_text(pilot.app)
        for step, process in halves.items():
            end = [StepFinished(process.pid, step, 1.1), Finished(Outcome.DONE)]
            for event in (Plan((process,), (), ()), *half_way(step, process.pid, 0.1), *end):
                pilot.app.offer_event(process.pid, event)
        await until(pilot, lambda: pilot.app.memory.timeline_for(2))
        await pilot.press("v")
        await until(pilot, "park of llm-a, unpark of llm-b")
        await settle(pilot)
        shown = screen_text(pilot.app)
        assert shown.count("│    0 ████") == 2 and "GPU→host" in shown and "host→GPU" in shown


def test_a_transfer_between_two_readings_shows_in_its_directions_lane():
    trends, gpu, now = Trends(), samples.gpu(), time.monotonic()
    axis = TimeAxis(clock.uptime(), columns=20, seconds=5)
    trends.add_sample(Sample(1, now - 1, 0.1, GIB, 0, 0, Phase.COPY), [gpu.uuid])
    out, back = (trends.with_transfers([0] * 20, gpu, direction, axis) for direction in (0, 1))
    assert max(out) == 4 * GIB and not any(out[:10]) and not any(back)


@pytest.mark.parametrize("gpus", [1, 8])
@pytest.mark.parametrize("columns", [80, 100, 120, 140, 200])
def test_names_stay_whole_and_image_is_never_cut_off(gpus, columns):
    frozen = samples.process(4194301, State.CHECKPOINTED, 16, title="notebook exp1.ipynb")
    freezer = Freezer("research-team", samples.NOW - 600, "lent to the evaluation until noon")
    host = samples.snapshot(
        samples.changed(frozen, record=Record(frozen.id, 0, "ops", Goal.FREEZE, freezer)),
        samples.parkable(4194302, 30, 24, copy_gib=24, command="stand-in serve.py llm-a"),
        gpus=list(map(samples.gpu, range(gpus))),
    )
    layout = TableLayout()
    _, rows = layout.lay_out(host, columns - 3, DARK)
    first, second = ("".join(words for words, _ in row.cells()) for row in rows)
    assert "exp1.ipynb" in first and "serve.py llm-a" in second and "…" not in first + second
    assert columns < 120 or ("frozen" in layout.widths and " in RAM" in second)
