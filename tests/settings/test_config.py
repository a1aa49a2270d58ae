import os
import re
from dataclasses import dataclass

import pytest
from helpers import ROOT, cli
from screens import headless, showing, small_host

from ckpttui.errors import BadSettings
from ckpttui.settings import columns, tomlfile
from ckpttui.settings.config import Config, Seconds, load_config
from ckpttui.settings.keys import KEYS
from ckpttui.settings.themes import ROLES, load_palettes, rgb
from ckpttui.support import paths

SAMPLE = """version = 1
theme = "light"
refresh = "500ms"
columns = ["pid", "gpu_mem"]
boost = true
lock_timeout = 30

[keys]
freeze = "f5"
"""
MEANT = Config("light", 0.5, ("pid", "gpu_mem"), KEYS | {"freeze": "f5"}, True, 30)


def save(name, data):
    path = paths.config_directory() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


@pytest.mark.parametrize(
    "data",
    [
        SAMPLE,
        SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.upper(),
        b"\xfe\xff" + SAMPLE.encode("utf-16-be"),
        SAMPLE.replace("\n", "\r") + "\x1a",
        SAMPLE.replace("1", '"1"').replace("30", '"30"'),
        SAMPLE.replace("_", "-").replace("true", '"yes"').replace(" = ", "\xa0= "),
        ("# für später\n" + SAMPLE).encode("latin-1"),
    ],
)
def test_a_config_as_people_save_it(data):
    save("config.toml", data)
    assert load_config() == MEANT


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("version = 1", "version = 2", "line 1: version: this ckpttui reads version 1"),
        ('"light"', '"ligth"', "line 2: theme: there is no theme 'ligth'. Did you mean light?"),
        ('"light"', "light", "line 2"),
        ("refresh", "Refersh", "line 3: refersh: no such key. Did you mean refresh?"),
        ('"500ms"', '"1ms"', "line 3: refresh: 1ms is too short"),
        ("gpu_mem", "vram", "line 4: columns: there is no column 'vram'"),
        ("true", "2", "line 5: boost: 2 is neither"),
        ("30", "0", "line 6: lock_timeout: 0 is out of range"),
        ("30", "nan", "line 6: lock_timeout: 'nan' is not a duration"),
        ('"f5"', '"r"', "line 9: freeze: r is the key for thaw"),
        ('"f5"', '"hyper+f"', "line 9: freeze: 'hyper+f' is not a key"),
        ('freeze = "f5"', 'theme = "r"', "line 9: theme: r is the key for thaw"),
        ("boost = true", "boost = true\nBoost = true", "line 5: boost: it is set twice"),
        ('[keys]\nfreeze = "f5"', "keys = 1", "line 8: keys: it must be a table"),
        pytest.param("30", "9" * 5000, "config.toml", id="endless number"),
    ],
)
def test_a_wrong_key_or_value_is_named_with_its_line(old, new, words):
    with pytest.raises(BadSettings, match=re.escape(words)):
        load_config(save("config.toml", SAMPLE.replace(old, new)))


PAST_A_LIMIT = {
    "dotted key": ("a." * 30_000 + "a = 1", "limit of 128 characters"),
    "dotted table": ("[" + "a." * 100_000 + "a]", "limit of 128 characters"),
    "long table": ("[" + "a" * 200_000 + "]", "limit of 128 characters"),
    "quoted key": ('"' + "a" * 127 + '" = 1', "limit of 128 characters"),
    "inline key": ("keys = {" + "a" * 129 + " = 1}", "limit of 128 characters"),
    "deep key": ("a." * 16 + "a = 1", "limit of 16 levels"),
    "deep list": ("columns = " + "[" * 17 + "]" * 17, "limit of 16 levels"),
    "deep tables": ("keys = " + "{a = " * 5000, "limit of 16 levels"),
    "long value": ('refresh = "1' + " " * 200_000 + 'x"', "limit of 4096 characters"),
    "unclosed text": ('theme = "' + '\\"' * 100_000, "limit of 4096 characters"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_config_past_a_limit_is_refused_with_its_line(case):
    line, words = PAST_A_LIMIT[case]
    with pytest.raises(BadSettings, match=f"line 2: .*{words}"):
        load_config(save("config.toml", f"# It's a comment.\n{line}"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        pytest.param("#" * (256 * 1024 + 1), "limit of 256 KiB", id="size"),
        pytest.param("version = 0x" + "f" * 4000, "reads version 1", id="huge version"),
        pytest.param(f"guard = {[1] * 50_000}", "neither true nor false", id="long list"),
        pytest.param(SAMPLE.encode("utf-32"), "Save it as UTF-8", id="UTF-32"),
    ],
)
def test_an_outlandish_config_gets_a_short_message(content, words):
    save("config.toml", content)
    message = cli("freeze", 1, code=2).stderr
    assert words in message and len(message) < 1000


def test_the_limits_ignore_what_is_in_text_and_comments():
    @dataclass
    class Texts:
        text: str
        words: tuple[str, ...]

    word = "[{a." * 200
    content = f"""# {word}
text = '''{word}
{word} = TRUE'''
words = [
    "{word}\\"", # {word}
    '{word}',
]"""
    assert tomlfile.read(save("any.toml", content), Texts) == {
        "text": f"{word}\n{word} = TRUE",
        "words": (f'{word}"', word),
    }


@headless
async def test_no_unused_theme_stops_the_screen():
    for case, (line, _) in PAST_A_LIMIT.items():
        save(f"themes/{case}.toml", line)
    themes = save("themes/deep colour.toml", "text" + ".a" * 2000 + " = 1").parent
    os.mkfifo(themes / "pipe.toml")
    (themes / "folder.toml").mkdir()
    (themes / "endless.toml").symlink_to("/dev/zero")
    (themes / "loop.toml").symlink_to("loop.toml")
    async with showing(small_host()) as pilot:
        assert set(pilot.app.palettes) == {"dark", "light", "colorblind", "projector"}
        assert len(pilot.app.theme_problems) == len(list(themes.iterdir()))


def test_the_spill_directory_is_absolute_and_keeps_its_letter_case(monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ada")
    path = save("config.toml", 'spill_directory = "~/Images"')
    assert load_config(path).spill_directory == "/home/Ada/Images"
    with pytest.raises(BadSettings, match="line 1: spill_directory: 'images' is not an absolute"):
        load_config(save("config.toml", 'spill_directory = "images"'))
    with pytest.raises(BadSettings, match="Save the file as UTF-8"):
        load_config(save("config.toml", 'spill_directory = "/für"'.encode("latin-1")))


def test_a_dataclass_field_is_a_table_whose_values_are_checked():
    @dataclass(frozen=True)
    class Table:
        idle: Seconds = 1
        match: str = ""

    @dataclass(frozen=True)
    class Settings:
        match: int = 0
        table: Table = Table()

    path = save("any.toml", '[Table]\nIDLE = "2m"\nmatch = "lora = True # x"')
    assert tomlfile.read(path, Settings) == {"table": Table(120, "lora = True # x")}
    with pytest.raises(BadSettings, match="line 3: match: Expected `str`, got `int`"):
        tomlfile.read(save("any.toml", "match = 1\n[table]\nmatch = 1"), Settings)


def test_a_bad_config_is_a_usage_error_and_can_be_stepped_around(rig):
    save("config.toml", "bost = true")
    job = rig.start()
    assert "line 1: bost" in cli("freeze", job.pid, code=2).stderr
    assert job.order("report")["steps"] == []
    cli("--config", "/dev/null", "freeze", job.pid)


def test_the_documented_config_is_the_default_and_names_every_choice():
    page = (ROOT / "docs/config.md").read_text()
    assert load_config(save("config.toml", re.search(r"```toml\n(.*?)```", page, re.S)[1])) == (
        Config()
    )
    assert [name for name in (*KEYS, *columns.COLUMNS, *ROLES) if f"`{name}`" not in page] == []


def test_a_users_theme_is_completed_and_a_bad_one_is_reported_and_skipped():
    save("themes/Mine.TOML", b'\xef\xbb\xbfAccent = "#FF00AA"\r\n')
    save("themes/broken.toml", '\ntext = "reddish"')
    palettes, problems = load_palettes()
    assert (palettes["mine"].accent, palettes["mine"].text) == ("#ff00aa", palettes["dark"].text)
    assert "broken" not in palettes and "broken.toml, line 2: text" in problems[0]


@pytest.mark.parametrize(
    ("name", "least"), [("dark", 4.5), ("light", 4.5), ("colorblind", 4.5), ("projector", 7)]
)
def test_every_colour_can_be_read_on_its_background(name, least):
    def luminance(colour):
        shares = (value / 255 for value in rgb(colour))
        linear = (x / 12.92 if x <= 0.04045 else ((x + 0.055) / 1.055) ** 2.4 for x in shares)
        return sum(map(float.__mul__, linear, (0.2126, 0.7152, 0.0722))) + 0.05

    palette = load_palettes()[0][name]
    for role in ROLES[ROLES.index("text") :]:
        darker, lighter = sorted(map(luminance, (getattr(palette, role), palette.background)))
        assert lighter / darker >= least, role
