"""The page and the plot that `export` writes."""

import re
from html.parser import HTMLParser
from itertools import pairwise
from xml.etree import ElementTree

import pytest
from helpers import cli
from msgspec.structs import replace

from ckpttui.history import figure, recording, report
from ckpttui.history.recording import Member
from ckpttui.model.events import Ioctl, Sample, StepFinished
from ckpttui.support.text import GIB

SVG = "{http://www.w3.org/2000/svg}"
MARKUP = '</style></title><script>alert(1)</script>"><img src=x>&amp;'


class Page(HTMLParser):
    def __init__(self, data):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(data.decode())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += f"{data}\n"


def shipped(name):
    return recording.load(recording.SHIPPED / f"{name}.json")


def test_a_report_tells_the_transition_and_names_nobody_unless_asked(rig, tmp_path):
    cli("freeze", rig.start(title="train hunter2").pid, "--note", "auditors")
    for flags in ((), ("--with-names",)):
        cli("export", "last", "boosted", "-o", tmp_path / "out.HTML", *flags)
        page = Page((tmp_path / "out.HTML").read_bytes())
        assert [secret in page.text for secret in ("hunter2", "auditors")] == [bool(flags)] * 2
    for words in ("SIMULATED", "23 → 0", "checkpoint", "580.178.04", "H100", "went to"):
        assert words in page.text
    assert "svg" in page.tags and not page.attributes & {"src", "href"}
    # It is found, and then lacks only a terminal.
    assert "needs a terminal" in cli("replay", "last", code=2).stderr


def test_foreign_text_stays_text():
    sound, foreign = shipped("boosted"), f"{MARKUP}\x1b\x00"

    def spoil(event):
        if not (isinstance(event, StepFinished) and event.inside):
            return event
        inside = replace(event.inside, ioctls=(Ioctl(foreign, foreign, 793, 0.1),))
        return replace(event, inside=inside, error=foreign)

    odd = replace(
        sound,
        **dict.fromkeys(("id", "note", "operator"), foreign),
        members=(Member(1, foreign, foreign),),
        settings=replace(sound.settings, hostname=foreign, gpus=(foreign,), kernel=foreign),
        events=tuple(map(spoil, sound.events)),
    )
    page = Page(report.page([odd, sound]))
    assert not page.tags & {"script", "img"} and not {"\x1b", "\x00"} & set(page.text)
    assert page.text.count(MARKUP) >= 10 and "\n793\n" in page.text
    assert MARKUP in "".join(ElementTree.fromstring(figure.as_file([odd, sound])).itertext())


@pytest.mark.parametrize("name", ["stock", "boosted"])
def test_the_plotted_area_read_against_the_axes_is_the_bytes_moved(name):
    plot = ElementTree.fromstring(figure.as_file([shipped(name)]))
    labels = [each for each in plot.iter(f"{SVG}text") if each.text]

    def scale(pattern, axis):
        first, *_, last = (each for each in labels if re.fullmatch(pattern, each.text))
        return float(last.text.split()[0]) / abs(float(last.get(axis)) - float(first.get(axis)))

    area = 0
    for shape in plot.iterfind(f"{SVG}polyline[@class='to_host']"):
        points = [tuple(map(float, pair.split(","))) for pair in shape.get("points").split()]
        floor = points[0][1]
        area += sum((b[0] - a[0]) * (floor - a[1]) for a, b in pairwise(points))
    moved = area * scale(r"[\d.]+ s", "x") * scale(r"[\d.]+", "y") * GIB
    assert moved == pytest.approx(shipped(name).bytes, rel=0.15)


@pytest.mark.parametrize("seconds", [0.0, 1e-300, 1e7])
def test_a_recording_with_absurd_figures_or_no_steps_is_still_drawn(seconds):
    sound = shipped("stock")
    events = tuple(
        replace(each, seconds=seconds, to_host=1 << 59) if isinstance(each, Sample) else each
        for each in sound.events
    )
    for kept in (0, 4, None):
        written = report.page([replace(sound, events=events[:kept], seconds=seconds)]).decode()
        assert "<svg" in written and not re.search(r"[\",](nan|inf)", written)
