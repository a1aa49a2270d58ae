"""What the screen remembers from one run to the next."""

import json
import os

import pytest
from helpers import eventually
from pictures import until
from screens import headless, showing, small_host

from ckpttui.settings.preferences import Grouping, PreferenceFile, Preferences


def test_the_sort_the_grouping_and_the_theme_outlive_a_kill(tmux, rig):
    rig.start()
    app = tmux.start()
    tmux.wait_for("PID▲")
    tmux("send-keys", ">", "I", "g", "g", "T")
    eventually(lambda: PreferenceFile().load().theme)
    chosen = PreferenceFile().load()
    assert (chosen.sort_by, chosen.reverse, chosen.grouping) == ("user", True, Grouping.USER)
    tmux.run("sleep 600")  # keeps the server
    app.kill()
    tmux.start()
    tmux.wait_for("USER▼")
    tmux.wait_for("1 process, 8 MiB of GPU memory")
    tmux("send-keys", "T")
    eventually(lambda: PreferenceFile().load().theme not in (chosen.theme, None))


def test_a_theme_that_is_put_in_the_config_later_wins():
    chosen = Preferences(theme="light", theme_in_config="dark")
    assert (chosen.theme_over("dark"), chosen.theme_over("projector")) == ("light", "projector")


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\xfe\x00",
        b"[]",
        b"[" * 50_000,
        b" " * 100_000,
        b'{"version": 1, "sort_by": "gone"}',
        b'{"version": 1, "grouping": 7}',
        b'{"version": "1", "tree": true}',
    ],
    ids=lambda content: repr(content[:24]),
)
def test_a_damaged_file_gives_the_defaults_and_is_replaced(content, tmp_path):
    file = PreferenceFile(tmp_path / "screen.json")
    file.path.write_bytes(content)
    assert file.load() == Preferences()
    file.save(Preferences(tree=True))
    assert file.load().tree


def test_a_pipe_in_its_place_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "screen.json")
    assert PreferenceFile(tmp_path / "screen.json").load() == Preferences()


def test_a_later_releases_file_is_neither_used_nor_overwritten(tmp_path):
    file = PreferenceFile(tmp_path / "screen.json")
    file.path.write_text(later := json.dumps({"version": 2, "tree": True}))
    assert file.load() == Preferences()
    file.save(Preferences(reverse=True))
    assert file.path.read_text() == later


@headless
async def test_a_file_that_cannot_be_written_is_reported_and_the_key_still_works(tmp_path):
    (tmp_path / "file").touch()
    async with showing(small_host()) as pilot:
        pilot.app._preference_file = PreferenceFile(tmp_path / "file" / "screen.json")
        await pilot.press("g")
        await until(pilot, "This will not be remembered")
        await until(pilot, "GPU 0  4 processes")
