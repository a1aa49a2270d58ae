"""The real CRIU saves and loads real processes. Only the GPU is simulated."""

import json
import os
import re
import socket
import struct
import subprocess
import threading
import uuid
from pathlib import Path

import pytest
from helpers import cli, cli_json, state
from real_criu import Loadable, end, flip_a_bit
from sharers import parkable

import ckpttui
from ckpttui.control import runner
from ckpttui.demo.gpu import IN_CONTAINERS
from ckpttui.history.store import History
from ckpttui.host import procfs
from ckpttui.measure.timeline import Timeline
from ckpttui.model import Goal, State
from ckpttui.model.events import Notice, Outcome, Phase, Request, StepFinished, StepStarted, Task
from ckpttui.records.locks import Locks
from ckpttui.saved.criu import find, saved_shared_files
from ckpttui.saved.directory import is_in_memory
from ckpttui.support.text import MIB

pytestmark = pytest.mark.usefixtures("place")


def run(rig, goal, place, pid=None, watch=lambda event: None, cancelled=None, **options):
    """In this process, so that `watch` can act between two steps."""
    events = []

    def emit(event):
        events.append(event)
        watch(event)

    request = Request(goal, (pid,) if pid else (), saved_in=str(place), **options)
    return runner.run(request, rig.host, emit, cancelled), events


def refusal(rig, goal, place, pid=None, **options):
    finished, (plan,) = run(rig, goal, place, pid, **options)
    assert finished.outcome is Outcome.REFUSED
    return " | ".join(check.text for check in plan.refusals)


def remove_checksums(place):
    """Leaves the manifest as it was written before saves had checksums."""
    manifest = json.loads((place / "manifest.json").read_text())
    del manifest["checksums"]
    (place / "manifest.json").write_text(json.dumps(manifest))


def open_to_others(place):
    return [each.name for each in (place, *place.iterdir()) if each.stat().st_mode & 0o077]


def is_at(event, kind, task):
    return isinstance(event, kind) and event.step is task


def test_a_saved_process_runs_on_and_is_loaded_again_and_again(rig, place):
    child = Loadable(rig)
    plan = cli("save", child.pid, place, "--dry-run").stdout
    assert re.findall(r"would +(\w+)", plan) == ["lock", "checkpoint", "dump", "restore", "unlock"]
    assert not place.exists()

    assert f"{child.pid} saved in {place}" in cli("save", child.pid, place).stdout
    assert child.order("verify")
    assert place.stat().st_mode & 0o777 == 0o700
    (member,) = json.loads((place / "manifest.json").read_text())["members"]
    assert (member["user"], member["footprint"][0]["bytes"]) == ("root", 8 * MIB)
    assert f"running already, as {child.pid}" in refusal(rig, Goal.LOAD, place)

    end(child.pid)
    report = cli_json("load", place)
    steps = {step["step"]: step for step in report["steps"]}
    assert list(steps) == ["load", "restore", "unlock"] and report["history_id"]
    assert steps["restore"]["bytes"] == 8 * MIB and steps["restore"]["boosted"]
    assert child.order("verify")
    assert Path(f"/proc/{child.pid}/fd/1").read_text() == "ordered to verify\n"
    loaded = rig.seen(child)
    assert loaded.helper.guarded and loaded.ledger.record and loaded.state is State.RUNNING

    end(child.pid)
    progress = []
    assert ckpttui.load(place, on_progress=progress.append).states == {child.pid: "running"}
    assert child.order("verify")
    assert max(each.fraction or 0 for each in progress if each.step == "load") > 0.9


def test_a_parked_process_is_saved_without_coming_back(rig, place):
    child = parkable(Loadable(rig, mib=66))
    own = procfs.status(child.pid).number("RssAnon")
    cli("park", child.pid)
    steps = [each["step"] for each in cli_json("save", child.pid, place)["steps"]]
    assert steps == ["lock", "checkpoint", "dump"]
    assert sum(each.stat().st_size for each in place.glob("pages-*.img")) - own < 8 * MIB
    end(child.pid)
    cli("load", place)
    assert child.order("verify") and cli_json("park", child.pid)["processes"][0]["parked"]
    cli("thaw", child.pid)
    assert child.order("verify")


def test_zeros_are_not_written_even_after_they_were_read(rig, place):
    child = Loadable(rig, mib=128, zeros=0.75)
    own = procfs.status(child.pid).number("RssAnon")

    def assert_a_quarter(directory):
        report = cli_json("save", child.pid, directory)
        pages = sum(each.stat().st_size for each in directory.glob("pages-*.img"))
        image = (directory / f"gpu-{child.pid}-image").stat().st_size
        assert image == 32 * MIB and pages < own + 4 * MIB
        assert History(rig.host).load(report["history_id"]).bytes == pages + image

    assert_a_quarter(place.with_name("of-the-running"))
    cli("freeze", child.pid)
    cli("image", "map", child.pid)
    assert_a_quarter(place)
    before = rig.seen(child)
    end(child.pid)

    def look(event):
        if is_at(event, StepStarted, Task.RESTORE):
            loaded.append((event, rig.seen(child).image, procfs.status(child.pid)))

    loaded = []
    finished, events = run(rig, Goal.LOAD, place, watch=look)
    assert finished.outcome is Outcome.DONE, finished.error
    ((restore, image, status),) = loaded
    assert (restore.image_bytes, restore.estimated) == (128 * MIB, False)
    assert (image.span, image.ram_bytes, image.disk_bytes) == (before.image.span, 0, 32 * MIB)
    assert status.number("RssAnon") < own + 4 * MIB
    assert child.order("verify")
    assert list(Timeline.of(events).step_records[0].phases()) == [Phase.DISK, Phase.CRIU]


def test_an_image_on_disk_is_saved_as_it_is(rig, place, tmp_path):
    child = Loadable(rig)
    if is_in_memory(str(tmp_path)):
        pytest.skip("needs a temporary directory on a disk")
    frozen = cli_json("freeze", child.pid, "--disk", tmp_path)
    cli("save", child.pid, place)
    for report in (frozen, cli_json("thaw", child.pid)):
        assert any("disk" in step["phases"] for step in report["steps"])
    end(child.pid)
    cli("load", place)
    assert child.order("verify")


def test_the_demo_says_that_it_can_neither_save_nor_load(rig, place):
    (rig.simulation.directory / IN_CONTAINERS).unlink()
    for goal, pid in ((Goal.SAVE, os.getpid()), (Goal.LOAD, None)):
        assert "The demo cannot save or load" in refusal(rig, goal, place, pid, force=True)


def test_stop_ends_the_tree_and_a_load_brings_back_all_that_it_held(rig, place, tmp_path):
    shared = Path(f"/dev/shm/ckpttui-test-{os.urandom(4).hex()}")
    rig.cleanup.callback(shared.unlink, missing_ok=True)
    child = Loadable(
        rig,
        f"""
import _multiprocessing, mmap, subprocess
log = open("{tmp_path}/log", "a+")
os.dup2(log.fileno(), 2)
log.close()
with open("{shared}", "w+b", buffering=0) as file:
    file.write(b"shared")
    memory = mmap.mmap(file.fileno(), 0)
# A named semaphore is mapped under a name that is gone, which CRIU saves as a link.
semaphore = _multiprocessing.SemLock(1, 3, 5, "/{shared.name}", False)
near = socket.create_connection(listener.getsockname())
far = listener.accept()[0]
sleeper = subprocess.Popen(["sleep", "600"])
""",
    )
    semaphore = shared.with_name(f"sem.{shared.name}")
    rig.cleanup.callback(semaphore.unlink, missing_ok=True)
    sleeper = child.order("eval", code="sleeper.pid")
    rig.cleanup.callback(lambda: [end(child.pid), end(sleeper)])

    assert ckpttui.save(child.pid, place, stop=True).states == {}
    assert not procfs.is_process(child.pid) and not procfs.is_process(sleeper)
    assert rig.monitor.deaths() == ()

    # As after a reboot, but for the log, which has grown.
    end(child.pid), end(sleeper), shared.unlink(), semaphore.unlink()
    (tmp_path / "log").write_text("more")
    finished, events = run(rig, Goal.LOAD, place)
    assert finished.outcome is Outcome.DONE, finished.error
    assert child.order("verify") and procfs.stat(sleeper).parent == child.pid
    asked = "[memory[:].decode(), semaphore._get_value(), near.send(b'x'), far.recv(1).decode()]"
    assert child.order("eval", code=asked) == ["shared", 3, 1, "x"]
    assert any(isinstance(x, Notice) and "stderr goes to" in x.text for x in events)
    assert (tmp_path / "log").read_text() == "more"

    # A load that fails takes CRIU's temporary links away again, or the next save would fail.
    end(child.pid), end(sleeper)
    remove_checksums(place)
    inventory = place / "inventory.img"
    inventory.write_bytes(bytes(inventory.stat().st_size))
    links = [each for each in saved_shared_files(place) if "link_remap" in each.name]
    assert run(rig, Goal.LOAD, place)[0].outcome is Outcome.FAILED
    assert links and not any(each.exists() for each in links)


def test_a_save_whose_contents_have_changed_is_refused_before_criu_runs(
    rig, place, tmp_path, monkeypatch
):
    child = Loadable(rig, mib=48)
    cli("save", child.pid, place, "--stop")
    end(child.pid)
    program = tmp_path / "criu"
    program.write_text(f'#!/bin/sh\necho "$1" >>{tmp_path}/verbs\nexec {find().path} "$@"')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    pages, files = place / "pages-1.img", place / "files.img"
    for path, offset in ((pages, 0), (pages, pages.stat().st_size - 1), (files, 20)):
        flip_a_bit(path, offset)
        refused = cli("load", place, "--force", code=3)
        assert f"{path.name} does not match its checksum" in refused.stderr
        flip_a_bit(path, offset)
    assert "restore" not in (tmp_path / "verbs").read_text() and not procfs.is_process(child.pid)
    cli("load", place)
    assert child.order("verify")


def test_a_save_without_checksums_still_loads(rig, place):
    child = Loadable(rig)
    cli("save", child.pid, place, "--stop")
    end(child.pid)
    remove_checksums(place)
    assert "has no checksums" in cli("load", place).stderr
    assert child.order("verify")


def test_connections_within_the_tree_are_kept_and_those_to_others_are_not(rig, place):
    child = Loadable(
        rig,
        """
both = socket.create_server(("::ffff:127.0.0.1", 0), family=socket.AF_INET6, dualstack_ipv6=True)
near = socket.create_connection(("127.0.0.1", both.getsockname()[1]))
far = both.accept()[0]
both.close()
near.send(b"inner")

def receive(connection):
    try:
        return connection.recv(16, socket.MSG_DONTWAIT).decode()
    except OSError as error:
        return error.strerror
""",
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"socket.create_connection({server.getsockname()})"
        child.order("eval", code=f"globals().update(outer={connect})")
        with server.accept()[0] as outsider:
            outsider.send(b"stale")
            cli("save", child.pid, place)
            assert child.order("eval", code="receive(outer)") == "stale"
            end(child.pid)
            cli("load", place)
            found = child.order("eval", code="[receive(far), receive(outer)]")
    assert found == ["inner", ""]  # The outer connection is at its end, without the stale bytes.
    assert child.order("eval", code="[far.send(b'back'), receive(near)]") == [4, "back"]


def test_a_save_is_private_in_an_old_directory_and_again_after_a_careless_copy(rig, place):
    child = Loadable(rig)
    place.mkdir()
    place.chmod(0o755)
    # With this default ACL, which is u::rwx,g::r-x,o::r-x, new files ignore the umask.
    entries = (struct.pack("<HHi", tag, rights, -1) for tag, rights in ((1, 7), (4, 5), (32, 5)))
    os.setxattr(place, "system.posix_acl_default", struct.pack("<I", 2) + b"".join(entries))
    during = []

    def watch(event):
        if is_at(event, StepStarted, Task.DUMP):
            during.append(open_to_others(place))

    assert run(rig, Goal.SAVE, place, child.pid, watch, stop=True)[0].outcome is Outcome.DONE
    assert during == [[]] and open_to_others(place) == []

    end(child.pid)
    subprocess.run(["chmod", "-R", "go+rX", place], check=True)
    cli("load", place)
    assert open_to_others(place) == []


def test_a_file_system_that_ignores_permissions_gets_no_save(rig, place, monkeypatch):
    child = Loadable(rig)
    place.mkdir()
    place.chmod(0o755)
    monkeypatch.setattr(Path, "chmod", lambda path, mode: None)  # FAT can be mounted to do this.
    finished, _ = run(rig, Goal.SAVE, place, child.pid, stop=True)
    assert finished.outcome is Outcome.FAILED and "ignores permissions" in finished.error
    assert child.order("verify") and not any(place.iterdir())


def test_a_save_whose_manifest_a_load_would_refuse_is_undone(rig, place, monkeypatch):
    child = Loadable(rig)
    monkeypatch.setattr("ckpttui.saved.manifest._MAX_BYTES", 1024)
    finished, _ = run(rig, Goal.SAVE, place, child.pid, stop=True)
    assert finished.outcome is Outcome.FAILED and "limit of 1 KiB" in finished.error
    assert child.order("verify") and not place.exists()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        pytest.param(" " * (16 * MIB + 1), "limit of 16 MiB", id="size"),
        pytest.param('{"a":' + "[" * 16 + "]" * 16 + "}", "limit of 16 levels", id="nesting"),
        pytest.param('{"a":' + "[" * MIB, "limit of 16 levels", id="unclosed"),
        pytest.param('{"' + "k" * 129 + '": 1}', "limit of 128 characters", id="key"),
    ],
)
def test_a_manifest_past_a_limit_is_refused(place, content, words):
    place.mkdir(mode=0o700)
    (place / "manifest.json").write_text(content)
    assert words in cli("load", place, code=3).stderr


def test_a_service_is_saved_though_it_logs_to_a_socket_and_leads_no_session(rig, place):
    with socket.socket(socket.AF_UNIX) as journal:
        journal.bind(str(place.with_name("journal")))
        journal.listen()
        child = Loadable(
            rig,
            f"""
if os.fork():
    os._exit(0)
with socket.socket(socket.AF_UNIX) as journal:
    journal.connect("{journal.getsockname()}")
    os.dup2(journal.fileno(), 2)
""",
        )
        with journal.accept()[0]:
            finished, _ = run(rig, Goal.SAVE, place, child.pid, stop=True)
    assert finished.outcome is Outcome.DONE, finished.error
    end(child.pid)
    finished, _ = run(rig, Goal.LOAD, place)
    assert finished.outcome is Outcome.DONE, finished.error
    child.order("eval", code="os.write(2, b'back')")
    assert Path(f"/proc/{child.pid}/fd/2").read_text() == "back"


def test_a_save_that_fails_or_is_interrupted_leaves_it_running_and_no_directory(rig, place):
    child, cancelled, contested = Loadable(rig), threading.Event(), []

    def assert_undone(words, **options):
        finished, _ = run(rig, Goal.SAVE, place, child.pid, stop=True, **options)
        assert finished.outcome is Outcome.FAILED and words in finished.error
        assert state(child.pid) is State.RUNNING and child.order("verify")
        assert not place.exists()

    def interrupt(event):
        if is_at(event, StepFinished, Task.DUMP):
            cancelled.set()
            with Locks(rig.host.ledger.directory) as locks:
                contested.append((locks.take_process(child.pid), rig.seen(child).ledger))

    assert_undone("interrupted", watch=interrupt, cancelled=cancelled)
    ((taken, entry),) = contested
    assert not taken and entry.in_transition

    ctl = f"{rig.simulation.device_prefix}ctl"
    fd = child.order("eval", code=f"os.open('{ctl}', os.O_RDONLY)")
    assert_undone(f"holds {ctl} even after the freeze")
    child.order("eval", code=f"os.close({fd})")

    with socket.socket(socket.AF_UNIX) as outsider:
        outsider.bind(str(place.with_name("outsider")))
        outsider.listen()
        child.order("eval", code="globals().update(link=socket.socket(socket.AF_UNIX))")
        child.order("eval", code=f"link.connect('{outsider.getsockname()}')")
        with outsider.accept()[0]:
            assert_undone("socket to a program outside its tree")


def test_a_full_disk_is_refused_and_if_forced_undone(rig, place, namespaces):
    child = Loadable(rig)
    place.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m,mode=700", "none", place], check=True)
    rig.cleanup.callback(subprocess.run, ["umount", place], check=True)
    assert "4 MiB free" in refusal(rig, Goal.SAVE, place, child.pid)
    finished, (plan, *_) = run(rig, Goal.SAVE, place, child.pid, force=True)
    assert any("is on tmpfs" in check.message for check in plan.checks)
    assert finished.outcome is Outcome.FAILED and "Make room on that disk" in finished.error
    assert child.order("verify") and not any(place.iterdir())


def test_what_criu_cannot_save_is_refused_untouched(rig, place):
    child = Loadable(rig, "import ctypes; terminal = os.openpty()")
    io_uring_setup = "ctypes.CDLL(None).syscall(425, 1, ctypes.create_string_buffer(120))"
    has_ring = child.order("eval", code=io_uring_setup) >= 0  # a kernel may forbid it
    place.mkdir()
    (place / "precious").touch()
    words = refusal(rig, Goal.SAVE, place, child.pid)
    assert "uses the terminal /dev/pt" in words and "is not empty" in words
    assert ("uses io_uring" in words) == has_ring
    assert "No such file" in refusal(rig, Goal.SAVE, place / "no" / "parent", child.pid)
    assert child.order("report")["steps"] == [] and (place / "precious").exists()


def test_a_load_checks_the_directory_and_the_host(rig, place):
    child = Loadable(rig)
    cli("freeze", child.pid)
    assert run(rig, Goal.SAVE, place, child.pid)[0].outcome is Outcome.DONE
    assert state(child.pid) is State.CHECKPOINTED
    end(child.pid)
    path, pages = place / "manifest.json", place / "pages-1.img"
    whole = path.read_text()

    def refused_with(old, new):
        assert old in whole
        path.write_text(whole.replace(old, new))
        words = refusal(rig, Goal.LOAD, place)
        path.write_text(whole)
        return words

    assert "driver 575.1" in refused_with("580.178.04", "575.1")
    assert "Upgrade ckpttui" in refused_with('"version": 2', '"version": 3')
    assert "is damaged" in refused_with('"members"', "")
    assert "files and checksums disagree" in refused_with('"pstree.img": "', '"other.img": "')
    assert "gone.img is missing" in refused_with("pstree.img", "gone.img")
    assert "would destroy" in refused_with(f'"bytes": {8 * MIB}', f'"bytes": {999 * MIB}')
    elsewhere = whole.replace(rig.simulation.gpus[0].uuid, f"GPU-{uuid.UUID(int=7)}")
    path.write_text(elsewhere.replace("Simulated GPU", "Other GPU"))
    assert "chip this host lacks" in refusal(rig, Goal.LOAD, place)
    path.write_text(elsewhere)
    _, (plan,) = run(rig, Goal.LOAD, place, dry_run=True)
    assert plan.gpu_pairs == ((f"GPU-{uuid.UUID(int=7)}", rig.simulation.gpus[0].uuid),)
    path.unlink()
    assert "no save was finished" in refusal(rig, Goal.LOAD, place)
    path.write_text(whole)
    path.chmod(0o600)

    for each in (place, pages):
        mode = each.stat().st_mode
        each.chmod(mode | 0o020)
        assert "can be written by other users" in refusal(rig, Goal.LOAD, place, force=True)
        each.chmod(mode)
        os.chown(each, 12345, -1)
        assert "belongs to 12345" in refusal(rig, Goal.LOAD, place, force=True)
        os.chown(each, 0, -1)

    def fill_the_gpu(event):
        if is_at(event, StepFinished, Task.LOAD):
            others.append(rig.start(mib=250, counter=True))

    others = []
    finished, _ = run(rig, Goal.LOAD, place, watch=fill_the_gpu)
    assert finished.outcome is Outcome.FAILED and "loaded, but not thawed" in finished.error
    loaded = rig.seen(child)
    assert (loaded.image_bytes, loaded.image_is_estimate) == (8 * MIB, False)
    assert loaded.freezer.operator == "root" and loaded.helper.guarded
    others[0].close()
    cli("thaw", child.pid)
    assert child.order("verify")


def test_doctor_tells_of_a_criu_that_is_too_old(tmp_path, monkeypatch):
    def finding():
        return next(x for x in cli_json("doctor")["findings"] if x["topic"] == "CRIU")

    assert finding()["level"] == "ok"
    (tmp_path / "criu").write_text("#!/bin/sh\necho Version: 3.17.1")
    (tmp_path / "criu").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    old = finding()
    assert old["level"] == "warn" and "3.17.1 is too old" in old["message"] and "4.2" in old["fix"]


def test_the_api_names_a_directory_that_is_not_one():
    for wrong in ("", b"bytes", 7, "a\0b", "\udcff"):
        with pytest.raises(ckpttui.Refused, match="`directory` must be"):
            ckpttui.load(wrong)
        with pytest.raises(ckpttui.Refused, match="`disk` must be"):
            ckpttui.freeze(1, disk=wrong)
