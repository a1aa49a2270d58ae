"""The signs for what a process did, in the timeline and in the main screen's plot."""

from collections.abc import Iterable
from itertools import groupby

from rich.text import Text

from ckpttui.model.journal import Spent
from ckpttui.settings.themes import Palette
from ckpttui.tui import paint

AWAKE, PARTLY_AWAKE, WAITING, BRIEFLY_WAITING, AWAY = paint.METER, "▃", "▒", "░", "·"
IN_THE_WAY = "✗"


def sign(spent: Spent, seconds: float) -> str:
    """For a column of so many seconds. No wait is too short to show."""
    if spent.waiting:
        return WAITING if spent.waiting >= seconds / 4 else BRIEFLY_WAITING
    if spent.awake:
        return AWAKE if spent.awake >= spent.away else PARTLY_AWAKE
    return AWAY if spent.away else " "


def coloured(signs: Iterable[str], palette: Palette, background: str = "") -> Text:
    colours = {
        **dict.fromkeys((AWAKE, PARTLY_AWAKE), palette.running),
        **dict.fromkeys((WAITING, BRIEFLY_WAITING), palette.locked),
        IN_THE_WAY: palette.danger,
    }
    runs = groupby(signs, lambda each: colours.get(each, palette.muted))
    return paint.line(*(("".join(run), f"{colour} {background}") for colour, run in runs))
