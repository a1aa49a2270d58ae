"""What the screen makes of `ckpttui share`."""

import samples
from msgspec.structs import replace
from pictures import screen_text, settle, until
from screens import headless, showing, watching
from sharers import sharing

from ckpttui.history import recording
from ckpttui.model import ProcessId, Sharing, State, Stay
from ckpttui.settings.config import Config
from ckpttui.settings.keys import NO_KEY, rebound
from ckpttui.settings.themes import load_palettes
from ckpttui.tui import filtering, turns
from ckpttui.tui.memory import ScreenMemory, Tone
from ckpttui.tui.trends import TimeAxis

SHARER = ProcessId(900, 1)


def shared(pid, state=State.RUNNING, *stays, left_alone=None, **changes):
    asleep = state is State.CHECKPOINTED and not left_alone
    told = Sharing(SHARER, asleep, left_alone, 2, 3.0, tuple(Stay(*each) for each in stays))
    return samples.process(pid, state, 10, sharing=told, **changes)


def shared_host():
    return samples.snapshot(
        shared(11, State.RUNNING, (995,)),
        shared(12, State.CHECKPOINTED, (985, 995)),
        shared(13, State.CHECKPOINTED, (975, 985), waiting=True, waiting_seconds=4),
        shared(14, State.CHECKPOINTED, left_alone="it was frozen by hand"),
        samples.process(15),
        uptime=1000,
    )


@headless
async def test_80_columns_show_who_is_shared_asleep_and_waiting_and_their_turns():
    async with showing(shared_host(), config=Config(refresh=1)) as pilot:
        shown = screen_text(pilot.app)
        for words in (
            *("11 ml   ● shared", "12 ml   ○ asleep", "13 ml   ◌ waiting 4 s"),
            *("14 ml   ○ checkpointed", "15 ml   ● running", "FDS VMAS   SVC COMMAND"),
            *("1 waiting, 4 shared", "Shared: it has its turn"),
            "│ 11           awake " + " " * 23 + "▇" * 6 + " │",
            "│ 13         waiting " + " " * 3 + "▇" * 11 + " " * 14 + "░ │",
        ):
            assert words in shown, shown
        await pilot.press("end", "a")
        await until(pilot, "15 (python train.py) is not shared")
        await pilot.press("up")
        await settle(pilot)
        assert "Shared, but left alone" in screen_text(pilot.app)


def test_the_filter_finds_the_shared_and_the_asleep():
    def pids(query):
        return [each.pid for each in filtering.find(query, shared_host()).processes]

    assert (pids("state:shared"), pids("state:asleep")) == ([11, 12, 13, 14], [12, 13])


def test_a_row_has_what_the_screen_saw_and_the_sharers_word_for_the_rest():
    process = shared(1, State.RUNNING, (-50, -40), (-9, 1), (3, 4), (9,))
    held = [None, None, None, 5, 0, 0, 0, None, 5, 5]
    waits = [None, None, None, False, False, False, True, True, False, False]
    row = turns.row(process, held, waits, TimeAxis(9, 10, 1), load_palettes()[0]["dark"])
    assert row.plain.endswith("awake ▇▇ ▇··░░▇▇")


def test_a_short_pane_keeps_the_selected_the_waiting_and_the_holder():
    host = shared_host()
    kept = turns.takers(host, host.gpus[0], host.process(14), 3)
    assert [each.pid for each in kept] == [11, 13, 14]


def test_a_sharers_switch_leaves_the_plot_and_the_log_to_the_operator():
    *events, finished = recording.load(recording.SHIPPED / "stock.json").events
    member = samples.process(events[0].pid)
    for is_shared, own, prominent in (
        (True, False, False),
        (True, True, True),
        (False, False, True),
    ):
        memory = ScreenMemory()
        memory.own |= {"it"} if own else set()
        memory.compare(samples.snapshot(replace(member, sharing=is_shared and Sharing(SHARER))))
        for event in events:
            memory.apply("it", event)
        assert bool(memory.moving()) == prominent
        memory.apply("it", finished)
        assert bool(memory.result) == prominent and memory.timeline_for(member.pid)
        assert any(each.tone is Tone.NEWS for each in memory.entries) == prominent


def test_the_key_gives_way_to_a_config_that_uses_it():
    assert (rebound({})["activate"], rebound({"thaw": "a"})["activate"]) == ("a", NO_KEY)


@headless
async def test_one_key_gives_a_real_sleeper_the_gpu(rig, helper_built):
    job = rig.start()
    with sharing(str(job.pid), "--idle", "1s", "--turn", "10m"):
        async with watching(rig, job) as pilot:
            await until(pilot, "○ asleep")
            await pilot.press("a")
            await until(pilot, lambda: "is the active one" in str(pilot.app.memory.entries))
            assert job.order("report")["steps"][:4] == ["lock", "checkpoint", "restore", "unlock"]
