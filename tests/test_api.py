import re

import pytest
from helpers import ROOT, by_another_tool, state

import ckpttui

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_documented_examples_run(paced_rig, example, capsys):
    job = paced_rig.start(32)
    exec(example, {"pid": job.pid, "ckpttui": ckpttui})
    assert capsys.readouterr().out
    assert state(job.pid) == "running" and job.order("verify")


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
