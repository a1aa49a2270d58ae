import importlib.util
import time

import pytest

from ckpttui.host.nvml import Nvml
from ckpttui.model import driver_branch
from ckpttui.support.text import GIB


@pytest.fixture(scope="session")
def nvml():
    found = Nvml()
    if not found.gpus() or (driver_branch(found.driver_version()) or 0) < 570:
        pytest.skip("needs an NVIDIA GPU with driver 570 or later")
    return found


@pytest.fixture(autouse=True)
def real_gpu(nvml, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", nvml.gpus()[0].uuid)


@pytest.fixture
def pytorch():
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")


@pytest.fixture
def empty_card(nvml):
    deadline = time.monotonic() + 15  # orphaned DataLoader workers take 5 s to leave
    # NVML is slow to answer while a large process exits.
    while (gpu := nvml.gpus(patient=True)[0]).shares and time.monotonic() < deadline:
        time.sleep(0.1)
    if gpu.shares or gpu.free_bytes < 60 * GIB:
        pytest.skip("fills the card, so it needs an unused one of 60 GiB or more")
