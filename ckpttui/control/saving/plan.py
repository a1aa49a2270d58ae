"""Plans a save or a load. Unlike other planning, this also reads /proc and the directory."""

import os
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ckpttui.control.checks import host_memory, refuse, risky, room, warn
from ckpttui.control.checks.device_map import compatible, complete_map
from ckpttui.control.plan import make_plan, override, route
from ckpttui.errors import BadFile
from ckpttui.host import cgroups, procfs
from ckpttui.model import AWAY, Goal, ImagePlace, Process, ProcessId, Snapshot, State
from ckpttui.model.events import Check, Plan, Request, Verdict
from ckpttui.saved import criu, directory, manifest, tree
from ckpttui.saved.manifest import Manifest, SavedProcess
from ckpttui.support.text import size

# The simulated GPU knows a process by its start time, which is new after a load. The tests set
# this, because they tell it the new one.
_NVIDIA_DEVICES = "/dev/nvidia"
_DETACHED = "setsid COMMAND </dev/null >>log 2>&1"


def plan_save_or_load(request: Request, snapshot: Snapshot) -> Plan:
    """Returns the plan. For a save, `snapshot` must cover the pid and its descendants."""
    assert request.saved_in, "a save or a load names its directory"
    plan = Plan((), (), ())
    if snapshot.cannot_save:
        found = [refuse("host", snapshot.cannot_save, None)]
    elif os.geteuid() != 0:
        found = [refuse("criu", f"CRIU needs root for a {request.goal}", "Run it with sudo")]
    else:
        found = [_criu_check()]
        try:
            make = _plan_save if request.goal is Goal.SAVE else _plan_load
            plan = make(request, request.saved_in, snapshot)
        except BadFile as error:
            found.append(refuse("directory", str(error), None))
        except (OSError, tarfile.TarError) as error:
            cause = getattr(error, "strerror", None) or error
            unusable = f"Cannot {request.goal} with {request.saved_in}: {cause}"
            found.append(refuse("directory", unusable, "Check the directory's name"))
    found = [override(each) if request.force else each for each in (*found, *plan.checks)]
    found.sort(key=lambda check: -list(Verdict).index(check.verdict))
    return replace(plan, checks=tuple(found), simulated=snapshot.simulated)


def _criu_check() -> Check:
    try:
        return Check("criu", Verdict.PASS, f"CRIU {criu.find().version} is installed")
    except criu.Unusable as error:
        return refuse("criu", str(error), criu.HOW_TO_GET)


def _plan_save(request: Request, name: str, snapshot: Snapshot) -> Plan:
    plan = make_plan(replace(request, goal=Goal.FREEZE, tree=True), snapshot)
    if not plan.members:
        return plan
    root = request.pids[0]
    try:
        processes = tree.read(root)
    except OSError as error:
        unread = refuse("tree", f"Could not read the tree of {root}: {error.strerror}", "Try again")
        return replace(plan, checks=(unread, *plan.checks))
    found = [*_obstacles(processes, plan.members), _disk_room(name, processes, plan.members)]
    if directory.is_in_memory(name):
        in_memory = f"{name} is on tmpfs, which is host memory and does not survive a reboot"
        found.append(warn("directory", in_memory, "Name a directory on a disk"))
    returning = [] if request.stop else [x for x in plan.members if x.state not in AWAY]
    back = route({each.pid: (State.CHECKPOINTED, State.RUNNING) for each in returning})
    return replace(plan, moves=(*plan.moves, *back), checks=(*found, *plan.checks))


def _obstacles(processes: list[tree.TreeProcess], members: tuple[Process, ...]) -> Iterator[Check]:
    for member in members:
        if member.image_disk_bytes or (member.bytes_in_host_copy and member.host_copy_disk_bytes):
            on_disk = f"The image of {member.pid} is in a file that CRIU cannot save"
            yield refuse("saveable", on_disk, "Thaw it first, then save it", member.pid)
    with_cuda = {member.pid for member in members}
    for process in processes:
        pid, found = process.id.pid, []
        if pid == os.getpid():
            found.append(("is this ckpttui itself", "Save it from outside its tree"))
        if process.in_container:
            found.append(("is in a container", "Run ckpttui and CRIU inside it"))
        if process.terminal:
            found.append((f"has the terminal {process.terminal} open", f"Start it as: {_DETACHED}"))
        if process.uses_io_uring:
            remedy = "If that is uvloop, start it with UV_USE_IO_URING=0, or uninstall uvloop"
            found.append(("uses io_uring", remedy))
        if pid not in with_cuda and pid != os.getpid() and process.devices(_NVIDIA_DEVICES):
            remedy = "If it was forked from a CUDA process, end it, or use the spawn start method"
            found.append(("holds NVIDIA's devices but cannot be frozen", remedy))
        for fault, remedy in found:
            yield refuse("saveable", f"CRIU cannot save {pid}, which {fault}", remedy, pid)


def _disk_room(name: str, processes: list[tree.TreeProcess], members: tuple[Process, ...]) -> Check:
    if os.path.lexists(name):
        if os.listdir(name):
            return refuse("directory", f"{name} is not empty", "Name a new directory")
        with directory.trusted(name):
            pass
    least = tree.resident_bytes(tuple(process.id.pid for process in processes))
    most = least + sum(member.gpu_bytes or 0 for member in members)
    free = directory.free_bytes(name)
    figures = f"The disk of {name} has {size(free)} free; the save needs up to {size(most)}"
    if free < least:
        return risky("disk-room", figures, "Make room, or name another directory")
    if free < most:
        return warn("disk-room", figures, "If too little of that is zeros, the save is undone")
    return Check("disk-room", Verdict.PASS, figures)


def _plan_load(request: Request, name: str, snapshot: Snapshot) -> Plan:
    with directory.trusted(name) as path:
        saved = manifest.read(path, name)
        leftovers = [each for each in criu.saved_shared_files(path) if os.path.lexists(each)]
    members = [_as_frozen(each) for each in saved.members]
    pairs, found = _destinations(request, saved, snapshot)
    if not any(check.verdict is Verdict.REFUSE for check in found):
        for check in room.on_gpus(members, [], snapshot, pairs):
            waits = request.wait and check.verdict is Verdict.REFUSE
            found.append(warn(check.name, check.message, "It will wait") if waits else check)
    found += [_same_driver(saved, snapshot), _pids_free(saved), _memory_room(saved, snapshot)]
    if saved.checksums is None:
        unchecked = f"{name} has no checksums, so only the sizes of its files are checked"
        found.append(warn("checksums", unchecked, "Save it again to get them"))
    for each in leftovers:
        stale = f"{each} exists, and is used as it is"
        found.append(warn("shared-memory", stale, "Remove it to get what it held at the save"))
    moves = route({each.pid: (State.CHECKPOINTED, State.RUNNING) for each in members})
    return Plan(tuple(members), moves, tuple(found), tuple(pairs.items()))


def _as_frozen(saved: SavedProcess) -> Process:
    return Process(
        ProcessId(saved.pid, 0),
        saved.user,
        saved.command,
        state=State.CHECKPOINTED,
        image=ImagePlace(saved.footprint, saved.image_bytes),
    )


def _same_driver(saved: Manifest, snapshot: Snapshot) -> Check:
    if (saved.machine, saved.driver) == (snapshot.machine, snapshot.driver_version):
        return Check("driver", Verdict.PASS, f"The driver is {saved.driver}, as at the save")
    other = (
        f"It was saved with driver {saved.driver} on {saved.machine}, and this host has "
        f"{snapshot.driver_version or 'none that NVML shows'} on {snapshot.machine}"
    )
    return refuse("driver", other, "Start the program afresh, and save it again")


def _destinations(
    request: Request, saved: Manifest, snapshot: Snapshot
) -> tuple[dict[str, str], list[Check]]:
    """Maps old GPU UUIDs to new ones. On another host, GPUs with the same chip are paired."""
    used = {share.gpu_uuid for member in saved.members for share in member.footprint}
    asked = request.device_map
    if not asked and not all(map(snapshot.gpu, used or {gpu.uuid for gpu in saved.gpus})):
        spare = [gpu for gpu in snapshot.gpus if all(gpu.uuid != x.uuid for x in saved.gpus)]
        for old in sorted(saved.gpus, key=lambda gpu: gpu.uuid not in used):
            new = snapshot.gpu(old.uuid) or next((x for x in spare if compatible(old, x)), None)
            if new:
                spare = [gpu for gpu in spare if gpu is not new]
                asked += ((old.uuid, new.uuid),)
            elif old.uuid in used or not used:
                lacking = f"It was saved on a GPU ({old.name}) whose chip this host lacks"
                return {}, [refuse("chip", lacking, "Load it on a host with that chip")]
    if not asked:
        return {}, [Check("chip", Verdict.PASS, "Its GPUs are on this host")]
    pairs, verdict = complete_map(asked, snapshot)
    for old in saved.gpus:
        if (new := snapshot.gpu(pairs.get(old.uuid, ""))) and not compatible(old, new):
            unlike = f"It was saved on a GPU ({old.name}) unlike GPU {new.index} ({new.name})"
            return {}, [refuse("chip", unlike, "Choose a GPU with the same chip")]
    return pairs, [verdict]


def _pids_free(saved: Manifest) -> Check:
    for tid in saved.tids:
        with suppress(*procfs.GONE):
            owner = procfs.status(tid).number("Tgid") or tid
            process = procfs.stat(owner)
            taken = f"It needs pid {tid}, which {owner} ({process.name}) has"
            if process.dead:
                remedy = f"That has ended, but its parent {process.parent} must still collect it"
                return refuse("pids", taken, remedy)
            return refuse("pids", taken, "If that is the saved program, end it first")
    limit = int(Path("/proc/sys/kernel/pid_max").read_text())
    if max(saved.tids) >= limit:
        beyond = f"It needs pid {max(saved.tids)}, and this host's end at {limit}"
        return refuse("pids", beyond, "Raise the sysctl kernel.pid_max")
    return Check("pids", Verdict.PASS, f"The {len(saved.tids)} pids of its threads are free")


def _memory_room(saved: Manifest, snapshot: Snapshot) -> Check:
    """Checks host memory and our own cgroup, which the loaded process will join."""
    if snapshot.memory_available_bytes is None:
        return risky(
            host_memory.HOST_ROOM, "Could not read how much host memory is available", "Try again"
        )
    rooms = {x.name: x.room_bytes for x in cgroups.memory_limits(os.getpid()) if not x.soft}
    rooms["Host memory"] = snapshot.memory_available_bytes
    tightest = min(rooms, key=lambda name: rooms[name])
    figures = f"{tightest} has room for {size(rooms[tightest])}; the load needs {size(saved.bytes)}"
    if rooms[tightest] < saved.bytes * 1.01:  # Page tables need the extra 1%.
        return risky(host_memory.HOST_ROOM, figures, "Free memory or raise the limit")
    return Check(host_memory.HOST_ROOM, Verdict.PASS, figures)
