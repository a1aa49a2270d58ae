"""The main screens as text, from made-up hosts and a stopped clock.

To accept a change, look at it first: CKPTTUI_UPDATE_SNAPSHOTS=1 scripts/test -k test_screens
"""

import os
import time

import pytest
import samples
from helpers import ROOT
from pictures import save_png, screen_text, settle, until
from screens import crowded_host, headless, minutes_before, showing, small_host

from ckpttui.history import recording
from ckpttui.history.store import History
from ckpttui.tui.base import Appearance

RECORDED = ROOT / "tests/captures/recording-v1.json"
NO_DRIVER = "No NVIDIA driver found. Install the driver, or try `ckpttui --demo`."
# The host, the keys to press, and words that show when the screen is ready.
SCREENS = {
    "main": (small_host(), "down down", "ipykernel frozen"),
    "grouped": (crowded_host(), "g down", "25 processes"),
    "swap": (small_host(), "down down s", "Takes about"),
    "transfer": (small_host(), "", "left"),
    "crowded": (crowded_host(), "down space space", "1003"),
    "no-driver": (samples.snapshot(gpus=(), warnings=(NO_DRIVER,), driver_version=None), "", "No"),
    "freeze": (small_host(), "f", "The helper will be"),
    "refusal": (small_host(), "down down r", "Refused"),
    "signal": (small_host(), "k", "SIGTERM"),
    "users": (crowded_host(), "u", "All users"),
    "words": (small_host(), "? tab", "guard"),
    "help": (small_host(), "?", "Freeze"),
    "history": (small_host(), "h", "went to"),
    "ascii": (small_host(), "", "left"),
}


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    monkeypatch.setattr(time, "localtime", lambda at=None: time.gmtime(samples.NOW))


@pytest.mark.parametrize("size", [(80, 24), (170, 44)], ids=["80x24", "wide"])
@pytest.mark.parametrize("name", SCREENS)
@headless
async def test_screen(name, size, tmp_path):
    host, keys, ready = SCREENS[name]
    recorded = recording.load(RECORDED)
    past = minutes_before(host) if name == "main" else ()
    async with showing(host, size, Appearance(ascii=name == "ascii"), past=past) as pilot:
        History(pilot.app._host).save(recorded)
        for event in recorded.events[: len(recorded.events) * 5 // 6] if ready == "left" else ():
            pilot.app.offer_event("recorded", event)
        await pilot.press(*keys.split())
        await until(pilot, ready)
        await settle(pilot)
        shown = screen_text(pilot.app)
        stored = ROOT / f"tests/tui/snapshots/{name}-{size[0]}x{size[1]}.txt"
        if os.environ.get("CKPTTUI_UPDATE_SNAPSHOTS"):
            stored.write_text(shown, encoding="utf-8")
            save_png(pilot.app.export_screenshot(), tmp_path / f"{stored.stem}.png")
    assert shown == stored.read_text(encoding="utf-8")
    assert "SIMULATED" in shown.partition("\n")[0]
    assert name != "crowded" or "GPU 7" in shown
    assert shown.isascii() == (name == "ascii")
