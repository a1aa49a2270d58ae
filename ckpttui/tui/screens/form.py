"""What the dialogs that take typed values have in common."""

import textwrap
from collections.abc import Callable
from typing import TypeVar

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen

from ckpttui.support import text
from ckpttui.tui import paint
from ckpttui.tui.base import Painted, in_order, palette_of
from ckpttui.tui.widgets.field import Field

T = TypeVar("T")
Hints = list[tuple[str, str]]

ROOM = 73  # for a line of text


class Form(ModalScreen[T | None]):
    """Text, with keys below it that change values or ask for one."""

    AUTO_FOCUS = "VerticalScroll"
    BINDINGS = in_order(("enter", "confirm"), ("escape", "cancel"))

    def __init__(self, heading: str, simulated: bool) -> None:
        super().__init__()
        self.heading, self._simulated = heading, simulated
        self._field = Field(self._answered)
        self._take_answer: Callable[[str], None] | None = None  # while a value is being typed
        self._mistake: str | None = None

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog"):
            yield Painted(id="body")
            with Vertical(classes="keys"):
                yield from (self._field, Painted(id="options"))

    def on_mount(self) -> None:
        self._field.display = False
        self.redraw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action == "cancel" or not self._take_answer

    def action_cancel(self) -> None:
        if self._take_answer:
            self._close_field()
        else:
            self.dismiss(None)

    def content(self) -> tuple[list[Text], list[Hints]]:
        """The text, and the rows of keys."""
        raise NotImplementedError

    def redraw(self) -> None:
        palette, (lines, rows) = palette_of(self), self.content()
        if self._take_answer:
            rows = [[("Enter", "take it"), ("Esc", "leave it as it is")]]
        keys = [paint.hints(row, palette) for row in rows if row]
        mistake = wrapped(self._mistake or "", f"bold {palette.danger}")
        badge = paint.simulated_badge(self._simulated, palette)
        self.query_one(VerticalScroll).border_title = paint.line(badge, self.heading)
        self.query_one("#body", Painted).show(paint.block([*lines, ""]))
        self.query_one("#options", Painted).show(paint.block([*mistake, *keys]))

    def ask(
        self,
        question: str,
        take_answer: Callable[[str], None],
        so_far: str | None = None,
        max_length: int = 0,
    ) -> None:
        """`take_answer` raises `ValueError` for a bad one."""
        self._take_answer, field = take_answer, self._field
        field.max_length = max_length
        field.placeholder, field.value, field.display = question, so_far or "", True
        self.set_focus(field)
        self.redraw()

    def _answered(self, answer: str) -> None:
        assert self._take_answer
        try:
            self._take_answer(answer.strip())
        except ValueError as error:
            self._mistake = str(error)
            return self.redraw()
        return self._close_field()

    def _close_field(self) -> None:
        self._take_answer, self._mistake, self._field.display = None, None, False
        self.set_focus(self.query_one(VerticalScroll))
        self.redraw()


def wrapped(words: str, style: str = "", indent: str = "") -> list[Text]:
    parts = textwrap.wrap(
        text.printable(words), ROOM, subsequent_indent=indent, break_on_hyphens=False
    )
    return [paint.line((part, style)) for part in parts]
