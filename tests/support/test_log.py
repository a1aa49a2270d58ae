import os
import resource
import signal
import subprocess
import sys

from helpers import state
from waits import crowded_out, queue

from ckpttui.control.runner import run
from ckpttui.model import Goal
from ckpttui.model.events import Request, StepFinished
from ckpttui.support import log


def test_a_workers_crash_is_kept_in_the_log_that_the_error_names(make_rig):
    rig, job, _ = crowded_out(make_rig)
    client = queue("thaw", job.pid, "--wait")
    worker = rig.seen(job).ledger.pending.runner.pid
    resource.prlimit(worker, resource.RLIMIT_CORE, (0, 0))
    os.kill(worker, signal.SIGABRT)
    assert client.wait() == 1 and str(log.path()) in client.stderr.read()
    assert "Fatal Python error" in log.path().read_text()


def test_a_bug_in_mid_transition_is_undone_and_logged_in_full(rig):
    def buggy(event):
        if isinstance(event, StepFinished) and event.step == "lock":
            raise KeyError("bug")

    job = rig.start()
    assert str(log.path()) in run(Request(Goal.FREEZE, (job.pid,)), rig.host, buggy).error
    assert "in buggy" in log.path().read_text() and state(job.pid) == "running"


def test_the_log_is_bounded_private_and_plain_text():
    for _ in range(100):
        assert log.write("\x1b[2J\udce9 100%s" + "x" * 100_000)
    files = list(log.path().parent.iterdir())
    assert sum(each.stat().st_size for each in files) < 2.1 * (1 << 20)
    assert {each.stat().st_mode & 0o777 for each in files} == {0o600}
    assert "\x1b" not in log.path().read_text()
    os.truncate(log.path(), 5 << 20)  # as a worker's stderr could leave it
    os.close(log.open_for_output())
    assert log.path().stat().st_size < 1000


def test_an_entry_goes_to_the_new_file_after_another_process_has_rotated_the_log():
    assert log.write("first")
    log.path().rename(log.path().with_suffix(".log.1"))
    assert log.write("second")
    (entry,) = log.path().read_text().splitlines()
    assert entry.endswith(f"{os.getpid()} INFO second")


def test_logging_and_templates_are_imported_only_when_they_are_used():
    def imported(*arguments):
        line = [sys.executable, "-X", "importtime", "-m", "ckpttui", *arguments]
        report = subprocess.run(line, capture_output=True, text=True, check=True).stderr
        return {each.rpartition("|")[2].strip() for each in report.splitlines()}

    assert not {"logging", "jinja2"} & imported("export", "stock", "-o", "-")
    assert "jinja2" in imported("export", "stock", "-o", "-", "--format", "html")
    program = "import sys, ckpttui.support.log; sys.exit('logging' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_log_that_cannot_be_written_is_not_pointed_to(tmp_path):
    log.path().parent.mkdir()
    log.path().symlink_to(tmp_path / "victim")
    assert str(log.path()) not in log.unexpected(KeyError())
    os.close(log.open_for_output())
    assert not (tmp_path / "victim").exists()
