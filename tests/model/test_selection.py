"""Whom a selection means."""

import pytest
from msgspec.structs import replace

from ckpttui.model import (
    Activity,
    Gpu,
    Process,
    ProcessId,
    Selection,
    Share,
    Snapshot,
    State,
    parse_filter,
    resolve,
)
from ckpttui.support.text import parse_duration


def process(pid, user, command, gpu=0, idle=None, lower_bound=False, **facts):
    activity = Activity(gpu_idle_seconds=idle, idle_is_lower_bound=lower_bound)
    facts = {"state": State.RUNNING, "shares": (Share(pid, f"GPU-{gpu}abc", 1),)} | facts
    return Process(ProcessId(pid, 1), user, command, activity=activity, **facts)


OWN_PID = 9
HOST = Snapshot(
    0,
    "gpu-07",
    gpus=(Gpu(0, "GPU-0abc", "H100"), Gpu(1, "GPU-1abc", "H100")),
    processes=(
        process(1, "ml", "python train.py", idle=0, job="8812"),
        process(2, "ml", "python worker.py", 1, idle=900, job="8812", ancestors=(1, 50)),
        process(3, "svc", "serve", 1, 10, True, container="db34567890ab"),
        process(4, "svc", "serve", container="ab34567890ab", container_name="db"),
        process(5, "lab", "kernel", uid=0, state=State.CHECKPOINTED, shares=()),
        process(6, "?", "?", state=None, shares=None),
        process(OWN_PID, "ml", "python train.py", idle=900, ancestors=(1,)),
    ),
)


def outcome(selection):
    found = resolve(selection, HOST, OWN_PID)
    return list(found.pids), [each.pid for each, _ in found.undecided]


@pytest.mark.parametrize(
    ("words", "selected", "undecided"),
    [
        ("", [1, 2, 3, 4, 5, 6], []),
        (r"match:tra.n\.py$", [1], [6]),
        ("user:ml", [1, 2], [6]),
        ("job:8812 gpu:1", [2], [6]),
        ("job:881", [], [6]),
        ("gpu:0", [1, 4], [5, 6]),
        ("gpu:GPU-1a", [2, 3], [5, 6]),
        ("container:db", [4], [6]),
        ("container:db34", [3], [6]),
        (f"container:db34567890ab{'0' * 52}", [3], [6]),
        ("container:llm", [], [3, 6]),
        ("idle:10m", [2], [3, 4, 6]),
        ("idle:5s", [2, 3], [4, 6]),
        ("idle:10m user:ml", [2], [6]),
        ("match:train match:kernel", [1, 5], [6]),
        ("user:lab user:svc gpu:0 gpu:1", [3, 4], [5, 6]),
        ("user:0", [5], [6]),
        ("job:*", [1, 2], [6]),
        ("user:ml exclude:worker", [1], [6]),
    ],
)
def test_each_selector_leaves_out_the_unknown_and_ckpttui_itself(words, selected, undecided):
    assert outcome(parse_filter(words.split())) == (selected, undecided)


def test_pids_and_trees_go_with_selectors():
    training = Selection(match=("train",), user=("ml",))
    assert outcome(replace(training, tree=True))[0] == [1, 2]
    assert outcome(Selection((1, 3), user=("svc",)))[0] == [3]
    assert outcome(Selection((50,), tree=True, idle=60))[0] == [2]
    assert outcome(Selection((1,), tree=True, match=("train",)))[0] == [1]
    assert outcome(Selection()) == outcome(Selection((OWN_PID,))) == ([], [])


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("user:", "user is empty"),
        ("match:(", "not a regular expression"),
        ("idle:soon", "not a duration"),
        ("idle:0", "longer than 0"),
        ("gpu:first", "not a GPU"),
    ],
)
def test_a_bad_word_is_named(words, complaint):
    with pytest.raises(ValueError, match=complaint):
        parse_filter([words])


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        ("2d", 172800),
        ("1h30m", 5400),
        ("5 min", 300),
        ("500ms", 0.5),
        (".5", 0.5),
        ("2 Days", 172800),
    ],
)
def test_durations(written, seconds):
    assert parse_duration(written) == seconds


@pytest.mark.parametrize("written", ["", ".", "1h30", "5 months", "-1s", "1 2"])
def test_what_is_no_duration(written):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(written)
