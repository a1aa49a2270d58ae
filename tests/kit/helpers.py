"""What the tests with stand-ins and those with a real GPU share."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import pynvml
import pytest

from ckpttui.demo.imitation import STAND_IN_LIBCUDA
from ckpttui.demo.service import TOGGLE
from ckpttui.driver import pipes
from ckpttui.driver.pipes import PipeDriver
from ckpttui.host import procfs
from ckpttui.host.discovery import target_of
from ckpttui.measure import series
from ckpttui.model import State, Step
from ckpttui.support.spawn import python_module

ROOT = Path(__file__).parents[2]


def copy_package(directory):
    """It leaves out the temporary files through which other tests' Pythons write bytecode."""
    temporary = shutil.ignore_patterns("*.pyc.*")
    shutil.copytree(ROOT / "ckpttui", directory / "ckpttui", ignore=temporary)


def has_driver():
    """The node alone proves nothing: as root, NVIDIA's library creates it on any host."""
    try:
        os.close(os.open("/dev/nvidiactl", os.O_RDONLY))
    except OSError:
        return False
    return True


def command(*arguments):
    return python_module("ckpttui.__main__", *arguments)


def write_entry_point(path):
    """An executable that runs ckpttui, like the one that pip installs."""
    path.write_text(f"#!{sys.executable}\nfrom ckpttui.cli import main\nmain()\n")
    path.chmod(0o755)


def cli(*arguments, code=0, **options):
    done = subprocess.run(command(*arguments), capture_output=True, text=True, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == code, f"exit {done.returncode}:\n{done.stdout}\n{done.stderr}"
    return done


def cli_json(*arguments, code=0):
    return json.loads(cli(*arguments, "--json", code=code).stdout)


def boosted(*arguments):
    """Runs a command, and tells whether boost made each of its steps."""
    steps = cli_json(*arguments)["steps"]
    assert steps
    return all(step["boosted"] for step in steps)


def start_cli(*arguments):
    pipe = subprocess.PIPE
    return subprocess.Popen(
        command(*arguments), stdout=pipe, stderr=pipe, text=True, start_new_session=True
    )


def customised(code):
    """A wrapper that runs `code` in a stand-in before it starts."""
    return [sys.executable, "-c", f"{code}\nfrom ckpttui.demo import standin\nstandin.main()"]


def with_libcuda(directory, *flags):
    """A wrapper that gives a stand-in a libcuda compiled with these flags."""
    library, source = (
        directory / "libcuda.so.other",
        STAND_IN_LIBCUDA.with_name("libcuda_standin.c"),
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, *flags], check=True)
    return customised(
        "import pathlib, ckpttui.demo.imitation as module\n"
        f"module.STAND_IN_LIBCUDA = pathlib.Path('{library}')"
    )


def listed(pid):
    return next(each for each in cli_json("list")["processes"] if each["pid"] == pid)


def listed_at_rest(pid):
    """While a sharer tends a host copy, its process's state and sizes are unknown."""
    return eventually(lambda: (seen := listed(pid))["state"] and seen)


def state(pid):
    return PipeDriver().state(target_of(pid), deadline=60)


def by_another_tool(pid, *steps):
    for step in steps:
        PipeDriver().perform(target_of(pid), Step(step), lock_timeout=5)


def toggle(pid):
    """As NVIDIA's `--toggle` does it: two steps in one message. Returns the state after."""
    result, code = pipes._exchange(target_of(pid), TOGGLE, b"", time.monotonic() + 60, None)
    assert result == 0
    return list(State)[code]


def eventually(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def in_background(function, *arguments, **options):
    """Returns a future. Unlike an executor's, a call that never returns cannot hang the run."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def side_by_side(function, values):
    return [each.result() for each in [in_background(function, value) for value in values]]


def plotted(timeline, quantity, resolution=0.05):
    """The bytes under the curve."""
    runs = series.lines(timeline, quantity, resolution)
    return sum(point.rate * point.seconds for run in runs for point in run)


def failing(code):
    """An NVML function that always fails."""

    def call(*_):
        raise pynvml.NVMLError(code)

    return call


def count(pid, what):
    """Of a process's `fd` or `task` entries."""
    return len(list(Path(f"/proc/{pid}/{what}").iterdir()))


def usage(pid, memory_unit=1):
    """Its fds, threads and RssAnon, once boost has cleaned up."""
    eventually(lambda: "ckpttui-boost" not in procfs.thread_names(pid).values())
    return count(pid, "fd"), count(pid, "task"), procfs.status(pid).number("RssAnon") // memory_unit


def lacking(reason):
    """Skip, except in CI, which must have everything but a GPU."""
    (pytest.fail if os.environ.get("CKPTTUI_REQUIRE_NATIVE") else pytest.skip)(reason)
