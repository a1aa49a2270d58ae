"""What the keys ask for, on made-up hosts. No request is carried out."""

from contextlib import asynccontextmanager

import pytest
import samples
from msgspec.structs import replace
from pictures import screen_text, until
from screens import crowded_host, headless, showing, small_host
from textual.events import Key

from ckpttui.control.plan import make_plan
from ckpttui.history import recording
from ckpttui.model import Goal, Process, ProcessId, State
from ckpttui.model.events import Plan, Request
from ckpttui.settings.config import Config
from ckpttui.settings.keys import rebound
from ckpttui.settings.themes import load_palette
from ckpttui.tui import plan_text
from ckpttui.tui.screens import confirm


@asynccontextmanager
async def asking(host=None, **options):
    async with showing(host or small_host(), (100, 30), **options) as pilot:
        started = []
        pilot.app.start = started.append
        yield pilot, started


async def accept(pilot, words):
    await until(pilot, words)
    await until(pilot, lambda: not pilot.app.screen._checking)
    await pilot.press("enter")
    await pilot.pause()


@headless
async def test_marks_that_the_filter_hides_are_counted_and_left_alone():
    async with asking() as (pilot, started):
        await pilot.press("space", "space", "slash", *"llm-a", "enter")
        await until(pilot, "2 marked · 1 of them hidden")
        await pilot.press("f")
        await accept(pilot, "Takes about")
        await pilot.press("f")
        await until(pilot, "The filter hides every marked process")
    assert [each.pids for each in started] == [(5310,)]


@headless
async def test_a_burst_of_keys_does_not_freeze_a_busy_process_unseen(monkeypatch):
    def without_warnings(request, snapshot):
        return replace(make_plan(request, snapshot), checks=())

    monkeypatch.setattr(confirm, "make_plan", without_warnings)
    async with asking() as (pilot, started):
        for key in ("slash", *"lr", "enter", "f"):
            pilot.app.post_message(Key(key, {"slash": "/", "enter": None}.get(key, key)))
        await until(pilot, "It is busy on the GPU (93%): ml's work stops")
        pilot.app.screen._check()
        pilot.app.screen.action_confirm()  # as an Enter that comes before the checks
        await until(pilot, lambda: started or not pilot.app.screen._checking)
        await pilot.pause()
        assert not started and pilot.app.main.overview.view.query == "lr"


@headless
async def test_the_image_goes_to_the_configured_directory_or_a_typed_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "b").mkdir()
    async with asking(config=Config(spill_directory=str(tmp_path))) as (pilot, started):
        for keys in (["f"], ["f", "d"], ["f", "D", "ctrl+u", "b", "enter"]):
            await pilot.press(*keys)
            await accept(pilot, "The image goes to" if keys[1:] else "Takes about")
    assert [each.disk for each in started] == [None, str(tmp_path), str(tmp_path / "b")]
    assert {each.spill for each in started} == {str(tmp_path)}


@headless
async def test_a_swap_for_one_that_fits_proposes_a_plain_thaw_first():
    frozen, beside = samples.process(1, State.CHECKPOINTED, 20), samples.process(2, gib=10)
    elsewhere = samples.process(3, gib=70, index=1)
    host = samples.snapshot(frozen, beside, elsewhere, gpus=[samples.gpu(0), samples.gpu(1)])
    async with asking(host) as (pilot, started):
        await pilot.press("s")
        await accept(pilot, "Proposal 1 of 2: There is room for 1 already")
        await pilot.press("s", "o")
        await accept(pilot, "2 frees 10.0 GiB on GPU 0")
    assert [(x.goal, x.pids) for x in started] == [(Goal.THAW, (1,)), (Goal.SWAP, (2, 1))]


@headless
async def test_htops_function_keys_work_unless_the_config_has_taken_them():
    async with asking(config=Config(keys=rebound({"log": "f5"}))) as (pilot, _):
        for key, title in (("f1", " Keys "), ("f9", "send SIGTERM"), ("f5", "Log,")):
            await pilot.press(key)
            await until(pilot, title)
            await pilot.press("escape")
        assert not pilot.app.main.overview.view.preferences.tree
        await pilot.press("f10")
        assert pilot.app.return_code == 0


@headless
async def test_the_help_explains_the_words_and_a_click_on_a_key_runs_it():
    async with asking() as (pilot, _):
        keys = screen_text(pilot.app).splitlines()[-1]
        assert keys.endswith("? help  q quit")
        await pilot.click("KeyBar", offset=(keys.index("help"), 0))
        await until(pilot, "Freeze: move")
        for words in ("guard  Holds a frozen", "SERVICE  The driver's service thread"):
            await pilot.press("tab")
            await until(pilot, words)


@headless
async def test_save_and_load_ask_for_a_directory(monkeypatch):
    members = small_host().processes[:1]
    monkeypatch.setattr(confirm, "plan_save_or_load", lambda *_: Plan(members, (), ()))
    async with asking() as (pilot, started):
        await pilot.press("W", "slash", "a", "enter", "s")
        await accept(pilot, "Afterwards the processes are ended")
        await pilot.press("O", "slash", "a", "enter", "l", "a", "k", "x")
        await until(pilot, "asleep until it has work: ON")
        await accept(pilot, "From /a")
    save, load = started
    assert (save.goal, save.pids, save.saved_in, save.stop) == (Goal.SAVE, (4121,), "/a", True)
    assert (load.goal, load.pids, load.seen, load.saved_in) == (Goal.LOAD, (), (), "/a")
    assert load.wake and not (load.thaw_after or load.keep_image or load.trace)


def test_a_load_is_described_by_its_save_and_not_by_whoever_has_its_pid():
    other = samples.process(7, title="notebook other.ipynb")
    saved = Process(ProcessId(7, 0), "ml", "vllm serve", state=State.CHECKPOINTED)
    request, host = Request(Goal.LOAD, (), saved_in="/a", wake=True), samples.snapshot(other)
    lines = plan_text.describe(request, Plan((saved,), (), ()), host, host, load_palette("dark"))
    said = "\n".join(each.plain for each in lines)
    assert "vllm serve" in said and "in the save" in said
    assert "other.ipynb" not in said and "no step to take" not in said


@headless
async def test_keys_can_be_exchanged_and_be_any_character():
    keys = rebound({"freeze": "r", "thaw": "f", "log": ",", "help": "g"})
    async with asking(config=Config(keys=keys)) as (pilot, _):
        await until(pilot, "r freeze  z park  f thaw")
        for key, title in (("r", " Freeze "), ("f", " Thaw "), ("comma", "Log,"), ("g", " Keys ")):
            await pilot.press(key)
            await until(pilot, title)
            await pilot.press("escape")
        assert pilot.app.main.overview.view.preferences.grouping == "none"


@headless
async def test_a_result_stays_until_the_operator_moves_on():
    async with asking() as (pilot, _):
        for event in recording.load(recording.SHIPPED / "stock.json").events:
            pilot.app.offer_event("recorded", event)
        await until(pilot, "GPU→host")
        pilot.app.offer_snapshot(small_host())
        await pilot.pause()
        assert "and process" not in screen_text(pilot.app)
        await pilot.press("down")
        await until(pilot, "GPU 0 and llm-a")


@headless
async def test_the_cursor_passes_over_a_gpus_caption():
    async with showing(crowded_host()) as pilot:
        overview = pilot.app.main.overview
        await pilot.press("g", "up")
        assert overview.selected.pid == 1000
        overview.table.action_move(24)
        for key, pid in (("down", 1001), ("up", 1192)):
            await pilot.press(key)
            assert overview.selected.pid == pid


@pytest.mark.parametrize("keys", ["", "f", "slash"])
@headless
async def test_ctrl_c_quits_from_anywhere(keys):
    async with asking() as (pilot, started):
        await pilot.press(*keys.split(), "ctrl+c")
        assert pilot.app.return_code == 0 and not started
