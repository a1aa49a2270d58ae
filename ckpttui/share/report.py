"""Tells of the sharers in words, for `status`, `doctor` and the screen. Pure."""

import shlex
from collections.abc import Iterator
from typing import NamedTuple

from ckpttui.model import AWAY, Process, Selection, Snapshot
from ckpttui.model.selection import REPEATABLE
from ckpttui.model.sharers import SharerInfo
from ckpttui.model.terms import values_words
from ckpttui.support import text


class Budget(NamedTuple):
    """What its processes' images and host copies take, and how much more there is room for."""

    ram_bytes: int
    ram_room_bytes: int | None
    disk_bytes: int
    disk_room_bytes: int | None


def members(sharer: SharerInfo, snapshot: Snapshot) -> list[Process]:
    return [x for x in snapshot.processes if x.sharing and x.sharing.sharer == sharer.id]


def stranded_sleepers(snapshot: Snapshot) -> list[Process]:
    """Those that wait to be woken by a ckpttui that has ended."""
    # Another user's process cannot be asked for its state, so there the record has to do.
    away = (each for each in snapshot.processes if each.state in AWAY or each.is_forbidden)
    return [each for each in away if each.ledger.recorded_wake and not each.ledger.wake]


def troubles(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    """Each sleeper that has nobody to wake it, with what to do."""
    for process in stranded_sleepers(snapshot):
        remedy = f"Start the sharer again, or run: ckpttui thaw --wait {process.pid}"
        yield f"{process.label} is asleep, and nobody will wake it", remedy
    for process in snapshot.processes:
        if (sharing := process.sharing) and sharing.sharer_is_stopped and sharing.asleep:
            remedy = f"Continue that: kill -CONT {sharing.sharer.pid}"
            yield f"{process.label} is asleep, and its stopped sharer will not wake it", remedy


def flags(selection: Selection) -> list[str]:
    """The arguments of `ckpttui share` that mean it."""
    words = [f"--{name}={value}" for name in REPEATABLE for value in getattr(selection, name)]
    words += [f"--{name}" for name in ("all", "tree") if getattr(selection, name)]
    return [*map(str, selection.pids), *words]


def selection_words(selection: Selection) -> str:
    return shlex.join(flags(selection)) or "every process"


def headline(sharer: SharerInfo, snapshot: Snapshot) -> str:
    own = members(sharer, snapshot)
    asleep = sum(bool(each.sharing and each.sharing.asleep) for each in own)
    how = "is stopped" if sharer.is_stopped else "runs"
    counts = text.counted(len(own), "process") + (f", {asleep} asleep" if asleep else "")
    return f"Sharer {sharer.id.pid} of {sharer.user} {how}: {counts}"


def details(sharer: SharerInfo, room: Budget | None) -> Iterator[tuple[str, str]]:
    """Each fact with its label."""
    yield "selects", selection_words(sharer.selection)
    if not (settings := sharer.settings):
        yield "settings", "unknown, since it is an older ckpttui. Restart it"
        return
    times = (
        f"{x} {text.written_duration(getattr(settings, x))}" for x in ("idle", "turn", "quiet")
    )
    switches = {
        "no parking": not settings.park,
        "no room on demand": not settings.room_on_demand,
        "keep_asleep": settings.keep_asleep,
    }
    on = (name for name, is_on in switches.items() if is_on)
    yield "settings", ", ".join((*times, *on, *settings.hooks))
    for number, rule in enumerate(settings.rules, start=1):
        turn = f"turn {text.written_duration(rule.turn)}" if rule.turn else ""
        changes = ", ".join(filter(None, (values_words(rule.values.values), turn)))
        yield f"rule {number}", f"{selection_words(rule.selection)}: {changes or 'no change'}"
    if room:
        yield "RAM", f"{text.size(room.ram_bytes)} taken, room for {text.size(room.ram_room_bytes)}"
    if room and settings.spill_directory:
        disk = f"{text.size(room.disk_bytes)} taken, room for {text.size(room.disk_room_bytes)}"
        yield "disk", f"{disk} in {settings.spill_directory}"
    if settings.rejection:
        yield "REJECTED", f"It keeps its old settings. {settings.rejection}"
    elif settings.config_path:
        yield "config", settings.config_path
    yield from (("warning", each) for each in settings.all_warnings)


def warnings(snapshot: Snapshot) -> Iterator[str]:
    """A line for each thing that is wrong with sharing, to stay in sight on the screen."""
    for sharer in snapshot.sharers:
        if sharer.settings and sharer.settings.rejection:
            yield f"Sharer {sharer.id.pid} rejected its config: {sharer.settings.rejection}"
        if sharer.settings and sharer.settings.journal_problem:
            yield f"Sharer {sharer.id.pid}: {sharer.settings.journal_problem}"
    if found := list(troubles(snapshot)):
        more = f", nor {len(found) - 1} more" if len(found) > 1 else ""
        yield f"{found[0][0]}{more}. {found[0][1]}"
