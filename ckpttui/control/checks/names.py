"""Checks that each pid of a request is the process that the operator meant. Pure."""

from collections.abc import Iterator

from ckpttui.control.checks import refuse, warn
from ckpttui.model import Goal, Process, Selection, Snapshot
from ckpttui.model.events import Check, Request, Verdict


def _no_gpu(pid: int) -> str:
    return f"{pid} has no GPU: it has not initialised CUDA, or failed to, and a lock could kill it"


def _no_such_process(pid: int, snapshot: Snapshot) -> Check:
    if owner := snapshot.thread_owners.get(pid):
        return refuse("target", f"{pid} is a thread of {owner}", "Name the process", pid)
    deaths = (death.message for death in snapshot.deaths if death.pid == pid)
    return refuse("target", f"There is no process {pid}", next(deaths, "See `ckpttui list`"), pid)


def _hint_at_children(pid: int, snapshot: Snapshot) -> str:
    below = [str(each.pid) for each in snapshot.processes if pid in each.ancestors]
    if not below:
        return "See `ckpttui list`"
    # --tree is bad advice for init or a service manager, whose descendants are unrelated.
    users = {each.user for each in snapshot.processes if pid in each.ancestors}
    if pid == 1 or len(users) > 1:
        return f"Name the ones that you mean: {', '.join(below)}"
    return "Its descendants do: add --tree"


def check_names(
    request: Request, snapshot: Snapshot, members: tuple[Process, ...]
) -> Iterator[Check]:
    usable = [member for member in members if member.service and not member.has_no_gpu]
    for member in members:
        if usable and member.has_no_gpu:
            yield Check("target", Verdict.PASS, f"{member.pid} has no GPU: skipped", pid=member.pid)
        if usable and not member.service and member.pid not in request.pids:
            left_out = f"{member.pid} holds GPU memory but has no service thread"
            yield warn("target", left_out, "It is left as it is", member.pid)
    for pid in dict.fromkeys(request.pids):
        process = snapshot.process(pid)
        if process is None and pid not in snapshot.bystanders:
            yield _no_such_process(pid, snapshot)
        elif process and any(each.pid == pid and each != process.id for each in request.seen):
            yield refuse("target", f"Pid {pid} now belongs to another process", "Look again", pid)
        elif any(map(Selection((pid,), request.tree).covers, usable)):
            continue
        elif usable and request.goal is not Goal.SWAP:
            if not (process and process.has_no_gpu):
                skipped = f"{pid} has no service thread: skipped"
                yield Check("target", Verdict.PASS, skipped, pid=pid)
        elif process and process.has_no_gpu:
            yield refuse("target", _no_gpu(pid), "There is nothing to freeze", pid)
        elif process is None or len(members) > 1:
            yield refuse(
                "target", f"{pid} does not use CUDA", _hint_at_children(pid, snapshot), pid
            )
    if request.goal is Goal.SWAP:
        halves = [Selection((pid,), request.tree) for pid in request.pids]
        if any(all(half.covers(member) for half in halves) for member in members):
            yield refuse("target", "Both sides of the swap hold the same process", "Name two")
