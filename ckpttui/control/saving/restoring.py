"""Checks a save's files, and has CRIU make its tree again. The GPU data stays in its files."""

import os
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from ckpttui.control.saving.load_plan import is_any_pid_taken
from ckpttui.control.saving.progress import reported
from ckpttui.helper import library
from ckpttui.model.events import Emit, Notice, Phase, Task
from ckpttui.saved import checksums, criu, directory, manifest, namespaces, tree
from ckpttui.saved.manifest import Manifest
from ckpttui.saved.namespaces import Namespace
from ckpttui.support import files, paths

_OUTPUTS = {1: "stdout", 2: "stderr"}


def restore(path: Path, shown_as: str, saved: Manifest, emit: Emit) -> dict[int, int]:
    """Leaves the CUDA processes frozen. Returns the pid that we see for each saved one.

    Raises `BadFile`, with nothing restored, if the files have changed since the save.
    """
    size, verified = directory.page_bytes(path), 0

    def on_read(count: int) -> None:
        nonlocal verified
        verified += count

    with suppress(OSError):  # A copy may have lost its permissions, and may also be read-only.
        directory.make_private(path, (*saved.files, manifest.NAME))
    with reported(saved.root, Task.LOAD, size, emit) as progress:
        # Each byte is read twice, first for its checksum and then by CRIU, so each counts half.
        progress.begin(Phase.DISK, lambda: min(verified, size) // 2)
        manifest.verify(saved, checksums.compute(path, saved.host_files, on_read), shown_as)
        outputs = _new_outputs(saved)

        def restore_in(namespace: Namespace) -> dict[int, int]:
            resident = partial(tree.resident_bytes, saved.pids, namespace)
            progress.begin(Phase.CRIU, lambda: (size + resident()) // 2)
            _run_criu(namespace, path, saved, outputs)
            return namespace.outer_pids(saved.pids)

        pids = None
        if not is_any_pid_taken(saved):
            with suppress(criu.PidTaken):
                pids = restore_in(namespaces.OURS)
        if pids is None:
            with namespaces.created(max(saved.tids)) as namespace:
                pids = restore_in(namespace)
    for stream, file in outputs.items():
        if stream.fd:
            emit(Notice(f"Its {_OUTPUTS[stream.fd]} goes to {file}"))
    if pids.get(saved.root, saved.root) != saved.root:
        emit(Notice(f"A pid of its was taken, so it is {pids[saved.root]} outside its namespace"))
    return pids


def _run_criu(
    namespace: Namespace, path: Path, saved: Manifest, outputs: dict[manifest.Stream, Path]
) -> None:
    with ExitStack() as cleanup:
        fds: dict[bytes, int] = {}

        def replace_file(key: bytes, fd: int) -> None:
            cleanup.callback(os.close, fd)
            fds[key] = fd

        for stream, file in outputs.items():
            replace_file(stream.key, namespace.open(file, os.O_RDWR | os.O_APPEND))
        for name, key in saved.gpu_files.items():
            replace_file(key, namespace.open(path / name, os.O_RDONLY))
        for name, key in saved.helpers.items():  # The directory may allow no code to run from it.
            replace_file(key, os.memfd_create(library.PATH.name, library.MFD_CLOEXEC))
            Path(f"/proc/self/fd/{fds[key]}").write_bytes((path / name).read_bytes())
        criu.find()._replace(namespace=namespace).restore(path, saved.surroundings, fds)


def _new_outputs(saved: Manifest) -> dict[manifest.Stream, Path]:
    """Outputs come first, since one socket or terminal may serve as the input as well."""
    outputs: dict[manifest.Stream, Path] = {}
    for stream in sorted(saved.surroundings.streams, key=lambda each: each.fd == 0):
        if all(stream.key != each.key for each in outputs):
            outputs[stream] = _new_output(saved.root, stream.fd) if stream.fd else Path(os.devnull)
    return outputs


def _new_output(pid: int, fd: int) -> Path:
    folder = paths.state_directory() / "output"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return files.write_new(folder / f"{pid}-{_OUTPUTS[fd]}.log", b"")
