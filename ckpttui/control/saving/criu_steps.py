"""Runs CRIU's dump and restore, and reports them with the same events as the driver's steps."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ckpttui.errors import BadFile, StepFailed
from ckpttui.host.system import operator_name
from ckpttui.model import Gpu, Process, Snapshot
from ckpttui.model.events import (
    Event,
    Notice,
    Phase,
    Request,
    Sample,
    Source,
    StepFinished,
    StepStarted,
    Task,
)
from ckpttui.saved import checksums, criu, directory, manifest, tree
from ckpttui.saved.manifest import Manifest, SavedProcess
from ckpttui.support import files, paths

Emit = Callable[[Event], None]
_SAMPLE_INTERVAL = 0.05
_OUTPUTS = {1: "stdout", 2: "stderr"}


def dump(
    request: Request,
    path: Path,
    processes: list[tree.TreeProcess],
    members: list[Process],
    snapshot: Snapshot,
    emit: Emit,
) -> Manifest:
    """Dumps the tree and flushes its files. Returns the manifest, for the caller to write."""
    program, surroundings = criu.find(), tree.surroundings(processes)
    pids = tuple(process.id.pid for process in processes)
    shared_names = {name for process in processes for name in process.shared_names}
    expected = tree.resident_bytes(pids)
    with (
        _reported(pids[0], Task.DUMP, expected, lambda: directory.page_bytes(path), emit),
        directory.flushing_early(path),
    ):
        program.dump(pids[0], path, surroundings, shared_names)
        sizes = {each.name: each.stat().st_size for each in sorted(path.iterdir())}
        directory.make_private(path, sizes)
        sums = checksums.compute(path, sizes)
    tids = criu.saved_tids(path)
    return Manifest(
        format=manifest.FORMAT,
        version=manifest.VERSION,
        saved_at=time.time(),
        operator=operator_name(),
        note=request.note,
        hostname=snapshot.hostname,
        machine=snapshot.machine,
        driver=snapshot.driver_version,
        criu=program.version,
        simulated=snapshot.simulated,
        gpus=tuple(Gpu(x.index, x.uuid, x.name, x.total_bytes, chip=x.chip) for x in snapshot.gpus),
        root=pids[0],
        members=tuple(map(_as_saved, members)),
        pids=tuple(pid for pid in pids if pid in tids),
        tids=tids,
        surroundings=surroundings,
        files=sizes,
        checksums=sums,
    )


def restore(path: Path, shown_as: str, saved: Manifest, emit: Emit) -> None:
    """Verifies the files, and then restores the tree with its CUDA processes still frozen.

    Raises `BadFile`, with nothing restored, if the files have changed since the save.
    """
    program, size, verified = criu.find(), directory.page_bytes(path), 0

    def on_read(count: int) -> None:
        nonlocal verified
        verified += count

    def progress() -> int:
        """Each byte is read twice, first for its checksum and then by CRIU."""
        return (min(verified, size) + tree.resident_bytes(saved.pids)) // 2

    with suppress(OSError):  # A copy may have lost its permissions, and may also be read-only.
        directory.make_private(path, (*saved.files, manifest.NAME))
    fds: dict[bytes, int] = {}
    notices = []
    with _reported(saved.root, Task.LOAD, size, progress, emit), ExitStack() as cleanup:
        manifest.verify(saved, checksums.compute(path, saved.files, on_read), shown_as)
        # Outputs come first, since one socket may serve as the input as well.
        for stream in sorted(saved.surroundings.streams, key=lambda each: each.fd == 0):
            if stream.key not in fds:
                file = _new_output(saved.root, stream.fd) if stream.fd else Path(os.devnull)
                fds[stream.key] = cleanup.enter_context(file.open("a+b")).fileno()
                notices += [f"Its {_OUTPUTS[stream.fd]} goes to {file}"] if stream.fd else []
        program.restore(path, saved.surroundings, fds)
    for notice in notices:
        emit(Notice(notice))


def _new_output(pid: int, fd: int) -> Path:
    folder = paths.state_directory() / "output"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return files.write_new(folder / f"{pid}-{_OUTPUTS[fd]}.log", b"")


def _as_saved(member: Process) -> SavedProcess:
    record = member.ledger.record
    return SavedProcess(
        member.pid,
        member.user,
        member.command,
        member.image.footprint,
        member.image_bytes,
        record.image if record else None,
        member.helper.guarded,
    )


@contextmanager
def _reported(
    pid: int, task: Task, expected: int, bytes_so_far: Callable[[], int], emit: Emit
) -> Iterator[None]:
    started, stop = StepStarted(pid, task, time.monotonic(), expected), threading.Event()

    def sample() -> None:
        at, done, last = started.at, 0, False
        while not last:
            last = stop.wait(_SAMPLE_INTERVAL)
            try:
                grown = max(0, bytes_so_far() - done)
            except OSError:
                grown = None
            now, done = time.monotonic(), done + (grown or 0)
            emit(Sample(pid, now, now - at, None, None, grown, Phase.DISK, Source.NONE))
            at = now

    emit(started)
    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    failure = error = None
    try:
        yield
    except (StepFailed, BadFile, OSError) as raised:
        failure, error = raised, getattr(raised, "strerror", None) or str(raised)
    finally:
        stop.set()
        sampler.join()
    emit(StepFinished(pid, task, time.monotonic(), error))
    if isinstance(failure, BadFile):
        raise failure
    if failure:
        raise StepFailed(f"The {task} of {pid} failed. {error}")
