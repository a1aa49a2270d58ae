import csv
import sqlite3
import time
from contextlib import closing

import pytest
from helpers import cli, cli_json, eventually
from journals import event, subject
from sharers import sharing

from ckpttui.cli.serving import usage
from ckpttui.journal import wording
from ckpttui.journal.account import PERIOD
from ckpttui.journal.database import DAY, VERSION
from ckpttui.model.journal import Kind
from ckpttui.model.usage import GiveWay
from ckpttui.support.moments import local
from ckpttui.support.text import GIB
from ckpttui.tui.timeline.browser import Browser

DESIGNED = ["user", "freed_gib_hours", "sleeps", "wakes", "wait_seconds_median", "wait_seconds_max"]


def add(journal, user, at, gib_hours=0, sleeps=0, waits=()):
    """Each wait ends in a wake."""
    who = subject(1, user)
    events = [event(at, Kind.SLEEP, who) for _ in range(sleeps)]
    events += [event(at, Kind.WAKE, who, wait_seconds=each) for each in waits]
    journal.writer.add(events, at, freed={user: gib_hours * 3600 * GIB})


def test_it_outlives_the_process_and_the_sharer(rig, helper_built):
    job = rig.start(64, zeros=1)
    for wakes in (1, 2):
        with sharing("--all", "--idle", "1s") as sharer:
            sharer.await_status("asleep", job.pid)
            assert job.order("verify")
            eventually(lambda: "ckpttui_usage_wakes{" in cli("metrics", "--once").stdout)
            assert sharer.stop() == 0
        (user,) = cli_json("usage")["users"]
        assert user["sleeps"] >= user["wakes"] >= wakes
    job.close()
    assert cli_json("usage")["users"] == [user]
    assert user["freed_gib_hours"] > 0 and user["wait_seconds_max"] >= user["wait_seconds_median"]


def figures(*period):
    return [[each[x] for x in DESIGNED] for each in cli_json("usage", *period)["users"]]


def test_each_user_and_period_has_its_own_figures(journal):
    now = time.time()
    add(journal, "ana", now - 10 * DAY, 2, 1, [40.0])
    add(journal, "ana", now, 1, 2, [1, 2, 9])
    add(journal, "bo", now, sleeps=1)
    assert figures() == [["ana", 3, 3, 4, 5.5, 40], ["bo", 0, 1, 0, None, None]]
    assert figures("--since", "7d")[0] == ["ana", 1, 2, 3, 2, 9]
    assert figures("--until", "7d") == [["ana", 2, 1, 1, 40, 40]]
    assert cli("usage").stdout.splitlines()[1].split()[:4] == ["ana", "3.00", "3", "4"]


@pytest.mark.parametrize("zone", ["UTC0", "<+13>-13", "<-0930>9:30"])
@pytest.mark.parametrize("days_ago", [10, 100])
def test_the_reports_before_and_after_a_date_add_up(journal, monkeypatch, zone, days_ago):
    now = time.time()
    for hours in range(-48, 48, 5):
        add(journal, "ana", now - days_ago * DAY + hours * 3600, sleeps=1)
    for days in (1, 0):  # this makes whole days of the old periods
        add(journal, "bo", now - days * DAY, sleeps=1)
    date = local(now - days_ago * DAY, "%Y-%m-%d")
    monkeypatch.setenv("TZ", zone)
    before, after = (
        next(x[2] for x in figures(option, date) if x[0] == "ana")
        for option in ("--until", "--since")
    )
    assert before + after == 20


def test_a_name_stays_text_in_a_spreadsheet_and_a_terminal(journal):
    add(journal, "=cmd|\x1b[2J,x", time.time(), sleeps=1)
    header, row = csv.reader(cli("usage", "--csv").stdout.splitlines())
    assert header[:6] == DESIGNED and len(row) == len(header) and row[0].startswith("'=cmd")
    assert "\x1b" not in row[0] + cli("usage").stdout + cli("log").stdout


def test_a_name_that_is_not_utf_8_is_recorded(journal):
    add(journal, "jos\udce9", time.time(), sleeps=1)
    assert journal.reader.users()[0].user == "jos?"


def test_old_periods_become_days_and_then_go(journal):
    now = time.time()
    for age in (500, 100, 1, 0):
        for period in range(3):
            add(journal, "ana", (now // DAY - age) * DAY + period * PERIOD, sleeps=1)
    with closing(sqlite3.connect(journal.path)) as database:
        assert database.execute("SELECT count(*) FROM totals").fetchone() == (1 + 3 + 3,)
    assert journal.reader.users()[0].sleeps == 9
    assert len(list(journal.reader.events())) == 6


def test_a_clock_that_jumps_ahead_deletes_nothing(journal):
    add(journal, "ana", time.time(), sleeps=1)
    add(journal, "ana", time.time() + 5000 * DAY, sleeps=1)
    assert journal.reader.users()[0].sleeps == len(list(journal.reader.events())) == 2


def journal_warnings():
    (sharer,) = cli_json("status")["sharers"]
    return [each for each in sharer["warnings"] if each.startswith("The journal")]


def test_a_damaged_account_is_named_and_sharing_goes_on(rig, journal, helper_built):
    journal.path.write_bytes(b"not a database" * 100)
    assert "Move it away" in cli("usage", code=1).stderr
    job = rig.start()
    with sharing("--all", "--idle", "0.2s") as sharer:
        sharer.await_status("asleep", job.pid)
        assert job.order("verify")
        eventually(lambda: "is not being written" in sharer.said())
        (warning,) = eventually(journal_warnings)
        assert "is not being written" in warning and "Move it away" in warning
        assert warning in cli("status").stdout and warning in cli("log", code=1).stderr
        assert any(warning in each["message"] for each in cli_json("doctor")["findings"])
        assert journal.path.read_bytes() == b"not a database" * 100
        journal.path.unlink()
        assert job.order("verify")
        eventually(lambda: not journal_warnings())


DAMAGE = ["NULL", "'words'", "x'ff'", "CAST(x'ff' AS TEXT)", "9e999", "-1", "9223372036854775807"]


@pytest.mark.parametrize("value", DAMAGE)
def test_one_damaged_value_in_any_column_ends_neither_reading_nor_recording(journal, value):
    now = time.time()

    def record():
        waiting = event(now - 2, Kind.WAIT, subject(1), others=(subject(2, "bo"),))
        journal.writer.add([event(now - 3, Kind.SHARED, subject(1)), waiting], now)
        add(journal, "ana", now, 1, 1, [2.0])

    record()
    journal.writer.add_give_way(GiveWay(now, "ana", "1", "bo", "2", GIB, 5.0))
    sound = journal.path.read_bytes()
    with closing(sqlite3.connect(journal.path)) as database:
        columns = database.execute(
            "SELECT t.name, c.name, c.pk FROM sqlite_master t, pragma_table_info(t.name) c"
        ).fetchall()
    for table, column, is_key in columns:
        if is_key and (value == "NULL" or table in ("events", "processes")):
            continue  # SQLite refuses that itself
        journal.path.write_bytes(sound)
        with closing(sqlite3.connect(journal.path)) as database, database:
            database.execute(f"UPDATE {table} SET {column} = {value}")
        usage._print_tables(journal.reader.users(), journal.reader.give_ways())
        assert all(map(wording.sentence, journal.reader.events()))
        assert Browser(journal.reader, 50, 10).view()
        record()
        assert journal.reader.latest(1)[0].wait_seconds == 2, column
        (ana,) = [each for each in journal.reader.users() if each.user == "ana"]
        assert min(ana.freed_gib_hours, ana.sleeps, ana.wakes, ana.waits) >= 1, column
        assert ana.wait_seconds_max >= ana.wait_seconds_median >= 2, column


def test_a_later_versions_account_is_left_alone(journal):
    with closing(sqlite3.connect(journal.path)) as database:
        database.execute(f"PRAGMA user_version = {VERSION + 1}")
    assert "later ckpttui" in cli("usage", code=1).stderr
