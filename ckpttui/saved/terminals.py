"""Turns a dump's terminal into a plain file, which a load replaces like any other stream.

CRIU restores a terminal only onto another terminal, and a server that is loaded has none.
"""

from pathlib import Path

from ckpttui.saved import images

_REGULAR, _TERMINAL = 1, 11  # These are CRIU's `fd_types`.
# These are field numbers of CRIU's `file_entry`, `tty_file_entry` and `fdinfo_entry`.
_FILE_TYPE, _FILE_ID, _FILE_TERMINAL = 1, 2, 19
_TERMINAL_AS_FILE = 6
_FD_FILE_ID, _FD_TYPE = 1, 3


def replace_by_file(directory: Path) -> None:
    """CRIU records each terminal as a plain file too, so the fds are pointed at that record."""
    as_file = {}
    with images.editing(directory / "files.img") as entries:
        for entry in map(dict, entries):
            if isinstance(terminal := entry.get(_FILE_TERMINAL), bytes):
                as_file[entry[_FILE_ID]] = dict(images.decode(terminal))[_TERMINAL_AS_FILE]
        entries[:] = [each for each in entries if (_FILE_TYPE, _TERMINAL) not in each]
    for path in directory.glob("fdinfo-*.img"):
        with images.editing(path) as fds:
            for fd in (each for each in fds if (_FD_TYPE, _TERMINAL) in each):
                changes = {_FD_TYPE: _REGULAR, _FD_FILE_ID: as_file[dict(fd)[_FD_FILE_ID]]}
                fd[:] = (dict(fd) | changes).items()
    for name in ("tty-info.img", "tty-data.img"):
        (directory / name).unlink(missing_ok=True)
