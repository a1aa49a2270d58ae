"""The host's config is read by default, under the user's own."""

import pytest
from helpers import cli, cli_json, eventually
from sharers import asleep, sharing, write_config

from ckpttui.errors import BadSettings
from ckpttui.settings.config import default_path, load_config, system_path

POLICY = 'lock_timeout = "3s"\ntheme = "light"\n[share]\nall = true\nidle = "1h"\n'


def test_a_users_own_keys_go_over_the_hosts(tmp_path):
    system_path().write_text(POLICY)
    write_config('theme = "projector"\n')
    config = load_config()
    assert (config.theme, config.lock_timeout, config.share.idle) == ("projector", 3, 3600)
    assert default_path() == system_path()
    own = write_config('[share]\nmatch = "mine"\n')
    assert (load_config().share.all, default_path()) == (False, own)
    assert load_config(own).theme == "dark"  # a file that is named is the only one


def test_a_mistake_names_the_file_that_has_it():
    system_path().write_text("boost = 7\n")
    write_config("boost = true\n")
    with pytest.raises(BadSettings, match=r"ckpttui\.toml, line 1"):
        load_config()


def test_a_sharer_follows_the_hosts_file_as_it_changes(rig, helper_built):
    system_path().write_text(POLICY)
    write_config('theme = "dark"\n')
    job = rig.start()
    with sharing() as sharer:
        sharer.await_status("awake", job.pid)
        system_path().write_text(POLICY.replace("1h", "0.2s"))
        sharer.await_status("asleep", job.pid)
    cli("thaw", job.pid)


def test_a_sharer_follows_each_default_file_as_it_comes_and_goes(rig):
    def follows(path, idle, rejection=None):
        def shown():
            found = cli_json("status")["sharers"]
            return [
                (x["config"], x["settings"]["idle_seconds"], x["rejected_config"]) for x in found
            ]

        eventually(lambda: shown() == [(path and str(path), idle, rejection)])

    with sharing("--all"):
        follows(None, 600)
        system_path().write_text(POLICY)
        follows(system_path(), 3600)
        own = write_config('[share]\nidle = "2h"\n')
        follows(own, 7200)
        own.unlink()  # as an editor may, just before it writes the file
        follows(own, 7200, f"{own} has gone")
        write_config('theme = "dark"\n')
        follows(system_path(), 3600)


def test_a_mistake_in_the_other_file_strands_no_sleeper_at_a_restart(rig, helper_built):
    system_path().write_text(POLICY)
    job = rig.start()
    with sharing() as sharer:
        sharer.await_status("awake", job.pid)
    asleep(job)
    write_config("theme = \n")
    with sharing() as sharer:
        sharer.await_status("asleep", job.pid)
        assert job.order("verify")
