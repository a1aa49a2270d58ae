"""Every reason to refuse a request, or to warn of it. See docs/safety.md."""

from ckpttui.model.events import Check, Verdict

BUSY, STOPPED, TRACED = "busy", "stopped", "traced"


def refuse(name: str, message: str, remedy: str | None, pid: int | None = None) -> Check:
    """Refuses something that cannot work. Unlike with `risky`, `--force` does not help."""
    return Check(name, Verdict.REFUSE, message, remedy, pid)


def risky(name: str, message: str, remedy: str, pid: int | None = None) -> Check:
    return Check(name, Verdict.REFUSE, message, remedy, pid, forceable=True)


def warn(name: str, message: str, remedy: str | None, pid: int | None = None) -> Check:
    return Check(name, Verdict.WARN, message, remedy, pid)
