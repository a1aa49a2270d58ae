"""A process is called what its owner calls it."""

import json
import time

import pytest
from helpers import listed

from ckpttui.host import procfs, titles

ID = "ab" * 32
KUBERNETES = "KUBERNETES_SERVICE_HOST=x\0HOSTNAME=llm-0"


@pytest.mark.parametrize(
    ("cgroup", "environment", "title"),
    [
        ("/system.slice/slurmstepd.scope/job_8812/step_0", "SLURM_JOB_ID=1", "job 8812"),
        ("/", "SLURM_JOB_ID=7", "job 7"),
        ("/slurm/uid_5/job_7", "JPY_SESSION_NAME=/home/a/eval.ipynb", "notebook eval.ipynb"),
        (f"/system.slice/docker-{ID}.scope", "", "container llm-b"),
        (f"/machine.slice/libpod-{'cd' * 32}.scope", "", "container whisper"),
        (f"/kubepods/pod1/{'ef' * 32}", "", "pod vllm-7"),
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
        f"vllm-7_default_server-{'ef' * 32}.log": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(procfs, "ROOT", str(tmp_path))
    monkeypatch.setattr(titles, "DOCKER_CONTAINERS", tmp_path)
    monkeypatch.setattr(titles, "KUBELET_LOGS", tmp_path)
    monkeypatch.setattr(titles, "PODMAN_CONTAINERS", tmp_path / "podman")
    assert titles.names_of(1).title == title


def test_list_gives_the_title_and_the_start(rig, monkeypatch):
    monkeypatch.setenv("JPY_SESSION_NAME", "work/eval.ipynb")
    before = time.time()
    seen = listed(rig.start().pid)
    assert seen["title"] == "notebook eval.ipynb"
    assert before - 1 < seen["started_at"] < time.time()
