"""Screens as text and as PNG, for the snapshot tests and the screenshots."""

import asyncio
import time

FONT = "DejaVu Sans Mono"


def screen_text(app):
    strips = app.screen._compositor.render_strips()
    return "\n".join(strip.text.rstrip() for strip in strips) + "\n"


def png_of(svg, zoom=None):
    import resvg_py

    # The font that the SVG names is on the web, and a missing font draws no text.
    svg = svg.replace("Fira Code", FONT).replace("arial", "DejaVu Sans")
    return bytes(resvg_py.svg_to_bytes(svg_string=svg, monospace_family=FONT, zoom=zoom))


def save_png(svg, path):
    path.write_bytes(png_of(svg))


def has_font():
    page = '<svg xmlns="http://www.w3.org/2000/svg" width="20" height="20">{}</svg>'
    letter = f'<text y="15" font-family="{FONT}">A</text>'
    return png_of(page.format(letter)) != png_of(page.format(""))


async def until(pilot, condition, timeout=60):
    """Wait for a condition, or for some words to be on screen."""
    check = (
        (lambda: condition in screen_text(pilot.app)) if isinstance(condition, str) else condition
    )
    deadline = time.monotonic() + timeout
    while not check():
        assert time.monotonic() < deadline, f"{condition!r} never came:\n{screen_text(pilot.app)}"
        await asyncio.sleep(0.03)


async def settle(pilot):
    """Wait until every plot shows its latest data."""
    await pilot.pause()
    await until(pilot, lambda: all(plot.settled for plot in pilot.app.screen.query("TransferPlot")))
    await pilot.pause()
