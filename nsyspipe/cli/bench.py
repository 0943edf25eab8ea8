import importlib.util
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from nsyspipe.cli.floor import Batch, Config, Context, Tp
from nsyspipe.cli.outputs import check_bench_output
from nsyspipe.errors import NsyspipeError

app = typer.Typer()


@app.command()
def bench(
    config: Config,
    tp: Tp = 1,
    batch: Batch = 1,
    context: Context = 1024,
    share_gpu: Annotated[
        bool,
        typer.Option("--share-gpu", help="With too few GPUs, run the all-reduce with ranks sharing them."),
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save the JSON, for attribute --bench."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time the parts of a decode step alone, at one rank's shapes."""
    from msgspec import to_builtins

    from nsyspipe.floor.architectures import describe
    from nsyspipe.floor.config import read_config
    from nsyspipe.floor.roofline import check_workload
    from nsyspipe.report.bench import render
    from nsyspipe.support.files import write_text

    model = describe(read_config(config))
    check_workload(model, tp, batch, context)
    if output:
        check_bench_output(output)
    if not importlib.util.find_spec("torch"):
        raise NsyspipeError("the benchmark needs PyTorch. Install it with: pip install 'nsyspipe[torch]'")
    from nsyspipe.bench.run import find_cards, run

    result = run(
        model,
        find_cards(tp),
        tp=tp,
        batch=batch,
        context=context,
        share_gpu=share_gpu,
        progress=lambda text: print(text, file=sys.stderr),
    )
    text = json.dumps(to_builtins(result), indent=2)
    print(text if as_json else render(result))
    if output:
        write_text(output, text + "\n")
