"""What the table and the plot at rest say, as pure functions of snapshots."""

import pytest
import samples
from msgspec.structs import replace
from screens import crowded_host, small_host

from ckpttui.model import State
from ckpttui.model.events import Finished, Notice, Outcome, Plan, StepFinished, StepStarted, Task
from ckpttui.settings.keys import KEYS, NO_KEY, rebound
from ckpttui.settings.preferences import Preferences
from ckpttui.settings.themes import load_palettes
from ckpttui.support.command_line import shorten
from ckpttui.support.text import GIB
from ckpttui.tui import advice
from ckpttui.tui.memory import ScreenMemory
from ckpttui.tui.plots.trends import KEPT_SECONDS, Reading, TimeAxis, Trends
from ckpttui.tui.table import filtering
from ckpttui.tui.table.layout import TableLayout
from ckpttui.tui.widgets import detail

DARK = load_palettes()[0]["dark"]
LONG = "/opt/env/bin/python3 -u /home/ml/train.py --data=/mnt/sets/c4 --shard 17"


@pytest.mark.parametrize(
    ("command", "width", "expected"),
    [
        (LONG, 80, LONG),
        (LONG, 60, "python3 -u /home/ml/train.py --data=/mnt/sets/c4 --shard 17"),
        (LONG, 50, "/home/ml/train.py --data=/mnt/sets/c4 --shard 17"),
        (LONG, 30, "train.py --data=c4 --shard 17"),
        (LONG, 17, "train.py…shard 17"),
        ("python -m vllm.serve", 12, "vllm.serve"),
        ("python -c import a\n  a.b()", 40, "python -c import a a.b()"),
        ("vllm serve model-a --max-num-seqs 256 --port 8001", 23, "vllm serve model-a…8001"),
        ("transformers serve model-a --port 8001", 20, "transformers…model-a"),
        (LONG, 0, ""),
        ("python ~/a/run.py ../b/c.yaml", 13, "run.py c.yaml"),
        pytest.param("a " + "." * 1_000_000, 7, "a .…...", id="a million dots"),
    ],
)
def test_a_long_command_loses_its_least_useful_part(command, width, expected):
    assert shorten(command, width) == expected


@pytest.mark.parametrize(
    ("driver_columns", "expected", "least_for_command"),
    [
        (False, {"user", "gpu", "gpu_mem", "gpu_util", "idle"}, 20),
        (True, {"gpu_mem", "rss_anon", "fds", "vmas", "service"}, 9),
    ],
)
def test_80_columns_keep_the_figures_beside_long_pids_and_names(
    driver_columns, expected, least_for_command
):
    long = samples.process(4194303, user="research-team", index=7)
    layout = TableLayout(preferences=Preferences(driver_columns=driver_columns))
    layout.lay_out(samples.snapshot(long, gpus=crowded_host().gpus), 77, DARK)
    assert expected <= set(layout.widths) and layout.widths["command"] >= least_for_command
    assert sum(layout.widths.values()) + len(layout.widths) - 1 <= 77


@pytest.mark.parametrize("room", [77, 117, 167])
def test_columns_hold_still_as_values_change(room):
    def starts(process):
        layout.lay_out(samples.snapshot(process), room, DARK)
        return {name: width for name, width in layout.widths.items() if name not in moving}

    layout, moving = TableLayout(), ("command", "frozen")  # these two share what is left
    busy = samples.process(1, gib=79, gpu_percent=100, cpu_percent=1600, started_at=1.0)
    waiting = samples.process(1, State.CHECKPOINTED, waiting=True, waiting_seconds=3000)
    assert starts(samples.process(1, gib=0.001)) == starts(busy) == starts(waiting)


def test_only_a_process_known_to_be_idle_is_worth_freezing():
    busy = samples.process(1, gib=40, gpu_percent=90, gpu_idle_seconds=0)
    unknown, pausing = samples.process(2, gib=20), samples.process(3, gib=9, gpu_idle_seconds=5)
    assert advice.most_worth_freezing(samples.snapshot(busy, unknown, pausing)) is None
    small, large = (samples.process(n, gib=n, gpu_idle_seconds=600) for n in (4, 5))
    assert advice.most_worth_freezing(samples.snapshot(busy, small, large)) is large


def test_a_swap_proposes_an_idle_partner_that_makes_enough_room():
    frozen = samples.process(1, State.CHECKPOINTED, gib=20)
    host = samples.snapshot(
        frozen,
        samples.process(2, gib=45, gpu_percent=90),
        samples.process(3, gib=25, gpu_idle_seconds=600),
        samples.process(4, gib=5, gpu_idle_seconds=9000),
        samples.process(5, gib=70, index=1, gpu_idle_seconds=9000),
        gpus=[samples.gpu(0), samples.gpu(1)],
    )
    pairings = advice.swap_pairings([frozen], host)
    assert [each.leaving.pid for each in pairings] == [3, 2, 4]
    assert "leaves room for 1, it has been idle for 10 min" in pairings[0].why
    assert "room" not in pairings[2].why
    (marked,) = advice.swap_pairings([frozen, host.process(5)], host)
    assert "frees nothing" in marked.why and not advice.swap_pairings([host.process(5)], host)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("usr:ml", "There is no filter usr:"),
        ("state:dozing", "There is no state dozing"),
        ("idle:soon", "'soon' is not a duration"),
        ("match:(", "'(' is not a regular expression"),
        ("gpu:9", "There is no GPU 9"),
        ("state:waiting user:nobody gpu:0 job: host:80", None),
    ],
)
def test_an_unknown_filter_says_so(query, expected):
    host = samples.snapshot(samples.process(1, command="serve --on host:80"))
    said = filtering.find(query, host).mistake
    assert said.startswith(expected) if expected else said is None


@pytest.mark.parametrize(
    ("query", "expected", "doubt"),
    [
        ("idle:10m", [5310], None),
        (r"match:lr\s3e Gpu:0", [4121], None),
        ("match:VLLM", [], None),
        ("container:3f9c user:ml", [5310], None),
        ("user:m", [], None),
        ("user:", [4121, 5310, 6002, 7400], None),
        ("container:db", [], "1 undecided, such as 5310: its container's name cannot be read"),
        ("container:db train", [], None),
    ],
)
def test_the_filter_takes_the_commands_selectors(query, expected, doubt):
    found = filtering.find(query, small_host())
    assert [each.pid for each in found.processes] == expected and not found.mistake
    assert found.doubt.startswith(doubt) if doubt else found.doubt is None


def test_the_detail_sets_an_images_footprint_against_what_it_holds():
    place = {"ram_bytes": GIB, "disk_bytes": 3 * GIB, "directory": "/scratch", "waiting": None}
    frozen = samples.process(1, State.CHECKPOINTED, 16, **place)
    said = "\n".join(
        map(str, detail.describe(frozen, None, samples.snapshot(frozen), (99, 20), DARK))
    )
    assert "holds 16.0 GiB, and takes 1.0 GiB of RAM and 3.0 GiB in /scratch" in said
    assert "work waiting is unknown" in said and "The guard is on" in said


def test_the_plot_leaves_blank_what_was_not_seen():
    readings = [Reading(at, (value,)) for at, value in ((0, 1), (4, 2), (5, 9), (6, None), (18, 3))]
    spread = TimeAxis(now=18, columns=11, seconds=2).spread(readings, 0, gap=6)
    assert spread == [None, 1, 1, 9, None, None, None, None, None, None, 3]


def test_trends_mark_each_change_once_and_forget_the_past():
    trends, states = Trends(), [State.RUNNING, None, State.CHECKPOINTED, None, State.CHECKPOINTED]
    for second, state in enumerate([*states, State.RUNNING]):
        trends.remember(samples.snapshot(samples.process(1, state), uptime=second + 1))
    assert [(x.at, x.state) for x in trends.changes] == [(3, "checkpointed"), (6, "running")]
    trends.remember(samples.snapshot(uptime=KEPT_SECONDS + 7))
    assert [len(each) for each in trends.readings.values()] == [1]


def test_the_plot_follows_the_newest_transfer_and_the_log_names_the_pid():
    memory = ScreenMemory()
    for pid in (11, 22):
        memory.apply(pid, Plan((samples.process(pid),), (), ()))
        memory.apply(pid, StepStarted(pid, Task.CHECKPOINT, at=pid))
    assert memory.moving().pids == [22] and not memory.own_pids()
    memory.apply(11, Notice("The link is slow"))
    memory.apply(22, Finished(Outcome.FAILED, error="No room"))
    assert [each.words for each in memory.entries] == [
        "11: The link is slow",
        "22: Failed: No room",
    ]
    assert memory.moving().pids == [11]


def test_a_process_that_a_save_has_ended_is_not_said_to_have_died():
    memory, host = ScreenMemory(), small_host()
    memory.compare(host)
    memory.apply("save", StepStarted(6002, Task.DUMP, 1))
    memory.apply("save", StepFinished(6002, Task.DUMP, 2))
    memory.compare(replace(host, processes=tuple(x for x in host.processes if x.pid != 6002)))
    assert [each.words for each in memory.entries] == ["6002 (ipykernel) has ended after its save"]


def test_a_newer_command_gives_its_key_up_to_an_older_config():
    assert rebound({"freeze": "g"}) == KEYS | {"freeze": "g", "group": NO_KEY}
    assert rebound({"freeze": "r"})["thaw"] == "r"  # the config reports this clash
