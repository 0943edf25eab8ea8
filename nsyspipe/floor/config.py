"""Reading a Hugging Face config, and its values with their types checked."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nsyspipe.errors import NsyspipeError
from nsyspipe.floor.hub import own_cache, snapshot
from nsyspipe.support.files import read_json_object
from nsyspipe.support.text import shorten

MAX_SIZE = 1 << 31
EXPORT_FILE = "hf_quant_config.json"
WEIGHTS_INDEX = "model.safetensors.index.json"
EXPORT_APPLIED = "_hf_quant_config_applied"  # a key that `read_config` adds if that file lies beside


def read_config(path: Path) -> dict[str, Any]:
    """Read a config, a model's folder or a cached Hugging Face id, with hf_quant_config.json merged in."""
    if (
        re.fullmatch(r"\w[\w.-]{0,95}/[\w.-]{1,96}", str(path))
        and path.suffix != ".json"
        and not path.exists()
    ):
        model_id, path = str(path), snapshot(own_cache(), str(path))
        if not path.is_dir():
            raise NsyspipeError(
                f"{model_id} is neither a path nor a model in the Hugging Face cache, {own_cache()}. "
                "Download its config.json and, if it has one, its hf_quant_config.json."
            )
    if path.is_dir():
        path = path / "config.json"
    config = read_json_object(path)
    # Not resolved: in the Hugging Face cache each file is a link into a folder of blobs.
    beside = path.parent / EXPORT_FILE
    if beside == path:
        raise NsyspipeError(f"{path} holds no shapes. Give the config.json beside it, or their folder.")
    if not (beside.exists() or beside.is_symlink()):
        return config
    # A config with a name of its own is one of several, and the file may be any of those models'.
    if path.name != "config.json":
        return config | {EXPORT_APPLIED: False}
    exported = Fields(read_json_object(beside), beside.name)
    exported = exported.section("quantization") or exported
    index = path.parent / WEIGHTS_INDEX
    if exported.has("quant_algo") and index.is_file() and b"_scale" not in index.read_bytes():
        raise NsyspipeError(
            f"{beside} is another model's: {WEIGHTS_INDEX} beside it lists no quantised weights. "
            "Give each model a folder of its own."
        )
    inline = Fields(config).section("quantization_config")
    merged = {
        "quant_method": "modelopt",
        **(inline.values if inline else {}),
        **{key: value for key, value in exported.values.items() if value is not None},
    }
    return config | {"quantization_config": merged, EXPORT_APPLIED: True}


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As the servers do it: `text_config` is updated, and any other key replaced."""
    changed = {**config, **overrides}
    inner, changes = config.get("text_config"), overrides.get("text_config")
    if isinstance(inner, dict) and isinstance(changes, dict):
        changed["text_config"] = inner | changes
    return changed


@dataclass(frozen=True)
class Fields:
    """One JSON object of a config. A null counts as absent, as it does in `transformers`."""

    values: Mapping[str, Any]
    where: str = "the model's config"

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def wrong(self, key: str, wanted: str) -> NsyspipeError:
        if not self.has(key):
            return NsyspipeError(f"{self.where} has no {key!r}. Add it, as {wanted}.")
        found = shorten(json.dumps(self.values[key], ensure_ascii=False), 60)
        return NsyspipeError(f"{key!r} in {self.where} is {found}, but must be {wanted}.")

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_SIZE) -> int:
        value = self.values[key] if self.has(key) else default
        if type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            raise self.wrong(key, f"a whole number from {least} to {most}")
        return value

    def count(self, key: str) -> int:
        return self.size(key, 0, least=0)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.values[key] if self.has(key) else default
        if not isinstance(value, bool):
            raise self.wrong(key, "true or false")
        return value

    def choice(self, key: str, known: Collection[str], default: str | None = None) -> str:
        value = self.values[key] if self.has(key) else default
        if not isinstance(value, str) or value.lower() not in known:
            raise self.wrong(key, f"one that nsyspipe understands: {', '.join(sorted(known))}")
        return value.lower()

    def list_of(self, key: str, kind: type) -> list[Any]:
        value = self.values[key] if self.has(key) else []
        if not isinstance(value, list) or any(type(item) is not kind for item in value):
            raise self.wrong(key, "a list of " + ("whole numbers" if kind is int else "strings"))
        return value

    def of_layer(self, key: str, index: int, known: Collection[str]) -> str | None:
        """The entry of a list that has one for each layer; None if there is no such list."""
        if not self.has(key):
            return None
        entries: list[str] = self.list_of(key, str)
        if index >= len(entries) or entries[index] not in known:
            raise self.wrong(key, f"a list with, for each layer, one of: {', '.join(sorted(known))}")
        return entries[index]

    def section(self, key: str) -> "Fields | None":
        if not self.has(key):
            return None
        if not isinstance(self.values[key], dict):
            raise self.wrong(key, "a JSON object")
        return Fields(self.values[key], f"{key!r} of {self.where}")

    def sections(self, key: str) -> dict[str, "Fields"]:
        parent = self.section(key) or Fields({})
        return {name: child for name in parent.values if (child := parent.section(name))}
