"""Numbers as people type them, such as `95ms` and `128k`. Each function is a `parser` for `typer.Option`."""

import re

import typer

_NUMBER = r"\+?([\d_.]+(?:e[+-]?\d+)?)"
_LARGEST = 1e15
_MS = {"ns": 1e-6, "us": 1e-3, "µs": 1e-3, "μs": 1e-3, "ms": 1, "s": 1e3, "sec": 1e3, "min": 6e4}


def ms(typed: str | float) -> float:
    return _amount(typed, {"": 1, **_MS}, "a time, such as 95, 95ms or 0.095s")


def seconds(typed: str | float) -> float:
    return _amount(typed, {"": 1e3, **_MS}, "a time, such as 2, 2s or 500ms") / 1e3


def gigabytes_per_second(typed: str | float) -> float:
    return _amount(typed, {"": 1, "gb/s": 1, "tb/s": 1e3}, "a bandwidth, such as 3350, 3350GB/s or 3.35TB/s")


def count(typed: str | int) -> int:
    """1 or more. `k` is 1024, as in a model's context length."""
    wanted = "a whole number from 1, such as 8192 or 8k"
    number = _amount(typed, {"": 1, "k": 2**10, "m": 2**20}, wanted)
    if number % 1:
        raise typer.BadParameter(f"{typed!r} is not {wanted}.")
    return int(number)


def counts(typed: str) -> list[int]:
    """A list such as `1k,8k`. Declare the option as `str`, and call this on it."""
    return [count(part) for part in typed.split(",")]


def _amount(typed: str | float, units: dict[str, float], wanted: str) -> float:
    parts = re.fullmatch(rf"{_NUMBER}\s*(\D*)", str(typed).strip().lower())
    try:
        amount = float(parts[1]) * units[parts[2]] if parts else 0.0
    except (KeyError, ValueError):
        amount = 0.0
    if not 0 < amount < _LARGEST:
        raise typer.BadParameter(f"{typed!r} is not {wanted}.")
    return amount
