"""What both ways to the driver offer, and the driver's answers in plain words."""

from collections.abc import Callable, Sequence

from ckpttui.errors import DriverError
from ckpttui.model import State, Step

GpuPairs = Sequence[tuple[str, str]]
# Called now and then while a step runs. It raises to stop the waiting; the step goes on.
Watch = Callable[[], None] | None

OUT_OF_MEMORY = 2
OPERATING_SYSTEM = 304

_MEANINGS: dict[tuple[Step | None, int], str] = {
    (Step.LOCK, 600): "GPU work did not finish before the lock timed out. Try a longer --timeout",
    (Step.CHECKPOINT, 600): (
        "a CUDA call was still inside the driver, so the guard called the step off. Try again"
    ),
    (Step.CHECKPOINT, OUT_OF_MEMORY): (
        "the image could not be mapped in host memory. Free memory, or raise the process's limits"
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
}


def check_result(code: int, step: Step | None = None) -> None:
    if code:
        meaning = _MEANINGS.get((step, code)) or _MEANINGS.get((None, code))
        meaning = meaning or "the driver reported an error. Look for Xid errors in `dmesg`"
        raise DriverError(f"{meaning} (CUresult {code})", code)


def decode_state(code: int) -> State:
    states = list(State)
    if not 0 <= code < len(states):
        raise DriverError(f"the driver reports state {code}, which ckpttui does not know")
    return states[code]


def timeout_milliseconds(seconds: float) -> int:
    """Never 0, which the driver reads as for ever."""
    return min(max(1, round(seconds * 1000)), 0xFFFFFFFF)


def pack_gpu_pairs(gpu_pairs: GpuPairs) -> bytes:
    uuids = (uuid for pair in gpu_pairs for uuid in pair)
    return b"".join(bytes.fromhex(uuid.removeprefix("GPU-").replace("-", "")) for uuid in uuids)
