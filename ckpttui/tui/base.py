"""What every ckpttui app and widget has: themes, plain terminals, and a safe hang-up."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from rich.segment import Segment
from rich.text import Text
from textual.app import App
from textual.binding import Binding, BindingType
from textual.color import Color
from textual.dom import DOMNode
from textual.events import Event, Key
from textual.filter import LineFilter, NoColor
from textual.message import Message
from textual.message_pump import MessagePump
from textual.theme import Theme
from textual.widgets import Static

from ckpttui.settings.themes import Palette, load_palettes
from ckpttui.support import log
from ckpttui.support.text import ascii_only, printable
from ckpttui.tui.terminal import Terminal

T = TypeVar("T")


class Appearance(NamedTuple):
    theme: str = "dark"
    ascii: bool = False


class _Ascii(LineFilter):
    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [Segment(ascii_only(text), style, control) for text, style, control in segments]


class BaseApp(App[None]):
    CSS_PATH = Path(__file__).with_name("style.tcss")
    TITLE = "ckpttui"
    # With priority, or a dialog or a field would swallow it.
    BINDINGS: ClassVar = [Binding("ctrl+c", "interrupt", show=False, priority=True)]

    def __init__(self, appearance: Appearance) -> None:
        self._plain_filters: list[LineFilter] = [_Ascii()] if appearance.ascii else []
        if os.environ.get("NO_COLOR"):
            self._plain_filters.append(NoColor())  # Textual's own choice is shades of grey
        super().__init__(driver_class=Terminal)
        self.animation_level = "none"
        self.palettes, self.theme_problems = load_palettes()
        foreign = set(self.available_themes) - set(self.palettes)
        for palette in self.palettes.values():
            self.register_theme(_theme_of(palette))
        self.theme = appearance.theme if appearance.theme in self.palettes else "dark"
        for name in foreign:
            self.unregister_theme(name)

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._plain_filters]

    def on_load(self) -> None:
        if not self.is_headless:
            # Left to itself, Textual dies on this with the terminal still in its own mode.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self.exit)
            # With the terminal gone, its shutdown can block for ever, and nothing needs one:
            # transitions have their own process, and stand-ins tidy up after themselves.
            signal.signal(signal.SIGHUP, signal.SIG_DFL)

    def _print_error_renderables(self) -> None:
        """Textual calls this once the terminal is restored, and would print a traceback."""
        if self._exception and self._exit_renderables:
            self._exit_renderables.clear()
            print(printable(log.unexpected(self._exception)), file=sys.stderr)
        super()._print_error_renderables()

    async def on_event(self, event: Event) -> None:
        if isinstance(event, Key) and not event.is_forwarded:
            # The key before this one may have opened a screen that has no widgets yet.
            while not (self.screen.is_mounted or self.return_code is not None):
                await asyncio.sleep(0.001)
        await super().on_event(event)

    def get_key_display(self, binding: Binding) -> str:
        """In words: Textual's signs for these keys have no ASCII form."""
        named = {"enter": "Enter", "escape": "Esc"}.get(binding.key)
        return binding.key_display or named or super().get_key_display(binding)

    def action_interrupt(self) -> None:
        """Quits, which stops no transition. Somebody who has selected text means to copy it."""
        if selected := self.screen.get_selected_text():
            self.copy_to_clipboard(selected)
            self.screen.clear_selection()
        else:
            self.exit()

    def action_theme(self) -> None:
        names = list(self.palettes)
        self.theme = names[(names.index(self.theme) + 1) % len(names)]


class Painted(Static):
    """Shows what `paint` made, and is redrawn only when that differs."""

    def show(self, text: Text) -> None:
        if text != self.content:
            self.update(text, layout=self.styles.height is None or self.styles.height.is_auto)

    def entitle(self, title: Text) -> None:
        if title != getattr(self, "_title_shown", None):
            self._title_shown = self.border_title = title


def in_order(*keys: tuple[str, ...]) -> list[BindingType]:
    """Bindings that act before the next key is looked at.

    Each is its keys and its action and then, to be in the footer, a label and perhaps how to
    write the keys. Over a slow link keys come in a burst. With ordinary bindings, the text after
    a `/` would be taken for commands, and an action could overtake the move that chose its process.
    """

    def bind(key: str, action: str, label: str = "", written: str | None = None) -> Binding:
        return Binding(key, action, label, key_display=written, priority=True)

    return [bind(*each) for each in keys]


def palette_of(node: DOMNode) -> Palette:
    app = node.app
    assert isinstance(app, BaseApp)
    return app.palettes[app.theme]


def post(receiver: MessagePump, callback: Callable[..., object], *arguments: Any) -> None:
    """From any thread: run this on the UI thread, unless the receiver has closed."""
    with suppress(RuntimeError):
        receiver.call_later(callback, *arguments)


def send(receiver: MessagePump, message: Message) -> None:
    """From any thread, unless the receiver has closed."""
    with suppress(RuntimeError):
        receiver.post_message(message)


def in_background(
    receiver: MessagePump,
    work: Callable[[], T],
    on_result: Callable[[T], object],
    on_error: Callable[[str], object],
) -> None:
    """On a daemon thread, which unlike one of Textual's workers cannot hold up quitting."""

    def run() -> None:
        try:
            result = work()
        except Exception as error:
            post(receiver, on_error, log.explain(error))
        else:
            post(receiver, on_result, result)

    threading.Thread(target=run, daemon=True).start()


def _theme_of(palette: Palette) -> Theme:
    return Theme(
        name=palette.name,
        primary=palette.accent,
        secondary=palette.border,
        accent=palette.accent,
        foreground=palette.text,
        background=palette.background,
        surface=palette.background,
        panel=palette.panel,
        warning=palette.locked,
        error=palette.danger,
        success=palette.running,
        dark=palette.dark,
        variables={
            "footer-background": palette.panel,
            "scrollbar": palette.border,
            "scrollbar-background": palette.background,
            "block-cursor-background": palette.selection,
            "block-cursor-foreground": palette.text,
        },
    )
