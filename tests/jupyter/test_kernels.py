"""The lines in docs/jupyterhub.md, with a real Jupyter server and real kernels."""

import re
import signal
import textwrap

import pytest
from helpers import ROOT, eventually, listed, state, write_entry_point
from notebooks import jupyter_server
from sharers import sharing, write_config
from traitlets.config import Config

from ckpttui.model import State

PAGE = (ROOT / "docs" / "jupyterhub.md").read_text()
SELECTORS = re.search(r"ckpttui service --install (.*) --idle", PAGE)[1].split()
HUB_CONFIG = textwrap.dedent(re.search(r"```python\n(.*?) *```", PAGE, re.DOTALL)[1])


@pytest.fixture
def server(helper_built, rig, tmp_path):
    """It has the variables that a hub would give it. The GPU has 256 MiB."""
    write_entry_point(program := tmp_path / "ckpttui")
    config = Config()
    exec(HUB_CONFIG.replace("/usr/local/bin/ckpttui", str(program)), {"c": config})
    with jupyter_server(config.Spawner.environment.get_value({})) as running:
        yield running


def holding(server, path, mib):
    notebook = server.open(path)
    assert notebook.run(f"import notebook_gpu as gpu; gpu.allocate({mib})") == "0"
    return notebook


def test_an_idle_kernel_sleeps_under_its_notebooks_name_and_wakes_for_a_gpu_cell(server):
    with sharing(*SELECTORS, "--idle", "1s") as sharer:
        notebook = holding(server, "week 1.ipynb", 64)
        sharer.await_status("asleep", notebook.pid)
        seen, wakes = listed(notebook.pid), sharer.of(notebook.pid).wakes
        assert (seen["title"], seen["state"]) == ("notebook week 1.ipynb", "checkpointed")
        assert notebook.run("6 * 7") == "42" and state(notebook.pid) is State.CHECKPOINTED
        assert notebook.run("gpu.is_intact()") == "True"
        eventually(lambda: sharer.of(notebook.pid).wakes > wakes)


def test_a_new_kernel_gets_room_on_a_full_card_before_the_sharer_has_seen_it(server, rig):
    with sharing(*SELECTORS) as sharer:
        idle, new = holding(server, "idle.ipynb", 200), server.open("new.ipynb")
        sharer.process.send_signal(signal.SIGSTOP)
        cell = new.start("import notebook_gpu as gpu; gpu.allocate(200)")
        eventually(lambda: rig.seen(new))
        eventually(lambda: (demand := rig.seen(new).helper.demand) and demand.awaits_sharer)
        sharer.process.send_signal(signal.SIGCONT)
        assert list(cell)[-1] == "0"
        sharer.await_status("asleep", idle.pid)
        assert all(each.run("gpu.is_intact()").endswith("True") for each in (idle, new))


def test_a_cell_that_has_to_wait_says_so_in_its_output(server):
    write_config('[share]\nlong_wait = "1s"')
    with sharing(*SELECTORS, "--turn", "1h", "--quiet", "1h"):
        busy, waiting = holding(server, "busy.ipynb", 150), holding(server, "waiting.ipynb", 10)
        busy.run("gpu.keep_working(90, None)")
        waiting.run("print('an earlier cell')")
        cell = waiting.start("gpu.allocate(150)")
        line = next(cell)
        assert line.startswith("ckpttui: this process has waited") and str(busy.pid) in line
        busy.start("os._exit(0)")
        assert list(cell) == ["0"]
