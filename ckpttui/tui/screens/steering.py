"""The dialogs that steer sharing: one starts and stops a sharer, and one overrides its rules."""

import os
import shlex
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from msgspec import UNSET
from msgspec.structs import replace
from rich.text import Text

from ckpttui.model import Override, Process, Selection, Snapshot
from ckpttui.model.sharers import SharerInfo
from ckpttui.model.terms import Key, Value, time_left
from ckpttui.settings.config import ShareConfig, memory_cap, positive_seconds, whole_number
from ckpttui.share import launching, overriding, report, summary
from ckpttui.share.launching import Launcher, Start
from ckpttui.support import text
from ckpttui.support.command_line import short_name
from ckpttui.tui import paint
from ckpttui.tui.base import in_background, in_order, palette_of
from ckpttui.tui.screens.form import ROOM, Form, Hints, wrapped

_LABEL_WIDTH, _MOST_NAMED = 10, 4
_DEMO_SECONDS = 5.0  # of idle time and of a turn, so that something happens soon


class SharingDialog(Form[Start | SharerInfo]):
    """Its result is the sharer to start, or the one to stop."""

    BINDINGS = in_order(("i", "time('idle')"), ("t", "time('turn')"), ("x", "stop"))

    def __init__(
        self,
        chosen: tuple[Selection, str] | None,
        snapshot: Snapshot,
        config: ShareConfig,
        launcher: Launcher,
        selected: Process | None,
    ) -> None:
        """`chosen` is what a new sharer would take, and that in words."""
        super().__init__("Sharing", snapshot.simulated)
        self._snapshot = snapshot
        is_demo = snapshot.simulated and config == ShareConfig()
        times = (_DEMO_SECONDS, _DEMO_SECONDS) if is_demo else (config.idle, config.turn)
        self._start: Start | None = Start(chosen[0], *times) if chosen else None
        self._whom = chosen[1] if chosen else ""
        self._launcher = launcher
        self._preview: list[str] | None = None
        self._refusal: str | None = None
        self._budgets: dict[SharerInfo, report.Budget] = {}
        own = selected.sharing.sharer if selected and selected.sharing else None
        self._sharers = sorted(snapshot.sharers, key=lambda each: each.id != own)
        self._stopping: SharerInfo | None = None

    def on_mount(self) -> None:
        def read() -> dict[SharerInfo, report.Budget]:  # a disk may be slow to answer
            return {each: summary.budget_of(each, self._snapshot) for each in self._sharers}

        def show(budgets: dict[SharerInfo, report.Budget]) -> None:
            self._budgets = budgets
            self.redraw()

        in_background(self, read, show, lambda _: None)
        self._look_ahead()

    def action_time(self, name: str) -> None:
        def take(answer: str) -> None:
            if self._start and answer:
                changes: dict[str, Any] = {name: positive_seconds(answer)}
                self._start = self._start._replace(**changes)
                self._look_ahead()

        questions = {
            "idle": "Move a process off the GPU when it has been idle for how long? Such as 30m",
            "turn": "How long may a busy process keep the GPU while another waits? Such as 30s",
        }
        if self._start and not self._stopping:
            self.ask(questions[name], take)

    def action_stop(self) -> None:
        """Each press proposes the next sharer."""
        if sharers := self._sharers:
            at = sharers.index(self._stopping) + 1 if self._stopping else 0
            self._stopping = sharers[at % len(sharers)]
            self.redraw()

    def action_confirm(self) -> None:
        if self._stopping:
            if not launching.why_not_stop(self._stopping):
                self.dismiss(self._stopping)
        elif not self._start or self._preview is not None:
            self.dismiss(self._start)

    def _look_ahead(self) -> None:
        if not (start := self._start):
            return
        self._preview = self._refusal = None

        def show(preview: list[str] | None, refusal: str | None = None) -> None:
            if start is self._start:  # or a later look is on its way
                self._preview, self._refusal = preview, refusal
                self.redraw()

        in_background(self, lambda: self._launcher.preview(start), show, lambda x: show(None, x))

    def content(self) -> tuple[list[Text], list[Hints]]:
        if self._stopping:
            return self._about_stopping(self._stopping)
        stop = [("x", "stop sharing")] if self._sharers else []
        running = [line for each in self._sharers for line in (*self._about(each), Text())]
        if not (start := self._start):
            more = "To share other processes, mark them or filter the list first."
            return [*running, paint.line((more, palette_of(self).muted))], [
                [*stop, ("Esc", "close")]
            ]
        idle, turn = map(text.written_duration, (start.idle, start.turn))
        final = [("Enter", "start sharing")] if self._preview is not None else []
        keys = [[("i", f"idle time: {idle}"), ("t", f"turn: {turn}"), *stop]]
        lines = [*self._about_starting(start), *([Text(), *running[:-1]] if running else [])]
        return lines, [*keys, [*final, ("Esc", "cancel")]]

    def _about_starting(self, start: Start) -> list[Text]:
        palette = palette_of(self)
        lines = wrapped(f"Share {self._whom}", "bold")
        lines += wrapped(
            f"One that is idle for {text.written_duration(start.idle)}, or in another's way, "
            "leaves the GPU until it has work. Sharing goes on when you quit."
        )
        lines += wrapped(f"$ ckpttui share {shlex.join(start.arguments)}", palette.muted, "  ")
        if self._sharers:
            caution = "! This is a second sharer. Neither can move the other's processes."
            lines += wrapped(caution, palette.locked)
        lines.append(Text())
        if self._refusal:
            return lines + wrapped(f"✗ {self._refusal}", f"bold {palette.danger}", "  ")
        for line in self._preview or ["Checking…"]:
            lines += wrapped(line, indent="  ")
        return lines

    def _about(self, sharer: SharerInfo) -> list[Text]:
        palette, room = palette_of(self), self._budgets.get(sharer)
        lines = wrapped(report.headline(sharer, self._snapshot), "bold")
        for label, words in report.details(sharer, room):
            style = {"REJECTED": palette.danger, "warning": palette.locked}.get(label, "")
            for index, part in enumerate(textwrap.wrap(words, ROOM - _LABEL_WIDTH)):
                shown = ("" if index else label).ljust(_LABEL_WIDTH)
                lines.append(paint.line((shown, style or palette.muted), (part, style)))
        return lines

    def _about_stopping(self, sharer: SharerInfo) -> tuple[list[Text], list[Hints]]:
        lines = [*wrapped(report.headline(sharer, self._snapshot), "bold"), Text()]
        keys = [("x", "another sharer")] * (len(self._sharers) > 1) + [("Esc", "cancel")]
        if why := launching.why_not_stop(sharer):
            return lines + wrapped(f"✗ {why}.", palette_of(self).danger, "  "), [keys]
        then = "It thaws the sleepers that fit, and each of the others when there is room for it."
        return lines + wrapped(f"Stop it? {then}"), [[("Enter", "stop it"), *keys]]


class Change(NamedTuple):
    override: Override
    seconds: float | None
    reset: bool


class _Setting(NamedTuple):
    letter: str
    label: str
    meaning: str
    question: str = ""
    parse: Callable[[str], Value] = bool


_SETTINGS: dict[Key, _Setting] = {
    "exempt": _Setting("e", "exempt", "protects it: it is never moved"),
    "priority": _Setting(
        "p", "priority", "a higher one goes first", "A whole number; 0 is usual", whole_number
    ),
    "idle": _Setting(
        "i", "idle time", "after which it leaves the GPU", "Such as 30m or 2h", positive_seconds
    ),
    "max_memory": _Setting(
        "m", "memory cap", "the most GPU memory that it gets", "Such as 20GiB, or none", memory_cap
    ),
}


class TermsDialog(Form[Change]):
    BINDINGS = in_order(
        *((each.letter, f"set('{key}')") for key, each in _SETTINGS.items()),
        ("f", "duration"),
        ("r", "reset"),
    )

    def __init__(self, processes: Sequence[Process], snapshot: Snapshot) -> None:
        super().__init__("Set", snapshot.simulated)
        self._snapshot = snapshot
        self._processes, self._change = processes, Change(Override(""), None, False)

    def action_set(self, key: Key) -> None:
        def put(value: object) -> None:
            changed = replace(self._change.override, **{key: value})
            self._change = self._change._replace(override=changed)

        if key == "exempt":
            is_exempt = all(self._now(each, key)[0] == "yes" for each in self._processes)
            put(UNSET if key in self._change.override.values else not is_exempt)
            return self.redraw()
        setting = _SETTINGS[key]
        question = f"Its {setting.label}? {setting.question}"
        return self.ask(question, lambda answer: put(setting.parse(answer) if answer else UNSET))

    def action_duration(self) -> None:
        def take(answer: str) -> None:
            self._change = self._change._replace(
                seconds=positive_seconds(answer) if answer else None
            )

        self.ask("For how long? Such as 8h; empty for good", take)

    def action_reset(self) -> None:
        if self._can_reset:
            self._change = self._change._replace(reset=not self._change.reset)
            self.redraw()

    def action_confirm(self) -> None:
        if not self._refusal:
            self.dismiss(self._change if self._is_changed else None)

    @property
    def _is_changed(self) -> bool:
        return bool(self._change.override.values or self._change.reset)

    @property
    def _can_reset(self) -> bool:
        authors = (x.author for each in self._processes for x in each.overrides)
        return any(os.geteuid() in (0, author) for author in authors)

    @property
    def _refusal(self) -> str | None:
        wanted = self._change.override
        refusals = (overriding.refusal(each, wanted, self._snapshot) for each in self._processes)
        return next(filter(None, refusals), None)

    def content(self) -> tuple[list[Text], list[Hints]]:
        palette, change = palette_of(self), self._change
        lines = [*wrapped(_names(self._processes), "bold"), Text()]
        for key, setting in _SETTINGS.items():
            held = {self._now(each, key) for each in self._processes}
            value, origin = held.pop() if len(held) == 1 else ("various", "")
            shown = paint.line(value, (f"  {origin}" if origin else "", palette.frozen))
            if key in change.override.values:
                new = _value(key, change.override.values[key])
                shown = paint.line((f"{value} → ", palette.muted), (new, f"bold {palette.locked}"))
            elif not origin:
                shown = paint.line(f"{value:<10}", (setting.meaning, palette.muted))
            lines.append(self._row(setting.letter, setting.label, shown))
        lasts = text.written_duration(change.seconds) if change.seconds else "good"
        lines += [Text(), self._row("f", "for", paint.line(lasts))]
        if self._can_reset:
            does = "its earlier overrides are taken away" if change.reset else "no"
            lines.append(self._row("r", "reset", paint.line(does)))
        if refusal := self._refusal:
            lines += [Text(), *wrapped(f"✗ {refusal}.", palette.danger, "  ")]
        elif not all(each.sharing for each in self._processes):
            lines += [Text(), paint.line(("This applies once it is shared.", palette.muted))]
        final = [("Enter", "set it")] if self._is_changed and not refusal else []
        return lines, [[*final, ("Esc", "cancel")]]

    def _row(self, letter: str, label: str, value: Text) -> Text:
        return paint.line((letter, f"bold {palette_of(self).accent}"), f"  {label:<12}", value)

    def _now(self, process: Process, key: Key) -> tuple[str, str]:
        """The value that applies, and where it came from."""
        now = self._snapshot.uptime or 0
        if process.sharing and (terms := process.sharing.terms):
            origin = terms.origin(key)
            source = origin.source + time_left(origin.until, now) if origin else ""
            return _value(key, terms.value(key)), source
        for each in reversed(process.overrides):
            if key in each.values:
                return _value(key, each.values[key]), each.source + time_left(each.until, now)
        return "-", ""


def _value(key: Key, value: Value) -> str:
    if key == "exempt":
        return "yes" if value else "no"
    if value is None:
        return "none"
    return {"idle": text.written_duration, "max_memory": text.size}.get(key, str)(value)


def _names(processes: Sequence[Process]) -> str:
    names: Iterable[str] = (f"{x.pid} {short_name(x.title, x.command, 40)}" for x in processes)
    return ", ".join(names) if len(processes) <= _MOST_NAMED else f"{len(processes)} processes"
