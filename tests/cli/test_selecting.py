"""The selector options, and the question before an action."""

import os
import sys

import click
import pytest
import samples
from helpers import cli, cli_json, state

from ckpttui.cli import selecting
from ckpttui.errors import Refused

HOST = samples.snapshot(samples.process(11), samples.process(12))


@click.command()
@selecting.selector_options
@selecting.yes_option
def freeze(selection, yes):
    return [each.pid for each in selecting.choose(selection, HOST, "freeze", yes)]


def run(*arguments):
    return freeze.main(arguments, standalone_mode=False)


def test_yes_shows_whom_it_found_and_does_not_ask(capsys):
    assert run("--all", "--yes") == [11, 12]
    said = capsys.readouterr()
    assert [line.split()[0] for line in said.err.splitlines()] == ["11", "12"] and not said.out


def test_without_a_terminal_or_a_match_it_refuses(capsys):
    with pytest.raises(Refused, match="freeze these 2 processes, add --yes"):
        run("--all")
    with pytest.raises(Refused, match="No CUDA process matches"):
        run("--idle", "10m", "--yes")
    assert "is left out: whether it is idle is not known" in capsys.readouterr().err


@pytest.mark.parametrize("option", [("--match", ""), ("--match", "("), ("--idle", "x")])
def test_a_bad_selector_is_a_usage_error(option):
    with pytest.raises(click.UsageError):
        run(*option, "--yes")


@pytest.mark.parametrize("typed", [b"y\n", b"n\n", b"\n", b"\x04"])
def test_on_a_terminal_only_yes_goes_on(monkeypatch, typed):
    ours, theirs = os.openpty()
    with (
        open(ours, "r+b", 0) as keyboard,
        open(theirs) as keys,
        open(os.dup(theirs), "w") as screen,
    ):
        keyboard.write(typed)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", keys)
            patch.setattr(sys, "stderr", screen)
            if typed == b"y\n":
                assert run("--all") == [11, 12]
            else:
                with pytest.raises(Refused, match="nothing was touched"):
                    run("--all")


def test_an_action_takes_those_that_match_and_only_when_told_to(rig):
    first, second, other = (rig.start(title=name) for name in ("llm a", "llm b", "train"))
    assert "add --yes" in cli("freeze", "--match", "^llm", code=3, input="y\n").stderr
    assert "Name a PID, or a selector" in cli("freeze", "--yes", code=2).stderr
    planned = cli_json("freeze", first.pid, other.pid, "--match", "^llm", "--dry-run")["plan"]
    assert {move["pid"] for move in planned} == {first.pid}
    shown = cli_json("list", "--match", "^llm")["processes"]
    assert {each["pid"] for each in shown} == {first.pid, second.pid}
    assert not first.order("report")["steps"]
    cli("freeze", "--match", "^llm", "--yes")
    assert [state(each.pid) for each in (first, second, other)] == [
        *["checkpointed"] * 2,
        "running",
    ]


def test_selectors_stand_for_one_process_in_a_swap_or_a_save(rig, tmp_path):
    coming, leaving = rig.start(), rig.start()
    refusal = cli("save", "--all", "--yes", tmp_path / "saved", code=3).stderr
    assert "2 processes match, and a save takes one" in refusal
    assert "Give OUT IN, or selectors and IN" in cli("swap", coming.pid, code=2).stderr
    cli("swap", "--all", "--yes", coming.pid)
    assert (state(coming.pid), state(leaving.pid)) == ("running", "checkpointed")


def test_a_repeated_selector_takes_every_value_and_a_uid_names_a_user(rig):
    first, second, _ = (rig.start(title=name) for name in ("llm a", "llm b", "train"))

    def found(*selectors):
        return {each["pid"] for each in cli_json("list", *selectors)["processes"]}

    assert found("--match", "llm a", "--match", "llm b") == {first.pid, second.pid}
    assert len(found("--user", os.getuid(), "--user", "nobody")) == 3
    assert found("--exclude", "train", "--exclude", "llm a") == {second.pid}


@pytest.mark.parametrize("command", [("list",), ("share",), ("freeze", "--yes")])
def test_an_unknown_user_or_gpu_is_a_usage_error(rig, command):
    rig.start()
    assert "no user 'nobodyy'" in cli(*command, "--user", "nobodyy", code=2, timeout=60).stderr
    assert "no GPU 7" in cli(*command, "--gpu", "0", "--gpu", "7", code=2, timeout=60).stderr


def test_cuda_checkpoints_form_takes_every_pid(rig):
    pids = [rig.start().pid, rig.start().pid]
    both = ("--pid", pids[0], "--pid", pids[1])
    cli("--toggle", *both)
    assert cli("--get-state", *both).stdout.split() == ["checkpointed"] * 2
    cli("--toggle", "--pid", pids[0])
    assert "each kind on its own" in cli("--toggle", *both, code=1).stderr
