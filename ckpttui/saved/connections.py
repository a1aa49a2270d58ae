"""Marks a dump's TCP connections to other programs as closed.

CRIU restores either all TCP connections or none. A tree needs those between its own processes, but
the others are stale by the time of a load, so they are changed in CRIU's `files.img`. That file is
a header and then protobuf messages, each preceded by its length.
"""

import io
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

_HEADER_BYTES = 8
_LENGTH = struct.Struct("=I")
# These are field numbers: the first of CRIU's `file_entry`, the others of its `inet_sk_entry`.
_INET_SOCKET = 4
_PROTOCOL, _STATE, _SHUTDOWN = 5, 6, 19
_LOCAL_PORT, _REMOTE_PORT, _LOCAL_ADDRESS, _REMOTE_ADDRESS = 7, 8, 11, 12
_TCP_CLOSE, _SHUT_BOTH = 7, 3
_CLOSED = {_STATE: _TCP_CLOSE, _LOCAL_PORT: 0, _REMOTE_PORT: 0, _SHUTDOWN: _SHUT_BOTH}
_IPV4_IN_IPV6 = (0, 0, socket.htonl(0xFFFF))
_VARINT, _BYTES = 0, 2  # These are the only wire types that the two messages use.

Fields = list[tuple[int, int | bytes]]


def close_external(directory: Path) -> None:
    path = directory / "files.img"
    data = path.read_bytes()
    entries = [_decode(message) for message in _messages(data)]
    connections = [
        (entry, index, fields)
        for entry in entries
        for index, (number, value) in enumerate(entry)
        if number == _INET_SOCKET and isinstance(value, bytes)
        if (_PROTOCOL, socket.IPPROTO_TCP) in (fields := _decode(value))
        if (_REMOTE_PORT, 0) not in fields
    ]
    held = {_endpoints(fields) for _, _, fields in connections}
    for entry, index, fields in connections:
        if _endpoints(fields)[::-1] not in held:
            kept = [field for field in fields if field[0] not in _CLOSED]
            entry[index] = (_INET_SOCKET, _encode([*kept, *_CLOSED.items()]))
    messages = (_LENGTH.pack(len(message)) + message for message in map(_encode, entries))
    path.write_bytes(data[:_HEADER_BYTES] + b"".join(messages))


def _endpoints(fields: Fields) -> tuple[object, object]:
    def endpoint(address: int, port: int) -> object:
        words = tuple(value for number, value in fields if number == address)
        # A listener for both protocols sees an IPv4 address in IPv6's form.
        return words[3:] if words[:3] == _IPV4_IN_IPV6 else words, dict(fields)[port]

    return endpoint(_LOCAL_ADDRESS, _LOCAL_PORT), endpoint(_REMOTE_ADDRESS, _REMOTE_PORT)


def _messages(data: bytes) -> Iterator[bytes]:
    stream = io.BytesIO(data[_HEADER_BYTES:])
    while length := stream.read(_LENGTH.size):
        yield stream.read(*_LENGTH.unpack(length))


def _decode(message: bytes) -> Fields:
    stream = io.BytesIO(message)
    fields: Fields = []
    while stream.tell() < len(message):
        (number, wire_type), value = divmod(_read_varint(stream), 8), _read_varint(stream)
        if wire_type not in (_VARINT, _BYTES):
            raise ValueError(f"files.img has a field of the unknown wire type {wire_type}")
        fields.append((number, stream.read(value) if wire_type == _BYTES else value))
    return fields


def _encode(fields: Fields) -> bytes:
    return b"".join(
        _varint(number * 8 + _BYTES) + _varint(len(value)) + value
        if isinstance(value, bytes)
        else _varint(number * 8 + _VARINT) + _varint(value)
        for number, value in fields
    )


def _read_varint(stream: io.BytesIO) -> int:
    (byte,) = stream.read(1)
    return byte if byte < 0x80 else byte & 0x7F | _read_varint(stream) << 7


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
