"""Kernel categories, from ordered rules. The rules and their format: `rules.toml`, docs/rules.md."""

import difflib
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from nsyspipe.analysis.kernels.symbols import words
from nsyspipe.errors import NsyspipeError
from nsyspipe.support.files import read_text
from nsyspipe.support.text import shorten

CATEGORIES = (
    "gemm", "gemm_fp4", "moe", "attention", "quant", "norm", "sampling", "elementwise", "memory", "comm",
)  # fmt: skip
UNEXPLAINED = "unexplained"
TRAITS = (
    "fp4", "moves_data", "normalises", "adds", "pairwise",
    "attends_prefill", "attends_decode", "grid_is_tokens", "gathers_rows", "grid_is_requests",
    "grid_y_is_requests",
)  # fmt: skip
BUILT_IN = Path(__file__).with_name("rules.toml")
MAX_FILE_CHARS = 256 << 10
MAX_RULES = 1000

_TESTS = ("words", "name", "unless")
_KEYS = {"rule": ("id", "category", *_TESTS), "trait": ("id", "categories", *_TESTS)}


@dataclass(frozen=True)
class Rule:
    id: str
    category: str
    fits: pl.Expr


@dataclass(frozen=True)
class Trait:
    id: str
    fits: pl.Expr


@dataclass(frozen=True)
class Rules:
    rules: tuple[Rule, ...]
    traits: tuple[Trait, ...]


def load_rules(user_files: Sequence[Path] = ()) -> Rules:
    """The user's rules, in the order given, and then the built-in ones."""
    files = [_read(path) for path in (*user_files, BUILT_IN)]
    return Rules(
        tuple(rule for file in files for rule in file.rules),
        tuple(trait for file in files for trait in file.traits),
    )


def classify(names: pl.Series, rules: Rules) -> pl.DataFrame:
    """A row for each name, in order: name, category, rule (the first that fits) and the TRAITS."""
    given = names.cast(pl.String).rename("name").to_frame()
    distinct = given["name"].unique()
    first = pl.coalesce(pl.when(rule.fits).then(index) for index, rule in enumerate(rules.rules))
    ids = pl.Series([rule.id for rule in rules.rules])
    categories = pl.Series([rule.category for rule in rules.rules])
    found = (
        pl.LazyFrame([distinct, pl.Series("words", [words(name or "") for name in distinct], pl.String)])
        .with_columns(first=first)
        .with_columns(
            category=pl.lit(categories).gather("first").fill_null(UNEXPLAINED),
            rule=pl.lit(ids).gather("first"),
        )
        .with_columns(
            pl.any_horizontal(trait.fits for trait in rules.traits if trait.id == name)
            .fill_null(False)
            .alias(name)
            for name in TRAITS
        )
        .drop("words", "first")
        .collect(engine="in-memory")
    )
    return given.join(found, on="name", how="left", nulls_equal=True, maintain_order="left")


class _Mistake(Exception):
    """What is wrong with one entry; the reader adds where it is."""


def _read(path: Path) -> Rules:
    rules, traits = [], []
    for kind, entries in _tables(path).items():
        for number, entry in enumerate(entries, 1):
            try:
                for key in entry:
                    _choice(key, _KEYS[kind], "key")
                fits = _condition(entry, check=path != BUILT_IN)
                if kind == "rule":
                    category = _choice(entry.get("category"), CATEGORIES, "category")
                    rules.append(Rule(str(entry.get("id", f"{path.name}:{number}")), category, fits))
                else:
                    traits.append(Trait(_choice(entry.get("id"), TRAITS, "id"), fits))
            except _Mistake as mistake:
                label = f" ({shorten(str(entry['id']), 60)})" if "id" in entry else ""
                raise NsyspipeError(f"{path}, {kind} {number}{label}: {mistake}") from mistake
    return Rules(tuple(rules), tuple(traits))


def _tables(path: Path) -> dict[str, list[dict[str, Any]]]:
    form = "A rule is three lines: [[rule]], category = \"gemm\" and name = 'my_kernel'."
    text = read_text(path)
    if len(text) > MAX_FILE_CHARS:
        raise NsyspipeError(f"{path} is over the limit of {MAX_FILE_CHARS >> 10} KiB for rules.")
    try:
        tables = tomllib.loads(text)
    except RecursionError as error:
        raise NsyspipeError(f"{path} is nested too deeply. {form}") from error
    except ValueError as error:
        raise NsyspipeError(
            f"{path} is not valid TOML: {error}. {form} Patterns need straight single quotes."
        ) from error
    for kind, entries in tables.items():
        if kind not in _KEYS or not isinstance(entries, list) or any(type(e) is not dict for e in entries):
            raise NsyspipeError(f"{path}: {shorten(kind, 60)!r} is not a [[rule]] or a [[trait]]. {form}")
    if sum(map(len, tables.values())) > MAX_RULES:
        raise NsyspipeError(f"{path} is over the limit of {MAX_RULES} rules. Give a rule a list of patterns.")
    return tables


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _choice(value: object, allowed: Collection[str], what: str) -> str:
    if isinstance(value, str) and value in allowed:
        return value
    cause = f"it has no {what}." if value is None else f"unknown {what} {shorten(repr(value), 60)}."
    close = difflib.get_close_matches(str(value).lower(), allowed, 1)
    cure = f"Write {close[0]!r}." if close and value else f"Write one of: {', '.join(allowed)}."
    raise _Mistake(f"{cause} {cure}")


def _condition(entry: dict[str, Any], check: bool) -> pl.Expr:
    """Patterns run in polars, whose regular expressions take linear time: none can hang."""
    if not entry.keys() & {"words", "name", "categories"}:
        raise _Mistake("it has no pattern. Add name = '...' or words = '...'.")
    tests = []
    if "categories" in entry:
        within = [_choice(each, CATEGORIES, "category") for each in _listed(entry["categories"])]
        tests.append(pl.col("category").is_in(within))
    for key in filter(entry.__contains__, _TESTS):
        patterns = _listed(entry[key])
        if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
            raise _Mistake(f"{key} must be a pattern in quotes, or a list of them.")
        if key == "words":
            patterns = [pattern.replace(" ", " ?") for pattern in patterns]
        if check:
            for pattern in patterns:
                _check(key, pattern)
        # Ignoring case is slow to compile, and the built-in words are in lower case already.
        flags = "(?i)" if check or key != "words" else ""
        regex = flags + "|".join(f"(?:{pattern})" for pattern in patterns)
        if check:
            _check(key, regex)
        found = pl.col("words" if key == "words" else "name").str.contains(regex)
        tests.append(~found if key == "unless" else found)
    return pl.all_horizontal(tests)


def _check(key: str, regex: str) -> None:
    if key == "words" and ("_" in regex or "::" in regex):
        raise _Mistake(
            "words have spaces between them, and no _ or ::. Use spaces, or name instead of words."
        )
    if not regex.isprintable():
        raise _Mistake(
            f"{key} holds a control character. Use single quotes, which keep a backslash as typed."
        )
    try:
        fits_anything = pl.Series(["", "\0"]).str.contains(regex).any()
    except pl.exceptions.PolarsError as error:
        lines = str(error).splitlines()
        cause = next((line for line in lines if line.startswith("error: ")), lines[0]).removeprefix("error: ")
        raise _Mistake(
            f"{key} is not a usable regular expression: {shorten(cause, 120).rstrip('.')}. "
            r"Write \( \[ \* \+ for those characters themselves."
        ) from error
    if fits_anything:
        raise _Mistake(
            f"{key} fits every kernel, which would hide unexplained time. Name a part of the kernel."
        )
