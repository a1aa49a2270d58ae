"""Completes and validates a device map: the driver wants every GPU listed, once on each side."""

import re

from ckpttui.control.checks import refuse, warn
from ckpttui.model import Gpu, Snapshot, driver_branch
from ckpttui.model.events import Check, Verdict

_NAME = "device-map"
_FIRST_DRIVER = 580
_WHOLE_UUID = re.compile(r"(?:gpu-)?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")
# NVIDIA gives the boards that carry one chip neighbouring PCI device ids.
_IDS_PER_CHIP = 0x80


def compatible(gpu: Gpu, other: Gpu) -> bool:
    """Whether a process can move between these GPUs. Names count only if ids are missing."""
    one, two = gpu.chip, other.chip
    facts = ((one.architecture, two.architecture), (one.compute_capability, two.compute_capability))
    if other.mig or not other.identified or any(a and b and a != b for a, b in facts):
        return False
    if one.pci_device_id and two.pci_device_id:
        return one.pci_device_id // _IDS_PER_CHIP == two.pci_device_id // _IDS_PER_CHIP
    return gpu.name == other.name


def is_from_another_host(pairs: dict[str, str], snapshot: Snapshot) -> bool:
    return any(snapshot.gpu(old) is None for old in pairs)


def complete_map(
    asked: tuple[tuple[str, str], ...], snapshot: Snapshot
) -> tuple[dict[str, str], Check]:
    """Maps old UUIDs to new ones. The map is empty if the returned check refuses."""
    branch = driver_branch(snapshot.driver_version)
    if branch and branch < _FIRST_DRIVER:
        return {}, refuse(_NAME, f"A device map needs driver {_FIRST_DRIVER}", "Thaw without one")
    pairs: dict[str, str] = {}
    moves, doubts = [], []
    for old_name, new_name in asked:
        old, new = _find(old_name, snapshot.gpus), _find(new_name, snapshot.gpus)
        old_uuid = old.uuid if old else _whole_uuid(old_name)
        if old_uuid is None or new is None:
            unknown = f"{new_name if old_uuid else old_name!r} does not name exactly one GPU"
            remedy = "Use an index or a UUID from `ckpttui list`, or another host's whole UUID"
            return {}, refuse(_NAME, unknown, remedy)
        if old_uuid in pairs or new.uuid in pairs.values():
            return {}, refuse(_NAME, "The map names a GPU twice on one side", "Name each once")
        if refusal := _check_pair(old, new):
            return {}, refusal
        if old is None:
            doubts.append(f"{old_uuid} is not on this host, so its chip cannot be compared")
        elif old.chip != new.chip:
            doubts.append(f"GPU {old.index} and GPU {new.index} are different boards")
        pairs[old_uuid] = new.uuid
        moves.append(f"{old.index if old else old_uuid} → {new.index}")
    # Which other GPUs the old host had cannot be known, so such a map goes to the driver as it is.
    if not is_from_another_host(pairs, snapshot):
        pairs = _with_the_rest(pairs, [gpu.uuid for gpu in snapshot.gpus if gpu.identified])
        unnamed = (gpu for gpu in snapshot.gpus if not gpu.identified)
        doubts += [f"GPU {gpu.index} is left out, as NVML gives no UUID for it" for gpu in unnamed]
    summary = f"GPU {', '.join(moves)}"
    if doubts:
        return pairs, warn(_NAME, ". ".join([summary, *doubts]), "The driver may reject the map")
    return pairs, Check(_NAME, Verdict.PASS, summary)


def _check_pair(old: Gpu | None, new: Gpu) -> Check | None:
    for gpu in filter(None, (old, new)):
        if not gpu.identified:
            cause = gpu.problem or "NVML gives no UUID for it"
            return refuse(_NAME, f"GPU {gpu.index} cannot be mapped: {cause}", "See `nvidia-smi`")
    if new.mig:
        return refuse(_NAME, f"GPU {new.index} is in MIG mode", "Choose a GPU without MIG")
    if old and not compatible(old, new):
        unlike = f"GPU {old.index} ({old.name}) and GPU {new.index} ({new.name}) differ"
        return refuse(_NAME, unlike, "Choose a GPU with the same chip")
    return None


def _with_the_rest(pairs: dict[str, str], uuids: list[str]) -> dict[str, str]:
    """Completes the map: with 0=1 and 1=2 it adds 2=0. GPUs that it omits map to themselves."""
    sources = {new: old for old, new in pairs.items()}
    whole = dict(pairs)
    for uuid in uuids:
        if uuid not in pairs:
            start = uuid
            while start in sources:
                start = sources[start]
            whole[uuid] = start
    return whole


def _whole_uuid(name: str) -> str | None:
    match = _WHOLE_UUID.fullmatch(name.lower())
    return f"GPU-{match[1]}" if match else None


def _find(name: str, gpus: tuple[Gpu, ...]) -> Gpu | None:
    if name.isdecimal() and len(name) < 4:
        return next((gpu for gpu in gpus if gpu.index == int(name)), None)
    prefix = "gpu-" + name.lower().removeprefix("gpu-")
    matches = [gpu for gpu in gpus if gpu.uuid.lower().startswith(prefix)]
    return matches[0] if len(matches) == 1 else None
