"""Takes the names of processes out of a sentence, and puts them back. Pure."""

import re
from collections.abc import Iterable, Mapping

# A number that is neither a GPU's nor an amount.
_PID = re.compile(
    r"(?<![\w.])(?<!GPU )[0-9]{1,10}(?!\w|\.[0-9]| (?:[KMG]iB|m?s|min|h|d|more|times)\b)"
)
_LABEL_START = re.compile(r"(?<=[0-9]) \(")


def without_labels(reason: str, labels: Iterable[str]) -> str:
    """Leaves only the pid of each of these labels, such as "4121 (train.py)"."""
    if not (known := sorted((x for x in labels if x in reason), key=len, reverse=True)):
        return reason
    pattern = rf"(?<![0-9])(?:{'|'.join(map(re.escape, known))})"
    return re.sub(pattern, lambda found: found[0].partition(" ")[0], reason)


def without_names(reason: str, labels: Iterable[str]) -> str:
    """Nothing tells where an unknown label ends, so the reason ends where one begins."""
    return _LABEL_START.split(without_labels(reason, labels), maxsplit=1)[0]


def with_names(reason: str, names: Mapping[int, str]) -> str:
    """Puts those names in place of their pids."""
    return _PID.sub(lambda found: names.get(int(found[0]), found[0]), reason)


def bare_pids(words: str) -> list[int]:
    """The numbers that may be pids, and that no name follows."""
    return [int(x[0]) for x in _PID.finditer(words) if not words.startswith(" (", x.end())]
