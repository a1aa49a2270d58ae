"""The pane about the selected process."""

import textwrap

from rich.text import Text

from ckpttui.measure.places import places_of
from ckpttui.measure.timeline import StepRecord
from ckpttui.model import AWAY, LADDER, Alarm, Process, Snapshot, State
from ckpttui.model.terms import describe_overrides, describe_terms
from ckpttui.room import obstacles
from ckpttui.settings.columns import COLUMNS, NOTHING, compact, state_mark, state_words
from ckpttui.settings.themes import Palette
from ckpttui.support import text
from ckpttui.support.command_line import shorten
from ckpttui.tui import advice, bars, paint
from ckpttui.tui.table.owners import EXPLANATIONS, OtherOwner
from ckpttui.tui.widgets import sharing

_FIGURES = {
    "gpu_mem": "GPU memory",
    "rss_anon": "RAM (RssAnon)",
    "fds": "NVIDIA fds",
    "vmas": "NVIDIA VMAs",
}
_LABEL_WIDTH, _FIGURE_WIDTH, _COMPACT_WIDTH = 13, 10, 7
_ADVICE = {
    Alarm.LEFT_LOCKED: "Its CUDA calls wait. Thaw it.",
    Alarm.STRANDED: "A restore failed half-way.",
}

Remark = tuple[str, str]  # its words and its style


def describe(
    process: Process,
    before: Process | None,
    snapshot: Snapshot,
    size: tuple[int, int],
    palette: Palette,
    thaw_key: str | None = None,
    step: StepRecord | None = None,
) -> list[Text]:
    """`before` is the process on the other side of its last transfer. `step` is under way."""
    (width, height), colour = size, paint.state_colour(process, palette)
    state = f"{state_mark(process)} {state_words(process, snapshot)}"
    figures = _figures(process, before, snapshot, width, palette)
    figures.append(_service_thread(process, snapshot, width, palette))
    places = places_of(process, step)
    bar = [bars.of_process(places, width, palette)] if places else []
    urgent = _wrapped(_urgent_remarks(process, snapshot, palette, thaw_key), width)
    # In a short pane the figures stay in sight, and a long remark is cut off instead.
    if len(urgent) > (room := max(2, height - 1 - len(bar) - len(figures))):
        urgent = urgent[:room]
        urgent[-1] = paint.line(urgent[-1], " …")
    lines = [paint.line((state, f"bold {colour}")), *bar, *urgent, *figures]
    lines += _wrapped(_other_remarks(process, snapshot, palette), width)
    ladder = (State.RUNNING, State.PARKED) if process.parked else LADDER
    if width >= len(" → ".join(LADDER)) and len(lines) < height:
        rungs = ((each, colour if each is process.state else palette.muted) for each in ladder)
        lines.insert(1, paint.line((" → ", palette.muted)).join(map(paint.line, rungs)))
    return lines


def describe_other(
    owner: OtherOwner, snapshot: Snapshot, width: int, palette: Palette
) -> list[Text]:
    indexes = {gpu.uuid: gpu.index for gpu in snapshot.gpus}
    remarks = [(EXPLANATIONS[owner.kind], palette.text)]
    remarks += [
        (f"{text.size(each.bytes)} on GPU {indexes[each.gpu_uuid]}", palette.text)
        for each in owner.shares or ()
    ]
    remarks += [(each, palette.muted) for each in _origin(owner, snapshot) if owner.started_at]
    return [paint.line((f"· {owner.kind}", "bold")), *_wrapped(remarks, width)]


def _sentence(phrase: str) -> str:
    return f"{phrase[:1].upper()}{phrase[1:]}."


def _wrapped(remarks: list[Remark], width: int) -> list[Text]:
    return [
        paint.line((part, style))
        for remark, style in remarks
        for part in textwrap.wrap(
            text.printable(remark), max(8, width), max_lines=6, placeholder="…"
        )
    ]


def _figures(
    process: Process, before: Process | None, snapshot: Snapshot, width: int, palette: Palette
) -> list[Text]:
    tight = before is not None and width < _LABEL_WIDTH + 2 * _FIGURE_WIDTH
    each = _COMPACT_WIDTH if tight else _FIGURE_WIDTH

    def line(label: str, earlier: str, now: str, style: str = "") -> Text:
        earlier = earlier.rjust(max(0, width - _LABEL_WIDTH - each))
        return paint.line(
            (f"{label:<{_LABEL_WIDTH}}{earlier}", palette.muted), (now.rjust(each), style)
        )

    def cell(name: str, of: Process | None) -> str:
        shown = COLUMNS[name].cell(of, snapshot) if of else ""
        return compact(shown) if tight else shown

    heading = [line("", "before", "now", palette.muted)] if before else []
    return heading + [
        line(label, cell(name, before), cell(name, process)) for name, label in _FIGURES.items()
    ]


def _service_thread(process: Process, snapshot: Snapshot, width: int, palette: Palette) -> Text:
    label, status = "Service thread ", COLUMNS["service"].cell(process, snapshot).split()[-1]
    if process.service and len(f"{label}{process.service.tid} {status}") <= width:
        label += str(process.service.tid)
    return paint.line((label, palette.muted), status.rjust(width - len(label)))


def _urgent_remarks(
    process: Process, snapshot: Snapshot, palette: Palette, thaw_key: str | None
) -> list[Remark]:
    """What is happening to it, or is in its way."""
    remarks, entry = [], process.ledger
    if process.alarm:
        remarks.append((_ADVICE[process.alarm], palette.danger))
    if entry.in_transition and entry.record:
        remarks.append((f"{entry.record.operator} started a {entry.record.goal}.", palette.locked))
    elif process.problem:
        remarks.append((_sentence(process.problem), palette.locked))
    if process.parked:
        parked = (
            f"{text.size(process.parked_bytes)} is parked. Its host copy takes {_copy(process)}."
        )
        remarks.append((parked, palette.frozen))
    if process.waiting and not entry.in_transition:
        remarks.append((f"It waits for {sharing.wanted(process)}.", palette.locked))
    if entry.pending:
        ago = text.age(snapshot.taken_at - entry.pending.since)
        queued = f"{entry.pending.operator} queued a {entry.pending.goal} {ago} ago."
        remarks.append((queued, palette.locked))
    if move := advice.move_elsewhere(process, snapshot):
        offer = f" {thaw_key} thaws it there." if thaw_key else ""
        remarks.append((f"{move.why}.{offer}", palette.accent))
    if obstacle := obstacles.why_waiting(process, snapshot):
        remarks.append((obstacle, palette.locked))
    elif entry.wake and not entry.wake.shared:
        remarks.append((f"It {entry.wake.outlook(snapshot.uptime)}.", palette.accent))
    if process.sharing and process.sharing.left_alone and not process.sharing.is_exempt:
        remarks.append((f"Shared, but left alone: {process.sharing.left_alone}.", palette.accent))
    terms, now = process.sharing.terms if process.sharing else None, snapshot.uptime or 0
    if terms and terms.origins:
        remarks += [(_sentence(each), palette.accent) for each in describe_terms(terms, now)]
    elif process.overrides and not terms:
        once = (f"Once shared: {each}." for each in describe_overrides(process.overrides, now))
        remarks += [(each, palette.accent) for each in once]
    if call := _last_work(process):
        remarks.append((call, palette.text))
    if process.state in AWAY and not (process.sharing and process.is_asleep):
        remarks.append((_who_froze(process, snapshot), palette.frozen))
    return remarks


def _other_remarks(process: Process, snapshot: Snapshot, palette: Palette) -> list[Remark]:
    remarks = [_guard(process, palette)]
    if image := _image_words(process):
        remarks.insert(0, (image, palette.frozen))
    if (parking := process.helper.parking) and parking.obstacle:
        remarks.append((f"It cannot be parked: {parking.obstacle}.", palette.muted))
    if process.sharing and (terms := process.sharing.terms) and not terms.origins:
        remarks += [(_sentence(each), palette.muted) for each in describe_terms(terms, 0)]
    if process.sharing and (wakes := process.sharing.wakes):
        wait = text.duration(process.sharing.waited_seconds / wakes)
        how_often = "once, after" if wakes == 1 else f"{wakes} times, on average after"
        remarks.append((f"It woke {how_often} {wait}.", ""))
    if process.waiting is None and process.state is State.CHECKPOINTED:
        remarks.append(("Whether it has work waiting is unknown.", palette.muted))
    if process.activity.gpu_idle_seconds is not None and process.state is State.RUNNING:
        load, idle, cpu = (
            COLUMNS[name].cell(process, snapshot) for name in ("gpu_util", "idle", "cpu")
        )
        gpu = f"GPU load {load}%" if idle == NOTHING else f"GPU idle {idle}"
        remarks.append((f"{gpu}, CPU {cpu}%", palette.muted))
    return remarks + [(each, palette.muted) for each in _origin(process, snapshot)]


def _origin(process: Process, snapshot: Snapshot) -> list[str]:
    """Who started it, when, where and how."""
    age = f" {COLUMNS['age'].cell(process, snapshot)} ago" if process.started_at else ""
    place = f" in container {process.container}" if process.container else ""
    return [f"Started by {process.user}{age}{place}:", shorten(process.name, 140)]


def _guard(process: Process, palette: Palette) -> Remark:
    helper = process.helper
    boost = ", boost is on" if helper.boosted else ""
    if helper.guarded:
        return f"The guard is on{boost}.", palette.muted
    if helper.guarded is None:
        return f"The guard may be off{boost}.", palette.muted
    before_first_step = process.ledger.in_transition and not process.step and process.gpu_bytes
    runs = process.state is State.RUNNING or (process.state is None and before_first_step)
    if runs and not helper.guard_obstacle:
        return f"A freeze adds the guard{boost}.", palette.muted
    if runs:
        return f"It cannot be guarded: {helper.guard_obstacle}.", palette.locked
    return f"The guard is off{boost}. A CUDA call can kill it while it is frozen.", palette.locked


def _last_work(process: Process) -> str:
    """Names the call that keeps it awake, or that woke it."""
    call, seconds = process.helper.last_work_call, process.helper.seconds_since_work
    if not call:
        return ""
    if process.waiting:
        return f"Held call: {call}"
    ago = "" if seconds is None or seconds < 1 else f", {text.age(seconds)} ago"
    return f"Last work: {call}{ago}"


def _who_froze(process: Process, snapshot: Snapshot) -> str:
    if not (freezer := process.freezer):
        return "Who parked it is unknown." if process.parked else "Frozen by another tool."
    verb = "Parked" if process.parked else "Frozen"
    words = f"{verb} by {freezer.operator} {text.age(snapshot.taken_at - freezer.at)} ago"
    return f"{words}: {freezer.note}" if freezer.note else f"{words}."


def _image_words(process: Process) -> str:
    """What the image holds, against what it takes up."""
    place = process.image
    if process.host_copy_bytes and process.state not in AWAY:
        return f"Its host copy for the next park takes {_copy(process)}."
    if process.state is not State.CHECKPOINTED:
        spare = process.helper.spare_bytes
        return f"{text.size(spare)} of RAM is prepared for its image." if spare else ""
    about = "about " if process.image_is_estimate else ""
    words = f"Its image holds {about}{text.size(process.image_bytes)}"
    if place.ram_bytes is not None or place.directory:
        words += f", and takes {text.size(process.image_ram_bytes)} of RAM"
    if place.directory:
        words += f" and {text.size(place.disk_bytes)} in {place.directory}"
    if process.bytes_in_host_copy:
        parked = text.size(process.bytes_in_host_copy)
        words += f". {parked} of it was parked, and that host copy takes {_copy(process)}"
    return f"{words}."


def _copy(process: Process) -> str:
    on_disk = process.host_copy_disk_bytes
    in_ram = f"{text.size(process.host_copy_bytes)} of RAM"
    return f"{in_ram} and {text.size(on_disk)} of disk" if on_disk else in_ram
