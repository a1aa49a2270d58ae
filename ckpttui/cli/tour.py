"""`ckpttui tour`, and its plain form."""

import sys
import textwrap

import click

from ckpttui.cli import common
from ckpttui.cli.screen import check_terminal, look
from ckpttui.support import text
from ckpttui.tour.sights import Command, Pause, Reading, Result, Sight
from ckpttui.tour.stage import Stage, open_stage
from ckpttui.tour.stops import STOPS


@click.command()
@click.option("--plain", is_flag=True, help="Print lines of text, as into a pipe.")
@click.option(
    "--pause/--no-pause", default=True, help="--no-pause prints every stop without waiting."
)
@common.pass_globals
def tour(options: common.Globals, plain: bool, pause: bool) -> None:
    """Walk a room through a freeze and a thaw, a key a step.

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
        from ckpttui.tui.tour import TourApp

        app = TourApp(stage, look(options))
        app.run()
    if app.failure:
        common.tell(f"ckpttui: {app.failure}")
    sys.exit(common.FAILED if app.failure else app.return_code)


def _print_tour(stage: Stage, pause: bool) -> None:
    for number, stop in enumerate(STOPS, 1):
        if number > 1:
            _print(Pause(), pause)
        common.say()
        common.say(f"{number}. {'[SIMULATED] ' * stage.host.simulated}{stop.title}")
        for line in textwrap.wrap(stop.words, 75):
            common.say(f"   {line}")
        for sight in stop.visit(stage):
            _print(sight, pause)


def _print(sight: Sight, pause: bool) -> None:
    match sight:
        case Pause() if pause:
            click.prompt("\nPress Enter", "", show_default=False, prompt_suffix=" ", err=True)
        case Command(line):
            common.say(f"   $ {line}")
        case Result(line):
            common.say(f"     {line}")
        case Reading(now):
            common.say(
                f"     {now.state}{', waiting' * bool(now.waiting)}: "
                f"GPU {text.size(now.gpu_bytes)}, "
                f"NVIDIA fds {text.figure(now.usage.nvidia_fds)}, "
                f"NVIDIA VMAs {text.figure(now.usage.nvidia_vmas)}, "
                f"RssAnon {text.size(now.usage.rss_anon_bytes)}"
            )
