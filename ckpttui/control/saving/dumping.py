"""Writes a frozen tree to a directory: first its GPU data, and then the rest through CRIU."""

import errno
import os
import shutil
import time
from pathlib import Path

from ckpttui.control.saving import gpu_data
from ckpttui.control.saving.progress import reported
from ckpttui.driver import Driver
from ckpttui.errors import StepFailed
from ckpttui.helper import library
from ckpttui.host import procfs
from ckpttui.host.system import operator_name
from ckpttui.model import Gpu, Process, Snapshot
from ckpttui.model.events import Emit, Phase, Request, Task
from ckpttui.saved import checksums, criu, directory, manifest, namespaces, tree
from ckpttui.saved.manifest import Manifest, SavedProcess

_FULL = (errno.ENOSPC, errno.EDQUOT)


def dump(
    request: Request,
    path: Path,
    processes: list[tree.TreeProcess],
    members: list[Process],
    snapshot: Snapshot,
    emit: Emit,
) -> Manifest:
    """Dumps the tree and flushes its files. Returns the manifest, for the caller to write."""
    pids = tuple(process.id.pid for process in processes)
    namespace, surroundings = namespaces.of(pids[0]), tree.surroundings(processes)
    program, driver = criu.find()._replace(namespace=namespace), Driver(request.route)
    shared_names = {name for process in processes for name in process.shared_names}
    own_pids, command = [*map(procfs.own_pid, pids)], procfs.command(pids[0])
    expected = tree.resident_bytes(pids) + sum(map(gpu_data.disk_bytes, members))

    def written() -> int:
        in_gpu_files = sum(each.stat().st_size for each in directory.gpu_files(path))
        return in_gpu_files + directory.page_bytes(path)

    with reported(pids[0], Task.DUMP, expected, emit) as progress, directory.flushing_early(path):
        progress.begin(Phase.DISK, written)
        try:
            saved = [_as_saved(x, gpu_data.move(x, path, namespace, driver)) for x in members]
        except OSError as error:
            remedy = ". Make room on that disk" if error.errno in _FULL else ""
            raise StepFailed(f"Its GPU data was not written: {error.strerror}{remedy}") from None
        helpers = _copy_helpers(members, path)
        program.dump(pids[0], path, surroundings, shared_names)
        gpu_files = {x.name: criu.name_of(os.path.realpath(x)) for x in directory.gpu_files(path)}
        sizes = {each.name: each.stat().st_size for each in sorted(path.iterdir())}
        directory.make_private(path, sizes)
        sums = checksums.compute(path, [name for name in sizes if name not in gpu_files])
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
        root=own_pids[0],
        members=tuple(saved),
        pids=tuple(pid for pid in own_pids if pid in tids),
        tids=tids,
        surroundings=surroundings,
        files=sizes,
        checksums=sums,
        command=command,
        gpu_files=gpu_files,
        helpers=helpers,
    )


def _copy_helpers(members: list[Process], path: Path) -> dict[str, bytes]:
    """CRIU itself saves a helper that was attached, or whose file has been deleted."""
    sources = {
        each.path: f"/proc/{member.pid}/map_files/{each.start:x}-{each.start + each.size:x}"
        for member in members
        for each in procfs.mappings(member.pid)
        if os.path.basename(each.path) == library.PATH.name
    }
    helpers = {}
    for number, (mapped, source) in enumerate(sources.items()):
        shutil.copyfile(source, path / (name := f"helper-{number}.so"))
        helpers[name] = criu.name_of(mapped)
    return helpers


def _as_saved(member: Process, disk_bytes: int) -> SavedProcess:
    record = member.ledger.record
    return SavedProcess(
        procfs.own_pid(member.pid),
        member.user,
        member.command,
        member.image.footprint,
        member.image_bytes,
        record.image if record else None,
        member.helper.guarded,
        disk_bytes,
    )
