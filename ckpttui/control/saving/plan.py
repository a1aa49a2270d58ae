"""Plans a save or a load. Unlike other planning, this also reads /proc and the directory."""

import os
import tarfile

from msgspec.structs import replace

from ckpttui.control.checks import refuse
from ckpttui.control.plan import override
from ckpttui.control.saving.load_plan import plan_load
from ckpttui.control.saving.save_plan import plan_save
from ckpttui.errors import BadFile
from ckpttui.model import Goal, Snapshot
from ckpttui.model.events import Check, Plan, Request, Verdict
from ckpttui.saved import criu


def plan_save_or_load(request: Request, snapshot: Snapshot) -> Plan:
    """Returns the plan. For a save, `snapshot` must cover the pid and its descendants."""
    assert request.saved_in, "a save or a load names its directory"
    plan = Plan((), (), ())
    if snapshot.cannot_save:
        found = [refuse("host", snapshot.cannot_save, None)]
    elif os.geteuid() != 0:
        found = [refuse("criu", f"CRIU needs root for a {request.goal}", "Run it with sudo")]
    else:
        found = [_criu_check()]
        try:
            make = plan_save if request.goal is Goal.SAVE else plan_load
            plan = make(request, request.saved_in, snapshot)
        except BadFile as error:
            found.append(refuse("directory", str(error), None))
        except (OSError, tarfile.TarError) as error:
            cause = getattr(error, "strerror", None) or error
            unusable = f"Cannot {request.goal} with {request.saved_in}: {cause}"
            found.append(refuse("directory", unusable, "Check the directory's name"))
    found = [override(each) if request.force else each for each in (*found, *plan.checks)]
    found.sort(key=lambda check: -list(Verdict).index(check.verdict))
    return replace(plan, checks=tuple(found), simulated=snapshot.simulated)


def _criu_check() -> Check:
    try:
        return Check("criu", Verdict.PASS, f"CRIU {criu.find().version} is installed")
    except criu.Unusable as error:
        return refuse("criu", str(error), criu.HOW_TO_GET)
