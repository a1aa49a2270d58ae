"""How the main screen uses its room: for one GPU and for eight, and for every owner of memory."""

import signal

import pytest
import samples
from faulty import graphics_program
from msgspec.structs import replace
from pictures import screen_text, settle, until
from screens import busy_gpu, crowded_host, headless, minutes_before, showing, small_host

from ckpttui.history import recording
from ckpttui.model import Share
from ckpttui.model.usage import UserUsage
from ckpttui.settings.preferences import Grouping, Preferences
from ckpttui.settings.themes import load_palette
from ckpttui.support.text import GIB
from ckpttui.tui.table.layout import TableLayout


def twenty_on_eight():
    return samples.snapshot(*crowded_host().processes[:20], gpus=list(map(busy_gpu, range(8))))


def rows_in_view(pilot):
    return sum(" --shard " in x and "╭" not in x for x in screen_text(pilot.app).splitlines())


@headless
async def test_a_crowded_table_takes_the_panes_room_until_a_key_or_a_transfer_asks_for_it():
    async with showing(twenty_on_eight()) as pilot:
        assert rows_in_view(pilot) == 16 and "GPU%" in screen_text(pilot.app)
        await pilot.press("b")
        await until(pilot, "Service thread 1007")
        await pilot.press("b")
        await until(pilot, lambda: rows_in_view(pilot) == 16)
        await pilot.press("d")
        await until(pilot, "RSSANON FDS VMAS SERVICE")
        for event in recording.load(recording.SHIPPED / "stock.json").events:
            pilot.app.offer_event("recorded", event)
        await until(pilot, "GPU→host")


@headless
async def test_the_panes_can_be_hidden_where_they_would_fit():
    async with showing(small_host(), (120, 35)) as pilot:
        await pilot.press("b")
        await settle(pilot)
        assert "╭" not in screen_text(pilot.app)


@pytest.mark.parametrize("size", [(80, 24), (120, 35), (200, 50)])
@pytest.mark.parametrize("host", [small_host(), twenty_on_eight()], ids=["one", "eight"])
@headless
async def test_every_gpu_shows_its_heat_and_power(host, size):
    async with showing(host, size) as pilot:
        shown = screen_text(pilot.app)
    assert all(f"{gpu.celsius}°C {gpu.watts:.0f}W" in shown for gpu in host.gpus)


@pytest.mark.parametrize("seconds", [0, 2, 14, 240])
@headless
async def test_what_is_known_fills_the_plot(seconds):
    past = [x for x in minutes_before(small_host()) if x.taken_at >= samples.NOW - seconds]
    async with showing(small_host(), (120, 35), past=past) as pilot:
        (line,) = (x for x in screen_text(pilot.app).splitlines() if "of 80.0 GiB" in x)
    columns = line.partition("GiB ")[2].partition(" ││")[0]
    assert columns.count(" ") <= 0.15 * len(columns), line


@pytest.mark.parametrize("grouping", Grouping)
def test_the_rows_add_up_to_the_gpus(grouping):
    host = samples.snapshot(samples.process(1), gpus=[samples.gpu(0), samples.gpu(1)])
    gpus = tuple(
        replace(
            gpu,
            shares=(*gpu.shares, Share(70, gpu.uuid, 3 * GIB)),  # of another pid namespace
            other_shares=(Share(80, gpu.uuid, GIB), Share(90, gpu.uuid, 2 * GIB)),
            mps_pids=(90,),
            used_bytes=gpu.used_bytes + 7 * GIB,
        )
        for gpu in host.gpus
    )
    layout = TableLayout(preferences=Preferences(grouping=grouping))
    _, rows = layout.lay_out(replace(host, gpus=gpus), 200, load_palette("dark"))
    assert sum(x.gpu_bytes for x in layout.found.processes) == sum(x.used_bytes for x in gpus)
    shown = " ".join("".join(words for row in rows for words, _ in row.cells()).split())
    for words in ("70 ? · not visible 0,1 ▊ 6.0", "80 ? · graphics 0,1 ▊ 2.0", "90 ? · MPS client"):
        assert words in shown
    assert shown.count("· no process") == (2 if grouping is Grouping.GPU else 1)


@headless
async def test_a_real_graphics_program_has_a_row_and_takes_a_signal_but_no_freeze(rig):
    rig.start(64)
    game, monitor = graphics_program(rig, mib=128, used_mib=192)
    async with showing(monitor.sibling(patient=False).snapshot()) as pilot:
        (row,) = (x.split() for x in screen_text(pilot.app).splitlines() if "graphics" in x)
        assert (row[0], *row[2:]) == (str(game.pid), "·", "graphics", "▊", "128M", "sleep", "600")
        await pilot.press("end", "f")
        await until(pilot, "for graphics, which the driver cannot freeze")
        assert pilot.app.screen is pilot.app.main
        await pilot.press("k", "enter")
        await until(pilot, "Sent SIGTERM")
    assert game.wait() == -signal.SIGTERM


@headless
async def test_the_users_dialog_has_each_ones_totals_and_filters_the_table():
    def lines():
        return [" ".join(x.split()) for x in screen_text(pilot.app).splitlines()]

    host = replace(small_host(), usage=(UserUsage("ann", 30.5, 4, 3, 1.0, 2.5, 3),))
    async with showing(host) as pilot:
        table = pilot.app.main.overview.table
        await pilot.press("u")
        await until(pilot, "All users")
        for words in ("ml 3 66.0 GiB 32.0 GiB -", "ops 1 - - 16.0 GiB", "ann 0 - - - 30.5 2.5 s"):
            assert any(words in line for line in lines())
        await pilot.press("end", "enter")
        await until(pilot, lambda: [row.key.pid for row in table.rows] == [6002])
        await pilot.press("u", "enter", "g", "g")
        await until(pilot, "ml  3 processes, 66.0 GiB of GPU memory, 32.0 GiB idle")
