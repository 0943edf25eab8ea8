"""The outputs that README.md and docs/attribute.md show. `python -m tests.examples` rewrites them."""

import io
import os
import re
import shlex
from contextlib import chdir, redirect_stdout
from pathlib import Path
from unittest import mock

from nsyspipe.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs" / "attribute.md"]
EXAMPLE = re.compile(r"(?<=```console\n)\$ nsyspipe (attribute traces/[^\n]*)\n.*?(?=```)", re.DOTALL)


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
        return f"$ nsyspipe {example[1]}\n{out.getvalue()}"

    text, examples = EXAMPLE.subn(rerun, page.read_text(encoding="utf-8"))
    assert examples
    return text


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(refreshed(page), encoding="utf-8")
