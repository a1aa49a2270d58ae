"""The real program, in a real terminal."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile

import psutil
import pytest
from conftest import lacking
from helpers import command, eventually, state

from ckpttui.text import GIB


class Tmux:
    def __init__(self, directory):
        self._socket = f"{directory}/socket"

    def __call__(self, *arguments, check=True):
        line = ["tmux", "-u", "-f", os.devnull, "-S", self._socket, *arguments]
        return subprocess.run(line, capture_output=True, encoding="utf-8", check=check).stdout

    def start(self, *arguments):
        self("new-session", "-d", "-x100", "-y30", f"exec {shlex.join(command(*arguments))}")
        return psutil.Process(int(self("display-message", "-p", "#{pane_pid}")))

    def press(self, key, until):
        self("send-keys", key)
        self.wait_for(until)

    def wait_for(self, words):
        eventually(lambda: words in self("capture-pane", "-p"))


@pytest.fixture
def tmux(monkeypatch):
    if not shutil.which("tmux"):
        lacking("needs tmux")
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    with tempfile.TemporaryDirectory() as directory:  # tmp_path is too long for a socket
        terminal = Tmux(directory)
        yield terminal
        terminal("kill-server", check=False)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def demo_about_to_freeze(tmux, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    app = tmux.start("--demo")
    tmux.wait_for("checkpointed")
    tmux.press("f", until="Takes about")
    return app


def end(tmux, app, ending):
    if ending == "kill":
        app.kill()
    elif ending == "quit":
        tmux("send-keys", "q")
    else:
        tmux("kill-server")


@pytest.mark.parametrize("ending", ["quit", "hang-up", "kill"])
def test_the_demo_works_in_under_2_gib_and_leaves_nothing(
    tmux, demo_about_to_freeze, ending, tmp_path
):
    app = demo_about_to_freeze
    tmux.press("Enter", until="│copy")
    family = [app, *app.children(recursive=True)]
    assert sum(each.memory_info().rss for each in family) < 2 * GIB
    tmux.wait_for("checkpointed: 320 MiB in")
    assert "SIMULATED" in tmux("capture-pane", "-p") and list(tmp_path.glob("ckpttui-demo-*"))
    end(tmux, app, ending)
    eventually(lambda: all(map(has_ended, family)))
    assert not list(tmp_path.glob("ckpttui-demo-*"))


@pytest.mark.parametrize("ending", ["hang-up", "kill"])
def test_a_demo_that_ends_in_a_transfer_leaves_nothing(
    tmux, demo_about_to_freeze, ending, tmp_path
):
    app = demo_about_to_freeze
    tmux.press("Enter", until="checkpointing")
    family = [app, *app.children(recursive=True)]
    end(tmux, app, ending)
    eventually(lambda: all(map(has_ended, family)))
    assert not list(tmp_path.glob("ckpttui-demo-*"))


def test_a_freeze_ends_although_its_terminal_hangs_up(tmux, rig):
    job = rig.start()
    app = tmux.start()
    tmux.wait_for("running")
    tmux.press("f", until="Takes about")
    job.order("kernel", seconds=3)
    tmux.press("Enter", until="locking")
    tmux("kill-server")
    eventually(lambda: has_ended(app) and state(job.pid) == "checkpointed")


def test_no_color_and_ascii(tmux, rig, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    rig.start()
    tmux.start("--ascii")
    tmux.wait_for("* running")
    shown = tmux("capture-pane", "-p", "-e")
    assert shown.isascii() and not re.search(r"[\[;]([34][0-8]|9[0-7]|10[0-7])[;m]", shown)


def test_a_host_with_no_driver_is_told_what_to_do(tmux):
    if os.path.exists("/dev/nvidiactl"):
        pytest.skip("this host has a driver")
    tmux.start()
    tmux.wait_for("ckpttui --demo")
    assert "SIMULATED" not in tmux("capture-pane", "-p")
