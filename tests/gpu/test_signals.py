"""PyTorch can be interrupted and ended while it waits beside a busy server."""

import signal
import time

import pytest
from helpers import cli, eventually, in_background, listed, side_by_side
from sharers import sharing

from ckpttui.support.text import GIB

from .programs import OURS, growing

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(120)]


def test_an_interrupt_and_sigterm_do_not_wait_for_a_turn(pytorch, nvml, empty_card):
    gib = nvml.gpus()[0].total_bytes * 6 // 10 // GIB
    notebook, server = side_by_side(growing, ["torch"] * 2)
    with notebook, server, sharing(*OURS, "--turn", "1h") as sharer:
        for job in (notebook, server):
            assert job.order("first block")
            eventually(lambda x=job: listed(x.pid)["guarded"])
            job.order("keep", gib=gib)
        total = notebook.order("cell", seconds=0)
        # A thaw by hand gives the server a whole turn.
        sharer.await_status("asleep", server.pid)
        cli("thaw", "--wait", server.pid)
        in_background(server.order, "cell", seconds=100)

        cell = in_background(notebook.order, "cell", seconds=100)
        eventually(lambda: (listed(notebook.pid)["waiting_seconds"] or 0) > 1)
        began = time.monotonic()
        notebook.process.send_signal(signal.SIGINT)
        assert cell.result(30) == "interrupted"
        print(f"\nthe interrupt took {time.monotonic() - began:.2f} s")
        assert notebook.order("cell", seconds=0) == total

        sharer.await_status("asleep", notebook.pid, timeout=30)
        sharer.await_status("awake", server.pid, timeout=30)
        wakes, began = sharer.of(server.pid).wakes, time.monotonic()
        notebook.process.terminate()
        assert notebook.process.wait(30) == 40
        print(f"the exit took {time.monotonic() - began:.2f} s")
        assert sharer.of(server.pid).wakes == wakes and not sharer.of(server.pid).asleep
