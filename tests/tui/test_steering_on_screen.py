"""Starting, stopping and overriding a sharer from the screen, and the thaw onto another GPU."""

import os
import signal
import threading
from contextlib import suppress
from unittest.mock import Mock

import psutil
import pytest
import samples
from helpers import cli, eventually, listed, state
from msgspec.structs import replace
from pictures import screen_text, until
from screens import FixedMonitor, headless, showing, watching
from sharers import asleep, sharing, write_config
from waits import frozen_jobs, queue

from ckpttui.host import procfs
from ckpttui.model import Selection, Sharing, State
from ckpttui.model.sharers import SharerInfo, SharerSettings
from ckpttui.tui import advice
from ckpttui.tui.steering import to_share

SHARER = SharerInfo(samples.process(9).id, os.geteuid(), "ml", Selection(all=True))


def sharers(rig):
    return rig.monitor.sibling().snapshot().sharers


@pytest.fixture
def shared_rig(rig, helper_built):
    """Ends any sharer that the screen has started on it."""
    yield rig
    for each in sharers(rig):
        with suppress(ProcessLookupError):
            os.kill(each.id.pid, signal.SIGKILL)


async def type_in(pilot, key, answer):
    await pilot.press(key, *answer, "enter")


async def start_sharing(pilot):
    await until(pilot, "Enter start sharing")
    await pilot.press("enter")
    await until(pilot, "a sharer runs")


@headless
async def test_a_sharer_is_previewed_outlives_the_screen_and_is_stopped_from_another(shared_rig):
    job = shared_rig.start(8, "notebook")
    async with watching(shared_rig, job) as pilot:
        await until(pilot, "no sharer")
        await pilot.press("m")
        await type_in(pilot, "i", "soon")
        await until(pilot, "'soon' is not a duration")
        await pilot.press("escape")
        await type_in(pilot, "i", "0.2s")
        await until(pilot, f"Would try to guard {job.pid} (notebook)")
        assert "share --all --idle=0.2s" in screen_text(pilot.app) and not sharers(shared_rig)
        await start_sharing(pilot)
    (sharer,) = sharers(shared_rig)
    assert os.getsid(sharer.id.pid) == sharer.id.pid
    later = shared_rig.start(8, "later")
    eventually(lambda: listed(job.pid)["sharing"] == listed(later.pid)["sharing"] == "asleep")
    async with watching(shared_rig, job, later) as pilot:
        await pilot.press("m")
        await until(pilot, "idle 0.2s")
        await pilot.press("x", "enter")
        await until(pilot, "no sharer")
    assert state(job.pid) is state(later.pid) is State.RUNNING and not sharers(shared_rig)


@headless
async def test_a_sharer_of_marked_processes_takes_only_those_and_ends_with_them(shared_rig):
    jobs = [shared_rig.start(), shared_rig.start()]
    async with watching(shared_rig, *jobs) as pilot:
        marked = pilot.app.main.overview.selected.pid
        await pilot.press("space", "m")
        await start_sharing(pilot)
    (sharer,) = sharers(shared_rig)
    assert sharer.selection == Selection((marked,))
    psutil.Process(marked).kill()
    eventually(lambda: not procfs.is_alive(sharer.id))


@headless
async def test_a_sharer_that_would_not_start_says_why(shared_rig):
    write_config('[share]\non_wait = "/no/such"')
    async with watching(shared_rig, shared_rig.start()) as pilot:
        await pilot.press("m")
        await until(pilot, "There is no program '/no/such'")
        await pilot.press("enter")
        assert "start sharing" not in screen_text(pilot.app) and not sharers(shared_rig)


@headless
async def test_one_key_sets_terms_which_the_details_then_show(shared_rig):
    job = shared_rig.start()
    with sharing("--all") as sharer:
        sharer.await_status("awake", job.pid)
        async with watching(shared_rig, job) as pilot:
            await pilot.press("o", "e")
            await type_in(pilot, "p", "3")
            await type_in(pilot, "f", "8h")
            await pilot.press("enter")
            await until(pilot, "Exempt, priority 3 (set by")
            await until(pilot, "● exempt")
            assert listed(job.pid)["origins"]["exempt"]["until"]
            await pilot.press("o", "r", "enter")
            await until(pilot, "● shared")
            assert listed(job.pid)["priority"] == 0


@headless
async def test_a_rejected_config_and_a_stranded_sleeper_stay_in_sight(shared_rig):
    path, job = write_config(""), asleep(shared_rig.start())
    async with watching(shared_rig, job, size=(250, 30)) as pilot:
        await until(pilot, "is asleep, and nobody will wake it")
        with sharing("--all") as sharer:
            await until(pilot, lambda: sharer.of(job.pid))
            path.write_text("[share]\nidel = 3")
            await until(pilot, "line 2: idel")
            await until(pilot, lambda: "nobody will wake" not in screen_text(pilot.app))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (SharerSettings(1, 1, 1, is_service=True), "Use systemctl"),
        (SharerSettings(1, 1, 1, keep_asleep=True), "would wake nobody"),
        (None, "older ckpttui"),
    ],
)
@headless
async def test_a_sharer_that_would_leave_its_sleepers_is_not_stopped(settings, words):
    host = samples.snapshot(samples.process(1), sharers=(replace(SHARER, settings=settings),))
    async with showing(host) as pilot:
        await pilot.press("m", "x", "enter")
        await until(pilot, words)
        assert "Enter stop" not in screen_text(pilot.app)


@pytest.mark.parametrize(
    ("query", "is_shared", "selection"),
    [
        ("", False, Selection(all=True)),
        ("", True, None),
        ("User:ml title:a", False, Selection(user=("ml",), title=("a",))),
        ("user:ml", True, Selection((2,))),
        ("user:ml train", False, Selection((1, 2))),
        ("idle:10m", False, Selection((1, 2))),
    ],
)
def test_a_filter_of_selectors_is_handed_on_and_any_other_becomes_pids(query, is_shared, selection):
    first = samples.process(1, sharing=Sharing(SHARER.id) if is_shared else None)
    host = samples.snapshot(first, samples.process(2), sharers=(SHARER,) * is_shared)
    assert (to_share([], query, host.processes, host) or [None])[0] == selection


@pytest.mark.parametrize(
    ("other", "taken", "driver", "offered"),
    [
        ({}, 70, "580.1", True),
        ({}, 10, "580.1", False),  # it fits where it is
        ({}, 70, "575.1", False),
        ({"name": "Another GPU"}, 70, "580.1", False),
        ({"total_bytes": 1 << 30}, 70, "580.1", False),
    ],
)
def test_another_gpu_is_offered_only_where_the_thaw_needs_it_and_can_work(
    other, taken, driver, offered
):
    frozen, gpus = (
        samples.process(1, State.CHECKPOINTED, 20),
        [samples.gpu(), samples.gpu(1, **other)],
    )
    host = samples.snapshot(frozen, samples.process(2, gib=taken), gpus=gpus, driver_version=driver)
    assert bool(advice.move_elsewhere(frozen, host)) is offered


@headless
async def test_an_enter_that_is_typed_ahead_moves_nothing_to_another_gpu(monkeypatch):
    frozen, gpus = samples.process(1, State.CHECKPOINTED, 20), [samples.gpu(), samples.gpu(1)]
    host, typed = samples.snapshot(frozen, samples.process(2, gib=70), gpus=gpus), threading.Event()
    async with showing(host) as pilot:
        monkeypatch.setattr(FixedMonitor, "snapshot", lambda *_: typed.wait(60) and host)
        monkeypatch.setattr(pilot.app, "start", started := Mock())
        await pilot.press("r", "enter")
        dialog = pilot.app.screen
        typed.set()
        await until(pilot, lambda: dialog.plan)
        await pilot.pause()
        assert pilot.app.screen is dialog and not started.called


@headless
async def test_a_sleeper_that_waits_for_a_full_gpu_is_thawed_onto_the_empty_one(
    make_rig, helper_built
):
    rig = make_rig(gpus=2, mib=128)
    job = asleep(rig.start(60, "waiter"))
    hog = rig.start(90, "hog")
    with sharing(job.pid) as sharer:
        sharer.await_status("asleep", job.pid)
        job.order("work", percent=50)
        async with watching(rig, job, hog) as pilot:
            await until(pilot, f"{job.pid} waiter would fit on GPU 1")
            await until(pilot, "GPU 0 has no room for it")
            await pilot.press("r")
            await until(pilot, lambda: "Takes about" in screen_text(pilot.app))
            await pilot.press("enter")
            await until(pilot, lambda: rig.seen(job).state is State.RUNNING)
        assert listed(job.pid)["gpus"] == [1] and job.order("verify")
        cli("status")


def test_list_names_the_command_that_ends_a_queued_thaws_wait(make_rig):
    rig = make_rig(gpus=2, mib=64)
    (job,) = frozen_jobs(rig, 32)
    rig.start(38, "hog")
    with queue("thaw", job.pid, "--wait") as waiting:
        said = eventually(lambda: cli("list").stderr.partition("To thaw it there: ckpttui ")[2])
        cli(*said.split())
        assert waiting.wait() == 0 and listed(job.pid)["gpus"] == [1]


def test_on_the_demo_a_newcomer_starts_sharing_and_protects_a_process(tmux, helper_built):
    screen = tmux.start("--demo")
    tmux.wait_for("m share")
    tmux.press("m", until="Enter start sharing")
    tmux.press("Enter", until="a sharer runs")
    tmux.press("o", until="protects it")
    tmux.press("e", until="Enter set it")
    tmux.press("Enter", until="xempt (set by")
    (sharer,) = (each for each in screen.children() if "--launched" in each.cmdline())
    identity = procfs.identify(sharer.pid)
    tmux("send-keys", "q")
    eventually(lambda: not procfs.is_alive(identity))
