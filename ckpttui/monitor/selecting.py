"""Resolves the selectors that a user gave, after checking that they can mean something here."""

import os
import pwd

from ckpttui.errors import BadSelection
from ckpttui.model import Resolution, Selection, Snapshot, resolve
from ckpttui.model.resolution import unknown_gpus
from ckpttui.support.groups import gid_of


def select(selection: Selection, snapshot: Snapshot) -> Resolution:
    check_names(selection, snapshot)
    return resolve(selection, snapshot, os.getpid())


def check_names(selection: Selection, snapshot: Snapshot) -> None:
    """Raises `BadSelection` for a user, a group or a GPU that this host does not have."""
    for user in selection.user:
        if not (user.isdecimal() or any(each.user == user for each in snapshot.processes)):
            try:
                pwd.getpwnam(user)
            except (KeyError, ValueError):
                raise BadSelection(f"There is no user {user!r}. Give a name or a uid") from None
    for group in selection.group:
        if gid_of(group) is None:
            raise BadSelection(f"There is no group {group!r}. Give a name or a gid")
    # Where NVML could not name every GPU, a value may mean one of those.
    if snapshot.gpus and all(gpu.identified for gpu in snapshot.gpus):
        for name in unknown_gpus(selection, snapshot):
            raise BadSelection(f"There is no GPU {name}. `ckpttui list` shows them")
