"""Checks that a save can be loaded on this host."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ckpttui.control.checks import host_memory, refuse, risky, room, warn
from ckpttui.control.checks.device_map import compatible, complete_map
from ckpttui.control.plan import route
from ckpttui.host import cgroups, procfs
from ckpttui.model import ImagePlace, Process, ProcessId, Snapshot, State
from ckpttui.model.events import Check, Plan, Request, Verdict
from ckpttui.saved import criu, directory, manifest, namespaces
from ckpttui.saved.manifest import Manifest, SavedProcess
from ckpttui.support.text import size


def plan_load(request: Request, name: str, snapshot: Snapshot) -> Plan:
    with directory.trusted(name) as path:
        saved = manifest.read(path, name)
        leftovers = [each for each in criu.saved_shared_files(path) if os.path.lexists(each)]
    members = [_as_frozen(each) for each in saved.members]
    pairs, found = _destinations(request, saved, snapshot)
    if request.wake:
        found += _can_sleep(saved, pairs)
    elif not any(check.verdict is Verdict.REFUSE for check in found):
        for check in room.on_gpus(members, [], snapshot, pairs):
            waits = request.wait and check.verdict is Verdict.REFUSE
            found.append(warn(check.name, check.message, "It will wait") if waits else check)
    found += [_same_driver(saved, snapshot), _pids(saved), _memory_room(saved, snapshot)]
    if saved.checksums is None:
        unchecked = f"{name} has no checksums, so only the sizes of its files are checked"
        found.append(warn("checksums", unchecked, "Save it again to get them"))
    for each in leftovers:
        stale = f"{each} exists, and is used as it is"
        found.append(warn("shared-memory", stale, "Remove it to get what it held at the save"))
    returning = [] if request.wake else members
    moves = route({each.pid: (State.CHECKPOINTED, State.RUNNING) for each in returning})
    return Plan(tuple(members), moves, tuple(found), tuple(pairs.items()))


def _can_sleep(saved: Manifest, pairs: dict[str, str]) -> Iterator[Check]:
    if not all(each.guarded for each in saved.members):
        unguarded = "It was saved without the guard, so its work would go unseen"
        yield refuse("guard", unguarded, "Load it without --wake, and save it again")
    if pairs:
        moved = "It has to move to another GPU, and a sleeper wakes only on its own"
        yield refuse("chip", moved, "Load it without --wake, and save it again")


def _as_frozen(saved: SavedProcess) -> Process:
    return Process(
        ProcessId(saved.pid, 0),
        saved.user,
        saved.command,
        state=State.CHECKPOINTED,
        image=ImagePlace(saved.footprint, saved.image_bytes, disk_bytes=saved.disk_bytes),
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


def is_any_pid_taken(saved: Manifest) -> bool:
    return any(os.path.exists(f"{procfs.ROOT}/{tid}") for tid in saved.tids)


def _pids(saved: Manifest) -> Check:
    """A second copy would share the first one's ports, files and shared memory."""
    for pid in procfs.pids():
        with suppress(*procfs.GONE, PermissionError):
            if (
                procfs.own_pid(pid) == saved.root
                and procfs.command(pid) == saved.root_command
                and not procfs.stat(pid).dead
                and namespaces.of(pid).holds(pid)
            ):
                return refuse("pids", f"It is running already, as {pid}", "End that first")
    limit = int(Path("/proc/sys/kernel/pid_max").read_text())
    if max(saved.tids) >= limit:
        beyond = f"It needs pid {max(saved.tids)}, and this host's end at {limit}"
        return refuse("pids", beyond, "Raise the sysctl kernel.pid_max")
    if 1 in saved.tids:
        first = "It needs pid 1, which is always taken"
        return refuse("pids", first, "Start it under an init process, and save it again")
    if is_any_pid_taken(saved):
        return Check("pids", Verdict.PASS, "A pid of its is taken, so it gets a pid namespace")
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
    figures = (
        f"{tightest} has room for {size(rooms[tightest])}; the load needs {size(saved.host_bytes)}"
    )
    if rooms[tightest] < saved.host_bytes * 1.01:  # Page tables need the extra 1%.
        return risky(host_memory.HOST_ROOM, figures, "Free memory or raise the limit")
    return Check(host_memory.HOST_ROOM, Verdict.PASS, figures)
