"""What the config's rules say of one process. Pure."""

from collections.abc import Sequence

from ckpttui.arbiter.events import Terms
from ckpttui.model import Process, Snapshot
from ckpttui.model.resolution import meets
from ckpttui.settings.config import ShareConfig


def terms_of(past_names: Sequence[Process], config: ShareConfig, snapshot: Snapshot) -> Terms:
    """`past_names` is one process, with each command line that it is known by.

    The first rule that matches counts. So does one that exempts, if it cannot be ruled out.
    """
    for number, rule in enumerate(config.rules, start=1):
        answers = [meets(rule.selection_under(config, x.retitled), x, snapshot) for x in past_names]
        if True in answers:
            exemption = f"rule {number} exempts it" if rule.exempt else None
            idle, turn = rule.idle or config.idle, rule.turn or config.turn
            priority, cap = rule.priority, rule.max_memory
            return Terms(idle, turn, config.quiet, priority, cap, exemption, number)
        if rule.exempt and False not in answers:
            doubt = f"rule {number} may exempt it, since {answers[0]}"
            return Terms(config.idle, config.turn, config.quiet, exemption=doubt)
    return Terms(config.idle, config.turn, config.quiet)
