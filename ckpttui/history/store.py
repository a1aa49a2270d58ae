"""A user's past transitions, one recording to a file."""

import fcntl
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from ckpttui.errors import BadFile
from ckpttui.history import recording
from ckpttui.history.recording import Recording, Summary
from ckpttui.host import system
from ckpttui.support import files, paths

KEPT = 500
# The ids in the order in which they were saved, one a line. Dates cannot tell: a clock can be set.
_ORDER_FILE = "order"


class History:
    def __init__(self, host: system.Host, directory: Path | None = None) -> None:
        """The caller's own, unless `directory` is another user's."""
        self.directory = directory or host.history_directory or paths.state_directory() / "history"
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
