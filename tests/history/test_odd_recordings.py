"""Recordings that were saved by an editor, or changed at random."""

import json
import os
import random

import pytest
from helpers import ROOT

from ckpttui.errors import BadFile
from ckpttui.history import describe, recording
from ckpttui.measure.timeline import Timeline
from ckpttui.settings.themes import load_palettes
from ckpttui.support import text
from ckpttui.tui.plots import plot

SOUND = ROOT / "tests/captures/recording-v1.json"
ALLOWED = (0, 1, 10**7)
FORBIDDEN = (-1, 1 << 60, "7")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recording_as_an_editor_saves_it(tmp_path, encoding):
    indented = json.dumps(json.loads(SOUND.read_text()), indent=2).replace("\n", "\r\n")
    (tmp_path / "saved.json").write_bytes(indented.encode(encoding))
    assert recording.load(tmp_path / "saved.json") == recording.load(SOUND)


def test_a_recording_past_a_limit_is_refused(tmp_path):
    sound, path = json.loads(SOUND.read_text()), tmp_path / "odd.json"
    step = next(each for each in sound["events"] if each["type"] == "StepStarted")
    for change, words in (
        ({"note": " " * recording.MAX_BYTES}, "limit of 32 MiB"),
        ({"new": json.loads("[" * 16 + "]" * 16)}, "limit of 16 levels"),
        ({"k" * 129: 1}, "limit of 128 characters"),
        ({"events": [step] * 5001}, "limit of 5000 steps"),
        ({"members": [{"pid": 1}] * 5001}, "length <= 5000"),
        ({"settings": sound["settings"] | {"gpus": ["H100"] * 1025}}, "length <= 1024"),
    ):
        path.write_text(json.dumps(sound | change))
        with pytest.raises(BadFile, match=words):
            recording.load(path)
    os.mkfifo(tmp_path / "pipe.json")
    with pytest.raises(BadFile, match="not a regular file"):
        recording.load(tmp_path / "pipe.json")


def test_a_recording_at_the_limits_is_read_whatever_its_text_holds(tmp_path):
    note = '\\"' + "[{" * 100 + '": \\'
    more = {"note": note, "k" * 128: json.loads("[" * 15 + "]" * 15)}
    (tmp_path / "odd.json").write_text(json.dumps(json.loads(SOUND.read_text()) | more))
    assert recording.load(tmp_path / "odd.json").note == note


def changed_at_random(chance, values, count):
    """The recording with up to two events lost and some figures replaced, and the last such key."""
    document = json.loads(SOUND.read_text())
    events = document["events"]
    lost = chance.randrange(len(events))
    del events[lost : lost + chance.randrange(3)]
    figures = [
        (holder, key)
        for holder in (document, *events[:6], *events[-6:])
        for key, value in holder.items()
        if type(value) in (int, float) and key not in ("version", "pid")
    ]
    for holder, key in chance.sample(figures, count):
        holder[key] = chance.choice(values)
    return document, key


def test_an_impossible_figure_is_refused_by_name(tmp_path):
    chance = random.Random(0)
    for _ in range(60):
        document, key = changed_at_random(chance, FORBIDDEN, 1)
        (tmp_path / "odd.json").write_text(json.dumps(document))
        with pytest.raises(BadFile, match=rf"is damaged.*[`.]{key}`"):
            recording.load(tmp_path / "odd.json")


def test_odd_but_possible_figures_are_kept_told_and_drawn(tmp_path):
    chance, palette = random.Random(0), load_palettes()[0]["dark"]
    for _ in range(40):
        document, _ = changed_at_random(chance, ALLOWED, 3)
        (tmp_path / "odd.json").write_text(json.dumps(document))
        odd = recording.load(tmp_path / "odd.json")
        assert odd.seconds == document["seconds"]
        assert [getattr(each, "at", None) for each in odd.events] == [
            each.get("at") for each in document["events"]
        ]

        shown = chance.choice([None, 8])
        timeline = Timeline.of(odd.events[:shown])
        size = text.size(document["bytes"]) if document["bytes"] else "-"
        summary = f"done: {size} in {text.duration(document['seconds'])}"
        assert describe.heading(odd)[1] == f"{summary}, stock SIMULATED"
        steps = [e["step"] for e in document["events"][:shown] if e["type"] == "StepStarted"]
        told = [line.split()[1] for line in describe.account(timeline) if line.startswith("4121 ")]
        assert told == steps

        drawn = plot._compose([timeline], ["odd"], None, (60, 12), palette).plain
        assert len(drawn.splitlines()) <= 12 and max(map(len, drawn.splitlines())) <= 60
        assert ("GPU→host" in drawn) == ("checkpoint" in steps)
        assert "nan" not in drawn and "inf" not in drawn
