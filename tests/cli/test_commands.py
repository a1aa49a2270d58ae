"""The command line's contract: flags, exit codes, and what goes to which stream."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import by_another_tool, cli, cli_json, command, start_cli, state, write_entry_point

from ckpttui import __version__, doctor
from ckpttui.host import system
from ckpttui.host.discovery import target_of
from ckpttui.support.spawn import python_module


@pytest.fixture(params=["ckpttui", "cuda-checkpoint"])
def nvidias(request, tmp_path):
    """Runs ckpttui with NVIDIA's flags, under its own name and through a symlink."""
    script = tmp_path / "script"
    write_entry_point(script)
    (tmp_path / request.param).symlink_to(script)

    def run(*arguments):
        done = subprocess.run(
            [tmp_path / request.param, *map(str, arguments)], capture_output=True, text=True
        )
        return done.returncode, done.stdout, done.stderr

    return run


def test_nvidias_flags(rig, nvidias):
    job = rig.start()
    tid = target_of(job.pid).service.tid
    assert nvidias("--get-restore-tid", "--pid", job.pid) == (0, f"{tid}\n", "")
    assert nvidias("--action", "lock", "-p", job.pid, "-t", 5000) == (0, "", "")
    assert nvidias("--action=checkpoint", f"--pid={job.pid}") == (0, "", "")
    assert nvidias("-p", job.pid, "--get-state") == (0, "checkpointed\n", "")
    for wanted in ("running", "checkpointed"):
        assert nvidias("--toggle", "--pid", job.pid) == (0, "", "")
        assert state(job.pid) == wanted
    assert nvidias("--action", "restore", "-p", job.pid, "-d", "0=0") == (0, "", "")
    code, usage, _ = nvidias("-h")
    flags = "--get-state --get-restore-tid --action --toggle --pid --timeout --device-map"
    assert code == 0 and all(flag in usage for flag in flags.split())


def test_with_nvidias_flags_any_failure_is_one_line_and_exit_1(make_rig, nvidias):
    rig = make_rig(mib=40)
    frozen = rig.start(12)
    by_another_tool(frozen.pid, "lock", "checkpoint")
    busy = rig.start(36)
    busy.order("kernel", seconds=60)
    for arguments, words in (
        (("--action", "restore", "--pid", frozen.pid), "would destroy"),
        (("--action", "lock", "--pid", busy.pid, "--timeout", 20), "timed out"),
        (("--action", "melt", "--pid", busy.pid), "melt"),
        (("--get-state", "--pid", os.getpid()), "no CUDA process"),
        (("--get-restore-tid", "--pid", os.getpid()), "no service thread"),
        (("--get-state",), "--pid"),
        (("--pid", busy.pid), "Give one of"),
    ):
        code, output, error = nvidias(*arguments)
        assert (code, output, error.count("\n")) == (1, "", 1) and words in error


def test_a_target_that_criu_traces_is_refused_only_in_ckpttuis_own_form(rig, may_ptrace):
    job = rig.start()
    stop_main_thread = (
        f"import ctypes; p = ctypes.CDLL(None).ptrace; print(p(0x4206, {job.pid}, 0, 0), "
        f"p(0x4207, {job.pid}, 0, 0), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", stop_main_thread], **pipes) as criu:
        assert criu.stdout.readline() == b"0 0\n"
        assert "traced" in cli("freeze", job.pid, code=3).stderr
        for step in ("lock", "checkpoint", "restore", "unlock"):
            cli("--action", step, "--pid", job.pid)
    assert job.order("verify")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("freeze", "PID"),
        ("freeze 0", "range"),
        ("freeze 1 --timeout 0", "out of range"),
        ("freeze 1 --timeout soon", "like 500ms, 10s"),
        ("thaw 1 --device-map 0", "like 0=1"),
        ("swap 1", "IN"),
        ("image find 1", "one value"),
        ("image read 1 nowhere", "not an offset"),
        ("bench --sizes huge", "like 8GiB"),
        ("--theme drak", "Did you mean dark"),
        ("", "needs a terminal"),
        ("replay stock --theme drak", "Did you mean dark"),
        ("frezee 1", "Did you mean `ckpttui freeze`?"),
        ("resume 1", "Did you mean `ckpttui thaw PID`?"),
        ("export last -o x.PNG", "-o x.svg for the plot"),
        ("export stock boosted -o x.json", "-o compared.html"),
    ],
)
def test_usage_errors_say_what_to_write(line, words):
    done = cli(*line.split(), code=2)
    assert words in done.stderr and not done.stdout


@pytest.mark.parametrize(
    "line", ["freeze {}", "lock {}", "swap {} 1", "prepare {}", "bench", "tour"]
)
def test_read_only_mode_refuses_every_action(rig, line):
    job = rig.start()
    assert "read-only" in cli("--readonly", *line.format(job.pid).split(), code=3).stderr
    assert job.order("report")["steps"] == []


def test_global_options_may_follow_the_command_but_not_a_program(rig):
    job = rig.start()
    assert "read-only" in cli("freeze", job.pid, "--readonly", code=3).stderr
    assert job.order("report")["steps"] == []
    assert "nosuch.toml" in cli("freeze", job.pid, "--config", "nosuch.toml", code=2).stderr
    assert cli("run", "--no-guard", "--no-boost", "echo", "--demo").stdout == "--demo\n"


def test_ctrl_c_ends_a_command_with_one_line(rig):
    with start_cli("tour") as tour:
        while "101" not in tour.stdout.readline():
            assert tour.poll() is None
        tour.send_signal(signal.SIGINT)
        assert (tour.communicate()[1], tour.returncode) == ("ckpttui: interrupted\n", 1)


def test_a_stand_in_whose_command_is_interrupted_as_it_starts_ends_quietly():
    done = subprocess.run(python_module("ckpttui.demo.standin"), input=b"", capture_output=True)
    assert (done.stderr, done.returncode) == (b"", 0)


def test_version_help_and_completion():
    assert cli("--version").stdout == f"ckpttui {__version__}\n"
    assert "ckpttui thaw 4121 --wait" in cli("thaw", "--help").stdout
    assert "_CKPTTUI_COMPLETE" in cli("completion", "bash").stdout
    typed = {"_CKPTTUI_COMPLETE": "bash_complete", "COMP_WORDS": "ckpttui fr", "COMP_CWORD": "1"}
    assert cli(env=os.environ | typed).stdout == "plain,freeze\n"


def test_a_progress_bar_is_for_terminals_only(paced_rig):
    job = paced_rig.start(96)
    piped = cli("freeze", job.pid)
    assert not {"\r", "\x1b"} & set(piped.stdout + piped.stderr)
    ours, theirs = pty.openpty()
    with subprocess.Popen(command("thaw", job.pid), stdout=subprocess.PIPE, stderr=theirs) as thaw:
        os.close(theirs)
        shown = b""
        with suppress(OSError), open(ours, "rb", 0) as terminal:
            while True:
                shown += terminal.read(4096)
        assert thaw.stdout.read().startswith(f"{job.pid} running: 96 MiB in ".encode())
    assert b" restore [#" in shown and b" s left" in shown


def test_commands_do_not_import_textual(rig):
    line = [sys.executable, "-X", "importtime", "-m", "ckpttui", "freeze", str(rig.start().pid)]
    imported = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    assert "click" in imported and not any(x in imported for x in ("textual", "rich", "numpy"))


def test_a_worker_does_not_import_psutil():
    program = "import sys, ckpttui.worker.process; sys.exit('psutil' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_doctor_changes_nothing_and_names_a_fix_for_each_finding(rig, monkeypatch, tmp_path):
    for module, name, content in (
        (system, "THP_MODE", "always madvise [never]"),
        (doctor, "PTRACE_SCOPE", "3"),
    ):
        (tmp_path / name).write_text(content)
        monkeypatch.setattr(module, name, tmp_path / name)
    ban_thp = "import ctypes, os, sys; ctypes.CDLL(None).prctl(41, 1, 0, 0, 0); "
    job = rig.start(wrapper=[sys.executable, "-c", ban_thp + "os.execv(sys.argv[1], sys.argv[1:])"])
    findings = doctor.examine(rig.monitor, job.pid)[1]
    topics = {"driver", "permissions", "persistence", "link", "NUMA", "memory", "boost"}
    assert topics <= {each.topic for each in findings}
    fixes = "\n".join(each.fix for each in findings if each.level != "ok")
    assert all(words in fixes for words in ("echo madvise", "ckpttui run", "systemd-run"))
    assert (
        job.order("report")["steps"] == []
        and "boost" not in Path(f"/proc/{job.pid}/maps").read_text()
    )


def test_doctor_fails_on_a_driver_that_cannot_checkpoint(make_rig):
    make_rig(driver="535.104.05")
    assert "fix: Upgrade to " in cli("doctor", code=1).stdout
    assert "no CUDA process" in cli("doctor", os.getpid(), code=3).stderr


def test_bench_measures_each_variant_and_takes_no_more_than_is_free(rig, helper_built, tmp_path):
    variants = "pipes,cuda-checkpoint,boost,prepared,huge-pages,ready-image"
    done = cli("bench", "--sizes", "8MiB", "--variants", variants, "-o", tmp_path / "bench.json")
    assert done.stdout.startswith("SIMULATED") and "Skipped cuda-checkpoint" in done.stdout
    cycles = json.loads((tmp_path / "bench.json").read_text())["cycles"]
    assert [each["variant"] for each in cycles] == variants.replace("cuda-checkpoint,", "").split(
        ","
    )
    assert all(each["commands"] > each["paused"] > 0 for each in cycles)
    assert "does not fit" in cli("bench", "--sizes", "1", code=3).stderr
    assert cli_json("list")["processes"] == []
