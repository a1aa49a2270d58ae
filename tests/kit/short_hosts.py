"""Gives ckpttui's own processes a host with little RAM or disk, and changes nothing on this one.

The stand-ins' host copies and images really take the memory. Only its total is made up.
"""

import os
import textwrap


def shorten(monkeypatch, directory, pids, ram_mib, disk_mib=None):
    """From now on, these processes' RssAnon may grow by `ram_mib` in all, and their files' size.

    Returns a function that changes both figures.
    """
    (directory / "sitecustomize.py").write_text(
        textwrap.dedent(f"""
            import sys
            sys.path.insert(0, {os.path.dirname(__file__)!r})
            import short_hosts
            short_hosts.install({str(directory / "room")!r}, {list(pids)!r})
        """)
    )
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
    before = _taken(pids)[0]

    def change(ram_mib, disk_mib=None):
        disk = -1 if disk_mib is None else disk_mib << 20
        (directory / "next").write_text(f"{before + (ram_mib << 20)} {disk}")
        (directory / "next").rename(directory / "room")

    change(ram_mib, disk_mib)
    return change


def install(path, pids):
    from ckpttui.host import system
    from ckpttui.room import budget, spill

    def room():
        with open(path) as file:
            ram, disk = map(int, file.read().split())
        in_ram, on_disk = _taken(pids)
        return ram - in_ram, None if disk < 0 else max(0, disk - on_disk)

    def memory():
        return 1 << 20, max(0, room()[0] + budget.HOST_RESERVE)

    def disk_room(directory):
        left = room()[1]
        return real_disk_room(directory) if left is None or not directory else left

    real_disk_room, system.memory, spill.disk_room = spill.disk_room, memory, disk_room


def _taken(pids):
    in_ram = on_disk = 0
    for pid in pids:
        try:
            with open(f"/proc/{pid}/status") as file:
                in_ram += int(file.read().partition("RssAnon:")[2].split()[0]) << 10
            for fd in os.listdir(f"/proc/{pid}/fd"):
                path = os.readlink(f"/proc/{pid}/fd/{fd}")
                if path.endswith(" (deleted)") and "memfd:" not in path:
                    on_disk += os.stat(f"/proc/{pid}/fd/{fd}").st_blocks * 512
        except (OSError, IndexError):
            continue
    return in_ram, on_disk
