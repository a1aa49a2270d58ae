"""Finds what stands in the way of a save."""

import os
from collections.abc import Iterator

from msgspec.structs import replace

from ckpttui.control.checks import refuse, risky, warn
from ckpttui.control.plan import make_plan, route
from ckpttui.control.saving import gpu_data
from ckpttui.model import AWAY, Goal, Process, Snapshot, State, Step
from ckpttui.model.events import Check, Move, Plan, Request, Verdict
from ckpttui.saved import directory, tree
from ckpttui.support.text import size

_DETACHED = "setsid COMMAND </dev/null >>log 2>&1"


def plan_save(request: Request, name: str, snapshot: Snapshot) -> Plan:
    plan = make_plan(replace(request, goal=Goal.FREEZE, tree=True), snapshot)
    if not plan.members:
        return plan
    root = request.pids[0]
    try:
        processes = tree.read(root)
    except OSError as error:
        unread = refuse("tree", f"Could not read the tree of {root}: {error.strerror}", "Try again")
        return replace(plan, checks=(unread, *plan.checks))
    found = [*_obstacles(processes, plan.members, snapshot.device_prefix)]
    found.append(_disk_room(name, processes, plan.members))
    if directory.is_in_memory(name):
        in_memory = f"{name} is on tmpfs, which is host memory and does not survive a reboot"
        found.append(warn("directory", in_memory, "Name a directory on a disk"))
    returning = [] if request.stop else [x for x in plan.members if x.state not in AWAY]
    back = route({each.pid: (State.CHECKPOINTED, State.RUNNING) for each in returning})
    parked = (each.pid for each in returning if Move(each.pid, Step.PARK) in plan.moves)
    back += tuple(Move(pid, Step.UNPARK) for pid in parked)
    return replace(plan, moves=(*plan.moves, *back), checks=(*found, *plan.checks))


def _obstacles(
    processes: list[tree.TreeProcess], members: tuple[Process, ...], device_prefix: str
) -> Iterator[Check]:
    for member in members:
        if gpu_data.disk_bytes(member) and not gpu_data.is_movable(member):
            on_disk = f"The image of {member.pid} is in a file that CRIU cannot save"
            yield refuse("saveable", on_disk, "Thaw it first, then save it", member.pid)
    with_cuda, root = {member.pid for member in members}, processes[0]
    for process in processes:
        pid, found = process.id.pid, []
        if pid == os.getpid():
            found.append(("is this ckpttui itself", "Save it from outside its tree"))
        if process.in_container:
            found.append(("is in a container", "Run ckpttui and CRIU inside it"))
        if terminal := process.terminal_in_use(root):
            found.append((f"uses the terminal {terminal}", f"Start it as: {_DETACHED}"))
        if process.uses_io_uring:
            found.append(("uses io_uring", "Start it as: ckpttui run -- COMMAND"))
        if pid not in (*with_cuda, os.getpid()) and process.devices(device_prefix):
            if process.forked_from in with_cuda:
                remedy = "End it, or use the spawn start method"
                found.append(("was forked from a CUDA process, and holds its devices", remedy))
            elif not process.has_nvml:
                found.append(("holds NVIDIA's devices but cannot be frozen", "End it first"))
        for fault, remedy in found:
            yield refuse("saveable", f"CRIU cannot save {pid}, which {fault}", remedy, pid)


def _disk_room(name: str, processes: list[tree.TreeProcess], members: tuple[Process, ...]) -> Check:
    if os.path.lexists(name):
        if os.listdir(name):
            return refuse("directory", f"{name} is not empty", "Name a new directory")
        with directory.trusted(name):
            pass
    least = tree.resident_bytes(tuple(process.id.pid for process in processes))
    least += sum(map(gpu_data.disk_bytes, members))
    most = least + sum(member.gpu_bytes or 0 for member in members)
    free = directory.free_bytes(name)
    figures = f"The disk of {name} has {size(free)} free; the save needs up to {size(most)}"
    if free < least:
        return risky("disk-room", figures, "Make room, or name another directory")
    if free < most:
        return warn("disk-room", figures, "If too little of that is zeros, the save is undone")
    return Check("disk-room", Verdict.PASS, figures)
