"""A real server is saved once and loaded twice. Run with -s for the times.

It needs scripts/fetch-criu, root, --privileged, and 12 GiB on the disk of pytest's --basetemp.
"""

import json
import mmap
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from helpers import cli, cli_json, command, listed
from real_criu import end, real_criu

from ckpttui.support import log, text

from .programs import make_model, serving

pytestmark = pytest.mark.gpu
MODEL_GIB = 4
PROMPTS = ("w5 w6 w7", "w100 w200 w300 w400")
READERS, BLOCK = 8, 16 * text.MIB


def drop_from_page_cache(directory):
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_seconds(directory):
    """What the disk alone needs to deliver the pages, with several direct reads in flight."""
    pages = [*directory.glob("pages-*.img"), *directory.glob("gpu-*")]
    blocks = [(path, at) for path in pages for at in range(0, path.stat().st_size, BLOCK)]

    def read(share):
        with mmap.mmap(-1, BLOCK) as aligned:
            for path, offset in share:
                fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
                assert os.preadv(fd, [aligned], offset) > 0
                os.close(fd)

    began = time.monotonic()
    with ThreadPoolExecutor(READERS) as pool:
        list(pool.map(read, (blocks[first::READERS] for first in range(READERS))))
    return time.monotonic() - began


def timed(*arguments):
    """The whole command's seconds, and those of each step."""
    began = time.monotonic()
    steps = cli_json(*arguments)["steps"]
    return time.monotonic() - began, {step["step"]: round(step["seconds"], 2) for step in steps}


def show_logs(*paths):
    for path in filter(os.path.exists, paths):
        print(f"--- {path}\n{path.read_text(errors='replace')[-3000:]}")


@pytest.mark.timeout(300)
@pytest.mark.privileged
@pytest.mark.parametrize("state", ["running", "parked"])
def test_a_server_answers_the_same_after_each_of_two_loads(pytorch, state, tmp_path, monkeypatch):
    model, saved, output = tmp_path / "model", tmp_path / "saved", tmp_path / "server.log"
    with ExitStack() as cleanup, ExitStack() as on_failure:
        cleanup.enter_context(real_criu(monkeypatch))
        on_failure.callback(show_logs, output, log.path())
        for directory in (model, saved):
            cleanup.callback(shutil.rmtree, directory, ignore_errors=True)
        make_model(model, MODEL_GIB)
        drop_from_page_cache(model)

        began = time.monotonic()
        server = serving(
            model,
            stdin=subprocess.DEVNULL,
            stdout=cleanup.enter_context(output.open("ab")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
            launcher=command("run", "--"),
        )
        with server as (pid, ask):
            first = ask(PROMPTS[0])
            print(f"\ncold start, to the first answer: {time.monotonic() - began:.1f} s")
            answers = [first, *map(ask, PROMPTS[1:])]
            footprint = listed(pid)["gpu_bytes"]

            if state == "parked":
                cli("park", pid)
            seconds, steps = timed("save", pid, saved)
            print(f"save: {seconds:.1f} s, {steps}")
            if state == "parked":
                assert list(steps) == ["lock", "checkpoint", "dump"], "it came back to the card"
                cli("thaw", pid)
            assert list(map(ask, PROMPTS)) == answers
        manifest = json.loads((saved / "manifest.json").read_text())

        def end_the_tree():
            for each in manifest["pids"]:  # parents first, which makes the others ours to collect
                end(each)

        end_the_tree()
        cleanup.callback(end_the_tree)
        size, disk = sum(manifest["files"].values()), disk_seconds(saved)
        print(f"{text.size(footprint)} on the GPU, {text.size(size)} saved")
        print(f"the disk alone: {disk:.1f} s, {text.rate(size / disk)}")

        for _ in range(2):
            drop_from_page_cache(saved)
            began = time.monotonic()
            seconds, steps = timed("load", saved)
            first = ask(PROMPTS[0])
            print(f"load: {seconds:.1f} s, {steps}; {seconds / disk:.2f}x the disk's time")
            print(f"      to the first answer: {time.monotonic() - began:.1f} s")
            assert [first, *map(ask, PROMPTS[1:])] == answers
            loaded = listed(pid)
            assert (loaded["state"], loaded["guarded"]) == ("running", True)
            end_the_tree()
        assert all(answers) and len(set(answers)) == len(PROMPTS), answers
        assert footprint > MODEL_GIB * text.GIB
        on_failure.pop_all()
