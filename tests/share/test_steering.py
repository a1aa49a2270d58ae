"""`ckpttui set` and `ckpttui status`. The simulated GPU has 256 MiB."""

import os
import resource
import signal
import time

import pytest
from helpers import cli, cli_json, eventually, listed, state
from sharers import asleep, claimed, sharing, write_config

from ckpttui.model import Override, State
from ckpttui.records import overrides
from ckpttui.support.text import MIB

pytestmark = pytest.mark.usefixtures("helper_built")

OUT_OF_MEMORY = 2


def stored(rig):
    return list(rig.host.ledger.directory.glob("ckpttui-set-*"))


def sharing_findings():
    return [x for x in cli_json("doctor")["findings"] if x["topic"] == "sharing"]


def test_an_exemption_that_is_set_ahead_holds_until_it_is_reset(rig):
    kept, other = rig.start(8, "kept"), rig.start()
    assert "applies once it is shared" in cli("set", kept.pid, "--exempt").stdout
    with sharing("--all", "--idle", "0.1s") as sharer:
        sharer.await_status("asleep", other.pid)
        sharer.await_status("left alone", kept.pid)
        assert listed(kept.pid)["exempt"] and not kept.order("report")["steps"]
        assert "exempt" not in cli("set", kept.pid, "--reset").stdout
        sharer.await_status("asleep", kept.pid)
    assert not stored(rig)


def test_an_override_for_a_while_gives_way_to_the_one_beneath(rig):
    write_config('[[share.rules]]\npriority = 2\nidle = "1h"')
    job = rig.start()
    with sharing("--all") as sharer:
        sharer.await_status("awake", job.pid)
        assert listed(job.pid)["origins"]["priority"] == {"source": "rule 1", "until": None}
        cli("set", job.pid, "--priority", 5)
        (now,) = cli_json("set", job.pid, "--priority", 9, "--for", "1h")["processes"]
        assert (now["priority"], now["idle_limit_seconds"], now["rule"]) == (9, 3600, 1)
        assert now["origins"]["priority"]["source"].startswith("set by ")
        assert now["origins"]["priority"]["until"] == pytest.approx(time.time() + 3600, abs=600)
        cli("set", job.pid, "--reset", "--priority", 5)
        cli("set", job.pid, "--priority", 7, "--for", "0.5s")
        eventually(lambda: sharer.of(job.pid).terms.priority == 5)
        cli("set", job.pid, "--priority", 6)
        assert len(stored(rig)) == 1
        job.process.kill()
        eventually(lambda: not stored(rig))


def test_a_cap_can_be_lowered_and_lifted(rig):
    job = rig.start(20, zeros=1)
    with sharing("--all"):
        claimed(rig, job)
        cli("set", job.pid, "--max-memory", "200Mi")
        assert job.order("allocate", mib=10) == 0
        assert "memory cap 64 MiB" in cli("set", job.pid, "--max-memory", "64MiB").stdout
        eventually(lambda: job.order("total memory") == 64 * MIB)
        assert job.order("allocate", mib=50) == OUT_OF_MEMORY
        assert listed(job.pid)["max_memory_bytes"] == 64 * MIB
        cli("set", job.pid, "--max-memory", "none")
        eventually(lambda: job.order("total memory") == 256 * MIB)
        assert job.order("allocate", mib=50) == 0


def test_set_takes_selectors_and_its_idle_time_selects_nothing(rig, monkeypatch):
    other = rig.start()
    job = rig.start(environment=os.environ | {"JPY_SESSION_NAME": "/home/ml/thesis.ipynb"})
    with sharing("--group", os.getgid()) as sharer:
        sharer.await_status("awake", job.pid, other.pid)
        cli("set", "--title", "thesis", "--idle", "0.1s", "--yes")
        sharer.await_status("asleep", job.pid)
        assert state(other.pid) is State.RUNNING


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ([], 2, "Say what to set"),
        (["--reset", "--for", "1h"], 2, "Say what to set"),
        (["--priority", "high"], 2, "not a whole number"),
        (["--max-memory", "lots"], 2, "not a size"),
        (["--idle", "9999d"], 2, "out of range"),
        (["--exempt", "--group", "no-such-group"], 2, "There is no group"),
        (["--exempt", "1"], 3, "There is no CUDA process 1"),
        (["--exempt", "--readonly"], 3, "read-only"),
    ],
)
def test_a_bad_request_is_named_and_changes_nothing(rig, arguments, code, words):
    assert words in cli("set", rig.start().pid, *arguments, code=code).stderr
    assert not stored(rig)


def test_a_damaged_override_is_ignored(rig):
    job = rig.start()
    cli("set", job.pid, "--priority", 3)
    (path,) = stored(rig)
    path.write_text(path.read_text().replace('"priority":3', f'"priority":{10**30}'))
    assert rig.seen(job).overrides == ()


def test_status_and_doctor_show_a_sharer_and_the_config_that_it_rejected(rig):
    assert "No sharer runs" in cli("status").stdout and cli_json("status")["sharers"] == []
    assert [each["message"] for each in sharing_findings()] == ["no sharer runs"]
    good = '[share]\non_wait = "true secret"\n[[share.rules]]\ntitle = "thesis"\nexempt = true'
    path, job = write_config(good), rig.start()
    with sharing("--all", "--idle", "0.1s") as sharer:
        sharer.await_status("asleep", job.pid)
        (shown,) = cli_json("status")["sharers"]
        assert (shown["pid"], shown["asleep"]) == (sharer.process.pid, [job.pid])
        assert shown["settings"]["idle_seconds"] == 0.1 and shown["config"] == str(path)
        assert shown["rules"][0]["selection"] == {"title": ["thesis"]}
        assert shown["budget"]["ram_bytes"] == listed(job.pid)["ram_bytes"] > 0
        assert "rule 1    --title=thesis: exempt" in cli("status").stdout
        (roster,) = rig.host.ledger.directory.glob("ckpttui-share-*")
        assert "secret" not in roster.read_text()

        path.write_text("[share]\nidel = 3")
        eventually(lambda: cli_json("status")["sharers"][0]["rejected_config"])
        assert "line 2: idel" in cli("status").stdout
        assert any(x["level"] == "warn" and "idel" in x["message"] for x in sharing_findings())
        path.write_text(good)
        eventually(lambda: not cli_json("status")["sharers"][0]["rejected_config"])


def test_status_fails_while_a_sleeper_has_nobody_to_wake_it(rig):
    job = asleep(rig.start())
    assert f"thaw --wait {job.pid}" in cli("status", code=1).stdout
    with sharing("--all") as sharer:
        sharer.await_status("asleep", job.pid)
        eventually(lambda: rig.seen(job).is_asleep)
        cli("status")
        sharer.process.send_signal(signal.SIGSTOP)
        eventually(lambda: rig.seen(job).sharing.sharer_is_stopped)
        assert "kill -CONT" in cli_json("status", code=1)["problems"][0]
        assert "has not taken it up" in cli("set", job.pid, "--exempt", code=1).stderr


def test_a_dry_run_names_a_sleeper_that_it_would_take_on(rig):
    job = asleep(rig.start())
    said = cli("share", "--all", "--dry-run").stdout
    assert f"Would share {job.pid} (stand-in): it is frozen, and thaws when it has work" in said


def test_an_exemption_stays_if_what_was_to_replace_it_cannot_be_written(rig):
    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    job = rig.start()
    cli("set", job.pid, "--exempt")
    said = cli("set", job.pid, "--reset", "--priority", 1, code=1, preexec_fn=fill_the_disk)
    assert f"The override for {job.pid} (stand-in) could not be recorded" in said.stderr
    assert [each.values for each in rig.seen(job).overrides] == [{"exempt": True}]


def test_an_exemption_is_seen_even_while_it_is_being_renewed(rig, monkeypatch):
    process, store = rig.seen(rig.start()), rig.host.ledger.store
    overrides.add(store, process.id, Override("old", exempt=True, author=os.geteuid()))
    read = overrides._read

    def renew_first(*arguments):
        monkeypatch.setattr(overrides, "_read", read)
        overrides.add(store, process.id, Override("new", exempt=True, at=1))
        return read(*arguments)

    monkeypatch.setattr(overrides, "_read", renew_first)
    assert [each.at for each in overrides.of_processes(store, [process], 2)[process.id]] == [1]
