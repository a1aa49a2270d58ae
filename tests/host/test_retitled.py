"""Processes that call setproctitle, which overwrites their command line and their environment."""

import json
import os
import sys

import pytest
from helpers import cli, cli_json, customised, eventually, listed, state
from sharers import sharing, write_config

from ckpttui.host import procfs
from ckpttui.model import Selection

RETITLE = """
import ckpttui.demo.standin, setproctitle
ckpttui.demo.standin._retitle = setproctitle.setproctitle
"""
# It uses no CUDA, and only its command line names the model.
LAUNCHER = "import subprocess, sys; subprocess.run(sys.argv[3:])"


@pytest.fixture
def engine(rig):
    launcher = [sys.executable, "-c", LAUNCHER, "serve", "model-a"]
    environment = os.environ | {"SLURM_JOB_ID": "8812", "WORLD_SIZE": "8"}
    wrapper = launcher + customised(RETITLE)
    child = rig.start(title="VLLM::EngineCore", wrapper=wrapper, environment=environment)
    assert procfs.environment(child.pid) is None
    return child


def test_tree_finds_it_by_its_launcher(rig, engine):
    other = rig.start(title="serve model-b")
    # The shell that runs ckpttui has the pattern in its command line too, and must not count.
    cli("freeze", "--match", "serve model-a", "--tree", "--yes")
    assert (state(engine.pid), state(other.pid)) == ("checkpointed", "running")


def test_without_tree_it_is_named_as_left_out(engine):
    said = cli("freeze", "--match", "serve model-a", "--yes", code=3).stderr
    assert f"{engine.pid} (job 8812, VLLM::EngineCore) is left out" in said and "Add --tree" in said
    (doubt,) = [x for x in cli_json("list", "--match", "other")["warnings"] if "left out" in x]
    assert "has overwritten the command line" in doubt


def test_its_job_and_title_come_from_its_launcher(engine):
    assert (listed(engine.pid)["job"], listed(engine.pid)["title"]) == ("8812", "job 8812")
    assert not cli_json("list", "--exclude", "model-a")["processes"]


def test_one_that_has_changed_a_variable_first_overwrites_only_part_of_its_environment(rig):
    wrapper = [sys.executable, "-c", LAUNCHER, "serve", "model-a"]
    wrapper += customised(f"import os; os.environ['LAST'] = 'changed'{RETITLE}")
    environment = {"SLURM_JOB_ID": "8812"} | os.environ | {"LAST": "as it was"}
    child = rig.start(title="VLLM::EngineCore", wrapper=wrapper, environment=environment)
    assert procfs.read(child.pid, "environ", 1 << 20).endswith("LAST=as it was\0")
    assert rig.seen(child).label == f"{child.pid} (job 8812, VLLM::EngineCore)"


def test_its_world_size_is_unknown_rather_than_absent(rig, engine):
    traits = rig.monitor.snapshot(Selection((engine.pid,))).process(engine.pid).traits
    assert traits.world_size is None


@pytest.mark.parametrize(
    ("flags", "tree", "reached"),
    [
        (["--match", "serve", "--tree"], "", ["retitled", "plain"]),
        (["--all"], "", ["retitled"]),
        (["--all"], "tree = true", ["retitled", "plain"]),
        (["--all", "--tree"], "tree = false", []),
    ],
)
def test_a_rule_for_a_launcher_reaches_its_worker(rig, engine, helper_built, flags, tree, reached):
    launcher = [sys.executable, "-c", LAUNCHER, "serve", "model-a"]
    plain = rig.start(title="worker", wrapper=launcher + customised(""))
    write_config(f'[[share.rules]]\nmatch = "serve model-a"\npriority = 5\n{tree}')
    lines = cli("share", *flags, "--dry-run").stdout.splitlines()
    for name, child in {"retitled": engine, "plain": plain}.items():
        (line,) = [each for each in lines if f" {child.pid} (" in each]
        assert line.endswith("under rule 1") == (name in reached), line


def test_two_servers_workers_are_named_by_their_models_everywhere(rig, helper_built, tmp_path):
    (vllm := tmp_path / "vllm").write_text(
        "import json, os, subprocess; subprocess.run(json.loads(os.environ['WORKER']))"
    )
    environment = os.environ | {"WORKER": json.dumps(customised(RETITLE))}
    workers = {}
    for model in ("small", "large"):
        # The stand-in's own command comes after these words, and the script ignores it.
        launcher = [sys.executable, str(vllm), "serve", f"org/{model}", "--port", "8001"]
        child = rig.start(title="VLLM::EngineCore", wrapper=launcher, environment=environment)
        workers[f"model {model}:8001"] = child.pid
    with sharing("--match", "vllm serve", "--tree", "--idle", "0.2s") as sharer:
        sharer.await_status("asleep", *workers.values())
        eventually(lambda: sharer.said().count("Froze") == 2)
        log = sharer.said()
    table, history = cli("list").stdout, cli("history").stdout
    for title, pid in workers.items():
        assert (listed(pid)["title"], listed(pid)["command"]) == (title, "VLLM::EngineCore")
        assert f"Sharing {pid} ({title}, VLLM::EngineCore)" in log
        assert all(title in line for line in log.splitlines() if f" {pid} " in line)
        assert title in table and title in history
