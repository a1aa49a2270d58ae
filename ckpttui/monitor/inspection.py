"""Gathers what the inspector shows of one process."""

from typing import NamedTuple

import psutil

from ckpttui.driver.peer import request_and_answer_fds
from ckpttui.errors import CkpttuiError, NoPermission, ProcessGone
from ckpttui.history.store import History
from ckpttui.host import procfs
from ckpttui.host.deadline import Deadlines, Overdue
from ckpttui.measure.timeline import StepRecord, Timeline
from ckpttui.model import Process, ServiceThread
from ckpttui.records.host import Host

_DEADLINE = 5.0
_TRANSITIONS_SHOWN = 2
_CLOCK_SLACK = 2.0  # a start time is known only to the second of boot


class Inspection(NamedTuple):
    service: ServiceThread | None
    pipes: list[tuple[str, int, str]]
    fds: dict[int, str]
    vmas: list[procfs.Mapping]
    step_records: list[StepRecord]
    rss_anon_bytes: int | None


def inspect(process: Process, host: Host, earlier: Inspection | None = None) -> Inspection:
    """With an `earlier` poll, the history is read again only if the process has changed."""
    try:
        return Deadlines().call(process.id, _DEADLINE, lambda: _inspect(process, host, earlier))
    except Overdue:
        raise CkpttuiError("/proc is slow to answer for it") from None
    except PermissionError:
        raise NoPermission from None
    except (*procfs.GONE, psutil.NoSuchProcess):
        raise ProcessGone from None
    except (OSError, psutil.Error) as error:
        raise CkpttuiError(f"could not read it ({error}). Try again") from None


def _inspect(process: Process, host: Host, earlier: Inspection | None) -> Inspection:
    pid, prefix = process.pid, host.device_prefix
    if not procfs.is_alive(process.id):
        raise ProcessGone
    files = procfs.open_files(pid)
    service = procfs.service_thread(pid, process.service.tid) if process.service else None
    numbers = request_and_answer_fds(process.service.name) if process.service else ()
    fds = {fd: path for fd, path in sorted(files.items()) if path.startswith(prefix)}
    unchanged = earlier and earlier.fds == fds and earlier.service == service
    return Inspection(
        service,
        [
            (role, fd, files.get(fd, "closed"))
            for role, fd in zip(("request", "answer"), numbers, strict=False)
        ],
        fds,
        [each for each in procfs.mappings(pid) if each.path.startswith(prefix)],
        earlier.step_records if earlier and unchanged else _last_step_records(pid, History(host)),
        procfs.status(pid).number("RssAnon"),
    )


def _last_step_records(pid: int, history: History) -> list[StepRecord]:
    born = psutil.Process(pid).create_time() - _CLOCK_SLACK
    own = [
        summary
        for summary in history.summaries()[0]
        if summary.began_at > born and any(member.pid == pid for member in summary.members)
    ]
    timelines = (
        Timeline.of(history.load(each.id).events) for each in own[:_TRANSITIONS_SHOWN][::-1]
    )
    return [
        step_record
        for timeline in timelines
        for step_record in timeline.step_records
        if step_record.started.pid == pid
    ]
