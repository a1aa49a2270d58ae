"""Made-up snapshots, for the code that is a pure function of one."""

from msgspec.structs import replace

from ckpttui.demo.fleet import simulated_gpu
from ckpttui.model import (
    HelperState,
    ImagePlace,
    Process,
    ProcessId,
    ServiceThread,
    Share,
    Snapshot,
    State,
    Traits,
    Usage,
)
from ckpttui.model.parking import Parking
from ckpttui.support.text import GIB

GROUPS = ("usage", "helper", "ledger", "image", "activity")
NOW = 1_800_000_000.0


def gpu(index=0, **changes):
    return replace(simulated_gpu(index, 80 * GIB, 16), **{"link_generation": 5} | changes)


def process(pid, state=State.RUNNING, gib=1, index=0, **changes):
    held, frozen = (Share(pid, gpu(index).uuid, int(gib * GIB)),), state is State.CHECKPOINTED
    usual = Process(
        ProcessId(pid, 1000),
        user="ml",
        command="python train.py",
        state=state,
        service=ServiceThread(pid + 7, "cuda00001400006"),
        shares=() if frozen else held,
        waiting=False,
        usage=Usage(0 if frozen else 23, 0 if frozen else 31, GIB + int(gib * GIB) * frozen),
        helper=HelperState(guarded=frozen),
        image=ImagePlace(held if frozen else ()),
        traits=Traits(libcuda_branch=580),
    )
    return changed(usual, **changes)


def changed(process, **changes):
    """Each change goes to whichever of the process's groups has a field of that name."""
    for name, value in changes.items():
        groups = [each for each in GROUPS if name in getattr(process, each).__struct_fields__]
        if groups:
            name, value = groups[0], replace(getattr(process, groups[0]), **{name: value})
        process = replace(process, **{name: value})
    return process


def snapshot(*processes, gpus=None, **changes):
    def filled(card):
        shares = tuple(
            x for each in processes for x in each.shares or () if x.gpu_uuid == card.uuid
        )
        used = sum(share.bytes for share in shares)
        return replace(card, shares=shares, used_bytes=used, free_bytes=card.total_bytes - used)

    usual = Snapshot(
        NOW,
        "gpu-07",
        driver_version="580.178.04",
        simulated=True,
        memory_total_bytes=512 * GIB,
        memory_available_bytes=400 * GIB,
        thp="madvise",
        gpus=tuple(map(filled, (gpu(),) if gpus is None else gpus)),
        processes=processes,
    )
    return replace(usual, **changes)


def parkable(pid, gib, parked_gib=0, context_gib=0.5, copy_gib=0, **changes):
    """It takes `gib` when it runs, of which it has given `parked_gib` back."""
    sizes = (parked_gib, gib - context_gib - parked_gib, copy_gib)
    parking = Parking(*(int(each * GIB) for each in sizes), is_proven=True, has_slices=True)
    parking = replace(parking, unwritten_bytes=parking.copy_bytes if parked_gib else 0)
    state = State.PARKED if parked_gib else State.RUNNING
    return process(pid, state, gib - parked_gib, **{"guarded": True, "parking": parking} | changes)
