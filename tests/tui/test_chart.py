"""The transfer chart, apart from any screen."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckpttui.measure.series import Point
from ckpttui.settings.themes import load_palettes
from ckpttui.support.text import GIB
from ckpttui.tui.plots import chart


def drawn(width, height):
    palette = load_palettes()[0]["dark"]
    curve = chart.Curve([[Point(end=1, seconds=1, rate=4 * GIB)]], palette.to_host)
    return chart.draw(chart.Chart([curve], [], [], None, span=2), width, height, palette)


@pytest.mark.parametrize("width, height", [(25, 3), (45, 8), (405, 120)])
def test_it_fills_its_pane_whatever_the_terminal_measures(width, height):
    lines = drawn(width, height)
    assert [line.cell_len for line in lines] == [width] * height
    half = (width - 5) // 2
    assert lines[-2].plain == "   0 " + chart.AREA * half + " " * half


def test_plots_that_are_drawn_at_the_same_time_do_not_mix():
    sizes = [(45, 8), (85, 12)] * 10
    alone, usual = [drawn(*size) for size in sizes], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda size: drawn(*size), sizes)) == alone
    finally:
        sys.setswitchinterval(usual)
