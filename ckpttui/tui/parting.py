"""What goes on after the screen has quit, of that which was asked for on it. Pure."""

from collections.abc import Collection, Iterator

from ckpttui.model import ProcessId, Snapshot
from ckpttui.model.events import Request


def of_request(request: Request, queued: bool) -> str:
    if queued:
        return f"The {request.goal} stays queued. To cancel it: {request.cancel_command}"
    then = f", and then it {request.schedule.outlook()}" if request.schedule else ""
    return f"The {request.label} goes on{then}. See `ckpttui list`."


def of_thaws_to_come(processes: Collection[ProcessId], snapshot: Snapshot) -> Iterator[str]:
    for process in (each for each in snapshot.processes if each.id in processes):
        pid, pending = process.pid, process.ledger.pending
        if process.ledger.in_transition:
            yield f"The transition of {pid} goes on. See `ckpttui list`."
        elif pending:
            outlook = pending.outlook(snapshot.taken_at)
            what = f"{pid} {outlook}" if pending.schedule else f"{pid} has a {outlook}"
            yield f"{what}. To cancel that: ckpttui thaw --cancel {pid}"
