import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from nsyspipe.cli import units
from nsyspipe.errors import NsyspipeError

app = typer.Typer()

Config = Annotated[
    Path,
    typer.Argument(
        metavar="CONFIG", help="A model's config.json, its folder, or its id in the Hugging Face cache."
    ),
]
Tp = Annotated[int, typer.Option(min=1, help="Tensor-parallel ranks.")]
Batch = Annotated[int, typer.Option(metavar="N", parser=units.count, help="Requests decoded together.")]
Context = Annotated[
    int, typer.Option(metavar="N", parser=units.count, help="Tokens in each request's KV cache.")
]


@app.command()
def floor(
    config: Config,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help='Such as "H100 SXM" or "B200".')] = None,
    bandwidth: Annotated[
        float | None,
        typer.Option(
            metavar="GB/S",
            parser=units.gigabytes_per_second,
            help="One GPU's memory bandwidth, instead of --gpu.",
        ),
    ] = None,
    tflops: Annotated[
        float | None, typer.Option(metavar="N", help="One GPU's dense 16-bit peak, instead of --gpu.")
    ] = None,
    phase: Annotated[
        Literal["decode", "prefill"], typer.Option(help="A prefill has --batch prompts of --context tokens.")
    ] = "decode",
    batch: Batch = 1,
    context: Context = 1024,
    tp: Tp = 1,
    dp: Annotated[int, typer.Option(min=1, help="Replicas of --tp ranks each. They share the batch.")] = 1,
    ep: Annotated[bool, typer.Option("--ep", help="The experts are divided over all replicas.")] = False,
    pp: Annotated[int, typer.Option(min=1, help="Pipeline stages.")] = 1,
    dcp: Annotated[int, typer.Option(min=1, help="Ranks that divide a request's cache by tokens.")] = 1,
    draft_tokens: Annotated[
        int, typer.Option(min=0, help="Speculative tokens that a step verifies for each request.")
    ] = 0,
    mtp: Annotated[
        bool, typer.Option("--mtp", help="The checkpoint's own MTP layer drafts them: count its passes.")
    ] = False,
    quantization: Annotated[
        str | None, typer.Option(metavar="METHOD", help="As given to the server, such as fp8.")
    ] = None,
    kv_cache_dtype: Annotated[
        str, typer.Option(metavar="DTYPE", help="As given to the server; auto follows the checkpoint.")
    ] = "auto",
    state_dtype: Annotated[
        Literal["float32", "bfloat16", "float16", "fp8", "int8"] | None,
        typer.Option(help="Of linear attention's state; by default the config's, or float32."),
    ] = None,
    overrides: Annotated[
        str, typer.Option(metavar="JSON", help="Changes to the config, as given to the server.")
    ] = "{}",
    operators: Annotated[
        bool, typer.Option("--operators", help="List each operator on one rank, in place of the parts.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Give the least time that a step can take."""
    from msgspec import convert

    from nsyspipe.api.floor import floor
    from nsyspipe.floor.result import Floor
    from nsyspipe.report.floor import render

    result = floor(
        config,
        gpu=gpu,
        bandwidth=bandwidth,
        tflops=tflops,
        phase=phase,
        batch=batch,
        context=context,
        tp=tp,
        dp=dp,
        ep=ep,
        pp=pp,
        dcp=dcp,
        draft_tokens=draft_tokens,
        mtp=mtp,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        state_dtype=state_dtype,
        overrides=_json_object(overrides),
    )
    print(json.dumps(result, indent=2) if as_json else render(convert(result, Floor), by_operator=operators))


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise NsyspipeError("""--overrides must be a JSON object, such as '{"num_hidden_layers": 4}'.""")
