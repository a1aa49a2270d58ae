"""Points in time as people type and read them, in the local time zone."""

import re
import time
from contextlib import suppress
from datetime import date, datetime, timedelta

from ckpttui.support.text import parse_duration

EXAMPLES = "7d, 15:00, 'yesterday 15:00', 2026-12-31 or '2026-12-31 15:00'"
_DAYS_AGO = {"today": 0, "yesterday": 1}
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


def parse_moment(text: str, now: float | None = None, after: float | None = None) -> float:
    """Seconds since the epoch. A duration means that long ago, and a day means its start.

    A time of day alone means when it last was, or the next if that would not be `after` this.
    """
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
    clock = f"T{found['hour'] or 0:0>2}{found['minutes'] or ':00'}{zone}"

    def on(day: object) -> float:
        moment = datetime.fromisoformat(f"{day}{clock}")
        return max(0.0, moment.timestamp() + float(found["fraction"] or 0))

    today = date.fromtimestamp(now)
    try:
        if day:
            return on(today - timedelta(_DAYS_AGO[day]) if day in _DAYS_AGO else day)
        near = [on(today + timedelta(days)) for days in range(-2, 3)]  # a zone can shift the date
        last, coming = max(x for x in near if x <= now), min(x for x in near if x > now)
        return coming if after is not None and last <= after else last
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{text!r} is not a time: {error}") from None


def local(at: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(form, time.localtime(at))


def stamp(at: float, now: float) -> str:
    """The time of day, after its date unless that is today."""
    is_today = date.fromtimestamp(at) == date.fromtimestamp(now)
    return local(at, "%H:%M:%S" if is_today else "%b %d %H:%M:%S")
