"""Measures what the guard costs a running process, by switching the guard on and off."""

import os
import statistics
from dataclasses import dataclass

from ckpttui.driver import Driver
from ckpttui.errors import HelperUnavailable
from ckpttui.helper.attach import attach
from ckpttui.helper.status import GuardState, Option
from ckpttui.host.discovery import target_of
from ckpttui.model import Gpu, Route
from ckpttui.support.spawn import python_module
from ckpttui.workloads.child import Child

_ROUNDS = 40
_ASK_DEADLINE = 5.0


@dataclass(frozen=True)
class GuardCost:
    """Times are nanoseconds. The last two are `None` without PyTorch."""

    added_per_call: float
    pytorch_launch: float | None
    added_per_pytorch_launch: float | None


def measure_guard(gpu: Gpu) -> GuardCost:
    """Raises `HelperUnavailable`."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpu.uuid}
    with Child(python_module("ckpttui.workloads.launch_loop"), None, environment) as program:
        target = target_of(program.pid)
        with attach(target) as page:

            def timed(loop: str, guarded: bool) -> float:
                page.write(options=Option.GUARD if guarded else Option.NONE)
                # The helper reads its options at a message.
                Driver(Route.AUTO).state(target, _ASK_DEADLINE)
                if guarded and page.read_guard().state != GuardState.ON:
                    raise HelperUnavailable("this libcuda cannot be guarded")
                return float(program.order(loop))

            # On and off are measured in pairs, so that other load on the host slows both alike.
            pairs = {
                loop: [(timed(loop, False), timed(loop, True)) for _ in range(_ROUNDS)]
                for loop in program.greeting["loops"]
            }
    added = {loop: statistics.median(on - off for off, on in pairs[loop]) for loop in pairs}
    launch = statistics.median(off for off, _ in pairs["pytorch"]) if "pytorch" in pairs else None
    return GuardCost(added["call"], launch, added.get("pytorch"))
