"""Parses and formats the values that can be searched for or written: numbers, text and bytes."""

import math
import struct
from decimal import Decimal

MAX_BYTES = 4096
HEX_COLUMN = 12  # The bytes start at this column in a line of `hex_lines`.
NUMBER_FORMATS = {
    "u8": "B",
    "i8": "b",
    "u16": "H",
    "i16": "h",
    "u32": "I",
    "i32": "i",
    "u64": "Q",
    "i64": "q",
    "f16": "e",
    "f32": "f",
    "f64": "d",
}
_FLOAT_KINDS = ("f16", "bf16", "f32", "f64")
KINDS = (*NUMBER_FORMATS, "bf16", "text", "hex", "words")


def encode(kind: str, text: str) -> bytes:
    """Returns the value's bytes, little-endian like the GPU. Raises `ValueError`."""
    try:
        data = _encode(kind, text)
    except (ValueError, struct.error, ArithmeticError):
        raise ValueError(
            f"{text!r} is not {_EXAMPLES.get(kind, f'a value that fits {kind}')}"
        ) from None
    if not 0 < len(data) <= MAX_BYTES:
        raise ValueError(f"a value has from 1 to {MAX_BYTES} bytes")
    return data


def parse(phrase: str) -> tuple[str, bytes]:
    """Parses `u32 103`, `f32 0.5`, `hex de ad` or `text hello`. A bare integer is a u32."""
    kind, _, rest = phrase.strip().partition(" ")
    if kind.lower() not in KINDS or not rest:
        kind, rest = ("u32" if phrase.strip().isdecimal() else "text"), phrase.strip()
    return kind.lower(), encode(kind.lower(), rest)


def number(kind: str, data: bytes) -> float:
    if kind == "bf16":  # A bf16 is the upper half of an f32.
        kind, data = "f32", bytes(2) + data
    value: float = struct.unpack("<" + NUMBER_FORMATS[kind], data)[0]
    return value


def show(kind: str, data: bytes) -> str:
    if kind in NUMBER_FORMATS or kind == "bf16":
        return f"{number(kind, data)} ({data.hex(' ')})"
    return data.hex(" ")


def hex_lines(data: bytes, offset: int) -> list[str]:
    lines = []
    for at in range(0, len(data), 16):
        row = data[at : at + 16]
        letters = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in row)
        lines.append(f"{offset + at:010x}  {row.hex(' '):<47}  {letters}")
    return lines


def parse_offset(text: str) -> int:
    try:
        offset = _integer(text)
    except ValueError:
        offset = -1
    if offset < 0:
        raise ValueError(f"{text!r} is not an offset; write it like 4096 or 0x1000")
    return offset


_EXAMPLES = {
    "hex": "hex bytes, such as 'de ad be ef'",
    "words": "hex words, such as 0x00000a00ff017b82",
}


def _integer(text: str) -> int:
    return int(text, 16 if "x" in text.lower() else 10)


def _encode(kind: str, text: str) -> bytes:
    if kind == "text":
        return text.encode(errors="surrogateescape")
    if kind == "hex":
        return bytes.fromhex(text.lower().replace("0x", "").replace(",", " "))
    if kind == "words":
        # A disassembler prints each word's digits from its high byte to its low.
        words = text.lower().replace("0x", "").translate(str.maketrans(",/*", "   ")).split()
        return b"".join(bytes.fromhex(word)[::-1] for word in words)
    if kind in _FLOAT_KINDS:
        return _encode_float(kind, text)
    return struct.pack("<" + NUMBER_FORMATS[kind], _integer(text))


def _encode_float(kind: str, text: str) -> bytes:
    """Rounds to the nearest value, but never turns a number into infinity or into zero."""
    if kind == "bf16":
        (bits,) = struct.unpack("<I", struct.pack("<f", float(text)))
        data = struct.pack("<H", (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    else:
        data = struct.pack("<" + NUMBER_FORMATS[kind], float(text))
    # Compare with a Decimal, because float() itself turns 1e999 into infinity and 1e-999 into zero.
    meant, stored = Decimal(text), number(kind, data)
    if meant.is_finite() and not meant.is_zero() and (math.isinf(stored) or stored == 0):
        raise OverflowError
    return data
