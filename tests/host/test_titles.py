"""A process is called what its owner calls it."""

import json
import time
from pathlib import Path

import pytest
from helpers import listed
from msgspec.structs import replace

from ckpttui.host import pods, procfs, titles
from ckpttui.host.served_models import served_model
from ckpttui.model import Selection
from ckpttui.model.resolution import meets

ID = "ab" * 32
UID = "23be768b-fb26-4778-b7c8-ea00d03202db"
SLUID_JOB = "/system.slice/n1_slurmstepd.scope/s5K1KKYAYG5D00"
KUBERNETES = "KUBERNETES_SERVICE_HOST=x\0HOSTNAME=llm-0"


@pytest.mark.parametrize(
    ("cgroup", "environment", "title"),
    [
        ("/system.slice/slurmstepd.scope/job_8812/step_0", "SLURM_JOB_ID=1", "job 8812"),
        ("/", "SLURM_JOB_ID=7", "job 7"),
        (f"{SLUID_JOB}/step_0/user/task_0", "SLURM_JOB_ID=7", "job 7"),
        (f"{SLUID_JOB}/step_0/user/task_0", "", "job s5K1KKYAYG5D00"),
        ("/slurm/uid_5/job_7", "JPY_SESSION_NAME=/home/a/eval.ipynb", "notebook eval.ipynb"),
        (f"/system.slice/docker-{ID}.scope", "", "container llm-b"),
        (f"/machine.slice/libpod-{'cd' * 32}.scope", "", "container whisper"),
        (f"/kubepods/pod{UID}/{'ef' * 32}", "", "pod ml/vllm-7"),
        (f"/../../kubepods-pod{UID.replace('-', '_')}.slice/cri-{ID}.scope", "", "pod ml/vllm-7"),
        (f"/kubepods/pod{UID}/{'ef' * 32}", "JPY_SESSION_NAME=a.ipynb", "pod ml/vllm-7"),
        (f"/kubepods/pod1/{'01' * 32}", KUBERNETES, "pod llm-0"),
        (f"/system.slice/containerd.service/{'01' * 32}", "", None),
        ("/system.slice/ollama.service", "", "unit ollama"),
        ("/user.slice/user@1000.service/app.slice/tts.service", "", "unit tts"),
        ("/user.slice/user@1000.service/app.slice/vte-spawn-1.scope", "", None),
        ("/system.slice/ssh.service", "SLURM_JOB_ID=no", None),
    ],
)
def test_titles(tmp_path, monkeypatch, cgroup, environment, title):
    files = {
        "1/cgroup": f"0::{cgroup}\n",
        "1/environ": environment,
        f"{ID}/config.v2.json": '{"Name": "/llm-b"}',
        "podman": json.dumps([{"id": "cd" * 32, "names": ["whisper"]}]),
        f"ml_vllm-7_{UID}": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(procfs, "ROOT", str(tmp_path))
    monkeypatch.setattr(titles, "DOCKER_CONTAINERS", tmp_path)
    monkeypatch.setattr(pods, "KUBELET_LOGS", tmp_path)
    monkeypatch.setattr(titles, "PODMAN_CONTAINERS", tmp_path / "podman")
    assert titles.names_of(1).title == title


def test_a_job_whose_cgroup_has_no_number_gets_it_from_its_slurmstepd(tmp_path, monkeypatch):
    stat = Path("/proc/self/stat").read_text().rpartition(") ")[2].split()
    other_job = SLUID_JOB.replace("D00", "D01")
    for pid, name, command, uid, cgroup in [
        (5, "slurmstepd", "slurmstepd: [40.batch]", 0, f"{other_job}/step_batch/slurm"),
        (6, "slurmstepd", "slurmstepd: [41.batch]", 1000, f"{SLUID_JOB}/step_batch/user"),
        (7, "slurmstepd", "slurmstepd: [42.batch]", 0, f"{SLUID_JOB}/step_batch/slurm"),
        (8, "python", "python train.py", 1000, f"{SLUID_JOB}/step_batch/user/task_0"),
    ]:
        files = {
            "stat": f"{pid} ({name}) S 0 {' '.join(stat[2:])}",
            "status": f"Uid: {uid}",
            "cmdline": command,
            "cgroup": f"0::{cgroup}\n",
            "environ": "SLURM_JOB_ID=40",
        }
        (tmp_path / str(pid)).mkdir()
        for file, text in files.items():
            (tmp_path / str(pid) / file).write_text(text)
    monkeypatch.setattr(procfs, "ROOT", str(tmp_path))
    assert titles.names_of(8).job == "42"


def test_a_job_that_is_known_only_by_its_sluid_is_not_ruled_out(rig):
    process = replace(rig.seen(rig.start()), job="s5K1KKYAYG5D00")
    answers = [meets(Selection(job=(x,)), process, rig.monitor.snapshot()) for x in ("*", "42")]
    assert answers == [True, "the number of its job cannot be read"]


@pytest.mark.parametrize(
    ("command", "model"),
    [
        ("vllm serve Qwen/Qwen3-8B", "Qwen3-8B"),
        ("python3 /v/bin/vllm serve /w/llama/ --served-model-name m --port 8001", "llama:8001"),
        ("/usr/bin/python3.12 -u /v/bin/vllm serve --port=1 --model=a/b", "b:1"),
        ("vllm serve --config a.yaml --served-model-name m", "m"),
        ("vllm serve /hub/models--Qwen--Qwen3-8B/snapshots/0a1b", "Qwen3-8B"),
        ("python -m vllm.entrypoints.openai.api_server --model a/b --model-impl auto", "b"),
        ("python -m sglang.launch_server --tp 1 --model-path a/b --port 30000", "b:30000"),
        ("python /v/bin/sglang serve --model a/b", "b"),
        ("vllm serve --config a.yaml", None),
        ("bash -c vllm serve a & vllm serve b", None),
        ("python train.py --model a/b", None),
    ],
)
def test_the_model_that_a_command_serves(command, model):
    assert served_model(command) == model


def test_list_gives_the_title_and_the_start(rig, monkeypatch):
    monkeypatch.setenv("JPY_SESSION_NAME", "work/eval.ipynb")
    before = time.time()
    seen = listed(rig.start().pid)
    assert seen["title"] == "notebook eval.ipynb"
    assert before - 1 < seen["started_at"] < time.time()
