"""Checks for whatever could lose a process, other than a lack of room. Pure."""

from collections.abc import Iterator

from ckpttui.control.checks import BUSY, STOPPED, TRACED, refuse, risky, warn
from ckpttui.model import LADDER, Alarm, Process, Snapshot, State, Traits, driver_branch
from ckpttui.model.events import Check, Request, Verdict
from ckpttui.support.text import ongoing

_FIRST_DRIVER = {"x86_64": 570, "aarch64": 595}


def reachable(process: Process, request: Request) -> Iterator[Check]:
    """Checks that the process's service thread can take this request now."""
    pid, traits, record = process.pid, process.traits or Traits(), process.ledger.record
    step = request.goal.step
    if process.ledger.in_transition and record:
        doing = f"{record.operator} is running a {record.goal} on {pid}"
        yield refuse(BUSY, doing, "Try again when that is over", pid)
    elif traits.cgroup_frozen:
        yield refuse(STOPPED, f"{pid} is in a frozen cgroup", "Unpause it or its container", pid)
    elif traits.tracer_pid and not request.allow_traced:
        tracer = f"{pid} is being traced by {traits.tracer_pid}"
        yield refuse(TRACED, tracer, "Detach the debugger first", pid)
    elif process.is_stopped:
        yield refuse(STOPPED, f"{pid} is stopped", f"Continue it: kill -CONT {pid}", pid)
    elif process.service and process.service.busy:
        yield refuse(BUSY, f"{pid} is in the middle of a step", "Try again when that is over", pid)
    elif process.state is None:
        yield refuse("state", f"The state of {pid} is unknown: {process.problem}", None, pid)
    elif process.state is State.FAILED:
        yield refuse("state", f"The driver reports {pid} as failed", "It must be restarted", pid)
    elif process.state not in (*LADDER, State.PARKED):
        copying = f"{pid} is {process.state}: another program is copying its GPU memory"
        yield refuse(BUSY, copying, "Try again when that is over", pid)
    elif step and process.state.of_driver is not step.before:
        problem = f"{pid} is {process.state}, and {ongoing(step)} needs it {step.before}"
        yield refuse("state", problem, "Freeze and thaw work from any state", pid)
    elif process.alarm is Alarm.STRANDED:
        stranded = f"{pid} is stranded: an earlier restore failed half-way"
        yield warn("state", stranded, "The driver is unlikely to restore it", pid)


def driver_refusal(snapshot: Snapshot) -> Check | None:
    first, branch = _FIRST_DRIVER.get(snapshot.machine), driver_branch(snapshot.driver_version)
    if first is None:
        return refuse("driver", f"The driver cannot checkpoint on {snapshot.machine}", None)
    if branch and branch < first:
        old = f"Driver {snapshot.driver_version} cannot checkpoint on {snapshot.machine}"
        return refuse("driver", old, f"Upgrade to {first} or later")
    return None


def supported(snapshot: Snapshot, pausing: list[Process]) -> Iterator[Check]:
    """Checks the driver and the GPUs for a freeze. These checks never hold up a thaw."""
    if not pausing:
        return
    if refusal := driver_refusal(snapshot):
        yield refusal
    gpus = {gpu.uuid: gpu for each in pausing for gpu in snapshot.gpus_of(each)}
    used = {uuid for each in pausing for uuid in each.gpu_uuids}
    unplaced = any(each.shares is None for each in pausing)
    for gpu in (gpu for gpu in gpus.values() if gpu.uuid in used or unplaced):
        if gpu.mig:
            yield refuse("mig", f"GPU {gpu.index} is in MIG mode, which cannot checkpoint", None)
        if gpu.persistent is False:
            off = f"Persistence mode is off on GPU {gpu.index}, and a restore may need it"
            yield warn("persistence", off, f"Run: sudo nvidia-smi -i {gpu.index} -pm 1")
    for process in pausing:
        client = any(process.pid in gpu.mps_pids for gpu in snapshot.gpus)
        if client or "nvidia-cuda-mps-server" in process.command.partition(" ")[0]:
            under_mps = f"{process.pid} runs under MPS, which cannot checkpoint"
            yield refuse("mps", under_mps, "Start it without MPS", process.pid)


def restorable(process: Process, snapshot: Snapshot) -> Iterator[Check]:
    """Checks that the process could be restored after a checkpoint."""
    pid, found = process.pid, []
    peers = [
        str(other.pid)
        for other in snapshot.processes
        if other.pid != pid and other.usage.ipc_files & process.usage.ipc_files
    ]
    if peers:
        # Driver 610 can restore this, but only inside a job that ckpttui cannot recognise.
        shared = f"{pid} shares GPU memory with {', '.join(peers)}, and would not be restored"
        found.append(risky("ipc", shared, "Make them drop the shared tensors first", pid))
    elif process.usage.ipc_files:
        exported = f"{pid} has a CUDA IPC handle that no visible process shares"
        found.append(warn("ipc", exported, "That is harmless unless a hidden one does", pid))
    if process.usage.uses_nccl and _has_nccl_peers(process, snapshot):
        nccl = f"{pid} uses NCCL across processes or GPUs, which often fails to restore"
        found.append(risky("nccl", nccl, "Destroy its process group first", pid))
    fine = f"{pid} shows no shared GPU memory or multi-GPU NCCL"
    yield from found or [Check("restorable", Verdict.PASS, fine, pid=pid)]


def _has_nccl_peers(process: Process, snapshot: Snapshot) -> bool:
    """Even one rank has NCCL's threads. Two ranks cannot be on the same GPU."""
    world_size = process.traits.world_size if process.traits else None
    parking = process.helper.parking
    if len(process.gpu_uuids) > 1 or (world_size or 0) > 1 or (parking and parking.has_shared):
        return True
    family = {process.pid, *process.ancestors[:1]}
    return world_size is None and any(
        other.pid != process.pid
        and other.usage.uses_nccl
        and family & {other.pid, *other.ancestors[:1]}
        and len({*snapshot.gpus_of(process), *snapshot.gpus_of(other)}) != 1
        for other in snapshot.processes
    )


def whole_tree(
    pausing: list[Process], members: tuple[Process, ...], snapshot: Snapshot
) -> Iterator[Check]:
    included = {member.pid for member in members}
    for process in pausing:
        relatives = [
            str(other.pid)
            for other in snapshot.processes
            if other.pid not in included
            and other.gpu_bytes != 0
            and (other.pid in process.ancestors or process.pid in other.ancestors)
        ]
        if relatives:
            part = f"{process.pid} is in a tree with {', '.join(relatives)}, which may wait for it"
            yield warn("tree", part, "Name the top one with --tree", process.pid)
