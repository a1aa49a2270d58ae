"""Events as sentences. Pure."""

from ckpttui.model.journal import Event, Kind, Subject
from ckpttui.support import text
from ckpttui.support.command_line import short_name
from ckpttui.support.labels import with_names

_NAME_WIDTH = 30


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
