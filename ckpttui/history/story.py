"""A recorded transition in words, the same for the screen and for `history`."""

import time

from ckpttui.history.diagnosis import diagnose
from ckpttui.history.recording import Summary
from ckpttui.measure.timeline import Leg, Timeline
from ckpttui.model.events import Figures
from ckpttui.support import text

TITLES = ("ID", "WHEN", "WHAT", "OUTCOME", "SIZE", "TIME", "PATH", "PROCESSES")
FIGURE_NAMES = ("NVIDIA fds", "VMAs", "RssAnon")


def path_words(summary: Summary) -> str:
    return ("boosted" if summary.boosted else "stock") + " SIMULATED" * summary.simulated


def name(summary: Summary) -> str:
    return f"{path_words(summary)} {summary.goal}"


def result(summary: Summary) -> str:
    size = f" of {text.size(summary.bytes)}" * bool(summary.bytes)
    return f"{name(summary)}{size}: {summary.outcome} in {text.duration(summary.seconds)}"


def when(summary: Summary, zone: bool = False) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S" + " %Z" * zone, time.localtime(summary.began_at))


def row(summary: Summary) -> tuple[str, ...]:
    members = (
        f"{each.pid} {text.clip(each.command or '', 40)}".strip() for each in summary.members
    )
    return (
        summary.id,
        when(summary),
        summary.goal,
        summary.outcome,
        "-" if summary.bytes == 0 else text.size(summary.bytes),
        text.duration(summary.seconds),
        path_words(summary),
        ", ".join(members),
    )


def heading(summary: Summary) -> list[str]:
    _, date, goal, outcome, size, seconds, path, members = row(summary)
    by = f" by {summary.operator}" * bool(summary.operator) + f": {summary.note}" * bool(
        summary.note
    )
    used = summary.settings
    return [
        f"{goal} of {members}, {date}{by}",
        f"{outcome}: {size} in {seconds}, {path}",
        f"{'; '.join(dict.fromkeys(used.gpus))}, driver {used.driver} ({used.route}), "
        f"{used.cpus} CPUs, THP {used.thp}, Linux {used.kernel}",
    ]


def account(timeline: Timeline) -> list[str]:
    """Each step with its phases and what it changed, then the diagnosis."""
    lines = []
    for leg in timeline.legs:
        phases = ", ".join(f"{name} {text.duration(spent)}" for name, spent in leg.phases().items())
        lines.append(f"{leg.started.pid} {leg}" + f": {phases}" * (leg.copies and bool(phases)))
        lines += [
            f"    {line}" for line in (changes(leg), leg.finished and leg.finished.error) if line
        ]
    return lines + [f"{line}." for line in [diagnose(timeline)] if line]


def figures(seen: Figures) -> tuple[str, str, str]:
    fds, vmas = text.figure(seen.nvidia_fds), text.figure(seen.nvidia_vmas)
    return fds, vmas, text.size(seen.rss_anon_bytes)


def changes(leg: Leg) -> str:
    if not (leg.finished and leg.finished.before and leg.finished.after):
        return ""
    pairs = zip(
        FIGURE_NAMES, figures(leg.finished.before), figures(leg.finished.after), strict=True
    )
    return ", ".join(f"{name} {old} → {new}" for name, old, new in pairs if old != new)
