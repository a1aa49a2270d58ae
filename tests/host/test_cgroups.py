"""The v2 files, which a host that runs v1 cannot offer for real."""

import pytest

from ckpttui.host import cgroups, procfs
from ckpttui.support.text import GIB, MIB


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(procfs, "ROOT", str(tmp_path))
        monkeypatch.setattr(cgroups, "MOUNTS", tmp_path / "mounts")

    return write


def test_every_v2_limit_above_a_process_counts_and_page_cache_is_room(tmp_path, lay_out):
    files = {
        "7/cgroup": "0::/pods/pod1/job\n",
        "mounts": f"35 24 0:30 /pods {tmp_path}/fs rw shared:9 - cgroup2 cgroup2 rw\n",
        "fs/memory.max": f"{1000 * MIB}\n",
        "fs/memory.current": f"{900 * MIB}\n",
        "fs/memory.stat": f"inactive_file {200 * MIB}\nactive_file {50 * MIB}\n",
        "fs/pod1/cpu.max": "250000 100000\n",
        "fs/pod1/job/cpu.max": "max 100000\n",
        "fs/pod1/job/memory.max": "max\n",
        "fs/pod1/job/memory.high": f"{700 * MIB}\n",
        "fs/pod1/job/memory.current": f"{100 * MIB}\n",
    }
    lay_out(files)
    rooms = {
        each.name.removeprefix(f"{tmp_path}/fs/"): (each.room_bytes / MIB + 64, each.soft)
        for each in cgroups.memory_limits(7)
    }
    assert rooms == {"pod1/job/memory.high": (600, True), "memory.max": (350, False)}
    assert cgroups.cpu_quota(7) == 2.5
    assert not cgroups.is_frozen(7)


@pytest.mark.parametrize(
    ("path", "mount_root", "top_is_the_root", "rooms", "hidden"),
    [
        ("/job", "/", True, [900], False),
        ("/job", "/", False, [900], True),  # in our own namespace, below unseen parents
        ("/../job", "/", False, [], True),  # outside our namespace
        ("/../job", "/..", True, [900], False),  # outside, but the host's files are mounted
    ],
)
def test_a_cgroup_namespace_never_hides_a_limit_in_silence(
    tmp_path, lay_out, path, mount_root, top_is_the_root, rooms, hidden
):
    lay_out(
        {
            "7/cgroup": f"0::{path}\n",
            "mounts": f"35 24 0:30 {mount_root} {tmp_path}/fs rw - cgroup2 cgroup2 rw\n",
            "fs/cgroup.procs" if top_is_the_root else "fs/cgroup.type": "",
            "fs/job/memory.max": f"{1000 * MIB}\n",
            "fs/job/memory.current": f"{100 * MIB}\n",
        }
    )
    assert [limit.room_bytes / MIB + 64 for limit in cgroups.memory_limits(7)] == rooms
    assert cgroups.hides_limits(7) == hidden


@pytest.mark.parametrize("path", ["/../../pod2/job", "/../../../burstable/pod2/job"])
def test_a_container_finds_its_neighbours_limit_in_the_hosts_cgroups(tmp_path, lay_out, path):
    """Its own is /pods/burstable/pod1/sharer, and the neighbour has a namesake elsewhere."""
    files = {
        "7/cgroup": f"0::{path}\n",
        "mounts": f"35 24 0:30 /../../../.. {tmp_path}/fs ro - cgroup2 cgroup2 rw\n",
    }
    for place, pid, limit in (("other", 77, 500), ("pods", 7, 1000), ("zzz", 8, 700)):
        folder = f"fs/{place}/burstable/pod2/job"
        files[f"{folder}/cgroup.procs"] = f"{pid}\n"
        files[f"{folder}/memory.max"] = f"{limit * MIB}\n"
        files[f"{folder}/memory.current"] = f"{100 * MIB}\n"
    lay_out(files)
    assert [limit.room_bytes / MIB + 64 for limit in cgroups.memory_limits(7)] == [900]
    assert not cgroups.hides_limits(7)


def test_an_image_leaves_a_reserve_under_a_limit():
    reserves = [cgroups.reserve_under(limit) for limit in (256 * MIB, 10 * GIB, 512 * GIB)]
    assert reserves == [64 * MIB, 512 * MIB, GIB]
