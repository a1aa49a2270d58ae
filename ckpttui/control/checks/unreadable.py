"""Refuses the requests that are unsafe while part of the host cannot be read. Pure."""

from collections.abc import Iterator

from ckpttui.control import checks
from ckpttui.model import Process, ReadFailure, Snapshot
from ckpttui.model.events import Check, Request

UNREADABLE = "unreadable"


def hiding_members(request: Request, snapshot: Snapshot) -> Iterator[Check]:
    """A group is acted on whole or not at all, so every possible member must have been seen."""
    read_failures = [
        failure for failure in snapshot.read_failures if _may_hide_a_member(failure, request)
    ]
    if read_failures:
        # A slow answer may still come, so it counts as busy, which `--wait` waits for.
        name = checks.BUSY if all(failure.slow for failure in read_failures) else UNREADABLE
        more = f" (and {len(read_failures) - 1} more)" if len(read_failures) > 1 else ""
        yield checks.refuse(
            name, f"{read_failures[0].message}{more}", read_failures[0].remedy, read_failures[0].pid
        )


def hiding_peers(leaving: list[Process], snapshot: Snapshot) -> Iterator[Check]:
    """An unread process may be the peer of a member that uses NCCL or shared GPU memory."""
    for process in leaving:
        if snapshot.read_failures and process.usage.may_have_peers:
            failure = snapshot.read_failures[0]
            unknown = f"{failure.message}, so {process.pid} may have a peer that it cannot lose"
            yield checks.risky(UNREADABLE, unknown, failure.remedy, process.pid)


def _may_hide_a_member(failure: ReadFailure, request: Request) -> bool:
    if failure.pid is None or failure.pid in request.pids:
        return True
    return request.tree and (
        failure.ancestors is None or bool({*failure.ancestors} & {*request.pids})
    )
