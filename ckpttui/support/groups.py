"""Looks Unix groups up by name."""

import functools
import grp
import time

_KEPT_SECONDS = 60


def gid_of(group: str) -> int | None:
    """`group` is a name or a gid. An answer is kept for a while, since LDAP may be slow."""
    if group.isascii() and group.isdecimal() and len(group) <= 10:
        return int(group)
    return _looked_up(group, int(time.monotonic() // _KEPT_SECONDS))


@functools.lru_cache(maxsize=256)
def _looked_up(name: str, _period: int) -> int | None:
    try:
        return grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        return None
