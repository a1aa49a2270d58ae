"""What goes on after the screen has quit, of that which was asked for on it. Pure."""

from collections.abc import Collection, Iterator

from ckpttui.model import ProcessId, Snapshot
from ckpttui.model.events import Request


def of_request(request: Request, queued: bool) -> str:
    if queued:
        return f"The {request.goal} stays queued. To cancel it: {request.cancel_command}"
    then = f", and then it {request.wake_rule.outlook()}" if request.wake_rule else ""
    return f"The {request.label} goes on{then}. See `ckpttui list`."


def of_thaws_to_come(processes: Collection[ProcessId], snapshot: Snapshot) -> Iterator[str]:
    for process in (each for each in snapshot.processes if each.id in processes):
        pid, entry = process.pid, process.ledger
        cancel = f"To cancel that: ckpttui thaw --cancel {pid}"
        if entry.in_transition:
            yield f"The transition of {pid} goes on. See `ckpttui list`."
        elif entry.pending:
            yield f"{pid} has a {entry.pending.goal} queued. {cancel}"
        elif entry.wake and not entry.wake.shared:
            yield f"{pid} {entry.wake.outlook(snapshot.uptime)}. {cancel}"
