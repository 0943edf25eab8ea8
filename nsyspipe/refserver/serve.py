"""Starts the ranks and the HTTP front end, and ends them together."""

import importlib.util
import json
import signal
import sys
import tempfile
import threading
from contextlib import ExitStack
from multiprocessing.connection import wait
from pathlib import Path

from nsyspipe.errors import NsyspipeError
from nsyspipe.refserver.ranks import Ranks
from nsyspipe.refserver.routes import FrontEnd
from nsyspipe.refserver.settings import TINY, Device, Settings, Shape, read_shape
from nsyspipe.support.files import write_text


def _prepare_model(folder: Path, device: Device) -> Shape:
    if not (folder / "config.json").exists():
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise NsyspipeError(f"cannot make the folder {folder}: {error.strerror}.") from error
        default = TINY if device is Device.CPU else Shape()
        write_text(folder / "config.json", json.dumps(default.config(), indent=2) + "\n")
    return read_shape(folder)


def serve(settings: Settings) -> None:
    if settings.device is not Device.NONE and not importlib.util.find_spec("torch"):
        raise NsyspipeError("PyTorch is not installed. Install it, or run without a model: --device none.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="nsyspipe-refserver-")))
        model_path = (settings.model_path or scratch / "model").absolute()
        shape = _prepare_model(model_path, settings.device)
        if settings.device is not Device.NONE:
            shape.check_sharding(settings.tp)
        front_end = cleanup.enter_context(FrontEnd(settings, shape, model_path))
        try:
            front_end.server_bind()
        except OSError as error:
            raise NsyspipeError(
                f"cannot listen on port {settings.port}: {error.strerror}. Choose another with --port."
            ) from error
        for replica in range(settings.dp):
            front_end.replicas.append(ranks := Ranks(settings, shape, scratch / f"store-{replica}", replica))
            cleanup.callback(ranks.kill)
        for ranks in front_end.replicas:
            ranks.wait_ready()
        front_end.server_activate()
        threading.Thread(target=front_end.serve_forever, daemon=True).start()
        print(f"ready on http://127.0.0.1:{front_end.server_port}", flush=True)
        wait([ending for ranks in front_end.replicas for ending in ranks.start_relay()])
        raise NsyspipeError("a rank has died, so the server stops.")
