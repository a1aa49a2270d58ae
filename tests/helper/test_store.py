"""Images that take only what they hold, in host memory or on disk."""

import os
import resource
import signal
import stat
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from confinement import filtering
from helpers import by_another_tool, cli, cli_json, command, customised, eventually, listed, state

from ckpttui.control.runner import run
from ckpttui.helper import image_file, numa
from ckpttui.host import procfs, system
from ckpttui.measure.series import lines
from ckpttui.measure.timeline import Timeline
from ckpttui.model import Goal
from ckpttui.model.events import Notice, Outcome, Plan, Request, StepStarted
from ckpttui.support.text import MIB

pytestmark = pytest.mark.usefixtures("helper_built")

# Python ignores this signal, and most other programs die of it.
DIES_OF_SIGXFSZ = "import signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)"
FDATASYNC_FAILS, THREADS_FAIL = {75: 0x50005}, {56: 0x5000B, 435: 0x5000B}


def rss(job):
    return procfs.status(job.pid).number("RssAnon")


def image_files(pid):
    found = procfs.open_files(pid).items()
    return [Path(f"/proc/{pid}/fd/{fd}") for fd, path in found if "/images/" in path]


def flip_a_byte(path, offset, keep_time=False):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)
        file.seek(offset)
        file.write(bytes([byte[0] ^ 1]))
        file.flush()
        os.fsync(file.fileno())
    if keep_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_zeros_take_no_memory_and_the_image_tools_see_them(rig):
    job = rig.start(128, zeros=0.75)
    before = rss(job)
    assert "; it takes 3" in cli("freeze", job.pid).stdout
    seen = listed(job.pid)
    assert (seen["frozen_bytes"], seen["image_disk_bytes"]) == (128 * MIB, 0)
    assert 32 * MIB <= seen["image_ram_bytes"] < 34 * MIB
    assert cli_json("image", "map", job.pid)["pages"]["dense"] * 4096 == 32 * MIB
    assert rss(job) - before < 36 * MIB
    cli("thaw", job.pid)
    assert job.order("verify") and listed(job.pid)["image_ram_bytes"] == 0


def test_an_image_on_disk_is_private_nameless_and_gone_after_the_thaw(rig, disk):
    job = rig.start(64, zeros=0.5)
    before = rss(job)
    cli("freeze", job.pid, "--disk", disk)
    (file,), seen = image_files(job.pid), listed(job.pid)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and not list(disk.iterdir())
    assert 32 * MIB <= seen["image_disk_bytes"] == file.stat().st_blocks * 512 < 64 * MIB
    assert seen["image_ram_bytes"] == 0 and rss(job) - before < 4 * MIB
    assert cli_json("image", "map", job.pid)["pages"]["dense"] * 4096 == 32 * MIB
    assert "on disk" in cli("image", "write", job.pid, 0, "--u32", 1, "--yes", code=3).stderr
    by_another_tool(job.pid, "restore", "unlock")
    assert job.order("verify")
    eventually(lambda: not image_files(job.pid), timeout=10)


def test_it_comes_back_from_disk_with_no_addresses_left_for_buffers(rig, disk):
    job = rig.start(16)
    cli("freeze", job.pid, "--disk", disk)
    limit = procfs.stat(job.pid).virtual_bytes + 48 * MIB
    resource.prlimit(job.pid, resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    by_another_tool(job.pid, "restore", "unlock")
    resource.prlimit(job.pid, resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    assert job.order("verify")


def test_on_its_way_to_disk_and_back_it_holds_at_most_256_mib(make_rig, disk):
    rig = make_rig(mib=1024)
    job, done = rig.start(512), threading.Event()
    sizes = [rss(job)]

    def watch():
        while not done.wait(0.002):
            sizes.append(rss(job))

    threading.Thread(target=watch).start()
    try:
        cli("freeze", job.pid, "--disk", disk)
        cli("thaw", job.pid)
    finally:
        done.set()
    assert max(sizes) - sizes[0] < 256 * MIB and job.order("verify")


@pytest.mark.parametrize("flags", [[], ["--no-boost"]])
def test_a_frozen_processs_image_moves_to_disk(rig, disk, flags):
    job = rig.start(32)
    cli("freeze", job.pid, "--note", "lent", *flags)
    assert "MiB on disk" in cli("freeze", job.pid, "--disk", disk).stdout
    seen = listed(job.pid)
    assert (seen["image_ram_bytes"], seen["note"]) == (0, "lent") and rss(job) < 32 * MIB
    cli("thaw", job.pid)
    assert job.order("verify")


def test_an_image_that_the_helper_never_saw_is_not_guessed_at(rig, disk):
    job = rig.start()
    by_another_tool(job.pid, "lock", "checkpoint")
    assert "without the helper" in cli("freeze", job.pid, "--disk", disk, code=3).stderr


def test_the_spill_directory_takes_what_does_not_fit(make_rig, disk, monkeypatch):
    rig = make_rig(mib=1024)
    job, events = rig.start(384), []
    monkeypatch.setattr(system, "memory", lambda: (1 << 40, 600 * MIB))
    request = Request(Goal.FREEZE, (job.pid,))
    assert run(request, rig.host, events.append).outcome is Outcome.REFUSED
    request = Request(Goal.FREEZE, (job.pid,), spill=str(disk))
    (standing,) = run(request, rig.host, events.append).standings
    assert 0 < standing.image_ram_bytes <= 66 * MIB
    assert standing.image_ram_bytes + standing.image_disk_bytes >= 384 * MIB
    cli("thaw", job.pid)
    assert job.order("verify")


def test_tmpfs_is_called_what_it_is(rig):
    job = rig.start()
    for flags in ([], ["--dry-run"]):
        done = cli("freeze", job.pid, "--disk", "/dev/shm", *flags, code=3)
        assert "which is host memory" in done.stdout + done.stderr
    assert job.order("report")["steps"] == []


def test_a_file_that_cannot_get_its_room_touches_nothing(rig, disk):
    job = rig.start(32)
    small = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))  # noqa: E731
    assert "too large" in cli("freeze", job.pid, "--disk", disk, code=3, preexec_fn=small).stderr
    assert job.order("report")["steps"] == [] and not image_files(job.pid)


def limit_file_size(job, size):
    psutil.Process(job.pid).rlimit(resource.RLIMIT_FSIZE, (size, size))


def freeze_with_a_late_limit(rig, job, size, **options):
    """The limit comes after every check. Returns the result, and the notices."""
    notices = []

    def on_event(event):
        if isinstance(event, StepStarted):
            limit_file_size(job, size)
        elif isinstance(event, Notice):
            notices.append(event.text)

    return run(Request(Goal.FREEZE, (job.pid,), **options), rig.host, on_event), " ".join(notices)


def test_a_file_size_limit_below_the_image_is_refused_beforehand(make_rig, disk, monkeypatch):
    rig = make_rig(mib=1024)
    job, events = rig.start(384, zeros=0.9), []
    limit_file_size(job, 20 * MIB)
    assert "file size limit" in cli("freeze", job.pid, "--disk", disk, "--force", code=3).stderr
    monkeypatch.setattr(system, "memory", lambda: (1 << 40, 600 * MIB))
    spilling = Request(Goal.FREEZE, (job.pid,), spill=str(disk))
    assert run(spilling, rig.host, events.append).outcome is Outcome.REFUSED
    (plan,) = (each for each in events if isinstance(each, Plan))
    assert any("file size limit" in check.text for check in plan.checks)
    assert job.order("report")["steps"] == []


@pytest.mark.parametrize("rules", [{}, THREADS_FAIL], ids=["threads", "no threads"])
def test_what_cannot_be_written_stays_in_memory(rig, disk, rules):
    confining = f"""{DIES_OF_SIGXFSZ}
from ckpttui.demo import service
serve = service.Service._serve
def confined(*arguments):
    exec({filtering(rules)!r})
    serve(*arguments)
service.Service._serve = confined
"""
    job = rig.start(32, wrapper=[*command("run", "--"), *customised(confining)])
    finished, notices = freeze_with_a_late_limit(rig, job, 20 * MIB, disk=str(disk))
    assert finished.outcome is Outcome.DONE and "stays in host memory" in notices
    assert listed(job.pid)["image_ram_bytes"] >= 20 * MIB and listed(job.pid)["image_disk_bytes"]
    cli("thaw", job.pid)
    assert job.order("verify")


def test_an_image_that_fits_nowhere_fails_the_checkpoint_and_does_not_stall_it(
    rig, disk, monkeypatch
):
    job = rig.start(64, wrapper=customised(DIES_OF_SIGXFSZ))
    monkeypatch.setattr(system, "memory", lambda: (1 << 40, 520 * MIB))
    finished, _ = freeze_with_a_late_limit(rig, job, 20 * MIB, disk=str(disk))
    assert finished.outcome is Outcome.FAILED and "file size limit" in finished.error
    assert state(job.pid) == "running" and job.order("verify")


@pytest.fixture
def job_with_a_failing_sync(rig):
    return rig.start(64, wrapper=[*command("run", "--"), *customised(filtering(FDATASYNC_FAILS))])


def test_after_a_failed_sync_the_image_really_is_in_memory(job_with_a_failing_sync, disk):
    job = job_with_a_failing_sync
    assert "stays in host memory" in cli("freeze", job.pid, "--disk", disk).stderr
    assert (
        listed(job.pid)["image_disk_bytes"] == 0 and listed(job.pid)["image_ram_bytes"] >= 64 * MIB
    )
    cli("thaw", job.pid)
    assert job.order("verify")


def test_a_failed_sync_with_no_memory_to_spare_undoes_the_freeze(
    rig, job_with_a_failing_sync, disk, monkeypatch
):
    job = job_with_a_failing_sync
    monkeypatch.setattr(system, "memory", lambda: (1 << 40, 520 * MIB))
    finished = run(Request(Goal.FREEZE, (job.pid,), disk=str(disk)), rig.host, lambda _: None)
    assert finished.outcome is Outcome.FAILED and "only on that failing disk" in finished.error
    assert state(job.pid) == "running" and job.order("verify")


@pytest.mark.parametrize(("kernel", "libcuda"), [("580.178", "590.48"), ("590.48", "580.178")])
def test_the_targets_own_libcuda_decides_whether_a_disk_is_safe(make_rig, disk, kernel, libcuda):
    mapping = f"""
from ckpttui.demo import imitation
map_file = imitation._map_named_file
imitation._map_named_file = lambda path: map_file(path.with_name("libcuda.so.{libcuda}"))
"""
    job = make_rig(driver=kernel).start(wrapper=customised(mapping))
    if libcuda.startswith("580"):
        assert "on disk" in cli("freeze", job.pid, "--disk", disk).stdout
    else:
        assert "libcuda 590" in cli("freeze", job.pid, "--disk", disk, code=3).stderr


@pytest.mark.parametrize(("under_it", "code"), [("mount -t tmpfs none .", 3), ("true", 0)])
def test_an_overlay_is_judged_by_what_is_under_it(rig, disk, namespaces, under_it, code):
    job = rig.start()
    script = f"""cd {disk} && {under_it} && cd {disk} && mkdir lower upper work merged &&
mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none merged || exit 77
exec "$@" --disk {disk}/merged"""
    freezing = ["unshare", "-m", "sh", "-c", script, "sh", *command("freeze", job.pid)]
    done = subprocess.run(freezing, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("cannot mount an overlay here")
    assert (done.returncode, "which is host memory" in done.stderr) == (code, bool(code))


@pytest.mark.parametrize("moved", ["at the freeze", "later", "never"])
def test_several_images_of_one_checkpoint_all_come_back(rig, disk, moved):
    job = rig.start(36)
    job.order("split image", parts=3)
    cli("freeze", job.pid, *(["--disk", disk] if moved == "at the freeze" else []))
    if moved == "later":
        cli("freeze", job.pid, "--disk", disk)
    where = "image_ram_bytes" if moved == "never" else "image_disk_bytes"
    assert listed(job.pid)[where] >= 36 * MIB
    assert rig.seen(job).image.bound_bytes == (36 + 3 * 9) * MIB
    cli("thaw", job.pid)
    assert job.order("verify")
    eventually(lambda: not image_files(job.pid) and rss(job) < 36 * MIB, timeout=10)


def test_a_changed_file_is_found_before_the_restore_begins(rig, disk):
    job = rig.start(32)
    cli("freeze", job.pid, "--disk", disk)
    flip_a_byte(*image_files(job.pid), 20 * MIB)
    assert "not those that were written" in cli("thaw", job.pid, code=1).stderr
    assert state(job.pid) == "checkpointed" and "restore" not in job.order("report")["steps"]
    flip_a_byte(*image_files(job.pid), 20 * MIB)
    cli("thaw", job.pid)
    assert job.order("verify")


def test_silent_damage_stalls_the_restore_until_it_is_mended(rig, disk):
    job = rig.start(32)
    cli("freeze", job.pid, "--disk", disk)
    (file,) = image_files(job.pid)
    flip_a_byte(file, 20 * MIB, keep_time=True)
    assert "not those that were written" in cli("thaw", job.pid, code=1).stderr
    assert "not those that were written" in listed(job.pid)["problem"]
    flip_a_byte(file, 20 * MIB)
    eventually(lambda: listed(job.pid)["alarm"] == "left locked")
    cli("thaw", job.pid)
    assert job.order("verify")


def test_a_failed_freeze_leaves_no_file(rig, disk):
    job = rig.start()
    job.order("fail", step="lock", code=999)
    cli("freeze", job.pid, "--disk", disk, code=1)
    eventually(lambda: not image_files(job.pid), timeout=10)


def test_a_forked_child_does_not_keep_the_file(rig, disk):
    on_signal = """
import os, signal
signal.signal(signal.SIGUSR1, lambda *_: os.fork() or os._exit(len(os.read(0, 1))))
"""
    job = rig.start(wrapper=customised(on_signal))
    cli("freeze", job.pid, "--disk", disk)
    os.kill(job.pid, signal.SIGUSR1)
    (child,) = eventually(psutil.Process(job.pid).children)
    eventually(lambda: not image_files(child.pid), timeout=10)
    child.kill()


def test_it_reaches_a_process_that_cannot_see_the_directory(rig, disk, namespaces):
    hidden = ["unshare", "-mn", "sh", "-c", f'mount -t tmpfs none {disk} && exec "$@"', "sh"]
    job = rig.start(wrapper=hidden)
    cli("freeze", job.pid, "--disk", disk)
    assert image_files(job.pid)[0].stat().st_dev == disk.stat().st_dev
    cli("thaw", job.pid)
    assert job.order("verify")


def test_without_ptrace_the_process_opens_the_file_itself(rig, disk, monkeypatch):
    job = rig.start()
    monkeypatch.setattr(image_file, "send", lambda *_: False)
    finished = run(Request(Goal.FREEZE, (job.pid,), disk=str(disk)), rig.host, lambda _: None)
    assert finished.standings[0].image_disk_bytes >= 8 * MIB
    cli("thaw", job.pid)
    assert job.order("verify")


def test_a_groups_members_move_at_once_and_the_plot_adds_them_up(paced_rig):
    jobs, events = [paced_rig.start(64), paced_rig.start(64)], []
    run(Request(Goal.FREEZE, tuple(job.pid for job in jobs)), paced_rig.host, events.append)
    timeline = Timeline.of(events)
    first, second = (step_record for step_record in timeline.step_records if step_record.copies)
    assert second.started.at < first.ended_at and first.copied_bytes == 64 * MIB
    (curve,) = (run for run in lines(timeline, "to_host", 0.01) if run)
    assert sum(point.rate * point.seconds for point in curve) == pytest.approx(128 * MIB)
    assert sum(point.seconds for point in curve) <= timeline.seconds


def test_its_threads_keep_to_the_cpus_near_the_gpu(paced_rig, tmp_path, monkeypatch):
    (tmp_path / "none").mkdir()
    near = max(os.sched_getaffinity(0))
    (tmp_path / "none/local_cpus").write_text(f"00000000,{1 << near:08x}\n")
    monkeypatch.setattr(numa, "PCI_DEVICES", tmp_path)
    job, seen = paced_rig.start(32), set()

    def look(event):
        names = procfs.thread_names(job.pid).items()
        for tid in (tid for tid, name in names if name == "ckpttui-boost"):
            with suppress(ProcessLookupError):
                seen.add(frozenset(os.sched_getaffinity(tid)))

    run(Request(Goal.FREEZE, (job.pid,), disk=str(tmp_path)), paced_rig.host, look)
    assert frozenset({near}) in seen
