import asyncio
import signal

import pytest
import samples
from helpers import by_another_tool, cli, eventually, state
from pictures import screen_text, settle, until
from screens import confirm, crowded_host, headless, showing, small_host, watching
from textual.events import Key

from ckpttui.history import recording
from ckpttui.model import Freezer, Goal, Record, State
from ckpttui.settings.config import Config
from ckpttui.settings.keys import KEYS
from ckpttui.tui.base import Appearance
from ckpttui.tui.screens.replay import ReplayApp
from ckpttui.workloads import counter

HOSTILE = "[/x] [rank0] [@click=app.quit]\x1b[2J\x1b]0;t\x07\u202e\n) end"


def pids(pilot):
    return [row.key.pid for row in pilot.app.main.overview.table.rows]


async def shown_as(pilot, job, wanted):
    await until(pilot, lambda: pilot.app.main.overview.snapshot.process(job.pid).state == wanted)


@headless
async def test_freeze_and_thaw_with_a_note_and_a_plot_that_stays(paced_rig):
    job = paced_rig.start(64)
    async with watching(paced_rig, job) as pilot:
        await pilot.press("f")
        await until(pilot, "lock, checkpoint")
        await pilot.press("escape")
        assert job.order("report")["steps"] == []
        await pilot.press("f")
        await until(pilot, "Takes about")
        await confirm(pilot, "n", *"lent", "enter", after=f"{job.pid} checkpointed: 64 MiB in")
        await until(pilot, "ago: lent")
        await settle(pilot)
        shown = screen_text(pilot.app)
        assert all(x in shown for x in ("SIMULATED", "GPU→host", "█", "GiB/s)"))
        assert "went to" not in shown  # nothing could be done about it
        assert ["NVIDIA", "fds", "23", "0"] in [x.split()[-5:-1] for x in shown.splitlines()]
        await confirm(pilot, "r", after=f"{job.pid} running: 64 MiB in")
        await until(pilot, "host→GPU")
    assert job.order("verify")


@headless
async def test_marked_processes_go_together_and_boost_is_on_by_default(rig, helper_built):
    jobs = [rig.start() for _ in range(3)]
    async with watching(rig, *jobs) as pilot:
        order = pids(pilot)
        await confirm(pilot, "space", "down", "space", "f", after=", boosted)")
    assert list(map(state, order)) == ["checkpointed", "running", "checkpointed"]


@headless
async def test_keys_that_come_in_one_burst_mean_what_they_would_one_by_one():
    def burst(*keys):
        for key in keys:
            pilot.app.post_message(
                Key(key, {"slash": "/"}.get(key, key if len(key) == 1 else None))
            )

    async with showing(small_host()) as pilot:
        started = []
        pilot.app.start = started.append
        burst("down", "f", "n", *"bkx", "enter")
        await until(pilot, "Note: bkx")
        await until(pilot, "Takes about")
        burst("enter", "slash", *"serve", "enter")
        await until(pilot, lambda: pids(pilot) == [5310])
        assert pilot.app.screen is pilot.app.main
    assert [(each.pids, each.note, each.boost) for each in started] == [((5310,), "bkx", True)]


@headless
async def test_a_refused_thaw_cannot_be_confirmed_but_a_swap_works(make_rig):
    rig = make_rig(mib=60)
    waiting = rig.start(32)
    cli("freeze", waiting.pid)
    holder = rig.start(32)
    async with watching(rig, waiting, holder) as pilot:
        await pilot.press("slash", *"state:frozen", "enter", "r")
        await until(pilot, "Refused")
        await pilot.press("enter")
        assert "Refused" in screen_text(pilot.app) and "Enter thaw" not in screen_text(pilot.app)
        await confirm(pilot, "escape", "s", after=f"{waiting.pid} running")
    assert (state(waiting.pid), state(holder.pid)) == ("running", "checkpointed")


@headless
async def test_the_thaw_dialog_offers_another_gpu(make_rig):
    rig = make_rig(gpus=2)
    job = rig.start()
    cli("freeze", job.pid)
    async with watching(rig, job) as pilot:
        await pilot.press("r")
        await until(pilot, "g another GPU")
        await confirm(pilot, "g", after=f"{job.pid} running")
    assert rig.seen(job).gpu_uuids == (rig.simulation.gpus[1].uuid,)


@headless
async def test_another_tools_transfer_is_plotted(paced_rig):
    job = paced_rig.start(256)
    async with watching(paced_rig, job) as pilot:
        await asyncio.to_thread(by_another_tool, job.pid, "lock", "checkpoint")
        await until(pilot, "was frozen by another tool")
        await until(pilot, "checkpoint of stand-in, observed")
        assert pilot.app.memory.timeline_for(job.pid).step_records[0].copied_bytes > 0


@headless
async def test_a_screen_opened_in_mid_transition_shows_it(rig):
    job = rig.start()
    job.order("kernel", seconds=60)
    freeze = asyncio.create_task(asyncio.to_thread(cli, "freeze", job.pid, code=1))
    await asyncio.to_thread(eventually, lambda: rig.seen(job).step)
    async with watching(rig, job) as pilot:
        await until(pilot, "◐ locking")
        await until(pilot, "started a freeze")
        job.close()
        await until(pilot, "No CUDA process is running")
    await freeze


@headless
async def test_a_signal_is_sent_only_once_confirmed(rig):
    job = rig.start()
    async with watching(rig, job) as pilot:
        await pilot.press("k", "escape")
        assert job.order("verify")
        await pilot.press("k", "right", "right", "enter")
        await until(pilot, "Sent SIGHUP")
    assert job.process.wait() == -signal.SIGHUP


@headless
async def test_find_write_and_undo_in_the_image(rig, may_ptrace):
    job = rig.start(16, counter=True)
    cli("freeze", job.pid)
    async with watching(rig, job) as pilot:
        await pilot.press("i")
        await until(pilot, "A cell is zero")
        await pilot.press("plus", "slash", *"100", "enter")
        await until(pilot, "Hit 1 of 1, alone in a zero page")
        for value in ("41", "7"):
            await pilot.press("w", *value, "enter")
            await until(pilot, f"new  {value} ")
            await pilot.press("enter")
            await until(pilot, f"u32 {value} ")
        await pilot.press("u")
        await until(pilot, "u32 41 ")
    cli("thaw", job.pid)
    assert counter.ping(job.greeting["port"]) == 42


@headless
async def test_read_only_mode_has_no_action_anywhere(rig, may_ptrace):
    job = rig.start()
    cli("freeze", job.pid)
    async with watching(rig, job, readonly=True) as pilot:
        await pilot.press(*"fzrsLCRUpPk")
        assert pilot.app.screen is pilot.app.main and "READ-ONLY" in screen_text(pilot.app)
        offered = " ".join(each.title for each in pilot.app.get_system_commands(pilot.app.main))
        assert "History" in offered and "Thaw" not in offered and "signal" not in offered
        await pilot.press("i")
        await until(pilot, "A cell is zero")
        await pilot.press("w")
        assert "write" not in screen_text(pilot.app).lower()


@headless
async def test_the_inspector_and_the_history_tell_what_the_steps_did(rig, helper_built):
    job = rig.start()
    cli("freeze", job.pid)
    cli("thaw", job.pid, "--trace")
    async with watching(rig, job, size=(120, 50)) as pilot:
        await pilot.press("enter")
        for words in ("request fd", "NVIDIA fds 23 → 0", "RM_ALLOC", "NVIDIA VMAs: 31"):
            await until(pilot, words)
        await pilot.press("escape", "h")
        await until(pilot, "thaw of ")
        await pilot.press("space")
        await until(pilot, "boosted SIMULATED thaw vs boosted SIMULATED freeze")
        await pilot.press("enter")
        await until(pilot, "Replay")


@headless
async def test_a_replay_pauses_seeks_and_changes_speed():
    stock = recording.load(recording.SHIPPED / "stock.json")
    app = ReplayApp([stock], Appearance())
    async with app.run_test() as pilot:
        await pilot.press("end", "home", *["right"] * 5, "plus")
        await until(pilot, f"{stock.seconds / 4:.2f} of {stock.seconds:.2f} s at 2x  paused")
        await until(pilot, " s left")
        await pilot.press("space")
        await until(pilot, lambda: app.screen.moment == stock.seconds)
        assert "SIMULATED" not in screen_text(app)


@headless
async def test_sorting_by_key_and_mouse_keeps_the_selection():
    async with showing(small_host(), (170, 44)) as pilot:
        await pilot.press("down", *">" * 3)
        assert pids(pilot) == [5310, 4121, 7400, 6002]
        await pilot.press("I")
        assert pids(pilot) == [6002, 7400, 4121, 5310]
        heading = next(x for x in screen_text(pilot.app).splitlines() if "IDLE" in x)
        await pilot.click("RowList", offset=(heading.index("IDLE"), 0))
        await pilot.pause()
        assert pids(pilot)[0] == pilot.app.main.overview.selected.pid == 5310
        await pilot.press("t")
        assert pids(pilot) == [5310, 4121, 7400, 6002] and "└ python" in screen_text(pilot.app)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("VLLM", [5310]),
        ("user:ops", [6002]),
        ("state:locked", [7400]),
        ("gpu:0 train state:run", [4121]),
        ("lent", [6002]),
        ("gpu:1", []),
    ],
)
@headless
async def test_filters(query, expected):
    async with showing(small_host()) as pilot:
        await pilot.press("slash", *query, "enter")
        assert pids(pilot) == expected
        assert ("No process matches" in screen_text(pilot.app)) == (not expected)
        await pilot.press("escape")
        assert len(pids(pilot)) == 4


@pytest.mark.parametrize("columns", [132, 150, 170])
@headless
async def test_who_froze_a_process_stays_in_the_table_beside_a_long_note(columns):
    async with showing(small_host(), (columns, 30)) as pilot:
        lines = screen_text(pilot.app).splitlines()
    (row,) = [line for line in lines if line.split()[:2] == ["6002", "ops"]]
    assert "16.0G, ops, 10m ago" in row and "ipykernel" in row


@headless
async def test_the_palette_a_rebound_key_themes_and_a_screenshot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = Config(columns=("command", "pid"), keys=KEYS | {"freeze": "f5"})
    async with showing(small_host(), config=config) as pilot:
        assert "RSSANON" not in screen_text(pilot.app) and "F5 freeze" in screen_text(pilot.app)
        await pilot.press("f", "T", "S")
        await until(pilot, "Saved ckpttui-")
        assert pilot.app.theme != "dark" and "vllm" in next(tmp_path.glob("*.svg")).read_text()
        await pilot.press("f5")
        await until(pilot, "lock, checkpoint")
        await pilot.press("escape", "ctrl+p", *"signal")
        await until(pilot, lambda: "Freeze: move" not in screen_text(pilot.app))
        await until(pilot, "Send a signal")
        await pilot.press("enter")
        await until(pilot, "send SIGTERM")


@headless
async def test_foreign_text_stays_text_on_every_screen():
    frozen = samples.process(1, State.CHECKPOINTED, user=HOSTILE, command=HOSTILE)
    record = Record(frozen.id, 0, HOSTILE, Goal.FREEZE, Freezer(HOSTILE, 0, HOSTILE))
    host = samples.snapshot(
        samples.changed(frozen, record=record),
        samples.process(2, gib=79.5, command=HOSTILE),
        gpus=[samples.gpu(name=HOSTILE)],
        hostname=HOSTILE,
        warnings=(HOSTILE,),
    )
    async with showing(host, (200, 40)) as pilot:
        pilot.app.main.add_message(HOSTILE)
        for key, ready in (("t", "Tree"), ("r", "Refused"), ("k", "TERM"), ("e", "newest")):
            await pilot.press(key)
            await until(pilot, ready)
            shown = screen_text(pilot.app)
            assert "[/x] [rank0]" in shown and shown.replace("\n", "").isprintable()
            await pilot.press("escape")


@pytest.mark.parametrize("keys", ["", "f", "?", "h"])
@headless
async def test_any_size_is_survived(keys):
    async with showing(crowded_host()) as pilot:
        for event in recording.load(recording.SHIPPED / "stock.json").events:
            pilot.app.offer_event("recorded", event)
        await pilot.press("end", *keys)
        for size in ((1, 1), (12, 40), (300, 3), (40, 19), (400, 100), (80, 24)):
            await pilot.resize_terminal(*size)
            await settle(pilot)
        await pilot.press("escape")
        await settle(pilot)
        assert "▸ 1199" in screen_text(pilot.app) and "GPU 7" in screen_text(pilot.app)
