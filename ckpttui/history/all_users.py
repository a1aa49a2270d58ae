"""Reads the histories of all of a host's users, as far as the caller may."""

import os
import pwd
from dataclasses import dataclass, field
from pathlib import Path

from ckpttui.errors import BadFile
from ckpttui.history.recording import Summary
from ckpttui.history.store import History
from ckpttui.host.system import user_name
from ckpttui.records.host import Host

_UNDER_HOME = ".local/state/ckpttui/history"


@dataclass(frozen=True)
class Entry:
    summary: Summary
    store: History
    owner_uid: int

    @property
    def by(self) -> str:
        """Names the history's owner. A recorded name can be forged, so only root's is trusted."""
        owner, claimed = user_name(self.owner_uid), self.summary.operator
        return (
            f"{claimed} as root" if self.owner_uid == 0 and claimed not in (None, owner) else owner
        )


@dataclass
class Histories:
    entries: list[Entry] = field(default_factory=list)  # The newest comes first.
    problems: list[str] = field(default_factory=list)
    unreadable_homes: list[Path] = field(default_factory=list)


def homes() -> list[Path]:
    """Lists the users' homes and all of /home, as a directory service may not list its users."""
    listed = {Path(user.pw_dir) for user in pwd.getpwall() if os.path.isabs(user.pw_dir)}
    return sorted(listed | set(Path("/home").glob("*")))


def read(host: Host) -> Histories:
    """Reads every history once. In the demo, it reads only the caller's own."""
    found, seen = Histories(), set()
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
            found.unreadable_homes.append(home or store.directory)
        except (OSError, BadFile) as error:
            found.problems.append(str(error))
        else:
            found.entries += [Entry(each, store, directory.st_uid) for each in summaries]
            found.problems += problems
    found.entries.sort(key=lambda entry: entry.summary.began_at, reverse=True)
    return found
