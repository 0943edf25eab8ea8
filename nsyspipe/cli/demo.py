import typer

app = typer.Typer()

TRACE = "traces/graph_kvcast.sqlite.xz"
UNTRACED_STEP_MS = 4.83  # the server's own timing, just before the recording


@app.command()
def demo() -> None:
    """Attribute a real trace that comes with nsyspipe. It needs no GPU."""
    from nsyspipe.api.attribute import attribute
    from nsyspipe.report.screen import show_result
    from nsyspipe.support.files import bundled

    print("An MoE model decodes on an H100, with one planted fault: each layer casts its whole KV pool.")
    print(f"$ nsyspipe attribute {bundled(TRACE)} --step-ms {UNTRACED_STEP_MS}\n")
    show_result(attribute(bundled(TRACE), step_ms=UNTRACED_STEP_MS).document)
