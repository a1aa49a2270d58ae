"""Decides whether each image goes to host memory or to a file.

How much of an image is zero is known only after the freeze. So one is let into memory only if all
of it would fit, or if a file has room set aside for whatever does not.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ckpttui.control.checks import directory, host_memory, refuse, risky, warn
from ckpttui.control.checks.directory import DISK
from ckpttui.control.checks.guarding import stays_frozen
from ckpttui.helper import library
from ckpttui.model import Process, Snapshot, State, Step, Traits
from ckpttui.model.events import Check, Move, Plan, Request, Verdict
from ckpttui.room.budget import IN_FLIGHT, memory_beside_file, room_for_image
from ckpttui.support.text import size


class Placement(NamedTuple):
    directory: str
    ram_budget: int  # this much of the image may stay in memory
    ram_limit: int  # and this much, if the disk fails
    most_bytes: int

    @property
    def start(self) -> int:
        """The first offset that can reach the file, since memory is filled first."""
        return max(0, self.ram_budget - IN_FLIGHT)

    @property
    def file_bytes(self) -> int:
        return self.most_bytes - self.start


def place(
    request: Request, members: tuple[Process, ...], moves: tuple[Move, ...], snapshot: Snapshot
) -> dict[int, Placement]:
    """Returns a placement for each pid whose image gets a file. Pure."""
    leaving = [each for each in members if Move(each.pid, Step.CHECKPOINT) in moves]
    if any(Move(each.pid, Step.PARK) in moves for each in leaving):
        return {}  # the parks make their own room, and what they leave fits in host memory
    path = request.disk or request.spill
    if request.disk:
        chosen = leaving + [each for each in members if is_to_be_moved(each, request)]
    elif any(
        each.verdict is Verdict.REFUSE for each in host_memory.in_host_memory(leaving, snapshot)
    ):
        chosen = [each for each in leaving if not any(_obstacles(each, request, snapshot))]
    else:
        return {}
    chosen = [each for each in chosen if each.image_bytes != 0]
    if not (path and chosen):
        return {}
    others = sum(each.gpu_bytes or 0 for each in leaving if each not in chosen)
    placements = {}
    for member in chosen:
        room = room_for_image(member, leaving, snapshot) - others
        limit = max(0, room // len(chosen) - IN_FLIGHT)
        budget = 0 if request.disk else memory_beside_file(room // len(chosen))
        most = host_memory.most_image_bytes(member, snapshot)
        if member.state is State.CHECKPOINTED:
            limit = most  # it is in memory already
        placements[member.pid] = Placement(path, min(budget, most), limit, most)
    return placements


def is_to_be_moved(member: Process, request: Request) -> bool:
    """Whether the member is frozen already, and the request sends its image to disk."""
    return bool(stays_frozen(member, request) and request.disk and member.image_ram_bytes != 0)


def check(
    request: Request, members: tuple[Process, ...], moves: tuple[Move, ...], snapshot: Snapshot
) -> Iterator[Check]:
    """Checks that each image has room where it is to go. Pure."""
    placements = place(request, members, moves, snapshot)
    leaving = [each for each in members if Move(each.pid, Step.CHECKPOINT) in moves]
    in_memory = list(host_memory.in_host_memory(leaving, snapshot, set(placements)))
    yield from in_memory
    if request.spill and any(each.verdict is Verdict.REFUSE for each in in_memory):
        # Say why the spill directory was no help.
        for member in (each for each in leaving if each.pid not in placements):
            for reason in _obstacles(member, request, snapshot):
                yield warn(DISK, reason.message, reason.remedy, member.pid)
    for member in (each for each in members if each.pid in placements):
        where = placements[member.pid]
        goes = f"The image of {member.pid} goes to a file in {where.directory}"
        if where.ram_budget:
            goes += f", beyond the {size(where.ram_budget)} that host memory can spare"
        fine = [Check(DISK, Verdict.PASS, goes, pid=member.pid)]
        yield from list(_obstacles(member, request, snapshot)) or fine


def check_directory(request: Request, plan: Plan, snapshot: Snapshot) -> Iterator[Check]:
    """Checks the images' directory. Unlike the other checks, this reads the file system."""
    placements = place(request, plan.members, plan.moves, snapshot).values()
    if not placements:
        return
    path = next(iter(placements)).directory
    need = sum(each.file_bytes for each in placements)
    if refusal := directory.refusal(path, need, leaves_reserve=not request.disk):
        yield refusal
        if not request.disk:  # say why it needed the disk
            leaving = [x for x in plan.members if Move(x.pid, Step.CHECKPOINT) in plan.moves]
            found = host_memory.in_host_memory(leaving, snapshot)
            yield from (each for each in found if each.verdict is Verdict.REFUSE)


def _obstacles(member: Process, request: Request, snapshot: Snapshot) -> Iterator[Check]:
    pid, cannot = member.pid, f"The image of {member.pid} cannot go to disk"
    traits, most = member.traits or Traits(), host_memory.most_image_bytes(member, snapshot)
    if traits.helper_obstacle:
        yield refuse(DISK, f"{cannot}: {traits.helper_obstacle}", None, pid)
    elif traits.file_size_limit is not None and traits.file_size_limit < most:
        limit = size(traits.file_size_limit)
        limited = f"its file size limit is {limit}, and the image may need {size(most)}"
        remedy = f"Raise the limit: prlimit --pid {pid} --fsize=unlimited"
        yield refuse(DISK, f"{cannot}: {limited}", remedy, pid)
    elif not (request.boost or request.disk):
        yield refuse(DISK, f"{cannot} with boost off", None, pid)
    elif member.state is State.CHECKPOINTED and not member.image.span:
        unseen = f"{cannot}: it was frozen without the helper"
        yield refuse(DISK, unseen, "Thaw it, then freeze it with --disk", pid)
    elif member.image_disk_bytes and member.image.directory != request.disk:
        split = f"{cannot} there: part of it is in {member.image.directory}"
        yield refuse(DISK, split, "Name that directory, or thaw it first", pid)
    elif not library.can_use_disk(traits.libcuda_branch):
        libcuda = f"libcuda {traits.libcuda_branch or 'of an unknown version'}"
        untried = f"{pid} has {libcuda}, which may read an image in ways that bypass its file"
        yield risky(DISK, untried, "Keep it in memory", pid)
