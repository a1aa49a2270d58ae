"""Takes the screenshots, and the shipped recordings, on a GPU host with PyTorch.

They go into DIRECTORY. Copy its *.png to screenshots/, and its *.json to
ckpttui/history/recordings/. It needs an unused GPU of 50 GiB or more, as much host memory, and
transformers.
"""

import asyncio

import click
import stage
from stage import cli, pictures

from ckpttui.history import recording
from ckpttui.tui.base import Appearance
from ckpttui.tui.screens.replay import ReplayApp

SIZE = (132, 34)
REPLAYS = {"replay": (["stock"], "light"), "compare": (["stock", "boosted"], "projector")}
_HISTORY_SECONDS = 22
_TURNS_SHOWN = 9


def save(app, directory, name):
    svg = app.export_screenshot(title="ckpttui")
    (directory / f"{name}.svg").write_text(svg, encoding="utf-8")


def capture(directory, demo):
    with stage.open_stage(demo) as jobs:
        idle = jobs.idle_job(8)
        for name, flags in (("stock", ("--no-guard", "--no-boost")), ("boosted", ())):
            cli("freeze", idle.pid, *flags)
            (directory / f"{name}.json").unlink(missing_ok=True)
            cli("export", "last", "-o", directory / f"{name}.json")
            cli("thaw", idle.pid)
        large, _, small = jobs.trainers(32, 6, 1)
        asyncio.run(drive(directory, large.pid, small.pid))


async def drive(directory, large, small):
    app, until = stage.monitor_app(), pictures.until

    async def shoot(name):
        await asyncio.sleep(0.3)
        await pictures.settle(pilot)
        save(app, directory, name)

    async def command(*arguments):
        await asyncio.to_thread(cli, *arguments)

    async with app.run_test(size=SIZE) as pilot:
        history = asyncio.create_task(asyncio.sleep(_HISTORY_SECONDS))
        await stage.select(pilot, small)
        await command("freeze", small, "--trace")
        await command("thaw", small, "--trace")
        await command("freeze", small, "--trace", "--note", "lent to the large run")
        await until(pilot, lambda: (seen := app.main.overview.selected.freezer) and seen.note)
        await pilot.press("enter")
        await until(pilot, "RM_")
        await shoot("ioctls")
        await pilot.press("escape", "i")
        await until(pilot, "A cell is zero")
        await pilot.press("down", "down", "down")
        await shoot("image")
        await pilot.press("escape")
        await stage.select(pilot, large)
        await pilot.press("f")
        await until(pilot, "Takes about")
        await shoot("dialog")
        await pilot.press("enter")
        await until(pilot, lambda: (done := app.memory.timeline_for(large)) and done.finished)
        await shoot("transfer")
        await asyncio.sleep(3)
        await command("thaw", large)
        await asyncio.sleep(2)
        await history
        await stage.select(pilot, large)
        await shoot("monitor")


async def share(directory):
    app = stage.monitor_app()
    async with app.run_test(size=SIZE) as pilot:
        overview = app.main.overview

        def is_worth_a_look():
            shared = [x for x in overview.snapshot.processes if x.sharing]
            turns = sum(each.sharing.wakes + 1 for each in shared)
            settled = not any(each.ledger.in_transition for each in shared)
            asking = any((x.waiting_seconds or 0) > 1.5 for x in shared)
            return turns >= _TURNS_SHOWN and settled and asking

        await pictures.until(pilot, lambda: overview.snapshot and is_worth_a_look(), timeout=180)
        await pictures.settle(pilot)
        save(app, directory, "sharing")


def capture_sharing(directory, demo):
    with stage.open_stage(demo) as jobs:
        jobs.share_servers()
        asyncio.run(share(directory))


async def replay(directory, name, recordings, theme):
    app = ReplayApp(
        [recording.load(directory / f"{x}.json") for x in recordings], Appearance(theme)
    )
    async with app.run_test(size=(110, 28)) as pilot:
        await pilot.press("end")
        await pictures.settle(pilot)
        save(app, directory, name)


@click.command(help=__doc__)
@click.argument("directory", type=stage.DIRECTORY)
@stage.demo_option
@stage.render_option
@click.option(
    "--watch",
    is_flag=True,
    help="Start nothing, and take only sharing.png, of the servers that take turns on this host.",
)
def main(directory, demo, render_only, watch):
    directory.mkdir(parents=True, exist_ok=True)
    if watch:
        asyncio.run(share(directory))
    elif not render_only:
        capture(directory, demo)
        capture_sharing(directory.resolve(), demo)
        for name, (recordings, theme) in REPLAYS.items():
            asyncio.run(replay(directory, name, recordings, theme))
    paths = sorted(directory.glob("*.svg"))
    for path, png in zip(paths, stage.render(paths), strict=True):
        path.with_suffix(".png").write_bytes(png)
        print(path.with_suffix(".png"))


if __name__ == "__main__":
    main()
