"""What users without root can read of root's journal. They are real users, so these need root."""

import os
import sqlite3
import time
from contextlib import closing

import pytest
from click.testing import CliRunner
from confinement import OWNER, STRANGER, as_user, start_as_owner
from helpers import eventually
from journals import event, subject
from sharers import sharing

from ckpttui.cli.root import root as ckpttui
from ckpttui.errors import BadFile
from ckpttui.journal import extracts
from ckpttui.journal.database import DAY
from ckpttui.model.journal import Kind
from ckpttui.model.usage import GiveWay
from ckpttui.tui.timeline.browser import Browser

pytestmark = pytest.mark.usefixtures("root")
OWN, THEIRS = subject(1, str(OWNER), OWNER), subject(2, str(STRANGER), STRANGER, "job secret")


def run_as(uid, *arguments):
    def run():
        done = CliRunner().invoke(ckpttui, arguments, catch_exceptions=False)
        return done.exit_code, done.stdout, done.stderr

    # The first run imports what the other user could not read.
    return as_user(uid, run, before=run)


def readable_by(uid, directory):
    """All bytes that this user can get at."""

    def read():
        paths = (x for x in directory.rglob("*.sqlite*") if os.access(x, os.R_OK))
        return "".join(each.read_text("latin-1") for each in paths)

    return as_user(uid, read, before=read)


def record(journal, at, *events):
    journal.writer.add(events, at)
    extracts.update(journal.locations, (each.subject.user for each in events), at)


def pids_read_by(uid, journal):
    return as_user(uid, lambda: [each.subject.pid for each in journal.reader.events()])


def test_a_user_reads_their_own_wait_and_no_command_line_of_the_one_in_the_way(
    rig, journal, helper_built
):
    own = start_as_owner(rig)
    with sharing("--match", "theirs", "--idle", "0.2s", umask=0o077) as sharer:
        sharer.await_status("asleep", own.pid)
        hog = rig.start(252, "hog --token secret", zeros=1)
        own.order("work", percent=50)
        eventually(lambda: any(each.others for each in journal.of(own.pid, Kind.WAIT)))
        hog.close()
        eventually(lambda: journal.of(own.pid, Kind.WAKE))
        eventually(lambda: f" {OWNER} " in f" {run_as(OWNER, 'usage')[1]}".replace("\n", " "))
        assert sharer.stop() == 0
    assert "secret" in run_as(0, "log", "--json")[1]
    code, log, _ = run_as(OWNER, "log")
    assert code == 0 and f"held by a process of root ({hog.pid})" in log and "woke after" in log
    assert run_as(OWNER, "usage", "--csv")[1] == run_as(0, "usage", "--csv")[1]
    seen = readable_by(OWNER, rig.simulation.directory)
    assert "theirs" in seen and "hog" not in seen and "secret" not in seen
    assert readable_by(STRANGER, rig.simulation.directory) == ""
    assert run_as(STRANGER, "log")[:2] == [0, ""]
    code, _, told = run_as(STRANGER, "log", "--user", str(OWNER))
    assert code == 3 and "Use sudo" in told
    assert not as_user(OWNER, lambda: os.access(journal.locations.extract(OWNER), os.W_OK))


def test_each_has_their_own_events_account_jobs_and_timeline(journal):
    now = time.time()
    journal.writer.add_give_way(GiveWay(now, "0", "40", str(STRANGER), "41", 1))
    waiting = event(now - 1, Kind.WAIT, OWN, "behind 2", others=(THEIRS,))
    record(
        journal, now, event(now - 9, Kind.SLEEP, OWN), event(now - 5, Kind.WAKE, THEIRS), waiting
    )
    assert pids_read_by(OWNER, journal) == [1, 1] and pids_read_by(STRANGER, journal) == [2, None]
    assert as_user(OWNER, lambda: [x.user for x in journal.reader.users()]) == [str(OWNER)]

    def in_the_way():
        view = Browser(journal.reader, 50, 10).view()
        return len(view.lives), [(x.user, x.title, x.command) for x in view.wait.in_the_way]

    journal.writer.add([], time.time(), [OWN])
    extracts.update_all(journal.locations, time.time())
    assert as_user(OWNER, in_the_way) == [1, [[str(STRANGER), None, None]]]


def test_a_user_who_holds_their_file_delays_only_their_own_part(journal):
    now = time.time()
    record(journal, now, event(now, Kind.SLEEP, OWN))
    with closing(sqlite3.connect(journal.locations.extract(OWNER))) as held:
        held.execute("BEGIN")
        held.execute("SELECT * FROM events").fetchall()
        with pytest.raises(BadFile, match="Close the program that holds it"):
            record(journal, now, event(now, Kind.WAKE, OWN), event(now, Kind.SLEEP, THEIRS))
    assert pids_read_by(0, journal) == [1, 1, 2] and pids_read_by(STRANGER, journal) == [2]
    record(journal, now, event(now, Kind.SLEEP, OWN))
    assert pids_read_by(OWNER, journal) == [1, 1, 1]


@pytest.mark.parametrize("mishap", ["damaged", "deleted", "begun anew"])
def test_a_users_part_is_made_again(journal, mishap):
    now, path = time.time(), journal.locations.extract(OWNER)
    record(journal, now, event(now - 2, Kind.SLEEP, OWN))
    if mishap == "damaged":
        path.write_text("not a database" * 100)
    else:
        (path if mishap == "deleted" else journal.path).unlink()
    record(journal, now, event(now, Kind.WAKE, OWN))
    kinds = as_user(OWNER, lambda: [each.kind for each in journal.reader.events()])
    assert kinds == (["wake"] if mishap == "begun anew" else ["sleep", "wake"])


@pytest.mark.parametrize(("days", "is_kept"), [(100, True), (500, False)])
def test_the_part_of_a_user_who_has_left_is_bounded_too(journal, days, is_kept):
    now = time.time()
    record(journal, now - days * DAY, event(now - days * DAY, Kind.SLEEP, OWN))
    for at in (now - DAY, now):
        record(journal, at, event(at, Kind.SLEEP, THEIRS))
    extracts.update_all(journal.locations, now)
    assert journal.locations.extract(OWNER).exists() == is_kept and not pids_read_by(OWNER, journal)
    assert as_user(OWNER, lambda: len(journal.reader.users())) == is_kept
