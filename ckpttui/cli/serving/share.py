"""`ckpttui share`."""

import dataclasses
import os
import queue
import signal
import sys
import threading
import time
from contextlib import closing, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from ckpttui.cli import common, selecting
from ckpttui.deploy.units import report_ready
from ckpttui.errors import BadSelection, BadSettings
from ckpttui.model import Selection
from ckpttui.settings.config import Config, command_words, positive_seconds
from ckpttui.share import host_checks, last_config, report
from ckpttui.share.settings import ConfigFiles, Settings, SettingsSource

if TYPE_CHECKING:
    from ckpttui.share.sharer import Sharer

_MOST_UNPRINTED_LINES = 10_000
_LONGEST_WAIT_FOR_MEMBERS = 3.0
_DONE_CHECK_INTERVAL = 2.0
_seconds, _words = common.parsed_by(positive_seconds), common.parsed_by(command_words)


@click.command()
@click.argument("pids", nargs=-1, type=common.PID)
@selecting.sharing_selector_options
@click.option("--tree", is_flag=True, help="Their descendants too.")
@click.option(
    "--turn",
    metavar="TIME",
    callback=_seconds,
    help="How long a busy process keeps the GPU while another waits. 30s by default.",
)
@click.option(
    "--quiet",
    metavar="TIME",
    callback=_seconds,
    help="A pause in its work of this length ends its turn early. 0.25s by default.",
)
@click.option(
    "--before-freeze", metavar="CMD", callback=_words, help="Run this before a freeze or a park."
)
@click.option("--after-thaw", metavar="CMD", callback=_words, help="Run this after a thaw.")
@click.option(
    "--on-wait",
    metavar="CMD",
    callback=_words,
    help="Run this when a process has waited 5s.",
)
@click.option(
    "--notice/--no-notice",
    default=None,
    help="Tell a process's owner of a long wait, on its stderr. On by default.",
)
@click.option(
    "--keep-asleep/--no-keep-asleep", default=None, help="Stop without thawing, for a restart."
)
@click.option(
    "--park/--no-park",
    default=None,
    help="Make room by parking where possible (the default), or only by freezing.",
)
@click.option("--dry-run", is_flag=True, help="Say what it would do now, and exit.")
@click.option("--launched", is_flag=True, hidden=True, help="The screen has started it.")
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
    launched: bool,
    boost: bool | None,
    **given: Any,
) -> None:
    """Move idle processes off the GPU, and thaw them on work.

    It looks after the processes that the selectors name, those that start later included. When one
    wakes, starts or grows, it makes room by parking or freezing the least recently used. Here
    --idle selects nothing: it says after how long a process is frozen, 10m by default.

    \b
    Examples:
      ckpttui share --match ipykernel --idle 30m
      ckpttui share --match 'transformers serve' --turn 10s
      ckpttui --demo share --match llm- --idle 5s --turn 5s
    """
    options.boost = options.boost if boost is None else boost
    on_screen = options.demo and sys.stdin.isatty() and sys.stdout.isatty()
    if on_screen:
        given["notice"] = False  # a stand-in's stderr is the terminal that the screen is drawn on
    given = {k: v for k, v in (given | {"idle": selection.idle}).items() if v is not None}
    named = replace(selection, pids=pids, idle=None, tree=tree)
    loader = _SettingsLoader(options, named, given)
    if options.host.simulated:
        common.print_err(common.SIMULATED)
    if dry_run:
        return _forecast(options, loader.read())
    options.require_writable()
    settings = SettingsSource(loader.files, loader.load, loader.load_first)
    from ckpttui.share.sharer import Sharer

    if options.demo:
        from ckpttui.cli.screen import add_demo_servers

        add_demo_servers(click.get_current_context())
    printer = _Printer()
    print_out = (lambda _: None) if on_screen else printer.put
    sharer = Sharer(settings, options.host, options.route, print_out)
    if on_screen:
        return _run_behind_the_screen(sharer, options)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as nohup leaves it
            signal.signal(number, lambda *_: sharer.stop())
    signal.signal(signal.SIGUSR1, lambda *_: sharer.stop(for_restart=True))
    with closing(printer):
        all_well = sharer.run(partial(_detach, sharer, pids) if launched else report_ready)
    raise click.exceptions.Exit(common.DONE if all_well else common.FAILED)


class _SettingsLoader:
    """Reads the config, and puts the command line's selectors and options over it."""

    def __init__(self, options: common.Globals, named: Selection, given: dict[str, Any]) -> None:
        self.files = ConfigFiles(options.config_path)
        self._options, self._named, self._given = options, named, given

    def read(self) -> Settings:
        return self._checked(self._options.read_config(), tolerant=False)

    def load(self, tolerant: bool = False) -> Settings:
        """Also keeps a copy of the config, for a restart."""
        main = self.files.find_main()
        with nullcontext() if self._options.demo else last_config.kept_if_usable(main):
            return self._checked(self._options.read_config(), tolerant)

    def load_first(self) -> Settings:
        """If sleepers have nobody else to wake them, it makes do with what can be used."""
        sleepers = report.stranded_sleepers(self._options.monitor().snapshot())
        if all(each.is_forbidden for each in sleepers):
            return self.load()
        try:
            return self.load(tolerant=True)
        except (BadSettings, BadSelection) as error:
            if not (copy := last_config.latest_copy(self.files.paths)):
                raise
            settings = self._checked(self._options.read_config(copy), tolerant=True)
            return settings._replace(rejection=str(error))

    def _checked(self, config: Config, tolerant: bool) -> Settings:
        named, share = self._named, dataclasses.replace(config.share, **self._given)
        selection = named
        if not (named.pids or named.has_selectors):
            selection = replace(share.selection, tree=named.tree or bool(share.tree))
        if not (selection.pids or selection.has_selectors):
            raise BadSelection(
                "Say which processes to share: pids, --match, --user, --gpu, --container, --job, "
                "--title, --group or --all, here or in the config's [share]"
            )
        if not config.guard:
            raise BadSettings("Only the guard can tell when a process has work. Switch it on")
        snapshot = self._options.monitor().snapshot(Selection())
        errors = list(host_checks.errors(selection, share, snapshot))
        if errors and not tolerant:
            raise errors[0]
        self._options.config = config
        config = dataclasses.replace(config, share=dataclasses.replace(share, tree=selection.tree))
        warnings = (*map(str, errors), *host_checks.warnings(selection, config, snapshot))
        return Settings(selection, config, warnings)


def _forecast(options: common.Globals, settings: Settings) -> None:
    from ckpttui.room import spill
    from ckpttui.share.forecast import forecast

    for warning in settings.warnings:
        common.print_err(f"warning: {warning}")
    monitor = options.monitor()
    snapshot = spill.with_disk(monitor.snapshot(), settings.config)
    found = selecting.find(settings.selection, snapshot)
    if not found.selected:
        return common.print_out("No CUDA process matches now. It would wait for one.")
    traits = {each.id: each.traits for each in monitor.snapshot(Selection(found.pids)).processes}
    selected = tuple(replace(each, traits=traits.get(each.id)) for each in found.selected)
    for line in forecast(selected, snapshot, settings.config.share, os.geteuid()):
        common.print_out(line)
    return None


class _Printer:
    """Prints on a thread of its own, so that a terminal which takes no output delays nobody."""

    def __init__(self) -> None:
        self._lines: queue.Queue[str | None] = queue.Queue(_MOST_UNPRINTED_LINES)
        self._thread = threading.Thread(target=self._print, daemon=True)
        self._thread.start()

    def put(self, line: str) -> None:
        with suppress(queue.Full):  # the log file has it all the same
            self._lines.put_nowait(f"{time.strftime('%H:%M:%S')} {line}")

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join()

    def _print(self) -> None:
        for line in iter(self._lines.get, None):
            with suppress(OSError):
                common.print_err(line)


def _detach(sharer: "Sharer", pids: tuple[int, ...]) -> None:
    """Tells the screen that it runs, and lets go of the screen's pipes.

    Nobody watches over it then, so it ends by itself when it can have nothing more to do: when the
    processes that it was given have ended, or the demo has.
    """
    from ckpttui.host import procfs
    from ckpttui.monitor.wiring import SIMULATION_VARIABLE
    from ckpttui.share.launching import READY

    named, simulation = [], os.environ.get(SIMULATION_VARIABLE)
    for pid in pids:
        with suppress(*procfs.GONE):
            named.append(procfs.identify(pid))

    def stop_when_done() -> None:
        while not (simulation and not os.path.isdir(simulation)):
            if pids and all(map(procfs.is_known_to_have_exited, named)):
                break
            time.sleep(_DONE_CHECK_INTERVAL)
        sharer.stop()

    common.print_out(READY)
    with open(os.devnull, "w") as nowhere:
        for fd in (1, 2):
            os.dup2(nowhere.fileno(), fd)
    threading.Thread(target=stop_when_done, daemon=True).start()


def _run_behind_the_screen(sharer: "Sharer", options: common.Globals) -> None:
    from concurrent.futures import ThreadPoolExecutor

    from ckpttui.cli.screen import open_monitor

    with ThreadPoolExecutor(1) as pool:
        sharing = pool.submit(sharer.run)
        try:
            monitor, deadline = options.monitor(), time.monotonic() + _LONGEST_WAIT_FOR_MEMBERS
            while time.monotonic() < deadline and not sharing.done():
                if any(each.sharing for each in monitor.snapshot().processes):
                    break  # the screen opens on a shared process
                time.sleep(0.05)
            open_monitor(options)
        finally:
            sharer.stop()
        sharing.result()
