"""The manual's links lead somewhere, and it lists every command."""

import re

import pytest
from helpers import ROOT, cli

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_links_every_page():
    readme = prose(ROOT / "README.md")
    assert [x.name for x in ROOT.glob("docs/*.md") if f"(docs/{x.name}" not in readme] == []


def test_the_table_of_commands_has_every_command():
    commands = re.findall(r"^  (\w+)", cli("--help").stdout.partition("Commands:")[2], re.M)
    table = prose(ROOT / "docs/commands.md").partition("## ")[0]
    listed = re.findall(r"`(\w+)", "".join(re.findall(r"^\|[^|]*", table, re.M)))
    assert "freeze" in commands
    assert set(commands) - set(listed) == set()
