"""What the config's rules and the overrides say of one process. Pure."""

from collections.abc import Iterator, Sequence

from msgspec import UNSET
from msgspec.structs import replace

from ckpttui.model import Override, Process, Snapshot, Terms
from ckpttui.model.resolution import meets
from ckpttui.model.terms import Key, Origin, Value
from ckpttui.settings.config import ShareConfig, ShareRule
from ckpttui.share.annotations import asked_by_pod


def terms_of(
    past_names: Sequence[Process], config: ShareConfig, snapshot: Snapshot, sharer_uid: int = 0
) -> Terms:
    """`past_names` is one process, with each command line that it is known by.

    The general settings come first, then its rule, and then each override in turn. Root and the
    user who runs the sharer may choose any value. The process's owner may only give way.
    """
    terms = without_owner = by_rules = _by_rules(past_names, config, snapshot)
    for override in _overrides_of(past_names[0], terms, config) if past_names else ():
        for key, value in override.values.items():
            until = override.until
            if override.author in (0, sharer_uid):
                without_owner = _with(without_owner, key, value, override)
            elif without_owner.takes_more(key, value):
                continue
            elif by_rules.takes_more(key, value) and (granted := without_owner.origin(key)):
                # It is more than the rules give, so it ends with the override that allows it.
                until = min(filter(None, (until, granted.until)), default=None)
            terms = _with(terms, key, value, replace(override, until=until))
    return terms if terms == without_owner else replace(terms, without_owner=without_owner)


def override_of(rule: ShareRule, number: int) -> Override:
    """The values that a rule changes, apart from the turn."""
    return Override(
        f"rule {number}",
        rule.exempt or UNSET,
        rule.priority or UNSET,
        rule.idle or UNSET,
        rule.max_memory or UNSET,
    )


def _overrides_of(process: Process, by_rules: Terms, config: ShareConfig) -> Iterator[Override]:
    """A later one goes over an earlier one."""
    if process.annotations:
        yield from asked_by_pod(process, by_rules, config.annotations)
    yield from process.overrides


def _by_rules(past_names: Sequence[Process], config: ShareConfig, snapshot: Snapshot) -> Terms:
    """The first rule that matches counts. So does one that exempts, if it cannot be ruled out."""
    terms = Terms(config.idle, config.turn, config.quiet)
    for number, rule in enumerate(config.rules, start=1):
        answers = [meets(rule.selection_under(config, x.retitled), x, snapshot) for x in past_names]
        if True in answers:
            override = override_of(rule, number)
            for key, value in override.values.items():
                terms = _with(terms, key, value, override)
            exemption = f"rule {number} exempts it" if rule.exempt else None
            return replace(terms, turn=rule.turn or config.turn, exemption=exemption, rule=number)
        if rule.exempt and False not in answers:
            doubt = f"rule {number} may exempt it, since {answers[0]}"
            origin = Origin("exempt", f"rule {number}, which may match")
            return replace(terms, exemption=doubt, origins=(origin,))
    return terms


def _with(terms: Terms, key: Key, value: Value, override: Override) -> Terms:
    origin = Origin(key, override.source, override.at, override.until)
    terms = replace(terms, origins=(*(x for x in terms.origins if x.key != key), origin))
    if key == "exempt":
        return replace(terms, exemption=f"it is exempt ({override.source})" if value else None)
    return replace(terms, **{key: value})
