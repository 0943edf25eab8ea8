import json
import re
from pathlib import Path
from typing import Annotated

import typer

from nsyspipe.cli.analysis_options import Rules
from nsyspipe.cli.outputs import check_page
from nsyspipe.cli.progress import progress
from nsyspipe.errors import NsyspipeError

app = typer.Typer()

_RUNS = (
    "Each is a trace, a capture's folder, or a result saved from `attribute --json`. "
    "For several runs a side: A1 A2 A3 vs B1 B2 B3."
)
_STEP = "Exit with 1 if the step is this much slower, and with 3 if that cannot be told from noise."


@app.command()
def diff(
    runs: Annotated[list[Path], typer.Argument(metavar="BEFORE AFTER", help=_RUNS)],
    fail_above: Annotated[str | None, typer.Option(metavar="N%", help=_STEP)] = None,
    fail_p99_above: Annotated[str | None, typer.Option(metavar="N%", help="The same for its p99.")] = None,
    fail_prefill_above: Annotated[
        str | None, typer.Option(metavar="N%", help="The same for a prefill step.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page with charts.")] = None,
    rules: Rules = None,
) -> None:
    """Say what changed between two recordings, and whether it is more than noise."""
    from nsyspipe.api.diff import diff_runs
    from nsyspipe.report.diff import sections
    from nsyspipe.report.document import as_markdown
    from nsyspipe.report.terminal import show
    from nsyspipe.result import to_dict
    from nsyspipe.support.files import write_text

    if as_json and markdown:
        raise NsyspipeError("--json and --markdown both write to standard output. Give one of them.")
    before, after = _sides(runs)
    percentages = limits(fail_above, fail_p99_above, fail_prefill_above)
    if html:
        check_page(html, [*before, *after, *(rules or ())])
    with progress("Starting"):
        document = diff_runs(before, after, rules or (), percentages)
    if html:
        from nsyspipe.report.html import diff_page

        write_text(html, diff_page(document))
    if as_json:
        print(json.dumps(to_dict(document), indent=2))
    elif markdown:
        print(as_markdown(sections(document, one_paragraph=True)))
    else:
        show(sections(document))
    if document.gate:
        raise typer.Exit(document.gate.exit_status)


def _sides(runs: list[Path]) -> tuple[list[Path], list[Path]]:
    if len(runs) == 2:
        return runs[:1], runs[1:]
    if runs.count(Path("vs")) != 1 or Path("vs") in (runs[0], runs[-1]):
        raise NsyspipeError("diff takes BEFORE AFTER, or several runs a side: A1 A2 A3 vs B1 B2 B3.")
    middle = runs.index(Path("vs"))
    sides = runs[:middle], runs[middle + 1 :]
    if any(len({path.resolve() for path in side}) < len(side) for side in sides):
        raise NsyspipeError("a side names one run twice, which would hide its noise. Name each run once.")
    return sides


def limits(step: str | None, p99: str | None, prefill: str | None) -> dict[str, float]:
    from nsyspipe.analysis.diff.gate import FLAGS

    typed = {"step": step, "p99": p99, "prefill": prefill}
    return {figure: _percentage(FLAGS[figure], text) for figure, text in typed.items() if text is not None}


def _percentage(flag: str, text: str) -> float:
    typed = re.fullmatch(r"\s*\+?(\d+\.?\d*|\.\d+)\s*(%?)\s*", text)
    if not typed:
        raise NsyspipeError(f"{flag} is {text!r}. Give a percentage, such as 5% or 2.5%.")
    number = float(typed[1])
    if not typed[2] and 0 < number < 1:
        raise NsyspipeError(f"{flag} {text} could mean {number:g}% or {100 * number:g}%. Add the % sign.")
    return number
