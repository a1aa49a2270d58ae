"""Which processes are this sharer's, and the roster that tells the host of them."""

import os
from collections.abc import Callable

from msgspec.structs import replace

from ckpttui.errors import Refused, how_to_get_permission
from ckpttui.host import procfs
from ckpttui.model import (
    Process,
    ProcessId,
    Reservation,
    Selection,
    Sharing,
    Snapshot,
    State,
    Terms,
    resolve,
)
from ckpttui.model.resolution import meets
from ckpttui.model.sharers import SharerSettings
from ckpttui.model.terms import Origin, describe_terms
from ckpttui.model.usage import UserUsage
from ckpttui.records import overrides, rosters
from ckpttui.records.rosters import Roster
from ckpttui.records.store import Store, new_name, remove
from ckpttui.share.member import Member
from ckpttui.share.settings import Settings
from ckpttui.share.terms import terms_of


class Membership:
    """A process stays a member for life, since it may overwrite what it was selected by."""

    def __init__(self, settings: Settings, store: Store, log_line: Callable[[str], None]) -> None:
        self.members: dict[ProcessId, Member] = {}
        self._selection, self._config = settings.selection, settings.config.share
        self._store, self._log = store, log_line
        self._own_id, self._file_name = procfs.identify(os.getpid()), new_name(Roster)
        self.inherited: dict[ProcessId, Sharing] = {}
        self._inherited_members: set[ProcessId] = set()
        self._outdated_rosters: list[str] = []
        self.summary: SharerSettings | None = None  # for the roster
        self._published: Roster | None = None
        self._said: set[str] = set()
        self._named: set[ProcessId] = set()
        self._left_out: set[ProcessId] = set()
        if error := settings.rejection:
            log_line(f"Keeping the last sharer's settings, since its sleepers are waiting. {error}")
        self._log_warnings(settings)

    def open(self, snapshot: Snapshot) -> None:
        """Raises `Refused` if another sharer has the same selectors, or any of the processes."""
        advice = "Stop that one first, or select other processes"
        for entry in self._store.read_all(Roster):
            roster, ours = entry.content, entry.author == os.geteuid()
            same = roster.selection == self._selection
            if procfs.may_be_alive(roster.sharer):
                if same and (ours or entry.author == 0):
                    raise Refused(f"Process {roster.sharer.pid} is sharing these already. {advice}")
            elif ours:
                self.inherited.update(roster.members)
                self._inherited_members.update(each for each, _ in roster.members if same)
                if same or not any(procfs.may_be_alive(each) for each, _ in roster.members):
                    self._outdated_rosters.append(entry.path)
        rivals = self._rivals()
        for process in resolve(self._selection, snapshot, os.getpid()).selected:
            if process.sharing and process.sharing.sharer in rivals:
                raise Refused(f"Another `ckpttui share` has {process.label}. {advice}")

    def update(self, snapshot: Snapshot, losses: dict[ProcessId, str]) -> None:
        """Admits the newly selected and drops those that have gone. `losses` says how they went."""
        found, rivals = resolve(self._selection, snapshot, os.getpid()), self._rivals()
        present = {each.id: each for each in snapshot.processes}
        inherited = (present[each] for each in self._inherited_members & present.keys())
        for process in (*found.selected, *inherited):
            if process.id not in self.members and self._is_still_the_one_named(process):
                self._admit(process, snapshot, rivals)
        for process in self._yet_to_choose_a_gpu(snapshot):
            if process.id not in self.members and self._admit(process, snapshot, rivals):
                self.members[process.id].is_provisional = True
        for process, reason in found.undecided:
            if process.id not in self.members:
                self.log_once(f"{process.label} is left out: {reason}")
        unread = {failure.pid for failure in snapshot.read_failures}
        for identity, member in list(self.members.items()):
            label, sharing = member.process.label, identity in present and present[identity].sharing
            if sharing and rivals.get(sharing.sharer):
                self._drop(identity, f"No longer sharing {label}: another sharer has it")
            elif identity in present:
                member.process = present[identity]
            elif unread & {None, identity.pid} and procfs.is_alive(identity):
                member.process = replace(member.process, state=None, problem="it cannot be seen")
            else:
                self._drop(
                    identity, losses.get(identity, f"No longer sharing {label}: it has ended")
                )

    def review(self, snapshot: Snapshot, away: set[ProcessId]) -> None:
        """Applies the rules and overrides, and drops those that have turned out not to be selected.

        Those that the arbiter still knows as `away` stay for now.
        """
        for identity, member in list(self.members.items()):
            process, past_names = member.process, member.past_names
            earlier, member.terms = member.terms, self._terms_of(past_names, snapshot)
            if earlier != member.terms and _overrides_in(earlier) != _overrides_in(member.terms):
                terms = "; ".join(describe_terms(member.terms, snapshot.uptime or 0))
                self._log(f"{process.label} now has these terms: {terms}")
            if member.is_provisional and past_names[0].gpu_uuids:
                member.is_provisional = False
                on_our_gpus = meets(Selection(gpu=self._selection.gpu), past_names[0], snapshot)
                member.is_deselected = on_our_gpus is False
            at_rest = process.state is State.RUNNING and not process.ledger.in_transition
            if member.is_deselected and at_rest and identity not in away:
                self._drop(identity, f"No longer sharing {process.label}: it is not selected")
                self._left_out.add(identity)

    def change_settings(self, settings: Settings, snapshot: Snapshot) -> None:
        self._config = settings.config.share
        self._log_warnings(settings)
        if settings.selection == self._selection:
            return
        self._selection, self._inherited_members, self._left_out = settings.selection, set(), set()
        first = [each.past_names[-1] for each in self.members.values()]
        others = [each for each in snapshot.processes if each.id not in self.members]
        found = resolve(
            self._selection, replace(snapshot, processes=(*first, *others)), os.getpid()
        )
        kept = {*found.pids, *resolve(self._selection, snapshot, os.getpid()).pids}
        for member in self.members.values():
            member.is_deselected = member.process.pid not in kept

    def unwanted(self, snapshot: Snapshot) -> list[Process]:
        """Those that wait to be taken by a sharer, and that none will take."""
        waiting = [
            each
            for each in snapshot.processes
            if each.helper.demand and each.helper.demand.awaits_sharer
            if each.id not in self.members
        ]
        live = rosters.live(self._store) if waiting else ()
        for entry in (each for each in live if each.content.sharer != self._own_id):
            pids = resolve(_on_any_gpu(entry.content.selection), snapshot, os.getpid()).pids
            waiting = [x for x in waiting if x.pid not in pids or entry.author not in (0, x.uid)]
        return waiting

    def publish(
        self,
        sharings: list[tuple[ProcessId, Sharing]],
        reservations: tuple[Reservation, ...],
        usage: tuple[UserUsage, ...],
    ) -> None:
        """Raises `OSError`."""
        terms = {identity: each.terms_in_force for identity, each in self.members.items()}
        roster = Roster(
            sharer=self._own_id,
            selection=self._selection,
            members=[(k, replace(x, terms=terms.get(k))) for k, x in sharings],
            settings=self.summary,
            reservations=reservations,
            usage=usage,
        )
        if roster != self._published or not (self._store.directory / self._file_name).exists():
            self._store.write(self._file_name, roster)
            self._published = roster
        while self._outdated_rosters:
            remove(self._outdated_rosters.pop())

    def log_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._log(line)

    def _terms_of(self, past_names: list[Process], snapshot: Snapshot) -> Terms:
        return terms_of(past_names, self._config, snapshot, os.geteuid())

    def _log_warnings(self, settings: Settings) -> None:
        for warning in settings.warnings:
            self._log(f"warning: {warning}")

    def _rivals(self) -> dict[ProcessId, bool]:
        """The sharers whose processes we leave alone, and whether each may take one of ours.

        Root's sharer leaves none to a user's, or anybody could keep a process out of it.
        """
        ours = rosters.precedence(os.geteuid(), self._own_id)
        return {
            entry.content.sharer: rosters.precedence(entry.author, entry.content.sharer) < ours
            for entry in rosters.live(self._store)
            if entry.content.sharer != self._own_id and (entry.author == 0 or os.geteuid() != 0)
        }

    def _is_still_the_one_named(self, process: Process) -> bool:
        """A pid on the command line means the process that had it first."""
        if process.pid in self._selection.pids:
            if any(each.pid == process.pid and each != process.id for each in self._named):
                return False
            self._named.add(process.id)
        return True

    def _yet_to_choose_a_gpu(self, snapshot: Snapshot) -> list[Process]:
        """They are guarded all the same, since it would be too late once they have a context."""
        self._left_out &= {each.id for each in snapshot.processes}
        if not self._selection.gpu:
            return []
        found = resolve(_on_any_gpu(self._selection), snapshot, os.getpid()).selected
        starting = (each for each in found if each.state is State.RUNNING and each.shares == ())
        return [each for each in starting if each.id not in self._left_out]

    def _admit(self, process: Process, snapshot: Snapshot, rivals: dict[ProcessId, bool]) -> bool:
        if process.sharing and process.sharing.sharer in rivals:
            self.log_once(f"Leaving {process.label} alone: another sharer has it")
            return False
        if process.is_forbidden:
            self.log_once(
                f"Leaving {process.label} alone: no permission. {how_to_get_permission()}"
            )
            return False
        terms = self._terms_of([process], snapshot)
        self.members[process.id] = Member(process, terms, first_seen=process)
        self._log(f"Sharing {process.label}")
        return True

    def _drop(self, identity: ProcessId, line: str) -> None:
        if self.members.pop(identity).process.overrides:
            overrides.remove_ended(self._store)
        self._inherited_members.discard(identity)
        self.inherited.pop(identity, None)
        self._log(line)


def _overrides_in(terms: Terms) -> set[Origin]:
    return {each for each in terms.origins if each.at}


def _on_any_gpu(selection: Selection) -> Selection:
    return replace(selection, gpu=(), all=True) if selection.gpu else selection
