"""The table's filter: the commands' selectors, `state:WORD` and any text. Every word must match."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from ckpttui.model import Alarm, Process, Snapshot, State, parse_filter, resolve
from ckpttui.model.resolution import meets, unknown_gpus
from ckpttui.model.selection import SELECTORS
from ckpttui.settings.columns import state_words
from ckpttui.support import text
from ckpttui.tui.table.owners import OtherOwner

EXAMPLES = "text user:ml gpu:0 idle:10m job:8812 title:thesis match:REGEX state:frozen"
_STATES = (*State, "frozen", "waiting", "queued", "shared", "asleep", "stopped", "busy", "unknown")
_RARER_STATES = (
    *(*Alarm, "locking", "unlocking", "needs room", "thaw queued", "swap queued"),
    *("exempt", "thaws", "lent", "graphics", "mps"),
)


class Found(NamedTuple):
    processes: tuple[Process, ...]
    mistake: str | None = None
    doubt: str | None = None  # about those that a selector could neither take nor rule out


def find(query: str, snapshot: Snapshot, owners: Sequence[OtherOwner] = ()) -> Found:
    selectors, others = [], []
    for word in query.split():
        name, colon, value = word.partition(":")
        if not (colon and name.lower() in SELECTORS):
            others.append(word.lower())
        elif value:  # or it is still being typed
            selectors.append(f"{name.lower()}:{value}")
    if not (selectors or others):
        return Found((*snapshot.processes, *owners))
    try:
        selection = parse_filter(selectors)
    except ValueError as error:
        return Found((), str(error))

    def has_every_word(process: Process) -> bool:
        return all(_has(word, process, snapshot) for word in others)

    resolution = resolve(selection, snapshot, os.getpid())
    doubts = [(each.pid, why) for each, why in resolution.undecided if has_every_word(each)]
    mistakes = [_mistake(word, snapshot) for word in others]
    mistakes += [f"There is no GPU {text.clip(x, 20)}" for x in unknown_gpus(selection, snapshot)]
    also = (each for each in owners if meets(selection, each, snapshot) is True)
    return Found(
        tuple(filter(has_every_word, (*resolution.selected, *also))),
        next(filter(None, mistakes), None),
        f"{len(doubts)} undecided, such as {doubts[0][0]}: {doubts[0][1]}" if doubts else None,
    )


def for_user(query: str, user: str) -> str:
    """The query with this user in place of any other. With no name, it is for all users."""
    words = [word for word in query.split() if not word.lower().startswith("user:")]
    # A selector cannot hold a space, but each part of such a name is found as text.
    named = [f"user:{user}"] if user.split() == [user] else user.split()
    return " ".join([*words, *named])


def _mistake(word: str, snapshot: Snapshot) -> str | None:
    """What is wrong with a word that matches nothing. `host:8000` may well be in a command."""
    field, colon, wanted = word.partition(":")
    if not colon or any(_has(word, each, snapshot) for each in snapshot.processes):
        return None
    if field != "state":
        return f"There is no filter {field}:. Use {', '.join(SELECTORS)} or state"
    if not any(each.startswith(wanted) for each in _STATES + _RARER_STATES):
        return f"There is no state {wanted}. Try running, frozen, waiting, queued or shared"
    return None


def _has(word: str, process: Process, snapshot: Snapshot) -> bool:
    field, colon, wanted = word.partition(":")
    if colon and field == "state":
        if isinstance(process, OtherOwner):
            return process.kind.lower().startswith(wanted)
        names = [state_words(process, snapshot), process.state or ""]
        conditions = {
            "frozen": process.state is State.CHECKPOINTED,
            "queued": process.ledger.pending or process.ledger.wake,
            "waiting": process.waiting,
            "stopped": process.is_stopped,
        }
        names += [name for name, applies in conditions.items() if applies]
        names += ["shared", process.sharing.status] if process.sharing else []
        return any(name.startswith(wanted) for name in names)
    note = process.freezer.note if process.freezer else None
    about = (
        str(process.pid),
        process.user,
        process.command,
        process.container,
        process.title,
        note,
    )
    return any(word in each.lower() for each in about if each)
