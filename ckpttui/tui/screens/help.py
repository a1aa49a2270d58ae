"""The help: a page of keys, a page of words, and a page of columns and signs."""

from collections.abc import Mapping

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.screen import ModalScreen

from ckpttui.tui import paint
from ckpttui.tui.base import Painted, in_order, palette_of
from ckpttui.tui.first_frame import HELP_CLOSERS
from ckpttui.tui.help_pages import help_page


class HelpDialog(ModalScreen[None]):
    BINDINGS = in_order(
        ("tab,right", "turn(1)"),
        ("shift+tab,left", "turn(-1)"),
        (",".join(HELP_CLOSERS), "dismiss"),
    )

    def __init__(self, keys: Mapping[str, str], readonly: bool) -> None:
        super().__init__()
        self._keys, self._readonly, self._page = keys, readonly, 0
        self._body, self._hints = Painted(), Painted(classes="keys")

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog"):
            yield from (self._body, self._hints)

    def on_mount(self) -> None:
        self.action_turn(0)

    def action_turn(self, by: int) -> None:
        self._page += by
        page = help_page(self._page, self._keys, self._readonly, palette_of(self))
        box = self.query_one(VerticalScroll)
        box.border_title = page.tabs
        self._body.show(paint.block(page.body))
        self._hints.show(page.hints)
        box.scroll_home(animate=False)
