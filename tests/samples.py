"""Made-up snapshots, for the code that is a pure function of one."""

from msgspec.structs import replace

from ckpttui.demo.fleet import simulated_gpu
from ckpttui.model import Process, ProcessId, ServiceThread, Share, Snapshot, State, Traits
from ckpttui.text import GIB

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
        nvidia_fds=0 if frozen else 23,
        nvidia_vmas=0 if frozen else 31,
        rss_anon_bytes=GIB + int(gib * GIB) * frozen,
        shares=() if frozen else held,
        footprint=held if frozen else (),
        guarded=frozen,
        waiting=False,
        traits=Traits(),
    )
    return replace(usual, **changes)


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
