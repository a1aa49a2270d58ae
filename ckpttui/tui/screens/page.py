"""The frame of every full screen but the main one: a title above, keys below."""

from textual.app import ComposeResult
from textual.screen import Screen
from textual.widgets import Footer

from ckpttui.tui import paint
from ckpttui.tui.base import Painted, in_order, palette_of


class Page(Screen[None]):
    BINDINGS = in_order(
        ("escape,q,f10", "leave", "back"),
        ("T", "app.theme"),
    )

    def compose(self) -> ComposeResult:
        yield Painted(id="title", classes="bar")
        yield from self.compose_body()
        yield Footer(show_command_palette=False, compact=True)

    def compose_body(self) -> ComposeResult:
        yield from ()

    def redraw(self) -> None:
        """Paint everything from the page's state."""

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self.redraw())

    def on_resize(self) -> None:
        self.call_after_refresh(self.redraw)

    def action_leave(self) -> None:
        if len(self.app.screen_stack) > 1:
            self.app.pop_screen()
        else:
            self.app.exit()

    def frame(self, title: str, simulated: bool) -> None:
        badge = paint.simulated_badge(simulated, palette_of(self))
        self.query_one("#title", Painted).show(paint.line(badge, (title, "bold")))
