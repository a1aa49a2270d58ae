"""Describes a recorded transition in text, for both the screen and the commands."""

import time

from ckpttui.history.diagnosis import diagnose
from ckpttui.history.recording import Summary
from ckpttui.measure.timeline import StepRecord, Timeline
from ckpttui.model.events import Figures
from ckpttui.support import text
from ckpttui.support.command_line import shorten

TITLES = ("ID", "WHEN", "WHAT", "OUTCOME", "SIZE", "TIME", "BOOST", "PROCESSES")
FIGURE_NAMES = ("NVIDIA fds", "VMAs", "RssAnon")


def path_words(summary: Summary) -> str:
    path = "boosted" if summary.boosted else "stock"
    return f"{path} SIMULATED" if summary.simulated else path


def name(summary: Summary) -> str:
    return f"{path_words(summary)} {summary.goal}"


def result(summary: Summary) -> str:
    size = f" of {text.size(summary.bytes)}" if summary.bytes else ""
    return f"{name(summary)}{size}: {summary.outcome} in {text.duration(summary.seconds)}"


def when(summary: Summary, zone: bool = False) -> str:
    layout = "%Y-%m-%d %H:%M:%S %Z" if zone else "%Y-%m-%d %H:%M:%S"
    return time.strftime(layout, time.localtime(summary.began_at))


def row(summary: Summary) -> tuple[str, ...]:
    members = (f"{each.pid} {shorten(each.command or '', 40)}".strip() for each in summary.members)
    boosted = "yes" if summary.boosted else "no"
    return (
        summary.id,
        when(summary),
        summary.goal,
        summary.outcome,
        "-" if summary.bytes == 0 else text.size(summary.bytes),
        text.duration(summary.seconds),
        f"{boosted}, SIMULATED" if summary.simulated else boosted,
        ", ".join(members),
    )


def heading(summary: Summary) -> list[str]:
    _, date, goal, outcome, size, seconds, _, members = row(summary)
    by = f" by {summary.operator}" if summary.operator else ""
    note = f": {summary.note}" if summary.note else ""
    used = summary.settings
    return [
        f"{goal} of {members}, {date}{by}{note}",
        f"{outcome}: {size} in {seconds}, {path_words(summary)}",
        f"{'; '.join(dict.fromkeys(used.gpus))}, driver {used.driver} ({used.route}), "
        f"{used.cpus} CPUs, THP {used.thp}, Linux {used.kernel}",
    ]


def account(timeline: Timeline) -> list[str]:
    """Lists each step with its phases and what it changed, and then the diagnosis."""
    lines = []
    for step_record in timeline.step_records:
        phases = ", ".join(
            f"{name} {text.duration(spent)}" for name, spent in step_record.phases().items()
        )
        step = f"{step_record.started.pid} {step_record}"
        lines.append(f"{step}: {phases}" if step_record.copies and phases else step)
        lines += [
            f"    {line}"
            for line in (changes(step_record), step_record.finished and step_record.finished.error)
            if line
        ]
    return lines + [f"{line}." for line in [diagnose(timeline)] if line]


def figures(seen: Figures) -> tuple[str, str, str]:
    fds, vmas = text.figure(seen.nvidia_fds), text.figure(seen.nvidia_vmas)
    return fds, vmas, text.size(seen.rss_anon_bytes)


def changes(step_record: StepRecord) -> str:
    if not (step_record.finished and step_record.finished.before and step_record.finished.after):
        return ""
    pairs = zip(
        FIGURE_NAMES,
        figures(step_record.finished.before),
        figures(step_record.finished.after),
        strict=True,
    )
    return ", ".join(f"{name} {old} → {new}" for name, old, new in pairs if old != new)
