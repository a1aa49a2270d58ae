"""The one module that calls NVML. It turns every gap into `None` or a sentence."""

import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pynvml
from msgspec.structs import replace

from ckpttui.host import pci
from ckpttui.host.deadline import ONE_SNAPSHOT_FACTOR, Deadlines, Overdue
from ckpttui.model import Chip, Gpu, Share
from ckpttui.model.gpu import ComputeMode

T = TypeVar("T")
_Shares = tuple[Share, ...] | None

KERNEL_MODULE_VERSION = Path("/proc/driver/nvidia/version")
_START_DEADLINE = 10.0  # without persistence mode, starting NVML wakes every GPU
_CALL_DEADLINE = 1.0
_RETRY_START_AFTER = 10.0
_NO_OTHERS_SECONDS, _UNLISTED_JITTER = 30.0, 2 << 20
# pynvml raises the second, which is no NVMLError, where an old library lacks a function.
_FAILURES = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)
_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_COMPUTE_MODES = {
    pynvml.NVML_COMPUTEMODE_DEFAULT: ComputeMode.DEFAULT,
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: ComputeMode.EXCLUSIVE,
    pynvml.NVML_COMPUTEMODE_PROHIBITED: ComputeMode.PROHIBITED,
}
_START_PROBLEMS = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "No NVIDIA driver found (libnvidia-ml.so.1 is missing). Install the driver, start the "
        "container with --gpus all, or try `ckpttui --demo`."
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: (
        "The NVIDIA driver is not loaded. Run `sudo modprobe nvidia`, or try `ckpttui --demo`."
    ),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "The NVIDIA library and the loaded driver differ in version, as after an upgrade. "
        "Thaw what is frozen, then reboot."
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: (
        "No permission to open /dev/nvidiactl. Run with sudo, or join the group that owns it."
    ),
}


class Traffic(NamedTuple):
    to_host: int
    to_gpu: int


class _NoOthers(NamedTuple):
    """A GPU had only CUDA processes. That holds while they and its unlisted memory do."""

    pids: set[int]
    unlisted: int
    until: float


class GpuLoad(NamedTuple):
    utilization: int | None = None
    celsius: int | None = None
    watts: float | None = None


def warm_up(open_gpus: bool = False) -> None:
    """Start the library in the background. Whatever goes wrong is told when it is first used.

    Opening a GPU takes 7 ms. One that hangs there may hide the others, which a listing must show.
    """

    def start() -> None:
        with suppress(*_FAILURES, OSError):
            pynvml.nvmlInit()
            for index in range(pynvml.nvmlDeviceGetCount() if open_gpus else 0):
                pynvml.nvmlDeviceGetHandleByIndex(index)

    with suppress(RuntimeError):  # no thread to spare
        threading.Thread(target=start, daemon=True).start()


class Nvml:
    """`library` is pynvml, or the demo's imitation of it."""

    def __init__(self, library: Any = pynvml) -> None:
        self._library = library
        self._deadlines = Deadlines()
        self._starting = threading.Lock()
        self._tried_at: float | None = None
        self._count: int | None = None
        self._known: dict[int, tuple[Any, Gpu]] = {}
        self._version: str | None = None
        self._found_no_others: dict[int, _NoOthers] = {}
        self.is_for_switches = False  # then it saves calls that would show nothing new
        self.problem: str | None = None
        self.failed = False  # it did not start, although there may be a driver

    def driver_version(self) -> str | None:
        self._start()
        if self._version is None:
            try:
                found = re.search(r" (\d{3}\.[\d.]+) ", KERNEL_MODULE_VERSION.read_text())
            except OSError:
                return None
            return found[1] if found else None
        return self._version

    def gpus(self, patient: bool = False) -> tuple[Gpu, ...]:
        self._start(patient)
        found = []
        for index in range(self._count or 0):
            try:
                seconds = _CALL_DEADLINE * (ONE_SNAPSHOT_FACTOR if patient else 1)
                gpu = self._deadlines.call(index, seconds, partial(self._read_gpu, index))
            except Overdue as overdue:
                patient &= not overdue.waited  # a hung GPU often holds up all the others too
                gpu = self._with_problem(index, "NVML is slow to answer")
            except (*_FAILURES, OSError) as error:
                gpu = self._with_problem(index, f"NVML reports: {_words(error)}")
            found.append(gpu)
        return tuple(found)

    def known_gpus(self) -> tuple[Gpu, ...]:
        """Those that have been read, with only what never changes. It asks NVML nothing."""
        return tuple(gpu for _, (_, gpu) in sorted(self._known.items()))

    def activity(self, index: int) -> GpuLoad:
        """The figures that only a screen wants. They cost more than all the others."""

        def read(handle: Any) -> GpuLoad:
            milliwatts = self._get(handle, "PowerUsage")
            celsius = self._get(handle, "Temperature", pynvml.NVML_TEMPERATURE_GPU)
            return GpuLoad(self._utilization(handle), celsius, milliwatts and milliwatts / 1000)

        return self._if_in_time(index, "activity", read) or GpuLoad()

    def is_at_rest(self, index: int) -> bool:
        """Whether the GPU is known to run nothing, on its video engines either."""

        def read(handle: Any) -> bool:
            engines = (self._get(handle, f"{each}Utilization") for each in ("Encoder", "Decoder"))
            return self._utilization(handle) == 0 and not any(x and x[0] for x in engines)

        return bool(self._if_in_time(index, "utilization", read))

    def process_loads(self, index: int, since: float) -> dict[int, int] | None:
        """Percent of its busiest engine by pid, since that time of day.

        An idle process may be left out. NVML also gives no samples at all where it keeps none.
        """

        def read(handle: Any) -> dict[int, int] | None:
            try:
                samples = self._library.nvmlDeviceGetProcessUtilization(handle, int(since * 1e6))
            except AttributeError:
                return None
            except pynvml.NVMLError as error:
                return {} if error.value == pynvml.NVML_ERROR_NOT_FOUND else None
            loads = ((max(each.smUtil, each.encUtil, each.decUtil), each.pid) for each in samples)
            return {pid: percent for percent, pid in sorted(loads)}

        return self._if_in_time(index, "process loads", read)

    def _utilization(self, handle: Any) -> int | None:
        return getattr(self._get(handle, "UtilizationRates"), "gpu", None)

    def _if_in_time(self, index: int, what: str, read: Callable[[Any], T]) -> T | None:
        with suppress(KeyError, OSError, *_FAILURES):
            call = partial(read, self._known[index][0])
            return self._deadlines.call((index, what), _CALL_DEADLINE, call)
        return None

    def pcie_counters(self, index: int) -> Traffic | None:
        """Bytes so far, modulo 2**32. Raises `Overdue`; `None` where they are unsupported."""
        fields = [pynvml.NVML_FI_DEV_PCIE_COUNT_TX_BYTES, pynvml.NVML_FI_DEV_PCIE_COUNT_RX_BYTES]
        values = self._on_device(index, "FieldValues", fields)
        if values is None or any(value.nvmlReturn != pynvml.NVML_SUCCESS for value in values):
            return None
        return Traffic(*(value.value.uiVal for value in values))

    def pcie_throughput(self, index: int) -> Traffic | None:
        """Bytes a second. Blocks for 21 ms a direction. Raises `Overdue`."""
        directions = (pynvml.NVML_PCIE_UTIL_TX_BYTES, pynvml.NVML_PCIE_UTIL_RX_BYTES)
        rates = [self._on_device(index, "PcieThroughput", direction) for direction in directions]
        return None if None in rates else Traffic(*(rate * 1024 for rate in rates))

    def _start(self, patient: bool = False) -> None:
        with self._starting:
            now = time.monotonic()
            if self._count is not None or now - (self._tried_at or -1e9) < _RETRY_START_AFTER:
                return
            self._tried_at, self.failed = now, True
            try:
                seconds = _START_DEADLINE * (3 if patient else 1)
                self._deadlines.call("start", seconds, self._initialise)
            except Overdue:
                self.problem = "NVML does not answer. Look for Xid errors in `dmesg`."
            except (*_FAILURES, OSError) as error:
                code = getattr(error, "value", None)
                fallback = f"NVML cannot start ({_words(error)}). See what `nvidia-smi` says."
                self.problem = _START_PROBLEMS.get(code, fallback)
                self.failed = code not in _NO_DRIVER

    def _initialise(self) -> None:
        try:
            self._library.nvmlInit()
        except pynvml.NVMLError:
            # With no fd to spare, the library is reported as missing. This raises the real cause.
            os.close(os.open("/", os.O_PATH))
            raise
        self._version = _optional(self._library.nvmlSystemGetDriverVersion)
        count = self._library.nvmlDeviceGetCount()
        self.problem = None if count else "The driver sees no GPU. See `nvidia-smi`."
        self._count, self.failed = count, False

    def _with_problem(self, index: int, problem: str) -> Gpu:
        known = self._known[index][1] if index in self._known else _unnamed(index)
        return replace(known, problem=problem)

    def _read_gpu(self, index: int) -> Gpu:
        if index not in self._known or not self._known[index][1].identified:
            self._known[index] = self._read_constants(index)
        handle, gpu = self._known[index]
        memory, unified = self._memory(handle)
        persistence = self._get(handle, "PersistenceMode")
        mig = self._get(handle, "MigMode")
        shares = self._shares(handle, gpu, "Compute")
        graphics, mps = self._other_lists(handle, gpu, shares, memory.used if memory else None)
        computing = {share.pid for share in shares or ()}
        others = {share.pid: share for share in (*(graphics or ()), *(mps or ()))}
        return replace(
            gpu,
            total_bytes=memory and memory.total,
            used_bytes=memory and memory.used,
            free_bytes=memory and memory.free,
            unified=unified and not (mig and mig[0]),
            persistent=None if persistence is None else bool(persistence),
            compute_mode=_COMPUTE_MODES.get(self._get(handle, "ComputeMode")),
            mig=mig and bool(mig[0]),
            shares=shares,
            other_shares=tuple(share for pid, share in others.items() if pid not in computing),
            mps_pids=tuple(share.pid for share in mps or ()),
        )

    def _other_lists(
        self, handle: Any, gpu: Gpu, shares: _Shares, used: int | None
    ) -> tuple[_Shares, _Shares]:
        """Those of graphics programs and of MPS clients. Each costs as much as the first list."""
        pids, now = {share.pid for share in shares or ()}, time.monotonic()
        unlisted = (used or 0) - sum(share.bytes or 0 for share in shares or ())
        last = self._found_no_others.get(gpu.index)
        if last and last.pids == pids and unlisted <= last.unlisted and now < last.until:
            return (), ()
        graphics, mps = (self._shares(handle, gpu, kind) for kind in ("Graphics", "MPSCompute"))
        self._found_no_others.pop(gpu.index, None)
        if self.is_for_switches and used is not None and not (graphics or mps):
            until = now + _NO_OTHERS_SECONDS
            self._found_no_others[gpu.index] = _NoOthers(pids, unlisted + _UNLISTED_JITTER, until)
        return graphics, mps

    def _memory(self, handle: Any) -> tuple[Any, bool]:
        """The figures if there are any, and whether the GPU has no memory of its own."""
        # Version 1 counts the driver's reserve as used; `free` is the same in both.
        memory = self._get(handle, "MemoryInfo", pynvml.nvmlMemory_v2)
        try:
            memory = memory or self._library.nvmlDeviceGetMemoryInfo(handle)
        except _FAILURES as error:
            _raise_if_lost(error)
            return None, getattr(error, "value", None) == pynvml.NVML_ERROR_NOT_SUPPORTED
        return (memory, False) if memory.total else (None, True)

    def _shares(self, handle: Any, gpu: Gpu, kind: str) -> _Shares:
        for version in ("", "_v2"):
            listed = self._get(handle, f"{kind}RunningProcesses{version}")
            if listed is not None:
                return tuple(Share(each.pid, gpu.uuid, each.usedGpuMemory) for each in listed)
        return None

    def _read_constants(self, index: int) -> tuple[Any, Gpu]:
        handle = self._library.nvmlDeviceGetHandleByIndex(index)
        unnamed = _unnamed(index)
        best = (
            self._get(handle, "GpuMaxPcieLinkGeneration"),
            self._get(handle, "MaxPcieLinkWidth"),
        )
        place = self._get(handle, "PciInfo")
        bus_id, ids = getattr(place, "busId", None), getattr(place, "pciDeviceId", None)
        # As sysfs spells it: NVML's domain has eight digits.
        bus_id = bus_id and os.fsdecode(bus_id).lower()[-12:]
        card_width = self._get(handle, "CurrPcieLinkWidth") or best[1]
        slot_width = pci.slot_width(bus_id) if bus_id else None
        capability = self._get(handle, "CudaComputeCapability")
        return handle, Gpu(
            index,
            uuid=self._get(handle, "UUID") or unnamed.uuid,
            name=self._get(handle, "Name") or unnamed.name,
            # An idle link drops to a slower generation; a transfer runs at the highest.
            link_generation=self._get(handle, "MaxPcieLinkGeneration"),
            link_width=min(filter(None, (card_width, slot_width)), default=None),
            best_link=best if all(best) else None,
            bus_id=bus_id,
            minor=self._get(handle, "MinorNumber"),
            chip=Chip(
                pci_device_id=ids >> 16 if ids else None,  # the lower half is the vendor's
                architecture=self._get(handle, "Architecture"),
                compute_capability=capability and tuple(capability),
            ),
        )

    def _get(self, handle: Any, what: str, *arguments: object) -> Any:
        function = getattr(self._library, f"nvmlDeviceGet{what}", None)
        return function and _optional(lambda: function(handle, *arguments))

    def _on_device(self, index: int, what: str, argument: object) -> Any:
        if index not in self._known:
            return None
        handle = self._known[index][0]
        try:
            return self._deadlines.call(
                (index, what), _CALL_DEADLINE, lambda: self._get(handle, what, argument)
            )
        except Overdue:
            raise
        except (*_FAILURES, OSError):
            return None


def _unnamed(index: int) -> Gpu:
    return Gpu(index, f"unknown-{index}", "unknown GPU")


def _optional(call: Callable[[], Any]) -> Any:
    """`None` for any failure but the loss of the whole GPU."""
    try:
        return call()
    except UnicodeDecodeError as error:
        return error.object.decode(errors="replace")
    except _FAILURES as error:
        _raise_if_lost(error)
        return None


def _raise_if_lost(error: Exception) -> None:
    if getattr(error, "value", None) == pynvml.NVML_ERROR_GPU_IS_LOST:
        raise error


def _words(error: Exception) -> str:
    if isinstance(error, pynvml.NVMLLibraryMismatchError):
        return "the library is too old"
    try:
        return getattr(error, "strerror", None) or str(error)
    except _FAILURES:  # pynvml asks the library for the words of a code that it does not know
        return f"error {getattr(error, 'value', '?')}"
