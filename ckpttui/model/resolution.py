"""Finds the processes that a selection means, for the commands, the API and the screen alike."""

import re
from collections.abc import Callable

from msgspec import Struct

from ckpttui.model.process import Process
from ckpttui.model.selection import Selection
from ckpttui.model.snapshot import Snapshot
from ckpttui.model.states import State
from ckpttui.support.text import UNKNOWN, age

# Yes, no, or why it cannot be told.
_Answer = bool | str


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
    chosen, reasons = set(), {}
    for process in others:
        if not (selection.covers(process) if selection.pids else selection.has_selectors):
            continue
        answers = _answers(selection, process, snapshot)
        if all(answer is True for answer in answers):
            chosen.add(process.pid)
        elif False not in answers:
            reasons[process.pid] = next(each for each in answers if isinstance(each, str))
    # With pids, the tree is theirs and the selectors narrow it. Without, it is that of each match.
    with_trees = Selection(tuple(chosen), selection.tree and not selection.pids)
    left = [each for each in others if each.pid in reasons and not with_trees.covers(each)]
    return Resolution(
        tuple(filter(with_trees.covers, others)), tuple((each, reasons[each.pid]) for each in left)
    )


def _answers(selection: Selection, process: Process, snapshot: Snapshot) -> list[_Answer]:
    def by_name(test: Callable[[], _Answer]) -> _Answer:
        return "it could not be read" if process.user == UNKNOWN else test()

    answers = []
    if match := selection.match:
        answers.append(by_name(lambda: bool(re.search(match, process.command))))
    if selection.user:
        answers.append(by_name(lambda: process.user == selection.user))
    if selection.job:
        answers.append(by_name(lambda: process.job == selection.job))
    if container := selection.container:
        answers.append(by_name(lambda: _in_container(container, process, snapshot)))
    if selection.gpu:
        answers.append(_on_gpu(selection.gpu, process, snapshot))
    if selection.idle:
        answers.append(_idle_for(selection.idle, process))
    return answers


def _in_container(wanted: str, process: Process, snapshot: Snapshot) -> _Answer:
    # A name such as "db" could also be the start of another container's id.
    if any(each.container_name == wanted for each in snapshot.processes):
        return process.container_name == wanted
    if not process.container:
        return False
    if re.fullmatch(r"[0-9a-f]+", wanted) and process.container.startswith(wanted[:12]):
        return True
    unnamed = f"its container's name cannot be read. Use sudo, or the id {process.container}"
    return False if process.container_name else unnamed


def _on_gpu(wanted: str, process: Process, snapshot: Snapshot) -> _Answer:
    indexes = snapshot.gpu_indexes(process)
    if indexes is None:
        return "its GPU is not known"
    if wanted.isdecimal():
        return int(wanted) in indexes
    return any(gpu.index in indexes and gpu.uuid.startswith(wanted) for gpu in snapshot.gpus)


def _idle_for(wanted: float, process: Process) -> _Answer:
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
