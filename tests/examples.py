"""The outputs of `attribute` that the docs show. `python -m tests.examples` rewrites them.

An excerpt has `...` for what it leaves out. Its parts are whole sections, found again by their first word.
"""

import io
import os
import re
import shlex
from contextlib import chdir, redirect_stdout
from pathlib import Path
from unittest import mock

from nsyspipe.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs" / f"{name}.md" for name in ("attribute", "steps", "method"))]
EXAMPLE = re.compile(r"(?<=```console\n)\$ nsyspipe (attribute traces/[^\n]*)\n.*?(?=```)", re.DOTALL)


def excerpt(output, shown):
    parts = shown.split("...\n")
    if len(parts) == 1:
        return output
    sections = output.split("\n\n")
    openings = [section.split()[0] for section in sections]

    def again(part):
        first = openings.index(part.split()[0])
        return "\n\n".join(sections[first : first + 1 + part.count("\n\n")]) + "\n"

    return "...\n".join(part and again(part) for part in parts)


def refreshed(page):
    def rerun(example):
        environment = {key: value for key, value in os.environ.items() if "COLOR" not in key} | {
            "COLUMNS": "100"
        }
        with (
            chdir(ROOT),
            mock.patch.dict(os.environ, environment, clear=True),
            redirect_stdout(io.StringIO()) as out,
        ):
            assert main(shlex.split(example[1])) == 0
        command, shown = example[0].split("\n", 1)
        return f"{command}\n{excerpt(out.getvalue(), shown)}"

    text, examples = EXAMPLE.subn(rerun, page.read_text(encoding="utf-8"))
    assert examples
    return text


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(refreshed(page), encoding="utf-8")
