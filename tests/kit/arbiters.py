"""Steps an arbiter through made-up snapshots."""

import samples
from msgspec.structs import replace

from ckpttui.arbiter.events import CheckThaw, Done, Observed
from ckpttui.arbiter.states import Arbiter
from ckpttui.arbiter.step import step
from ckpttui.model import ProcessId, State, WakeRule
from ckpttui.model.demand import Demand, RoomRequest
from ckpttui.settings.config import ShareConfig
from ckpttui.share.terms import terms_of
from ckpttui.support.text import GIB

GPU, SHARER = samples.gpu().uuid, ProcessId(99, 1)
RULE = WakeRule(on_work=True, owner=SHARER, shared=True)


def running(pid, gib=1, **facts):
    return samples.process(pid, gib=gib, **{"guarded": True, "seconds_since_work": 0} | facts)


def frozen(pid, gib=1, **facts):
    return samples.process(pid, State.CHECKPOINTED, gib, **{"wake": RULE} | facts)


def parked(pid, gib, **facts):
    return samples.parkable(pid, gib, gib - 0.5, **{"wake": RULE, "seconds_since_work": 1} | facts)


def asking(process, gib, at=0, granted=None):
    request = RoomRequest(1, GPU, gib and int(gib * GIB), 1, at - 0.001, at - 0.001, granted)
    return samples.changed(process, demand=Demand(request, figures_asked=1), waiting=True)


def stopped(process):
    return replace(process, service=replace(process.service, stopped=True))


def filler(*processes, leaving):
    """An unshared process that takes all but so many bytes of what these leave free."""
    count = 80 * GIB - sum(x.gpu_bytes or 0 for x in processes) - leaving
    return samples.process(50, gib=count / GIB, command="hog")


class Stepper:
    def __init__(self, **config):
        self.config, self.state = ShareConfig(**config), Arbiter(SHARER)

    def observe(self, *members, at=0, others=(), **host):
        return self.show(samples.snapshot(*members, *others, uptime=at, **host), members)

    def show(self, snapshot, members):
        terms = {x.id: (x, terms_of([x], self.config, snapshot)) for x in members}
        return self.tell(Observed(snapshot, terms, self.config, began_at=snapshot.uptime))

    def settle(self, *members, at=0, **options):
        """Two steps, with every check passing: the first may only check, or promise room."""
        effects = self.observe(*members, at=at, **options)
        for check in only(CheckThaw, effects):
            self.tell(Done(check, at))
        return effects + self.observe(*members, at=at, **options)

    def tell(self, event):
        self.state, effects = step(self.state, event)
        return effects

    def __getitem__(self, pid):
        return next(each for key, each in self.state.members.items() if key.pid == pid)


def only(kind, effects):
    return [each for each in effects if isinstance(each, kind)]
