"""The tour's script: what is said at each stop, and what is done there."""

import os
import signal
import time
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple, TypeVar

from ckpttui.control.checks.guarding import BOOST, GUARD
from ckpttui.control.checks.parking import PARK
from ckpttui.control.signals import send_signal
from ckpttui.driver.interface import NOT_READY
from ckpttui.errors import DriverError, Failed
from ckpttui.history import describe, recording
from ckpttui.image import edits, scan, summary, values
from ckpttui.image.locate import open_image
from ckpttui.measure import ioctls
from ckpttui.measure.timeline import Timeline
from ckpttui.model import Goal, Process, Step
from ckpttui.model.events import Request, Task
from ckpttui.model.messages import PipeMessage
from ckpttui.monitor.inspection import inspect
from ckpttui.support import text
from ckpttui.tour.displays import Command, Highlight, Pause, Reading, Result, Sight, Transfers
from ckpttui.tour.stage import Stage
from ckpttui.workloads import counter

_PLANTED = 424242
_PATIENCE, _POLL_INTERVAL = 30.0, 0.05
_IDLE_SECONDS = 2
_KERNEL_SECONDS, _IMPATIENT_SECONDS = 4, 0.5
_MOST_IOCTL_ROWS = 15  # what fits on 24 lines

T = TypeVar("T")


class Stop(NamedTuple):
    title: str
    words: str
    visit: Callable[[Stage], Iterator[Sight]]
    about_the_counter: bool = True
    replays_without_a_gpu: bool = False

    def badge(self, simulated: bool) -> str | None:
        """What must be said of its figures."""
        if not simulated:
            return None
        return "RECORDED" if self.replays_without_a_gpu else "SIMULATED"


def _meet_the_counter(stage: Stage) -> Iterator[Sight]:
    yield from _ping(stage)
    yield Reading(stage.read_process())


def _show_the_service_thread(stage: Stage) -> Iterator[Sight]:
    process = stage.read_process()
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


def _show_the_messages(stage: Stage) -> Iterator[Sight]:
    messages: list[PipeMessage] = []
    yield Command(f"ckpttui --get-state --pid {stage.counter.pid}")
    stage.driver(messages).state(stage.target_of(), _PATIENCE)
    if not messages:
        yield Result("Here libcuda's API sends them, so ckpttui does not see them.")
        return
    yield from (Result(str(each)) for each in messages)
    yield Highlight(str(len(messages)), "messages for one question")


def _lock_behind_a_kernel(stage: Stage) -> Iterator[Sight]:
    job, messages = stage.start_racer(), list[PipeMessage]()
    driver, target = stage.driver(messages), stage.target_of(job.pid)
    yield Result(f"Process {job.pid} starts a kernel that runs for {_KERNEL_SECONDS} s.")
    job.order("kernel", seconds=_KERNEL_SECONDS)
    for timeout in (_IMPATIENT_SECONDS, _PATIENCE):
        yield Command(f"ckpttui lock {job.pid} --timeout {timeout:g}s --trace")
        began, is_locked = time.monotonic(), True
        try:
            driver.perform(target, Step.LOCK, timeout)
        except DriverError as error:
            if error.code != NOT_READY:
                raise
            is_locked = False
        waited = time.monotonic() - began
        yield from (Result(str(each)) for each in messages[-2:])
        if is_locked:
            yield Result(f"The lock took {text.duration(waited)}, until the kernel had ended.")
            yield Highlight(f"{waited:.1f}", "s that the lock waited")
            driver.perform(target, Step.UNLOCK, timeout)
            break
        yield Result(f"It gave up after {text.duration(waited)}. The process runs on, unharmed.")
    job.close()


def _show_the_ioctls(stage: Stage) -> Iterator[Sight]:
    job = stage.start_racer()
    freeze = yield from stage.carry_out(Request(Goal.FREEZE, (job.pid,)))
    yield Command(f"ckpttui thaw {job.pid} --trace")
    thaw = yield from stage.carry_out(Request(Goal.THAW, (job.pid,), trace=True))
    job.close()
    finished = (each.finished for each in thaw.step_records if each.step is Task.RESTORE)
    if not (inside := next((each.inside for each in finished if each), None)):
        yield from map(Result, _why_not(freeze, "Only the helper can count them"))
        return
    for row in ioctls.describe(inside, most_parts=2)[:_MOST_IOCTL_ROWS]:
        label, calls, took = row.cells
        yield Result(f"{text.clip(label, 34):<34}{calls:>6}{took:>12}")
    count = sum(each.calls for each in inside.ioctls)
    yield Result(f"The restore made {text.counted(count, 'ioctl')}.")
    yield Highlight(str(count), "ioctls in one restore")


def _freeze(stage: Stage) -> Iterator[Sight]:
    """On the stock path, since boost keeps the image's zeros out of RssAnon."""
    timeline = yield from stage.run(Goal.FREEZE, stage.counter.pid, stock=True)
    yield _steps(timeline)
    yield Reading(frozen := stage.read_process())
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
    offset, found = hits.offsets[0], f"{len(hits.offsets)}{'+' if hits.truncated else ''} found"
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
    yield Reading(stage.read_process())
    if (answer := (yield from _ping(stage))) != _PLANTED + 1:
        raise Failed(f"The counter answered {answer}, not {_PLANTED + 1}")


def _race(stage: Stage) -> Iterator[Sight]:
    """One after the other, so that each has the link to itself."""
    if stage.host.simulated:
        yield from _replay_a_race()
        return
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
    else:
        ratio = f"{slow.seconds / fast.seconds:.1f}x"
        yield Result(f"Boost was {ratio} as fast, and every byte came back both times")
        yield Highlight(ratio, "as fast with boost")


def _replay_a_race() -> Iterator[Sight]:
    """A simulated link would pace both alike, so these are recordings from a real GPU."""
    recordings = [recording.load(recording.SHIPPED / f"{x}.json") for x in ("stock", "boosted")]
    slow, fast = recordings
    yield Command("ckpttui replay stock boosted")
    yield Result(f"Recorded on a real GPU: {slow.settings.gpus[0]}")
    names, began, moment = list(map(describe.name, recordings)), time.monotonic(), 0.0
    while moment <= slow.seconds:
        time.sleep(_POLL_INTERVAL)
        moment = time.monotonic() - began
        yield Transfers([recording.up_to(each, moment) for each in recordings], names, slow.seconds)
    ratio = f"{slow.seconds / fast.seconds:.1f}x"
    times = f"{text.duration(fast.seconds)} against {text.duration(slow.seconds)}"
    yield Result(f"Boost was {ratio} as fast for {text.size(slow.bytes)}: {times}")
    yield Highlight(ratio, "as fast with boost")


def _park(stage: Stage) -> Iterator[Sight]:
    """The freeze comes first, since it shows the helper the process's allocations."""
    job = stage.start_racer()
    freeze = yield from stage.carry_out(Request(Goal.FREEZE, (job.pid,)))
    yield from stage.carry_out(Request(Goal.THAW, (job.pid,)))
    yield Result(f"A boosted freeze of {job.pid} takes {text.duration(freeze.seconds)}.")
    for is_first in (True, False):
        yield Command(f"ckpttui park {job.pid}; ckpttui thaw {job.pid} --keep-image")
        park = yield from stage.carry_out(Request(Goal.PARK, (job.pid,)), () if is_first else None)
        freed, took = stage.read_process(job.pid).parked_bytes, text.duration(park.seconds)
        yield from stage.carry_out(Request(Goal.THAW, (job.pid,), keep_image=True))
        if not job.order("verify"):
            raise Failed(f"The memory of {job.pid} came back changed. Please report this")
        if not freed:
            yield from map(Result, ["It was frozen instead.", *park.warnings(PARK)])
            break
        if is_first:
            yield Result(
                f"The first park makes the host copy, and frees {text.size(freed)} in {took}."
            )
        else:
            copied = text.size(sum(x.copied_in_all for x in park.step_records if x.copies))
            yield Result(f"Nothing has changed, so the second copies {copied}, and takes {took}.")
            yield Highlight(f"{park.seconds * 1000:.0f}", "ms for the second park")
    job.close()


def _share(stage: Stage) -> Iterator[Sight]:
    pid = stage.counter.pid
    yield Command(f"ckpttui share {pid} --idle {_IDLE_SECONDS}s &")
    if not stage.read_process().helper.guarded:
        yield Result("It is not guarded, and only the guard can tell when it has work.")
        return
    stop_sharing = stage.share_counter(_IDLE_SECONDS)

    def asleep() -> Process | None:
        process = stage.read_process()
        return process if process.is_asleep and not process.ledger.in_transition else None

    sleeper = _wait_for(asleep, "The counter did not go to sleep")
    yield Result(f"It was idle, so it is asleep. That frees {text.size(sleeper.image_bytes)}.")
    yield Reading(sleeper)
    yield Highlight(str(round((sleeper.image_bytes or 0) / text.MIB)), "MiB are free for others")
    yield Pause()
    began = time.monotonic()
    yield from _ping(stage)
    yield Result(f"The ping woke it, and took {text.duration(time.monotonic() - began)}.")
    stop_sharing()
    yield Reading(stage.read_process())


def _save_and_load(stage: Stage) -> Iterator[Sight]:
    directory = os.path.join(stage.new_directory(), "counter")
    if obstacles := stage.obstacles_to_saving(directory):
        yield Command("sudo ckpttui save PID /var/lib/counter --stop")
        yield Command("sudo ckpttui load /var/lib/counter")
        yield Result("These two are not run here.")
        yield from map(Result, obstacles)
        return
    saved = stage.start_counter_to_save()
    pid, port = saved.pid, saved.greeting["port"]
    yield Result(f"A second counter, {pid}, answers {(before := counter.ping(port))}.")
    yield Command(f"ckpttui save {pid} {directory} --stop")
    save = Request(Goal.SAVE, (pid,), tree=True, saved_in=directory, stop=True)
    seconds = (yield from stage.carry_out(save)).seconds
    saved.close()
    yield Result(f"It was saved in {text.duration(seconds)}, and has ended.")
    yield Pause()
    yield Command(f"ckpttui load {directory}")
    seconds = (yield from stage.carry_out(Request(Goal.LOAD, (), saved_in=directory))).seconds
    loaded = stage.read_process(pid)
    try:
        after = counter.ping(port, _PATIENCE)
    finally:
        send_signal(loaded.id, signal.SIGKILL)
    if after != before + 1:
        raise Failed(f"The loaded counter answered {after}, not {before + 1}")
    yield Result(f"It is back as {pid} after {text.duration(seconds)}, and answers {after}.")
    yield Highlight(str(after), "the answer after a load")


def _hold_a_call(stage: Stage) -> Iterator[Sight]:
    program, call = stage.counter, counter.FATAL_CALL
    program.order("record events")
    freeze = yield from stage.run(Goal.FREEZE, program.pid, stock=False, beside=None)
    frozen = stage.read_process()
    if guarded := frozen.helper.guarded:
        program.order("time events")
        _wait_for(lambda: stage.read_process().waiting, f"{call} was not held")
        yield Result(f"It calls {call} while frozen. The call is held, and it lives.")
        yield Highlight("1", "call is held")
        frozen = stage.read_process()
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
    yield Reading(stage.read_process())
    count = program.order("read")
    yield Result(f"The counter holds {count}")
    yield Highlight(str(count), "still in the counter")


def _ping(stage: Stage) -> Generator[Sight, None, int]:
    port = stage.counter.greeting["port"]
    yield Command(f"echo ping | nc -u -w1 127.0.0.1 {port}")
    stage.last_answer = counter.ping(port, _PATIENCE)
    yield Result(str(stage.last_answer))
    yield Highlight(str(stage.last_answer), "the counter's answer")
    return stage.last_answer


def _steps(timeline: Timeline) -> Result:
    return Result(", ".join(map(str, timeline.step_records)))


def _why_not(timeline: Timeline, what: str) -> list[str]:
    return [f"{what}.", *timeline.warnings(GUARD), *timeline.warnings(BOOST)]


def _wait_for(probe: Callable[[], T | None], failure: str) -> T:
    deadline = time.monotonic() + _PATIENCE
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise Failed(f"{failure} within {text.age(_PATIENCE)}. Please report this")
        time.sleep(_POLL_INTERVAL)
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
        "Its messages",
        "A client asks for a private pair of pipes, shakes hands, and then sends its order. "
        "These are the bytes, in little-endian words.",
        _show_the_messages,
    ),
    Stop(
        "A lock waits for a kernel",
        "A freeze begins with a lock, which lets the GPU finish what it has been given. "
        "A kernel is never cut short.",
        _lock_behind_a_kernel,
        about_the_counter=False,
    ),
    Stop(
        "Freeze",
        "The service thread copies the GPU's state into the process's own memory, and lets go "
        "of the device. The fds and VMAs drop as RssAnon rises.",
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
        "The ioctls",
        "To bring a process back, libcuda asks the kernel's driver for each of its objects "
        "again. The helper counts those calls from inside.",
        _show_the_ioctls,
        about_the_counter=False,
    ),
    Stop(
        "Stock against boost",
        "A second process is frozen twice: by the driver alone, on one thread, and then with "
        "boost, on many.",
        _race,
        about_the_counter=False,
        replays_without_a_gpu=True,
    ),
    Stop(
        "A fatal call is held",
        f"Some CUDA calls kill a frozen process, and {counter.FATAL_CALL} is one. The guard holds "
        "such a call until the thaw.",
        _hold_a_call,
    ),
    Stop(
        "Park",
        "A park gives back only the large allocations, and keeps the context. It leaves out "
        "zeros, and every page that is unchanged since its last copy.",
        _park,
        about_the_counter=False,
    ),
    Stop(
        "Sharing",
        "A held call also tells that a process has work. So `ckpttui share` can park or freeze "
        "whatever is idle, or in another's way, and thaw it at its next call.",
        _share,
    ),
    Stop(
        "Save and load",
        "A frozen process needs no GPU, so CRIU can write all of it to disk. It can be loaded "
        "from there again and again, even after a reboot.",
        _save_and_load,
        about_the_counter=False,
    ),
)
