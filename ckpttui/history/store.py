"""Stores a user's past transitions, one recording to a file."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from ckpttui.errors import BadFile
from ckpttui.history import recording
from ckpttui.history.recording import Recording, Summary
from ckpttui.records.host import Host
from ckpttui.support import files, paths

KEPT = 500
# This file lists the ids in the order of saving. Dates cannot give that, as a clock can be set.
_ORDER_FILE, _MAX_ORDER_BYTES = "order", 1 << 20


class History:
    def __init__(self, host: Host, directory: Path | None = None) -> None:
        """Opens the caller's own history, or the one in `directory`."""
        self.directory = directory or host.history_directory or paths.state_directory() / "history"
        self._simulated = host.simulated

    def summaries(self) -> tuple[list[Summary], list[str]]:
        """Returns the summaries, newest first, and a message for each file that was skipped."""
        found, problems = [], []
        for path in map(self._path, self._ids()):
            try:
                found.append(recording.load_summary(path))
            except BadFile as error:
                problems.append(str(error))
        positions = self._positions()
        found.sort(
            key=lambda summary: (positions.get(summary.id, -1), summary.began_at), reverse=True
        )
        return found, problems

    def load(self, name: str) -> Recording:
        """Loads the recording that `name` selects: an id, the start of one, or `last`."""
        if name == "last":
            summaries, problems = self.summaries()
            if problems and not summaries:
                raise BadFile(problems[0])
            name = summaries[0].id if summaries else name
        matches = [self._path(each) for each in self._ids() if each.startswith(name)]
        if len(matches) != 1:
            count = "Several transitions" if matches else "No transition"
            raise BadFile(f"{count} in the history can be called {name!r}. See `ckpttui history`")
        return recording.load(matches[0])

    def save(self, new: Recording) -> None:
        # A demo removes its directory when it ends, and that must not be created again.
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
        """Every switch of a sharer's waits for this, so it goes by names where it can."""
        if len(ids := self._ids()) <= KEPT:
            return
        positions = self._positions()
        ids.sort(key=lambda x: (1, positions[x]) if x in positions else (0, self._saved_at(x)))
        for each in ids[:-KEPT]:
            self._path(each).unlink()
        if len(positions) > 2 * KEPT:
            order.truncate(0)
            order.writelines(f"{each}\n" for each in ids[-KEPT:] if each in positions)

    def _saved_at(self, name: str) -> float:
        return self._path(name).stat().st_mtime

    def _positions(self) -> dict[str, int]:
        """Maps ids to their position in the order file. An id that is absent counts as oldest."""
        try:
            ids = files.read_text(self.directory / _ORDER_FILE, _MAX_ORDER_BYTES).split()
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return {}
        except OSError as error:
            raise self._unreadable(error) from None
        return {name: position for position, name in enumerate(ids)}

    def _path(self, name: str) -> Path:
        return self.directory / f"{name}.json"

    def _ids(self) -> list[str]:
        try:
            names = os.listdir(self.directory)
            return [each.removesuffix(".json") for each in names if each.endswith(".json")]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: OSError) -> BadFile:
        return BadFile(f"Cannot read the history in {self.directory}: {error.strerror}")
