"""About how long a transfer takes, before there is anything to measure."""

from ckpttui.model import Snapshot, Step
from ckpttui.model.events import Plan
from ckpttui.support.text import GIB

# Bytes a second on an H100 with PCIe 5 x16, stock and boosted. See docs/performance.md.
_STAGING = {False: 2.8 * GIB, True: 60 * GIB}
_COPYING = {False: 5.5 * GIB, True: 39 * GIB}
_USABLE_SHARE_OF_LINK = 0.8
_FIXED_SECONDS = 0.15


def copy_seconds(size: float, boosted: bool, link: float | None) -> float:
    return size / min(_COPYING[boosted], _USABLE_SHARE_OF_LINK * (link or float("inf")))


def plan_seconds(plan: Plan, snapshot: Snapshot, boost: bool) -> float | None:
    members = {member.pid: member for member in plan.members}
    total = 0.0
    for move in (move for move in plan.moves if move.step.moves_bytes):
        member = members[move.pid]
        if member.image_bytes is None:
            return None
        boosted = boost and not (member.traits and member.traits.helper_obstacle)
        total += _FIXED_SECONDS + copy_seconds(
            member.image_bytes, boosted, snapshot.link_of(member)
        )
        if move.step is Step.CHECKPOINT:
            total += max(0, member.image_bytes - member.helper.spare_bytes) / _STAGING[boosted]
    return total
