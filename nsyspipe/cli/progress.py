"""While a command works, one line on a terminal says what it is doing. A pipe or a log gets nothing.

Code reports a stage with `logging.getLogger(__name__).info(...)`, which Python programs can follow too.
"""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from nsyspipe.support.text import printable

QUIET_SECONDS = 0.7  # quicker work needs no progress


class _Stage(logging.Handler):
    def __init__(self, doing: str) -> None:
        super().__init__()
        self.doing = doing

    def emit(self, record: logging.LogRecord) -> None:
        self.doing = record.getMessage()


@contextmanager
def progress(doing: str) -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    logger, stage, done = logging.getLogger("nsyspipe"), _Stage(doing), threading.Event()
    level = logger.level
    drawing = threading.Thread(target=_draw, args=(stage, done), daemon=True)
    logger.setLevel(logging.INFO)
    logger.addHandler(stage)
    drawing.start()
    try:
        yield
    finally:
        done.set()
        drawing.join()
        logger.removeHandler(stage)
        logger.setLevel(level)


def _draw(stage: _Stage, done: threading.Event) -> None:
    began = time.monotonic()
    if done.wait(QUIET_SECONDS):
        return
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    console = Console(file=sys.stderr)
    spinner = Spinner("line" if console.options.ascii_only else "dots")
    with Live(spinner, console=console, transient=True, auto_refresh=False, redirect_stdout=False) as live:
        while not done.is_set():
            spinner.update(text=Text(f"{time.monotonic() - began:.0f} s  {printable(stage.doing)}"))
            live.refresh()
            done.wait(0.1)
