import json
import os
from pathlib import Path

from helpers import cli

from ckpttui.helper import library


def test_the_spec_mounts_only_a_copy_of_the_helper(helper_built, tmp_path):
    (tmp_path / "copy").mkdir()
    (old := tmp_path / "copy" / library.PATH.name).write_text("the last release's")
    with old.open() as still_mapped:
        spec = json.loads(cli("cdi", "--directory", "copy", cwd=tmp_path).stdout)
        assert still_mapped.read() == "the last release's"
    (device,) = spec["devices"]
    assert (spec["kind"], device["name"]) == ("ckpttui.io/helper", "on")
    (mount,) = device["containerEdits"]["mounts"]
    variables = dict(each.split("=") for each in device["containerEdits"]["env"])
    inside = Path(variables["CUDA_INJECTION64_PATH"]).relative_to(mount["containerPath"])
    assert "ro" in mount["options"] and os.listdir(mount["hostPath"]) == [inside.name]
    assert (mount["hostPath"] / inside).read_bytes() == library.PATH.read_bytes()
