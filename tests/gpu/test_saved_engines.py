"""Real engines are saved and loaded by the manual's recipe. Run with -s for the times.

It needs what engines.py and test_saving.py do, and room for two saves under --basetemp.
Start each engine once beforehand, so that its compile caches are warm.
"""

import shutil
import subprocess
import time
from contextlib import ExitStack

import pytest
from helpers import cli, cli_json, command, listed
from real_criu import real_criu
from sharers import sharing

from .engines import PROMPTS, SELECTORS, model_for, report, serving
from .test_saving import disk_seconds, drop_from_page_cache, timed

pytestmark = [pytest.mark.gpu, pytest.mark.privileged, pytest.mark.timeout(1500)]


@pytest.fixture
def end_children(monkeypatch):
    with real_criu(monkeypatch) as end_all:
        yield end_all


def save_new_server(engine, place):
    """Returns the server, its answers, and the seconds from its start to its first token."""
    began = time.monotonic()
    with (
        place.with_suffix(".log").open("ab") as log,
        serving(
            engine, model_for(engine), command("run", "--"), stdout=log, stderr=subprocess.STDOUT
        ) as server,
    ):
        cold, answers = time.monotonic() - began, server.answers()
        report("save: {:.1f} s, {}".format(*timed("save", server.pid, place, "--stop")))
    return server, answers, cold


def answers_as_before(server, answers):
    return all(server.ask(prompt) in known for prompt, known in zip(PROMPTS, answers, strict=True))


@pytest.mark.parametrize("engine", SELECTORS)
def test_it_gives_the_same_tokens_after_two_saves(empty_card, end_children, engine, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    server, answers, cold = save_new_server(engine, first)

    def load(place):
        end_children()
        began = time.monotonic()
        report("load: {:.1f} s, {}".format(*timed("load", place)))
        server.ask(PROMPTS[0], tokens=1)
        seconds = time.monotonic() - began
        assert answers_as_before(server, answers)
        return seconds

    cached, disk = load(first), disk_seconds(first)
    drop_from_page_cache(first)
    from_disk = load(first)
    report(f"from the page cache: {cached:.1f} s, {cold / cached:.1f}x faster than {cold:.0f} s")
    report(f"from disk: {from_disk:.1f} s; less the above, {(from_disk - cached) / disk:.2f}x")
    cli("save", server.pid, second, "--stop")
    shutil.rmtree(first)
    load(second)
    shutil.rmtree(second)


@pytest.mark.parametrize("engine", SELECTORS)
def test_three_that_are_loaded_asleep_answer_in_turn(empty_card, end_children, engine, tmp_path):
    places = [tmp_path / name for name in "abc"]
    with ExitStack() as cleanup:
        for place in places:
            cleanup.callback(shutil.rmtree, place, ignore_errors=True)
        saved = [save_new_server(engine, place) for place in places]
        end_children()
        cleanup.enter_context(sharing("--match", SELECTORS[engine], "--tree"))
        loads = cli_json("load", *places, "--wake")["loads"]
        assert not any(listed(x["pid"])["gpu_bytes"] for each in loads for x in each["processes"])
        assert all(answers_as_before(server, answers) for server, answers, _ in saved * 2)
