"""The C on its own: its layers, its layout, and how it fares under the sanitizers."""

import ctypes
import functools
import graphlib
import re
import shutil
import struct
import subprocess

import build_native
import pytest
from helpers import ROOT, lacking

from ckpttui.demo.imitation import STAND_IN_LIBCUDA
from ckpttui.helper import layout, library

pytestmark = pytest.mark.usefixtures("helper_built")

NATIVE = ROOT / "ckpttui/helper/native"
SOURCES = sorted(NATIVE.glob("**/*.c"))
CHECKED = [f"-I{NATIVE}", "-O1", "-g", "-pthread", "-fno-sanitize-recover=all"]
SANITIZERS = ["-fsanitize=address,undefined", "-fsanitize=thread"]


def output_of(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def assert_runs_clean(*command):
    # The sanitizers of some compilers cannot cope with a recent kernel's address randomisation.
    done = subprocess.run(
        ["setarch", "-R", *command], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "all cycles intact\n", ""), (
        done.stderr
    )


@pytest.fixture(scope="session")
def objects(tmp_path_factory):
    """The helper's object files for a flag, which are compiled only once."""

    @functools.cache
    def compiled(flag):
        directory = tmp_path_factory.mktemp("objects")
        output_of("cc", "-Wall", "-Werror", "-c", *SOURCES, *CHECKED, flag, cwd=directory)
        return sorted(directory.iterdir())

    return compiled


@pytest.mark.parametrize("flag", [*SANITIZERS, "-DBOOST_PORTABLE"])
def test_boost_under_the_sanitizers(compile_c, objects, flag, tmp_path):
    others = [path for path in objects(flag) if path.stem not in ("hooks", "entry")]
    wrapping = "-Wl,--wrap=usable_cpus,--wrap=copy_piece,--wrap=spin_or_sleep"
    program = compile_c("exercise_boost.c", "exercise", *others, *CHECKED, wrapping, flag)
    assert_runs_clean(program, tmp_path)


@pytest.mark.parametrize("flag", SANITIZERS)
def test_the_guard_under_the_sanitizers(compile_c, objects, flag):
    linked = (*objects(flag), STAND_IN_LIBCUDA)
    assert_runs_clean(compile_c("exercise_guard.c", "exercise", *linked, *CHECKED, flag))


@pytest.mark.parametrize("flag", SANITIZERS)
def test_parking_and_room_on_demand_under_the_sanitizers(compile_c, objects, flag, tmp_path):
    linked = (*objects(flag), STAND_IN_LIBCUDA)
    program = compile_c("exercise_parking.c", "exercise", *linked, *CHECKED, flag)
    assert_runs_clean(program, tmp_path)


@pytest.mark.parametrize("flag", SANITIZERS)
def test_the_reserve_under_the_sanitizers(compile_c, objects, flag):
    linked = (*objects(flag), STAND_IN_LIBCUDA)
    assert_runs_clean(compile_c("exercise_reserve.c", "exercise", *linked, *CHECKED, flag))


def test_what_could_harm_a_process_is_not_parked(compile_c, objects):
    flag = SANITIZERS[0]
    linked = (*objects(flag), STAND_IN_LIBCUDA)
    assert_runs_clean(compile_c("exercise_parking_hazards.c", "exercise", *linked, *CHECKED, flag))


def test_slices_and_the_file_of_the_host_copy(compile_c, objects, tmp_path):
    flag = SANITIZERS[0]
    linked = (*objects(flag), STAND_IN_LIBCUDA)
    assert_runs_clean(compile_c("exercise_slices.c", "exercise", *linked, *CHECKED, flag), tmp_path)


def test_the_files_form_layers_without_cycles(tmp_path):
    output_of("cc", "-c", *SOURCES, cwd=tmp_path)

    def symbols(source, which):
        return output_of("nm", "-g", "-j", which, tmp_path / f"{source.stem}.o").split()

    home = {name: source for source in SOURCES for name in symbols(source, "--defined-only")}
    uses = {source: {home[x] for x in symbols(source, "-u") if x in home} for source in SOURCES}
    assert len(list(graphlib.TopologicalSorter(uses).static_order())) == len(SOURCES)
    between = {(user.parent.name, used.parent.name) for user in uses for used in uses[user]}
    assert {pair for pair in between if pair[0] not in ("native", pair[1])} == {
        ("guard", "core"),
        ("image", "core"),
        ("park", "core"),
        ("park", "guard"),
        ("room", "core"),
        ("room", "guard"),
        ("room", "park"),
    }


def fields(structure, prefix="", start=0):
    """Each field's name in C, its offset and its size."""
    for name, kind in structure._fields_:
        offset = start + getattr(structure, name).offset
        yield prefix + name, offset, ctypes.sizeof(kind)
        if issubclass(kind, ctypes.Structure):
            yield from fields(kind, f"{prefix}{name}.", offset)
        elif issubclass(kind, ctypes.Array) and issubclass(kind._type_, ctypes.Structure):
            yield from fields(kind._type_, f"{prefix}{name}[0].", offset)


def test_python_and_c_agree_on_the_status_page():
    claims = {"sizeof(struct status)": ctypes.sizeof(layout.Status), "STATUS_ABI": layout.ABI}
    for name, offset, size in fields(layout.Status):
        claims |= {f"offsetof(struct status, {name})": offset, f"sizeof status->{name}": size}
    enums = {"OPTION": layout.Option, "COMMAND": layout.Command, "GUARD": layout.GuardState}
    enums["REQUEST"] = layout.RequestKind
    for prefix, enum in enums.items():
        claims |= {f"{prefix}_{name}": int(x) for name, x in enum.__members__.items() if x}
    source = '#include "core/core.h"\n' + "".join(
        f'_Static_assert({expression} == {value}, "{expression}");\n'
        for expression, value in claims.items()
    )
    compiler = ["cc", "-fsyntax-only", f"-I{NATIVE}", "-xc", "-"]
    assert subprocess.run(compiler, input=source, capture_output=True, text=True).stderr == ""


def test_the_library_replaces_no_symbol_and_needs_no_glibc_version():
    symbols = output_of("readelf", "-W", "--dyn-syms", library.PATH)
    exported = {x.split()[-1] for x in symbols.splitlines() if "GLOBAL" in x and "UND" not in x}
    assert exported == {"InitializeInjection", "ckpttui_hooked_poll"}
    assert set(re.findall(r"@GLIBC_([\d.]+)", symbols)) <= {"2.2.5"}


def test_it_builds_for_aarch64(tmp_path):
    if not shutil.which("aarch64-linux-gnu-gcc"):
        lacking("no aarch64 cross-compiler: install gcc-aarch64-linux-gnu")
    output = tmp_path / "boost.so"
    build_native.compile_library(
        "ckpttui/helper/libckpttui-helper.so", output, "aarch64-linux-gnu-gcc"
    )
    assert struct.unpack_from("<H", output.read_bytes(), 18) == (183,)
