"""The README and docs/ agree with each other and with the commands."""

import re
import shlex
from pathlib import Path

import pytest

from streamq.cli.main import main

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_and_anchors_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"^[|-] \[[^]]*\]\((docs/[^)]*)\)(?: \||$)", prose(PAGES[0]), re.MULTILINE)
    assert sorted(ROOT / path for path in listed) == PAGES[1:]


@each_page
def test_commands_parse(page):
    lines = re.findall(r"^(?:    |\$ )?streamq (.*)", page.read_text("utf-8"), re.MULTILINE)
    for line in lines:
        if not line.endswith((".", ":")):  # A sentence may start with the name too.
            name, *arguments = shlex.split(line.partition(" > ")[0], comments=True)
            main.commands[name].make_context(name, arguments)


def test_every_command_and_option_is_described():
    page = (ROOT / "docs/reference/command-line.md").read_text("utf-8")
    for name, command in main.commands.items():
        assert f"`streamq {name} " in page
        for option in (o for each in command.params for o in each.opts if o.startswith("--")):
            assert re.search(rf"{option}(?![\w-])", page), option


def test_pages_named_in_the_source_exist():
    files = [*(ROOT / "streamq").rglob("*.py"), *(ROOT / "streamq").rglob("*.toml")]
    source = "\n".join(file.read_text("utf-8") for file in files)
    named = {ROOT / path for path in re.findall(r"docs/[\w/-]+\.md", source)}
    assert named
    assert named <= set(PAGES)
