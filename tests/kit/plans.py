"""Plans a request on a made-up snapshot."""

from ckpttui.control.plan import make_plan
from ckpttui.model import Goal
from ckpttui.model.events import Request


def plan(goal, host, *pids, **options):
    return make_plan(Request(Goal(goal), pids or (1,), **options), host)


def moves(*arguments, **options):
    found = plan(*arguments, **options)
    assert not found.refusals
    return " ".join(f"{move.step}{move.pid}" for move in found.moves)
