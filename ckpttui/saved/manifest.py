"""The manifest describes a save. It is written last, so only a finished save has one."""

import os
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Struct

from ckpttui.errors import BadFile
from ckpttui.model import Gpu, Share, Span
from ckpttui.support import files
from ckpttui.support.text import MIB

NAME, FORMAT, VERSION = "manifest.json", "ckpttui-saved", 2
_MAX_BYTES = 16 * MIB


class SavedProcess(Struct, frozen=True):
    """Describes one CUDA process of the saved tree."""

    pid: int
    user: str
    command: str
    footprint: tuple[Share, ...]
    image_bytes: int | None
    image: Span | None
    guarded: bool | None
    disk_bytes: int = 0  # This much of its GPU data is in the save's `gpu_files`.


class Stream(Struct, frozen=True):
    """Describes a standard stream that led out of the tree. A load has to replace it."""

    fd: Annotated[int, msgspec.Meta(ge=0, le=2)]
    key: bytes  # This is CRIU's name for the stream, which may be a path in any encoding.


class Surroundings(Struct, frozen=True):
    """Holds the facts about the tree that decide which options CRIU needs."""

    leads_session: bool
    has_internal_tcp: bool = msgspec.field(name="talks_to_itself")
    streams: tuple[Stream, ...]
    has_terminal: bool = False


class Manifest(Struct, frozen=True):
    format: str
    version: int
    saved_at: float
    operator: str
    note: str | None
    hostname: str
    machine: str
    driver: str | None
    criu: str
    simulated: bool
    gpus: tuple[Gpu, ...]
    root: int
    members: tuple[SavedProcess, ...]
    pids: tuple[int, ...]  # These include the processes that use no CUDA.
    tids: tuple[int, ...]  # A load needs the id of every thread to be free.
    surroundings: Surroundings
    files: dict[str, int]  # This maps each file's name to its size.
    checksums: dict[str, str] | None = None  # Saves made before release 0.2.0 have none.
    # Version 1 has none of the fields below. Every pid here is the one that its process knows.
    command: str | None = None  # This is the root's.
    # These two map a file's name in the save to CRIU's name for it. The helper checks GPU data as
    # it reads that, so those files have no checksum here.
    gpu_files: dict[str, bytes] = {}
    helpers: dict[str, bytes] = {}  # An upgrade of ckpttui replaces the installed library.
    nvml_openings: dict[int, int] = {}  # This is how often each pid closed NVML for the save.

    @property
    def root_command(self) -> str | None:
        return self.command or next((x.command for x in self.members if x.pid == self.root), None)

    @property
    def host_files(self) -> list[str]:
        return [name for name in self.files if name not in self.gpu_files]

    @property
    def host_bytes(self) -> int:
        return sum(self.files[name] for name in self.host_files)


class _Header(Struct):
    format: str
    version: int


def write(directory: Path, manifest: Manifest) -> None:
    draft = directory / f"{NAME}.draft"
    with draft.open("xb") as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
        file.flush()
        os.fsync(file.fileno())
    draft.rename(directory / NAME)


def read(directory: Path, shown_as: str) -> Manifest:
    """Reads the manifest. Raises `BadFile` if it is unusable, or a file's size does not match."""
    try:
        data = files.read_json(directory / NAME, _MAX_BYTES)
        header = msgspec.json.decode(data, type=_Header)
        if header.format != FORMAT:
            raise ValueError("it is another program's")
        if header.version > VERSION:
            raise BadFile(f"{shown_as} has format version {header.version}. Upgrade ckpttui")
        manifest = msgspec.json.decode(data, type=Manifest)
        if not (manifest.members and {manifest.root, *manifest.pids} <= set(manifest.tids)):
            raise ValueError("its lists of pids and threads disagree")
        if not {*manifest.gpu_files, *manifest.helpers} <= manifest.files.keys():
            raise ValueError("its lists of files disagree")
        if manifest.checksums is not None and manifest.checksums.keys() != {*manifest.host_files}:
            raise ValueError("its lists of files and checksums disagree")
    except FileNotFoundError:
        raise BadFile(
            f"{shown_as} has no {NAME}, so no save was finished there. "
            "Name a directory that `ckpttui save` wrote"
        ) from None
    except (msgspec.DecodeError, ValueError) as error:
        raise BadFile(f"The {NAME} in {shown_as} is damaged ({error}). Save it again") from None
    sizes = {entry.name: entry.stat().st_size for entry in directory.iterdir()}
    for name, size in manifest.files.items():
        if sizes.get(name) != size:
            found = f"has {sizes[name]} bytes instead of {size}" if name in sizes else "is missing"
            raise damaged(shown_as, f"{name} {found}")
    return manifest


def verify(manifest: Manifest, found: dict[str, str], shown_as: str) -> None:
    """Raises `BadFile` if a checksum in `found` differs from the one that the save recorded."""
    for name, checksum in (manifest.checksums or {}).items():
        if found[name] != checksum:
            raise damaged(shown_as, f"{name} does not match its checksum")


def damaged(shown_as: str, fault: str) -> BadFile:
    return BadFile(f"{shown_as} is damaged: {fault}. Copy or save it again")
