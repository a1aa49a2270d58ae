"""Starts the real CUDA programs that the GPU tests, and the screenshots, act on."""

import os
import sys
from pathlib import Path

from ckpttui.demo.child import Child
from ckpttui.demo.fleet import start_cuda_workload
from ckpttui.text import GIB, MIB

HERE = Path(__file__).parent


def workload(gib, wrapper=()):
    size = int(gib * GIB) // MIB * MIB
    return start_cuda_workload(size, wrapper=wrapper)


def training(**spec):
    # By bare names, which is how a screenshot should show it.
    directory = os.path.dirname(sys.executable)
    command = ["env", "-C", HERE, f"PATH={directory}", os.path.basename(sys.executable), "train.py"]
    return Child(command, spec)


def assert_same_as_untouched(trainer, **spec):
    result = trainer.order("finish")
    with training(**spec, steps=result["steps"]) as untouched:
        assert untouched.order("finish") == result
