"""What is read from Slurm, what `doctor` makes of it, and the hooks' own bad input."""

import os
import shutil
import subprocess

import pytest
from helpers import cli, cli_json

from ckpttui import doctor
from ckpttui.model import Gpu
from ckpttui.slurm import commands, site
from ckpttui.slurm.commands import Partition
from ckpttui.slurm.jobs import ANY_GPU

GOOD = {
    "SelectType": "select/cons_tres",
    "GresTypes": "gpu,shard",
    "PrologFlags": "Alloc,Contain,DeferBatch",
    "PrologEpilogTimeout": "65534",
    "TaskPlugin": "task/cgroup",
}
LONG = Partition("long", 1, "FORCE:2", "OFF", "gpu:a100:2(S:0-1),shard:a100:6(S:0-1)")


def fixes(settings=None, long=LONG, hooks=None, gpus=(), spill="/big"):
    partitions = [long, LONG._replace(name="urgent", tier=2)]
    found = site.Site("n1", GOOD | (settings or {}), partitions, hooks or {"Prolog": True})
    return [advice.fix for advice in site.advise(found, gpus, spill)]


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ({"settings": {"SelectType": "select/linear"}}, "SelectType=select/cons_tres"),
        ({"settings": {"GresTypes": "gpu"}}, "Add shard to GresTypes"),
        ({"settings": {"PrologFlags": "Alloc"}}, "Add Alloc,DeferBatch"),
        ({"settings": {"PrologFlags": "Alloc,DeferBatch,RunInJob"}}, "Remove RunInJob"),
        ({"settings": {"PrologEpilogTimeout": "90"}}, "PrologEpilogTimeout=600"),
        ({"settings": {"JobAcctGatherParams": "UsePss,OverMemoryKill"}}, "ConstrainRAMSpace"),
        ({"long": LONG._replace(gres="gpu:2,shard:2")}, "shard:6"),
        ({"long": LONG._replace(gres="(null)")}, "Add gpu and shard"),
        ({"long": LONG._replace(preempt_mode="REQUEUE")}, "PreemptMode=OFF"),
        ({"hooks": {"Epilog": False}}, "Set Epilog="),
        ({"hooks": {"Epilog": None}}, "sudo ckpttui doctor"),
        ({"gpus": (Gpu(0, "GPU-a", "card", minor=1),)}, "AutoDetect=nvml"),
        ({"spill": None}, "spill_directory"),
    ],
)
def test_each_wrong_setting_gets_its_own_fix(change, fix):
    assert fixes() == []
    (found,) = fixes(**change)
    assert fix in found


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("shard:2(IDX:1)", {1}),
        ("nic:1(IDX:3),shard:a100:4(IDX:0-1,4)", {0, 1, 4}),
        ("shard:2(0/3,2/3),nic:1(IDX:0)", {1}),
        ("shard:12(10/16,0/16,2/16)", {0, 2}),
        ("shard:2(some later form)", ANY_GPU),
        ("shard:2", ANY_GPU),
    ],
)
def test_the_gpus_of_a_job(gres, gpus):
    assert commands.gpus_in(gres) == gpus


@pytest.fixture
def broken_slurm(tmp_path, monkeypatch):
    """Commands that only note their call, and fail. Returns the file that they write."""
    for name in ("scontrol", "sinfo", "squeue"):
        script = f"#!/bin/sh\necho >{tmp_path}/called\necho no controller >&2\nexit 1\n"
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name in ("SLURM_CONF", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES", "SLURMD_NODENAME"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "called"


def slurm_messages():
    return [each["message"] for each in cli_json("doctor")["findings"] if each["topic"] == "Slurm"]


def test_doctor_speaks_of_slurm_only_where_it_is_in_use(rig, broken_slurm, monkeypatch, tmp_path):
    def messages():
        found = doctor.examine_slurm(rig.monitor.snapshot(), rig.host.ledger.store, None)
        return [each.message for each in found]

    monkeypatch.setattr(site, "CONFIG_FILES", ())
    monkeypatch.setattr(site, "_DAEMONS", (name := f"slurmd{os.getpid()}",))  # not the host's own
    assert messages() == []
    (tmp_path / name).symlink_to(shutil.which("sh"))
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [tmp_path / name, "-c", "echo; read x"], stdin=pipe, stdout=pipe
    ) as daemon:
        daemon.stdout.readline()
        assert "no slurm.conf was found" in messages()[0] and not broken_slurm.exists()


def test_doctor_says_when_it_could_not_ask_slurm(rig, broken_slurm, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", "/nowhere")
    assert slurm_messages() == ["its settings could not be read: scontrol failed: no controller"]


def test_hooks_with_nothing_to_do_need_neither_slurm_nor_a_sound_config(
    rig, root, broken_slurm, monkeypatch, tmp_path
):
    assert "Run this from Slurm's Prolog" in cli("slurm", "prolog", code=2).stderr
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    (tmp_path / "bad.toml").write_text("spill = ")
    cli("slurm", "prolog")
    said = cli("--config", tmp_path / "bad.toml", "slurm", "epilog").stderr
    assert "The default settings are used" in said and not broken_slurm.exists()
    assert "read-only" in cli("--readonly", "slurm", "epilog", code=3).stderr
