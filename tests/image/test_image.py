import ctypes
import dataclasses
import mmap
import os
import random
import struct

import pytest
from helpers import by_another_tool, cli, cli_json
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ckpttui.errors import CkpttuiError
from ckpttui.image import edits, locate, scan, values
from ckpttui.image.locate import PAGE, Image, open_image
from ckpttui.model import Process, ProcessId, Span
from ckpttui.support.text import MIB
from ckpttui.workloads import counter

pytestmark = pytest.mark.usefixtures("may_ptrace")


@dataclasses.dataclass(frozen=True)
class OwnMemory(Image):
    """Some bytes of this process, read as an image is."""

    buffer: object = None

    @classmethod
    def of(cls, data):
        buffer = ctypes.create_string_buffer(bytes(data), len(data))
        process = Process(ProcessId(os.getpid(), 0), "", "")
        return cls(process, Span(ctypes.addressof(buffer), len(data)), None, True, buffer=buffer)

    def check_unchanged(self):
        pass


def quietly(_):
    pass


@pytest.fixture
def frozen_counter(rig):
    job = rig.start(16, counter=True)
    assert counter.ping(job.greeting["port"]) == 101
    cli("freeze", job.pid)
    return job


def test_pages_are_classed():
    sparse, uniform = b"\1".ljust(PAGE, b"\0"), b"\0\0\x80\x3f" * (PAGE // 4)
    nearly_uniform = uniform[:2000] + b"\7" + uniform[2001:]
    data = bytes(3 * MIB) + sparse + uniform + nearly_uniform + random.Random(0).randbytes(PAGE)
    classes = scan.classify(OwnMemory.of(data + b"\0\5"), quietly)
    names = [scan.PageClass(each).name for each in classes[-6:]]
    assert names == ["ZERO", "SPARSE", "UNIFORM", "DENSE", "DENSE", "SPARSE"]
    assert scan.totals(classes)[scan.PageClass.ZERO] == 3 * MIB // PAGE


@settings(max_examples=40)
@given(
    needle=st.binary(min_size=1, max_size=12).filter(any),
    places=st.lists(st.integers(-16, 16) | st.integers(-2 * MIB, 900), max_size=6),
)
@example(needle=b"\x67\0\0\0", places=[-2, 996])
def test_find_agrees_with_a_plain_search_across_chunk_edges(needle, places):
    data = bytearray(2 * MIB + 1000)
    for place in places:
        data[2 * MIB + place : 2 * MIB + place + len(needle)] = needle
    expected, at = [], -1
    while (at := data.find(needle, at + 1)) >= 0:
        expected.append(at)
    assert sorted(scan.find(OwnMemory.of(data), needle, 1000, quietly).offsets) == expected


def test_a_lone_value_outranks_any_number_of_crowded_ones():
    needle = struct.pack("<I", 103)
    data = needle * MIB + bytes(PAGE + 8) + needle + bytes(PAGE)
    hits = scan.find(OwnMemory.of(data), needle, 10, quietly)
    assert (hits.offsets[:2], hits.alone) == ([4 * MIB + PAGE + 8, 0], 1)
    assert len(hits.offsets) == 10 and hits.truncated


def test_a_scan_reports_progress_and_stops_when_cancelled():
    seen = []

    def cancel_half_way(fraction):
        seen.append(fraction)
        if fraction > 0.5:
            raise CkpttuiError("Cancelled.")

    with pytest.raises(CkpttuiError, match="Cancelled"):
        scan.classify(OwnMemory.of(bytes(48 * MIB)), cancel_half_way)
    assert seen == sorted(seen) and 0.5 < seen[-1] < 0.6


@pytest.mark.parametrize(
    ("phrase", "expected"),
    [
        ("103", "67000000"),
        ("I32 -2", "feffffff"),
        ("u64 0x10", "1000000000000000"),
        ("f32 0.5", "0000003f"),
        ("bf16 1.0", "803f"),
        ("bf16 3.39e38", "7f7f"),
        ("bf16 -inf", "80ff"),
        ("bf16 nan", "c07f"),
        ("f16 -0.0", "0080"),
        ("f16 6e-8", "0100"),
        ("hex 0xde, AD", "dead"),
        ("words /* 0x00000a00ff017b82 */", "827b01ff000a0000"),
        ("hello you", b"hello you".hex()),
    ],
)
def test_values(phrase, expected):
    assert values.parse(phrase)[1].hex() == expected


@pytest.mark.parametrize("phrase", ["u8 256", "u32 -1", "f16 1e9", "f32 x", "hex abc", ""])
def test_bad_values(phrase):
    with pytest.raises(ValueError, match=r"is not|a value has"):
        values.parse(phrase)


@pytest.mark.parametrize(
    ("kind", "too_large", "too_small"),
    [
        ("bf16", "3.4e38", "1e-42"),
        ("f16", "65520", "1e-8"),
        ("f32", "3.5e38", "1e-46"),
        ("f64", "1.8e308", "1e-324"),
    ],
)
def test_a_float_is_never_rounded_to_infinity_or_zero(kind, too_large, too_small):
    for number in (too_large, too_small, "1e999", "1e-999"):
        for sign in "+-":
            with pytest.raises(ValueError, match=f"is not a value that fits {kind}"):
                values.encode(kind, sign + number)


def test_a_bf16_is_shown_as_the_number_it_was_rounded_to():
    assert values.show("bf16", values.encode("bf16", "257")) == "256.0 (80 43)"


def test_a_written_value_comes_back_from_the_gpu_and_undo_goes_in_order(rig, frozen_counter):
    pid = frozen_counter.pid
    (offset,) = cli_json("image", "find", pid, "--u32", 101)["offsets"]
    assert "101 (65 00 00 00) -> 7" in cli("image", "write", pid, offset, "--u32", 7, code=3).stderr
    for value in (424242, 7):
        cli("image", "write", pid, hex(offset), "--u32", value, "--yes")
    sound = edits.log_path(rig.host).read_text()
    damaged = sound.splitlines()[-1].replace('"07000000"', '"0700000x"')
    edits.log_path(rig.host).write_text(f'{sound}{damaged}\n{{"a":{"[" * 100_000}\n')
    cli("image", "undo", pid)
    assert cli_json("image", "read", pid, offset, 4)["hex"] == struct.pack("<I", 424242).hex()
    assert len(edits.log_path(rig.host).read_text().splitlines()) == 5
    cli("thaw", pid)
    assert counter.ping(frozen_counter.greeting["port"]) == 424243
    cli("freeze", pid)
    assert "written nothing" in cli("image", "undo", pid, code=3).stderr


def test_writes_are_refused_outside_the_image_read_only_and_after_a_thaw(rig, frozen_counter):
    pid, write = frozen_counter.pid, ("--u32", 7, "--yes")
    shown = open_image(rig.monitor, rig.host, pid)
    assert "outside" in cli("image", "write", pid, shown.size - 3, *write, code=3).stderr
    assert "read-only" in cli("--readonly", "image", "write", pid, 0, *write, code=3).stderr
    with pytest.raises(CkpttuiError, match="has changed"):
        edits.write(rig.monitor, rig.host, shown, 0, b"\1", b"\2")
    cli("thaw", pid)
    assert "Freeze it first" in cli("image", "write", pid, 0, *write, code=3).stderr
    with pytest.raises(CkpttuiError, match="image is gone"):
        shown.read(0, 4)
    assert not edits.log_path(rig.host).exists()


def test_the_map_has_totals_and_the_footprint(rig):
    job = rig.start(16)
    cli("freeze", job.pid)
    found = cli_json("image", "map", job.pid)
    assert (found["image_bytes"], found["gpu_bytes"], found["doubt"]) == (25 * MIB, 16 * MIB, None)
    assert found["pages"] == {"zero": 2304, "sparse": 0, "uniform": 0, "dense": 4096}
    printed = cli("--ascii", "image", "map", job.pid).stdout
    assert printed.isascii() and "\x1b" not in printed and "9 MiB more than its 16 MiB" in printed


def test_another_tools_image_is_found_and_called_inferred(rig):
    job = rig.start(64)
    by_another_tool(job.pid, "lock", "checkpoint")
    found = cli_json("image", "map", job.pid)
    assert "inferred" in found["doubt"] and found["gpu_bytes"] is None
    assert found["image_bytes"] == pytest.approx(73 * MIB, abs=2 * MIB)
    assert "running: about 7" in cli("thaw", job.pid).stdout


def test_an_image_is_told_from_neighbours_in_the_same_mapping():
    with mmap.mmap(-1, 24 * MIB, flags=mmap.MAP_PRIVATE) as merged:
        merged.madvise(mmap.MADV_NOHUGEPAGE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(merged))
        mallocs_header = struct.pack("=QQ", 0, 6 * MIB | 2)
        merged[: 14 * MIB] = mallocs_header.ljust(14 * MIB, b"\0")
        merged[20 * MIB] = 1
        found = locate._candidates(os.getpid(), (Span(start, 24 * MIB),))
    assert found == [Span(start + 6 * MIB, 8 * MIB)]


def test_the_tour_runs_on_a_labelled_stand_in(rig):
    output = cli("tour").stdout
    assert "NVIDIA fds 0, NVIDIA VMAs 0" in output and output.count("[SIMULATED]") == 12
    assert "     101\n" in output and "     424244\n" in output and "[RECORDED]" in output
