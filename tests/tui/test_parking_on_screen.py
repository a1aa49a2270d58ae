"""Parking from the screen, and how a parked process is shown."""

import asyncio
import re

import samples
from helpers import cli
from pictures import screen_text, settle, until
from screens import headless, showing, watching
from sharers import parkable, write_config
from short_hosts import shorten

from ckpttui.model import Freezer, Goal, ProcessId, Record, Sharing, State, Step, WakeRule, Work
from ckpttui.model.parking import Parking
from ckpttui.settings.columns import state_words
from ckpttui.support.text import GIB
from ckpttui.tui.base import Appearance
from ckpttui.tui.memory import ScreenMemory


async def confirm(pilot, *keys, steps):
    await pilot.press(*keys)
    await until(pilot, steps)
    await until(pilot, lambda: not pilot.app.screen._checking)
    await pilot.press("enter")


@headless
async def test_a_key_parks_a_real_process_and_another_thaws_it(rig, helper_built):
    job = parkable(rig.start(66, zeros=0.5))
    async with watching(rig, job) as pilot:
        await confirm(pilot, "z", steps="lock, park")
        for words in ("◔ parked", "64 MiB is parked. Its host copy", "1 process, 1 parked"):
            await until(pilot, words)
        await until(pilot, lambda: pilot.app.memory.result)
        await settle(pilot)
        assert "GPU→host" in screen_text(pilot.app) and "34 MiB in images" in screen_text(pilot.app)
        await pilot.press("v")
        await until(pilot, lambda: re.search("↑ stand-in parked|parked ↑", screen_text(pilot.app)))
        await confirm(pilot, "r", "k", steps="→ unpark")
        await until(pilot, "host→GPU")
        await until(pilot, "Its host copy for the next park")
    assert job.order("verify")


@headless
async def test_a_swap_can_park_and_can_bring_a_parked_one_back(make_rig, helper_built):
    rig = make_rig(mib=160)
    first = parkable(rig.start(90, zeros=0.9))
    async with watching(rig, first) as pilot:
        await confirm(pilot, "z", steps="lock, park")
        await until(pilot, "◔ parked")
    second = parkable(rig.start(90, zeros=0.9))
    async with watching(rig, first, second) as pilot:
        await confirm(pilot, "s", "z", steps="lock, park")
        await until(pilot, f"{first.pid} running")
    assert rig.seen(second).parked and first.order("verify")


@headless
async def test_a_parked_sleeper_is_not_said_to_have_the_gpu():
    sharer = ProcessId(900, 1)
    sleeper = samples.process(
        1,
        State.PARKED,
        parking=Parking(parked_bytes=16 * GIB, copy_bytes=4 * GIB),
        sharing=Sharing(sharer, asleep=True),
        wake=WakeRule(on_work=True, owner=sharer, shared=True),
    )
    async with showing(samples.snapshot(sleeper), appearance=Appearance(ascii=True)) as pilot:
        shown = screen_text(pilot.app)
    assert "on the GPU: nobody   asleep: train.py (parked), which frees 16.0 GiB" in shown
    assert "p asleep" in shown and re.search(r"\| train.py +parked \.+ \|", shown)


def test_the_end_of_a_park_is_put_down_to_another_tool_only_if_its_record_stays():
    def last_words(record):
        rule = WakeRule(on_work=True, owner=ProcessId(9, 9))
        memory = ScreenMemory()
        memory.compare(samples.snapshot(samples.process(1, State.PARKED, record=parked, wake=rule)))
        memory.compare(samples.snapshot(samples.process(1, record=record)))
        return memory.entries[-1].words

    parked = Record(ProcessId(1, 1000), 0, "ann", Goal.PARK, Freezer("ann", 0), work=Work(1, 1))
    thawed = Record(parked.process, 1, "bob", Goal.THAW, work=parked.work)
    assert last_words(thawed) == "1 was thawed by bob"
    assert last_words(parked) == "1 was thawed by another tool"


def test_a_copy_ahead_is_not_called_parking():
    def words(goal):
        record = Record(ProcessId(1, 1000), 0, "root", goal, step=Step.PARK)
        process = samples.process(1, record=record, in_transition=True)
        return state_words(process, samples.snapshot(process))

    assert (words(Goal.PARK), words(Goal.PREPARE)) == ("parking", "copying ahead")


@headless
async def test_what_is_on_disk_is_shown(rig, helper_built, disk, monkeypatch, tmp_path):
    write_config(f'spill_directory = "{disk}"')
    job = parkable(rig.start(162))
    shorten(monkeypatch, tmp_path, [job.pid], 60)
    async with watching(rig, job) as pilot:
        await until(pilot, "● running")
        await asyncio.to_thread(cli, "park", job.pid)
        await until(pilot, "160 MiB is parked")
        await until(pilot, lambda: pilot.app.memory.result)  # the key closes that plot
        await pilot.press("v")
        await until(pilot, lambda: re.search(r"its disk +1\d\d MiB", screen_text(pilot.app)))
