"""The real program, in a real terminal."""

import os
import re
import shlex
import sys
import time

import psutil
import pytest
from helpers import command, eventually, has_driver, state
from sharers import write_config

from ckpttui.support import log
from ckpttui.support.text import GIB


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
    tmux("send-keys", "/train", "Enter")  # the demo's jobs get their pids in any order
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
    if has_driver():
        pytest.skip("this host has a driver")
    tmux.start()
    tmux.wait_for("ckpttui --demo")
    assert "SIMULATED" not in tmux("capture-pane", "-p")


@pytest.mark.parametrize("locale", ["C", "POSIX"])
def test_the_c_locale_draws_ascii(tmux, rig, locale):
    rig.start(title="café")
    tmux.run(f"LC_ALL={locale} {shlex.join(command())}")
    tmux.wait_for("running")
    assert tmux("capture-pane", "-p").isascii()


def test_no_input_ends_the_screen_or_makes_it_deaf(tmux, rig):
    rig.start()
    tmux.start()
    tmux.wait_for("running")
    tmux("send-keys", "/")
    for number, nonsense in enumerate(
        (
            b"\xe9",
            b"\xff\xfe\x80",
            b"\xf0\x9f",
            b"\xed\xa0\x80",
            b"\x1b[99999999u",
            b"\x1b[<;;M",
            b"\x1b[<1;-;-M",
            b"\x1b[48;0;0;0;0t\x1b[<35;1;1M",
        )
    ):
        tmux("send-keys", "-H", *nonsense.hex(" ").split())
        tmux("send-keys", "-H", *f"word{number}".encode().hex(" ").split())
        tmux.wait_for(f"word{number}")
    tmux("send-keys", "-H", *b"\x1b[48;3;3;30;30t".hex(" ").split())  # a false size of 3 by 3
    tmux("send-keys", "Enter")
    tmux.press("?", until="Keys")


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_the_screen_needs_no_stderr(tmux, rig, redirection):
    rig.start()
    tmux.run(f"{shlex.join(command())} {redirection}; echo exit=$?; read _")
    tmux.wait_for("running")
    tmux.press("q", until="exit=0")


def test_an_unexpected_error_on_screen_goes_to_the_log(tmux, rig):
    rig.start()
    with_a_bug = (
        "from ckpttui import cli; from ckpttui.tui.screens.main_screen import MainScreen; "
        "MainScreen.action_tree = lambda _: 1 / 0; cli.main()"
    )
    tmux.run(f"{shlex.join([sys.executable, '-c', with_a_bug])}; echo exit=$?; read _")
    tmux.wait_for("running")
    tmux.press("t", until="exit=1")
    shown = tmux("capture-pane", "-p", "-J", "-S-")
    assert str(log.path()) in shown and "Traceback" not in shown
    assert "ZeroDivisionError" in log.path().read_text()


def test_a_screenshot_is_never_written_through_a_symlink(tmux, rig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    precious, now = tmp_path / "precious", time.time()
    precious.write_text("mine")
    for second in range(130):
        name = time.strftime("ckpttui-%Y%m%d-%H%M%S.svg", time.localtime(now + second))
        (tmp_path / name).symlink_to(precious)
    rig.start()
    tmux.start()
    tmux.wait_for("running")
    tmux.press("S", until="Saved ckpttui-")
    assert precious.read_text() == "mine" and "<svg" in next(tmp_path.glob("*-2.svg")).read_text()


def test_a_lone_esc_acts_with_no_key_after_it(tmux, rig):
    rig.start()
    tmux.start()
    tmux.wait_for("running")
    tmux.press("?", until="Keys")
    tmux("send-keys", "Escape")
    eventually(lambda: "Keys" not in tmux("capture-pane", "-p"))


def with_textual_held(gate, then=""):
    """A command line whose import of Textual waits for a line from that named pipe."""
    os.mkfifo(gate)
    code = (
        "import sys; from ckpttui import cli\n"
        "class Gate:\n"
        "    def find_spec(self, name, *_):\n"
        f"        if name == 'textual': open({str(gate)!r}).read(); {then}\n"
        "sys.meta_path.insert(0, Gate()); cli.main()"
    )
    return shlex.join([sys.executable, "-c", code])


def test_the_first_list_comes_before_textual_and_no_early_key_is_lost(tmux, rig, tmp_path):
    wanted, other = rig.start(title="wanted"), rig.start(title="other")
    modes = f"stty -g >>{tmp_path}/modes"
    tmux.run(f"{modes}; {with_textual_held(tmp_path / 'gate')}; {modes}; echo ended; read _")
    tmux.wait_for(str(other.pid))
    assert re.search(f"▸ +{min(wanted.pid, other.pid)} ", tmux("capture-pane", "-p"))
    tmux("send-keys", "/wanted", "Enter")
    assert "/wanted" not in tmux("capture-pane", "-p")
    (tmp_path / "gate").write_text("")
    tmux.wait_for("1 of 2 shown")
    assert str(wanted.pid) in tmux("capture-pane", "-p")
    tmux.press("q", until="ended")
    before, after = (tmp_path / "modes").read_text().split()
    assert before == after and "COMMAND" not in tmux("capture-pane", "-p")


def test_help_and_the_cursor_answer_before_textual_which_goes_on_from_there(tmux, rig, tmp_path):
    def shown():
        return tmux("capture-pane", "-p")

    def help_box():
        """Its place and its text, up to where a scroll bar may be."""
        lines = shown().splitlines()
        left = max(each.find("╭─  Keys") for each in lines)
        return left, [(y, x[left : left + 74]) for y, x in enumerate(lines) if x[left:][:2] == "│ "]

    pids = sorted(rig.start().pid for _ in range(3))
    tmux.run(with_textual_held(tmp_path / "gate"))
    tmux.wait_for(str(pids[2]))
    tmux.press("?", until="Freeze: move")
    tmux("send-keys", "q", "End", "Up")
    eventually(lambda: re.search(f"▸ +{pids[1]} ", shown()) and "Freeze:" not in shown())
    tmux.press("F1", until="Esc close")
    early = help_box()
    assert len(early[1]) > 15
    (tmp_path / "gate").write_text("")
    tmux.wait_for("q quit")
    eventually(lambda: help_box() == early)
    tmux("send-keys", "Escape")
    eventually(lambda: re.search(f"▸ +{pids[1]} ", shown()) and "Freeze:" not in shown())


def test_an_early_key_acts_on_the_row_that_was_selected_when_it_was_typed(tmux, rig, tmp_path):
    pids = sorted(rig.start().pid for _ in range(3))
    tmux.run(with_textual_held(tmp_path / "gate"))
    tmux.wait_for(str(pids[2]))
    tmux("send-keys", "Down", "k", "Down")
    eventually(lambda: re.search(f"▸ +{pids[1]} ", tmux("capture-pane", "-p")))
    (tmp_path / "gate").write_text("")
    tmux.wait_for("send SIGINT")
    assert f"To {pids[1]} " in tmux("capture-pane", "-p")


def test_an_early_key_that_the_config_has_rebound_has_its_new_meaning(tmux, rig, tmp_path):
    job = rig.start()
    write_config('[keys]\nsignal = "q"\nquit = "x"\nhelp = "H"\n')
    tmux.run(with_textual_held(tmp_path / "gate"))
    tmux.wait_for(str(job.pid))
    tmux.press("H", until="Freeze: move")
    tmux("send-keys", "Enter", "q")
    (tmp_path / "gate").write_text("")
    tmux.wait_for("send SIGTERM")


def test_quit_does_not_wait_for_textual(tmux, rig, tmp_path):
    job, modes = rig.start(), f"stty -g >>{tmp_path}/modes"
    line = with_textual_held(tmp_path / "gate")
    tmux.run(f"{modes}; {line}; code=$?; {modes}; echo exit=$code; read _")
    tmux.wait_for(str(job.pid))
    tmux.press("q", until="exit=0")
    before, after = (tmp_path / "modes").read_text().split()
    assert before == after


@pytest.mark.parametrize("ending", ["1 / 0", "__import__('signal').raise_signal(15)"])
def test_an_end_before_textual_starts_gives_the_terminal_back(tmux, rig, tmp_path, ending):
    job, modes = rig.start(), f"stty -g >>{tmp_path}/modes"
    line = with_textual_held(tmp_path / "gate", ending)
    tmux.run(f"{modes}; {line}; {modes}; echo ended; read _")
    tmux.wait_for(str(job.pid))
    (tmp_path / "gate").write_text("")
    tmux.wait_for("ended")
    before, after = (tmp_path / "modes").read_text().split()
    assert before == after
    assert tmux("display-message", "-p", "#{alternate_on} #{cursor_flag}").split() == ["0", "1"]
