"""`ckpttui share`."""

import dataclasses
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from ckpttui.cli import common, selecting
from ckpttui.errors import BadSettings
from ckpttui.model import Selection
from ckpttui.settings.config import ShareConfig, command_words, positive_seconds

if TYPE_CHECKING:
    from ckpttui.share.sharer import Sharer

_seconds, _words = common.parsed_by(positive_seconds), common.parsed_by(command_words)


@click.command()
@click.argument("pids", nargs=-1, type=common.PID)
@selecting.selector_options
@click.option("--tree", is_flag=True, help="Their descendants too.")
@click.option("--turn", metavar="TIME", callback=_seconds, help="A busy one's least turn: 30s.")
@click.option("--quiet", metavar="TIME", callback=_seconds, help="A pause that ends a turn: 0.25s.")
@click.option("--before-freeze", metavar="CMD", callback=_words, help="Run this before a freeze.")
@click.option("--after-thaw", metavar="CMD", callback=_words, help="Run this after a thaw.")
@click.option("--dry-run", is_flag=True, help="Say what it would do now, and exit.")
@common.boost_option
@common.driver_option
@common.pass_globals
def share(
    options: common.Globals,
    /,
    pids: tuple[int, ...],
    selection: Selection,
    tree: bool,
    dry_run: bool,
    boost: bool | None,
    **given: Any,
) -> None:
    """Keep freezing the idle, and thaw them when they have work.

    It looks after the processes that the selectors name, those that start later included, and
    makes room by freezing the least recently used. Here --idle selects nothing: it says after how
    long a process is frozen, 10m by default.

    \b
    Examples:
      ckpttui share --match ipykernel --idle 30m
      ckpttui share --match 'transformers serve' --turn 10s
      ckpttui --demo share --match llm- --idle 5s --turn 5s
    """
    options.boost = options.boost if boost is None else boost
    given = {k: v for k, v in (given | {"idle": selection.idle}).items() if v is not None}
    rules = dataclasses.replace(options.config.share, **given)
    selection = _selection(replace(selection, pids=pids, idle=None), tree, rules)
    if not options.config.guard:
        raise click.UsageError("Only the guard can tell when a process has work. Switch it on")
    for hook in filter(None, (rules.before_freeze, rules.after_thaw)):
        if not shutil.which(hook[0]):
            raise click.UsageError(f"There is no program {hook[0]!r} to run. Give its full path")
    if options.host.simulated:
        common.tell(common.SIMULATED)
    if dry_run:
        return _forecast(options, selection, rules)
    options.require_writable()
    from ckpttui.share.activation import LOOK_SIGNAL
    from ckpttui.share.sharer import Sharer

    on_screen = options.demo and sys.stdin.isatty() and sys.stdout.isatty()
    if options.demo:
        _add_rivals()
    config = dataclasses.replace(options.config, share=rules)
    tell = (lambda _: None) if on_screen else _tell_with_time
    sharer = Sharer(selection, config, options.host, options.route, tell)
    if on_screen:
        return _run_behind_the_screen(sharer, options)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as nohup leaves it
            signal.signal(number, lambda *_: sharer.stop())
    signal.signal(LOOK_SIGNAL, lambda *_: sharer.look_now())
    raise click.exceptions.Exit(common.DONE if sharer.run() else common.FAILED)


def _selection(given: Selection, tree: bool, rules: ShareConfig) -> Selection:
    if not (given.pids or given.has_selectors):
        names = ("match", "user", "gpu", "container", "job", "all", "tree")
        try:
            given = Selection(**{name: getattr(rules, name) for name in names})
        except ValueError as error:
            raise BadSettings(f"In the config's [share]: {error}") from None
    if not (given.pids or given.has_selectors):
        raise click.UsageError(
            "Say which processes to share: pids, --match, --user, --gpu, --container, --job or "
            "--all, here or in the config's [share]"
        )
    return replace(given, tree=tree or given.tree)


def _forecast(options: common.Globals, selection: Selection, rules: ShareConfig) -> None:
    from ckpttui.share.forecast import forecast

    monitor = options.monitor()
    snapshot = monitor.snapshot()
    found = selecting.find(selection, snapshot)
    if not found.selected:
        return common.say("No CUDA process matches now. It would wait for one.")
    traits = {each.id: each.traits for each in monitor.snapshot(Selection(found.pids)).processes}
    selected = tuple(replace(each, traits=traits.get(each.id)) for each in found.selected)
    for line in forecast(selected, selection, snapshot, rules):
        common.say(line)
    return None


def _tell_with_time(line: str) -> None:
    common.tell(f"{time.strftime('%H:%M:%S')} {line}")


def _add_rivals() -> None:
    from ckpttui.demo.gpu import Simulation
    from ckpttui.monitor.wiring import SIMULATION_VARIABLE
    from ckpttui.share.rivals import rivals

    simulation = Simulation(Path(os.environ[SIMULATION_VARIABLE]))
    click.get_current_context().with_resource(rivals(simulation))


def _run_behind_the_screen(sharer: "Sharer", options: common.Globals) -> None:
    from concurrent.futures import ThreadPoolExecutor

    from ckpttui.cli.screen import open_monitor

    with ThreadPoolExecutor(1) as pool:
        sharing = pool.submit(sharer.run)
        try:
            open_monitor(options)
        finally:
            sharer.stop()
        sharing.result()
