import typer

app = typer.Typer()

CAPTURE = "traces/servers/sglang_no_overlap"


@app.command()
def demo() -> None:
    """Attribute a capture of a real SGLang that comes with nsyspipe. It needs no GPU."""
    from nsyspipe.api.attribute import attribute
    from nsyspipe.report.screen import show_result
    from nsyspipe.support.files import bundled

    print("A real SGLang on an H200, started with one wrong flag:")
    print(f"$ nsyspipe attribute {bundled(CAPTURE)}\n")
    show_result(attribute(bundled(CAPTURE)).document)
