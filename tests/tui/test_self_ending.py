"""A freeze that ends by itself: asking for one, seeing one, and quitting during one."""

import pytest
import samples
from helpers import eventually, state
from msgspec.structs import replace
from pictures import screen_text, until
from screens import confirm, headless, showing, watching

from ckpttui.model import Goal, Pending, ProcessId, State
from ckpttui.model.events import Plan, Request
from ckpttui.model.wake import WakeRule
from ckpttui.settings.columns import COLUMNS
from ckpttui.tui import exit_summary
from ckpttui.tui.memory import ScreenMemory


def frozen_host(rule):
    """Frozen a minute ago. With no rule, a thaw is queued."""
    runner = ProcessId(9, 9)
    pending = None if rule else Pending(runner, "bob", Goal.THAW, samples.NOW - 60, "No room")
    rule = rule and replace(rule, owner=runner, operator="bob", since=940)
    loans = (rule.borrower,) if rule and rule.borrower else ()
    frozen = samples.process(1, State.CHECKPOINTED, pending=pending, wake=rule, loans=loans)
    return samples.snapshot(frozen, uptime=1000)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (WakeRule(on_work=True), "asleep"),
        (WakeRule(seconds=7200), "thaws in 119m"),
        (WakeRule(True, 100), "thaws ≤40s"),
        (WakeRule(borrower=ProcessId(7, 7)), "lent"),
        (None, "thaw queued"),
    ],
)
def test_the_table_says_how_a_freeze_ends(rule, expected):
    host = frozen_host(rule)
    assert COLUMNS["state"].cell(host.processes[0], host) == expected


def test_the_log_warns_when_a_frozen_process_loses_its_thaw():
    memory = ScreenMemory()
    memory.compare(frozen_host(WakeRule(on_work=True)))
    for _ in range(3):
        memory.compare(samples.snapshot(samples.process(1, State.CHECKPOINTED)))
    assert [each.words for each in memory.entries] == [
        "1 thaws when it has work, for bob",
        "1 will no longer thaw by itself",
    ]


def test_an_unreadable_ledger_brings_no_such_warning():
    memory = ScreenMemory()
    memory.compare(frozen_host(WakeRule(on_work=True)))
    unrecorded = samples.process(1, State.CHECKPOINTED)
    memory.compare(samples.snapshot(unrecorded, ledger_problem="It is slow to answer"))
    assert not any("no longer" in each.words for each in memory.entries)


@headless
async def test_anothers_freeze_is_shown_but_not_claimed_on_quitting():
    host = frozen_host(WakeRule(seconds=7200))
    async with showing(host) as pilot:
        shown = screen_text(pilot.app)
        assert "○ thaws in 119m " in shown and "│ It thaws in 119 min" in shown
        pilot.app.offer_event(1, Plan(host.processes, (), ()))
        await until(pilot, lambda: pilot.app.memory.running)
        assert pilot.app.exit_summary_lines() == []


def test_quitting_during_the_freeze_says_what_follows_it():
    assert exit_summary.of_request(Request(Goal.FREEZE, (1,), wake=True), queued=False) == (
        "The freeze of 1 goes on, and then it thaws when it has work. See `ckpttui list`."
    )


@headless
async def test_the_dialog_asks_for_both_and_the_wake_outlives_esc_and_the_screen(rig, helper_built):
    job = rig.start()
    async with watching(rig, job, size=(80, 24)) as pilot:
        await pilot.press("f", "w", "u")
        await until(pilot, "--wake needs the guard")
        await pilot.press("u", "a", *"soon", "enter")
        await until(pilot, "'soon' is not a duration; write it like")
        await pilot.press("ctrl+u", *"30m", "enter")
        await until(pilot, "It thaws in 30 min, or when it has work")
        await confirm(pilot, after="○ thaws ≤29m")
        await until(pilot, lambda: not pilot.app._transitions and not pilot.app.memory.own)
        await pilot.press("escape", "escape")
        await until(pilot, f"To keep {job.pid} frozen")
    (said,) = pilot.app.exit_summary_lines()
    assert said.startswith(f"{job.pid} thaws in 29 min, or when it has work. To cancel")
    job.order("work", percent=50, bursts=None)
    eventually(lambda: state(job.pid) == "running")
    eventually(lambda: not pilot.app.exit_summary_lines())
