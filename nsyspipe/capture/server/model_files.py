"""Finding the config.json of the model that a process serves, without the network."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from nsyspipe.capture.processes import Process
from nsyspipe.capture.server.settings import without_credentials
from nsyspipe.errors import NsyspipeError
from nsyspipe.floor.config import read_config
from nsyspipe.floor.hub import HUB_CACHES, snapshot


def read_model_config(process: Process, name: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """`name` is a folder or a Hugging Face repository."""
    caches = [
        value + below for variable, below in HUB_CACHES.items() if (value := process.variable(variable))
    ]
    folders = [process.path(name)]
    for cache in filter(None, (settings.get("download_dir"), *caches[:1])):
        folders.append(snapshot(process.path(str(cache)), name, str(settings.get("revision", "main"))))
    for folder in folders:
        with suppress(OSError):
            if (folder / "config.json").is_file():
                return read_config(folder)
    raise NsyspipeError(f"no config.json was found for {without_credentials(name)}.")
