"""Account for every millisecond of an LLM server's decode step.

The names in `__all__`, and those of `nsyspipe.canary`, are the whole public API.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nsyspipe.api.attribute import attribute, classify
    from nsyspipe.api.diff import diff
    from nsyspipe.api.floor import floor
    from nsyspipe.api.frames import Result
    from nsyspipe.errors import NsyspipeError

__all__ = ["NsyspipeError", "Result", "attribute", "classify", "diff", "floor"]

# Loaded on first use: the canary runs in a server's Python, which may have no polars.
_MODULES = {
    "NsyspipeError": "errors",
    "Result": "api.frames",
    "attribute": "api.attribute",
    "classify": "api.attribute",
    "diff": "api.diff",
    "floor": "api.floor",
}

if not TYPE_CHECKING:
    # Python binds a subpackage to its name when it first loads it, which would hide the function `floor`.
    import_module("nsyspipe.floor")
    globals().pop("floor", None)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'nsyspipe' has no attribute {name!r}")
        return getattr(import_module(f"nsyspipe.{_MODULES[name]}"), name)
