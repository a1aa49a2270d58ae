import csv
import sqlite3
import time
from contextlib import closing

import pytest
from helpers import cli, cli_json, eventually
from sharers import sharing

from ckpttui.cli.serving import usage
from ckpttui.model.usage import GiveWay
from ckpttui.support.text import GIB
from ckpttui.usage.account import DAY, PERIOD, Account, Additions

DESIGNED = ["user", "freed_gib_hours", "sleeps", "wakes", "wait_seconds_median", "wait_seconds_max"]


@pytest.fixture
def account(rig):
    return Account.of(rig.host)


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


def test_each_user_and_period_has_its_own_figures(account):
    now = time.time()
    account.add({"ana": Additions(2 * 3600 * GIB, 1, 1, [40.0])}, now - 10 * DAY)
    account.add({"ana": Additions(3600 * GIB, 2, 3, [1, 2, 9]), "bo": Additions(sleeps=1)}, now)

    def figures(*since):
        return [[each[x] for x in DESIGNED] for each in cli_json("usage", *since)["users"]]

    assert figures() == [["ana", 3, 3, 4, 5.5, 40], ["bo", 0, 1, 0, None, None]]
    assert figures("--since", "7d")[0] == ["ana", 1, 2, 3, 2, 9]
    assert cli("usage").stdout.splitlines()[1].split()[:4] == ["ana", "3.00", "3", "4"]


def test_a_name_stays_text_in_a_spreadsheet_and_a_terminal(account):
    account.add({"=cmd|\x1b[2J,x": Additions(sleeps=1)}, time.time())
    header, row = csv.reader(cli("usage", "--csv").stdout.splitlines())
    assert header[:6] == DESIGNED and len(row) == len(header) and row[0].startswith("'=cmd")
    assert "\x1b" not in row[0] + cli("usage").stdout


def test_a_name_that_is_not_utf_8_is_recorded(account):
    account.add({"jos\udce9": Additions(sleeps=1)}, time.time())
    assert account.users()[0].user == "jos?"


def test_old_periods_become_days_and_then_go(account):
    now = time.time()
    for age in (500, 100, 1, 0):
        for period in range(3):
            account.add({"ana": Additions(sleeps=1)}, (now // DAY - age) * DAY + period * PERIOD)
    with closing(sqlite3.connect(account.path)) as database:
        assert database.execute("SELECT count(*) FROM totals").fetchone() == (1 + 3 + 3,)
    assert account.users()[0].sleeps == 9


def test_a_clock_that_jumps_ahead_deletes_nothing(account):
    account.add({"ana": Additions(sleeps=1)}, time.time())
    account.add({"ana": Additions(sleeps=1)}, time.time() + 5000 * DAY)
    assert account.users()[0].sleeps == 2


def test_a_damaged_account_is_named_and_sharing_goes_on(rig, account, helper_built):
    account.path.write_bytes(b"not a database" * 100)
    assert "Move it away" in cli("usage", code=1).stderr
    job = rig.start()
    with sharing("--all", "--idle", "0.2s") as sharer:
        sharer.await_status("asleep", job.pid)
        assert job.order("verify")
        eventually(lambda: "is not being written" in sharer.said())
    assert account.path.read_bytes() == b"not a database" * 100


DAMAGE = ["NULL", "'words'", "x'ff'", "CAST(x'ff' AS TEXT)", "9e999", "-1", "9223372036854775807"]


@pytest.mark.parametrize("value", DAMAGE)
def test_one_damaged_value_in_any_column_ends_neither_reading_nor_recording(account, value):
    now = time.time()

    def record():
        account.add({"ana": Additions(3600 * GIB, 1, 1, [2.0])}, now)

    record()
    account.record_give_way(GiveWay(now, "ana", "1", "bo", "2", GIB, 5.0))
    sound = account.path.read_bytes()
    with closing(sqlite3.connect(account.path)) as database:
        columns = database.execute(
            "SELECT t.name, c.name, c.pk FROM sqlite_master t, pragma_table_info(t.name) c"
        ).fetchall()
    for table, column, is_key in columns:
        if is_key and value == "NULL":
            continue  # SQLite refuses that itself
        account.path.write_bytes(sound)
        with closing(sqlite3.connect(account.path)) as database, database:
            database.execute(f"UPDATE {table} SET {column} = {value}")
        usage._print_tables(account.users(), account.give_ways())
        record()
        (ana,) = [each for each in account.users() if each.user == "ana"]
        assert min(ana.freed_gib_hours, ana.sleeps, ana.wakes, ana.waits) >= 1, column
        assert ana.wait_seconds_max >= ana.wait_seconds_median >= 2, column


def test_a_later_versions_account_is_left_alone(account):
    with closing(sqlite3.connect(account.path)) as database:
        database.execute("PRAGMA user_version = 2")
    assert "later ckpttui" in cli("usage", code=1).stderr
