import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from nsyspipe.cli import units
from nsyspipe.refserver.settings import Device, Fault, Settings

app = typer.Typer()


def _sleep_ms(typed: str | float) -> float:
    ms = 0.0 if re.fullmatch(r"[0.]*0[0.]*(ms)?", str(typed)) else units.ms(typed)
    if ms > 60_000:
        raise typer.BadParameter(f"{typed} is over a minute.")
    return ms


@app.command()
def refserver(
    tp: Annotated[int, typer.Option(min=1, max=64, help="Ranks. They share GPUs if there are too few.")] = 1,
    dp_size: Annotated[int, typer.Option(min=1, max=8, help="Replicas, which take requests in turn.")] = 1,
    port: Annotated[int, typer.Option(min=0, max=65535, help="Port on 127.0.0.1; 0 for any.")] = 30000,
    device: Annotated[Device, typer.Option(help="With none, a step is a sleep.")] = Device.CUDA,
    model_path: Annotated[
        Path | None, typer.Option(help="Folder of a qwen2_moe config.json, which is written if missing.")
    ] = None,
    overlap: Annotated[
        bool, typer.Option("--overlap", help="Launch each step before reading the last one's tokens.")
    ] = False,
    fault: Annotated[list[Fault] | None, typer.Option(help="Plant a fault. Repeat for several.")] = None,
    max_running_requests: Annotated[int, typer.Option(min=1, max=1024, help="Largest batch.")] = 16,
    max_total_tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N", parser=units.count, help="Cache that a replica's requests reserve their tokens in."
        ),
    ] = None,
    step_ms: Annotated[
        float, typer.Option(metavar="MS", parser=_sleep_ms, help="The sleep of --device none.")
    ] = 5.0,
    api_key: Annotated[str | None, typer.Option(help="Key that requests must carry.")] = None,
    admin_api_key: Annotated[
        str | None, typer.Option(help="Key for the pause and profile routes, which are locked without it.")
    ] = None,
    disaggregation_mode: Annotated[
        Literal["null", "decode"], typer.Option(help="A decode node refuses requests that no router sent.")
    ] = "null",
) -> None:
    """Run a small MoE server with random weights, to try captures on."""
    from nsyspipe.refserver.serve import serve

    serve(
        Settings(
            tp=tp,
            dp=dp_size,
            port=port,
            device=device,
            model_path=model_path,
            overlap=overlap,
            faults=frozenset(fault or ()),
            max_running_requests=max_running_requests,
            max_total_tokens=max_total_tokens,
            step_ms=step_ms,
            api_key=api_key,
            admin_api_key=admin_api_key,
            decode_node=disaggregation_mode == "decode",
        )
    )
