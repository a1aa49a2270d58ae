"""A line to type into."""

import asyncio
import os
from collections.abc import Callable

from textual.widgets import Input

from ckpttui.tui.base import in_order


class Field(Input):
    """Enter takes effect before the next key is looked at, so that key is not typed here."""

    BINDINGS = in_order(("enter", "accept"))

    def __init__(self, on_accept: Callable[[str], None], placeholder: str = "") -> None:
        super().__init__(placeholder=placeholder)
        self._on_accept, self.cursor_blink = on_accept, False

    async def action_accept(self) -> None:
        # Enter has priority, so it has overtaken any text that is still in this widget's queue.
        caught_up = asyncio.Event()
        if self.call_later(caught_up.set):
            await caught_up.wait()
        self._on_accept(self.value)


def directory_named(answer: str) -> str:
    """No shell has expanded it, and the processes that will use it have other directories."""
    return os.path.abspath(os.path.expanduser(answer))
