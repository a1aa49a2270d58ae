"""Finds the rules that no process can reach, whatever runs on the host. Pure."""

import re
from collections.abc import Callable, Iterator

from ckpttui.model import Selection
from ckpttui.settings.config import ShareConfig

_PATTERN_SYNTAX = re.compile(r"[\\.^$*+?{}\[\]|()]")


def unmatchable_rules(config: ShareConfig, shared: Selection) -> Iterator[tuple[int, str]]:
    """Yields the number of each such rule, and the reason. It names only those that are certain."""
    # What each rule asks of an ordinary process, and of one that has overwritten its command line.
    asked = [[rule.selection_under(config, x) for x in (False, True)] for rule in config.rules]
    for number, own in enumerate(asked, start=1):
        earlier = enumerate(asked[: number - 1], start=1)
        if first := next((n for n, other in earlier if all(map(_covers, other, own))), None):
            hidden = f"rule {first} comes first and matches all that it would"
            yield number, f"{hidden}. Put it before that one, or merge the two"
        elif why := _contradiction(own[0], shared):
            yield number, why


def _contradiction(rule: Selection, shared: Selection) -> str | None:
    if rule.job and not any(job == "*" or job.isdecimal() for job in rule.job):
        return f'{rule.job[0]!r} is not a job. Write the number that Slurm gave it, or "*"'
    if rule.match and _within(rule.match, rule.exclude, _finds_as_much):
        return "its exclude leaves out all that its match finds. Narrow the exclude"
    # A rule that looks at launchers is caught by an exclude only if that looks at them too.
    looks_as_far = shared.tree or not rule.tree
    if rule.match and looks_as_far and _within(rule.match, shared.exclude, _finds_as_much):
        return "all that it matches is excluded from sharing. Narrow that exclude"
    if shared.tree:
        return None  # a descendant is shared whoever it belongs to
    for name in ("user", "job"):
        ours, theirs = getattr(rule, name), getattr(shared, name)
        both = (*ours, *theirs)
        # A name and a uid may mean the same user.
        comparable = "*" not in both and len({each.isdecimal() for each in both}) == 1
        if ours and theirs and comparable and set(ours).isdisjoint(theirs):
            return f"only the processes of {name} {' or '.join(theirs)} are shared. Add its {name}"
    return None


def _covers(wide: Selection, narrow: Selection) -> bool:
    """Whether every process that meets `narrow` also meets `wide`."""
    if (wide.match and narrow.tree > wide.tree) or (wide.exclude and wide.tree > narrow.tree):
        return False
    comparisons: dict[str, Callable[[str, str], bool]] = {
        "match": _finds_as_much,
        "title": _finds_as_much,
        "user": str.__eq__,
        "group": str.__eq__,
        "gpu": str.__eq__,
        "container": str.__eq__,
        "pod": lambda pod, other: pod in ("*", other),
        "job": lambda job, other: job in ("*", other),
    }
    for name, includes in comparisons.items():
        allowed, asked = getattr(wide, name), getattr(narrow, name)
        if allowed and not (asked and _within(asked, allowed, includes)):
            return False
    return _within(wide.exclude, narrow.exclude, _finds_as_much)


def _within(
    values: tuple[str, ...], others: tuple[str, ...], includes: Callable[[str, str], bool]
) -> bool:
    return all(any(includes(other, value) for other in others) for value in values)


def _finds_as_much(pattern: str, other: str) -> bool:
    """Whether the pattern is certain to be found wherever the other one is."""
    return pattern in (other, ".*") or (pattern in other and not _PATTERN_SYNTAX.search(other))
