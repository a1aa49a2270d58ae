"""Films a freeze on a GPU host with PyTorch, and writes DIRECTORY/freeze.gif for the README.

It plays at the speed at which it happened. It needs 40 GiB free on the GPU, and as much host
memory. The frames stay in DIRECTORY/frames.
"""

import asyncio
import io
import itertools
import time

import click
import stage
from PIL import Image
from stage import pictures

SIZE = (101, 28)
_ZOOM = 0.7
_LEAD_IN_SECONDS = 14  # not filmed: it fills the plot
_FRAME_AT_REST, _FRAME_IN_TRANSFER = 0.7, 0.1
_LAST_FRAME_MS = 2500
_FRAME_NAMES = "[0-9]" * 6 + ".svg"


async def film(frames, pid):
    """Each frame is named after the millisecond at which it was taken."""
    app = stage.monitor_app()

    async def roll(interval, until):
        deadline = time.monotonic() + 60
        while not until():
            assert time.monotonic() < deadline, f"It got stuck:\n{pictures.screen_text(app)}"
            await asyncio.sleep(interval)
            name = f"{round((time.monotonic() - began) * 1000):06}.svg"
            (frames / name).write_text(app.export_screenshot(title="ckpttui"), encoding="utf-8")

    async def hold(seconds):
        end = time.monotonic() + seconds
        await roll(_FRAME_AT_REST, lambda: time.monotonic() > end)

    async with app.run_test(size=SIZE) as pilot:
        await stage.select(pilot, pid)
        await asyncio.sleep(_LEAD_IN_SECONDS)
        began = time.monotonic()
        await hold(1.5)
        await pilot.press("f")
        await pictures.until(pilot, "Takes about")
        await hold(2)
        await pilot.press("enter")
        await roll(_FRAME_IN_TRANSFER, lambda: app.memory.result)
        await hold(2.5)
        await pilot.press("v")
        await hold(2)


def assemble(paths, gif):
    frames = [Image.open(io.BytesIO(png)).convert("RGB") for png in stage.render(paths, _ZOOM)]
    # With one palette for all, the file holds only the pixels that change.
    width, height = frames[0].size
    sheet = Image.new("RGB", (width, height * len(frames)))
    for index, frame in enumerate(frames):
        sheet.paste(frame, (0, height * index))
    palette = sheet.quantize(128, Image.Quantize.FASTOCTREE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    lengths = [int(b.stem) - int(a.stem) for a, b in itertools.pairwise(paths)]
    first.save(gif, save_all=True, append_images=rest, duration=[*lengths, _LAST_FRAME_MS], loop=0)


@click.command(help=__doc__)
@click.argument("directory", type=stage.DIRECTORY)
@stage.demo_option
@stage.render_option
def main(directory, demo, render_only):
    frames, gif = directory / "frames", directory / "freeze.gif"
    if not render_only:
        frames.mkdir(parents=True, exist_ok=True)
        for earlier in frames.glob(_FRAME_NAMES):
            earlier.unlink()
        with stage.open_stage(demo) as jobs:
            large, *_ = jobs.trainers(32, 4, 1)
            asyncio.run(film(frames, large.pid))
    if not (paths := sorted(frames.glob(_FRAME_NAMES))):
        raise click.ClickException(f"{frames} has no frames. Run it without --render-only first.")
    assemble(paths, gif)
    print(f"{gif}: {len(paths)} frames, {gif.stat().st_size // 1024} KiB")


if __name__ == "__main__":
    main()
