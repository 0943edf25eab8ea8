"""The command line. Commands import their stages when they run, so that `--help` is quick."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from typing import Annotated

import typer

from nsyspipe.cli import (
    attribute,
    audit,
    bench,
    canary,
    capture,
    classify,
    demo,
    diff,
    doctor,
    export,
    floor,
    launch,
    recipes,
    refserver,
    scrub,
)
from nsyspipe.errors import NsyspipeError
from nsyspipe.support.streams import PipeSafe
from nsyspipe.support.text import printable

app = typer.Typer(
    help="Find out where an LLM server's step goes, and what to fix first.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
_MAIN = (capture, attribute, diff, demo, doctor, launch, scrub, export)
_LAB = (floor, bench, audit, canary, classify, recipes, refserver)
for module in (*_MAIN, *_LAB):
    app.add_typer(module.app)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("nsyspipe", version("nsyspipe"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, by default the one in `sys.argv`, and return its exit status."""
    with redirect_stdout(PipeSafe(sys.stdout)), redirect_stderr(PipeSafe(sys.stderr)):
        try:
            try:
                app(arguments, prog_name="nsyspipe")
            finally:
                sys.stdout.flush()
        except SystemExit as end:  # how typer ends every command
            if not isinstance(end.code, int):
                raise
            return end.code
        except (NsyspipeError, OSError) as error:
            with suppress(OSError):
                print("nsyspipe:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
    return 2
