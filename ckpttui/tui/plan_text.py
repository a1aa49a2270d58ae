"""A plan in words, for the dialog that asks before an action. Pure."""

from rich.text import Text

from ckpttui.measure.estimate import plan_seconds
from ckpttui.model import Goal, Process, Snapshot
from ckpttui.model.events import Plan, Request, Verdict
from ckpttui.settings.themes import Palette
from ckpttui.support import text
from ckpttui.support.command_line import shorten
from ckpttui.tui import advice, paint

_MEMBERS_LISTED = 6
_LINE = 72


def load_on(member: Process, plan: Plan, on_screen: Snapshot) -> int | None:
    """The GPU load that the plan would interrupt."""
    pauses = any(move.pid == member.pid and move.step.pauses for move in plan.moves)
    seen = on_screen.process(member.pid)
    return seen.activity.gpu_percent if seen and pauses else None


def describe(
    request: Request, plan: Plan, snapshot: Snapshot, on_screen: Snapshot, palette: Palette
) -> list[Text]:
    listed, more = plan.members[:_MEMBERS_LISTED], plan.members[_MEMBERS_LISTED:]
    is_saved = request.goal is Goal.LOAD
    lines = [x for each in listed for x in _member(each, is_saved, plan, on_screen, palette)]
    if more:
        busy = sum(bool(load_on(each, plan, on_screen)) for each in more)
        lines.append(
            paint.line(
                f"and {len(more)} more", ((f", {busy} busy" if busy else ""), palette.locked)
            )
        )
    if request.disk:
        lines.append(paint.line(("The image goes to ", palette.muted), request.disk))
    if request.wake_rule:
        lines.append(paint.line((f"It {request.wake_rule.outlook()}", f"bold {palette.accent}")))
    if request.saved_in:
        way = "Into " if request.pids else "From "
        lines.append(paint.line((way, palette.muted), request.saved_in))
    if request.stop:
        lines.append(paint.line(("Afterwards the processes are ended", f"bold {palette.locked}")))
    if seconds := plan_seconds(plan, snapshot, request.boost):
        slower = ", plus what the disk takes" if request.disk or request.saved_in else ""
        lines.append(paint.line("Takes about ", (f"{seconds:.1f} s", "bold"), slower))
    elif not (plan.moves or plan.refusals or request.goal.is_staging or request.disk or is_saved):
        lines.append(paint.line("The driver has no step to take."))
    if request.note:
        lines.append(paint.line(("Note: ", palette.muted), request.note))
    signs = {
        Verdict.PASS: ("✓ ", palette.running),
        Verdict.WARN: ("! ", f"bold {palette.locked}"),
        Verdict.REFUSE: ("✗ Refused: ", f"bold {palette.danger}"),
    }
    checks = [paint.line(signs[check.verdict], check.text) for check in plan.checks]
    return [*lines, Text(), *checks] if checks else lines


def _member(
    member: Process, is_saved: bool, plan: Plan, on_screen: Snapshot, palette: Palette
) -> list[Text]:
    """Another process may have the pid of one that is saved."""
    seen = member if is_saved else on_screen.process(member.pid) or member
    where = "in the save" if is_saved else f"now {member.state or 'unknown'}"
    title = member.title or seen.title
    who = paint.line(
        (f"{member.pid} ", "bold"),
        f"{member.user}  ",
        ((f"{title} " if title else ""), palette.staging),
    )
    steps = ", ".join(move.step for move in plan.moves if move.pid == member.pid)
    size = ("about " if member.image_is_estimate else "") + text.size(member.image_bytes)
    idle = f", idle for {text.age(advice.idle_seconds(seen))}" if advice.idle_seconds(seen) else ""
    lines = [
        paint.line(who, shorten(member.command, max(12, _LINE - who.cell_len))),
        paint.line(
            (f"  {size}, {where}{idle}", palette.muted),
            (f" → {steps}" if steps else ""),
        ),
    ]
    if load := load_on(member, plan, on_screen):
        busy = f"  It is busy on the GPU ({load}%): {member.user}'s work stops until it runs again"
        lines.append(paint.line((busy, f"bold {palette.locked}")))
    return lines
