"""What screenshots.py and animation.py share: jobs to show, and a way to turn SVG into PNG."""

import os
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import click

from ckpttui.demo import fleet
from ckpttui.monitor.snapshots import Monitor
from ckpttui.monitor.wiring import SIMULATION_VARIABLE, open_host
from ckpttui.settings.config import Config
from ckpttui.share.demo_servers import demo_servers
from ckpttui.support.text import MIB
from ckpttui.tui.app import MonitorApp
from ckpttui.tui.base import Appearance

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "tests/kit")]

import pictures  # noqa: E402
from gpu import programs  # noqa: E402
from helpers import cli  # noqa: E402
from sharers import sharing  # noqa: E402

__all__ = ["cli", "pictures"]

_DEMO_BYTES_PER_GIB = 8 * MIB
DIRECTORY = click.Path(file_okay=False, path_type=Path)
demo_option = click.option("--demo", is_flag=True, help="Use stand-ins, to try this script.")
render_option = click.option(
    "--render-only", is_flag=True, help="Only draw the SVGs that an earlier run left in DIRECTORY."
)


class Stage:
    """Starts jobs: on the GPU, or as small stand-ins. They end when the stage does."""

    def __init__(self, cleanup, simulation):
        self._cleanup, self._simulation = cleanup, simulation

    def idle_job(self, gib):
        return self._start(partial(programs.workload, gib), "workload", gib, 0)

    def trainers(self, *gibs):
        def start(gib):
            return self._start(partial(programs.training, ballast_gib=gib), "train.py", gib, 30)

        with ThreadPoolExecutor() as pool:
            return list(pool.map(start, gibs))

    def share_servers(self):
        """Starts a sharer, and servers that get requests but do not fit the card together."""
        enter, terms = self._cleanup.enter_context, ("--turn", "5s", "--no-notice")
        if self._simulation:
            enter(demo_servers(self._simulation))
            enter(sharing("--match", "llm-", "--idle", "5s", *terms))
            return
        os.environ["HF_HUB_DISABLE_UPDATE_CHECK"] = "1"
        self._cleanup.callback(os.chdir, os.getcwd())
        os.chdir(enter(tempfile.TemporaryDirectory()))  # for short names on screen
        pool, stopping = enter(ThreadPoolExecutor()), threading.Event()
        enter(sharing("--match", "serve model-", *terms))
        self._cleanup.callback(stopping.set)
        programs.make_model(weights := Path("weights"), programs.MODEL_GIB)
        flags = programs.cache_flags(weights, open_host().nvml.gpus()[0].total_bytes)
        for name in ("model-a", "model-b", "model-c"):
            Path(name).symlink_to(weights)
            pool.submit(_serve_bursts, Path(name), flags, stopping)

    def _start(self, real, title, gib, percent):
        if not self._simulation:
            return self._cleanup.enter_context(real())
        job = fleet.start_stand_in(self._simulation, f"stand-in {title}", gib * _DEMO_BYTES_PER_GIB)
        self._cleanup.enter_context(job).order("work", percent=percent, bursts=None)
        return job


def _serve_bursts(model, flags, stopping):
    """Runs a server, and asks it for answers for some seconds at a time."""
    chance = random.Random(model.name)
    with programs.serving(model, *flags) as (_, ask):

        def keep_asking():
            with suppress(OSError):  # the server has been stopped
                while not stopping.wait(chance.uniform(2, 7)):
                    ask("w5 w6 w7")
                    until = time.monotonic() + chance.uniform(1, 3)
                    while time.monotonic() < until:
                        ask("w5 w6 w7")

        threading.Thread(target=keep_asking, daemon=True).start()
        stopping.wait()


@contextmanager
def open_stage(demo):
    with ExitStack() as cleanup:
        scratch = cleanup.enter_context(tempfile.TemporaryDirectory())
        os.environ.update(XDG_STATE_HOME=scratch, XDG_CONFIG_HOME=scratch)
        os.environ["CKPTTUI_SYSTEM_CONFIG"] = os.devnull
        simulation = cleanup.enter_context(fleet.empty_simulation()) if demo else None
        if simulation:
            os.environ[SIMULATION_VARIABLE] = str(simulation.directory)
        yield Stage(cleanup, simulation)


def monitor_app():
    """It refreshes often, so that half a minute fills the plot."""
    return MonitorApp(Monitor(host := open_host()), host, Config(refresh=0.4), Appearance())


async def select(pilot, pid):
    table = pilot.app.main.overview.table

    def pids():
        """The row of memory that no CUDA process holds has a key of another kind."""
        return [getattr(row.key, "pid", None) for row in table.rows]

    await pictures.until(pilot, lambda: pid in pids())
    await pilot.press("home", *["down"] * pids().index(pid))


def render(paths, zoom=None):
    """The PNG of each SVG file."""
    if not pictures.has_font():
        raise click.ClickException(
            f"The SVGs are saved, but this host lacks the font {pictures.FONT} to draw them. "
            "Install it, or copy the directory to a host that has it; then use --render-only."
        )
    svgs = [path.read_text(encoding="utf-8") for path in paths]
    cores = min(8, len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(cores, get_context("spawn")) as pool:
        return list(pool.map(partial(pictures.png_of, zoom=zoom), svgs))
