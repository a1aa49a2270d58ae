"""Real Docker, compose and Podman give containers the helper through CDI."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, copy_package, eventually, lacking
from runc import start_container
from sandbox import RUNTIMES, SERVER, sandbox

from ckpttui.support.text import GIB

pytestmark = pytest.mark.timeout(300)

GPU, HELPER = "--device=nvidia.com/gpu=all", "--device=ckpttui.io/helper=on"
IMAGE = "localhost/box:1"
OLD_GLIBC = RUNTIMES / "conda/x86_64-conda-linux-gnu/sysroot/lib64"


class Runtime:
    def __init__(self, host, name):
        self.host, self._name = host, name
        mounts = [
            {"hostPath": source, "containerPath": target, "options": options}
            | {"type": "tmpfs" if source == "tmpfs" else "bind"}
            for source, target, options in host.gpu_mounts()
        ]
        edits = {"mounts": mounts, "env": [f"CKPTTUI_SIMULATION={host.simulation.directory}"]}
        devices = [{"name": "all", "containerEdits": edits}]
        gpu = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
        host.write("/etc/cdi/nvidia.json", json.dumps(gpu))
        host.write("/etc/cdi/ckpttui.json", host.ckpttui("cdi").stdout)
        self._start_docker() if name == "docker" else self._configure_podman()
        self.add_image(IMAGE)

    def _start_docker(self):
        self.host.write("/etc/docker/daemon.json", json.dumps({"features": {"cdi": True}}))
        no_network = ["--bridge=none", "--iptables=false", "--ip-forward=false"]
        self.host.start("dockerd", "dockerd", *no_network)
        eventually(lambda: self.host.succeeds("docker", "version"))

    def _configure_podman(self):
        settings = (
            "[containers]\ndefault_ulimits = []\nkeyring = false\n"
            '[engine]\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\nruntime = "runc"\n'
        )
        self.host.write("/etc/containers/containers.conf", settings)
        policy = {"default": [{"type": "insecureAcceptAnything"}]}
        self.host.write("/etc/containers/policy.json", json.dumps(policy))

    def __call__(self, *arguments):
        return self.host.run(self._name, *arguments)

    def add_image(self, name, files=None):
        self("import", "--change", "ENV PATH=/box", self.host.image("image", files), name)

    def run(self, *arguments):
        return self("run", "--network=none", *arguments)

    def serve(self, title, mib, *options):
        self.run("--detach", f"--name={title}", GPU, *options, IMAGE, *SERVER, title, str(mib))
        try:
            return self.host.server(title)
        finally:
            print(self.host.attempt(self._name, "logs", title).stderr)

    def share(self, *options, program=("-m", "ckpttui")):
        self.host.start("sharer", sys.executable, *program, "share", "--all", *options)
        eventually(self.host.path("/run/lock/ckpttui-sharer-0.lock").exists)


@pytest.fixture
def runtime(request, namespaces, helper_built):
    with sandbox(gpu_mib=256) as host:
        yield Runtime(host, getattr(request, "param", "docker"))


either = pytest.mark.parametrize("runtime", ["docker", "podman"], indirect=True)


@either
def test_two_containers_that_do_not_fit_take_turns_with_one_option_each(runtime):
    runtime.share()
    confined = [HELPER, "--user=1234:1234", "--cap-drop=ALL", "--memory=600m"]
    servers = {name: runtime.serve(name, 150, *confined) for name in ("llm-a", "llm-b")}
    for name, other in (("llm-a", "llm-b"), ("llm-b", "llm-a")):
        assert servers[name].order("verify")
        eventually(lambda x=other: runtime.host.listed(x)["sharing"] == "asleep")
    assert runtime.host.listed("llm-a")["title"] == "container llm-a"
    runtime("stop", "--time=120", "llm-a")
    assert runtime("inspect", "--format={{.State.ExitCode}}", "llm-a") == "0\n"


def test_a_container_without_the_helper_is_noticed_with_no_regular_poll(runtime):
    never_polls = (
        "from ckpttui.share import sharer; sharer._POLL_INTERVAL = 3600\n"
        "from ckpttui.cli import main; main()"
    )
    runtime.share(program=("-c", never_polls))
    server = runtime.serve("llm", 16)
    eventually(lambda: runtime.host.listed("llm")["guarded"])
    assert server.order("verify")


def test_the_gpu_tests_container_works_with_a_stand_in(namespaces, helper_built):
    with sandbox() as host:
        variables = {"CKPTTUI_SIMULATION": host.simulation.directory}
        wrapper = start_container(host, "a", GIB, [Path("/dev/zero")], variables, host.gpu_mounts())
        host.start("sharer", sys.executable, "-m", "ckpttui", "share", "--all", "--idle", "0.5s")
        with subprocess.Popen([*wrapper, *SERVER, "llm", "16"]):
            try:
                server = host.server("llm")
                eventually(lambda: host.listed("llm")["sharing"] == "asleep")
                assert server.order("verify")
            finally:
                host.run("runc", "kill", "a", "KILL")


def test_the_compose_file_puts_its_servers_on_one_card(runtime):
    runtime.share()
    names = ("chat", "code", "ollama")
    # Only the programs and the network are replaced.
    changes = "".join(
        f"  {name}:\n    image: {IMAGE}\n    command: {json.dumps([*SERVER, name, '150'])}\n"
        "    network_mode: none\n    ports: !reset []\n"
        for name in names
    )
    runtime.host.write("/root/changes.yaml", f"services:\n{changes}")
    files = ["--file", ROOT / "deploy/compose.yaml", "--file", "/root/changes.yaml"]
    runtime.host.run("docker-compose", *files, "up", "--detach")
    servers = [runtime.host.server(name) for name in names]
    assert all(each.order("verify") for each in servers)
    assert set(
        runtime("inspect", "--format={{.RestartCount}}", *runtime("ps", "-q").split()).split()
    ) == {"0"}


def test_an_upgrade_breaks_no_container_that_has_the_helper_mounted(runtime):
    host = runtime.host
    runtime.share("--idle", "1s")
    server = runtime.serve("llm", 16, HELPER)
    # The next release has another helper, and is installed in another place.
    copy_package(host.path("/root"))
    host.run("sh", "-c", "echo next >>/root/ckpttui/helper/libckpttui-helper.so")
    spec = host.run("env", "--chdir=/root", sys.executable, "-m", "ckpttui", "cdi")
    host.run("rm", "-r", "/root/ckpttui")
    assert spec == host.path("/etc/cdi/ckpttui.json").read_text()
    assert runtime("exec", "llm", "tail", "-c5", "/ckpttui/helper/libckpttui-helper.so") == "next\n"
    eventually(lambda: host.listed("llm")["sharing"] == "asleep")
    assert server.order("verify")
    runtime("restart", "llm")
    assert server.order("verify")
    eventually(lambda: host.listed("llm")["guarded"])


def test_with_no_sharer_a_container_says_so_and_is_shared_later(runtime):
    server = runtime.serve("llm", 16, HELPER)
    eventually(lambda: "no sharer" in runtime.host.attempt("docker", "logs", "llm").stderr)
    runtime.share("--idle", "0.5s")
    eventually(lambda: runtime.host.listed("llm")["sharing"] == "asleep")
    assert server.order("verify")


@either
def test_an_image_with_no_glibc_starts_as_it_would_and_can_change_nothing(runtime):
    script = "echo hello; ls /run/lock /ckpttui/helper; touch /ckpttui/helper/x; echo $?"
    said = runtime.run("--rm", HELPER, IMAGE, "sh", "-c", f"({script}) 2>/dev/null")
    assert said.split() == ["hello", "/ckpttui/helper:", "libckpttui-helper.so", "1"]


def test_nvidias_libcuda_starts_as_it_would_in_an_image_with_glibc_2_17(runtime, compile_c):
    libcuda = ROOT / ".libcuda/590/cuda-compat/libcuda.so.1"
    if not libcuda.exists():
        lacking("NVIDIA's libraries are missing: run scripts/fetch-libcuda")
    names = ("ld-linux-x86-64.so.2", "libc.so.6", "libdl.so.2", "libpthread.so.0")
    files = {
        f"usr/lib64/{x}": (OLD_GLIBC / x).read_bytes() for x in (*names, "libm.so.6", "librt.so.1")
    }
    old = [f"--sysroot={OLD_GLIBC.parent}", f"-B{OLD_GLIBC.parent}/usr/lib64", "-ldl"]
    files["start"] = compile_c("starts_cuda.c", "start", *old).read_bytes()
    files["usr/lib64/libcuda.so.1"] = libcuda.read_bytes()
    runtime.add_image("old", files)
    without, with_it = (
        runtime.run("--rm", *x, "old", "/start").split("\n") for x in ([], [HELPER])
    )
    assert without[:2] == with_it[:2] == ["glibc 2.17", "cuInit gives 100"]
    assert (without[2], with_it[2]) == ("no helper", "the helper loads")
