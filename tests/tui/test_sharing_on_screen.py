"""What the screen makes of `ckpttui share`."""

import re

import pytest
import samples
from helpers import in_background
from msgspec.structs import replace
from pictures import screen_text, settle, until
from screens import headless, showing, watching
from sharers import claimed, sharing

from ckpttui.history import recording
from ckpttui.model import Goal, ProcessId, Record, Sharing, State, Stay, Work
from ckpttui.model.demand import Demand, RoomRequest
from ckpttui.model.usage import UserUsage
from ckpttui.model.wake import WakeRule
from ckpttui.settings.config import Config
from ckpttui.settings.keys import NO_KEY, rebound
from ckpttui.settings.themes import load_palettes
from ckpttui.tui.memory import ScreenMemory
from ckpttui.tui.plots import turns
from ckpttui.tui.plots.trends import TimeAxis
from ckpttui.tui.table import filtering

SHARER = ProcessId(900, 1)


def shared(pid, state=State.RUNNING, *stays, left_alone=None, **changes):
    asleep = state is State.CHECKPOINTED and not left_alone
    told = Sharing(SHARER, asleep, left_alone, 2, 3.0, tuple(Stay(*each) for each in stays))
    rule = WakeRule(on_work=True, owner=SHARER, shared=True) if asleep else None
    return samples.process(pid, state, 10, sharing=told, wake=rule, **changes)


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
            *("14 ml   ○ checkpointed", "15 ml   ● running", "1 waiting, 4 shared"),
            *("on the GPU: 11   asleep: 12, which frees 10.0 GiB", "13 (4 s) needs 10.0 GiB"),
        ):
            assert words in shown, shown
        assert re.search("│ 11 +awake +▇+ │", shown) and re.search("│ 13 +waiting +▇+ +░ │", shown)
        await pilot.press("end", "a")
        await until(pilot, "15 (python train.py) is not shared")
        await pilot.press("up")
        await settle(pilot)
        assert "Shared, but left alone" in screen_text(pilot.app)


@headless
async def test_the_screen_opens_on_a_shared_process_and_adds_up_the_usage():
    usage = (UserUsage("ann", 30.5, 4, 3, 1.0, 2.5, 3), UserUsage("bob", 2.0, 1, 1, 9.0, 9.0, 1))
    host = samples.snapshot(samples.process(1), shared(2, State.CHECKPOINTED), shared(3))
    async with showing(replace(host, usage=usage)) as pilot:
        assert pilot.app.main.overview.selected.pid == 3
        await until(pilot, "32.5 GiB-hours in 7 days: 5 sleeps, 4 wakes, longest wait 9.0 s")


def test_the_log_tells_a_switch_as_a_sleep_and_a_wake():
    def seen(state, written_at, **told):
        process = shared(1, state)
        record = Record(process.id, written_at, "root", Goal.FREEZE, work=Work(written_at, 0))
        process = samples.changed(process, record=record, sharing=replace(process.sharing, **told))
        memory.compare(samples.snapshot(process))

    memory = ScreenMemory()
    seen(State.RUNNING, 1)
    seen(State.CHECKPOINTED, 2)
    seen(State.RUNNING, 3, wakes=3, waited_seconds=4.5)
    assert [each.words for each in memory.entries] == [
        "1 went to sleep, which frees 10.0 GiB (python train.py)",
        "1 woke after a wait of 1.5 s (python train.py)",
    ]


@headless
async def test_one_that_waits_for_room_is_shown_with_its_size_and_its_rival(rig, helper_built):
    busy, growing = rig.start(200, zeros=1), rig.start(10)
    busy.order("work", percent=90)
    with sharing("--all", "--turn", "1h", "--quiet", "1s"):
        claimed(rig, busy, growing)
        async with watching(rig, busy, growing, size=(80, 24)) as pilot:
            await until(pilot, "Last work: cuLaunchKernel")
            result = in_background(growing.order, "allocate", mib=100)
            await until(pilot, f"needs 100 MiB more. It waits for the turn of {busy.pid}")
            busy.order("work", percent=0)
            # The 100 MiB, the first 10, and what the helper keeps from its trial.
            await until(pilot, f"{growing.pid} got room, and holds 11")
            await until(pilot, "GiB-hours in 7 days: 1 sleep")
            assert result.result() == 0


def test_the_demo_shows_a_newcomer_that_gets_room(tmux, helper_built):
    tmux.start("--demo", "share", "--match", "llm-", "--idle", "5s", "--turn", "5s")
    tmux.wait_for("on the GPU:")
    (selected,) = (x for x in tmux("capture-pane", "-p").splitlines() if x.startswith("▸"))
    assert "llm-" in selected
    tmux.wait_for("llm-c")
    tmux.wait_for("got room, and holds")


def test_the_filter_finds_the_shared_and_the_asleep():
    def pids(query):
        return [each.pid for each in filtering.find(query, shared_host()).processes]

    assert (pids("state:shared"), pids("state:asleep")) == ([11, 12, 13, 14], [12, 13])


def test_a_row_has_what_the_screen_saw_and_the_sharers_word_for_the_rest():
    process = shared(1, State.RUNNING, (-50, -40), (-9, 1), (3, 4), (9,))
    held = [None, None, None, 5, 0, 0, 0, None, 5, 5]
    waits = [None, None, None, False, False, False, True, True, False, False]
    row = turns.row(process, held, waits, TimeAxis(9, 10, 1), 8, load_palettes()[0]["dark"])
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
        assert bool(memory.entries) == prominent


def test_the_key_gives_way_to_a_config_that_uses_it():
    assert (rebound({})["activate"], rebound({"thaw": "a"})["activate"]) == ("a", NO_KEY)


@headless
async def test_one_key_gives_a_real_sleeper_the_gpu(rig, helper_built):
    job = rig.start()
    with sharing(str(job.pid), "--idle", "1s", "--turn", "10m"):
        async with watching(rig, job) as pilot:
            await until(pilot, "○ asleep")
            await pilot.press("a")
            await until(pilot, lambda: "has a whole turn" in str(pilot.app.memory.entries))
            assert job.order("report")["steps"][:4] == ["lock", "checkpoint", "restore", "unlock"]


@pytest.mark.parametrize(
    ("gib_at_last", "told"), [(3, "got room, and holds 3.0 GiB"), (1, "stopped asking for room")]
)
def test_the_end_of_a_request_is_judged_by_a_figure_that_was_read_after_it(gib_at_last, told):
    request = RoomRequest(1, samples.gpu().uuid, 2 << 30, 1, 0, 0)
    memory = ScreenMemory()
    for facts in ({"demand": Demand(request)}, {}, {"gib": gib_at_last}, {"gib": gib_at_last}):
        memory.compare(samples.snapshot(samples.process(1, **facts)))
    _, ending = memory.entries
    assert told in ending.words
