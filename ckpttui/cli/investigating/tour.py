"""`ckpttui tour`, and its plain form."""

import sys
import textwrap

import click

from ckpttui.cli import common
from ckpttui.cli.screen import appearance, check_terminal
from ckpttui.support import text
from ckpttui.tour.displays import Command, Pause, Reading, Result, Sight
from ckpttui.tour.stage import Stage, open_stage
from ckpttui.tour.stops import STOPS


@click.command()
@click.option("--plain", is_flag=True, help="Print lines of text, as into a pipe.")
@click.option(
    "--pause/--no-pause", default=True, help="--no-pause prints every stop without waiting."
)
@common.pass_globals
def tour(options: common.Globals, plain: bool, pause: bool) -> None:
    """Present freezing, parking, sharing and saving, stop by stop.

    Uses the real GPU where there is one, else stand-ins. It touches only processes of its own.
    """
    options.require_writable()
    pause = pause and sys.stdin.isatty()
    full_screen = pause and not plain and sys.stdout.isatty()
    if full_screen:
        options.theme = options.theme or "projector"
        check_terminal(options)
    with open_stage(options.host, options.route) as stage:
        if not full_screen:
            return _print_tour(stage, pause)
        from ckpttui.tui.screens.tour import TourApp

        app = TourApp(stage, appearance(options))
        app.run()
    if app.failure:
        common.print_err(f"ckpttui: {app.failure}")
    sys.exit(common.FAILED if app.failure else app.return_code)


def _print_tour(stage: Stage, pause: bool) -> None:
    for number, stop in enumerate(STOPS, 1):
        if number > 1:
            _print(Pause(), pause)
        common.print_out()
        badge = stop.badge(stage.host.simulated)
        common.print_out(f"{number}. {f'[{badge}] ' if badge else ''}{stop.title}")
        for line in textwrap.wrap(stop.words, 75):
            common.print_out(f"   {line}")
        for sight in stop.visit(stage):
            _print(sight, pause)


def _print(sight: Sight, pause: bool) -> None:
    match sight:
        case Pause() if pause:
            click.prompt("\nPress Enter", "", show_default=False, prompt_suffix=" ", err=True)
        case Command(line):
            common.print_out(f"   $ {line}")
        case Result(line):
            common.print_out(f"     {line}")
        case Reading(now):
            common.print_out(
                f"     {now.state}{', waiting' if now.waiting else ''}: "
                f"GPU {text.size(now.gpu_bytes)}, "
                f"NVIDIA fds {text.figure(now.usage.nvidia_fds)}, "
                f"NVIDIA VMAs {text.figure(now.usage.nvidia_vmas)}, "
                f"RssAnon {text.size(now.usage.rss_anon_bytes)}"
            )
