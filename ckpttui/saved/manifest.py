"""What a saved directory says of itself. It is written last, so a directory with one is whole."""

import os
from pathlib import Path

import msgspec
from msgspec import Struct

from ckpttui.errors import BadFile
from ckpttui.model import Gpu, Share, Span

NAME, FORMAT, VERSION = "manifest.json", "ckpttui-saved", 1


class SavedProcess(Struct, frozen=True):
    """One CUDA process of the saved tree."""

    pid: int
    user: str
    command: str
    footprint: tuple[Share, ...]
    image_bytes: int | None
    image: Span | None
    guarded: bool | None


class Stream(Struct, frozen=True):
    """A standard stream that led out of the tree, so that a load has to replace it."""

    fd: int
    key: bytes  # CRIU's name for it, which may be a path in any encoding


class Surroundings(Struct, frozen=True):
    """What tied the tree to its host, as far as CRIU must be told of it."""

    leads_session: bool
    talks_to_itself: bool  # over TCP
    streams: tuple[Stream, ...]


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
    pids: tuple[int, ...]  # of the whole tree, with or without CUDA
    tids: tuple[int, ...]  # of every thread: a load needs each of these numbers free
    surroundings: Surroundings
    files: dict[str, int]  # sizes by name

    @property
    def bytes(self) -> int:
        return sum(self.files.values())


class _Label(Struct):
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
    """Raises `BadFile` unless the directory holds a whole save."""
    try:
        data = (directory / NAME).read_bytes()
        label = msgspec.json.decode(data, type=_Label)
        if label.format != FORMAT:
            raise ValueError("it is another program's")
        if label.version > VERSION:
            raise BadFile(f"{shown_as} has format version {label.version}. Upgrade ckpttui")
        manifest = msgspec.json.decode(data, type=Manifest)
        if not (manifest.members and {manifest.root, *manifest.pids} <= set(manifest.tids)):
            raise ValueError("its pids do not add up")
    except FileNotFoundError:
        raise BadFile(
            f"{shown_as} has no {NAME}, so no save was finished there. "
            "Name a directory that `ckpttui save` wrote"
        ) from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise BadFile(f"The {NAME} in {shown_as} is damaged ({error}). Save it again") from None
    sizes = {entry.name: entry.stat().st_size for entry in directory.iterdir()}
    for name, size in manifest.files.items():
        if sizes.get(name) != size:
            found = f"has {sizes[name]} bytes instead of {size}" if name in sizes else "is missing"
            raise BadFile(f"{shown_as} is damaged: {name} {found}. Copy or save it again")
    return manifest
