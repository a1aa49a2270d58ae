"""The full-screen timeline."""

import re
import time

import pytest
from helpers import eventually
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from journals import event, subject
from pictures import screen_text, until
from screens import headless, watching
from timeline_speed import switch, write_month

from ckpttui.journal.database import DAY
from ckpttui.model.journal import Kind, Place
from ckpttui.settings.themes import load_palettes
from ckpttui.support.moments import parse_moment
from ckpttui.tui.timeline import drawing
from ckpttui.tui.timeline.browser import Browser

A, B = subject(11, "ana", title="model llm-a"), subject(12, "bo", title="notebook b.ipynb")
PALETTE = load_palettes()[0]["dark"]
reusing_the_rig = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def two_waits(journal):
    """B waited for A yesterday at three, and A for B two minutes ago."""
    three, now = parse_moment("yesterday 15:00"), time.time()
    events = [event(three - 600, Kind.SHARED, A), event(three - 600, Kind.SLEEP, B)]
    events += [*switch(three + 20, A, B, 40.0), *switch(now - 120, B, A, 3.0)]
    journal.writer.add(events, now, [A, B])


@headless
async def test_it_answers_what_happened_yesterday_at_three(rig, two_waits):
    async with watching(rig, size=(80, 24)) as pilot:
        await pilot.press("l")
        await until(pilot, "It did not wait here")
        await pilot.press("g", *"tea", "enter")
        await until(pilot, "'tea' is not a time")
        await pilot.press("escape", "down", "g", *"yesterday 15:00", "enter")
        await until(pilot, "Waited 40.0 s")
        shown = screen_text(pilot.app)
        assert "In the way: llm-a (11) of ana" in shown and "│15:00" in shown
        assert re.search("✗ llm-a +ana +0 +▇+.?·+\n▸ b.ipynb +bo +0 +·+▒▒▇+\n", shown), shown
        await pilot.press("n")
        await until(pilot, "It has no later wait")
        await pilot.press("up", "n")
        await until(pilot, "In the way: b.ipynb (12) of bo")
        await pilot.press(*["minus"] * 9, "w")
        await until(pilot, "Waited 40.0 s")
        await pilot.press("escape")
        await until(pilot, lambda: pilot.app.screen is pilot.app.main)


@headless
async def test_it_opens_with_no_journal_and_takes_in_what_happens(rig, journal):
    async with watching(rig, size=(30, 8)) as pilot:
        await pilot.press("l", "p", "w", "minus", "down", "end")
        await pilot.resize_terminal(120, 35)
        await until(pilot, "Nothing was shared in this time")
        odd = subject(5, "[bold]x", command="\x1b[2J[red]日本語" * 9)
        journal.writer.add([event(time.time() - 2, Kind.WAIT, odd, others=(A,))], time.time())
        await until(pilot, "In the way: llm-a (11)")
        shown = screen_text(pilot.app)
        assert "Has waited" in shown and "[bold]x" in shown and "\x1b" not in shown


def test_it_opens_on_the_last_event_of_a_sharer_that_has_stopped(journal):
    then = time.time() - 5 * DAY
    journal.writer.add(list(switch(then, A, B, 4.0)), then, [A, B])
    view = Browser(journal.reader, 50, 10, pid=12).view()
    assert view.selected.subject == B and view.wait.seconds == 4.0


def test_a_wait_of_a_moment_shows_in_a_column_of_hours(journal):
    now = time.time()
    events = [event(now - 9 * DAY, Kind.SLEEP, B), *switch(now - 5 * DAY, A, B, 0.3)]
    journal.writer.add(events, now, [A, B])
    browser = Browser(journal.reader, 50, 10, pid=12)
    for _ in range(20):
        browser.zoom(-1)
    row = drawing.lines(browser.view(), drawing.Margin.of(80), PALETTE)[2].plain
    assert re.search("b.ipynb .* ·+░▇+.$", row), row


@reusing_the_rig
@given(
    st.lists(
        st.tuples(
            st.integers(0, 40), st.sampled_from([Kind.SLEEP, Kind.WAIT, Kind.WAKE, Kind.UNSHARED])
        ),
        min_size=1,
    ),
    st.integers(-50, 300),
    st.integers(1, 60),
)
def test_each_column_has_exactly_the_seconds_that_its_events_give(journal, steps, start, step):
    journal.path.unlink(missing_ok=True)
    began, events, places = 1_700_000_000, [], []
    for seconds, kind in steps:
        events.append(event(began + len(places), kind, A))
        places += [events[-1].place] * seconds
    journal.writer.add(events, began + len(places), [A])
    for n, spent in enumerate(journal.reader.spent([A.key], began + start, step, 8)[A.key]):
        part = places[max(0, start + n * step) : max(0, start + (n + 1) * step)]
        counts = map(part.count, (Place.AWAKE, Place.WAITING, Place.AWAY))
        assert (spent.awake, spent.waiting, spent.away) == tuple(counts)


COMMANDS = st.one_of(
    st.tuples(
        st.sampled_from(["move", "scroll", "zoom", "select", "page", "go_to_wait"]),
        st.sampled_from([-1, 1]),
    ),
    st.tuples(st.just("go_to"), st.sampled_from([0, 1e9, 1e12])),
    st.tuples(st.sampled_from(["renew", "go_to_longest_wait"])),
    st.tuples(st.just("point"), st.integers(-5, 200), st.integers(-5, 50)),
    st.tuples(st.just("resize"), st.integers(8, 200), st.integers(1, 50)),
)


@settings(reusing_the_rig, max_examples=40)
@given(st.lists(COMMANDS, max_size=15))
def test_the_cursor_and_the_selected_row_are_always_in_sight(journal, commands):
    if not journal.path.exists():
        write_month(journal.locations, 2, 0.02, time.time())
    browser = Browser(journal.reader, 50, 4)
    for name, *arguments in commands:
        getattr(browser, name)(*arguments)
        view = browser.view()
        assert 0 <= view.window.column_of(view.cursor) < view.window.columns
        assert not view.lives or view.selected.subject.key in view.spent
        assert drawing.lines(view, drawing.Margin.of(80), PALETTE) and drawing.title(view)
        assert 0 < len(drawing.explanation(view, 76, 6, PALETTE)[1]) <= 6


def test_on_the_demo_the_screen_alone_tells_why_a_process_waited(tmux, helper_built):
    tmux.start("--demo", "share", "--match", "llm-", "--idle", "5s", "--turn", "5s")
    tmux.wait_for("l timeline")
    tmux.wait_for("got room")
    tmux.press("l", until="w longest")

    def names_who_was_in_the_way():
        tmux("send-keys", "w", "Down", "p")
        return re.search(r"In the way: .*llm-[abc] \(\d+\)", tmux("capture-pane", "-p"))

    eventually(names_who_was_in_the_way)
