"""The table's filter. Each word must match `user:NAME`, `gpu:INDEX`, `state:WORD`, or any text."""

from ckpttui.model import Alarm, Process, Snapshot, State
from ckpttui.settings.columns import state_words
from ckpttui.support import text

EXAMPLES = "text, user:NAME, gpu:0, state:frozen"
_STATES = (*State, "frozen", "waiting", "queued", "stopped", "busy", "unknown")
_RARER_STATES = (*Alarm, "locking", "unlocking", "needs room", "thaw queued", "swap queued")


def matches(query: str, process: Process, snapshot: Snapshot) -> bool:
    return all(_matches(word, process, snapshot) for word in query.lower().split())


def mistake(query: str, snapshot: Snapshot) -> str | None:
    """What is wrong with a word that matches nothing. `host:8000` may well be in a command."""
    for word in query.lower().split():
        field, colon, wanted = word.partition(":")
        if not colon or any(_matches(word, each, snapshot) for each in snapshot.processes):
            continue
        if field not in ("user", "gpu", "state"):
            return f"There is no filter {field}:. Use {EXAMPLES}"
        if field == "state" and not any(x.startswith(wanted) for x in _STATES + _RARER_STATES):
            return f"There is no state {wanted}. Try running, locked, frozen, waiting or queued"
        if field == "gpu" and wanted not in ("", *(str(gpu.index) for gpu in snapshot.gpus)):
            return f"There is no GPU {text.clip(wanted, 20)}"
    return None


def _matches(word: str, process: Process, snapshot: Snapshot) -> bool:
    field, colon, wanted = word.partition(":")
    if colon and field == "user":
        return process.user.lower().startswith(wanted)
    if colon and field == "gpu":
        return not wanted or wanted in map(str, snapshot.gpu_indexes(process) or ())
    if colon and field == "state":
        names = [state_words(process), process.state or ""]
        names += ["frozen"] * (process.state is State.CHECKPOINTED)
        names += ["queued"] * bool(process.ledger.pending)
        names += ["waiting"] * bool(process.waiting)
        names += ["stopped"] * bool(process.service and process.service.stopped)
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
