"""`ckpttui log`, and the journal's bounds and gaps."""

import subprocess
import time
from contextlib import closing
from datetime import datetime

import pytest
from helpers import cli, cli_json, command, eventually, in_background
from hypothesis import given
from hypothesis import strategies as st
from journals import event, subject
from sharers import asleep, claimed, sharing, write_config

from ckpttui.journal import reader, wording, writer
from ckpttui.journal.database import DAY
from ckpttui.journal.recorder import Recorder
from ckpttui.model.journal import Kind, Place, Spent
from ckpttui.model.usage import GiveWay
from ckpttui.support.moments import local, parse_moment
from ckpttui.support.text import GIB, MIB

DESIGNED = {"time", "kind", "pid", "user", "title", "reason", "wait_seconds"}


def logged(*options):
    return cli_json("log", *options)["events"]


def test_a_wait_keeps_its_cause_after_its_processes_and_their_sharer_have_gone(
    rig, journal, helper_built
):
    busy, growing = rig.start(200, "busy.py", zeros=1), rig.start(10, "growing.py")
    busy.order("work", percent=90)
    with sharing("--all", "--turn", "1h", "--quiet", "1s") as sharer:
        claimed(rig, busy, growing)
        eventually(lambda: rig.seen(busy).helper.last_work_call)
        result = in_background(growing.order, "allocate", mib=100)
        eventually(lambda: journal.of(growing.pid, Kind.WAIT))
        busy.order("work", percent=0)
        assert result.result() == 0
        growing.close()
        assert busy.order("verify") and sharer.stop() == 0
    busy.close()
    own = logged("--pid", growing.pid)
    wait, room = (next(x for x in own if x["kind"] == kind) for kind in ("wait", "room"))
    assert (own[0]["kind"], own[-1]["kind"]) == ("shared", "unshared")
    assert wait.keys() >= DESIGNED and wait["gpu_bytes"] == 100 * MIB
    assert f"busy.py ({busy.pid})" in wait["reason"] and wait["others"][0]["pid"] == busy.pid
    assert room["wait_seconds"] == pytest.approx(room["time"] - wait["time"], abs=0.5)
    assert f"growing.py ({growing.pid}) needs the room" in cli("log", "--pid", busy.pid).stdout
    (user,), kinds = cli_json("usage")["users"], [each["kind"] for each in logged()]
    assert (user["sleeps"], user["wakes"]) == (kinds.count("sleep"), kinds.count("wake")) != (0, 0)


def test_a_refusal_is_there_with_its_cause(rig, journal, helper_built):
    write_config('[[share.rules]]\nmatch = "capped"\nmax_memory = "64MiB"\n')
    job = rig.start(10, "capped")
    with sharing("--all"):
        claimed(rig, job)
        assert job.order("allocate", mib=100) != 0
        eventually(lambda: "was refused 100 MiB: its max_memory is 64 MiB" in cli("log").stdout)


def test_a_request_for_all_that_a_size_can_hold_is_recorded(journal):
    now = time.time()
    journal.writer.add([event(now, Kind.REFUSAL, subject(1), gpu_bytes=2**64 - 1)], now)
    assert [each["kind"] for each in logged()] == ["refusal"]


def test_events_wait_in_memory_while_the_file_cannot_be_written(journal):
    journal.path.write_text("not a database" * 100)
    complaints = []
    with closing(Recorder(journal.locations, complaints.append)) as recorder:
        recorder.record([event(time.time(), Kind.SLEEP, subject(1))], {})
        eventually(lambda: complaints)
        journal.path.unlink()
        recorder.record([event(time.time(), Kind.WAKE, subject(1))], {})
        eventually(lambda: [each["kind"] for each in logged()] == ["sleep", "wake"])


def test_the_time_after_a_sharer_was_killed_is_unknown(rig, journal, helper_built):
    job = rig.start()
    for starts in (1, 2):
        with sharing("--all"):
            eventually(lambda: len(journal.of(job.pid, Kind.SHARED)) == starts)  # noqa: B023
    first, silence, second = (x for x in journal.reader.events() if x.kind is not Kind.LEFT_ALONE)
    assert silence.kind is Kind.UNSHARED and "nothing was heard" in silence.reason
    assert first.at <= silence.at < second.at
    key, gap = first.subject.key, second.at - silence.at
    assert journal.reader.spent([key], silence.at, gap, 1) == {key: [Spent()]}


def test_it_is_narrowed_by_time_user_and_pid(journal):
    noon = parse_moment("yesterday 12:00")
    people = [subject(1, "ana"), subject(2, "bo"), subject(3, "bo")]
    journal.writer.add([event(noon + x.pid * 60, Kind.SLEEP, x) for x in people], noon)
    journal.writer.add_give_way(GiveWay(noon + 150, "bo", "41", "ana", "42", GIB, 30.0))

    def pids(*options):
        return [each["pid"] for each in logged(*options)]

    assert pids() == pids("--since", "yesterday") == [1, 2, None, 3]
    assert pids("--since", local(noon + 120), "--until", "yesterday 12:03") == [2, None]
    assert pids("--user", "bo", "--pid", "3", "--pid", "1") == [3]
    assert pids("--user", "ana") == [1] and pids("--since", "1h") == []
    assert "job 41 gave way for 30.0 s, which frees 1.0 GiB: job 42 (ana)" in cli("log").stdout


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--since", "teatime"], "write it like 7d"),
        (["--since", "2026-02-30"], "is not a time"),
        (["--since", "1767323045000"], "is not a time"),
        (["--until", "25:00"], "is not a time"),
        (["--since", "1h", "--until", "2h"], "must be earlier"),
        (["--user", "no such one"], "There is no user"),
    ],
)
def test_a_mistake_is_named(journal, options, words):
    assert words in cli("log", *options, code=2).stderr


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("90m", "2026-03-10 10:30"),
        ("2 hours ago", "2026-03-10 10:00"),
        ("9:05", "2026-03-10 09:05"),
        ("23:00", "2026-03-09 23:00"),
        ("today 23:00", "2026-03-10 23:00"),
        ("Yesterday 15:00", "2026-03-09 15:00"),
        ("2026-01-02", "2026-01-02 00:00"),
        ("2026-01-02T03:04:05.500Z", "2026-01-02 03:04:05.500+00:00"),
        ("20260102", "2026-01-02 00:00"),
        ("1767323045.5", "2026-01-02 03:04:05.500+00:00"),  # as `log --json` gives it
        ("@1767323045", "2026-01-02 03:04:05+00:00"),
        ("3600", "2026-03-10 11:00"),
        ("2026-01-02T03:04:05-0330", "2026-01-02 03:04:05-03:30"),
        ("2026-01-02 03:04:05+02", "2026-01-02 03:04:05+02:00"),
        ("2026-01-02 03:04 UTC", "2026-01-02 03:04+00:00"),
        ("2026-01-02 03:04 +05:30", "2026-01-02 03:04+05:30"),
    ],
)
def test_times_as_people_write_them(typed, meant):
    now = datetime(2026, 3, 10, 12).timestamp()
    assert parse_moment(typed, now) == datetime.fromisoformat(meant).timestamp()


@pytest.mark.parametrize(
    ("since", "until", "meant"),
    [("23:00", "23:30", "09 23:30"), ("23:00", "1:00", "10 01:00"), ("9:00", "17:00", "10 17:00")],
)
def test_a_time_of_day_ends_a_period_after_its_start(since, until, meant):
    now = datetime(2026, 3, 10, 12).timestamp()
    end = parse_moment(until, now, after=parse_moment(since, now))
    assert end == datetime.fromisoformat(f"2026-03-{meant}").timestamp()


def test_a_period_may_reach_into_the_future_whichever_option_comes_first(journal):
    since, until = (local(time.time() + x, "%H:%M") for x in (-7200, 7200))
    found = cli_json("log", "--until", until, "--since", since)
    assert found["since"] < time.time() < found["until"]


@given(st.text("0123456789-:+. dTZ", max_size=25) | st.from_regex(r"\A\d{4}-\d\d-\d\d\Z"))
def test_any_text_is_a_time_that_can_be_shown_or_a_mistake(typed):
    try:
        assert local(parse_moment(typed))
    except ValueError as error:
        assert "is not a time" in str(error)


def test_the_number_of_events_is_bounded_and_the_account_is_not_touched(journal, monkeypatch):
    monkeypatch.setattr(writer, "MOST_EVENTS", 10)
    now = time.time()
    for pid in range(1, 31):
        journal.writer.add([event(now - 2 * DAY + pid, Kind.SLEEP, subject(pid))], now - DAY)
    journal.writer.add([], now)
    assert [each.subject.pid for each in journal.reader.events()] == list(range(21, 31))
    assert len(journal.reader.lives(0, now)) == 10 and journal.reader.users()[0].sleeps == 30


def test_events_of_one_moment_are_neither_lost_nor_repeated_between_batches(journal, monkeypatch):
    monkeypatch.setattr(reader, "_EVENTS_AT_ONCE", 4)
    now = time.time()
    journal.writer.add([event(now, Kind.SLEEP, subject(pid)) for pid in range(1, 13)], now)
    assert [each.subject.pid for each in journal.reader.events()] == list(range(1, 13))


def test_a_pager_that_reads_nothing_does_not_hold_the_sharer_up(journal):
    now = time.time()
    journal.writer.add([event(now - n, Kind.SLEEP, subject(1)) for n in range(5000, 0, -1)], now)
    with subprocess.Popen(command("log"), stdout=subprocess.PIPE) as log:
        assert log.stdout.readline()
        journal.writer.add([event(now, Kind.WAKE, subject(1))], now)
        assert b"woke" in log.stdout.read()


def test_a_journal_that_is_begun_anew_has_those_that_were_shared_already(journal):
    recorder, sleeper = Recorder(journal.locations, print), subject(7)
    recorder.record([event(time.time(), Kind.SLEEP, sleeper)], {sleeper: 1})
    eventually(lambda: recorder.recent)
    journal.path.unlink()
    recorder.close()
    assert [each.subject for each in journal.reader.lives(0, time.time())] == [sleeper]
    assert [(x.kind, x.place) for x in journal.reader.events()] == [(Kind.SHARED, Place.AWAY)]


def test_a_wake_by_a_rule_that_is_not_the_sharers_has_its_true_cause(rig, journal, helper_built):
    job = rig.start()
    cli("freeze", job.pid, "--wake")
    with sharing("--all") as sharer:
        sharer.await_status("asleep", job.pid)
        assert job.order("verify")
        (back,) = eventually(
            lambda: journal.of(job.pid, Kind.WAKE) + journal.of(job.pid, Kind.THAW)
        )
    assert wording.reason(back) == "it had work"


def test_a_sleeper_that_a_killed_sharer_left_is_taken_on_as_asleep(rig, journal, helper_built):
    job = asleep(rig.start())
    with sharing("--all"):
        (taken_on,) = eventually(lambda: journal.of(job.pid, Kind.SHARED))
    assert taken_on.reason == "it is asleep"
