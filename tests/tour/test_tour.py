"""The tour's full screen, and the stops that depend on the guard or on CRIU."""

import os
from pathlib import Path

import pytest
from helpers import customised
from pictures import screen_text, settle, until
from real_criu import LOADABLE, end, follow_loads, real_criu
from screens import headless

from ckpttui.demo.gpu import Simulation
from ckpttui.model import Route
from ckpttui.monitor.wiring import SIMULATION_VARIABLE
from ckpttui.tour import stage as staging
from ckpttui.tour import stops
from ckpttui.tour.displays import Result
from ckpttui.tour.stops import STOPS
from ckpttui.tui.base import Appearance
from ckpttui.tui.screens.tour import TourApp


@pytest.fixture
def stage(rig, monkeypatch):
    monkeypatch.setattr(staging, "_STAND_IN_BYTES", 16 << 20)
    with staging.open_stage(rig.host, Route.AUTO) as opened:
        yield opened


def results_of(title, stage):
    (stop,) = (each for each in STOPS if each.title == title)
    return [sight.line for sight in stop.visit(stage) if isinstance(sight, Result)]


@headless
async def test_a_key_a_stop_and_each_fits_80x24(stage, helper_built):
    wanted = (
        ["  101", "running", "the counter's answer"],
        ["pipe:[", "carries each answer"],
        ["05000000", "open a channel", "01000000 …", "00000000 00000000", "success, running"],
        ["02000000 00000000 f4010000 …", "lock, within 500 ms", "until the kernel had ended"],
        ["23 → 0", "31 → 0", "checkpointed", "GPU→host"],
        ["65 00 00 00 → 32 79 06 00"],
        ["  424243", "0 → 23"],
        ["--trace", "RM_ALLOC", "video memory", "The restore made"],
        ["RECORDED", "stock freeze vs boosted freeze", "H100", "x as fast"],
        ["The call is held", "checkpointed, waiting"],
        ["returns 0", "holds 424243", "still in the counter"],
        ["the host copy, and frees 14 MiB", "the second copies 0, and"],
        ["it is asleep. That frees 16 MiB", "23 → 0"],
        ["  424244", "The ping woke it"],
        ["ckpttui load", "not run here", "The demo cannot save or load"],
    )
    app = TourApp(stage, Appearance("projector"))
    async with app.run_test(size=(80, 24)) as pilot:
        for phrases in wanted:
            await until(pilot, lambda: not app.visiting)
            assert app.failure is None
            await settle(pilot)
            shown = screen_text(app)
            assert all(words in shown for words in phrases), shown
            assert ("SIMULATED" in shown) != ("RECORDED" in shown)
            await pilot.press("space")
        await pilot.press(*["left"] * 10)
        await until(pilot, "3 of ")


@headless
async def test_a_stop_that_fails_says_why_and_ends_the_walk(stage):
    app = TourApp(stage, Appearance("projector"))
    async with app.run_test(size=(80, 24)) as pilot:
        await until(pilot, lambda: not app.visiting)
        stage.counter.close()
        await pilot.press("space")
        await until(pilot, "has gone")
        await pilot.press("space")
        assert f"2 of {len(STOPS)}" in screen_text(app)


def test_a_lock_gives_up_behind_a_kernel_and_the_next_one_waits(stage, monkeypatch):
    """The first kernel has no end, so that no delay in the test can make the first lock succeed."""
    job = stage.start_racer()
    monkeypatch.setattr(stage, "start_racer", lambda: job)
    monkeypatch.setattr(stops, "_KERNEL_SECONDS", 3600)
    (stop,) = (each for each in STOPS if each.title == "A lock waits for a kernel")
    said = []
    for sight in stop.visit(stage):
        said += [sight.line] if isinstance(sight, Result) else []
        if isinstance(sight, Result) and "It gave up" in sight.line:
            job.order("kernel", seconds=0.2)
    assert "58020000" in said[2] and "CUresult 600" in said[2] and "success, locked" in said[5]


def test_the_fatal_call_is_not_made_without_the_guard(stage, monkeypatch):
    run = stage.run
    monkeypatch.setattr(stage, "run", lambda goal, pid, stock, beside: run(goal, pid, True, beside))
    said = results_of("A fatal call is held", stage)
    assert "the call is not made" in said[0] and said[-1] == "The counter holds 100"
    assert stage.counter.order("results") == {}
    assert "It is not guarded" in results_of("Sharing", stage)[0]


@pytest.mark.privileged
def test_a_counter_is_saved_ended_and_loaded(stage, rig, tmp_path, monkeypatch, helper_built):
    def start_counter_to_save():
        child = rig.start(wrapper=customised(LOADABLE), counter=True)
        child.order("listen")
        rig.cleanup.callback(end, child.pid)
        return child

    with real_criu(monkeypatch):
        rig.simulation = Simulation(Path(os.environ[SIMULATION_VARIABLE]))  # the tour's own
        (rig.simulation.directory / "slots" / str(stage.counter.pid)).unlink()
        follow_loads(rig)
        stage.host, stage.monitor, stage.counter = rig.host, rig.monitor, rig.start(counter=True)
        monkeypatch.setattr(stage, "start_counter_to_save", start_counter_to_save)
        first, saved, loaded = results_of("Save and load", stage)
    assert first.endswith("answers 101.") and "has ended" in saved and loaded.endswith(" 102.")
