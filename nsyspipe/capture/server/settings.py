"""A server's settings, from its command line, its YAML file and its switches in the environment."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import yaml

from nsyspipe.capture.processes import Process
from nsyspipe.errors import NsyspipeError
from nsyspipe.servers import GENERIC, candidates, known_servers
from nsyspipe.servers.generic import ServerType, Settings

Flags = dict[str, str | int | float | bool | list[int]]

FLAG = re.compile(r"--?([a-zA-Z][\w.-]*)(?:=(.*))?", re.DOTALL)
SERVE = re.compile(r"(.*[-.])?serve")  # the command or subcommand that the model's name follows
MAX_NESTING = 2
MAX_FILE_BYTES = 1 << 20
START_TIME_ERROR_S = 5  # a process's start is reckoned from the boot, whose time is rounded
ON = ("1", "true", "yes", "y", "on")


def read_settings(process: Process, server: ServerType) -> tuple[dict[str, Any], str | None]:
    """Every setting, keys too, and why some are missing. Pass them through `keep` before they are stored."""
    settings = read_command_line(process.arguments, server)
    name = next(filter(None, map(settings.get, server.settings_file_flags)), None)
    if not name:
        return settings, None
    try:
        document = server.settings_from_file(_read_yaml(process, str(name)))
    except NsyspipeError as error:
        return settings, f"The flags in the server's YAML file are not in the manifest: {error}"
    in_file = flatten(dict(_setting(key, value, server) for key, value in document.items()))
    # A flag replaces the file's whole section of that name.
    sections = {key.partition(".")[0] for key in settings}
    merged = {
        key: value for key, value in in_file.items() if key.partition(".")[0] not in sections
    } | settings
    disputed = [key for key, value in in_file.items() if settings.get(key, value) != value]
    if server.command_line_wins or not disputed:
        return merged, None
    return (
        {key: value for key, value in merged.items() if key not in disputed},
        f"The server's command line and YAML file disagree on {', '.join(disputed)}. Which of them wins "
        "depends on its release, so the manifest has neither value.",
    )


def _read_yaml(process: Process, name: str) -> dict[str, Any]:
    path = process.path(name)
    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise NsyspipeError(f"{name} is gone, or is no plain file of up to {MAX_FILE_BYTES >> 20} MiB.")
        if path.stat().st_mtime > process.started() + START_TIME_ERROR_S:
            raise NsyspipeError(f"{name} has changed since the server started.")
        document = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        raise NsyspipeError(f"{name} cannot be read. Run as the server's user.") from error
    except (yaml.YAMLError, ValueError, RecursionError):  # its message quotes the file, which may hold keys
        raise NsyspipeError(f"{name} is not valid YAML.") from None
    if not isinstance(document, dict):
        raise NsyspipeError(f"{name} does not hold names and values.")
    return {str(key): value for key, value in document.items()}


def read_command_line(arguments: Sequence[str], server: ServerType = GENERIC) -> dict[str, Any]:
    words = [_spelled_out(word, server) for word in arguments]
    settings: dict[str, Any] = {}
    for place, word in enumerate(words):
        values = list(takewhile(lambda following: not FLAG.fullmatch(following), words[place + 1 :]))
        if flag := FLAG.fullmatch(word):
            values = values if flag[2] is None else [flag[2]]
            name, value = _setting(flag[1], values[0] if values else True, server)
            if any(name in each.list_flags for each in candidates(server)):
                value = list(map(_typed, values))
            settings[name] = value
        elif SERVE.fullmatch(word) and values and values[0] != "serve":
            settings.setdefault("model_path", values[0])
    return flatten(settings)


def _spelled_out(word: str, server: ServerType) -> str:
    for each in candidates(server):
        for pattern, meaning in each.respellings.items():
            if match := re.fullmatch(pattern, word):
                return match.expand(meaning)
    return word


def _setting(flag: str, value: Any, server: ServerType) -> tuple[str, Any]:
    head, dot, rest = flag.replace("-", "_").partition(".")
    if value is True and head.startswith("no_"):
        head, value = head.removeprefix("no_"), False
    name = (
        next((each.aliases[head] for each in candidates(server) if head in each.aliases), head) + dot + rest
    )
    return name, _typed(value) if isinstance(value, str) and name not in ("model_path", "revision") else value


def _typed(text: str) -> Any:
    for parse in (int, float, json.loads):
        with suppress(ValueError, RecursionError):
            if (value := parse(text)) is not None:  # "null" is the name of a mode
                return value
    return text


def read_switches(processes: Sequence[Process], server: ServerType) -> dict[str, bool]:
    """Only a front end that has kept its command line has kept its environment, and shows what is unset."""
    environments = [(process.title.role, process.environment()) for process in processes]
    shows_unset = any(role == "front end" and variables for role, variables in environments)
    switches = {}
    for name, default in server.switch_variables.items():
        if text := next((variables[name] for _, variables in environments if name in variables), None):
            switches[name] = text.strip().lower() in ON
        elif shows_unset and default is not None:
            switches[name] = default
    return switches


def flatten(settings: Settings, depth: int = MAX_NESTING) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict) and depth:
            flat |= {f"{name}.{key}": item for key, item in flatten(value, depth - 1).items()}
        elif value is not None:
            flat[name] = value
    return flat


def keep(settings: Settings) -> Flags:
    """Those that some server lists as safe to store."""
    kept = re.compile(
        "|".join(server.kept_flags for server in (GENERIC, *known_servers().values())), re.VERBOSE
    )
    return {
        name: without_credentials(value) if isinstance(value, str) else value
        for name, value in sorted(settings.items())
        if kept.fullmatch(name) and _is_plain(value)
    }


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(type(item) is int for item in value)
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))


def without_credentials(text: str) -> str:
    """A model may be named by a URL with a password or a signature in it."""
    scheme, separator, rest = text.partition("://")
    return scheme + separator + rest.partition("?")[0].rpartition("@")[2]
