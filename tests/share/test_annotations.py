"""A pod's annotations become its processes' terms, within the admin's bounds."""

import os

import pytest
from sharers import write_config

from ckpttui.errors import BadSettings
from ckpttui.host import pods, procfs
from ckpttui.model import Process, ProcessId, Selection
from ckpttui.model.resolution import meets
from ckpttui.settings.config import load_config
from ckpttui.share.terms import terms_of
from ckpttui.support.text import GIB

CONFIG = """
[share]
idle = "10m"
annotations = {max_priority = 10, min_idle = "1m", max_idle = "2h"}

[[share.rules]]
pod = "students/*"
priority = -1
idle = "5m"
max_memory = "8GiB"
"""


def in_pod(name, **annotations):
    pairs = tuple((key.replace("_", "-"), value) for key, value in annotations.items())
    return Process(ProcessId(7, 1), "1234", "server", pod=name, annotations=pairs)


@pytest.mark.parametrize(
    ("pod", "asked", "expected"),
    [
        ("ml/a", {}, (0, 600, None)),
        ("ml/a", {"priority": "5", "idle": "30m", "max_memory": "20Gi"}, (5, 1800, 20 * GIB)),
        ("ml/a", {"priority": "99", "idle": "9d", "max_memory": "1024MiB"}, (10, 7200, GIB)),
        ("ml/a", {"idle": "999999d"}, (0, 7200, None)),
        ("ml/a", {"priority": "-99", "idle": "1s"}, (-99, 60, None)),
        ("ml/a", {"priority": "high", "idle": "0", "max_memory": "1Mx"}, (0, 600, None)),
        ("students/a", {"priority": "5", "idle": "1h", "max_memory": "9Gi"}, (-1, 300, 8 * GIB)),
        ("students/a", {"priority": "-2", "idle": "2m", "max_memory": "1Gi"}, (-2, 120, GIB)),
        ("students/a", {"max_memory": "none", "exempt": "true"}, (-1, 300, 8 * GIB)),
    ],
)
def test_a_pod_gets_what_it_asks_for_within_the_bounds_and_its_rule(rig, pod, asked, expected):
    write_config(CONFIG)
    process = in_pod(pod, share="true", **asked)
    terms = terms_of([process], load_config().share, rig.monitor.snapshot())
    assert (terms.priority, terms.idle, terms.max_memory) == expected and not terms.exemption


def test_bounds_that_contradict_each_other_are_refused():
    write_config('[share.annotations]\nmin_idle = "2d"\n')
    with pytest.raises(BadSettings, match="line 2: min_idle: it is longer than max_idle"):
        load_config()


def test_only_a_pod_that_has_opted_in_is_selected(rig):
    def answer(process, pattern="*"):
        return meets(Selection(pod=(pattern,)), process, rig.monitor.snapshot())

    assert answer(in_pod("ml/a", share="true"), "ml/*") is True
    assert answer(in_pod("ml/a", share="true"), "web/*") is False
    assert answer(in_pod("ml/a", share="false")) is answer(in_pod("ml/a")) is False
    assert answer(in_pod(None, share="true")) is False
    assert "cannot be read" in answer(Process(ProcessId(7, 1), "1234", "server", pod="ml/a"))


def test_the_file_in_a_pod_is_read_with_care(tmp_path, monkeypatch):
    monkeypatch.setattr(procfs, "ROOT", str(tmp_path))
    assert pods.annotations_of(7) is None
    (file := tmp_path / "7/root/ckpttui/pod/annotations").parent.mkdir(parents=True)
    assert pods.annotations_of(7) == ()
    file.write_text(
        'a="x\\nckpttui.io/priority=\\"9\\""\nckpttui.io/idle="5m"\nckpttui.io/share="true"'
    )
    assert pods.annotations_of(7) == (("idle", "5m"), ("share", "true"))
    file.unlink()
    os.mkfifo(file)
    assert pods.annotations_of(7) is None
