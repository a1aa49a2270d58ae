"""Finds the processes that a selection means, for the commands, the API and the screen alike."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from msgspec import Struct

from ckpttui.model.gpu import Gpu
from ckpttui.model.process import Process
from ckpttui.model.selection import Selection
from ckpttui.model.snapshot import Snapshot
from ckpttui.model.states import State
from ckpttui.support.groups import gid_of
from ckpttui.support.text import UNKNOWN, age

# Yes, no, or why it cannot be told.
Answer = bool | str

_RETITLED = "it has overwritten the command line and the environment that it started with"


class Resolution(Struct, frozen=True):
    selected: tuple[Process, ...]
    # Not selected, although nothing that is known of them rules them out; each with the reason.
    undecided: tuple[tuple[Process, str], ...] = ()

    @property
    def pids(self) -> tuple[int, ...]:
        return tuple(process.pid for process in self.selected)

    @property
    def doubts(self) -> list[str]:
        return [f"{each.label} is left out: {reason}" for each, reason in self.undecided]


def resolve(selection: Selection, snapshot: Snapshot, own_pid: int) -> Resolution:
    """`snapshot` is of the whole host. A caller that uses CUDA is in it, hence `own_pid`."""
    others = [process for process in snapshot.processes if process.pid != own_pid]
    answers = {
        each.pid: meets(selection, each, snapshot)
        for each in others
        if (selection.covers(each) if selection.pids else selection.has_selectors)
    }
    # With pids, the tree is theirs and the selectors narrow it. Without, it is that of each match.
    if selection.tree and not selection.pids:
        matches = {pid for pid, answer in answers.items() if answer is True}
        for each in others:
            if not matches.isdisjoint(each.ancestors):
                answers[each.pid] = _is_not_excluded(selection, each)
    return Resolution(
        tuple(each for each in others if answers.get(each.pid) is True),
        tuple((each, why) for each in others if isinstance(why := answers.get(each.pid), str)),
    )


def meets(selection: Selection, process: Process, snapshot: Snapshot) -> Answer:
    """Whether the process meets every selector. The selection's pids are not looked at."""
    answers = []
    if selection.gpu:
        answers.append(_any(_on_gpu(gpu, process, snapshot) for gpu in selection.gpu))
    if selection.idle:
        answers.append(_idle_for(selection.idle, process))
    by_name = []
    if selection.match:
        by_name.append(_matches(selection, process))
    if selection.exclude:
        by_name.append(_is_not_excluded(selection, process))
    if selection.user:
        by_name.append(process.user in selection.user or str(process.uid) in selection.user)
    if selection.group:
        by_name.append(any(gid_of(each) in process.gids for each in selection.group))
    if selection.title:
        by_name.append(_has_title(selection.title, process))
    if selection.job:
        by_name.append(_in_job(selection.job, process))
    if selection.pod:
        by_name.append(_in_pod(selection.pod, process))
    if selection.container:
        by_name.append(_any(_in_container(x, process, snapshot) for x in selection.container))
    answers += ["it could not be read"] if by_name and process.user == UNKNOWN else by_name
    if False in answers:
        return False
    return next((each for each in answers if isinstance(each, str)), True)


def unknown_gpus(selection: Selection, snapshot: Snapshot) -> list[str]:
    """The values of `gpu` that name none of this host's."""
    return [name for name in selection.gpu if not any(_is_named(x, name) for x in snapshot.gpus)]


def _any(answers: Iterable[Answer]) -> Answer:
    given = list(answers)
    return True in given or next((each for each in given if each), False)


def _has_match(patterns: tuple[str, ...], command: str) -> bool:
    return any(re.search(pattern, command) for pattern in patterns)


def _matches(selection: Selection, process: Process) -> Answer:
    if _has_match(selection.match, process.command):
        return True
    for launcher in process.launchers:
        if _has_match(selection.match, launcher.command):
            if selection.tree:
                return True
            if process.retitled:
                return f"{_RETITLED}, but its ancestor {launcher.pid} matches. Add --tree"
    return _RETITLED if process.retitled else False


def _is_not_excluded(selection: Selection, process: Process) -> bool:
    """A launcher's command line stands in for one that the process has overwritten."""
    commands = [process.command]
    if selection.tree or process.retitled:
        commands += [launcher.command for launcher in process.launchers]
    return not any(_has_match(selection.exclude, command) for command in commands)


def _has_title(patterns: tuple[str, ...], process: Process) -> Answer:
    """A title may come from the environment, which only the owner and root can read."""
    if process.title and _has_match(patterns, process.title):
        return True
    return "its title cannot be read without permission" if process.is_forbidden else False


def _in_job(wanted: tuple[str, ...], process: Process) -> Answer:
    if process.job is None:
        return _RETITLED if process.retitled else False
    if process.job in wanted or "*" in wanted:
        return True
    return False if process.job.isdecimal() else "the number of its job cannot be read"


def _in_pod(patterns: tuple[str, ...], process: Process) -> Answer:
    if not (process.pod and any(fnmatchcase(process.pod, each) for each in patterns)):
        return False
    if process.annotations is None:
        return "its pod's annotations cannot be read"
    return ("share", "true") in process.annotations


def _in_container(wanted: str, process: Process, snapshot: Snapshot) -> Answer:
    # A name such as "db" could also be the start of another container's id.
    if any(each.container_name == wanted for each in snapshot.processes):
        return process.container_name == wanted
    if not process.container:
        return False
    if re.fullmatch(r"[0-9a-f]+", wanted) and process.container.startswith(wanted[:12]):
        return True
    unnamed = f"its container's name cannot be read. Use sudo, or the id {process.container}"
    return False if process.container_name else unnamed


def _is_named(gpu: Gpu, name: str) -> bool:
    return gpu.index == int(name) if name.isdecimal() else gpu.uuid.startswith(name)


def _on_gpu(wanted: str, process: Process, snapshot: Snapshot) -> Answer:
    indexes = snapshot.gpu_indexes(process)
    if indexes is None:
        return "its GPU is not known"
    return any(gpu.index in indexes and _is_named(gpu, wanted) for gpu in snapshot.gpus)


def _idle_for(wanted: float, process: Process) -> Answer:
    if process.state not in (State.RUNNING, None) or process.gpu_bytes == 0:
        return False  # idle time is only counted for one that runs and holds a GPU
    seconds = process.activity.gpu_idle_seconds
    if seconds is None:
        return "whether it is idle is not known"
    if seconds < wanted and process.activity.idle_is_lower_bound:
        return (
            f"it has been idle for {age(seconds)}, and was not watched before that. "
            "An open screen or `ckpttui metrics` keeps count"
        )
    return seconds >= wanted
