"""What a sharer's settings name that this host lacks. Any of it can vanish between two starts."""

import shutil
from collections.abc import Iterator

from ckpttui.control.checks import directory
from ckpttui.errors import BadSelection, BadSettings, CkpttuiError
from ckpttui.model import Selection, Snapshot
from ckpttui.monitor.selecting import check_names
from ckpttui.settings.config import Config, ShareConfig
from ckpttui.share.unmatchable import unmatchable_rules


def errors(selection: Selection, share: ShareConfig, snapshot: Snapshot) -> Iterator[CkpttuiError]:
    """These keep a sharer from starting, unless sleepers depend on it."""
    for hook in filter(None, (share.before_freeze, share.after_thaw, share.on_wait)):
        if not shutil.which(hook[0]):
            yield BadSettings(f"There is no program {hook[0]!r} to run. Give its full path")
    try:
        check_names(selection, snapshot)
    except BadSelection as error:
        yield error


def warnings(selection: Selection, config: Config, snapshot: Snapshot) -> Iterator[str]:
    """These never keep a sharer from starting, since the rest of its settings work."""
    for number, rule in enumerate(config.share.rules, start=1):
        users = [Selection(user=(each,)) for each in rule.user]
        groups = [Selection(group=(each,)) for each in rule.group]
        for one_name in users + groups + [Selection(gpu=(each,)) for each in rule.gpu]:
            try:
                check_names(one_name, snapshot)
            except BadSelection as error:
                yield f"In rule {number} of the config: {error}"
    for number, why in unmatchable_rules(config.share, selection):
        yield f"Rule {number} of the config can never match: {why}"
    if config.spill_directory and (refusal := directory.refusal(config.spill_directory)):
        yield f"No image can go to the config's spill_directory. {refusal.text}"
