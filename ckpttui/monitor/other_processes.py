"""Finds out who the graphics programs and MPS clients are that NVML lists."""

from ckpttui.host import clock, procfs, system
from ckpttui.host.holdings import holder_name
from ckpttui.model import Process, ProcessId


def read_other_process(pid: int, device_prefix: str, earlier: Process | None) -> Process | None:
    """Returns `None` if the pid means another process here than it does to NVML."""
    identity = ProcessId(pid, procfs.stat(pid).started)
    if earlier and earlier.id == identity:
        return earlier
    if not (command := holder_name(pid, device_prefix)):
        return None
    uid = procfs.status(pid).uid
    started_at = round(clock.booted_at() + identity.started / procfs.TICKS_PER_SECOND, 2)
    return Process(identity, system.user_name(uid), command, uid, started_at=started_at)
