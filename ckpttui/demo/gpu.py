"""A simulated GPU: a directory that the stand-ins write to, and pynvml's calls on top of it."""

import fcntl
import os
import shutil
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import msgspec
import pynvml

from ckpttui.errors import CkpttuiError
from ckpttui.host import procfs
from ckpttui.host.nvml import Nvml
from ckpttui.model import Gpu, ProcessId
from ckpttui.model.gpu import ComputeMode
from ckpttui.records.host import Host
from ckpttui.records.ledger import Ledger
from ckpttui.support.py310 import Self

_SLOT = struct.Struct("=9Q")
_UTILIZATION_WINDOW = 0.5  # the seconds that the whole GPU's figure covers
_THROUGHPUT_WINDOW = 0.02
# A simulation has this file if its stand-ins run in containers, where they cannot know their pids.
# Each then holds a lock, and the kernel tells every reader the holder's pid as that reader sees it.
# A load brings that lock back, so only such a simulation can save and load.
IN_CONTAINERS = "in-containers"
_FLOCK = struct.Struct("hhqqi4x")
_CANNOT_SAVE = (
    "The demo cannot save or load: its simulated GPU loses track of a loaded stand-in. "
    "Use a real CUDA process, without --demo"
)


class Slot(NamedTuple):
    """One stand-in's use of the GPU. Its traffic stays on the counters after it has gone."""

    pid: int
    started: int
    gpu_index: int
    held_bytes: int = 0
    listed: int = 0
    sent_bytes: int = 0
    received_bytes: int = 0
    percent: int = 0  # the utilisation of its latest work
    worked_at: int = 0  # microseconds since the epoch, as NVML stamps its samples


class _Machine(msgspec.Struct):
    driver_version: str
    gpus: tuple[Gpu, ...]


class Simulation:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        try:
            machine = msgspec.json.decode((directory / "machine.json").read_bytes(), type=_Machine)
        except (FileNotFoundError, NotADirectoryError, PermissionError, msgspec.DecodeError):
            raise CkpttuiError(
                f"no simulation runs in {directory}. Unset CKPTTUI_SIMULATION"
            ) from None
        self.driver_version, self.gpus = machine.driver_version, machine.gpus
        self.device_prefix = str(directory / "dev" / "nvidia")
        self._in_containers = (directory / IN_CONTAINERS).exists()
        self._own_number: int | None = None

    @classmethod
    def create(cls, directory: Path, gpus: tuple[Gpu, ...], driver_version: str = "580") -> Self:
        for name in ("dev", "slots", "ledger"):
            (directory / name).mkdir()
        for suffix in ("ctl", "-uvm", *(gpu.index for gpu in gpus)):
            (directory / "dev" / f"nvidia{suffix}").write_bytes(bytes(4096))
        machine = _Machine(driver_version, gpus)
        (directory / "machine.json").write_bytes(msgspec.json.encode(machine))
        return cls(directory)

    def remove(self) -> None:
        """Renamed first, so that a worker which outlives the demo cannot add a file meanwhile."""
        with suppress(FileNotFoundError):  # another of its processes was quicker
            shutil.rmtree(self.directory.rename(f"{self.directory}-over"), ignore_errors=True)

    def host(self) -> Host:
        return Host(
            Nvml(SimulatedNvml(self)),
            Ledger(self.directory / "ledger"),
            self.device_prefix,
            pids=lambda: [slot.pid for slot in self.live_slots() if slot.pid],
            simulated=True,
            history_directory=self.directory / "history",
            cannot_save=lambda: None if (self.directory / IN_CONTAINERS).exists() else _CANNOT_SAVE,
        )

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """No other stand-in takes memory meanwhile."""
        with ExitStack() as cleanup:
            with suppress(FileNotFoundError):  # the demo is over
                machine = cleanup.enter_context(open(self.directory / "machine.json"))
                fcntl.flock(machine, fcntl.LOCK_EX)
            yield

    def new_slot(self, pid: int, gpu_index: int) -> Slot:
        """For the calling process. In containers, a random number takes the place of its pid."""
        if not self._in_containers:
            return Slot(pid, procfs.identify(pid).started, gpu_index)
        self._own_number = number = int.from_bytes(os.urandom(7), "little")
        lock = os.open(self.directory / "slots" / f"{number}.lock", os.O_WRONLY | os.O_CREAT, 0o644)
        fcntl.lockf(lock, fcntl.LOCK_EX)
        return Slot(number, 0, gpu_index)

    def write(self, slot: Slot) -> None:
        fd = os.open(self.directory / "slots" / str(slot.pid), os.O_WRONLY | os.O_CREAT, 0o644)
        try:
            os.write(fd, _SLOT.pack(*slot))
        finally:
            os.close(fd)

    def slots(self) -> list[Slot]:
        try:
            directory = os.open(self.directory / "slots", os.O_RDONLY)
        except FileNotFoundError:  # the demo is over
            return []
        try:
            contents = [_read_slot(x, directory) for x in os.listdir(directory) if x.isdecimal()]
        finally:
            os.close(directory)
        found = [Slot(*_SLOT.unpack(data)) for data in contents if len(data) == _SLOT.size]
        return list(map(self._with_holder, found)) if self._in_containers else found

    def live_slots(self) -> list[Slot]:
        return list(filter(self._is_live, self.slots()))

    def holders(self, index: int) -> list[Slot]:
        on_gpu = (x for x in self.slots() if x.held_bytes and x.gpu_index == index)
        return list(filter(self._is_live, on_gpu))

    def free_bytes(self, index: int) -> int:
        held = sum(slot.held_bytes for slot in self.holders(index))
        return (self.gpus[index].total_bytes or 0) - held

    def _with_holder(self, slot: Slot) -> Slot:
        """`started` is then 1 while it lives. The pid is 0 if it cannot be seen from here."""
        if slot.pid == self._own_number:  # closing the file again would drop our own lock
            return slot._replace(pid=os.getpid(), started=1)
        with open(self.directory / "slots" / f"{slot.pid}.lock") as lock:
            answer = fcntl.fcntl(lock, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, 0, 0, 0))
        kind, *_, pid = _FLOCK.unpack(answer)
        return slot._replace(pid=pid, started=kind != fcntl.F_UNLCK)

    def _is_live(self, slot: Slot) -> bool:
        if self._in_containers:
            return bool(slot.started)
        return procfs.is_alive(ProcessId(slot.pid, slot.started))


def _read_slot(name: str, directory: int) -> bytes:
    try:
        fd = os.open(name, os.O_RDONLY, dir_fd=directory)
    except FileNotFoundError:
        return b""
    try:
        return os.read(fd, _SLOT.size)
    finally:
        os.close(fd)


class SimulatedNvml:
    """The part of pynvml that ckpttui calls. A handle is the GPU's description."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation

    def nvmlInit(self) -> None:
        """There is no library to load."""

    def nvmlSystemGetDriverVersion(self) -> str:
        return self._simulation.driver_version

    def nvmlDeviceGetCount(self) -> int:
        return len(self._simulation.gpus)

    def nvmlDeviceGetHandleByIndex(self, index: int) -> Gpu:
        return self._simulation.gpus[index]

    def nvmlDeviceGetUUID(self, gpu: Gpu) -> str:
        return gpu.uuid

    def nvmlDeviceGetName(self, gpu: Gpu) -> str:
        return gpu.name

    def nvmlDeviceGetMinorNumber(self, gpu: Gpu) -> int:
        return gpu.index

    def nvmlDeviceGetMaxPcieLinkGeneration(self, gpu: Gpu) -> int | None:
        return gpu.link_generation

    def nvmlDeviceGetCurrPcieLinkWidth(self, gpu: Gpu) -> int | None:
        return gpu.link_width

    def nvmlDeviceGetPersistenceMode(self, gpu: Gpu) -> bool | None:
        return gpu.persistent

    def nvmlDeviceGetComputeMode(self, gpu: Gpu) -> int:
        if gpu.compute_mode is ComputeMode.EXCLUSIVE:
            return int(pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)
        return int(pynvml.NVML_COMPUTEMODE_DEFAULT)

    def nvmlDeviceGetMemoryInfo(self, gpu: Gpu, version: int | None = None) -> SimpleNamespace:
        if gpu.unified:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        total, free = gpu.total_bytes or 0, self._simulation.free_bytes(gpu.index)
        return SimpleNamespace(total=total, used=total - free, free=free)

    def nvmlDeviceGetComputeRunningProcesses(self, gpu: Gpu) -> list[SimpleNamespace]:
        return [
            SimpleNamespace(pid=slot.pid, usedGpuMemory=slot.held_bytes)
            for slot in self._simulation.holders(gpu.index)
            if slot.listed
        ]

    def nvmlDeviceGetProcessUtilization(self, gpu: Gpu, since: int) -> list[SimpleNamespace]:
        """Like NVML, it leaves out an idle process, and fails when that leaves none."""
        if not (working := self._working(gpu, since)):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return [
            SimpleNamespace(
                pid=slot.pid, timeStamp=slot.worked_at, smUtil=slot.percent, encUtil=0, decUtil=0
            )
            for slot in working
        ]

    def nvmlDeviceGetUtilizationRates(self, gpu: Gpu) -> SimpleNamespace:
        return SimpleNamespace(gpu=self._utilization(gpu))

    def nvmlDeviceGetTemperature(self, gpu: Gpu, sensor: int) -> int:
        return 31 + gpu.index + self._utilization(gpu) // 3

    def nvmlDeviceGetPowerUsage(self, gpu: Gpu) -> int:
        """In milliwatts."""
        return 70_000 + 4_000 * self._utilization(gpu)

    def nvmlDeviceGetFieldValues(self, gpu: Gpu, fields: list[int]) -> list[SimpleNamespace]:
        sent, received = self._traffic(gpu)
        counts = {
            pynvml.NVML_FI_DEV_PCIE_COUNT_TX_BYTES: sent,
            pynvml.NVML_FI_DEV_PCIE_COUNT_RX_BYTES: received,
        }
        return [
            SimpleNamespace(nvmlReturn=0, value=SimpleNamespace(uiVal=counts[field] % (1 << 32)))
            for field in fields
        ]

    def nvmlDeviceGetPcieThroughput(self, gpu: Gpu, direction: int) -> int:
        before = self._traffic(gpu)[direction]
        time.sleep(_THROUGHPUT_WINDOW)
        return int((self._traffic(gpu)[direction] - before) / _THROUGHPUT_WINDOW / 1024)

    def _working(self, gpu: Gpu, since: float) -> list[Slot]:
        slots = self._simulation.slots()
        return [slot for slot in slots if slot.gpu_index == gpu.index and slot.worked_at > since]

    def _utilization(self, gpu: Gpu) -> int:
        since = (time.time() - _UTILIZATION_WINDOW) * 1e6
        return min(100, sum(slot.percent for slot in self._working(gpu, since)))

    def _traffic(self, gpu: Gpu) -> tuple[int, int]:
        slots = [slot for slot in self._simulation.slots() if slot.gpu_index == gpu.index]
        return sum(each.sent_bytes for each in slots), sum(each.received_bytes for each in slots)
