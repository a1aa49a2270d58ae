"""Where the shared files go, and which of them count."""

import os

import pytest
import samples
from msgspec.structs import replace

from ckpttui.host import procfs
from ckpttui.model import Goal, Record, Reservation, Selection, Sharing
from ckpttui.records import rosters, store
from ckpttui.records.ledger import Ledger
from ckpttui.records.rosters import Roster
from ckpttui.records.store import Store, default_directories, new_name


@pytest.fixture
def closed_run_lock(tmp_path, monkeypatch):
    """As systemd makes it by default."""
    monkeypatch.delenv("CKPTTUI_LEDGER_DIR")
    for name, mode in (("RUN_LOCK", 0o755), ("SHARED_MEMORY", 0o1777), ("TEMPORARY", 0o1777)):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(mode)
        monkeypatch.setattr(store, name, tmp_path / name)


def test_an_open_run_lock_is_used_as_it_is(closed_run_lock):
    store.RUN_LOCK.chmod(0o1777)
    assert default_directories() == (store.RUN_LOCK,)


def test_root_makes_a_directory_inside_a_closed_one(closed_run_lock):
    own = default_directories()[0]
    assert own == store.RUN_LOCK / "ckpttui" and own.stat().st_mode & 0o7777 == 0o1777


def test_until_then_users_write_to_shared_memory(closed_run_lock):
    (store.RUN_LOCK / "ckpttui").touch()  # it cannot be made, as for a user
    assert default_directories()[0] == store.SHARED_MEMORY


@pytest.mark.parametrize("place", ["SHARED_MEMORY", "TEMPORARY"])
def test_records_in_the_other_places_are_read_and_replaced(closed_run_lock, place):
    us, ledger = procfs.identify(os.getpid()), Ledger(*default_directories())
    Ledger(getattr(store, place)).write(Record(us, 0, "earlier", Goal.FREEZE))
    assert ledger.record_of(us).operator == "earlier"
    ledger.write(Record(us, 0, "later", Goal.THAW))
    assert ledger.record_of(us).operator == "later" and not os.listdir(getattr(store, place))


def test_a_roster_counts_only_if_it_is_sound_live_and_by_root_or_the_owner(tmp_path, root):
    files, us, name = Store(tmp_path), procfs.identify(os.getpid()), new_name(Roster)
    process, kept = samples.process(1, id=us, uid=0), (Reservation(("a",), us),)
    sound = Roster(sharer=us, selection=Selection(), members=[(us, Sharing(us))], reservations=kept)

    def counts():
        live = rosters.live(files)
        assert bool(rosters.reservations(live)) == bool(rosters.sharing_of([process], live))
        return bool(rosters.reservations(live))

    files.write(name, replace(sound, sharer=replace(us, started=1)))
    assert not counts()
    written = files.encode(sound).decode()
    for text in (
        written.replace(f'"version":{Roster.VERSION}', '"version":99'),
        written.replace(files.boot, "x"),
        "{",
    ):
        (tmp_path / name).write_text(text)
        assert not counts()
    files.write(name, sound)
    assert counts()
    os.chown(tmp_path / name, 12345, 12345)
    assert not counts()
