"""A user's past transitions, one recording to a file, and the recorder that writes them."""

import fcntl
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from msgspec.structs import replace

from ckpttui import __version__, files, xdg
from ckpttui.errors import BadFile, DriverError
from ckpttui.events import (
    Event,
    Finished,
    Notice,
    Phase,
    Plan,
    Request,
    Sample,
    StepFinished,
    StepStarted,
)
from ckpttui.host import system, tally
from ckpttui.measure import recording
from ckpttui.measure.recording import Member, RecordedEvent, Recording, Settings, Summary
from ckpttui.measure.transfer import Transfer
from ckpttui.monitor import Monitor

KEPT = 500
# The ids in the order in which they were saved, one a line. Dates cannot tell: a clock can be set.
_ORDER_FILE = "order"
_MAX_SAMPLES = 100_000  # keeps a file under `recording.MAX_BYTES`


class History:
    def __init__(self, host: system.Host) -> None:
        self.directory = host.history_directory or xdg.state_directory() / "history"
        self._simulated = host.simulated

    def summaries(self) -> tuple[list[Summary], list[str]]:
        """Newest first, and what was wrong with the files that were skipped."""
        found, problems = [], []
        for path in self._paths():
            try:
                found.append(recording.load_summary(path))
            except BadFile as error:
                problems.append(str(error))
        places = self._places()
        found.sort(key=lambda summary: (places.get(summary.id, -1), summary.began_at), reverse=True)
        return found, problems

    def load(self, name: str) -> Recording:
        """By id, by the start of one, or `last`."""
        if name == "last":
            summaries, problems = self.summaries()
            if problems and not summaries:
                raise BadFile(problems[0])
            name = summaries[0].id if summaries else name
        matches = [path for path in self._paths() if path.stem.startswith(name)]
        if len(matches) != 1:
            count = "Several transitions" if matches else "No transition"
            raise BadFile(f"{count} in the history can be called {name!r}. See `ckpttui history`")
        return recording.load(matches[0])

    def save(self, new: Recording) -> None:
        # A demo that is over must not get its directory back.
        self.directory.mkdir(mode=0o700, parents=not self._simulated, exist_ok=True)
        draft = self.directory / f"{new.id}.draft"
        with open(
            self.directory / _ORDER_FILE, "a", encoding="utf-8", opener=files.private
        ) as order:
            fcntl.flock(order, fcntl.LOCK_EX)
            try:
                draft.write_bytes(recording.encode(new))
                print(new.id, file=order, flush=True)
                draft.rename(draft.with_suffix(".json"))
            finally:
                draft.unlink(missing_ok=True)
            with suppress(FileNotFoundError, BadFile):
                self._drop_oldest(order)

    def _drop_oldest(self, order: TextIO) -> None:
        if len(paths := self._paths()) <= KEPT:
            return
        places = self._places()
        paths.sort(key=lambda path: (places.get(path.stem, -1), path.stat().st_mtime))
        for path in paths[:-KEPT]:
            path.unlink()
        if len(places) > 2 * KEPT:
            order.truncate(0)
            order.writelines(f"{path.stem}\n" for path in paths[-KEPT:] if path.stem in places)

    def _places(self) -> dict[str, int]:
        """An earlier release kept no order, so what it saved has no place and counts as older."""
        try:
            ids = (self.directory / _ORDER_FILE).read_text("utf-8", errors="replace").split()
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            raise self._unreadable(error) from None
        return {name: place for place, name in enumerate(ids)}

    def _paths(self) -> list[Path]:
        try:
            return [path for path in self.directory.iterdir() if path.suffix == ".json"]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: OSError) -> BadFile:
        return BadFile(f"Cannot read the history in {self.directory}: {error.strerror}")


class Recorder:
    """Passes a transition's events on, and saves them if any step was taken."""

    def __init__(self, request: Request, monitor: Monitor, forward: Callable[[Event], None]):
        self._request, self._monitor, self._forward = request, monitor, forward
        self._events: list[Event] = []

    def emit(self, event: Event) -> None:
        self._forward(event)
        last = self._events[-1] if self._events else None
        if isinstance(event, Sample) and isinstance(last, Sample):
            if event.phase is last.phase is Phase.WAIT:  # it may last for days
                self._events[-1] = replace(event, seconds=last.seconds + event.seconds)
                return
            if len(self._events) > _MAX_SAMPLES:
                return
        self._events.append(event)

    def finish(self, finished: Finished) -> Finished:
        transfer = Transfer.of(self._events)
        if not transfer.legs or not transfer.plan:
            return finished
        new = self._recording(transfer, transfer.plan, finished)
        with suppress(OSError):
            ledger_directory = self._monitor.host.ledger.directory
            tally.add(ledger_directory, new.goal, new.outcome, new.seconds)
        store = History(self._monitor.host)
        try:
            store.save(new)
        except OSError as error:
            self._forward(
                Notice(f"Not saved in the history: {error.strerror} in {store.directory}")
            )
            return finished
        return replace(finished, history_id=new.id)

    def _routes(self, plan: Plan) -> str:
        routes = set()
        for target in filter(None, (member.target for member in plan.members)):
            with suppress(DriverError):
                routes.add(self._monitor.driver.route_to(target))
        return ", ".join(sorted(routes)) or self._monitor.route

    def _recording(self, transfer: Transfer, plan: Plan, finished: Finished) -> Recording:
        host, machine, start = self._monitor.host, os.uname(), transfer.legs[0].started.at
        sizes = [leg.started.image_bytes for leg in transfer.legs if leg.copies]
        events = [_rebased(each, start) for each in self._events if not isinstance(each, Plan)]
        return Recording(
            format=recording.FORMAT,
            version=recording.VERSION,
            id=os.urandom(4).hex(),
            began_at=time.time() - (time.monotonic() - start),
            goal=self._request.goal,
            outcome=finished.outcome,
            seconds=transfer.seconds,
            bytes=None if None in sizes else sum(filter(None, sizes)),
            boosted=transfer.boosted,
            simulated=host.simulated,
            members=tuple(Member(each.pid, each.user, each.command) for each in plan.members),
            settings=Settings(
                ckpttui=__version__,
                driver=host.nvml.driver_version(),
                route=self._routes(plan),
                kernel=machine.release,
                cpus=os.cpu_count(),
                thp=system.thp_mode(),
                gpus=tuple(f"{gpu.name}, {gpu.link}" for gpu in host.nvml.gpus()),
                hostname=machine.nodename,
            ),
            operator=system.operator_name(),
            note=self._request.note,
            events=(*events, finished),
        )


def _rebased(event: RecordedEvent, start: float) -> RecordedEvent:
    if isinstance(event, Sample):
        event = replace(event, seconds=round(event.seconds, 6))
    if isinstance(event, StepStarted | Sample | StepFinished):
        return replace(event, at=round(event.at - start, 6))
    return event
