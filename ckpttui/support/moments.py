"""Points in time as people type and read them, in the local time zone."""

import re
import time
from contextlib import suppress
from datetime import date, datetime, timedelta

from ckpttui.support.text import parse_duration

EXAMPLES = "7d, 15:00, 'yesterday 15:00', 2026-12-31 or '2026-12-31 15:00'"
_DAYS_AGO = {"": 0, "today": 0, "yesterday": 1}
# As durations, these bare numbers would be most of a year, or decades.
_COMPACT_DATE = re.compile(r"\A(20\d\d)(\d\d)(\d\d)\Z", re.ASCII)
_SINCE_EPOCH = re.compile(r"(?:@|(?=\d{10}))(\d{1,10}(?:\.\d+)?)", re.ASCII)
_TOO_LONG_A_NUMBER = re.compile(r"[0-9]{11}[0-9.]*")  # such as milliseconds since the epoch
_MOMENT = re.compile(
    r"(?P<day>today|yesterday|\d{4}-\d\d-\d\d|)[ t]?"
    r"(?:(?P<hour>\d\d?)(?P<minutes>:\d\d(?::\d\d)?)(?P<fraction>\.\d+)?"
    r" ?(?:(?P<utc>z|utc)|(?P<zone>[+-]\d\d)(?::?(?P<zone_minutes>\d\d))?)?)?",
    re.ASCII,
)


def parse_moment(text: str, now: float | None = None) -> float:
    """Seconds since the epoch. A duration means that long ago, and a day means its start."""
    now, words = now or time.time(), " ".join(text.lower().split())
    if words == "now":
        return now
    if found := _SINCE_EPOCH.fullmatch(words):
        return float(found[1])
    words = _COMPACT_DATE.sub(r"\1-\2-\3", words)
    if not _TOO_LONG_A_NUMBER.fullmatch(words):
        with suppress(ValueError):
            return max(0.0, now - parse_duration(words.removesuffix(" ago")))
    if not (words and (found := _MOMENT.fullmatch(words))):
        raise ValueError(f"{text!r} is not a time; write it like {EXAMPLES}")
    day, offset = found["day"], "+00" if found["utc"] else found["zone"]
    zone = f"{offset}:{found['zone_minutes'] or '00'}" if offset else ""
    if day in _DAYS_AGO:
        day = str(date.fromtimestamp(now) - timedelta(_DAYS_AGO[day]))
    try:
        moment = f"{day}T{found['hour'] or 0:0>2}{found['minutes'] or ':00'}{zone}"
        return max(0.0, datetime.fromisoformat(moment).timestamp() + float(found["fraction"] or 0))
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{text!r} is not a time: {error}") from None


def local(at: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(form, time.localtime(at))


def stamp(at: float, now: float) -> str:
    """The time of day, after its date unless that is today."""
    is_today = date.fromtimestamp(at) == date.fromtimestamp(now)
    return local(at, "%H:%M:%S" if is_today else "%b %d %H:%M:%S")
