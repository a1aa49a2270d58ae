"""A host's journal, and made-up events for it."""

from ckpttui.journal.database import Locations
from ckpttui.journal.reader import Reader
from ckpttui.journal.writer import Writer
from ckpttui.model.journal import Event, Kind, Place, Subject

_PLACES = {Kind.SLEEP: Place.AWAY, Kind.WAIT: Place.WAITING, Kind.UNSHARED: Place.UNWATCHED}


class Journal:
    def __init__(self, host):
        self.locations = Locations.on(host)
        self.path = self.locations.own
        self.writer, self.reader = Writer(self.locations), Reader(self.locations)

    def of(self, pid, kind):
        return [each for each in self.reader.events(pids=[pid]) if each.kind is kind]


def subject(pid, user="ana", uid=None, title=None, command="python train.py", gpus=(0,)):
    return Subject(pid, pid, user, uid, title, command, gpus)


def event(at, kind, who, reason="it had to", **facts):
    return Event(at, kind, who, _PLACES.get(kind, Place.AWAKE), reason, **facts)
