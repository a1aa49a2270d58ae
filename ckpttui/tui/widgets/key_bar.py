"""The main screen's line of keys. A click on one runs its command."""

from collections.abc import Mapping

from textual import events

from ckpttui.settings.keys import COMMANDS
from ckpttui.tui import arrangement, paint
from ckpttui.tui.base import palette_of
from ckpttui.tui.widgets.lines import Lines

_WHILE_TYPING = (("Enter", "keep the filter"), ("Esc", "clear it"))


class KeyBar(Lines):
    """Unlike Textual's footer, it leaves out a key that would be cut off."""

    def __init__(self, keys: Mapping[str, str], readonly: bool) -> None:
        super().__init__(classes="bar")
        self._keys, self._readonly = keys, readonly
        self._shown: list[tuple[str, str]] = []

    def redraw(self, typing: bool) -> None:
        width = self.app.size.width - 2
        self._shown = [] if typing else arrangement.key_hints(self._keys, self._readonly, width)
        line = paint.hints(self._shown or _WHILE_TYPING, palette_of(self))
        line.rstrip()
        self.show([line] if typing or self._shown else [])

    async def on_click(self, event: events.Click) -> None:
        x = event.x - self.gutter.left
        for key, name in self._shown:
            if (x := x - len(f"{key} {name}  ")) < 0:
                await self.screen.run_action(COMMANDS[name].action)
                return
