"""What a pod's annotations ask for, held within the admin's bounds. Pure."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ckpttui.model import Override, Process, Terms
from ckpttui.model.terms import Key
from ckpttui.settings.config import AnnotationBounds, memory_cap, whole_number
from ckpttui.support.text import parse_duration

_PARSERS: dict[Key, Callable[[str], float | None]] = {
    "priority": whole_number,
    "idle": lambda time: parse_duration(time) or None,  # however long, it is held to its bound
    "max_memory": memory_cap,
}


def asked_by_pod(process: Process, by_rules: Terms, bounds: AnnotationBounds) -> Iterator[Override]:
    """A value that the process's rule sets takes the place of the upper bound.

    A value that cannot be read is left out. The chart's admission policy refuses those.
    """
    given = {name.replace("-", "_"): value for name, value in process.annotations or ()}
    highest = {"priority": bounds.max_priority, "idle": bounds.max_idle}
    for key, parse in _PARSERS.items():
        with suppress(KeyError, ValueError):
            if (asked := parse(given[key])) is None:
                continue
            most = by_rules.value(key) if by_rules.origin(key) else highest.get(key)
            value = max(asked, bounds.min_idle) if key == "idle" else asked
            allowed: Any = value if most is None else min(value, most)
            source = "the pod's annotation" + ("" if allowed == asked else ", held to its bound")
            yield Override(source, **{key: allowed})
