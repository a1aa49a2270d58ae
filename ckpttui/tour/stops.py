"""The tour's script: what is said at each stop, and what is done there."""

import time
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple, TypeVar

from ckpttui.control.guarding import BOOST, GUARD
from ckpttui.errors import Failed
from ckpttui.image import edits, scan, summary, values
from ckpttui.image.locate import open_image
from ckpttui.measure.timeline import Timeline
from ckpttui.model import Goal
from ckpttui.monitor.inspection import inspect
from ckpttui.support import text
from ckpttui.tour.sights import Command, Highlight, Pause, Reading, Result, Sight
from ckpttui.tour.stage import Stage
from ckpttui.workloads import counter

_PLANTED = 424242
_PATIENCE, _LOOK_INTERVAL = 10.0, 0.05

T = TypeVar("T")


class Stop(NamedTuple):
    title: str
    words: str
    visit: Callable[[Stage], Iterator[Sight]]
    about_the_counter: bool = True


def _meet_the_counter(stage: Stage) -> Iterator[Sight]:
    yield from _ping(stage)
    yield Reading(stage.look())


def _show_the_service_thread(stage: Stage) -> Iterator[Sight]:
    process = stage.look()
    pid, seen = process.pid, inspect(process, stage.host)
    if not seen.service:
        raise Failed(f"{pid} has no service thread. See `ckpttui doctor`")
    yield Command(f"cat /proc/{pid}/task/{seen.service.tid}/comm")
    yield Result(seen.service.name)
    yield Highlight(str(seen.service.tid), "the service thread")
    yield Command(f"readlink /proc/{pid}/fd/{{{','.join(str(fd) for _, fd, _ in seen.pipes)}}}")
    for role, fd, pipe in seen.pipes:
        yield Result(f"{pipe}  fd {fd} carries each {role}")
    yield Command(f"ckpttui --get-state --pid {pid}")
    yield Result(process.state or f"unknown: {process.problem}")


def _freeze(stage: Stage) -> Iterator[Sight]:
    """On the stock path, since boost keeps the image's zeros out of RssAnon."""
    timeline = yield from stage.run(Goal.FREEZE, stage.counter.pid, stock=True)
    yield _steps(timeline)
    yield Reading(frozen := stage.look())
    if frozen.usage.nvidia_fds is not None:
        yield Highlight(str(frozen.usage.nvidia_fds), "NVIDIA fds left")


def _rewrite(stage: Stage) -> Iterator[Sight]:
    pid, count = stage.counter.pid, stage.last_answer
    image, needle = open_image(stage.monitor, stage.host, pid), values.encode("u32", str(count))
    yield Command(f"ckpttui image map {pid}")
    yield Result(summary.headline(image))
    counts = scan.totals(scan.classify(image, lambda _: None))
    yield Result(", ".join(summary.share(kind, counts) for kind in counts if counts[kind]))
    yield Command(f"ckpttui image find {pid} --u32 {count}")
    hits = scan.find(image, needle, scan.DEFAULT_HIT_LIMIT, lambda _: None)
    if hits.alone != 1:
        raise Failed(f"{hits.alone} places could be the counter, so none is changed")
    offset, found = hits.offsets[0], f"{len(hits.offsets)}{'+' * hits.truncated} found"
    yield Result(f"{found}; one stands alone in a zero page, at {offset:#x}")
    yield Command(f"ckpttui image write {pid} {offset:#x} --u32 {_PLANTED} --yes")
    planted = values.encode("u32", str(_PLANTED))
    edits.write(stage.monitor, stage.host, image, offset, needle, planted)
    written = image.read(offset, len(planted))
    number = int.from_bytes(written, "little")
    yield Result(f"{needle.hex(' ')} → {written.hex(' ')}, which is {number}")
    yield Highlight(str(number), "now in the image")


def _thaw(stage: Stage) -> Iterator[Sight]:
    timeline = yield from stage.run(Goal.THAW, stage.counter.pid, stock=True)
    yield _steps(timeline)
    yield Reading(stage.look())
    if (answer := (yield from _ping(stage))) != _PLANTED + 1:
        raise Failed(f"The counter answered {answer}, not {_PLANTED + 1}")


def _race(stage: Stage) -> Iterator[Sight]:
    """One after the other, so that each has the link to itself."""
    racer = stage.start_racer()
    freezes: list[Timeline] = []
    for stock in (True, False):
        freeze = yield from stage.run(Goal.FREEZE, racer.pid, stock, beside=freezes)
        freezes.append(freeze)
        yield from map(Result, freeze.results())
        for _ in stage.run(Goal.THAW, racer.pid, stock, beside=None):
            pass
        if not racer.order("verify"):
            raise Failed(f"The memory of {racer.pid} came back changed. Please report this")
    racer.close()
    slow, fast = freezes
    if not fast.boosted:
        yield from map(Result, _why_not(fast, "Boost could not be used"))
    elif stage.host.simulated:
        yield Result("A simulated link paces both. For a real race: ckpttui replay stock boosted")
    else:
        ratio = f"{slow.seconds / fast.seconds:.1f}x"
        yield Result(f"Boost was {ratio} as fast, and every byte came back both times")
        yield Highlight(ratio, "as fast with boost")


def _hold_a_call(stage: Stage) -> Iterator[Sight]:
    program, call = stage.counter, counter.FATAL_CALL
    program.order("record events")
    freeze = yield from stage.run(Goal.FREEZE, program.pid, stock=False, beside=None)
    frozen = stage.look()
    if guarded := frozen.helper.guarded:
        program.order("time events")
        _wait_for(lambda: stage.look().waiting, f"{call} was not held")
        yield Result(f"It calls {call} while frozen. The call is held, and it lives.")
        frozen = stage.look()
    else:
        yield from map(Result, _why_not(freeze, "It is not guarded, so the call is not made"))
    yield Reading(frozen)
    yield Pause()
    yield from stage.run(Goal.THAW, program.pid, stock=False, beside=None)
    if guarded:
        codes = _wait_for(lambda: program.order("results").get(call), f"{call} did not return")
        if (code := next(iter(codes))) != "0":
            raise Failed(f"{call} returned error {code} after the thaw. Please report this")
        yield Result(f"{call} returns 0, success. The program saw only a slow call.")
    yield Reading(stage.look())
    count = program.order("read")
    yield Result(f"The counter holds {count}")
    yield Highlight(str(count), "still in the counter")


def _ping(stage: Stage) -> Generator[Sight, None, int]:
    port = stage.counter.greeting["port"]
    yield Command(f"echo ping | nc -u -w1 127.0.0.1 {port}")
    stage.last_answer = counter.ping(port)
    yield Result(str(stage.last_answer))
    yield Highlight(str(stage.last_answer), "the counter's answer")
    return stage.last_answer


def _steps(timeline: Timeline) -> Result:
    return Result(", ".join(map(str, timeline.legs)))


def _why_not(timeline: Timeline, what: str) -> list[str]:
    return [f"{what}.", *timeline.warnings(GUARD), *timeline.warnings(BOOST)]


def _wait_for(look: Callable[[], T], failure: str) -> T:
    deadline = time.monotonic() + _PATIENCE
    while not (found := look()):
        if time.monotonic() > deadline:
            raise Failed(f"{failure} within {text.age(_PATIENCE)}. Please report this")
        time.sleep(_LOOK_INTERVAL)
    return found


STOPS = (
    Stop(
        "A counter on the GPU",
        "This process keeps a number on the GPU and nowhere else. A ping adds one.",
        _meet_the_counter,
    ),
    Stop(
        "The service thread",
        "The driver starts a thread in every CUDA process, which takes orders on one pipe and "
        "answers on another. The hex digits of its name hold the two fds.",
        _show_the_service_thread,
    ),
    Stop(
        "Freeze",
        "That thread copies the GPU's state into the process's own memory, and lets go of the "
        "device. The fds and VMAs drop as RssAnon rises.",
        _freeze,
    ),
    Stop(
        "Inside the image",
        "That copy, the image, is ordinary memory. So the counter can be found there, and changed.",
        _rewrite,
    ),
    Stop(
        "Thaw",
        "The driver copies the image back. The program has noticed nothing, and adds one to "
        "whatever the GPU holds.",
        _thaw,
    ),
    Stop(
        "Stock against boost",
        "A second process is frozen twice: by the driver alone, on one thread, and then with "
        "boost, on many.",
        _race,
        about_the_counter=False,
    ),
    Stop(
        "A fatal call is held",
        f"Some CUDA calls kill a frozen process, and {counter.FATAL_CALL} is one. The guard holds "
        "such a call until the thaw.",
        _hold_a_call,
    ),
)
