"""The two steps that CRIU takes, reported like the driver's."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ckpttui.errors import StepFailed
from ckpttui.host.system import memory, operator_name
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
from ckpttui.saved import criu, directory, manifest, tree
from ckpttui.saved.manifest import Manifest, SavedProcess
from ckpttui.support import files, paths

Emit = Callable[[Event], None]
_SAMPLE_INTERVAL = 0.05
_OUTPUTS = {1: "stdout", 2: "stderr"}


def dump(
    request: Request,
    path: Path,
    holders: list[tree.Holder],
    members: list[Process],
    snapshot: Snapshot,
    emit: Emit,
) -> Manifest:
    """Returns the manifest for the caller to write, once every other file is on the disk."""
    program, surroundings = criu.find(), tree.surroundings(holders)
    pids = tuple(holder.id.pid for holder in holders)
    shared_names = {name for holder in holders for name in holder.shared_names}
    expected = tree.resident_bytes(pids)
    with (
        _reported(pids[0], Task.DUMP, expected, lambda: directory.page_bytes(path), emit),
        directory.writing_through(path),
    ):
        program.dump(pids[0], path, surroundings, shared_names)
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
        files={each.name: each.stat().st_size for each in sorted(path.iterdir())},
    )


def restore(path: Path, saved: Manifest, emit: Emit) -> None:
    """The tree exists afterwards, with its CUDA processes frozen."""
    program, size = criu.find(), directory.page_bytes(path)
    cache_room = (memory()[1] or 0) - size
    with ExitStack() as cleanup:
        fds: dict[bytes, int] = {}
        outputs = []
        # Outputs first, since one socket may serve as the input as well.
        for stream in sorted(saved.surroundings.streams, key=lambda each: each.fd == 0):
            if stream.key not in fds:
                file = _new_output(saved.root, stream.fd) if stream.fd else Path(os.devnull)
                fds[stream.key] = cleanup.enter_context(file.open("a+b")).fileno()
                outputs += [f"Its {_OUTPUTS[stream.fd]} goes to {file}"] if stream.fd else []
        with (
            _reported(saved.root, Task.LOAD, size, lambda: tree.resident_bytes(saved.pids), emit),
            directory.reading_ahead(path, cache_room),
        ):
            program.restore(path, saved.surroundings, fds)
    for words in outputs:
        emit(Notice(words))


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
    started, over = StepStarted(pid, task, time.monotonic(), expected), threading.Event()

    def sample() -> None:
        at, done, last = started.at, 0, False
        while not last:
            last = over.wait(_SAMPLE_INTERVAL)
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
    error = None
    try:
        yield
    except (StepFailed, OSError) as failure:
        error = getattr(failure, "strerror", None) or str(failure)
    finally:
        over.set()
        sampler.join()
    emit(StepFinished(pid, task, time.monotonic(), error))
    if error:
        raise StepFailed(f"The {task} of {pid} failed. {error}")
