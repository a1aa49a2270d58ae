"""What a request may not do while part of the host could not be read. Pure."""

from collections.abc import Iterator

from ckpttui.control import checks
from ckpttui.model import Gap, Process, Snapshot
from ckpttui.model.events import Check, Request

UNREADABLE = "unreadable"


def hiding_members(request: Request, snapshot: Snapshot) -> Iterator[Check]:
    """A group is acted on whole or not at all, so every possible member must have been seen."""
    gaps = [gap for gap in snapshot.gaps if _may_hide_a_member(gap, request)]
    if gaps:
        # A slow answer may still come, so it counts as busy, which `--wait` waits for.
        name = checks.BUSY if all(gap.slow for gap in gaps) else UNREADABLE
        more = f" (and {len(gaps) - 1} more)" * (len(gaps) > 1)
        yield checks.refuse(name, f"{gaps[0].message}{more}", gaps[0].remedy, gaps[0].pid)


def hiding_peers(leaving: list[Process], snapshot: Snapshot) -> Iterator[Check]:
    """Whether a process shares GPU memory or uses NCCL with another is read from the other."""
    for process in leaving:
        if snapshot.gaps and (process.usage.ipc_files or process.usage.uses_nccl):
            gap = snapshot.gaps[0]
            unknown = f"{gap.message}, so {process.pid} may have a peer that it cannot lose"
            yield checks.risky(UNREADABLE, unknown, gap.remedy, process.pid)


def _may_hide_a_member(gap: Gap, request: Request) -> bool:
    if gap.pid is None or gap.pid in request.pids:
        return True
    return request.tree and (gap.ancestors is None or bool({*gap.ancestors} & {*request.pids}))
