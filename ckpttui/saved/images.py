"""Reads and writes CRIU's image files: a header, then protobuf messages with their lengths."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_HEADER_BYTES = 8
_LENGTH = struct.Struct("=I")
_VARINT, _BYTES = 0, 2  # These are the only wire types in the messages that ckpttui changes.

Fields = list[tuple[int, int | bytes]]  # Each field has its number and its value.


@contextmanager
def editing(path: Path) -> Iterator[list[Fields]]:
    """Yields the file's messages, and then writes back what the block has made of them."""
    data = path.read_bytes()
    stream, entries = io.BytesIO(data[_HEADER_BYTES:]), []
    while length := stream.read(_LENGTH.size):
        entries.append(decode(stream.read(*_LENGTH.unpack(length))))
    yield entries
    messages = (_LENGTH.pack(len(message)) + message for message in map(encode, entries))
    path.write_bytes(data[:_HEADER_BYTES] + b"".join(messages))


def decode(message: bytes) -> Fields:
    stream = io.BytesIO(message)
    fields: Fields = []
    while stream.tell() < len(message):
        (number, wire_type), value = divmod(_read_varint(stream), 8), _read_varint(stream)
        if wire_type not in (_VARINT, _BYTES):
            raise ValueError(f"An image of CRIU's has a field of the unknown wire type {wire_type}")
        fields.append((number, stream.read(value) if wire_type == _BYTES else value))
    return fields


def encode(fields: Fields) -> bytes:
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
