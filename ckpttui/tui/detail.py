"""The pane about the selected process."""

import textwrap

from rich.text import Text

from ckpttui.model import LADDER, Alarm, Process, Sharing, Snapshot, State
from ckpttui.settings.columns import COLUMNS, NOTHING, state_mark, state_words
from ckpttui.settings.themes import Palette
from ckpttui.support import text
from ckpttui.support.command_line import shorten
from ckpttui.tui import paint

_FIGURES = {
    "gpu_mem": ("GPU memory", "GPU"),
    "rss_anon": ("RssAnon", "Anon"),
    "fds": ("NVIDIA fds", "fds"),
    "vmas": ("NVIDIA VMAs", "VMAs"),
}
_ADVICE = {
    Alarm.LEFT_LOCKED: "Its CUDA calls wait. Thaw it.",
    Alarm.STRANDED: "A restore failed half-way.",
}


def describe(
    process: Process, before: Process | None, snapshot: Snapshot, width: int, palette: Palette
) -> list[Text]:
    """`before` is the process on the other side of its last transfer."""
    colour = paint.state_colour(process, palette)
    state = paint.line(
        (f"{state_mark(process)} {state_words(process, snapshot)}", f"bold {colour}")
    )
    lines = [paint.line(state, _helper_words(process, palette))]
    if width >= len(" → ".join(LADDER)):
        rungs = ((each, colour if each is process.state else palette.muted) for each in LADDER)
        lines.append(paint.line((" → ", palette.muted)).join(map(paint.line, rungs)))
    if process.alarm:
        lines.append(paint.line((_ADVICE[process.alarm], palette.danger)))
    if process.service:
        lines.append(
            paint.line(
                COLUMNS["service"].cell(process, snapshot),
                (f" {process.service.name}", palette.muted),
            )
        )
    label_width = 11 if width >= 29 else 6
    if before:
        lines.append(paint.line((f"{'before':>{label_width + 9}}{'now':>9}", palette.muted)))
    for name, (long, short) in _FIGURES.items():
        label = long if width >= 29 else short
        cell = COLUMNS[name].cell
        earlier = cell(before, snapshot) if before else ""
        lines.append(
            paint.line(
                (f"{label:<{label_width}}{earlier:>9}", palette.muted),
                f"{cell(process, snapshot):>9}",
            )
        )
    remarks = _remarks(process, snapshot, palette)
    # The first remark is the one that matters most, and a short pane must not cut it off.
    urgent = int(len(remarks) > 1 and not process.ledger.in_transition)

    def wrapped(some: list[tuple[str, str]]) -> list[Text]:
        return [
            paint.line((part, style))
            for remark, style in some
            for part in textwrap.wrap(
                text.printable(remark), max(8, width), max_lines=5, placeholder="…"
            )
        ]

    return [lines[0], *wrapped(remarks[:urgent]), *lines[1:], *wrapped(remarks[urgent:])]


def _helper_words(process: Process, palette: Palette) -> Text:
    guard = (" guarded" * bool(process.helper.guarded), palette.accent)
    if process.helper.guarded is False:
        # A running process gets its guard with the freeze, so that is no cause for alarm.
        running = process.state is State.RUNNING
        guard = (" no guard yet", palette.muted) if running else (" unguarded", palette.locked)
    return paint.line(guard, (" boosted" * process.helper.boosted, palette.accent))


def _image_words(process: Process) -> str:
    """What the image takes up, against what it holds."""
    place = process.image
    if process.state is not State.CHECKPOINTED or (place.ram_bytes is None and not place.directory):
        return ""
    words = f"It takes {text.size(process.image_ram_bytes)} of RAM"
    if place.directory:
        words += f" and {text.size(place.disk_bytes)} in {place.directory}"
    return f"{words}, for {text.size(process.image_bytes)} of GPU memory"


def _sharing_words(sharing: Sharing) -> str:
    if sharing.left_alone:
        return f"Shared, but left alone: {sharing.left_alone}"
    words = "Shared: wakes when it has work" if sharing.asleep else "Shared: it has its turn"
    if sharing.wakes:
        wait = text.duration(sharing.waited_seconds / sharing.wakes)
        words += f". {sharing.wakes} wake{'s' * (sharing.wakes != 1)}, mean wait {wait}"
    return words


def _remarks(process: Process, snapshot: Snapshot, palette: Palette) -> list[tuple[str, str]]:
    remarks = []
    if process.ledger.in_transition and process.ledger.record:
        remarks.append(
            (f"{process.ledger.record.goal} by {process.ledger.record.operator}", palette.locked)
        )
    elif process.problem:
        remarks.append((process.problem.capitalize()[:1] + process.problem[1:], palette.locked))
    if (pending := process.ledger.pending) and pending.schedule:
        remarks.append((f"It {pending.outlook(snapshot.taken_at)}", palette.accent))
    elif pending:
        ago = text.age(snapshot.taken_at - pending.since)
        queued = f"{pending.goal} queued by {pending.operator}, {ago} ago. {pending.reason}"
        remarks.append((queued, palette.locked))
    if process.waiting_seconds is not None:
        held = f"Its work has waited {text.age(process.waiting_seconds)} for a thaw"
        remarks.append((held, palette.locked))
    if process.sharing:
        remarks.append((_sharing_words(process.sharing), palette.accent))
    if image := COLUMNS["frozen"].cell(process, snapshot):
        remarks.append((image, palette.frozen))
    if footprint := _image_words(process):
        remarks.append((footprint, palette.frozen))
    if process.waiting is None and process.state is State.CHECKPOINTED:
        remarks.append(("Whether it has work waiting is unknown", palette.muted))
    if process.activity.gpu_idle_seconds is not None and process.state is State.RUNNING:
        load, idle, cpu = (
            COLUMNS[name].cell(process, snapshot) for name in ("gpu_util", "idle", "cpu")
        )
        gpu = f"GPU {load}%" if idle == NOTHING else f"GPU idle {idle}"
        remarks.append((f"{gpu}, CPU {cpu}%", palette.muted))
    if process.container:
        remarks.append((f"container {process.container}", palette.muted))
    age = f", for {COLUMNS['age'].cell(process, snapshot)}" * bool(process.started_at)
    return [*remarks, (f"{process.user}{age}: {shorten(process.command, 140)}", palette.muted)]
