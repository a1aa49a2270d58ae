"""Fits a command line into a few cells, giving up its least useful parts first."""

import functools
import re

from ckpttui.support.text import printable

_DIRECTORY_OF_PROGRAM = re.compile(r"^\S*/(?=\S)")
_PYTHON_AND_ITS_FLAGS = re.compile(r"^python[0-9.]*( -[uBOsEIP]+)*( -m)? (?!-)")
_DIRECTORIES = re.compile(r"(?<![^\s=])[~.]*/?(?:[^\s/=:]+/)+(?=[^\s/])")


def one_line(command: str) -> str:
    return printable(" ".join(command.split()))


@functools.lru_cache(maxsize=512)
def shorten(command: str, width: int) -> str:
    """The end stays where there is room for it, as it often tells one job from the next."""
    short = one_line(command)
    for needless in (_DIRECTORY_OF_PROGRAM, _PYTHON_AND_ITS_FLAGS, _DIRECTORIES):
        if len(short) > width:
            short = needless.sub("", short)
    if len(short) <= width:
        return short
    start = max(0, min(width - 1, max(len(short.partition(" ")[0]), width // 2)))
    return f"{short[:start]}…{short[len(short) - (width - 1 - start) :]}"[: max(0, width)]
