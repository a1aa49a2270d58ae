"""An owner is told of a long wait, on the process's own stderr and through `--on-wait`."""

import contextlib
import os
import select
import signal

import pytest
from helpers import cli_json, customised, eventually, in_background, listed
from msgspec.structs import replace
from sharers import asleep, claimed, sharing, write_config

from ckpttui.room.obstacles import with_own_names_only

pytestmark = pytest.mark.usefixtures("helper_built")

LONG_TURNS = ("--all", "--turn", "1h", "--quiet", "1h")


@pytest.fixture(autouse=True)
def short_waits_are_long():
    write_config('[share]\nlong_wait = "0.3s"')


def with_stderr(path):
    """Python ignores SIGPIPE, which other programs die of."""
    return customised(
        "import os, signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL)\n"
        f"os.dup2(os.open('{path}', os.O_WRONLY | os.O_CREAT), 2)"
    )


def hog(rig):
    job = rig.start(200, "trainer", zeros=1)
    job.order("work", percent=90)
    return job


@pytest.mark.parametrize("waits_for", ["room", "a wake"])
def test_one_line_names_who_is_in_the_way(rig, tmp_path, waits_for):
    job = rig.start(50, wrapper=with_stderr(tmp_path / "stderr"))
    if waits_for == "a wake":
        asleep(job)
    holder = hog(rig)
    with sharing(*LONG_TURNS):
        claimed(rig, holder, job)
        order = {"do": "allocate", "mib": 50} if waits_for == "room" else {"do": "verify"}
        done = in_background(job.order, **order)
        eventually((tmp_path / "stderr").read_text)
        eventually(lambda: f"{holder.pid} (trainer)" in (listed(job.pid)["waiting_for"] or ""))
        (roster,) = rig.host.ledger.directory.glob("ckpttui-share-*")
        assert "trainer" not in roster.read_text()  # every user can read it
        holder.close()
        assert done.result() == (0 if waits_for == "room" else True)
    (line,) = (tmp_path / "stderr").read_text().splitlines()
    assert line.startswith("ckpttui: this process has waited") and f"{holder.pid} (trainer)" in line


def test_the_line_has_only_the_pid_of_another_users_process(rig):
    own, other = (rig.seen(rig.start(title=x)) for x in ("mine", "train.py --token secret"))
    snapshot = replace(rig.monitor.snapshot(), processes=(own, replace(other, uid=own.uid + 1)))
    reason = f"It waits for the turn of {own.label}, {other.label} to end"
    said = with_own_names_only(reason, snapshot, own.uid)
    assert said == f"It waits for the turn of {own.pid} (mine), {other.pid} to end"


@pytest.mark.parametrize("stderr", ["a closed pipe", "a full pipe", "switched off"])
def test_the_hook_runs_and_the_notice_does_no_harm(rig, tmp_path, stderr):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
    job, holder = rig.start(10, "notebook", wrapper=with_stderr(pipe)), hog(rig)
    with contextlib.suppress(BlockingIOError):
        while stderr == "a full pipe":
            os.write(reader, bytes(4096))
    if stderr == "a closed pipe":
        os.close(reader)
    hook = 'sh -c "echo told $CKPTTUI_USER $CKPTTUI_PID $CKPTTUI_WANTED_BYTES $CKPTTUI_GPUS"'
    notice = "--no-notice" if stderr == "switched off" else "--notice"
    with sharing(*LONG_TURNS, "--on-wait", hook, notice) as sharer:
        claimed(rig, holder, job)
        done = in_background(job.order, "allocate", mib=50)
        told = f"told {listed(job.pid)['user']} {job.pid} {50 << 20} GPU-"
        eventually(lambda: told in sharer.said() and listed(job.pid)["waiting_seconds"] > 1)
        holder.close()
        assert done.result() == 0 and job.order("verify") and sharer.said().count("told") == 1
    if stderr == "switched off":
        assert not select.select([reader], [], [], 0)[0]
    if stderr != "a closed pipe":
        os.close(reader)


def test_a_wait_under_way_is_in_the_account_and_a_stopped_sharer_is_named(rig):
    job, holder = rig.start(10), hog(rig)
    with sharing(*LONG_TURNS) as sharer:
        claimed(rig, holder, job)
        done = in_background(job.order, "allocate", mib=100)
        eventually(lambda: (listed(job.pid)["waiting_seconds"] or 0) > 1)
        assert cli_json("usage")["users"][0]["wait_seconds_max"] > 1
        assert rig.monitor.snapshot().usage[0].wait_seconds_max > 1
        sharer.process.send_signal(signal.SIGSTOP)
        assert listed(job.pid)["waiting_for"].endswith(f"kill -CONT {sharer.process.pid}")
    assert done.result() == 2
