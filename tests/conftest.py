import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import own_processes
import pytest
from helpers import has_driver, lacking, write_entry_point
from hypothesis import settings
from journals import Journal
from terminals import Tmux

from ckpttui.demo import fleet
from ckpttui.demo.gpu import Simulation
from ckpttui.helper import image_file, library
from ckpttui.monitor.snapshots import Monitor
from ckpttui.monitor.wiring import SIMULATION_VARIABLE
from ckpttui.support.text import MIB

GPU_TESTS = Path(__file__).parent / "gpu"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    own_processes.mark_children()
    own_processes.check_all_signals()
    # Under nohup or in the background these are ignored, and every child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips",
        action="store_true",
        help="fail a skipped test, unless it needs a GPU or --privileged",
    )
    parser.addoption(
        "--privileged",
        action="store_true",
        help="also run the tests that use root: they make cgroups, mounts and namespaces, "
        "and start systemd, Slurm, CRIU and container runtimes",
    )


@pytest.hookimpl(tryfirst=True)  # before -m chooses among them
def pytest_collection_modifyitems(items):
    for item in items:
        if "root" in item.fixturenames:
            item.add_marker(pytest.mark.privileged)
        if is_left_out_as_privileged(item):
            item.add_marker(pytest.mark.skip("needs root and --privileged"))
        elif item.get_closest_marker("privileged") and os.geteuid() != 0:
            item.add_marker(pytest.mark.skip("needs root"))


def is_left_out_as_privileged(node):
    return node.get_closest_marker("privileged") and not node.config.getoption("--privileged")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_if_skipped((yield), item)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return fail_if_skipped((yield), collector)


def fail_if_skipped(report, node):
    needs_gpu = node.get_closest_marker("gpu") or node.path.is_relative_to(GPU_TESTS)
    excused = needs_gpu or is_left_out_as_privileged(node)
    if report.skipped and node.config.getoption("--no-skips") and not excused:
        reason = vars(report).pop("wasxfail", None) or report.longrepr
        report.outcome, report.longrepr = "failed", f"This test may not be skipped: {reason}"
    return report


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """No workers where GPU tests may run: each needs the card to itself."""
    if has_driver() and config.getoption("markexpr") != "not gpu":
        return 0
    return min(len(os.sched_getaffinity(0)), 8)  # each test runs several processes of its own


@pytest.fixture(autouse=True)
def private_directories(tmp_path, monkeypatch):
    for name in ("XDG_STATE_HOME", "XDG_CONFIG_HOME", "CKPTTUI_LEDGER_DIR"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("CKPTTUI_SYSTEM_CONFIG", str(tmp_path / "ckpttui.toml"))
    for name in ("NO_COLOR", "SUDO_UID", "PYTHONDONTWRITEBYTECODE", SIMULATION_VARIABLE):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def tmux(monkeypatch):
    if not shutil.which("tmux"):
        lacking("needs tmux")
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    with tempfile.TemporaryDirectory() as directory:  # tmp_path is too long for a socket
        terminal = Tmux(directory)
        yield terminal
        terminal("kill-server", check=False)


@pytest.fixture
def as_cuda_checkpoint(tmp_path, monkeypatch):
    """ckpttui under the name of NVIDIA's tool, first on PATH."""
    path = tmp_path / "bin" / "cuda-checkpoint"
    path.parent.mkdir()
    write_entry_point(path)
    monkeypatch.setenv("PATH", str(path.parent), prepend=os.pathsep)
    return path


class Rig:
    """A simulated GPU, which commands and workers see too, and stand-ins on it."""

    def __init__(self, cleanup, monkeypatch, gpus=1, mib=256, paced=False, driver="580.178.04"):
        # Not under tmp_path, which other users cannot enter.
        directory = Path(tempfile.mkdtemp()).resolve()
        cards = [fleet.simulated_gpu(n, mib * MIB, 1 if paced else None) for n in range(gpus)]
        self.simulation = Simulation.create(directory, tuple(cards), driver)
        cleanup.callback(self.simulation.remove)
        directory.chmod(0o755)
        for shared in ("slots", "ledger"):
            (directory / shared).chmod(0o1777)
        monkeypatch.setenv(SIMULATION_VARIABLE, str(directory))
        self.host = self.simulation.host()
        self.monitor = Monitor(self.host)
        self.cleanup = cleanup

    def start(self, mib=8, title="stand-in", **options):
        child = fleet.start_stand_in(self.simulation, title, mib * MIB, **options)
        return self.cleanup.enter_context(child)

    def seen(self, child):
        return self.monitor.snapshot().process(child.pid)


@pytest.fixture
def make_rig(monkeypatch):
    with ExitStack() as cleanup:
        yield lambda **options: Rig(cleanup, monkeypatch, **options)


@pytest.fixture
def rig(make_rig):
    return make_rig()


@pytest.fixture
def journal(rig):
    return Journal(rig.host)


@pytest.fixture
def paced_rig(make_rig):
    """Its link moves about 200 MB a second, so a transfer can be caught half-way."""
    return make_rig(paced=True, mib=512)


@pytest.fixture
def may_ptrace():
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if scope.exists() and int(scope.read_text()) > 2 * (os.geteuid() == 0):
        pytest.skip("ptrace_scope forbids reading another process's memory")


@pytest.fixture
def helper_built(may_ptrace):
    if not library.PATH.exists():
        pytest.skip("boost was not compiled: install gcc")
    if os.uname().machine != "x86_64":
        pytest.skip("attaching needs x86-64")


@pytest.fixture
def disk(tmp_path):
    """A directory for images."""
    if image_file.is_in_memory(str(tmp_path)):
        pytest.skip("pytest's temporary directory is on tmpfs")
    (tmp_path / "images").mkdir()
    return tmp_path / "images"


@pytest.fixture
def root():
    """Makes a test privileged, as the marker does. A fixture that needs root asks for it."""


@pytest.fixture
def namespaces(root):
    if subprocess.run(["unshare", "-mpf", "--mount-proc", "true"], capture_output=True).returncode:
        pytest.skip("cannot make namespaces here")


@pytest.fixture(scope="session")
def compile_c(tmp_path_factory):
    def build(source, name, *flags):
        if not shutil.which("cc"):
            pytest.skip("no C compiler")
        output = tmp_path_factory.mktemp("native") / name
        source = Path(__file__).parent / "native" / source
        subprocess.run(["cc", "-Wall", "-Werror", "-o", output, source, *flags], check=True)
        return output

    return build


@pytest.fixture
def place(root, rig, tmp_path, monkeypatch, helper_built):
    """A name for a save, on a host with the real CRIU whose simulated GPU follows a load."""
    from real_criu import follow_loads, real_criu

    with real_criu(monkeypatch):
        follow_loads(rig)
        yield tmp_path / "saved"
