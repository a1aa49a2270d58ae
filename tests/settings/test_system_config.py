"""The host's config is read by default, under the user's own."""

import pytest
from helpers import cli
from sharers import sharing, write_config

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
