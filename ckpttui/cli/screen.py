"""The way from the command line into the TUI."""

import gc
import sys
from typing import TYPE_CHECKING

import click

from ckpttui.cli.common import Globals, tell
from ckpttui.cli.streams import Streams
from ckpttui.settings.themes import theme_files
from ckpttui.settings.tomlfile import suggest

if TYPE_CHECKING:
    from ckpttui.tui.base import Look


def check_terminal(options: Globals) -> None:
    """Whatever can be wrong is said before the screen is taken over."""
    name = (options.theme or options.config.theme).lower()
    if name not in theme_files():
        raise click.UsageError(f"There is no theme {name!r}. {suggest(name, theme_files())}")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise click.UsageError("The screen needs a terminal. For plain text, run `ckpttui list`.")


def look(options: Globals) -> "Look":
    from ckpttui.tui.base import Look

    return Look((options.theme or options.config.theme).lower(), Streams.ascii)


def open_monitor(options: Globals) -> None:
    gc.disable()  # importing Textual makes a lot of objects and no garbage
    from ckpttui.tui.app import MonitorApp

    app = MonitorApp(
        options.monitor(),
        options.host,
        options.config,
        look(options),
        options.readonly,
        options.route,
    )
    # A key should wait neither for a full collection nor for the thread that draws the plot.
    gc.freeze()
    gc.enable()
    sys.setswitchinterval(0.001)
    app.run()
    for line in app.parting_words():
        tell(line)
    sys.exit(app.return_code)
