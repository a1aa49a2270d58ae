"""Whether each image goes to host memory or to a file.

How much of an image is zero is known only after the freeze. So one is let into memory only if all
of it would fit, or if a file has room set aside for whatever does not.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple

from ckpttui.control import room
from ckpttui.control.checks import refuse, risky
from ckpttui.helper import image_file, library
from ckpttui.helper.report import OLDER_HELPER
from ckpttui.model import Goal, Process, Snapshot, State, Step
from ckpttui.model.events import Check, Move, Plan, Request, Verdict
from ckpttui.support.text import size

DISK = "disk"
# The rest of the room stays free, so that an image does not squeeze everything else out.
_SHARE_OF_ROOM = 0.75


class Placement(NamedTuple):
    directory: str
    ram_budget: int  # this much of the image may stay in memory
    ram_limit: int  # and this much, if the disk fails
    most_bytes: int

    @property
    def start(self) -> int:
        """The first offset that can reach the file, since memory is filled first."""
        return max(0, self.ram_budget - room.IN_FLIGHT)


def place(
    request: Request, members: tuple[Process, ...], moves: tuple[Move, ...], snapshot: Snapshot
) -> dict[int, Placement]:
    """By pid, for those that get a file. Pure."""
    leaving = [each for each in members if Move(each.pid, Step.CHECKPOINT) in moves]
    directory = request.disk or request.spill
    if request.disk:
        chosen = leaving + [each for each in members if is_to_be_moved(each, request)]
    elif any(each.verdict is Verdict.REFUSE for each in room.in_host_memory(leaving, snapshot)):
        chosen = [each for each in leaving if not any(_obstacles(each, request, snapshot))]
    else:
        return {}
    chosen = [each for each in chosen if each.image_bytes != 0]
    if not (directory and chosen):
        return {}
    others = sum(each.gpu_bytes or 0 for each in leaving if each not in chosen)
    placements = {}
    for member in chosen:
        limit = max(0, (room.host_room(member, snapshot) - others) // len(chosen) - room.IN_FLIGHT)
        budget = 0 if request.disk else int(limit * _SHARE_OF_ROOM)
        most = room.most_image_bytes(member, snapshot)
        if member.state is State.CHECKPOINTED:
            limit = most  # it is in memory already
        placements[member.pid] = Placement(directory, min(budget, most), limit, most)
    return placements


def is_to_be_moved(member: Process, request: Request) -> bool:
    """It is frozen already, and its image is asked to go to disk."""
    frozen = request.goal is Goal.FREEZE and member.state is State.CHECKPOINTED
    return bool(frozen and request.disk and member.image_ram_bytes != 0)


def check(
    request: Request, members: tuple[Process, ...], moves: tuple[Move, ...], snapshot: Snapshot
) -> Iterator[Check]:
    """Pure."""
    placements = place(request, members, moves, snapshot)
    leaving = [each for each in members if Move(each.pid, Step.CHECKPOINT) in moves]
    yield from room.in_host_memory(leaving, snapshot, set(placements))
    for member in (each for each in members if each.pid in placements):
        where = placements[member.pid]
        goes = f"The image of {member.pid} goes to a file in {where.directory}"
        if where.ram_budget:
            goes += f", beyond the {size(where.ram_budget)} that host memory can spare"
        fine = [Check(DISK, Verdict.PASS, goes, pid=member.pid)]
        yield from list(_obstacles(member, request, snapshot)) or fine


def check_directory(request: Request, plan: Plan, snapshot: Snapshot) -> Iterator[Check]:
    """The one check that a snapshot cannot answer: it looks at the file system."""
    placements = place(request, plan.members, plan.moves, snapshot).values()
    if not placements:
        return
    directory = next(iter(placements)).directory
    need = sum(each.most_bytes - each.start for each in placements)
    try:
        found = os.statvfs(os.path.join(directory, "."))
    except OSError as error:
        yield refuse(DISK, f"Cannot use {directory}: {error.strerror}", "Name another directory")
        return
    free = found.f_bavail * found.f_frsize
    if image_file.is_in_memory(directory):
        in_ram = f"{directory} is on tmpfs, which is host memory and not a disk"
        yield refuse(DISK, in_ram, "Name a directory on a disk")
    elif not os.access(directory, os.W_OK | os.X_OK):
        yield refuse(DISK, f"You cannot write to {directory}", "Name another directory")
    elif free < need:
        full = f"{directory} has {size(free)} free; the image may need {size(need)}"
        yield refuse(DISK, full, "Free some space, or name another directory")


def _obstacles(member: Process, request: Request, snapshot: Snapshot) -> Iterator[Check]:
    pid, cannot = member.pid, f"The image of {member.pid} cannot go to disk"
    obstacle = member.traits and member.traits.helper_obstacle
    if obstacle or member.helper.guard_obstacle == OLDER_HELPER:
        yield refuse(DISK, f"{cannot}: {obstacle or 'it holds an older helper'}", None, pid)
    elif not (request.boost or request.disk):
        yield refuse(DISK, f"{cannot} with boost off", None, pid)
    elif member.state is State.CHECKPOINTED and not member.image.span:
        unseen = f"{cannot}: it was frozen without the helper"
        yield refuse(DISK, unseen, "Thaw it, then freeze it with --disk", pid)
    elif member.image_disk_bytes and member.image.directory != request.disk:
        split = f"{cannot} there: part of it is in {member.image.directory}"
        yield refuse(DISK, split, "Name that directory, or thaw it first", pid)
    elif not library.is_known_in_depth(snapshot.driver_version):
        untried = f"Driver {snapshot.driver_version} may read an image in ways that bypass its file"
        yield risky(DISK, untried, "Keep it in memory", pid)
