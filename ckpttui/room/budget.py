"""Counts the host memory and disk that images and host copies may take. Pure."""

from ckpttui.model import Gpu, Process, Snapshot
from ckpttui.support.text import MIB

HOST_RESERVE = 256 * MIB


def in_other_transitions(members: list[Process], snapshot: Snapshot) -> list[Process]:
    """The processes that some other worker is moving, or was until it was killed."""
    ours = {each.ledger.record.runner for each in members if each.ledger.record}
    ids = {each.id for each in members}
    return [
        each
        for each in snapshot.processes
        if each.ledger.record and each.ledger.record.runner and each.id not in ids
        if not (each.ledger.in_transition and each.ledger.record.runner in ours)
    ]


def most_held(gpu: Gpu, unmatched: list[Process], snapshot: Snapshot) -> int:
    """The most that processes whose pids NVML does not know can hold on this GPU."""
    count = sum(gpu in snapshot.gpus_of(process) for process in unmatched)
    matched = {process.pid for process in snapshot.processes if process.shares}
    sizes = [share.bytes or 0 for share in gpu.shares or () if share.pid not in matched]
    return sum(sorted(sizes)[-count:]) + gpu.unlisted_bytes if count else 0
