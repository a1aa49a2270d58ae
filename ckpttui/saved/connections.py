"""Marks a dump's TCP connections to other programs as closed.

CRIU restores either all TCP connections or none. A tree needs those between its own processes, but
the others are stale by the time of a load, so they are changed in CRIU's `files.img`.
"""

import socket
from pathlib import Path

from ckpttui.saved import images
from ckpttui.saved.images import Fields

# These are field numbers: the first of CRIU's `file_entry`, the others of its `inet_sk_entry`.
_INET_SOCKET = 4
_PROTOCOL, _STATE, _SHUTDOWN = 5, 6, 19
_LOCAL_PORT, _REMOTE_PORT, _LOCAL_ADDRESS, _REMOTE_ADDRESS = 7, 8, 11, 12
_TCP_CLOSE, _SHUT_BOTH = 7, 3
_CLOSED = {_STATE: _TCP_CLOSE, _LOCAL_PORT: 0, _REMOTE_PORT: 0, _SHUTDOWN: _SHUT_BOTH}
_IPV4_IN_IPV6 = (0, 0, socket.htonl(0xFFFF))


def close_external(directory: Path) -> None:
    with images.editing(directory / "files.img") as entries:
        connections = [
            (entry, index, fields)
            for entry in entries
            for index, (number, value) in enumerate(entry)
            if number == _INET_SOCKET and isinstance(value, bytes)
            if (_PROTOCOL, socket.IPPROTO_TCP) in (fields := images.decode(value))
            if (_REMOTE_PORT, 0) not in fields
        ]
        held = {_endpoints(fields) for _, _, fields in connections}
        for entry, index, fields in connections:
            if _endpoints(fields)[::-1] not in held:
                kept = [field for field in fields if field[0] not in _CLOSED]
                entry[index] = (_INET_SOCKET, images.encode([*kept, *_CLOSED.items()]))


def _endpoints(fields: Fields) -> tuple[object, object]:
    def endpoint(address: int, port: int) -> object:
        words = tuple(value for number, value in fields if number == address)
        # A listener for both protocols sees an IPv4 address in IPv6's form.
        return words[3:] if words[:3] == _IPV4_IN_IPV6 else words, dict(fields)[port]

    return endpoint(_LOCAL_ADDRESS, _LOCAL_PORT), endpoint(_REMOTE_ADDRESS, _REMOTE_PORT)
