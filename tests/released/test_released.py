"""What release 0.1.0 offered and stored keeps working. capture.py says where files/ came from."""

import json
import shutil
import string
from pathlib import Path

import pytest
import surface
from helpers import cli, cli_json, listed

from ckpttui.history import recording
from ckpttui.history.store import History
from ckpttui.image import edits
from ckpttui.records import tally
from ckpttui.records.store import Store
from ckpttui.settings.config import load_config
from ckpttui.settings.themes import load_palettes
from ckpttui.support import paths

FILES = Path(__file__).with_name("files")
# The release's names and default keys, from its config.py.
COLUMNS = (
    *("pid", "user", "state", "gpu", "gpu_mem", "gpu_util", "idle", "cpu", "rss_anon", "fds"),
    *("vmas", "service", "container", "frozen", "command"),
)
ACTIONS = (
    *("freeze", "thaw", "swap", "lock", "checkpoint", "restore", "unlock", "prepare", "release"),
    *("signal", "image", "history", "log", "filter", "tree", "sort_next", "sort_previous"),
    *("sort_reverse", "theme", "screenshot", "help", "quit", "inspect", "mark"),
)
KEYS = dict(zip(ACTIONS, [*"frsLCRUpPkihe/t><ITS?q", "enter", "space"], strict=True))


def pinned(name):
    return set((FILES / name).read_text().splitlines())


def stored(name):
    return json.loads((FILES / name).read_text())


def test_the_commands_and_flags_are_all_there():
    assert pinned("flags.txt") - surface.flags() == set()


def test_the_api_is_all_there_and_only_boosts_default_has_changed():
    released = {line.replace("boost=False", "boost=True") for line in pinned("api.txt")}
    assert released - surface.api() == set()


def test_the_json_keys_the_metrics_and_the_exit_codes_are_all_there(rig):
    paths.config_directory().mkdir()
    (paths.config_directory() / "config.toml").write_text("boost = false")  # the release's default
    keys, metrics = surface.outputs(rig.start().pid)
    # Whether the doctor has a fix to offer depends on the host.
    assert pinned("json.txt") - keys <= {"doctor: .findings[].fix string"}
    assert pinned("metrics.txt") - metrics == set()


def test_the_config_means_what_it_meant():
    config = load_config(FILES / "config.toml")
    assert (config.theme, config.refresh, config.lock_timeout) == ("dark", 2, 10)
    assert config.boost is False and config.columns is None


def test_every_column_and_action_can_still_be_named(tmp_path):
    bindings = "".join(f'{action} = "{key}"\n' for action, key in KEYS.items())
    (tmp_path / "all.toml").write_text(f"columns = {list(COLUMNS)}\n[keys]\n{bindings}")
    config = load_config(tmp_path / "all.toml")
    assert config.columns == COLUMNS and KEYS.items() <= config.keys.items()


def test_a_key_that_was_free_can_still_be_bound(tmp_path):
    for key in set(string.ascii_letters + string.digits + string.punctuation) - {*KEYS.values()}:
        (tmp_path / "one.toml").write_text(f"[keys]\nfreeze = {json.dumps(key)}")
        keys = load_config(tmp_path / "one.toml").keys
        assert [action for action in keys if keys[action] == key] == ["freeze"]


def test_the_theme_opens():
    (themes := paths.config_directory() / "themes").mkdir(parents=True)
    shutil.copy(FILES / "theme.toml", themes / "old.toml")
    palettes, problems = load_palettes()
    assert problems == []
    assert (palettes["old"].background, palettes["old"].staging) == ("#fbfbf9", "#8530b0")


@pytest.mark.parametrize("name", ["history.json", "export.json"])
def test_a_recording_loses_nothing(name):
    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], old[key]) for key in old)
        if isinstance(old, list):
            return len(new) == len(old) and all(map(holds, new, old))
        return new == old

    assert holds(json.loads(recording.encode(recording.load(FILES / name))), stored(name))


def test_the_history_is_listed_and_exports_the_same_csv(rig, tmp_path):
    name, directory = stored("history.json")["id"], History(rig.host).directory
    directory.mkdir(exist_ok=True)
    shutil.copy(FILES / "history.json", directory / f"{name}.json")
    (only,) = cli_json("history")["transitions"]
    assert (only["id"], only["bytes"], only["note"]) == (name, 8 << 20, "lent to the eval")
    cli("export", "last", "-o", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == (FILES / "export.csv").read_text()


def test_the_tally_is_counted_on(tmp_path):
    shutil.copy(FILES / "tally.json", tmp_path / "ckpttui-tally-00.json")
    tally.add(Store(tmp_path), tally.Goal.FREEZE, tally.Outcome.DONE, 1.0)
    counts = {goal: count for _, goal, _, count in tally.read(Store(tmp_path))}
    assert {goal: count.transitions for goal, count in counts.items()} == {"freeze": 2, "thaw": 1}
    before = stored("tally.json")["counts"]["freeze"]["done"]["seconds"]
    assert counts["freeze"].seconds == before + 1


def test_a_process_that_the_release_froze_and_wrote_to_is_listed_undone_and_thawed(rig):
    """The stored files get the identity of a live process, and keep their own keys."""

    def transplant(old, new, *keys):
        for key in keys:
            nested = isinstance(old[key], dict)
            old[key] = {each: new[key][each] for each in old[key]} if nested else new[key]

    job = rig.start()
    cli("freeze", job.pid, "--no-boost", "--no-guard")
    cli("image", "write", job.pid, 4096, "--u32", 7, "--yes")

    (path,) = rig.host.ledger.directory.glob(f"ckpttui-{job.pid}-*.json")
    ledger, live = stored("ledger.json"), json.loads(path.read_text())
    transplant(ledger, live, "boot")
    transplant(ledger["record"], live["record"], "process", "image", "work")
    ledger["record"]["footprint"][0]["pid"] = job.pid
    path.write_text(json.dumps(ledger))

    edit, log = stored("edits.jsonl"), edits.log_path(rig.host)
    transplant(edit, json.loads(log.read_text()), "process", "work", "old")
    log.write_text(json.dumps(edit) + "\n")

    shown = listed(job.pid)
    assert (shown["frozen_by"], shown["note"]) == ("root", "lent to the eval")
    assert (shown["frozen_bytes"], shown["frozen_bytes_estimated"]) == (8 << 20, False)
    cli("image", "undo", job.pid)
    assert cli_json("image", "read", job.pid, 4096, 4)["hex"] == edit["old"]
    cli("thaw", job.pid)
    assert job.order("verify")
