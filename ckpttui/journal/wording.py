"""Events as sentences, and the names of processes inside a reason. Pure."""

import re
from collections.abc import Iterable, Mapping

from ckpttui.model.journal import Event, Kind, Subject
from ckpttui.support import text
from ckpttui.support.command_line import short_name

_NAME_WIDTH = 30
# A number that is neither a GPU's nor an amount.
_PID = re.compile(
    r"(?<![\w.])(?<!GPU )[0-9]{1,10}(?!\w|\.[0-9]| (?:[KMG]iB|m?s|min|h|d|more|times)\b)"
)
_LABEL_START = re.compile(r"(?<=[0-9]) \(")


def without_labels(reason: str, labels: Iterable[str]) -> str:
    """Leaves only the pid of each of these labels, such as "4121 (train.py)"."""
    if not (known := sorted((x for x in labels if x in reason), key=len, reverse=True)):
        return reason
    pattern = rf"(?<![0-9])(?:{'|'.join(map(re.escape, known))})"
    return re.sub(pattern, lambda found: found[0].partition(" ")[0], reason)


def without_names(reason: str, labels: Iterable[str]) -> str:
    """Nothing tells where an unknown label ends, so the reason ends where one begins."""
    return _LABEL_START.split(without_labels(reason, labels), maxsplit=1)[0]


def with_names(reason: str, names: Mapping[int, str]) -> str:
    """Puts those names in place of their pids."""
    return _PID.sub(lambda found: names.get(int(found[0]), found[0]), reason)


def bare_pids(words: str) -> list[int]:
    """The numbers that may be pids, and that no name follows."""
    return [int(x[0]) for x in _PID.finditer(words) if not words.startswith(" (", x.end())]


def name(subject: Subject, width: int = _NAME_WIDTH) -> str:
    if subject.title or subject.command:
        return short_name(subject.title, subject.command or "", width)
    return "a process" if subject.user == text.UNKNOWN else f"a process of {subject.user}"


def label(subject: Subject) -> str:
    return f"{name(subject)} ({subject.pid})" if subject.pid else name(subject)


def reason(event: Event) -> str:
    names = {each.pid: label(each) for each in event.others if each.pid}
    return with_names(event.reason, names | {event.subject.pid or 0: "it"})


def sentence(event: Event) -> str:
    """What follows the name of its process."""
    why, size = reason(event), text.size(event.gpu_bytes)
    waited = "" if event.wait_seconds is None else text.duration(event.wait_seconds)
    after = f" after a wait of {waited}" if waited else ""
    match event.kind:
        case Kind.SHARED:
            return f"is shared: {why}"
        case Kind.SLEEP | Kind.FREEZE:
            frozen = "went to sleep" if event.kind is Kind.SLEEP else "was frozen"
            frees = f", which frees {size}" if event.gpu_bytes else ""
            return f"{'was parked' if event.parked else frozen}{frees}: {why}"
        case Kind.WAIT:
            need = size if event.gpu_bytes else "room"
            return f"{f'waited {waited}' if waited else 'waits'} for {need}. {why}"
        case Kind.WAKE:
            return f"woke{after}: {why}"
        case Kind.THAW:
            return f"was thawed{after}: {why}"
        case Kind.ROOM:
            return f"got room{after}: {why}"
        case Kind.REFUSAL:
            return f"was refused {size if event.gpu_bytes else 'room'}{after}: {why}"
        case Kind.GAVE_UP:
            return f"stopped waiting after {waited}: {why}"
        case Kind.LEFT_ALONE:
            return f"is left alone: {why}"
        case Kind.UNSHARED:
            return f"is no longer shared: {why}"
        case Kind.GAVE_WAY:
            return f"gave way{f' for {waited}' if waited else ''}, which frees {size}: {why}"
