"""CRIU's own CUDA plugin, with ckpttui as its cuda-checkpoint. The scene is NVIDIA's CRIU sample.

It needs root, --privileged and scripts/fetch-criu --cuda-plugin.
"""

import subprocess
import sys
from contextlib import ExitStack

import pytest
from helpers import ROOT, boosted, eventually, listed
from real_criu import end, real_criu

from ckpttui.support import log
from ckpttui.workloads import counter

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("as_cuda_checkpoint")]
PLUGINS = ROOT / ".criu/plugins"
# The tour's counter without its pipes, which a restore would cut.
PROGRAM = """
from ckpttui.workloads import counter
on_the_gpu, listener = counter._Counter(), counter.listen()
print(listener.getsockname()[1], flush=True)
counter.serve(listener, on_the_gpu.increment)
"""


class Sample:
    def __init__(self, directory):
        self._images, output = directory / "images", directory / "output"
        self._images.mkdir()
        with output.open("w") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": subprocess.DEVNULL}
            self._process = subprocess.Popen(
                [sys.executable, "-c", PROGRAM], start_new_session=True, **streams
            )
        self.pid = self._process.pid
        self._port = int(eventually(output.read_text))

    def ping(self):
        return counter.ping(self._port)

    def criu(self, verb, *options):
        places = ["--images-dir", self._images, "--libdir", PLUGINS, "--log-file", "criu.log"]
        code = subprocess.call(["criu", verb, *places, "-v3", *options], stdin=subprocess.DEVNULL)
        said = (self._images / "criu.log").read_text(errors="replace")
        ours = log.path().read_text() if log.path().exists() else ""
        assert code == 0, f"{said[-3000:]}\n{ours}"
        assert "initialized: cuda_plugin" in said


@pytest.fixture
def sample(root, tmp_path, monkeypatch):
    if not (PLUGINS / "cuda_plugin.so").exists():
        pytest.skip("needs CRIU's CUDA plugin: run scripts/fetch-criu --cuda-plugin")
    with ExitStack() as cleanup:
        cleanup.enter_context(real_criu(monkeypatch))
        started = Sample(tmp_path)
        cleanup.callback(end, started.pid)
        assert started.ping() == 101
        yield started


@pytest.mark.parametrize("commands", [[], ["freeze"], ["freeze", "thaw"]], ids=str)
def test_the_counter_goes_on_after_each_of_two_restores(sample, commands):
    for command in commands:
        assert boosted(command, sample.pid)
    sample.criu("dump", "--tree", str(sample.pid))
    for _ in range(2):
        end(sample.pid)
        sample.criu("restore", "--restore-detached")
        assert sample.ping() == 102
        assert listed(sample.pid)["state"] == "running"
    assert boosted("freeze", sample.pid) and boosted("thaw", sample.pid)
    assert sample.ping() == 103


def test_the_counter_goes_on_after_a_dump_that_leaves_it_running(sample):
    sample.criu("dump", "--tree", str(sample.pid), "--leave-running")
    assert sample.ping() == 102
