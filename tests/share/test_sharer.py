"""The command, with stand-ins on a simulated GPU of 64 MiB."""

import os
import shlex
import tempfile
import time

import pytest
from helpers import cli, eventually, listed, state, with_libcuda
from sharers import asleep, sharing, two_that_do_not_fit

from ckpttui.errors import Refused
from ckpttui.model import State
from ckpttui.model.events import Outcome
from ckpttui.share.activation import make_active

pytestmark = pytest.mark.usefixtures("helper_built")


@pytest.fixture
def rig(make_rig):
    return make_rig(mib=64)


def test_the_idle_sleep_until_they_have_work_and_the_rest_are_untouched(rig, tmp_path):
    other, by_hand = rig.start(title="other"), rig.start(title="job by hand")
    cli("freeze", by_hand.pid)
    by_hand.order("work", percent=50)
    notes, title = tmp_path / "notes", "job $(touch x); 'late'"
    script = 'echo "$0 $CKPTTUI_PID $CKPTTUI_COMMAND" >> "$1"'
    hooks = [
        f"--{when}={shlex.join(['sh', '-c', script, when, str(notes)])}"
        for when in ("before-freeze", "after-thaw")
    ]
    with sharing("--match", "^job", "--idle", "0.5s", *hooks) as sharer:
        sharer.await_status("left alone", by_hand.pid)
        late = rig.start(title=title)
        sharer.await_status("asleep", late.pid)
        assert rig.seen(late).freezer.note.startswith("share: idle for")
        assert late.order("verify")
        eventually(lambda: rig.seen(late).sharing.wakes == 1)
        metrics = cli("metrics", "--once").stdout
        assert f'ckpttui_share_wakes_total{{pid="{late.pid}"' in metrics
        assert "sharing these already" in cli("share", "--match", "^job", code=3).stderr
        assert "Another `ckpttui share` has" in cli("share", "--all", code=3).stderr
        sharer.await_status("asleep", late.pid)
        assert sharer.stop() == 0
        assert "frozen by hand" in sharer.said()
    assert (state(late.pid), state(by_hand.pid)) == (State.RUNNING, State.CHECKPOINTED)
    assert not other.order("report")["steps"] and not rig.seen(other).helper.guarded
    assert rig.seen(late).sharing is None
    told = [f"{when} {late.pid} {title}" for when in ("before-freeze", "after-thaw")]
    assert notes.read_text().splitlines() == told * 2


def test_two_busy_ones_take_turns_and_nobody_is_left_asleep(rig):
    servers = two_that_do_not_fit(rig)
    pids = [each.pid for each in servers]
    for each in servers:
        each.order("work", percent=50)
    options = ("--all", "--turn", "1s", "--quiet", "30s")
    with sharing(*options) as sharer:
        eventually(lambda: all(sharer.of(pid) and sharer.of(pid).wakes for pid in pids))
        stays = eventually(lambda: [x for pid in pids if (x := sharer.of(pid).stay) and x.ended])
        assert all(stay.ended - stay.began >= 0.99 for stay in stays)
    with sharing(*options) as sharer:  # the first was killed
        eventually(lambda: sharer.of(pids[0]))
        assert sharer.of(pids[0]).wakes
        assert sharer.stop() == 0
        assert "is queued" in sharer.said()
    sleeper, awake = sorted(servers, key=lambda each: state(each.pid) is State.RUNNING)
    with sharing("--all", "--turn", "1h", "--quiet", "1h") as sharer:
        sharer.await_status("asleep", sleeper.pid)
        eventually(lambda: rig.seen(sleeper).ledger.wake.owner.pid == sharer.process.pid)
        assert sharer.stop() == 0
    awake.close()
    assert sleeper.order("verify")


def test_a_quiet_holder_leaves_at_once_but_not_during_a_kernel_or_when_asked_for(rig):
    first, second = two_that_do_not_fit(rig)
    with sharing("--all", "--turn", "1h") as sharer:
        assert first.order("verify") and second.order("verify")
        sharer.await_status("asleep", first.pid)
        second.order("work", percent=50)
        sharer.await_status("awake", second.pid)
        with pytest.raises(Refused, match="not asleep"):
            make_active(rig.seen(second))
        assert make_active(rig.seen(first)).outcome is Outcome.DONE
        eventually(lambda: rig.seen(second).waiting)
        time.sleep(1)
        assert state(first.pid) is State.RUNNING

        assert make_active(rig.seen(second)).outcome is Outcome.DONE
    with sharing("--all", "--turn", "1h") as sharer:
        second.order("kernel", seconds=600)
        second.order("work", percent=0)
        first.order("work", percent=50)
        eventually(lambda: "still has work running" in sharer.said())


def test_one_that_cannot_be_guarded_or_drained_is_left_alone(rig, tmp_path):
    undrained = rig.start()
    unguardable = rig.start(wrapper=with_libcuda(tmp_path, "-DSTANDIN_ODD_ENTRY"))
    with sharing("--all", "--idle", "0.2s", "--before-freeze", "false") as sharer:
        sharer.await_status("left alone", undrained.pid, unguardable.pid)
        assert "false exited with 1" in sharer.of(undrained.pid).left_alone
        assert "cannot be guarded: its libcuda" in sharer.said()
    assert not undrained.order("report")["steps"] and not unguardable.order("report")["steps"]


def test_a_dry_run_touches_nothing_and_bad_input_is_named(rig, tmp_path):
    job, config = rig.start(32), tmp_path / "config.toml"
    eventually(lambda: (rig.seen(job).activity.gpu_idle_seconds or 0) > 0.2)
    config.write_text('[share]\ngpu = 0\nidle = "0.1s"\n')
    said = cli("--config", config, "--readonly", "share", "--dry-run").stdout
    assert f"Would freeze {job.pid}, freeing 32" in said and "frees 0.03 GiB-hours" in said
    assert not job.order("report")["steps"] and not rig.seen(job).helper.guarded
    assert "Say which" in cli("share", "--idle", "1m", code=2).stderr
    assert "no program" in cli("share", "--all", "--after-thaw", "/no/such", code=2).stderr


def test_a_router_and_its_models_take_turns(make_rig):
    rig = make_rig(mib=200)
    models = [asleep(rig.start(128, f"model {name}")) for name in "ab"]
    with sharing(os.getpid(), "--tree") as sharer:
        for model in models * 2:
            assert model.order("verify")
        eventually(lambda: [sharer.of(each.pid).wakes for each in models] == [2, 2])


def test_a_sleeper_goes_to_disk_when_memory_is_short(make_rig, tmp_path, monkeypatch):
    job = make_rig(mib=1024).start(384, "job")
    scarcity = "from ckpttui.host import system; system.memory = lambda: (1 << 40, 600 << 20)"
    (tmp_path / "sitecustomize.py").write_text(scarcity)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as disk:
        (tmp_path / "config.toml").write_text(f'spill_directory = "{disk}"')
        with sharing("--config", tmp_path / "config.toml", job.pid, "--idle", "0.5s") as sharer:
            sharer.await_status("asleep", job.pid)
            eventually(lambda: listed(job.pid)["image_disk_bytes"])
            assert listed(job.pid)["sharing"] == "asleep"
            assert job.order("verify")
