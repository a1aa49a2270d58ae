"""Overrides the rules for some processes, for `ckpttui set` and the screen alike."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from ckpttui.errors import Failed, Refused
from ckpttui.host import clock, procfs
from ckpttui.host.system import operator_name
from ckpttui.model import Override, Process, Snapshot, Terms
from ckpttui.model.terms import describe_overrides, describe_terms, value_words
from ckpttui.records import overrides, rosters
from ckpttui.records.store import Store

_LONGEST_WAIT_FOR_SHARER = 15.0
_POLL_INTERVAL = 0.02


def refusal(process: Process, wanted: Override, snapshot: Snapshot) -> str | None:
    """Why this user may not. The sharer holds to the same, whatever is written in the files."""
    if os.geteuid() not in (0, process.uid):
        return f"{process.label} is {process.user}'s. Run with sudo"
    if not (sharing := process.sharing):
        return None
    sharer = snapshot.sharer(sharing.sharer)
    if not (sharer and sharing.terms):
        return f"The sharer of {process.label} is an older ckpttui. Restart it first"
    if os.geteuid() not in (0, sharer.uid):
        most = sharing.terms.without_owner or sharing.terms
        for key, value in wanted.values.items():
            if most.takes_more(key, value):
                has, asked = value_words(key, most.value(key)), value_words(key, value)
                return (
                    f"Only root may take {process.label} from {has} to {asked}: "
                    "an owner may only give way. Run with sudo"
                )
    return None


def set_terms(
    processes: Sequence[Process],
    wanted: Override,
    seconds: float | None,
    reset: bool,
    snapshot: Snapshot,
    store: Store,
) -> list[str]:
    """Returns a line on each process, once its sharer has taken the change up.

    With `reset`, the earlier overrides go first. Raises `Refused` with nothing changed, and
    `Failed` if it cannot be recorded or a sharer does not answer.
    """
    for process in processes:
        if why := refusal(process, wanted, snapshot):
            raise Refused(why)
    now = clock.uptime()
    override = replace(wanted, source=f"set by {operator_name()}", author=os.geteuid(), at=now)
    override = replace(override, until=now + seconds if seconds else None)
    for process in processes:
        try:
            if reset:
                overrides.reset(store, process.id, override if override.values else None)
            elif override.values:
                overrides.add(store, process.id, override)
        except OSError as error:
            raise Failed(
                f"The override for {process.label} could not be recorded: {error.strerror} in "
                f"{store.directory}. Check its free space and permissions"
            ) from None
    deadline = time.monotonic() + _LONGEST_WAIT_FOR_SHARER
    return [f"{each.label}: {_outcome(each, override, store, deadline)}" for each in processes]


def _outcome(process: Process, override: Override, store: Store, deadline: float) -> str:
    while True:
        now = clock.uptime()
        held = overrides.of_processes(store, [process], now).get(process.id, ())
        sharing = rosters.sharing_of([process], rosters.live(store)).get(process.id)
        if not (sharing and sharing.terms):
            return _without_a_sharer(replace(process, overrides=held), now)
        if _is_taken_up(sharing.terms, override, held):
            return "; ".join(describe_terms(sharing.terms, now))
        if sharing.sharer_is_stopped or time.monotonic() > deadline:
            raise Failed(
                f"It is recorded, but the sharer of {process.label} has not taken it up. "
                "`ckpttui status` shows whether that is stopped"
            )
        time.sleep(_POLL_INTERVAL)


def _is_taken_up(terms: Terms, override: Override, held: tuple[Override, ...]) -> bool:
    """Whether the terms have nothing from an override that has gone, and all from the new one."""
    if not {each.at for each in terms.origins} <= {0, *(each.at for each in held)}:
        return False
    origins = (terms.origin(key) for key in override.values if override in held)
    return all(each and each.at >= override.at for each in origins)


def _without_a_sharer(process: Process, now: float) -> str:
    with suppress(OSError):
        if procfs.has_exited(process.id):
            return "it has ended"
    if not process.overrides:
        return "it has no overrides"
    limit = ". A sharer of root's lets an owner only give way" if os.geteuid() else ""
    held = "; ".join(describe_overrides(process.overrides, now))
    return f"{held}. This applies once it is shared{limit}"
