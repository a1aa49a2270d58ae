"""The messages on the service thread's pipes, as a trace shows them."""

import os
import re

import pytest
from helpers import cli
from pictures import screen_text, until
from screens import headless, watching

from ckpttui.driver.pipes import PipeDriver
from ckpttui.host.discovery import target_of
from ckpttui.model import Step


@pytest.mark.parametrize("driver", ["575.57.08", "580.178.04"])
def test_the_tap_gets_exactly_the_bytes_that_are_written(make_rig, monkeypatch, driver):
    target, told, written = target_of(make_rig(driver=driver).start().pid), [], []
    with monkeypatch.context() as patch:
        patch.setattr(
            os, "write", lambda fd, data, real=os.write: written.append(data) or real(fd, data)
        )
        PipeDriver(told.append).perform(target, Step.LOCK, lock_timeout=2)
    assert [x.start.ljust(x.size, b"\0") for x in told if not x.is_answer] == written
    assert [x.meaning for x in told[-2:]] == ["lock, within 2000 ms", "success, locked"]
    assert len(told) == 2 * len(written) == (2 if driver.startswith("575") else 6)


def test_only_a_traced_action_prints_its_messages(rig):
    job = rig.start()
    said = cli("lock", job.pid, "--trace", "--no-guard").stderr
    assert re.search(rf"{job.pid} → fd \d+ +02000000 00000000 10270000 … +lock, within 10000", said)
    assert "success, running" in cli("unlock", job.pid, "--trace").stderr
    assert "fd" not in cli("lock", job.pid, "--no-guard").stderr


@headless
async def test_the_inspector_shows_a_message_before_its_answer_and_keeps_both(rig, helper_built):
    job = rig.start()
    cli("freeze", job.pid)
    job.order("pause restore")
    async with watching(rig, job, size=(120, 70)) as pilot:
        await pilot.press("enter")
        await until(pilot, "Your last steps")
        await pilot.press("a")
        await until(pilot, "success, checkpointed")
        await pilot.press("r")
        await until(pilot, "trace: ON")
        await until(pilot, lambda: not pilot.app.screen._checking)
        await pilot.press("enter")
        await until(pilot, "…  restore")
        assert "success, locked" not in screen_text(pilot.app)
        job.order("continue restore")
        await until(pilot, "success, running")
        await until(pilot, lambda: not pilot.app.memory.running)
    async with watching(rig, job, size=(120, 70)) as pilot:
        await pilot.press("enter")
        await until(pilot, "02000000 02000000 00000000 …  restore")
