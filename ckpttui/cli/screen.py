"""The way from the command line into the TUI."""

import gc
import os
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ckpttui.cli.common import Globals, print_err
from ckpttui.cli.streams import Streams
from ckpttui.model import Snapshot
from ckpttui.settings.preferences import PreferenceFile
from ckpttui.settings.themes import load_palette, theme_files
from ckpttui.settings.tomlfile import suggest

if TYPE_CHECKING:
    from ckpttui.share.launching import Launcher, Start
    from ckpttui.tui.base import Appearance

# On a host that is slower than this to read, the screen opens without its first list.
_LONGEST_FIRST_SNAPSHOT = 0.5
_DEMO_SERVERS_ADDED = "The demo adds llm-a, llm-b and llm-c, which must take turns"
_HAS_DEMO_SERVERS = "ckpttui.has_demo_servers"


def check_terminal(options: Globals) -> None:
    """Whatever can be wrong is said before the screen is taken over."""
    name = (options.theme or options.config.theme).lower()
    if name not in theme_files():
        raise click.UsageError(f"There is no theme {name!r}. {suggest(name, theme_files())}")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise click.UsageError("The screen needs a terminal. For plain text, run `ckpttui list`.")


def appearance(options: Globals) -> "Appearance":
    from ckpttui.tui.base import Appearance

    return Appearance(_theme_name(options), Streams.ascii)


def open_monitor(options: Globals) -> None:
    gc.disable()  # the imports make a lot of objects and no garbage
    # After each of its many system calls, the snapshot's thread waits this long for the imports.
    sys.setswitchinterval(0.0001)
    first_snapshot = _begin_snapshot(options)
    from ckpttui.tui.first_frame import FirstFrame
    from ckpttui.tui.table.layout import TableLayout

    preference_file = PreferenceFile()
    preferences, palette = preference_file.load(), load_palette(_theme_name(options))
    with closing(FirstFrame(options.config.keys, options.readonly, palette)) as first_frame:
        if snapshot := first_snapshot():
            first_frame.show(snapshot, TableLayout(options.config.columns, preferences))
        # A key should wait neither for the imports nor, later, for the thread that draws the plot.
        sys.setswitchinterval(0.001)
        from ckpttui.tui.app import MonitorApp

        app = MonitorApp(
            options.monitor(),
            options.host,
            options.config,
            appearance(options),
            options.readonly,
            options.route,
            preferences,
            preference_file,
        )
        app.make_launcher = partial(_launcher, options, click.get_current_context())
        app.first_frame, app.first_snapshot = first_frame, snapshot
        gc.freeze()  # or a key would wait for a full collection
        gc.enable()
        app.run()
    for line in app.exit_summary_lines():
        print_err(line)
    sys.exit(app.return_code)


def add_demo_servers(context: click.Context) -> None:
    """They last as long as the command."""
    from ckpttui.demo.gpu import Simulation
    from ckpttui.monitor.wiring import SIMULATION_VARIABLE
    from ckpttui.share.demo_servers import demo_servers

    context.with_resource(demo_servers(Simulation(Path(os.environ[SIMULATION_VARIABLE]))))
    context.meta[_HAS_DEMO_SERVERS] = True


def _launcher(options: Globals, context: click.Context) -> "Launcher":
    from ckpttui.share.launching import Launcher

    def after_start(start: "Start", kill: Callable[[], None]) -> str | None:
        adds = start.selection.all and not context.meta.get(_HAS_DEMO_SERVERS)
        context.call_on_close(kill)  # the screen may quit while the servers start
        if adds:
            add_demo_servers(context)
            context.call_on_close(kill)  # before they go, or it would log their deaths
        return _DEMO_SERVERS_ADDED if adds else None

    return Launcher(options.arguments, after_start) if options.demo else Launcher(options.arguments)


def _theme_name(options: Globals) -> str:
    if options.theme:
        return options.theme.lower()
    name = PreferenceFile().load().theme_over(options.config.theme)
    return name if name in theme_files() else options.config.theme


def _begin_snapshot(options: Globals) -> Callable[[], Snapshot | None]:
    """Reads the host on another thread. The function that it returns waits for the result."""
    monitor, taken = options.monitor().sibling(patient=False), []

    def take() -> None:
        with suppress(Exception):  # the screen's own first refresh meets it again, and reports it
            taken.append(monitor.snapshot())

    def result() -> Snapshot | None:
        if thread.is_alive():
            thread.join(_LONGEST_FIRST_SNAPSHOT)
        return taken[0] if taken else None

    thread = threading.Thread(target=take, daemon=True)
    with suppress(RuntimeError):  # no thread to spare
        thread.start()
    return result
