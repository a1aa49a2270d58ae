"""Defines the stored form of a transition, which the history keeps and `export` writes."""

import csv
import io
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from ckpttui.errors import BadFile
from ckpttui.measure.timeline import Timeline
from ckpttui.model import Goal
from ckpttui.model.events import Finished, Notice, Outcome, Sample, StepFinished, StepStarted
from ckpttui.support import files
from ckpttui.support.text import MIB

FORMAT, VERSION = "ckpttui-recording", 1
MAX_BYTES = 32 * MIB
SHIPPED = Path(__file__).with_name("recordings")
_MAX_SECONDS, _MAX_COUNT, _MAX_EPOCH = 1e8, 1 << 60, 1e11
_MAX_STEPS, _MAX_GPUS = 5000, 1024

Count = Annotated[int, Meta(ge=0, lt=_MAX_COUNT)]
RecordedEvent = Notice | StepStarted | Sample | StepFinished | Finished


class Member(Struct, frozen=True):
    pid: Count
    user: str | None = None
    command: str | None = None


class Settings(Struct, frozen=True):
    """Holds the facts about the host that a transfer's speed depends on."""

    ckpttui: str
    driver: str | None
    route: str
    kernel: str
    cpus: Count | None
    thp: str | None
    gpus: Annotated[tuple[str, ...], Meta(max_length=_MAX_GPUS)]
    hostname: str | None = None


class Summary(Struct, frozen=True):
    format: str
    version: Count
    id: str
    began_at: Annotated[float, Meta(ge=0, lt=_MAX_EPOCH)]  # This counts from the epoch.
    goal: Goal
    outcome: Outcome
    seconds: Annotated[float, Meta(ge=0, lt=_MAX_SECONDS)]
    bytes: Count | None
    boosted: bool
    simulated: bool
    members: Annotated[tuple[Member, ...], Meta(max_length=_MAX_STEPS)]
    settings: Settings
    operator: str | None = None
    note: str | None = None


class Recording(Summary, frozen=True):
    events: tuple[RecordedEvent, ...] = ()  # Their times count from the first step.


S = TypeVar("S", bound=Summary)


class _Header(Struct):
    format: str | None = None
    version: int | None = None


def load(path: Path) -> Recording:
    recording = _decode(path, Recording)
    if sum(isinstance(event, StepStarted) for event in recording.events) > _MAX_STEPS:
        raise BadFile(f"{path} has more than the limit of {_MAX_STEPS} steps. Name another file")
    for number, event in enumerate(recording.events):
        if key := _impossible_field(event):
            where = f"`{key}` in event {number}"
            raise BadFile(
                f"{path} is damaged: it holds impossible figures ({where}). Export it again"
            )
    return recording


def load_summary(path: Path) -> Summary:
    return _decode(path, Summary)


def encode(recording: Recording) -> bytes:
    return msgspec.json.encode(recording) + b"\n"


def anonymous(recording: Recording) -> Recording:
    """Removes command lines and names, and the messages that might quote them."""
    events = (
        replace(event, error=event.error and "left out") if isinstance(event, Finished) else event
        for event in recording.events
        if not isinstance(event, Notice)
    )
    return replace(
        recording,
        members=tuple(Member(member.pid) for member in recording.members),
        settings=replace(recording.settings, hostname=None),
        operator=None,
        note=None,
        events=tuple(events),
    )


def samples_as_csv(recording: Recording) -> str:
    """Returns one row for each sample. A figure that was not measured is an empty cell."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    columns = "time_s,interval_s,pid,step,phase,to_host_bytes,to_gpu_bytes,staged_bytes,source"
    writer.writerow(columns.split(","))
    step = ""
    for event in recording.events:
        if isinstance(event, StepStarted):
            step = event.step
        elif isinstance(event, Sample):
            source = "simulated" if recording.simulated else event.source
            counts = (event.to_host, event.to_gpu, event.staged)
            writer.writerow(
                (event.at, event.seconds, event.pid, step, event.phase, *counts, source)
            )
    return output.getvalue()


def _decode(path: Path, kind: type[S]) -> S:
    try:
        document = files.read_json(path, MAX_BYTES)
        header = msgspec.json.decode(document, type=_Header)
        if header.format != FORMAT or header.version is None:
            raise BadFile(f"{path} is not a recording. Name one that `ckpttui export` wrote")
        if header.version > VERSION:
            raise BadFile(f"{path} has format version {header.version}. Upgrade ckpttui to read it")
        return msgspec.json.decode(document, type=kind)
    except OSError as error:
        raise BadFile(f"Cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise BadFile(f"{path} is damaged or not a recording ({error}). Export it again") from None


def _impossible_field(value: object, name: str = "") -> str | None:
    """Returns the name of a figure that is out of range, if there is one.

    The event types cannot declare these limits: live events use them too, with the clock's times.
    """
    if isinstance(value, int | float):
        timed = name == "at" or name.endswith("seconds")
        return None if 0 <= value < (_MAX_SECONDS if timed else _MAX_COUNT) else name
    if isinstance(value, Struct):
        found = (_impossible_field(getattr(value, each), each) for each in value.__struct_fields__)
    elif isinstance(value, tuple):
        found = (_impossible_field(each, name) for each in value)
    else:
        return None
    return next(filter(None, found), None)


def up_to(recording: Recording, moment: float) -> Timeline:
    """The transition as it stood this many seconds after its first step began."""
    timeline = Timeline()
    for event in recording.events:
        timed = isinstance(event, StepStarted | Sample | StepFinished)
        if timed and moment < recording.seconds and getattr(event, "at", 0) > moment:
            break
        timeline.apply(event)
    return timeline
