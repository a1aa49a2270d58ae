"""Checks for room on the GPU for a restore. Pure."""

from collections import Counter
from collections.abc import Iterable, Iterator

from ckpttui.control.checks import refuse, risky, warn
from ckpttui.control.checks.device_map import is_from_another_host
from ckpttui.model import Gpu, Process, Snapshot
from ckpttui.model.events import Check, Verdict
from ckpttui.model.gpu import ComputeMode
from ckpttui.room import account, obstacles
from ckpttui.support.text import MIB, size

GPU_ROOM = "gpu-room"
_RETURN, ROOM_TO_CHECKPOINT = "way-back", "checkpoint-room"
_WORTH_NAMING = 16 * MIB


def gpus_filled_by(
    members: Iterable[Process], snapshot: Snapshot, pairs: dict[str, str]
) -> set[str]:
    return {pairs.get(gpu.uuid, gpu.uuid) for each in members for gpu in snapshot.gpus_of(each)}


def on_gpus(
    returning: list[Process], leaving: list[Process], snapshot: Snapshot, pairs: dict[str, str]
) -> Iterator[Check]:
    """Counts the memory of those `leaving` as free, since they are checkpointed first."""
    if returning and not snapshot.gpus:
        # With no driver on the host there is no GPU that could be full.
        verdict = risky if _may_have_gpus(snapshot) else warn
        yield verdict(GPU_ROOM, "Without NVML, room on the GPU cannot be checked", "Repair NVML")
        return
    needs: Counter[str] = Counter()
    arrivals: Counter[str] = Counter()
    for process in returning:
        if process.image_bytes and not process.parked:
            arrivals.update(_possible_destinations(process, snapshot, pairs))
        if process.image_bytes is None:
            unknown = f"The size of {process.pid}'s image is unknown"
            yield risky(GPU_ROOM, unknown, "Make sure that its GPU is empty", process.pid)
        elif process.parked:
            needs.update(account.needed([process], snapshot))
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
                needs[pairs.get(share.gpu_uuid, share.gpu_uuid)] += (
                    share.bytes or 0
                ) + account.THAW_MARGIN
    for uuid, need in needs.items():
        gpu = snapshot.gpu(uuid)
        if (
            gpu
            and need
            and (refusal := _no_context(gpu, arrivals[uuid], returning, leaving, snapshot))
        ):
            yield refusal
        else:
            yield _on_gpu(gpu, need, returning, leaving, snapshot)


def _no_context(
    gpu: Gpu, arrivals: int, returning: list[Process], leaving: list[Process], snapshot: Snapshot
) -> Check | None:
    """A restore also needs a context, and the compute mode may allow only one, or none."""
    mode = f"GPU {gpu.index} is in {gpu.compute_mode} compute mode"
    if gpu.compute_mode is ComputeMode.PROHIBITED:
        return refuse(GPU_ROOM, f"{mode}, so it takes no process", "See `nvidia-smi -c`")
    if gpu.compute_mode is not ComputeMode.EXCLUSIVE:
        return None
    if arrivals > 1:
        return refuse("compute-mode", f"{mode}, so it takes one process", "Thaw only one of them")
    if gpu.shares is None:
        return risky(GPU_ROOM, f"{mode}, and NVML does not say who has it", "See `nvidia-smi`")
    gone = {process.pid for process in leaving}
    holders = [share.pid for share in gpu.shares if share.pid not in gone]
    holders += [each.pid for each in _being_restored(gpu, returning, snapshot)]
    if not holders:
        return None
    taken = f"{mode}, and {holders[0]} has it. A restore would destroy the process"
    return refuse(GPU_ROOM, taken, f"Freeze {holders[0]}, swap, or use --wait")


def _being_restored(gpu: Gpu, returning: list[Process], snapshot: Snapshot) -> list[Process]:
    restoring = account.being_restored(snapshot, returning)
    return [each for each in restoring if gpu in snapshot.gpus_of(each)]


def for_checkpoint(leaving: list[Process], snapshot: Snapshot) -> Iterator[Check]:
    """The driver allocates a little GPU memory for a checkpoint, and fails without it."""
    for gpu in snapshot.gpus:
        users = (each for each in leaving if each.shares and gpu.uuid in each.gpu_uuids)
        if short := [each for each in users if account.lacks_checkpoint_room(each, gpu)]:
            need = max(account.checkpoint_bytes(each, gpu) for each in short)
            full = (
                f"GPU {gpu.index} has {size(gpu.free_bytes)} free, and the driver needs "
                f"{size(need)} there to make a checkpoint"
            )
            yield risky(ROOM_TO_CHECKPOINT, full, "Have any process on that GPU free some memory")


def for_return(leaving: list[Process], snapshot: Snapshot) -> Iterator[Check]:
    """Refuses a freeze if `on_gpus` would always refuse the thaw."""
    for process in leaving:
        pid, gpus = process.pid, snapshot.gpus_of(process)
        blind = [gpu for gpu in gpus if account.free_bytes(gpu, snapshot) is None]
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


def _on_gpu(
    gpu: Gpu | None, need: int, returning: list[Process], leaving: list[Process], snapshot: Snapshot
) -> Check:
    if gpu is None:
        missing = "The GPU that it was on is not among those that NVML shows"
        return risky(GPU_ROOM, missing, "See `nvidia-smi`, or name another with --device-map")
    if (free := account.free_bytes(gpu, snapshot)) is None:
        unknown = f"NVML cannot tell how much is free on GPU {gpu.index}"
        return risky(
            GPU_ROOM, unknown + (f" ({gpu.problem})" if gpu.problem else ""), "See `nvidia-smi`"
        )
    gone = {process.pid for process in leaving if process.shares is not None}
    others = _being_restored(gpu, returning, snapshot)
    promised = account.needed(others, snapshot).get(gpu.uuid, 0)
    free -= min(free, account.still_to_take(others, promised, gpu))
    hoped_for = 0
    if not gpu.unified:  # With unified memory, the image fills what a freeze frees.
        free += sum(each.bytes or 0 for each in gpu.shares or () if each.pid in gone)
        hoped_for = account.most_held(
            gpu, [each for each in leaving if each.gpu_bytes is None], snapshot
        )
    if free < need:
        free += hoped_for
    else:
        hoped_for = 0
    estimated = any(process.image_is_estimate for process in returning)
    parked = all(each.parked for each in returning)
    figures = (
        f"GPU {gpu.index} {'will have' if leaving else 'has'} {'at most ' if hoped_for else ''}"
        f"{size(free)} {'of host memory ' if gpu.unified else ''}free; "
        f"the {'thaw' if parked else 'restore'} needs "
        f"{size(need)}{' (an estimate from the image)' if estimated else ''}"
    )
    if free >= need and hoped_for:
        unsure = f"{figures}. NVML does not say how much the freeze will free"
        return warn(GPU_ROOM, unsure, "If it is too little, the swap is undone")
    if free >= need:
        return Check(GPU_ROOM, Verdict.PASS, figures)
    holders = ", ".join(_holders(gpu, gone, others, snapshot))
    danger = "" if parked else ", and would destroy the process"
    message = figures + danger + (f". {holders}" if holders else "")
    remedy = f"Free {size(need - free)} more, swap, or use --wait"
    if any(len(snapshot.gpus_of(each)) > 1 and not each.gpu_uuids for each in returning):
        remedy += ". Nothing records which GPU it was on, so each must have room"
    return risky(GPU_ROOM, message, remedy)


def _holders(
    gpu: Gpu, gone: set[int], restoring: list[Process], snapshot: Snapshot
) -> Iterator[str]:
    named, rest = obstacles.largest_holders(gpu, gone)
    for share in named:
        yield f"{obstacles.holder_label(share.pid, snapshot)} holds {size(share.bytes)}"
    if rest:
        yield f"{len(rest)} more hold {size(sum(share.bytes or 0 for share in rest))}"
    yield from (f"{each.label} is being restored" for each in restoring)
    if gpu.unlisted_bytes >= _WORTH_NAMING:
        yield f"NVML names no holder for {size(gpu.unlisted_bytes)}"
