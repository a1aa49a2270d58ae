"""The histories of all of a host's users, as far as the caller may read them."""

import os
import pwd
from dataclasses import dataclass, field
from pathlib import Path

from ckpttui.errors import BadFile
from ckpttui.history.recording import Summary
from ckpttui.history.store import History
from ckpttui.host.system import Host, user_name

_UNDER_HOME = ".local/state/ckpttui/history"


@dataclass(frozen=True)
class Entry:
    summary: Summary
    store: History
    owner_uid: int

    @property
    def by(self) -> str:
        """Users can write any name into their own files, so only root's word is taken."""
        owner, claimed = user_name(self.owner_uid), self.summary.operator
        return (
            f"{claimed} as root" if self.owner_uid == 0 and claimed not in (None, owner) else owner
        )


@dataclass
class Survey:
    entries: list[Entry] = field(default_factory=list)  # newest first
    problems: list[str] = field(default_factory=list)
    closed_homes: list[Path] = field(default_factory=list)


def homes() -> list[Path]:
    """A directory service often does not list its users, but their homes are under /home."""
    listed = {Path(user.pw_dir) for user in pwd.getpwall() if os.path.isabs(user.pw_dir)}
    return sorted(listed | set(Path("/home").glob("*")))


def survey(host: Host) -> Survey:
    """The demo's host has no other users."""
    found, seen = Survey(), set()
    others = [] if host.simulated else homes()
    for home in (None, *others):
        store = History(host, home and home / _UNDER_HOME)
        try:
            directory = store.directory.stat()
            if (directory.st_dev, directory.st_ino) in seen:
                continue
            seen.add((directory.st_dev, directory.st_ino))
            if not os.access(store.directory, os.R_OK | os.X_OK, effective_ids=True):
                raise PermissionError
            summaries, problems = store.summaries()
        except (FileNotFoundError, NotADirectoryError):
            continue
        except PermissionError:
            found.closed_homes.append(home or store.directory)
        except (OSError, BadFile) as error:
            found.problems.append(str(error))
        else:
            found.entries += [Entry(each, store, directory.st_uid) for each in summaries]
            found.problems += problems
    found.entries.sort(key=lambda entry: entry.summary.began_at, reverse=True)
    return found
