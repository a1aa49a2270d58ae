"""The package as a user installs it, at its defaults, driven through a terminal."""

import subprocess
import sys
import time

import pytest
from helpers import ROOT, cli_json, eventually, listed

from .programs import (
    assert_holds_little_more_than_its_data,
    assert_same_as_untouched,
    assert_same_steps_as_untouched,
    stepping,
    training,
)

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]
TWO_HEARTBEATS = 11  # an idle JAX process queries the driver every 5 s


def test_the_screen_freezes_and_thaws_jax_and_pytorch(pytorch, tmux, tmp_path):
    pytest.importorskip("jax"), pytest.importorskip("hatchling")
    site = tmp_path / "site"
    offline = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    install = [sys.executable, "-m", "pip", "install", *offline, "--target", site, ROOT]
    subprocess.run(install, check=True)

    def act(pid, key, wanted):
        tmux("send-keys", "/", "C-u", str(pid), "Enter")
        tmux.press(key, until="Takes about")
        tmux("send-keys", "Enter")
        tmux.wait_for(f"{wanted}:")
        eventually(lambda: listed(pid)["state"] == wanted and listed(pid)["guarded"])

    with stepping("jax", busy=False) as jax, training(ballast_gib=1) as trainer:
        jobs = {"JAX": jax, "PyTorch": trainer}
        screen = tmux.run(f"cd /; PYTHONPATH={site}:$PYTHONPATH exec {site}/bin/ckpttui")
        tmux.wait_for("running")
        assert any(str(site) in each for each in screen.cmdline())
        for name, job in jobs.items():
            act(job.pid, "f", "checkpointed")
            assert_holds_little_more_than_its_data(job.pid, name)
        time.sleep(TWO_HEARTBEATS)
        tmux.wait_for("waiting")
        print(tmux("capture-pane", "-p"))
        assert listed(jax.pid)["waiting"] is False
        for job in jobs.values():
            act(job.pid, "r", "running")
        jax.order("step")
        assert_same_steps_as_untouched(jax, "jax")
        assert_same_as_untouched(trainer, ballast_gib=1)
    history = cli_json("history")["transitions"]
    assert [each["boosted"] for each in history] == [True] * 4
