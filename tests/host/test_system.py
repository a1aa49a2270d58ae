"""The host's own facts, against psutil's reading of them."""

import os

import psutil
import pytest

from ckpttui.host import procfs, system
from ckpttui.support.text import GIB


def test_memory_is_in_bytes():
    expected = psutil.virtual_memory()
    assert system.memory() == (expected.total, pytest.approx(expected.available, abs=2 * GIB))


def test_available_memory_that_the_kernel_does_not_give_is_unknown(tmp_path, monkeypatch):
    (tmp_path / "meminfo").write_text("MemTotal:  2048 kB\nMemFree:  1024 kB\n")
    monkeypatch.setattr(system, "_MEMINFO", tmp_path / "meminfo")
    assert system.memory() == (2048 * 1024, None)


def test_pids_are_those_of_processes():
    assert {1, os.getpid(), os.getppid()} <= set(procfs.pids())
