"""The real CRIU saves and loads real processes. Only the GPU is simulated."""

import json
import re
from pathlib import Path

import pytest
from helpers import cli, cli_json
from real_criu import Loadable, end, real_criu, tell_gpu_of_loads

import ckpttui
from ckpttui.control import runner
from ckpttui.model import Goal, State
from ckpttui.model.events import Outcome, Request
from ckpttui.support.text import MIB


@pytest.fixture(autouse=True)
def criu(rig, tmp_path, monkeypatch, helper_built):
    with real_criu(monkeypatch):
        tell_gpu_of_loads(rig, tmp_path, monkeypatch)
        yield


@pytest.fixture
def place(tmp_path):
    return tmp_path / "saved"


def run(rig, goal, place, pid=None, watch=lambda event: None, cancelled=None, **options):
    """In this process, so that `watch` can act between two steps."""
    events = []

    def emit(event):
        events.append(event)
        watch(event)

    request = Request(goal, (pid,) if pid else (), saved_in=str(place), **options)
    return runner.run(request, rig.host, emit, cancelled), events


def refusal(rig, goal, place, pid=None, **options):
    finished, (plan,) = run(rig, goal, place, pid, **options)
    assert finished.outcome is Outcome.REFUSED
    return " | ".join(check.text for check in plan.refusals)


def is_at(event, kind, task):
    return isinstance(event, kind) and event.step is task


def test_a_saved_process_runs_on_and_is_loaded_again_and_again(rig, place):
    child = Loadable(rig)
    plan = cli("save", child.pid, place, "--dry-run").stdout
    assert re.findall(r"would +(\w+)", plan) == ["lock", "checkpoint", "dump", "restore", "unlock"]
    assert not place.exists()

    assert f"{child.pid} saved in {place}" in cli("save", child.pid, place).stdout
    assert child.order("verify")
    assert place.stat().st_mode & 0o777 == 0o700
    (member,) = json.loads((place / "manifest.json").read_text())["members"]
    assert (member["user"], member["footprint"][0]["bytes"]) == ("root", 8 * MIB)
    assert f"needs pid {child.pid}" in refusal(rig, Goal.LOAD, place)

    end(child.pid)
    report = cli_json("load", place)
    steps = {step["step"]: step for step in report["steps"]}
    assert list(steps) == ["load", "restore", "unlock"] and report["history_id"]
    assert steps["restore"]["bytes"] == 8 * MIB and steps["restore"]["boosted"]
    assert child.order("verify")
    assert Path(f"/proc/{child.pid}/fd/1").read_text() == "ordered to verify\n"
    loaded = rig.seen(child)
    assert loaded.helper.guarded and loaded.ledger.record and loaded.state is State.RUNNING

    end(child.pid)
    progress = []
    assert ckpttui.load(place, on_progress=progress.append).states == {child.pid: "running"}
    assert child.order("verify")
    assert max(each.fraction or 0 for each in progress if each.step == "load") > 0.9
