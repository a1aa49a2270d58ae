"""The pane about the selected process."""

import textwrap

from rich.text import Text

from ckpttui.model import LADDER, Alarm, Process, Snapshot, State
from ckpttui.settings.columns import COLUMNS, state_mark, state_words
from ckpttui.settings.themes import Palette
from ckpttui.support import text
from ckpttui.tui import paint

_FIGURES = {
    "gpu_mem": "GPU memory",
    "rss_anon": "RssAnon",
    "fds": "NVIDIA fds",
    "vmas": "NVIDIA VMAs",
}
_ADVICE = {
    Alarm.LEFT_LOCKED: "Its CUDA calls wait. Thaw it.",
    Alarm.STRANDED: "A restore failed half-way.",
}


def describe(
    process: Process, before: Process | None, snapshot: Snapshot, width: int, palette: Palette
) -> Text:
    """`before` is the process on the other side of its last transfer."""
    colour = paint.state_colour(process, palette)
    state = paint.line((f"{state_mark(process)} {state_words(process)}", f"bold {colour}"))
    lines = [paint.line(state, (_helper_words(process), palette.accent))]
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
    lines.append(paint.line((f"{'before':>20}{'now':>9}", palette.muted)))
    for name, label in _FIGURES.items():
        cell = COLUMNS[name].cell
        earlier = cell(before, snapshot) if before else ""
        lines.append(
            paint.line((f"{label:<11}{earlier:>9}", palette.muted), f"{cell(process, snapshot):>9}")
        )
    remarks = _remarks(process, snapshot, palette)
    # What is wrong matters more than the figures, which are unknown then anyway.
    urgent = int(
        not process.ledger.in_transition and (process.state is None or bool(process.ledger.pending))
    )

    def wrapped(some: list[tuple[str, str]]) -> list[Text]:
        return [
            paint.line((part, style))
            for remark, style in some
            for part in textwrap.wrap(
                text.printable(remark), max(8, width), max_lines=5, placeholder="…"
            )
        ]

    return paint.block(
        [lines[0], *wrapped(remarks[:urgent]), *lines[1:], *wrapped(remarks[urgent:])]
    )


def _helper_words(process: Process) -> str:
    return " guarded" * bool(process.helper.guarded) + " boosted" * process.helper.boosted


def _remarks(process: Process, snapshot: Snapshot, palette: Palette) -> list[tuple[str, str]]:
    remarks = []
    if process.ledger.in_transition and process.ledger.record:
        remarks.append(
            (f"{process.ledger.record.goal} by {process.ledger.record.operator}", palette.locked)
        )
    elif process.problem:
        remarks.append((process.problem.capitalize()[:1] + process.problem[1:], palette.locked))
    if pending := process.ledger.pending:
        ago = text.age(snapshot.taken_at - pending.since)
        queued = f"{pending.goal} queued by {pending.operator}, {ago} ago. {pending.reason}"
        remarks.append((queued, palette.locked))
    if process.waiting_seconds is not None:
        held = f"Its work has waited {text.age(process.waiting_seconds)} for a thaw"
        remarks.append((held, palette.locked))
    if image := COLUMNS["frozen"].cell(process, snapshot):
        remarks.append((image, palette.frozen))
    if process.activity.gpu_idle_seconds is not None and process.state is State.RUNNING:
        load, idle, cpu = (
            COLUMNS[name].cell(process, snapshot) for name in ("gpu_util", "idle", "cpu")
        )
        gpu = f"GPU {load}%" if process.activity.gpu_percent else f"GPU idle {idle}"
        remarks.append((f"{gpu}, CPU {cpu}%", palette.muted))
    if process.container:
        remarks.append((f"container {process.container}", palette.muted))
    return [*remarks, (f"{process.user}: {process.command[:400]}", palette.muted)]
