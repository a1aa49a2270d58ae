"""`service --install` and `--uninstall`, on a throw-away host with a real systemd."""

import json
import os
import sys

import pytest
from helpers import eventually
from real_criu import real_criu
from sandbox import SERVER, sandbox

from ckpttui.saved import criu

UNIT, CONFIG = "ckpttui-share.service", "/etc/ckpttui.toml"


@pytest.fixture
def host(request, namespaces, helper_built):
    with sandbox(gpu_mib=128, systemd=True, **getattr(request, "param", {})) as made:
        yield made


def files_of(host):
    return set(host.run("find", "/etc", "/var/lib", "!", "-type", "d").split("\n"))


def start(host, title, mib=16):
    host.start(
        title,
        "sh",
        "-c",
        'set -a; . /var/lib/ckpttui/helper.env; exec "$@"',
        "sh",
        *SERVER,
        title,
        str(mib),
    )
    return host.server(title)


def sleeper(host, title="kernel", mib=16):
    job = start(host, title, mib)
    eventually(lambda: host.listed(title)["sharing"] == "asleep")
    return job


def test_it_can_be_repeated_and_then_taken_away_without_a_trace(host):
    before = files_of(host)
    said = host.ckpttui("service", "--install", "--match", 'kernel|"é"\\d', "--idle", "0.5s").stdout
    written = files_of(host) - before
    assert all(
        each in said for each in written if "as-written" not in each and ".wants" not in each
    )
    assert host.run("systemctl", "is-enabled", UNIT) == "enabled\n"
    job = sleeper(host)
    steps = job.order("report")["steps"]

    again = host.ckpttui("service", "--install").stdout
    assert "Wrote" not in again and "Restarted" in again
    eventually(lambda: host.listed("kernel")["sharing"] == "asleep")
    assert job.order("report")["steps"] == steps
    # Every command follows the service's policy, with no option.
    assert "sharing these already" in host.ckpttui("share", code=3).stderr

    host.ckpttui("service", "--uninstall")
    assert job.order("verify") and files_of(host) == before
    assert not host.succeeds("systemctl", "is-active", UNIT)
    assert "not installed" in host.ckpttui("service", "--uninstall").stdout


def test_a_crash_wakes_nobody_but_a_stop_before_the_restart_does(host):
    def crash():
        before = host.run("systemctl", "show", "--property=MainPID", UNIT)
        host.run("systemctl", "kill", "--kill-who=main", "--signal=KILL", UNIT)
        eventually(lambda: host.run("systemctl", "show", "--property=MainPID", UNIT) != before)

    host.ckpttui("service", "--install", "--idle", "0.5s")
    job = sleeper(host)
    waker = ["systemctl", "show", "--property=InvocationID,ActiveState", "ckpttui-wake.service"]
    before = host.run(*waker), job.order("report")["steps"]
    crash()
    eventually(lambda: host.succeeds("systemctl", "is-active", UNIT))
    host.run("systemctl", "restart", UNIT)
    assert (host.run(*waker), job.order("report")["steps"]) == before

    host.write(f"/run/units/{UNIT}.d/test.conf", "[Service]\nRestartSec=1h\n")
    host.run("systemctl", "daemon-reload")
    crash()
    host.run("systemctl", "stop", UNIT)
    eventually(lambda: host.listed("kernel")["state"] == "running")
    assert job.order("verify")


def test_uninstall_also_wakes_those_that_a_dead_sharer_left(host):
    host.ckpttui("service", "--install", "--idle", "0.5s")
    job = sleeper(host)
    host.write(f"/run/units/{UNIT}.d/test.conf", "[Service]\nRestart=no\n")
    host.path("/etc/systemd/system/ckpttui-wake.service").unlink()  # as with a unit made by hand
    host.run("systemctl", "daemon-reload")
    host.run("systemctl", "kill", "--kill-who=main", "--signal=KILL", UNIT)
    eventually(lambda: not host.succeeds("systemctl", "is-active", UNIT))
    assert host.listed("kernel")["state"] == "checkpointed"
    host.ckpttui("service", "--uninstall")
    assert job.order("verify")


def test_uninstall_names_a_sleeper_that_does_not_fit_and_it_wakes_when_it_does(host):
    host.ckpttui("service", "--install")
    first, second = start(host, "first", 70), start(host, "second", 70)
    assert "(first) is not awake yet" in host.ckpttui("service", "--uninstall").stdout
    assert second.order("free") == 0
    assert first.order("verify")


def test_an_edited_config_is_never_replaced_or_removed(host):
    host.ckpttui("service", "--install", "--idle", "1h", "--no-park", "--no-boost")
    host.ckpttui("service", "--install", "--idle", "2h", "--exclude", "game")
    written = host.path(CONFIG).read_text()
    assert '"7200s"' in written and "all = true" in written and "park" not in written
    host.write(CONFIG, edited := f'{written}turn = "5s"\n')
    assert "has been edited" in host.ckpttui("service", "--install", "--all", code=3).stderr
    host.ckpttui("service", "--install")
    assert f"Kept {CONFIG}" in host.ckpttui("service", "--uninstall").stdout
    assert host.path(CONFIG).read_text() == edited


def test_nothing_is_written_for_a_service_that_would_not_start_or_would_lose_options(host):
    before = files_of(host)
    host.ckpttui("service", "--install", "--after-thaw", "no-such-program", code=2)
    host.ckpttui("service", "--install", "--user", "no-such-user", code=2)
    assert files_of(host) == before
    host.write(f"/etc/systemd/system/{UNIT}", host.ckpttui("service", "--match", "a").stdout)
    assert "installed by hand" in host.ckpttui("service", "--install", code=3).stderr
    assert not host.path(CONFIG).exists()


def test_a_config_of_ones_own_becomes_the_hosts_and_everybody_can_read_it(host):
    host.write("/root/mine.toml", mine := '[share]\nmatch = "kernel"\n')
    install = [
        sys.executable,
        "-m",
        "ckpttui",
        "--config",
        "/root/mine.toml",
        "service",
        "--install",
    ]
    host.run("sh", "-c", 'umask 077; exec "$@"', "sh", *install)
    assert host.path(CONFIG).read_text() == mine
    spec = json.loads(host.path("/etc/cdi/ckpttui.json").read_text())
    helper = spec["devices"][0]["containerEdits"]["mounts"][0]["hostPath"]
    as_nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    host.run(*as_nobody, "cksum", CONFIG, f"{helper}/libckpttui-helper.so")
    done = host.attempt("unshare", "--user", *install)
    assert done.returncode == 3 and "sudo" in done.stderr


@pytest.mark.parametrize("host", [{"for_criu": True}], indirect=True)
def test_a_saved_server_is_loaded_asleep_at_boot_and_wakes_on_work(host, monkeypatch):
    with real_criu(monkeypatch):
        host.environment["PATH"] += f":{os.path.dirname(criu.find().path)}"
    host.run("sh", "-c", 'setsid "$@" </dev/null >/dev/null 2>&1 &', "sh", *SERVER, "llm", "16")
    server, saved = host.server("llm"), "/var/tmp/saved llm"
    host.ckpttui("save", str(host.listed("llm")["pid"]), saved, "--stop")
    assert "/usr" in host.ckpttui("service", "--install", "--load", "/usr", code=1).stderr
    host.ckpttui("service", "--install", "--load", saved)
    host.ckpttui("service", "--install")
    assert not host.listed("llm")

    log, path = host.directory / "load.log", host.environment["PATH"]
    changes = f"[Service]\nEnvironment=PATH={path}\nStandardOutput=append:{log}\n"
    host.write("/run/units/ckpttui-load.service.d/test.conf", changes)
    host.run("systemctl", "daemon-reload")
    host.run("systemctl", "start", "multi-user.target")
    eventually(lambda: host.listed("llm").get("sharing") == "asleep")
    assert server.order("verify")
    host.ckpttui("service", "--uninstall")
    assert server.order("verify") and not list(host.path("/etc/systemd").rglob("ckpttui*"))
