"""Formats and parses units, and makes other programs' strings safe for a terminal."""

import functools
import re
import unicodedata

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
UNKNOWN = "?"

_LOOKALIKES = dict(
    zip(
        "◔≤◌─━┄│┃●◆○◐✗✓▸•·░▒→←↑↓▲▼…≥°▁▂▃▄▅▆▇▔▎▊",
        "p<w---||*=o~x+>*.:=><^v^v~>o__--==#-||",
        strict=True,
    )
)
_SECONDS_IN = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_UNIT_NAMES = r"ms|s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?|rs?)?|d(?:ays?)?"
_AMOUNT_OF_TIME = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+) ?({_UNIT_NAMES})\b"


def printable(text: str) -> str:
    """Replace whatever a terminal would act on: escapes, newlines, bidi marks, surrogates."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else "\ufffd" for char in text)


def ascii_only(text: str) -> str:
    """Replaces each character with similar ASCII of the same width."""
    return text if text.isascii() else "".join(map(_nearest_ascii, text))


@functools.cache
def _nearest_ascii(char: str) -> str:
    if char.isascii():
        return char
    if char in _LOOKALIKES:
        return _LOOKALIKES[char]
    if "\u2500" <= char <= "\u259f":  # box drawing, then blocks
        return "+" if char < "\u2580" else "#"
    wide = unicodedata.east_asian_width(char) in "WF"
    return "" if unicodedata.combining(char) else "??" if wide else "?"


def size(count: float | None) -> str:
    if count is None:
        return UNKNOWN
    if count >= 1023.5 * MIB:
        return f"{count / GIB:.1f} GiB"
    if count >= 1023.5 * KIB:
        return f"{count / MIB:.0f} MiB"
    return f"{count / KIB:.0f} KiB" if count else "0"


def rate(bytes_per_second: float) -> str:
    gib = bytes_per_second / GIB
    return f"{gib:.2f} GiB/s" if gib < 1 else f"{gib:.1f} GiB/s"


def duration(seconds: float) -> str:
    if seconds < 0.001:
        return "<1 ms"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 100:
        return f"{seconds:.1f} s"
    return age(seconds)


def age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def written_duration(seconds: float) -> str:
    """As one would type it, such as 10m or 0.25s. `parse_duration` reads it back."""
    unit = next((x for x in "dhm" if seconds and seconds % _SECONDS_IN[x] == 0), "s")
    return f"{seconds / _SECONDS_IN[unit]:f}".rstrip("0").rstrip(".") + unit


def ongoing(verb: str) -> str:
    return verb.removesuffix("e") + "ing"


def figure(count: int | None) -> str:
    return UNKNOWN if count is None else str(count)


def counted(count: int, noun: str) -> str:
    """Such as "1 wake" or "2 processes"."""
    return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def parse_duration(text: str) -> float:
    """Seconds in `10`, `500ms`, `2m`, `2d`, `5 min` or `1h30m`."""
    spaced = re.sub(r"(?<=[a-z])(?=[0-9])", " ", " ".join(text.lower().split()))
    if spaced[-1:] in "0123456789." and " " not in spaced:
        spaced += "s"
    if not re.fullmatch(rf"(?:{_AMOUNT_OF_TIME} ?)+", spaced):
        raise ValueError(f"{text!r} is not a duration; write it like 500ms, 10s, 5m, 1h30m or 2d")
    parts = re.findall(_AMOUNT_OF_TIME, spaced)
    return sum(
        float(count) * _SECONDS_IN[unit if unit == "ms" else unit[0]] for count, unit in parts
    )


def parse_device_map(text: str) -> tuple[tuple[str, str], ...]:
    pairs = [tuple(side.strip() for side in pair.split("=")) for pair in text.split(",")]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise ValueError(f"{text!r} is not a device map; write it like 0=1 or GPU-a1b2=GPU-c3d4")
    return tuple((old, new) for old, new in pairs)


def parse_size(text: str) -> int:
    """Bytes in `8`, `8GiB`, `8Gi` or `512M`. A bare number is GiB."""
    match = re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]*)?)\s*(?:([mg])i?b?)?\s*", text.lower())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 8GiB or 512MiB")
    return int(float(match[1]) * (MIB if match[2] == "m" else GIB))
