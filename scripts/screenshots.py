"""Regenerates screenshots/. Every figure in them comes from a real GPU.

python scripts/screenshots.py                  the replays, from the shipped recordings
python scripts/screenshots.py --capture DIR    on a GPU host with PyTorch: the live screens
                                               and new recordings, into DIR
python scripts/screenshots.py --from DIR       take those in, then as the first form
"""

import asyncio
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "tests/kit")]

from gpu.programs import training, workload  # noqa: E402
from helpers import cli  # noqa: E402
from pictures import save_png, settle, until  # noqa: E402

from ckpttui.measure import recording  # noqa: E402
from ckpttui.monitor.snapshots import Monitor  # noqa: E402
from ckpttui.monitor.wiring import open_host  # noqa: E402
from ckpttui.settings.config import Config  # noqa: E402
from ckpttui.tui.app import MonitorApp  # noqa: E402
from ckpttui.tui.base import Look  # noqa: E402
from ckpttui.tui.replay import ReplayApp  # noqa: E402

SIZE = (132, 34)


def capture(directory):
    with ExitStack() as running:
        scratch = running.enter_context(tempfile.TemporaryDirectory())
        os.environ.update(XDG_STATE_HOME=scratch, XDG_CONFIG_HOME=scratch)
        with workload(8) as job:
            for name, flags in (("stock", ("--no-guard", "--no-boost")), ("boosted", ())):
                cli("freeze", job.pid, *flags)
                cli("export", "last", "-o", directory / f"{name}.json")
                cli("thaw", job.pid)
        large = running.enter_context(training(ballast_gib=32))
        running.enter_context(training(ballast_gib=6))
        small = running.enter_context(training(ballast_gib=1))
        cli("freeze", small.pid, "--trace")
        cli("thaw", small.pid, "--trace")
        cli("freeze", small.pid, "--trace", "--note", "lent to the large run")
        asyncio.run(drive(directory, large.pid))


async def drive(directory, pid):
    app = MonitorApp(Monitor(host := open_host()), host, Config(refresh=0.3), Look())

    def save(name):
        (directory / f"{name}.svg").write_text(app.export_screenshot(title="ckpttui"))

    def copied():
        timeline = app.memory.timeline_for(pid)
        leg = timeline and timeline.current
        return leg and leg.copied_bytes > 0.75 * (leg.started.image_bytes or 1)

    async with app.run_test(size=SIZE) as pilot:
        await until(pilot, str(pid))
        await asyncio.sleep(3)
        await pilot.press("end", "enter")
        await until(pilot, "RM_CONTROL")
        save("ioctls")
        await pilot.press("escape", "i")
        await until(pilot, "A cell is zero")
        await pilot.press("down", "down", "down")
        await asyncio.sleep(0.3)
        save("image")
        await pilot.press("escape", "home", "f", "b")
        await until(pilot, "Boost will be loaded")
        save("dialog")
        await pilot.press("enter")
        await until(pilot, copied)
        save("monitor")
        await until(pilot, lambda: not app.memory.running)


async def render_replay(name, recordings, theme):
    loaded = [recording.load(recording.SHIPPED / f"{each}.json") for each in recordings]
    app = ReplayApp(loaded, Look(theme))
    async with app.run_test(size=(110, 28)) as pilot:
        await pilot.press("end")
        await settle(pilot)
        save_png(app.export_screenshot(title="ckpttui"), ROOT / f"screenshots/{name}.png")


@click.command(help=__doc__)
@click.option("--capture", "into", type=click.Path(file_okay=False, exists=True, path_type=Path))
@click.option("--from", "source", type=click.Path(file_okay=False, exists=True, path_type=Path))
def main(into, source):
    if into:
        return capture(into)
    for path in source.glob("*.svg") if source else ():
        save_png(path.read_text(), ROOT / f"screenshots/{path.stem}.png")
    for path in source.glob("*.json") if source else ():
        shutil.copyfile(path, recording.SHIPPED / path.name)
    asyncio.run(render_replay("replay", ["stock"], "light"))
    return asyncio.run(render_replay("compare", ["stock", "boosted"], "projector"))


if __name__ == "__main__":
    main()
