"""Settings that cannot work: what is said of them, and that no sleeper hangs for them."""

import os
import shutil

import pytest
from confinement import HARMLESS_RULES, filtering
from helpers import cli, cli_json, customised, eventually, in_background, with_libcuda
from sharers import asleep, parkable, sharing, write_config

from ckpttui.model import Selection
from ckpttui.settings.config import load_config
from ckpttui.share.unmatchable import unmatchable_rules

UNKNOWN_USER = '[[share.rules]]\nuser = "nobody-by-that-name"\nexempt = true\n'


def wakes(job):
    return in_background(job.order, "verify").result(timeout=30)


def test_a_rule_for_an_unknown_user_is_named_and_the_sharer_starts(rig, helper_built):
    write_config(UNKNOWN_USER)
    warning = "warning: In rule 1 of the config: There is no user 'nobody-by-that-name'"
    assert warning in cli("share", "--all", "--dry-run").stderr
    assert warning in cli("service", "--all").stderr
    job = asleep(rig.start())
    with sharing("--all") as sharer:
        assert wakes(job) and warning in sharer.said()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--user", "nobody-by-that-name", "--user", os.getuid()], "There is no user"),
        (["--gpu", 0, "--gpu", 7], "There is no GPU 7"),
        (["--all", "--after-thaw", "/no/such"], "There is no program"),
    ],
)
def test_what_the_host_has_lost_stops_a_sharer_only_if_nobody_sleeps(
    rig, helper_built, flags, cause
):
    assert cause in cli("share", *flags, code=2).stderr
    job = asleep(rig.start())
    with sharing(*flags) as sharer:
        assert wakes(job) and f"warning: {cause}" in sharer.said()


@pytest.mark.parametrize("new_text", ["[share]\nidel = 3", None], ids=["bad", "gone"])
def test_a_restart_keeps_the_last_good_config_for_the_sleepers(
    rig, helper_built, tmp_path, new_text
):
    good = '[share]\nall = true\nidle = "0.2s"\n[[share.rules]]\nmatch = "kept"\nexempt = true\n'
    (path := tmp_path / "share.toml").write_text(good)
    job, exempt = rig.start(), rig.start(8, "kept")
    with sharing("--config", path) as sharer:
        sharer.await_status("asleep", job.pid)
    path.write_text(new_text) if new_text else path.unlink()
    with sharing("--config", path) as sharer:
        sharer.await_status("left alone", exempt.pid)
        assert wakes(job) and "Keeping the last sharer's settings" in sharer.said()
        path.write_text("[share]\nall = true")
        eventually(lambda: f"Read {path} again" in sharer.said())
        assert sharer.stop() == 0
    path.write_text("[share]\nidel = 3")
    assert "idel" in cli("share", "--config", path, code=2).stderr  # nobody sleeps now


@pytest.mark.parametrize(
    ("shared", "rules", "reason"),
    [
        ({}, ["priority = 1", 'user = "ana"'], "rule 1 comes first"),
        ({}, ['match = "vllm"', 'match = "vllm serve"\ngpu = 0'], "rule 1 comes first"),
        ({}, ['user = ["ana", "bo"]', 'user = "bo"'], "rule 1 comes first"),
        ({}, ['job = "*"', "job = 12"], "rule 1 comes first"),
        ({}, ['job = "training"'], "is not a job"),
        ({}, ['match = "vllm serve"\nexclude = "vllm"'], "its exclude"),
        ({"exclude": ("vllm",)}, ['match = "vllm serve"'], "excluded from sharing"),
        ({"user": ("ana",)}, ['user = "bo"'], "only the processes of user ana"),
        ({}, ['user = "ana"', "priority = 1"], None),
        ({}, ['match = "vllm serve"', 'match = "vllm"'], None),
        ({}, ['match = "vllm"', 'match = "vllm|sglang"'], None),
        ({}, ['match = "vllm"', 'match = "vllm"\ntree = true'], None),
        ({}, ['match = "vllm"\ntree = false', 'match = "vllm"'], None),
        ({}, ['exclude = "small"', 'match = "small"'], None),
        ({}, ['user = "ana"\ngpu = 0', 'user = "ana"'], None),
        ({}, ["job = 12", 'job = "*"'], None),
        ({"user": ("1000",)}, ['user = "bo"'], None),
        ({"user": ("ana",), "tree": True}, ['user = "bo"'], None),
    ],
)
def test_a_rule_that_can_never_match_is_found_and_no_other(shared, rules, reason):
    config = load_config(write_config("".join(f"[[share.rules]]\n{each}\n" for each in rules)))
    found = list(unmatchable_rules(config.share, Selection(**shared)))
    assert [(number, reason in why) for number, why in found] == [(len(rules), True)] * bool(reason)


def test_such_a_rule_is_named_at_the_start_and_after_an_edit(rig):
    write_config('[[share.rules]]\njob = "training"')
    with sharing("--all") as sharer:
        eventually(lambda: "warning: Rule 1 of the config can never match" in sharer.said())
        write_config('[[share.rules]]\npriority = 1\n[[share.rules]]\nmatch = "a"')
        eventually(lambda: "warning: Rule 2 of the config can never match" in sharer.said())


def test_a_dry_run_says_would_share_only_of_one_that_is_guarded(rig, helper_built, tmp_path):
    guarded = parkable(rig.start())
    odd = rig.start(wrapper=with_libcuda(tmp_path, "-DSTANDIN_ODD_ENTRY"))
    said = cli("share", "--all", "--dry-run").stdout
    assert f"Would share {guarded.pid} " in said and f"Would share {odd.pid} " not in said
    assert f"Would try to guard {odd.pid} " in said and f"the guard gets into {odd.pid}." in said


def test_a_dry_run_foresees_a_seccomp_filter_that_it_may_not_read(rig, helper_built):
    confined = filtering(HARMLESS_RULES)
    job = rig.start(wrapper=customised(confined))
    said = cli("share", "--all", "--dry-run", preexec_fn=lambda: exec(confined, {})).stdout
    assert f"Would leave {job.pid} " in said and "cannot be guarded: it has a seccomp" in said


@pytest.mark.parametrize("fault", [None, "No such file", "Not a directory"])
def test_a_dry_run_and_doctor_notice_a_spill_directory_that_cannot_be_used(rig, disk, fault):
    write_config(f'spill_directory = "{disk}"')
    if fault:
        shutil.rmtree(disk)
    if fault == "Not a directory":
        disk.touch()
    said = cli("share", "--all", "--dry-run").stderr
    (finding,) = [each for each in cli_json("doctor")["findings"] if each["topic"] == "spill"]
    assert finding["level"] == ("warn" if fault else "ok")
    assert fault in said and fault in finding["message"] if fault else "warning" not in said
