import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import samples
from helpers import ROOT, by_another_tool, eventually, state

import ckpttui

PAGE = (ROOT / "docs/api.md").read_text()
# The page's examples, by the heading above each.
EXAMPLES = dict(re.findall(r"^## ([^\n]+)\n+```python\n(.*?)```", PAGE, re.S | re.M))
CYCLE = ["lock", "checkpoint", "restore", "unlock"]


@pytest.fixture
def run_example(capsys):
    def run(heading, pid):
        exec(EXAMPLES[heading], names := {"pid": pid, "ckpttui": ckpttui})
        return capsys.readouterr().out.splitlines(), names

    return run


def test_every_documented_example_has_a_test():
    assert list(EXAMPLES) == ["List", "Borrow a GPU", "Follow progress, handle errors"]
    assert PAGE.count("```python") == len(EXAMPLES)


def test_the_example_that_lists(rig, run_example):
    running, frozen = rig.start(32), rig.start()
    by_another_tool(frozen.pid, "lock", "checkpoint")
    lines, _ = run_example("List", running.pid)
    assert set(lines) == {f"{running.pid} running {32 << 20}", f"{frozen.pid} checkpointed 0"}


def test_the_example_that_borrows_a_gpu(rig, run_example):
    job = rig.start()
    lines, names = run_example("Borrow a GPU", job.pid)
    result = names["result"]
    assert result.states == {job.pid: "checkpointed"} and result.seconds > 0
    assert lines == [f"The GPU came free in {result.seconds:.1f} s"]
    assert job.order("report")["steps"] == CYCLE and job.order("verify")


def test_the_example_that_follows_progress(paced_rig, run_example):
    job = paced_rig.start(64)
    lines, _ = run_example("Follow progress, handle errors", job.pid)
    shown = [re.fullmatch(r"(\w+, \w+): ([0-9]+)%", line).groups() for line in lines]
    for copy in ("checkpoint, copy", "restore, copy"):
        percentages = [int(figure) for phase, figure in shown if phase == copy]
        assert percentages == sorted(percentages) and 50 < percentages[-1] <= 100
    assert job.order("report")["steps"] == CYCLE and job.order("verify")
    (line,), _ = run_example("Follow progress, handle errors", os.getpid())
    assert line.startswith("Nothing was touched:") and str(os.getpid()) in line


def test_frozen_thaws_however_the_block_ends(rig):
    survivor, victim = rig.start(), rig.start()
    with pytest.raises(KeyboardInterrupt), ckpttui.frozen(survivor.pid, victim.pid) as result:
        assert result.states == {survivor.pid: "checkpointed", victim.pid: "checkpointed"}
        victim.close()
        raise KeyboardInterrupt
    assert state(survivor.pid) == "running"


def test_frozen_thaws_even_if_the_progress_callback_raises(rig):
    def broken(_):
        raise ZeroDivisionError

    job = rig.start()
    with pytest.raises(ZeroDivisionError), ckpttui.frozen(job.pid, on_progress=broken):
        pytest.fail("the block must not run")
    assert job.order("report")["steps"] == ["lock", "checkpoint", "restore", "unlock"]


def test_progress_follows_the_steps(paced_rig):
    seen = []
    result = ckpttui.freeze(paced_rig.start(64).pid, note="why", on_progress=seen.append)
    assert list(dict.fromkeys(each.step for each in seen)) == ["lock", "checkpoint"]
    copied = [each.fraction for each in seen if each.phase == "copy"]
    assert copied == sorted(copied) and copied[-1] > 0.9
    assert result.steps[1].bytes == 64 << 20 and ckpttui.list_processes()[0].note == "why"


def test_errors_are_one_family(rig):
    job = rig.start()
    for pids in ((), ("12",), (True,), (-1,), (1,)):
        with pytest.raises(ckpttui.Refused):
            ckpttui.freeze(*pids)
    by_another_tool(job.pid, "lock")
    job.order("fail", step="checkpoint", code=2)
    with pytest.raises(ckpttui.CkpttuiError, match=f"host memory.*{job.pid} locked") as caught:
        ckpttui.freeze(job.pid)
    assert caught.type is ckpttui.Failed


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        *(("freeze", "timeout", each) for each in ("10s", None, True, 0, float("nan"), 10**400)),
        *(("freeze", name, 1) for name in ("tree", "boost", "force", "note", "on_progress")),
        *(("thaw", name, "no") for name in ("tree", "boost", "force", "wait", "wait_timeout")),
        *(("frozen", name, b"") for name in ("tree", "note", "timeout", "wait_timeout")),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_wrong_argument_is_named(function, name, value):
    with pytest.raises(ckpttui.Refused, match=f"`{name}` must be"):
        getattr(ckpttui, function)(1, **{name: value}).__enter__()


def test_a_list_of_pids_is_told_apart_from_pids():
    with pytest.raises(ckpttui.Refused, match=r"`pids` must be .* not \(\[1, 2\],\)"):
        ckpttui.thaw([1, 2])


def test_the_wait_can_have_a_deadline(make_rig):
    rig = make_rig(mib=64)
    job = rig.start(32)
    with pytest.raises(ckpttui.Refused, match="Gave up"), ckpttui.frozen(job.pid, wait_timeout=0.3):
        rig.start(40)
    with pytest.raises(ckpttui.Refused, match="Gave up"):
        ckpttui.thaw(job.pid, wait_timeout=0.3)


def test_frozen_thaws_the_rest_when_a_member_exits_during_the_wait(make_rig):
    rig = make_rig(mib=64)
    survivor, victim = rig.start(8), rig.start(28)

    def end_the_victim():
        eventually(lambda: rig.seen(victim).ledger.pending)
        victim.close()

    with ThreadPoolExecutor() as pool, ckpttui.frozen(survivor.pid, victim.pid):
        rig.start(40)
        pool.submit(end_the_victim)
    assert state(survivor.pid) == "running"


def test_selectors_find_the_processes(rig):
    wanted, other = rig.start(title="llm"), rig.start(title="train")
    assert [each.pid for each in ckpttui.list_processes(match="^llm", gpu=0)] == [wanted.pid]
    assert ckpttui.freeze(match="^llm").states == {wanted.pid: "checkpointed"}
    assert set(ckpttui.thaw(all=True).states) == {wanted.pid, other.pid}
    with pytest.raises(ckpttui.Refused, match="No CUDA process matches"):
        ckpttui.freeze(idle=3600)
    for wrong in ({"match": ""}, {"match": "("}, {"user": []}, {"all": "no"}, {"user": None}):
        with pytest.raises(ckpttui.Refused):
            ckpttui.freeze(**wrong)
    with pytest.raises(TypeError, match="usr"):
        ckpttui.freeze(all=True, usr="ml")
    assert not other.order("report")["steps"]


def test_one_that_a_selector_cannot_judge_is_left_out_with_a_warning(monkeypatch):
    monkeypatch.setattr("ckpttui.api._snapshot", lambda: samples.snapshot(samples.process(11)))
    with pytest.warns(RuntimeWarning, match="is left out: whether it is idle is not known"):
        assert ckpttui.list_processes(idle=600) == []
