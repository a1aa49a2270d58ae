"""The selector options, and the question before an action, on a command made for the test."""

import os
import sys

import click
import pytest
import samples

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
