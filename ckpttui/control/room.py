"""Is there room: on the GPU for a restore, in host memory for an image? Pure."""

from collections import Counter
from collections.abc import Iterator

from ckpttui.control.checks import risky, warn
from ckpttui.events import Check, Verdict
from ckpttui.model import Gpu, Process, Snapshot
from ckpttui.text import MIB, size

GPU_ROOM, HOST_ROOM = "gpu-room", "host-room"
# A restore succeeded with 6 MiB more than the footprint free, and failed with 2 MiB less.
_GPU_MARGIN = 8 * MIB
# The image is 9 MiB larger than the footprint.
IMAGE_OVERHEAD = 16 * MIB
_PAGE_TABLE_SHARE = 1 / 512
_HOST_RESERVE = 256 * MIB
_HOLDERS_NAMED = 3


def on_gpus(
    returning: list[Process], leaving: list[Process], snapshot: Snapshot, pairs: dict[str, str]
) -> Iterator[Check]:
    """Those `leaving` will have left by the time those `returning` come."""
    if returning and not snapshot.gpus:
        # With no driver on the host there is no GPU that could be full.
        verdict = risky if snapshot.driver_version else warn
        yield verdict(GPU_ROOM, "Without NVML, room on the GPU cannot be checked", "Repair NVML")
        return
    needs: Counter[str] = Counter()
    for process in returning:
        if process.image_bytes is None:
            unknown = f"The size of {process.pid}'s image is unknown"
            yield risky(GPU_ROOM, unknown, "Make sure that its GPU is empty", process.pid)
        elif process.image_is_estimate:
            # An image is larger than its footprint, so it needs no margin.
            for gpu in snapshot.gpus_of(process):
                needs[pairs.get(gpu.uuid, gpu.uuid)] += process.image_bytes
        else:
            for share in process.footprint:
                needs[pairs.get(share.gpu_uuid, share.gpu_uuid)] += (share.bytes or 0) + _GPU_MARGIN
    for uuid, need in needs.items():
        yield _on_gpu(snapshot.gpu(uuid), need, returning, leaving, snapshot)


def _on_gpu(
    gpu: Gpu | None, need: int, returning: list[Process], leaving: list[Process], snapshot: Snapshot
) -> Check:
    if gpu is None or gpu.free_bytes is None:
        name = f"GPU {gpu.index}" if gpu else "its GPU"
        return risky(GPU_ROOM, f"NVML cannot tell how much is free on {name}", "See `nvidia-smi`")
    gone = {process.pid for process in leaving}
    free = gpu.free_bytes + sum(each.bytes or 0 for each in gpu.shares or () if each.pid in gone)
    estimated = any(process.image_is_estimate for process in returning)
    figures = (
        f"GPU {gpu.index} {'will have' if gone else 'has'} {size(free)} free; the restore needs "
        f"{size(need)}{' (an estimate from the image)' if estimated else ''}"
    )
    if free >= need:
        return Check(GPU_ROOM, Verdict.PASS, figures)
    staying = [share for share in gpu.shares or () if share.pid not in gone]
    staying.sort(key=lambda share: -(share.bytes or 0))
    holders = ", ".join(
        f"{holder.label if (holder := snapshot.process(share.pid)) else share.pid} holds "
        f"{size(share.bytes)}"
        for share in staying[:_HOLDERS_NAMED]
    )
    message = f"{figures}, and would destroy the process" + (f". {holders}" if holders else "")
    remedy = f"Free {size(need - free)} more, swap, or use --wait"
    if len(snapshot.gpus) > 1 and not all(process.gpu_uuids for process in returning):
        remedy += ". Nothing records which GPU it was on, so each must have room"
    return risky(GPU_ROOM, message, remedy)


def in_host_memory(leaving: list[Process], snapshot: Snapshot) -> Iterator[Check]:
    if not leaving:
        return
    total = 0
    needs: Counter[str] = Counter()
    rooms: dict[str, int] = {}
    for process in leaving:
        footprint = process.gpu_bytes
        if footprint is None:
            footprint = sum(gpu.used_bytes or 0 for gpu in snapshot.gpus_of(process))
            unknown = f"NVML does not say how much GPU memory {process.pid} holds"
            assumed = f"Assuming all that is in use, {size(footprint)}" if footprint else None
            yield warn(HOST_ROOM, unknown, assumed, process.pid)
        image = int((footprint + IMAGE_OVERHEAD) * (1 + _PAGE_TABLE_SHARE))
        need = max(0, image - process.spare_bytes)
        total += need
        for limit in process.traits.limits if process.traits else ():
            needs[limit.name] += need
            rooms[limit.name] = limit.room_bytes
    if snapshot.memory_available_bytes is not None:
        needs["Host memory"] = total
        rooms["Host memory"] = max(0, snapshot.memory_available_bytes - _HOST_RESERVE)
    spare = sum(process.spare_bytes for process in snapshot.processes if process not in leaving)
    remedy = "Free memory or raise the limit"
    if spare:
        remedy += f". `ckpttui release` can free {size(spare)} of prepared images"

    def figures(name: str) -> str:
        return f"{name} has room for {size(rooms[name])}; the image needs {size(needs[name])}"

    short = [name for name in rooms if rooms[name] < needs[name]]
    for name in short:
        yield risky(HOST_ROOM, figures(name), remedy)
    if rooms and not short:
        tightest = min(rooms, key=lambda name: rooms[name] - needs[name])
        yield Check(HOST_ROOM, Verdict.PASS, figures(tightest))
