"""Is there room: on the GPU for a restore, in host memory for an image? Pure."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from ckpttui.control.checks import risky, warn
from ckpttui.control.device_map import is_from_another_host
from ckpttui.model import Gpu, Process, Share, Snapshot, Step
from ckpttui.model.events import Check, Verdict
from ckpttui.support.text import MIB, clip, size

GPU_ROOM, HOST_ROOM = "gpu-room", "host-room"
_RETURN = "way-back"
# A restore succeeded with 6 MiB more than the footprint free, and failed with 2 MiB less.
GPU_MARGIN = 8 * MIB
# The image is 9 MiB larger than the footprint.
IMAGE_OVERHEAD = 16 * MIB
IN_FLIGHT = 256 * MIB  # the most of an image that is in memory on its way to a file
_PAGE_TABLE_SHARE = 1 / 512
_HOST_RESERVE = 256 * MIB
_HOLDERS_NAMED = 3
# A freeze leaves `_HOST_RESERVE` free. The thaw asks for less, so that it passes afterwards.
_UNIFIED_RESERVE = _HOST_RESERVE // 2
_WORTH_NAMING = 16 * MIB


def on_gpus(
    returning: list[Process], leaving: list[Process], snapshot: Snapshot, pairs: dict[str, str]
) -> Iterator[Check]:
    """Those `leaving` will have left by the time those `returning` come."""
    if returning and not snapshot.gpus:
        # With no driver on the host there is no GPU that could be full.
        verdict = risky if _may_have_gpus(snapshot) else warn
        yield verdict(GPU_ROOM, "Without NVML, room on the GPU cannot be checked", "Repair NVML")
        return
    needs: Counter[str] = Counter()
    for process in returning:
        if process.image_bytes is None:
            unknown = f"The size of {process.pid}'s image is unknown"
            yield risky(GPU_ROOM, unknown, "Make sure that its GPU is empty", process.pid)
        elif process.image_is_estimate:
            # An image is larger than its footprint, so it needs no margin.
            for uuid in _possible_destinations(process, snapshot, pairs):
                needs[uuid] += process.image_bytes
            if process.visible_gpus and not is_from_another_host(pairs, snapshot):
                where = _indexes(snapshot.gpus_of(process))
                guess = f"Going by its environment, {process.pid} was on GPU {where}"
                caveat = "If it changed CUDA_VISIBLE_DEVICES itself, make sure of the room"
                yield warn(GPU_ROOM, guess, caveat, process.pid)
        else:
            for share in process.image.footprint:
                needs[pairs.get(share.gpu_uuid, share.gpu_uuid)] += (share.bytes or 0) + GPU_MARGIN
    for uuid, need in needs.items():
        yield _on_gpu(snapshot.gpu(uuid), need, returning, leaving, snapshot)


def for_return(leaving: list[Process], snapshot: Snapshot) -> Iterator[Check]:
    """Nothing is frozen that `on_gpus` could never let back."""
    for process in leaving:
        pid, gpus = process.pid, snapshot.gpus_of(process)
        blind = [gpu for gpu in gpus if _free_bytes(gpu, snapshot) is None]
        unified = [gpu for gpu in gpus if gpu.unified]
        if blind or (not gpus and _may_have_gpus(snapshot)):
            where = f"GPU {_indexes(blind)}" if blind else "the GPU"
            unknown = f"NVML cannot tell how much is free on {where}, so a thaw would be refused"
            yield risky(_RETURN, unknown, "See `nvidia-smi`", pid)
        elif unified and process.gpu_bytes is None:
            unknown = f"NVML does not say how much {pid} holds of the memory that its GPU shares"
            remedy = "Make sure that the host has room for it twice"
            yield risky(_RETURN, f"{unknown} with the host", remedy, pid)
        elif unified:
            shared = f"GPU {_indexes(unified)} uses the host's memory, so a freeze frees none"
            yield warn(_RETURN, shared, f"A thaw will need {size(process.gpu_bytes)} of it", pid)
        elif process.shares is None and len(gpus) > 1:
            unplaced = f"NVML does not say which GPU {pid} is on"
            yield warn(_RETURN, unplaced, f"A thaw will need room on GPU {_indexes(gpus)}", pid)
        elif process.shares and (silent := [gpu for gpu in snapshot.gpus if gpu.shares is None]):
            partial = f"NVML does not say whether {pid} also uses GPU {_indexes(silent)}"
            yield warn(_RETURN, partial, "A thaw will not check for room there", pid)


def _may_have_gpus(snapshot: Snapshot) -> bool:
    return bool(snapshot.driver_version or snapshot.nvml_failed)


def _indexes(gpus: Iterable[Gpu]) -> str:
    return ", ".join(str(gpu.index) for gpu in gpus)


def _possible_destinations(
    process: Process, snapshot: Snapshot, pairs: dict[str, str]
) -> list[str]:
    if is_from_another_host(pairs, snapshot) and not process.gpu_uuids:
        return list(pairs.values())  # the driver rejects a map that leaves one of its GPUs out
    return [pairs.get(gpu.uuid, gpu.uuid) for gpu in snapshot.gpus_of(process)]


def _free_bytes(gpu: Gpu, snapshot: Snapshot) -> int | None:
    if gpu.unified and snapshot.memory_available_bytes is not None:
        return max(0, snapshot.memory_available_bytes - _UNIFIED_RESERVE)
    return gpu.free_bytes


def _most_held(gpu: Gpu, unmatched: list[Process], snapshot: Snapshot) -> int:
    """The most that processes whose pids NVML does not know can hold on this GPU."""
    count = sum(gpu in snapshot.gpus_of(process) for process in unmatched)
    matched = {process.pid for process in snapshot.processes if process.shares}
    sizes = [share.bytes or 0 for share in gpu.shares or () if share.pid not in matched]
    return sum(sorted(sizes)[-count:]) + gpu.unlisted_bytes if count else 0


def _on_gpu(
    gpu: Gpu | None, need: int, returning: list[Process], leaving: list[Process], snapshot: Snapshot
) -> Check:
    if gpu is None:
        missing = "The GPU that it was on is not among those that NVML shows"
        return risky(GPU_ROOM, missing, "See `nvidia-smi`, or name another with --device-map")
    if (free := _free_bytes(gpu, snapshot)) is None:
        unknown = f"NVML cannot tell how much is free on GPU {gpu.index}"
        return risky(
            GPU_ROOM, unknown + f" ({gpu.problem})" * bool(gpu.problem), "See `nvidia-smi`"
        )
    gone = {process.pid for process in leaving if process.shares is not None}
    hoped_for = 0
    if not gpu.unified:  # there an image takes up what the freeze gives back
        free += sum(each.bytes or 0 for each in gpu.shares or () if each.pid in gone)
        hoped_for = _most_held(gpu, [each for each in leaving if each.gpu_bytes is None], snapshot)
    if free < need:
        free += hoped_for
    else:
        hoped_for = 0
    estimated = any(process.image_is_estimate for process in returning)
    figures = (
        f"GPU {gpu.index} {'will have' if leaving else 'has'} {'at most ' * bool(hoped_for)}"
        f"{size(free)} {'of host memory ' * gpu.unified}free; the restore needs "
        f"{size(need)}{' (an estimate from the image)' if estimated else ''}"
    )
    if free >= need and hoped_for:
        unsure = f"{figures}. NVML does not say how much the freeze will free"
        return warn(GPU_ROOM, unsure, "If it is too little, the swap is undone")
    if free >= need:
        return Check(GPU_ROOM, Verdict.PASS, figures)
    holders = ", ".join(_holders(gpu, gone, snapshot))
    message = f"{figures}, and would destroy the process" + (f". {holders}" if holders else "")
    remedy = f"Free {size(need - free)} more, swap, or use --wait"
    if any(len(snapshot.gpus_of(each)) > 1 and not each.gpu_uuids for each in returning):
        remedy += ". Nothing records which GPU it was on, so each must have room"
    return risky(GPU_ROOM, message, remedy)


def _holders(gpu: Gpu, gone: set[int], snapshot: Snapshot) -> Iterator[str]:
    def label(share: Share) -> str:
        if (process := snapshot.process(share.pid)) and process.shares:
            return process.label
        name = snapshot.holder_names.get(share.pid)
        return f"{share.pid} ({clip(name, 30)})" if name else str(share.pid)

    staying = [share for share in (*(gpu.shares or ()), *gpu.other_shares) if share.pid not in gone]
    staying.sort(key=lambda share: -(share.bytes or 0))
    yield from (f"{label(share)} holds {size(share.bytes)}" for share in staying[:_HOLDERS_NAMED])
    if rest := staying[_HOLDERS_NAMED:]:
        yield f"{len(rest)} more hold {size(sum(share.bytes or 0 for share in rest))}"
    # NVML leaves a process out during its whole restore.
    for process in snapshot.processes:
        if process.step is Step.RESTORE and gpu in snapshot.gpus_of(process):
            yield f"{process.label} is being restored"
    if gpu.unlisted_bytes >= _WORTH_NAMING:
        yield f"NVML names no holder for {size(gpu.unlisted_bytes)}"


def most_image_bytes(process: Process, snapshot: Snapshot) -> int:
    known = process.image_bytes
    most = sum(_most_held(gpu, [process], snapshot) for gpu in snapshot.gpus)
    return (most if known is None else known) + IMAGE_OVERHEAD


def host_room(process: Process, snapshot: Snapshot) -> int:
    """What its tightest limit leaves for its image."""
    limits = process.traits.limits if process.traits else ()
    available = (snapshot.memory_available_bytes or 0) - _HOST_RESERVE
    return max(0, min([available, *(limit.room_bytes for limit in limits)]))


def in_host_memory(
    leaving: list[Process], snapshot: Snapshot, with_file: Collection[int] = ()
) -> Iterator[Check]:
    """Each image counts in full, zeros included, unless its pid is among those `with_file`."""
    if not leaving:
        return
    total = 0
    needs: Counter[str] = Counter()
    rooms: dict[str, int] = {}
    soft = set()
    unmatched = [process for process in leaving if process.gpu_bytes is None]
    unclaimed = sum(_most_held(gpu, unmatched, snapshot) for gpu in snapshot.gpus)
    for process in leaving:
        footprint = process.gpu_bytes
        if footprint is None:
            most = sum(_most_held(gpu, [process], snapshot) for gpu in snapshot.gpus)
            footprint = min(most, unclaimed)
            unclaimed -= footprint
            unknown = f"NVML does not say how much GPU memory {process.pid} holds"
            assumed = f"Assuming the most that it can be, {size(footprint)}" if footprint else None
            yield warn(HOST_ROOM, unknown, assumed, process.pid)
        if process.traits and process.traits.limits_hidden:
            hidden = f"Not all of {process.pid}'s cgroups can be seen, so a limit may be missed"
            yield warn("cgroup", hidden, "In a container, use --cgroupns=host", process.pid)
        image = int((footprint + IMAGE_OVERHEAD) * (1 + _PAGE_TABLE_SHARE))
        need = max(0, image - process.helper.spare_bytes)
        resident = min(need, IN_FLIGHT) if process.pid in with_file else need
        total += resident
        for limit in process.traits.limits if process.traits else ():
            # An image takes its addresses wherever its bytes are.
            needs[limit.name] += need if limit.name.startswith("RLIMIT_AS") else resident
            rooms[limit.name] = limit.room_bytes
            if limit.soft:
                soft.add(limit.name)
    if snapshot.memory_available_bytes is None:
        yield risky(HOST_ROOM, "Could not read how much host memory is available", "Try again")
    else:
        needs["Host memory"] = total
        rooms["Host memory"] = max(0, snapshot.memory_available_bytes - _HOST_RESERVE)
    spare = sum(
        process.helper.spare_bytes for process in snapshot.processes if process not in leaving
    )
    remedy = "Free memory, raise the limit, or use --disk"
    if spare:
        remedy += f". `ckpttui release` can free {size(spare)} of prepared images"

    def figures(name: str) -> str:
        return f"{name} has room for {size(rooms[name])}; the image needs {size(needs[name])}"

    short = [name for name in rooms if rooms[name] < needs[name]]
    for name in short:
        if name in soft:
            yield warn(HOST_ROOM, figures(name), "Beyond it the kernel slows the process down")
        else:
            yield risky(HOST_ROOM, figures(name), remedy)
    if rooms and not short:
        tightest = min(rooms, key=lambda name: rooms[name] - needs[name])
        yield Check(HOST_ROOM, Verdict.PASS, figures(tightest))
