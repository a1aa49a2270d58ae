"""Sixteen real programs take turns under a sharer, and get the results that they get alone.

vLLM and SGLang join them where engines.py can start them. Give those a model of about 1B.
CKPTTUI_TEST_SWITCHES sets how many switches there are, and CKPTTUI_TEST_SECONDS how long they may
take. When that time is up, the results are still compared. With --privileged, the spill directory
is a small file system of its own, which fills to the last byte.
"""

import importlib.util
import itertools
import os
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import psutil
import pytest
from helpers import cli, cli_json, command, eventually, side_by_side
from many_switches import TERMS, ManySwitches, filled, small_file_system
from sharers import sharing, write_config

from ckpttui.room import budget, spill
from ckpttui.settings.config import Config
from ckpttui.support.text import GIB

from . import engines
from .programs import (
    ALLOCATORS,
    STEPPERS,
    assert_same_as_untouched,
    assert_same_steps_as_untouched,
    hog,
    serving,
    stepping,
    training,
    untidy,
    with_free_ram,
)

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

ENGINES = engines.usable_engines()
NAMES = (*STEPPERS, "training", "transformers serve", *ALLOCATORS, *ENGINES)
# These make the room that is then taken away. A sharer never copies a busy one ahead.
FIRST_TO_LEAVE = (*(name for name, (_, busy, _) in STEPPERS.items() if busy), "training")
PATTERNS = (r"(stepping|train|untidy)\.py", "transformers serve", *engines.SELECTORS.values())
SELECTOR = ("--match", "|".join(PATTERNS), "--tree")
WITH_HELPER = command("run", "--")
PAUSE = 0.05
# With its zeros, a program is mostly too large to be frozen, so most switches are quick parks.
SPEC = {"zeros_gib": 2, "pause": PAUSE, "patient": True}
RAM, DISK = (4 + 2 * len(ENGINES)) * GIB, 5 * GIB // 4


def start_engine(name, cleanup):
    model, flags = engines.model_for(name), engines.with_cache_of(name, 4 * GIB)
    server = cleanup.enter_context(
        engines.serving(name, model, WITH_HELPER, flags, stdout=subprocess.DEVNULL)
    )
    turns = itertools.cycle(zip(engines.PROMPTS, server.answers(), strict=True))

    def ask_again():
        time.sleep(1)
        prompt, untouched = next(turns)
        assert server.ask(prompt) in untouched

    return server.worker()["pid"], ask_again, ask_again


def start(name, directory, cleanup):
    """Returns its pid, a function that gives it work or `None`, and one that checks its result."""
    if name in ENGINES:
        return start_engine(name, cleanup)
    if name == "training":
        trainer = cleanup.enter_context(training(WITH_HELPER, **SPEC))
        return trainer.pid, None, partial(assert_same_as_untouched, trainer, **SPEC)
    if name == "transformers serve":
        quiet = {"stdout": subprocess.DEVNULL}
        pid, ask = cleanup.enter_context(serving(directory, launcher=WITH_HELPER, **quiet))
        untouched = ask("w5 w6 w7", tokens=4)

        def ask_again():
            time.sleep(1)
            assert ask("w5 w6 w7", tokens=4) == untouched

        return pid, ask_again, ask_again
    if name in STEPPERS:
        program, busy, variables = STEPPERS[name]
        spec = {"words": 1 << 22, "variables": variables, **SPEC}
        job = cleanup.enter_context(stepping(program, WITH_HELPER, busy=busy, **spec))

        def step():
            time.sleep(PAUSE)
            job.order("step")

        compare = partial(assert_same_steps_as_untouched, job, program, **spec)
        return job.pid, None if busy else step, compare
    job = cleanup.enter_context(untidy(name, "switches", WITH_HELPER, **SPEC))
    job.order("finish", steps=1)  # it loads its kernels while there is room
    job.order("start")

    def check():
        finished = job.order("finish")
        if steps := finished["done"].get("steps"):
            with untidy(name, "switches", **SPEC) as untouched:
                assert untouched.order("finish", steps=steps) == finished

    def ask_for_failures():
        time.sleep(1)
        job.order("report")

    return job.pid, ask_for_failures, check


@contextmanager
def small_disk(may_mount):
    """Yields a spill directory, and a function whose block runs with that full."""
    with ExitStack() as cleanup:
        directory, leave = None, 0
        with suppress(OSError, subprocess.CalledProcessError):  # the host has no loop devices
            size = spill.reserve(0) + DISK
            directory = may_mount and cleanup.enter_context(small_file_system(size))
        if not directory:
            print("The spill directory is the default one, and fills only up to its reserve.")
            directory = Config.spill_directory
            leave = spill.reserve(psutil.disk_usage(directory).total)
            cleanup.enter_context(filled(directory, leave + DISK))
        yield directory, partial(filled, directory, leave)


def all_run():
    return all(x["state"] == "running" and not x["parked"] for x in cli_json("list")["processes"])


def test_switches_amid_shortages_and_kills_change_no_result(
    pytorch, empty_card, tmp_path, monkeypatch, pytestconfig
):
    for module in ("jax", "cupy", "uvicorn"):
        if not importlib.util.find_spec(module):
            pytest.skip(f"needs {module}")
    monkeypatch.setenv("HF_HUB_DISABLE_UPDATE_CHECK", "1")
    switches = int(os.environ.get("CKPTTUI_TEST_SWITCHES", 1000))
    seconds = float(os.environ.get("CKPTTUI_TEST_SECONDS", 600))
    kept_free = budget.kept_free_of_copies(psutil.virtual_memory().total)
    began = time.monotonic()

    def report(what):
        print(f"At {time.monotonic() - began:.0f} s, {what}", flush=True)

    with ExitStack() as cleanup:
        may_mount = pytestconfig.getoption("--privileged")
        directory, disk_filled = cleanup.enter_context(small_disk(may_mount))
        write_config(f'spill_directory = "{directory}"')
        with sharing(*SELECTOR, *TERMS) as sharer, ExitStack() as shortages:
            filler = shortages.enter_context(hog())
            sharer.await_start()
            started = side_by_side(lambda name: start(name, tmp_path / "model", cleanup), NAMES)
            pids = {name: pid for name, (pid, _, _) in zip(NAMES, started, strict=True)}
            report(f"all have started: {pids}")

            leaving = [pids[name] for name in FIRST_TO_LEAVE]
            side_by_side(partial(cli, "park"), leaving)
            filler.order("fill", leave=GIB)
            shortages.enter_context(with_free_ram(kept_free + RAM - GIB // 2))
            side_by_side(partial(cli, "thaw", "--wait"), leaving)
            report("the card is small and RAM is short.")

            work = {pid: ask for pid, ask, _ in started}
            run = ManySwitches(sharer, work, partial(with_free_ram, kept_free - GIB), disk_filled)
            run.run(switches, seconds, seconds_of_calm=8)
            wakes = {name: sharer.said().count(f" Thawed {pid} ") for name, pid in pids.items()}
            shortages.close()
            run.await_answers()
            assert sharer.stop() == 0
            with ExitStack() as on_failure:
                on_failure.callback(lambda: print(cli("list").stdout))
                eventually(all_run, timeout=30)
                on_failure.pop_all()
        report(f"the switches are over. {run.summary()}. Wakes: {wakes}")
        side_by_side(lambda each: each[2](), started)
        report("every result is the same as that of an untouched run.")
    run.assert_enough()
    assert all(wakes.values()), wakes
