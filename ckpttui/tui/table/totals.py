"""Adds processes up: for the status line, a group's caption and each user."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ckpttui.model import AWAY, Process, Snapshot, State
from ckpttui.model.usage import UserUsage
from ckpttui.support import text
from ckpttui.tui import advice
from ckpttui.tui.table import owners


class Totals(NamedTuple):
    processes: int
    gpu_bytes: int | None
    idle_bytes: int  # the part of `gpu_bytes` that idle processes hold
    away_bytes: int | None  # what the frozen and the parked have given back


class UserTotals(NamedTuple):
    user: str
    now: Totals
    usage: UserUsage | None


def add_up(processes: Sequence[Process]) -> Totals:
    """A sum is unknown if one of its parts is."""
    return Totals(
        sum(not owners.is_remainder(each) for each in processes),
        _sum(each.gpu_bytes for each in processes),
        sum(each.gpu_bytes or 0 for each in processes if advice.idle_seconds(each)),
        _sum(each.image_bytes for each in processes if each.state in AWAY),
    )


def by_user(snapshot: Snapshot) -> list[UserTotals]:
    """Everybody who has a process or is in the sharer's account, the largest holder first."""
    usage = {each.user: each for each in snapshot.usage}
    owned: dict[str, list[Process]] = {user: [] for user in usage}
    for process in (*snapshot.processes, *owners.other_owners(snapshot)):
        if not owners.is_remainder(process):
            owned.setdefault(process.user, []).append(process)
    users = (UserTotals(user, add_up(own), usage.get(user)) for user, own in owned.items())
    return sorted(users, key=lambda each: (-(each.now.gpu_bytes or 0), each.user))


def census(processes: Sequence[Process]) -> str:
    some = {
        "frozen": sum(each.state is State.CHECKPOINTED for each in processes),
        "parked": sum(each.parked for each in processes),
        "waiting": sum(bool(each.waiting) for each in processes),
        "shared": sum(bool(each.sharing) for each in processes),
    }
    counted = text.counted(sum(not owners.is_remainder(each) for each in processes), "process")
    return counted + "".join(f", {count} {word}" for word, count in some.items() if count)


def _sum(counts: Iterable[int | None]) -> int | None:
    listed = list(counts)
    return None if None in listed else sum(filter(None, listed))
