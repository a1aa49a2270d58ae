"""Measures every way to freeze and thaw, on a process of its own, through the real commands."""

import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ckpttui.bench.disk_speed import measure_disk
from ckpttui.bench.guard_cost import GuardCost, measure_guard
from ckpttui.bench.switches import CASES, Switches, fits_in_ram, measure_switches
from ckpttui.demo import fleet
from ckpttui.demo.gpu import Simulation
from ckpttui.errors import CkpttuiError, Failed, HelperUnavailable, Refused
from ckpttui.helper.attach import attach
from ckpttui.helper.library import SPEEDUPS_VARIABLE
from ckpttui.helper.status import Option
from ckpttui.host.discovery import target_of
from ckpttui.model import Gpu, Snapshot
from ckpttui.records.host import Host
from ckpttui.support.spawn import python_module
from ckpttui.support.text import GIB, MIB, size
from ckpttui.workloads.child import Child
from ckpttui.workloads.pattern import start_cuda_workload

NVIDIAS_TOOL = "cuda-checkpoint"
DISK = "disk"
# The stock paths come first: once boost is in a process, it stays.
VARIANTS = ("pipes", "api", NVIDIAS_TOOL, "boost", "prepared", "huge-pages", "ready-image", DISK)
GUARD = "guard"  # not a cycle: it measures what the guard costs a running process
SWITCH = "switch"  # not a cycle either, and it fills the card, so it has to be asked for
STOCK = VARIANTS[:3]
_ONE_SPEEDUP = {
    "huge-pages": Option.HUGE_PAGES,
    "ready-image": Option.PREPARE | Option.LATE_RELEASE,
}
_CONTEXT_ALLOWANCE, _HOST_ALLOWANCE = GIB, 2 * GIB
_SETTLE_DEADLINE = 60.0


@dataclass
class Cycle:
    """One freeze and one thaw. Times are seconds."""

    variant: str
    size: int
    commands: float = 0  # both whole commands, from start to exit
    paused: float = 0  # lock to unlock, less the time spent frozen
    image_bytes: int | None = None
    image_ram_bytes: int | None = None
    image_disk_bytes: int | None = None
    steps: dict[str, float] = field(default_factory=dict)
    phases: dict[str, float] = field(default_factory=dict)  # such as "checkpoint.copy"


@dataclass
class Report:
    gpu: str
    driver: str | None
    cpus: int
    thp: str | None
    simulated: bool
    link: dict[str, float] = field(default_factory=dict)  # bytes a second
    cycles: list[Cycle] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    guard: GuardCost | None = None
    switches: list[Switches] = field(default_factory=list)
    zeros: float = 0.0  # the share of the workload's memory
    disk: dict[str, float] = field(default_factory=dict)  # the disk's bytes a second

    def medians(self) -> Iterator[Cycle]:
        """For each size and variant, the cycle whose commands took the median time."""
        for key in dict.fromkeys((each.size, each.variant) for each in self.cycles):
            runs = [each for each in self.cycles if (each.size, each.variant) == key]
            middle = statistics.median_high(each.commands for each in runs)
            yield next(each for each in runs if each.commands == middle)


def room_for(gpu: Gpu, snapshot: Snapshot) -> int:
    """Returns the size of the largest workload that fits on the GPU and in host memory."""
    if snapshot.simulated:
        return min(gpu.free_bytes or 0, 256 * MIB) - 16 * MIB
    on_host = (snapshot.memory_available_bytes or 0) - _HOST_ALLOWANCE
    return min(gpu.free_bytes or 0, on_host) - _CONTEXT_ALLOWANCE


def start_workload(host: Host, gpu: Gpu, workload_bytes: int, zeros: float) -> Child:
    if host.simulated:
        simulation = Simulation(host.ledger.directory.parent)
        return fleet.start_stand_in(
            simulation, "stand-in bench", workload_bytes, gpu=gpu.index, zeros=zeros
        )
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpu.uuid}
    return start_cuda_workload(workload_bytes, zeros=zeros, environment=environment)


class Bench:
    def __init__(
        self,
        host: Host,
        gpu: Gpu,
        snapshot: Snapshot,
        announce: Callable[[str], None],
        zeros: float,
        directory: str | None,
    ) -> None:
        self._host, self._gpu, self._announce = host, gpu, announce
        self._directory = directory
        self.report = Report(
            f"{gpu.name}, {gpu.link}",
            snapshot.driver_version,
            len(os.sched_getaffinity(0)),
            snapshot.thp,
            snapshot.simulated,
            zeros=zeros,
        )

    def measure_guard(self) -> None:
        if self._host.simulated:
            self.report.skipped.append(f"{GUARD}: it needs a real GPU")
            return
        self._announce(GUARD)
        try:
            self.report.guard = measure_guard(self._gpu)
        except HelperUnavailable as reason:
            self.report.skipped.append(f"{GUARD}: {reason}")

    def measure_switches(self, snapshot: Snapshot) -> None:
        if self._host.simulated:
            self.report.skipped.append(f"{SWITCH}: it needs a real GPU")
            return
        if self._gpu.shares:
            raise Refused(f"A switch fills GPU {self._gpu.index}, so it needs an unused one")
        cases = [each for each in CASES if fits_in_ram(each, self._gpu, snapshot)]
        for case in (each for each in CASES if each not in cases):
            self.report.skipped.append(f"{SWITCH} between {case.name}: host memory is too small")
        self.report.switches = measure_switches(self._gpu, cases, self._announce)

    def measure(self, workload_bytes: int, variants: list[str], repeat: int) -> None:
        with (
            start_workload(self._host, self._gpu, workload_bytes, self.report.zeros) as workload,
            tempfile.TemporaryDirectory() as scratch,
        ):
            # The commands neither read the user's config nor add to their history.
            environment = os.environ | {"XDG_STATE_HOME": scratch, "XDG_CONFIG_HOME": scratch}
            environment["CKPTTUI_SYSTEM_CONFIG"] = os.devnull
            for variant in sorted(variants, key=VARIANTS.index):
                try:
                    for _ in range(repeat):
                        self._announce(f"{size(workload_bytes)}, {variant}")
                        cycle = Cycle(variant, workload_bytes)
                        _Cycling(workload.pid, cycle, environment, self._directory).run()
                        if not workload.order("verify"):
                            raise Failed(f"GPU memory differs after a {variant} cycle. Report this")
                        self.report.cycles.append(cycle)
                    if variant == DISK and self._directory:
                        self.report.disk = measure_disk(
                            self._directory, cycle.image_disk_bytes or 0
                        )
                except _Unavailable as reason:
                    if (line := f"{variant}: {reason}") not in self.report.skipped:
                        self.report.skipped.append(line)
            # This comes last, because its pinned buffer would be part of every checkpoint.
            for name, rate in (workload.order("link") or {}).items():
                self.report.link[name] = max(rate, self.report.link.get(name, 0))


class _Unavailable(CkpttuiError):
    """This variant cannot be measured here. The workload is still running."""


class _Cycling:
    def __init__(
        self, pid: int, cycle: Cycle, environment: dict[str, str], directory: str | None
    ) -> None:
        self._directory = directory
        self._pid, self._cycle, self._environment = pid, cycle, environment

    def run(self) -> None:
        variant = self._cycle.variant
        if variant == NVIDIAS_TOOL:
            return self._run_nvidias_tool()
        flags = ["--driver", variant, "--no-guard", "--no-boost"] if variant in STOCK else []
        if variant in _ONE_SPEEDUP:
            speedups = {SPEEDUPS_VARIABLE: str(int(_ONE_SPEEDUP[variant]))}
            self._environment = self._environment | speedups
        if variant == DISK and not self._directory:
            raise _Unavailable("name a directory with --disk")
        to_disk = ["--disk", str(self._directory)] if variant == DISK else []
        if variant == "prepared":
            self._command("prepare")
        for goal, options in (("freeze", to_disk), ("thaw", [])):
            began = time.monotonic()
            report = self._command(goal, *flags, *options)
            self._cycle.commands += time.monotonic() - began
            self._note(report)
        if variant not in STOCK:
            if not all(step["boosted"] for step in report["steps"]):
                raise _Unavailable("boost could not attach. See `ckpttui doctor`")
            self._await_cleanup()
        return None

    def _note(self, report: dict[str, Any]) -> None:
        cycle = self._cycle
        cycle.paused += report["seconds"]
        for place in ("image_ram_bytes", "image_disk_bytes"):
            if (held := report["processes"][0][place]) is not None:
                setattr(cycle, place, held)
        for step in report["steps"]:
            name = step["step"]
            cycle.steps[name] = step["seconds"]
            cycle.image_bytes = step["bytes"] or cycle.image_bytes
            cycle.phases |= {f"{name}.{phase}": each for phase, each in step["phases"].items()}
            if name == "prepare":
                cycle.paused -= step["seconds"]

    def _command(self, goal: str, *flags: str) -> dict[str, Any]:
        command = python_module("ckpttui.__main__", goal, self._pid, "--json", *flags)
        done = subprocess.run(command, capture_output=True, text=True, env=self._environment)
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2]
            raise (_Unavailable if done.returncode == 3 and goal != "thaw" else Failed)(reason)
        report: dict[str, Any] = json.loads(done.stdout)
        return report

    def _run_nvidias_tool(self) -> None:
        tool = shutil.which(NVIDIAS_TOOL)
        if not tool or "ckpttui" in os.path.basename(os.path.realpath(tool)):
            raise _Unavailable("NVIDIA's tool is not on PATH")
        for step in ("lock", "checkpoint", "restore", "unlock"):
            began = time.monotonic()
            command = [tool, "--action", step, "--pid", str(self._pid)]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                reason = f"its {step} failed: {done.stderr.strip()}"
                raise (_Unavailable if step == "lock" else Failed)(reason)
            self._cycle.steps[step] = time.monotonic() - began
        self._cycle.commands = self._cycle.paused = sum(self._cycle.steps.values())

    def _await_cleanup(self) -> None:
        """Waits until boost has released the image, so that this does not slow the next cycle."""
        until = time.monotonic() + _SETTLE_DEADLINE
        with attach(target_of(self._pid)) as page:
            while page.read().busy_threads and time.monotonic() < until:
                time.sleep(0.01)
