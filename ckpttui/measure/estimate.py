"""Estimates how long a transfer will take, before it starts."""

from ckpttui.model import DRIVER_STEPS, Process, Snapshot, Step
from ckpttui.model.events import Plan
from ckpttui.support.text import GIB

# Bytes a second on an H100 with PCIe 5 x16. See docs/performance.md.
_STOCK_STAGING, _STOCK_COPYING = 2.8 * GIB, 5.5 * GIB
_BOOSTED_COPYING = 42.5 * GIB  # a restore, or a checkpoint into a prepared image
_BOOSTED_WHILE_STAGING = 22 * GIB
_USABLE_SHARE_OF_LINK = 0.8
_FIXED_SECONDS = 0.175
_DISK_CHECK = "disk"  # a plan has a check of this name for each image that gets a file


def copy_seconds(size: float, boosted: bool, link: float | None) -> float:
    rate = _BOOSTED_COPYING if boosted else _STOCK_COPYING
    return size / min(rate, _USABLE_SHARE_OF_LINK * (link or float("inf")))


def plan_seconds(plan: Plan, snapshot: Snapshot, boost: bool) -> float | None:
    """Returns `None` if a size is unknown, as a park's is, or if a disk is involved."""
    if any(check.name == _DISK_CHECK for check in plan.checks):
        return None
    members = {member.pid: member for member in plan.members}
    total = 0.0
    for move in (move for move in plan.moves if move.step.moves_bytes):
        member = members[move.pid]
        if member.image_bytes is None or member.image_disk_bytes or move.step not in DRIVER_STEPS:
            return None
        boosted = boost and not (member.traits and member.traits.helper_obstacle)
        total += _step_seconds(member, move.step, boosted, snapshot.link_of(member))
    return total


def _step_seconds(member: Process, step: Step, boosted: bool, link: float | None) -> float:
    size = member.image_bytes or 0
    unstaged = max(0, size - member.helper.spare_bytes) if step is Step.CHECKPOINT else 0
    copying = copy_seconds(unstaged, boosted, link)
    if boosted:  # it stages while it copies, so the slower of the two decides
        staging_and_copying = max(copying, unstaged / _BOOSTED_WHILE_STAGING)
    else:
        staging_and_copying = copying + unstaged / _STOCK_STAGING
    return _FIXED_SECONDS + staging_and_copying + copy_seconds(size - unstaged, boosted, link)
