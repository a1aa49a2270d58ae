"""A program that sizes itself by NVML is told what cuMemGetInfo would tell it."""

import os

import pytest
from helpers import cli_json, customised
from sharers import claimed, newcomer, sharing, write_config

from ckpttui.support.text import MIB

pytestmark = pytest.mark.usefixtures("helper_built")

CARDS_OWN = [0, 256 * MIB, 7 * MIB, 249 * MIB]
# Like ollama, it opens the library for each question.
ASKS_NVML = """
import _ctypes, ctypes
from ckpttui.demo import standin

def carry_out(order, *others, usual=standin._carry_out):
    if order["do"] != "ask nvml":
        return usual(order, *others)
    nvml, memory = ctypes.CDLL("libnvidia-ml.so.1"), (ctypes.c_uint64 * 3)()
    result = nvml.nvmlDeviceGetMemoryInfo(ctypes.c_void_p(order["card"]), memory)
    _ctypes.dlclose(nvml._handle)
    return [result, *memory]

standin._carry_out = carry_out
"""


# The symbol table lies beside the code in some libraries, and apart from it in others.
@pytest.fixture(params=["separate-code", "noseparate-code"])
def start(request, rig, compile_c):
    flags = ["-shared", "-fPIC", f"-Wl,-z,{request.param}"]
    nvml = compile_c("nvml_standin.c", "libnvidia-ml.so.1", *flags)

    def started(**variables):
        environment = os.environ | {"LD_LIBRARY_PATH": str(nvml.parent)} | variables
        return newcomer(rig, wrapper=customised(ASKS_NVML), environment=environment)

    return started


def test_beside_an_idle_neighbour_both_calls_count_its_memory(rig, start):
    idle = rig.start(200, zeros=0.9)
    with sharing("--all") as sharer:
        job = start()
        claimed(rig, idle, job)
        assert job.order("make context") == 0
        free = job.order("figures")["free"]
        assert free > 200 * MIB
        assert job.order("ask nvml", card=1) == [0, 256 * MIB, free, 256 * MIB - free]
        assert job.order("ask nvml", card=2) == CARDS_OWN  # the sharer does not know that one
        assert job.order("ask nvml", card=0) == [2, 0, 0, 0]
        assert sharer.stop() == 0
        assert job.order("ask nvml", card=1) == CARDS_OWN


def test_it_is_told_its_cap_before_it_has_a_context(rig, start):
    write_config('[[share.rules]]\nmax_memory = "64MiB"\n')
    with sharing("--all"):
        job = start(**cli_json("env"))
        claimed(rig, job)
        assert job.order("total memory") == 64 * MIB
        _, total, free, _ = job.order("ask nvml", card=1)
        assert total == 64 * MIB and 7 * MIB < free <= total


def test_one_that_is_not_shared_is_told_the_cards_own_figures(start):
    job = start(**cli_json("env"))
    assert job.order("make context") == 0
    assert job.order("ask nvml", card=1) == CARDS_OWN
