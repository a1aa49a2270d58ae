"""Writes into an image. Every write is logged first, and can be undone until the thaw."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Struct

from ckpttui.errors import CkpttuiError, Refused
from ckpttui.history.store import History
from ckpttui.host.system import operator_name
from ckpttui.image.locate import Image, open_image
from ckpttui.model import ProcessId, Work
from ckpttui.monitor.snapshots import Monitor
from ckpttui.records.host import Host
from ckpttui.records.locks import Locks
from ckpttui.support import files

VERSION = 1
_Hex = Annotated[str, msgspec.Meta(pattern=r"\A([0-9a-f]{2})+\Z")]


class Edit(Struct, frozen=True):
    version: int
    at: float
    operator: str
    process: ProcessId
    # These two fields identify the freeze that made the image.
    frozen_at: float | None
    work: Work
    offset: int
    old: _Hex
    new: _Hex
    undoes: bool = False


def log_path(host: Host) -> Path:
    return History(host).directory.with_name("edits.jsonl")


def write(
    monitor: Monitor,
    host: Host,
    shown: Image,
    offset: int,
    old: bytes,
    new: bytes,
    undoes: bool = False,
) -> None:
    """Writes `new`, unless `shown` or `old` has changed since the operator confirmed them."""
    pid = shown.process.pid
    if shown.process.image_disk_bytes:
        raise Refused("An image on disk cannot be changed. Thaw it, and freeze it without --disk")
    with Locks(host.ledger.directory) as locks:
        if not locks.take_process(pid):
            raise Refused(f"Another ckpttui is working on {pid}. Try again when that is over")
        image = open_image(monitor, host, pid)
        shown.check_unchanged()
        if image.span != shown.span or image.read(offset, len(new)) != old:
            raise Refused(f"The image has changed at {offset:#x} meanwhile. Look again")
        edit = Edit(
            *(VERSION, time.time(), operator_name(), image.process.id, _frozen_at(image)),
            *(image.work, offset, old.hex(), new.hex(), undoes),
        )
        with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
            _log(log_path(host), edit)
            os.pwrite(memory.fileno(), new, image.span.start + offset)


def undo(monitor: Monitor, host: Host, image: Image) -> Edit:
    """Takes back this user's latest write to this image, and returns it."""
    in_effect: list[Edit] = []
    for edit in _logged(log_path(host)):
        same_freeze = edit.frozen_at == _frozen_at(image) and not image.work.transferred_since(
            edit.work
        )
        if edit.process == image.process.id and same_freeze:
            in_effect = in_effect[:-1] if edit.undoes else [*in_effect, edit]
    if not in_effect:
        raise Refused(f"You have written nothing to this image of {image.process.pid}")
    last = in_effect[-1]
    write(monitor, host, image, last.offset, bytes.fromhex(last.new), bytes.fromhex(last.old), True)
    return last


def _frozen_at(image: Image) -> float | None:
    """Returns the ledger's time. Unlike `Process.freezer`'s, it stays when the clock is set."""
    record = image.process.ledger.record
    return record.freezer.at if record and record.freezer else None


def _log(path: Path, edit: Edit) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab", opener=files.private) as file:
            file.write(msgspec.json.encode(edit) + b"\n")
    except OSError as error:
        raise CkpttuiError(f"Nothing was written: cannot log to {path}: {error.strerror}") from None


def _logged(path: Path) -> list[Edit]:
    edits = []
    with suppress(FileNotFoundError):
        for line in path.read_bytes().splitlines():
            with suppress(msgspec.DecodeError, ValueError, RecursionError):
                edits.append(msgspec.json.decode(line, type=Edit))
    return edits
