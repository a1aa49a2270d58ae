"""Fits a command line into a few cells, giving up its least useful parts first."""

import functools
import re

from ckpttui.support.text import clip, printable

_SHORTEST_END = 3  # Fewer characters of the end are not worth showing.
_DIRECTORY_OF_PROGRAM = re.compile(r"^[\w.~+@/-]*/(?=\S)")
_PYTHON_AND_ITS_FLAGS = re.compile(r"^python[0-9.]*( -[uBOsEIP]+)*( -m)? (?!-)")
_DIRECTORIES = re.compile(r"(?<![^\s=])/?(?:[\w.~+@-]+/)+(?=[^\s/])")
_NEEDLESS = (_DIRECTORY_OF_PROGRAM, _PYTHON_AND_ITS_FLAGS, _DIRECTORIES)


def one_line(command: str) -> str:
    return printable(" ".join(command.split()))


@functools.lru_cache(maxsize=512)
def short_name(title: str | None, command: str, width: int) -> str:
    """What to call a process in a few cells, such as "exp1.ipynb" or "serve.py llm-a".

    It gives up whole words, and cuts one only if that is the last.
    """
    if title:
        kind, _, name = one_line(title).partition(" ")
        words = [f"{kind} {name}" if name.isdecimal() else name.rpartition("/")[2] or kind]
    else:
        short = one_line(command)
        for needless in _NEEDLESS:
            short = needless.sub("", short)
        words = short.partition(" -")[0].split() or [""]
    while len(words) > 1 and len(" ".join(words)) > width:
        del words[0]
    return clip(" ".join(words), width) if width > 0 else ""


@functools.lru_cache(maxsize=512)
def shorten(command: str, width: int) -> str:
    """Keeps the words before the first option and then the end, where similar jobs differ."""
    short = one_line(command)
    for needless in _NEEDLESS:
        if len(short) > width:
            short = needless.sub("", short)
    if len(short) <= width:
        return short
    start = short.partition(" -" if " -" in short else " ")[0]
    if " " in start and len(start) > width:
        return shorten(start, width)
    end = width - 1 - max(len(start), width // 2)
    if end < _SHORTEST_END:
        return clip(short, width) if width > 0 else ""
    return f"{short[: width - 1 - end]}…{short[-end:]}"
