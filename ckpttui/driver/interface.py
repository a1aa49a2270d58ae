"""Holds what both routes to the driver share, and puts the driver's errors into plain words."""

from collections.abc import Callable, Sequence

from ckpttui.errors import DriverError
from ckpttui.model import DRIVER_STATES, State, Step
from ckpttui.model.messages import PipeMessage

GpuPairs = Sequence[tuple[str, str]]
# This is called regularly during a step. If it raises, the caller stops waiting, but the step goes
# on.
Watch = Callable[[], None] | None
# This is told of each message as it passes. It must neither block nor raise.
Tap = Callable[[PipeMessage], None] | None

OUT_OF_MEMORY = 2
OPERATING_SYSTEM = 304
NOT_READY = 600

# After one of these, every call in the context returns the same error.
_FATAL_FAULTS = {
    700: "a kernel used an illegal address",
    702: "a kernel timed out",
    710: "a kernel failed a device-side assert",
    714: "a kernel's stack failed",
    715: "a kernel ran an illegal instruction",
    716: "a kernel used a misaligned address",
    717: "a kernel used the wrong address space",
    718: "a kernel jumped to an invalid address",
    719: "a kernel failed",
}
_DEAD_CONTEXT = "so the process's CUDA context is dead. Only restarting it frees its GPU memory"
_MEANINGS: dict[tuple[Step | None, int], str] = {
    (Step.LOCK, 600): "GPU work did not finish before the lock timed out. Try a longer --timeout",
    (Step.CHECKPOINT, 600): (
        "a CUDA call was still inside the driver, so the guard called the step off. Try again"
    ),
    (Step.CHECKPOINT, OUT_OF_MEMORY): (
        "the driver lacked memory. It needs 26 MiB free on the GPU, and room for the image in "
        "host memory and within the process's limits"
    ),
    (Step.CHECKPOINT, 801): (
        "the process uses a feature that the driver cannot checkpoint, such as a CUDA graph that "
        "allocates with cudaMallocAsync"
    ),
    (Step.CHECKPOINT, 999): (
        "the driver gave no reason. If an earlier checkpoint of this process failed, it may have "
        "to be restarted before it can be frozen. Otherwise look for Xid errors in `dmesg`"
    ),
    (Step.RESTORE, OUT_OF_MEMORY): "the GPU ran out of memory, and the driver cannot try again",
    (Step.RESTORE, 1): (
        "the driver rejected the restore: a device map names a GPU that does not fit, or the "
        "process shares GPU memory with another"
    ),
    (Step.RESTORE, OPERATING_SYSTEM): (
        "the driver cannot restore this process, as happens after a restore onto a full GPU"
    ),
    (None, 1): "the driver rejected the request's arguments",
    (None, 3): "the process has not initialised CUDA",
    (None, OPERATING_SYSTEM): "the driver could not reach the process. Run as its owner or as root",
    (None, 401): "the process is in the wrong state for that step. See `ckpttui list`",
    (None, 801): "the process uses a feature that the driver cannot checkpoint, such as a profiler",
    **{(None, code): f"{cause}, {_DEAD_CONTEXT}" for code, cause in _FATAL_FAULTS.items()},
}


def check_result(code: int, step: Step | None = None) -> None:
    if code:
        meaning = _MEANINGS.get((step, code)) or _MEANINGS.get((None, code))
        meaning = meaning or "the driver reported an error. Look for Xid errors in `dmesg`"
        raise DriverError(f"{meaning} (CUresult {code})", code)


def decode_state(code: int) -> State:
    if not 0 <= code < len(DRIVER_STATES):
        raise DriverError(f"the driver reports state {code}, which ckpttui does not know")
    return DRIVER_STATES[code]


def timeout_milliseconds(seconds: float) -> int:
    """Never returns 0, which would make the driver wait for ever."""
    return min(max(1, round(seconds * 1000)), 0xFFFFFFFF)


def pack_gpu_pairs(gpu_pairs: GpuPairs) -> bytes:
    uuids = (uuid for pair in gpu_pairs for uuid in pair)
    return b"".join(bytes.fromhex(uuid.removeprefix("GPU-").replace("-", "")) for uuid in uuids)
