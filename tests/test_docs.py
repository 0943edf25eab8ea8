import re
from pathlib import Path

import pytest
import typer.main

from nsyspipe.cli import app
from tests import examples

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "traces" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(command, path="nsyspipe"):
    yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, name)


def test_links_lead_somewhere():
    links = [
        (page.parent / path if path else page, anchor)
        for page in PAGES
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert links
    assert [target for target, _ in links if not target.exists()] == []
    assert [(target, anchor) for target, anchor in links if anchor and anchor not in anchors(target)] == []


def test_every_command_and_flag_is_in_the_manual():
    manual = "\n".join(page.read_text() for page in PAGES)
    missing = [
        f"{name} {' '.join(spellings)}"
        for name, command in commands(typer.main.get_command(app))
        for spellings in ([name], *(each.opts for each in command.params if each.opts[0].startswith("-")))
        if not any(re.search(rf"(?<![\w-]){spelling}(?![\w-])", manual) for spelling in spellings)
    ]
    assert missing == []


@pytest.mark.parametrize("page", examples.PAGES, ids=lambda page: page.name)
def test_the_outputs_shown_are_real(page):
    assert page.read_text(encoding="utf-8") == examples.refreshed(page), "run `python -m tests.examples`"


def test_the_demo_prints_what_the_readme_shows(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    _, report = cli("demo").stdout.split("\n\n", 1)
    assert "--disable-overlap-schedule" in report
    assert report in (ROOT / "README.md").read_text(encoding="utf-8")
