"""`history --all-users`, on homes that the test makes."""

import json
import os
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from ckpttui.cli.investigating.history import history
from ckpttui.history import all_users, recording
from ckpttui.history.store import History
from ckpttui.monitor.wiring import open_host

ANN, BOB = 61001, 61002


@pytest.fixture
def homes(root, monkeypatch):
    sound = recording.load(recording.SHIPPED / "stock.json")
    # Not under tmp_path, which other users cannot enter.
    with tempfile.TemporaryDirectory() as name:
        base = Path(name)
        base.chmod(0o755)
        for at, uid in enumerate((ANN, 0, BOB)):
            store = History(open_host(), base / str(uid) / ".local/state/ckpttui/history")
            store.save(replace(sound, id=f"a{at}", began_at=at, operator="eve", note=f"why {at}"))
            for path in (store.directory, *store.directory.iterdir()):
                os.chown(path, uid, uid)
        (base / "alias").symlink_to(base / str(ANN))
        monkeypatch.setenv("XDG_STATE_HOME", str(base / "none"))
        monkeypatch.setattr(all_users, "homes", lambda: sorted(base.glob("*")))
        yield base


def run(*arguments):
    done = CliRunner().invoke(history, ["--all-users", *arguments], catch_exceptions=False)
    return done.stdout, done.stderr


def test_root_sees_each_history_once_and_a_user_cannot_blame_another(homes):
    listed = json.loads(run("--json")[0])["transitions"]
    assert [(each["by"], each["note"]) for each in listed] == [
        (str(BOB), "why 2"),
        ("eve as root", "why 1"),
        (str(ANN), "why 0"),
    ]
    assert f"by {ANN}: why 0" in run("a0")[0]


def test_a_pipe_in_one_users_history_does_not_hold_up_the_listing(homes):
    order = homes / str(ANN) / ".local/state/ckpttui/history/order"
    order.unlink()
    os.mkfifo(order)
    assert "why 0" in run()[0]


def test_a_user_is_told_which_homes_were_closed(homes):
    run()  # imports what the other user could not read
    os.seteuid(ANN)
    try:
        table, told = run()
    finally:
        os.seteuid(0)
    assert "why 0" in table and "why 1" not in table and "why 2" not in table
    assert f"{homes}/0, {homes}/{BOB}. Run with sudo" in told
