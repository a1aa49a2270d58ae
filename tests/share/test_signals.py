"""A shared process can be ended or interrupted. No turn ends by itself in these tests."""

import signal

import pytest
from helpers import customised, eventually, in_background, listed, state
from sharers import asleep, claimed, sharing

from ckpttui.model import State

pytestmark = pytest.mark.usefixtures("helper_built")

LONG_TURNS, OUT_OF_MEMORY = ("--turn", "1h", "--quiet", "1h"), 2
HANDLERS = """
import ctypes, os, signal
from ckpttui.demo.imitation import STAND_IN_LIBCUDA
def free_and_exit(*_):
    cuda = ctypes.CDLL(str(STAND_IN_LIBCUDA))
    os._exit(40 + cuda.cuMemFree_v2(ctypes.c_uint64(1)) + cuda.cuDevicePrimaryCtxRelease_v2(0))
signal.signal(signal.SIGTERM, free_and_exit)
signal.signal(signal.SIGINT, lambda *_: None)
signal.signal(signal.SIGUSR1, lambda *_: None)
"""
# SIGUSR1 starts a thread that is in cuMemAlloc at once, and SIGUSR2 cancels it.
CANCELLING = """
import ctypes, signal
from ckpttui.demo.imitation import STAND_IN_LIBCUDA
library, cuda = ctypes.CDLL("{}"), ctypes.CDLL(str(STAND_IN_LIBCUDA))
signal.signal(signal.SIGUSR1, lambda *_: library.start_allocating(cuda.cuMemAlloc_v2))
signal.signal(signal.SIGUSR2, lambda *_: library.cancel_allocating())
"""


def steps(job):
    return job.order("report")["steps"]


def busy(rig, title="shared"):
    job = rig.start(200, title, zeros=1)
    job.order("work", percent=90)
    return job


def sleeper(rig):
    return asleep(rig.start(100, "shared", zeros=0.9, wrapper=customised(HANDLERS)))


def held(job, order, **details):
    result = in_background(job.order, order, **details)
    eventually(lambda: listed(job.pid)["waiting"])
    return result


def test_a_sleeper_that_frees_its_memory_on_sigterm_ends_and_moves_nobody(rig):
    job, server = sleeper(rig), busy(rig)
    with sharing("--all", *LONG_TURNS):
        claimed(rig, job, server)
        job.process.terminate()
        assert job.process.wait(60) == 40 and not steps(server)


@pytest.mark.parametrize("waits_for", ["a wake", "room"])
def test_an_interrupt_lets_a_held_call_through_and_another_signal_does_not(rig, waits_for):
    job = sleeper(rig) if waits_for == "a wake" else rig.start(10, wrapper=customised(HANDLERS))
    server = busy(rig)
    with sharing("--all", *LONG_TURNS):
        claimed(rig, job, server)
        result = (
            held(job, "call", name="cuLaunchKernel")
            if waits_for == "a wake"
            else held(job, "allocate", mib=100)
        )
        job.process.send_signal(signal.SIGUSR1)
        eventually(lambda: listed(job.pid)["waiting_seconds"] > 2)
        assert not result.done() and not steps(server)
        job.process.send_signal(signal.SIGINT)
        assert result.result(60) == 0
        eventually(lambda: "restore" in steps(server))
        server.close()
        assert job.order("verify")


@pytest.mark.parametrize("order", [("call", {"name": "cuLaunchKernel"}), ("allocate", {"mib": 2})])
def test_where_no_room_can_be_made_an_interrupt_fails_the_held_call_and_no_other(rig, order):
    job, outsider = sleeper(rig), busy(rig, "outsider")
    with sharing("--match", "shared"):
        claimed(rig, job)
        result = held(job, order[0], **order[1])
        job.process.send_signal(signal.SIGINT)
        assert result.result(60) == OUT_OF_MEMORY
        assert not listed(job.pid)["waiting"] and state(job.pid) is State.CHECKPOINTED
        result = held(job, "verify")
        outsider.close()
        assert result.result(60)


def test_a_thread_that_is_cancelled_in_its_wait_leaves_no_request_behind(rig, compile_c):
    library = compile_c("cancels_allocation.c", "cancels.so", "-shared", "-fPIC", "-pthread")
    job, server = rig.start(10, wrapper=customised(CANCELLING.format(library))), busy(rig)
    with sharing("--all", *LONG_TURNS):
        claimed(rig, job, server)
        for number, waiting in ((signal.SIGUSR1, True), (signal.SIGUSR2, False)):
            job.process.send_signal(number)
            job.order("report")  # only the main thread runs the handler
            eventually(lambda x=waiting: listed(job.pid)["waiting"] is x)
        result = held(job, "allocate", mib=100)
        server.close()
        assert result.result(60) == 0
