"""The v2 files, which a host that runs v1 cannot offer for real."""

from ckpttui.host import cgroups, procfs


def test_every_v2_limit_above_a_process_counts_and_page_cache_is_room(tmp_path, monkeypatch):
    files = {
        "7/cgroup": "0::/pods/pod1/job\n",
        "mounts": f"35 24 0:30 /pods {tmp_path}/fs rw shared:9 - cgroup2 cgroup2 rw\n",
        "fs/memory.max": "1000\n",
        "fs/memory.current": "900\n",
        "fs/memory.stat": "anon 600\ninactive_file 200\nactive_file 50\n",
        "fs/pod1/cpu.max": "250000 100000\n",
        "fs/pod1/job/cpu.max": "max 100000\n",
        "fs/pod1/job/memory.max": "max\n",
        "fs/pod1/job/memory.high": "700\n",
        "fs/pod1/job/memory.current": "100\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(procfs, "ROOT", str(tmp_path))
    monkeypatch.setattr(cgroups, "MOUNTS", tmp_path / "mounts")
    rooms = {
        each.name.removeprefix(f"{tmp_path}/fs/"): each.room_bytes
        for each in cgroups.memory_limits(7)
    }
    assert rooms == {"pod1/job/memory.high": 600, "memory.max": 350}
    assert cgroups.cpu_quota(7) == 2.5
    assert not cgroups.is_frozen(7)
