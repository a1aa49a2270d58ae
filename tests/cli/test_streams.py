"""Commands whose streams are closed, full or plain ASCII, and the files that they name."""

import fcntl
import os
import shlex
import struct
import subprocess
import sys
import termios

import pytest
from helpers import by_another_tool, cli, command, eventually, state

from ckpttui.support import log

BROKEN_OUTPUT = [">&-", ">/dev/full"]
BROKEN = [*BROKEN_OUTPUT, "2>&-", "2>/dev/full", "<&- >&- 2>&-", ">/dev/full 2>&1"]


def redirected(redirection, *arguments):
    line = f"exec {shlex.join(command(*arguments))} {redirection}"
    done = subprocess.run(["sh", "-c", line], capture_output=True, text=True)
    assert "Traceback" not in done.stderr and "Please report" not in done.stderr, done.stderr
    return done


@pytest.mark.parametrize("redirection", BROKEN)
def test_an_actions_exit_code_tells_of_the_action(rig, redirection):
    job = rig.start()
    for arguments, code, afterwards in (
        (("freeze", job.pid), 0, "checkpointed"),
        (("lock", job.pid), 3, "checkpointed"),
        (("lock", "nobody"), 2, "checkpointed"),
        (("thaw", job.pid, "--json"), 0, "running"),
        (("--action", "lock", "--pid", job.pid), 0, "locked"),
    ):
        assert redirected(redirection, *arguments).returncode == code
        assert state(job.pid) == afterwards
    job.order("fail", step="checkpoint", code=2)
    assert redirected(redirection, "freeze", job.pid).returncode == 1


@pytest.mark.parametrize("redirection", BROKEN_OUTPUT)
def test_a_command_that_exists_to_print_fails_if_it_cannot(rig, redirection):
    pid = rig.start().pid
    by_another_tool(pid, "lock")
    cli("unlock", pid)
    for line in (
        "list",
        "--version",
        "thaw --help",
        "completion bash",
        "metrics --once",
        "export last -o -",
        f"freeze {pid} --dry-run",
        f"--get-state --pid {pid}",
    ):
        done = redirected(redirection, *line.split())
        assert done.returncode == 1 and "cannot write to standard output" in done.stderr, line


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_remarks_that_are_lost_neither_fail_a_command_nor_end_up_in_its_output(rig, redirection):
    done = redirected(redirection, "list")
    assert done.returncode == 0 and "GPU 0" in done.stdout and "SIMULATED" not in done.stdout


def test_a_reader_that_has_left_is_not_remarked_on_and_fails_no_action(rig):
    job = rig.start()
    reader, writer = os.pipe()
    os.close(reader)
    for arguments, code in ((("freeze", job.pid), 0), (("list",), 1)):
        done = subprocess.run(command(*arguments), stdout=writer, stderr=subprocess.PIPE)
        assert done.returncode == code and b"ckpttui:" not in done.stderr
    os.close(writer)


def test_a_slow_reader_of_a_non_blocking_pipe_gets_everything(rig, may_ptrace):
    job = rig.start()
    cli("freeze", job.pid)
    reader, writer = os.pipe2(os.O_CLOEXEC)
    os.set_blocking(writer, False)
    arguments = command("image", "read", job.pid, 0, 1 << 20, "--json")
    with subprocess.Popen(arguments, stdout=writer) as process, open(reader, "rb") as output:
        os.close(writer)
        eventually(lambda: struct.unpack("i", fcntl.ioctl(reader, termios.FIONREAD, bytes(4)))[0])
        assert len(output.read()) > 2 << 20
    assert process.returncode == 0


def test_closed_standard_fds_are_never_given_to_other_files(tmp_path):
    script = f"readlink /proc/$$/fd/[012] | tee {tmp_path}/fds"
    assert redirected("<&- >&- 2>&-", "run", "sh", "-c", f"({script}) >/dev/null").returncode == 0
    assert (tmp_path / "fds").read_text().split() == [os.devnull] * 3


def test_closed_input_is_a_no_and_no_terminal(rig, may_ptrace):
    job = rig.start()
    cli("freeze", job.pid)
    assert redirected("<&-", "image", "write", job.pid, 0, "--u8", 1).returncode == 3
    assert "needs a terminal" in redirected("<&-").stderr


@pytest.mark.parametrize(
    ("variables", "flags", "plain"),
    [
        ("LC_ALL=C LANG=C.UTF-8", (), True),
        ("LC_ALL=POSIX", (), True),
        ("LC_CTYPE=C", (), True),
        ("LANG=C", (), True),
        ("LANG=C.UTF-8 PYTHONIOENCODING=latin-1", (), True),
        ("LANG=C.UTF-8", ("--ascii",), True),
        ("LANG=C LC_ALL=C.UTF-8", (), False),
        ("", (), False),
    ],
)
def test_the_locale_decides_on_ascii(rig, may_ptrace, variables, flags, plain):
    job = rig.start(title="café")
    by_another_tool(job.pid, "lock", "checkpoint")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("LC_", "LANG"))}
    environment.update(each.split("=") for each in variables.split())
    for arguments in (("list",), ("image", "map", job.pid), ("history", "é")):
        done = subprocess.run(command(*flags, *arguments), capture_output=True, env=environment)
        assert (done.stdout + done.stderr).isascii() == plain, arguments


@pytest.mark.parametrize("arguments", [["list"], ["--get-state", "--pid", "1"]])
def test_an_unexpected_error_goes_to_the_log(arguments):
    with_a_bug = (
        "from ckpttui import cli; from ckpttui.monitor.snapshots import Monitor; "
        "Monitor.snapshot = lambda *_: 1 / 0; cli.main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", with_a_bug, *arguments], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and str(log.path()) in done.stderr
    assert "Traceback" in log.path().read_text()


def test_the_metrics_file_is_never_written_through_a_symlink(rig, tmp_path):
    precious, target = tmp_path / "precious", tmp_path / "ckpttui.prom"
    precious.write_text("mine")
    target.symlink_to(precious)
    # The second link has the name that prometheus_client would give to its draft.
    plant_link = (
        f"import os, threading; from ckpttui import cli; os.symlink({str(precious)!r}, "
        f"f'{target}.{{os.getpid()}}.{{threading.get_ident()}}'); cli.main()"
    )
    subprocess.run([sys.executable, "-c", plant_link, "metrics", "--textfile", target], check=True)
    assert precious.read_text() == "mine" and "ckpttui_" in target.read_text()
