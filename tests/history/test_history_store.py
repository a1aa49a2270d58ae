import csv
import json
import os

import pytest
from helpers import ROOT, cli, cli_json, plotted

from ckpttui.history import recording
from ckpttui.history.store import History
from ckpttui.measure.timeline import Timeline
from ckpttui.support.text import GIB

# Written by the release that brought in version 1. It is never regenerated.
VERSION_1 = ROOT / "tests/captures/recording-v1.json"


def test_every_transition_that_took_a_step_is_recorded(rig):
    job = rig.start()
    ids = [cli_json(goal, job.pid)["history_id"] for goal in ("freeze", "freeze", "thaw")]
    assert ids[1] is None
    listed = cli_json("history")["transitions"]
    assert [(each["id"], each["goal"]) for each in listed] == [(ids[2], "thaw"), (ids[0], "freeze")]
    assert listed[0]["settings"]["driver"] == "580.178.04" and listed[0]["simulated"]
    told = cli("history", ids[0][:6]).stdout
    assert "NVIDIA fds 23 → 0, VMAs 31 → 0" in told and "SIMULATED" in told
    assert "No transition" in cli("history", "nosuch", code=1).stderr


def test_an_export_names_nobody_unless_asked(rig, tmp_path):
    job = rig.start(title="train --token hunter2")
    cli("freeze", job.pid, "--note", "for the auditors")
    secrets = ("hunter2", "auditors", json.dumps(os.uname().nodename), f'"{rig.seen(job).user}"')
    for flags in ((), ("--with-names",)):
        cli("export", "last", "-o", tmp_path / "out.json", *flags)
        written = (tmp_path / "out.json").read_text()
        assert [secret in written for secret in secrets] == [bool(flags)] * 4
        assert recording.load(tmp_path / "out.json").bytes == 8 << 20
    assert "No such file" in cli("export", "last", "-o", tmp_path / "no/where", code=1).stderr


def test_samples_export_as_csv_and_simulated_ones_say_so(paced_rig, tmp_path):
    cli("freeze", paced_rig.start(32).pid, "--no-boost")
    cli("export", "last", "-o", tmp_path / "out.CSV")
    rows = list(csv.DictReader((tmp_path / "out.CSV").read_text().splitlines()))
    assert sum(int(row["to_host_bytes"]) for row in rows) == pytest.approx(32 << 20, rel=0.15)
    assert {(row["step"], row["source"]) for row in rows} == {("checkpoint", "simulated")}


def test_a_damaged_file_is_skipped_and_the_history_is_bounded(rig, monkeypatch):
    store, sound = History(rig.host), recording.load(VERSION_1)
    monkeypatch.setattr("ckpttui.history.store.KEPT", 3)
    for number in range(5):
        store.save(recording.replace(sound, id=f"id{number}"))
        os.utime(store.directory / f"id{number}.json", (number, number))
    (store.directory / "id4.json").write_text("{")
    done = cli("history", "--json")
    assert {each["id"] for each in json.loads(done.stdout)["transitions"]} == {"id2", "id3"}
    assert "id4.json is damaged" in done.stderr


def test_version_1_opens_whole():
    expected = json.loads(VERSION_1.read_text())
    for standing in expected["events"][-1]["standings"]:
        standing.update(image_ram_bytes=None, image_disk_bytes=None)  # it did not have these
    for inside in filter(None, (event.get("inside") for event in expected["events"])):
        inside.update(parked_bytes=0, read_bytes=0, read_wait_seconds=0)  # nor these
    for event in (each for each in expected["events"] if each["type"] == "StepFinished"):
        event.update(lacked_memory=False)  # nor this
    assert json.loads(recording.encode(recording.load(VERSION_1))) == expected


@pytest.mark.parametrize("name", ["stock", "boosted"])
def test_the_shipped_recordings_are_real_and_add_up(name):
    shipped = recording.load(recording.SHIPPED / f"{name}.json")
    assert not shipped.simulated and "H100" in shipped.settings.gpus[0]
    assert shipped == recording.anonymous(shipped) and shipped.boosted == (name == "boosted")
    moved = plotted(Timeline.of(shipped.events), "to_host", 0.01)
    assert moved == pytest.approx(shipped.bytes, rel=0.15) and shipped.bytes > 8 * GIB


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text[:900], "is damaged"),
        (lambda _: "", "is damaged"),
        (lambda _: "[" * 100_000, "is damaged"),
        (lambda _: '{"name": "something else"}', "is not a recording"),
        (lambda text: text.replace('"version":1', '"version":2'), "Upgrade ckpttui"),
        (lambda text: text.replace('"at":', '"at":-1e30,"was":', 3), "impossible figures"),
        (lambda text: text.ljust(recording.MAX_BYTES + 1), "limit of 32 MiB"),
    ],
)
def test_replay_refuses_a_bad_file_and_says_why(tmp_path, spoil, words):
    (tmp_path / "bad.json").write_text(spoil(VERSION_1.read_text()))
    assert words in cli("replay", tmp_path / "bad.json", code=1).stderr


def test_replay_does_not_wait_on_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "is not a regular file" in cli("replay", tmp_path / "pipe", code=1).stderr


def test_the_last_is_the_last_saved_whatever_the_clock_said(rig, monkeypatch):
    store, sound = History(rig.host), recording.load(VERSION_1)
    monkeypatch.setattr("ckpttui.history.store.KEPT", 2)
    for number in range(8):
        store.save(recording.replace(sound, id=f"id{number}", began_at=1000.0 - number))
        os.utime(store.directory / f"id{number}.json", (1000 - number, 1000 - number))
        assert store.load("last").id == f"id{number}"
    assert [each.id for each in store.summaries()[0]] == ["id7", "id6"]


def test_history_explains_a_shipped_recording_and_an_exported_file(tmp_path):
    explained = cli("history", "stock").stdout
    cli("export", "stock", "--with-names", "-o", tmp_path / "stock.json")
    assert "checkpoint" in explained and cli("history", tmp_path / "stock.json").stdout == explained
