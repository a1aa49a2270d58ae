"""Completes and validates a device map: the driver wants every GPU listed, once on each side."""

from ckpttui.control.checks import refuse
from ckpttui.events import Check, Verdict
from ckpttui.model import Gpu, Snapshot, driver_branch

_NAME = "device-map"
_FIRST_DRIVER = 580


def compatible(gpu: Gpu, other: Gpu) -> bool:
    return gpu.name == other.name and not other.mig


def complete_map(
    asked: tuple[tuple[str, str], ...], snapshot: Snapshot
) -> tuple[dict[str, str], Check]:
    """Old UUID to new UUID; empty if the check refuses."""
    branch = driver_branch(snapshot.driver_version)
    if branch and branch < _FIRST_DRIVER:
        return {}, refuse(_NAME, f"A device map needs driver {_FIRST_DRIVER}", "Thaw without one")
    pairs: dict[str, str] = {}
    moves = []
    for names in asked:
        old, new = (_find(name, snapshot.gpus) for name in names)
        if old is None or new is None:
            unknown = f"{names[old is not None]!r} does not name exactly one GPU"
            return {}, refuse(_NAME, unknown, "Use an index or a UUID from `ckpttui list`")
        if old.uuid in pairs or new.uuid in pairs.values():
            return {}, refuse(_NAME, "The map names a GPU twice on one side", "Name each once")
        if not compatible(old, new):
            unlike = f"GPU {old.index} ({old.name}) and GPU {new.index} ({new.name}) differ"
            return {}, refuse(_NAME, unlike, "Choose a GPU of the same model, without MIG")
        pairs[old.uuid] = new.uuid
        moves.append(f"{old.index} → {new.index}")
    # Each chain is closed into a ring, which keeps to one model. The rest stay in place.
    sources = {new: old for old, new in pairs.items()}
    for gpu in snapshot.gpus:
        if gpu.uuid not in pairs:
            start = gpu.uuid
            while start in sources:
                start = sources[start]
            pairs[gpu.uuid] = start
    return pairs, Check(_NAME, Verdict.PASS, f"GPU {', '.join(moves)}")


def _find(name: str, gpus: tuple[Gpu, ...]) -> Gpu | None:
    if name.isdecimal() and len(name) < 4:
        return next((gpu for gpu in gpus if gpu.index == int(name)), None)
    prefix = "gpu-" + name.lower().removeprefix("gpu-")
    matches = [gpu for gpu in gpus if gpu.uuid.lower().startswith(prefix)]
    return matches[0] if len(matches) == 1 else None
