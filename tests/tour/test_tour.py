"""The tour's full screen, and its last stop where the guard is not to be had."""

import pytest
from pictures import screen_text, settle, until
from screens import headless

from ckpttui.model import Route
from ckpttui.tour import stage as staging
from ckpttui.tour.sights import Result
from ckpttui.tour.stops import STOPS
from ckpttui.tui.base import Look
from ckpttui.tui.tour import TourApp


@pytest.fixture
def stage(rig, monkeypatch):
    monkeypatch.setattr(staging, "_STAND_IN_BYTES", 8 << 20)
    with staging.open_stage(rig.host, Route.AUTO) as opened:
        yield opened


@headless
async def test_a_key_a_stop_and_each_fits_80x24(stage, helper_built):
    wanted = (
        ["  101", "running"],
        ["pipe:[", "carries each answer"],
        ["23 → 0", "31 → 0", "checkpointed", "GPU→host"],
        ["65 00 00 00 → 32 79 06 00"],
        ["  424243", "0 → 23"],
        ["stock freeze vs boosted freeze", "replay stock boosted"],
        ["The call is held", "checkpointed, waiting"],
        ["returns 0", "holds 424243"],
    )
    app = TourApp(stage, Look("projector"))
    async with app.run_test(size=(80, 24)) as pilot:
        for phrases in wanted:
            await until(pilot, lambda: not app.visiting)
            assert app.failure is None
            await settle(pilot)
            shown = screen_text(app)
            assert all(words in shown for words in ("SIMULATED", *phrases)), shown
            await pilot.press("space")
        await pilot.press(*["left"] * 4)
        await until(pilot, "23 → 0")


@headless
async def test_a_stop_that_fails_says_why_and_ends_the_walk(stage):
    app = TourApp(stage, Look("projector"))
    async with app.run_test(size=(80, 24)) as pilot:
        await until(pilot, lambda: not app.visiting)
        stage.counter.close()
        await pilot.press("space")
        await until(pilot, "has gone")
        await pilot.press("space")
        assert "2 of 7" in screen_text(app)


def test_the_fatal_call_is_not_made_without_the_guard(stage, monkeypatch):
    run = stage.run
    monkeypatch.setattr(stage, "run", lambda goal, pid, stock, beside: run(goal, pid, True, beside))
    said = [sight.line for sight in STOPS[-1].visit(stage) if isinstance(sight, Result)]
    assert "the call is not made" in said[0] and said[-1] == "The counter holds 100"
    assert stage.counter.order("results") == {}
