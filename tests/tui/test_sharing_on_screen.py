"""What the screen makes of `ckpttui share`."""

import re
import time

import samples
from helpers import in_background
from journals import event, subject
from msgspec.structs import replace
from pictures import screen_text, settle, until
from screens import headless, showing, watching
from sharers import claimed, sharing
from timeline_speed import switch

from ckpttui.history import recording
from ckpttui.journal.database import DAY
from ckpttui.model import ProcessId, Sharing, State, Stay
from ckpttui.model.journal import Kind
from ckpttui.model.usage import UserUsage
from ckpttui.model.wake import WakeRule
from ckpttui.settings.config import Config
from ckpttui.settings.keys import NO_KEY, rebound
from ckpttui.settings.themes import load_palette
from ckpttui.support.moments import local
from ckpttui.tui.memory import ScreenMemory
from ckpttui.tui.plots import turns
from ckpttui.tui.plots.trends import TimeAxis
from ckpttui.tui.table import filtering
from ckpttui.tui.widgets import sharing as sharing_lines

SHARER = ProcessId(900, 1)


def shared(pid, state=State.RUNNING, stay=None, left_alone=None, **changes):
    changes = {"title": f"model llm-{pid}"} | changes
    asleep = state is State.CHECKPOINTED and not left_alone
    told = Sharing(SHARER, asleep, left_alone, 2, 3.0, stay and Stay(*stay))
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
            *("on the GPU: llm-11   asleep: llm-12, which frees 10.0 GiB", "llm-13 (4 s) needs 10"),
        ):
            assert words in shown, shown
        assert re.search("│ llm-11 +awake +▇+ │", shown) and re.search(
            "│ llm-13 +waiting +▒+ │", shown
        )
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


@headless
async def test_a_newly_opened_screen_has_the_sharers_events_by_name(rig, journal):
    a, b, now = subject(11, title="model llm-a"), subject(12, title="model llm-b"), time.time()
    journal.writer.add(list(switch(now - 3 * DAY, a, b, 4.0)), now)
    async with watching(rig, size=(120, 40)) as pilot:
        await until(pilot, "llm-b · 12 woke after a wait of 4.0 s: it had work")
        shown = screen_text(pilot.app)
        assert "12 waited 4.0 s for 40.0 GiB. It waits for the turn of llm-a (11) to end" in shown
        assert f"{local(now - 3 * DAY - 0.2, '%b %d %H:%M:%S')} llm-a · 11 was parked" in shown


@headless
async def test_a_journal_that_cannot_be_read_is_named_once(rig, journal):
    journal.path.write_text("not a database" * 100)
    async with watching(rig, size=(200, 40)) as pilot:
        await until(pilot, "The log lacks the sharer's events")
        await pilot.press("l")
        await until(pilot, lambda: pilot.app.screen.is_settled)
        await until(pilot, "Move it away")
        assert len(pilot.app.memory.entries) == 1


def test_the_screens_own_messages_name_their_process():
    memory = ScreenMemory()
    memory.compare(samples.snapshot(samples.process(512, title="notebook a.ipynb")))
    for words in ("Waking 512", "512 MiB are free", "512 (python train.py) appeared"):
        memory.add_message(words)
    assert [each.name for each in memory.entries] == ["a.ipynb", "", ""]


@headless
async def test_one_that_waits_for_room_is_shown_with_its_size_and_its_rival(rig, helper_built):
    busy, growing = rig.start(200, "busy.py", zeros=1), rig.start(10)
    busy.order("work", percent=90)
    with sharing("--all", "--turn", "1h", "--quiet", "1s"):
        claimed(rig, busy, growing)
        async with watching(rig, busy, growing, size=(100, 24)) as pilot:
            await until(pilot, "Last work: cuLaunchKernel")
            result = in_background(growing.order, "allocate", mib=100)
            await until(pilot, "needs 100 MiB more. It waits for the turn of busy.py")
            busy.order("work", percent=0)
            await until(pilot, f"{growing.pid} got room after a wait of")
            await until(pilot, "GiB-hours in 7 days: 1 sleep")
            assert result.result() == 0


def test_the_demo_shows_a_newcomer_that_gets_room(tmux, helper_built):
    tmux.start("--demo", "share", "--match", "llm-", "--idle", "5s", "--turn", "5s")
    tmux.wait_for("on the GPU:")
    (selected,) = (x for x in tmux("capture-pane", "-p").splitlines() if x.startswith("▸"))
    assert "llm-" in selected
    tmux.wait_for("llm-c")
    tmux.wait_for("got room")


def test_the_filter_finds_the_shared_and_the_asleep():
    def pids(query):
        return [each.pid for each in filtering.find(query, shared_host()).processes]

    assert (pids("state:shared"), pids("state:asleep")) == ([11, 12, 13, 14], [12, 13])


def test_a_row_has_the_journals_word_and_then_what_the_screen_saw():
    kinds = {-50: Kind.WAKE, 1: Kind.SLEEP, 3.2: Kind.WAIT, 3.4: Kind.WAKE, 5: Kind.SLEEP}
    events = [event(1000 + at, kind, subject(1)) for at, kind in kinds.items()]
    held = [None, None, 5, 5, 5, 5, None, 0, 0, 5]
    waits = [None, None, False, False, False, False, None, False, True, False]
    assert "".join(turns.signs(events, 1000, held, waits, TimeAxis(9, 10, 1))) == "▇▇·▒▇▇··▒▇"
    assert "".join(turns.signs([], 1000, held, waits, TimeAxis(9, 10, 1))) == "  ▇▇▇▇ ·▒▇"


def test_processes_of_one_name_are_told_apart_by_their_pids():
    host = samples.snapshot(*(shared(pid, title="model llm") for pid in (1, 2)), shared(3))
    line = sharing_lines.lines(host, 100, 1, load_palette("dark"))[0].plain
    assert "on the GPU: llm [1], llm [2], llm-3" in line


def test_a_narrow_line_gives_up_the_size_before_the_name_of_the_one_in_the_way():
    holder, waiter = shared(11), shared(12, State.CHECKPOINTED, waiting=True, waiting_seconds=4)
    why = f"It waits for the turn of {holder.labels[-1]} to end"
    host = samples.snapshot(holder, replace(waiter, sharing=replace(waiter.sharing, waits_for=why)))
    wide, narrow = (sharing_lines.lines(host, x, 1, load_palette("dark"))[1] for x in (77, 65))
    assert (
        wide.plain == "Waiting llm-12 (4 s) needs 10.0 GiB. It waits for the turn of llm-11 to end"
    )
    assert narrow.plain == "Waiting llm-12 (4 s). It waits for the turn of llm-11 to end"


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
        for each in events:
            memory.apply("it", each)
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
