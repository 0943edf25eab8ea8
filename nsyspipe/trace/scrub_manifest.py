"""A manifest as it can be shared: with the model, flags and measurements, and no key or folder."""

import re
from dataclasses import replace
from typing import Any

from nsyspipe.capture.server.settings import keep, without_credentials
from nsyspipe.servers import known_servers
from nsyspipe.trace.manifest import Manifest

_SECRET_NAME = re.compile(
    r"(?i)(keys?|token|secrets?|passw(or)?d|credentials?|authorization)$|^env(iron\w*)?$"
)
# `org/model` is a name on the Hub, and no path.
_PATH = re.compile(r"(~[\w.-]*|\.\.?|\w+:/)?/.*|[\w.-]+(/[^/\s]*){2,}", re.DOTALL)
# In a sentence or a JSON text. The audit's cures name the system's own files.
_INNER_PATH = re.compile(
    r"""(?<![\w/.^&~*-])(\w+://|~\w[\w.-]*/|/(?!(sys|proc|etc|dev)/)(?=[\w.-]+/))[^\s"',;]+"""
)
_HUB_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)")
_HOME = re.compile(r"/(home|Users)/[^/\s]+")
_CGROUP = re.compile(r"(?<=/sys/fs/cgroup/)\S+(?=/)")  # named after users, containers and pods


def scrubbed_manifest(manifest: Manifest, traces: list[str]) -> Manifest:
    """A capture stores only flags that are known to be safe. They are sifted again, in case it was edited."""
    switches = {name for server in known_servers().values() for name in server.switch_variables}
    flags = keep(manifest.flags) | {
        name: value for name, value in manifest.flags.items() if name in switches and type(value) is bool
    }
    return replace(
        manifest,
        traces=traces,
        ranks=[replace(rank, title=rank.title * _is_title(rank.title)) for rank in manifest.ranks],
        model=_sifted(manifest.model),
        model_config=_sifted(manifest.model_config),
        flags=_sifted(flags),
        versions=_sifted(manifest.versions),
        audit=_sifted(manifest.audit),
    )


def _is_title(text: str) -> bool:
    """As opposed to a command line."""
    return bool(re.fullmatch(r"[\w:.-]+", text))


def _sifted(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            _without_folders(name): _sifted(item)
            for name, item in value.items()
            if not (_SECRET_NAME.search(name) and _holds_text(item))
        }
    if isinstance(value, list):
        return list(map(_sifted, value))
    return _without_folders(value) if isinstance(value, str) else value


def _holds_text(value: Any) -> bool:
    """`num_experts_per_token` is a size, and no secret."""
    if isinstance(value, dict | list):
        return any(map(_holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str)


def _without_folders(text: str) -> str:
    if _PATH.fullmatch(text):
        return _last_part(text)
    text = _INNER_PATH.sub(lambda path: _last_part(path[0]), _CGROUP.sub("...", text))
    return _HOME.sub("/~", text)


def _last_part(path: str) -> str:
    if cached := _HUB_CACHE.search(path):
        return f"{cached[1]}/{cached[2]}"
    return without_credentials(_HOME.sub("/~", path)).rstrip("/").rpartition("/")[2]
