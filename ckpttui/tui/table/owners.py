"""Rows for the GPU memory that no CUDA process holds, so that the rows add up to the GPUs."""

from collections.abc import Hashable, Iterator

from msgspec.structs import asdict, replace

from ckpttui.host.attribution import how_to_see_every_pid
from ckpttui.model import Gpu, Process, ProcessId, Share, Snapshot
from ckpttui.support.py310 import StrEnum
from ckpttui.support.text import MIB, UNKNOWN


class Kind(StrEnum):
    """Each value is what the STATE column says."""

    GRAPHICS = "graphics"
    MPS_CLIENT = "MPS client"
    NOT_VISIBLE = "not visible"
    NO_PROCESS = "no process"


EXPLANATIONS = {
    Kind.GRAPHICS: "It uses the GPU for graphics, which the driver cannot freeze.",
    Kind.MPS_CLIENT: "It uses the GPU through an MPS server, which the driver cannot freeze.",
    Kind.NOT_VISIBLE: (
        "NVML lists this pid, but it cannot be seen from here, or it has ended and a child that "
        f"it forked keeps the memory. {how_to_see_every_pid()}."
    ),
    Kind.NO_PROCESS: (
        "NVML names no process for this memory. It is the driver's own, "
        "a thaw's that is under way, or another container's."
    ),
}


class OtherOwner(Process, frozen=True):
    """It is sorted, filtered and added up like a process, but cannot be frozen."""

    kind: Kind = Kind.NO_PROCESS


def row_key(process: Process) -> Hashable:
    """A CUDA process can also hold memory for graphics, and then has two rows."""
    if not isinstance(process, OtherOwner):
        return process.id
    return process.kind, process.id


def is_remainder(process: Process) -> bool:
    return isinstance(process, OtherOwner) and process.kind is Kind.NO_PROCESS


def other_owners(snapshot: Snapshot, remainder_by_gpu: bool = False) -> list[OtherOwner]:
    in_rows = {(x.pid, x.gpu_uuid) for each in snapshot.processes for x in each.shares or ()}
    held: dict[tuple[Kind, int], list[Share]] = {}
    for gpu in snapshot.gpus:
        for kind, share in _shares(gpu):
            if (share.pid, gpu.uuid) not in in_rows:
                held.setdefault((kind, share.pid), []).append(share)
    known = {each.pid: each for each in snapshot.other_processes}
    for pid in snapshot.holder_names.keys() - known.keys():
        known[pid] = Process(ProcessId(pid, 0), UNKNOWN, snapshot.holder_names[pid])
    owners = [_owner(kind, pid, shares, known.get(pid)) for (kind, pid), shares in held.items()]
    rests = {
        gpu.index: Share(0, gpu.uuid, gpu.unlisted_bytes)
        for gpu in snapshot.gpus
        if gpu.unlisted_bytes >= MIB
    }
    if remainder_by_gpu:
        return owners + [_remainder(index, (share,)) for index, share in rests.items()]
    return owners + ([_remainder(0, tuple(rests.values()))] if rests else [])


def _shares(gpu: Gpu) -> Iterator[tuple[Kind, Share]]:
    yield from ((Kind.NOT_VISIBLE, share) for share in gpu.shares or ())
    for share in gpu.other_shares:
        yield Kind.MPS_CLIENT if share.pid in gpu.mps_pids else Kind.GRAPHICS, share


def _owner(kind: Kind, pid: int, shares: list[Share], known: Process | None) -> OtherOwner:
    known = known or Process(ProcessId(pid, 0), UNKNOWN, UNKNOWN)
    return OtherOwner(**asdict(replace(known, shares=tuple(shares))), kind=kind)


def _remainder(number: int, shares: tuple[Share, ...]) -> OtherOwner:
    return OtherOwner(ProcessId(0, number), "", "the driver, or unknown", shares=shares)
