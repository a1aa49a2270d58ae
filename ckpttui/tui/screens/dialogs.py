"""The small dialogs: the log, a signal, a directory, a question."""

import signal
from collections.abc import Callable

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen

from ckpttui.model import Process, State
from ckpttui.tui import paint
from ckpttui.tui.base import Painted, in_order, palette_of
from ckpttui.tui.table.owners import OtherOwner
from ckpttui.tui.widgets.field import Field, directory_named

_SIGNALS = tuple(
    signal.Signals[f"SIG{name}"]
    for name in ("TERM", "INT", "HUP", "KILL", "STOP", "CONT", "USR1", "USR2")
)


class TextDialog(ModalScreen[bool]):
    """Shows text. With a `verb`, Enter answers yes."""

    BINDINGS = in_order(
        ("enter", "dismiss(True)"),
        ("escape,q,?,f10", "dismiss(False)"),
    )

    def __init__(self, title: str, body: Text, verb: str | None = None) -> None:
        super().__init__()
        self._heading, self._body, self._verb = title, body, verb

    def compose(self) -> ComposeResult:
        keys = (
            [("Enter", self._verb), ("Esc", "cancel")]
            if self._verb
            else [("↑↓", "scroll"), ("Esc", "close")]
        )
        with VerticalScroll(classes="dialog") as box:
            box.border_title = paint.line(self._heading)
            yield Painted(self._body + "\n")
            yield Painted(paint.hints(keys, palette_of(self)), classes="keys")


class DirectoryDialog(ModalScreen[None]):
    BINDINGS = in_order(("escape", "dismiss"))

    def __init__(self, question: str, on_answer: Callable[[str], None]) -> None:
        super().__init__()
        self._question, self._on_answer = question, on_answer

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as box:
            box.border_title = paint.line(self._question)
            yield Field(self._accept, placeholder="/scratch/job-17")
            yield Painted(paint.hints([("Enter", "check it"), ("Esc", "cancel")], palette_of(self)))

    def on_mount(self) -> None:
        self.set_focus(self.query_one(Field))

    def _accept(self, answer: str) -> None:
        if answer.strip():
            self.dismiss()
            self._on_answer(directory_named(answer.strip()))


class SignalDialog(ModalScreen[signal.Signals | None]):
    BINDINGS = in_order(
        ("enter", "confirm"),
        ("escape", "dismiss(None)"),
        ("left,up", "choose(-1)"),
        ("right,down,tab", "choose(1)"),
    )

    def __init__(self, processes: list[Process]) -> None:
        super().__init__()
        self._processes = processes
        self._chosen = 0

    def compose(self) -> ComposeResult:
        body = Painted(classes="dialog")
        body.entitle(paint.line("Send a signal"))
        yield body

    def on_mount(self) -> None:
        self.action_choose(0)

    def action_confirm(self) -> None:
        self.dismiss(_SIGNALS[self._chosen])

    def action_choose(self, by: int) -> None:
        palette = palette_of(self)
        self._chosen = (self._chosen + by) % len(_SIGNALS)
        chosen = _SIGNALS[self._chosen]
        names = (
            (f"[{each.name[3:]}]", f"bold {palette.accent}")
            if each is chosen
            else f" {each.name[3:]} "
            for each in _SIGNALS
        )
        lines = [
            paint.line("To ", ", ".join(each.label for each in self._processes)),
            Text(),
            paint.line(*names),
        ]
        cuda = (each for each in self._processes if not isinstance(each, OtherOwner))
        if any(each.state is not State.RUNNING for each in cuda):
            caution = (
                "A process that is not running cannot use the GPU to save its work. Thaw it first."
            )
            lines.append(paint.line((f"! {caution}", palette.locked)))
        keys = paint.hints(
            [("←→", "choose"), ("Enter", f"send {chosen.name}"), ("Esc", "cancel")], palette
        )
        self.query_one(Painted).show(paint.block([*lines, "", keys]))
