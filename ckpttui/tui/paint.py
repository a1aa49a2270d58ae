"""The one way for text to reach a widget.

Textual reads a plain `str` as markup and passes escape sequences through, so widgets, borders
and titles are only ever given what these functions return.
"""

import functools
import textwrap
from collections.abc import Iterable, Sequence

from rich.style import Style
from rich.text import Text

from ckpttui.model import AWAY, Process, State
from ckpttui.settings.themes import Palette
from ckpttui.support.text import printable

METER, EIGHTHS = "▇", " ▁▂▃▄▅▆▇█"
Part = str | tuple[str, str] | Text


def line(*parts: Part) -> Text:
    """Each part is text, or text and its style. Cut off at the edge rather than wrapped."""
    result = Text(no_wrap=True, overflow="ellipsis", end="")
    for part in parts:
        if isinstance(part, Text):
            result.append_text(part)
        elif isinstance(part, str):
            result.append(printable(part))
        else:
            result.append(printable(part[0]), part[1])
    return result


def pieces(text: Text, base: Style) -> list[tuple[str, Style]]:
    """Splits one of these lines, whose spans never overlap. Rich's own way takes twice as long."""
    plain, done, found = text.plain, 0, []
    for start, end, style in text.spans:
        if start > done:
            found.append((plain[done:start], base))
        found.append((plain[start:end], _over(base, style)))
        done = end
    return [*found, (plain[done:], base)] if done < len(plain) else found


@functools.lru_cache(maxsize=512)
def _over(base: Style, style: Style | str) -> Style:
    return base + (Style.parse(style) if isinstance(style, str) else style)


def block(lines: Iterable[Part]) -> Text:
    return Text("\n").join(map(line, lines))


def wrapped(words: str, width: int, style: str = "") -> list[Text]:
    return [line((each, style)) for each in textwrap.wrap(words, max(10, width))]


def fitted(words: str, width: int) -> str:
    """Exactly so many cells wide, also with characters that take two."""
    result = line(words)
    result.truncate(width, overflow="ellipsis", pad=True)
    return result.plain


def bar(fraction: float | None, width: int, colour: str, palette: Palette, sign: str = "█") -> Text:
    filled = round(min(1, max(0, fraction or 0)) * width)
    return line((sign * filled, colour), ("░" * (width - filled), palette.border))


def load_colour(fraction: float | None, palette: Palette) -> str:
    if not fraction:
        return palette.muted
    return (
        palette.running if fraction < 0.6 else palette.locked if fraction < 0.9 else palette.danger
    )


def meter(fraction: float | None, width: int, palette: Palette) -> Text:
    """A bar in its load's colour, which does not merge with one in the line above."""
    return bar(fraction, width, load_colour(fraction, palette), palette, METER)


def area(heights: Sequence[float | None], rows: int) -> list[str]:
    """A line for each row, the top one first. Heights are in rows, and `None` stays blank.

    This is drawn at every refresh, where plotext would cost more than the rest of the screen.
    """
    eighths = [round((height or 0) * 8) for height in heights]
    return [
        "".join([EIGHTHS[0 if each <= low else min(8, each - low)] for each in eighths])
        for low in range(8 * (rows - 1), -1, -8)
    ]


def hints(pairs: Iterable[tuple[str, str]], palette: Palette) -> Text:
    """Keys and what they do."""
    return line(*(line((key, f"bold {palette.accent}"), f" {does}  ") for key, does in pairs))


def simulated_badge(simulated: bool, palette: Palette) -> Part:
    return badge("SIMULATED", palette.locked) if simulated else ""


def badge(word: str, colour: str) -> Text:
    return line((f" {word} ", f"bold reverse {colour}"), " ")


def state_colour(process: Process, palette: Palette) -> str:
    if process.step or (process.service and process.service.busy):
        return palette.locked
    if process.alarm or process.state is State.FAILED:
        return palette.danger
    if process.waiting:
        return palette.locked
    colours = {State.RUNNING: palette.running} | dict.fromkeys(AWAY, palette.frozen)
    return colours.get(process.state, palette.locked) if process.state else palette.muted
