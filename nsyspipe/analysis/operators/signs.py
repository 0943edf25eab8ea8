"""What a kernel's name says about its role: more than its category, and far less than which matrix it is."""

import re
from enum import Enum, auto
from typing import NamedTuple

import polars as pl

from nsyspipe.analysis.kernels.symbols import words
from nsyspipe.trace.model import OpKind


class Kind(Enum):
    PRODUCT = auto()  # a dense matrix product
    FP4_PRODUCT = auto()
    ROUTER_PRODUCT = auto()
    ROUTING = auto()  # picks the experts
    EXPERTS = auto()  # their products, and the sorting around them
    ATTENTION = auto()  # with rotary embedding and the store to the cache
    LINEAR_ATTENTION = auto()
    SCORING = auto()  # the sparse indexer's pass over its cache
    INDEXING = auto()  # its other kernels, which store keys and pick tokens
    NORM = auto()
    ACTIVATION = auto()
    SAMPLING = auto()
    UNKNOWN = auto()
    MINOR = auto()  # may come anywhere


class Sign(NamedTuple):
    kind: Kind
    role: str | None = None  # if the name alone tells it
    serves: int = 0  # 1: it prepares the next product's input; -1: it finishes the last product


def _finds(*patterns: str) -> re.Pattern[str]:
    """In a kernel's words. As in rules.toml, a space also matches no space."""
    return re.compile("|".join(patterns).replace(" ", " ?"))


_REDUCES = _finds(r"split k reduc", r"^reduce 1 block", r"\breduce split k", r"^epilogue impl")
_MULTIPLIES = _finds("gemm", "gemv", "mat mul")
_ROUTES = _finds("top k", r"\brout", "gating", r"\bgate\b", "soft max", "sigmoid", "noaux")
_SCORES = _finds("(mqa|index) logits", r"\bindex (block )?scores?\b", r"fp8 index\b", "mqa top k")
_INDEXES = _finds("indexer", r"\bindex [kq]\b", "top k", "hadamard", "clean logits", r"\bk and s\b")
_ATTENDS = _finds("attn", "attention", "mla", "fmha")
_LINEAR = _finds(
    "delta rule", r"\b(gdn|kda)\b", "qkvz", "causal conv", "recurrent", r"\bchunk ", "recompute w u",
    "solve tril", "merge 16x16", r"\bpost conv\b", "selective (scan|state)",
)  # fmt: skip
_ACTIVATES = _finds("act and mul", "silu", "gelu", r"\brelu", "swiglu", "geglu", "activation")
_COLLECTIVES = {
    "all_reduce": _finds(
        "all reduce", r"\bar (fusion|rms|add)", "custom ar", "device reduce [12]", "quick reduce"
    ),
    "all_gather": _finds("all gather"),
    "reduce_scatter": _finds("reduce scatter"),
    "all_to_all": _finds("all (to|2) all", r"\ba2a\b", "dispatch", "combine", "(deep|dpsk) ep"),
    "send_recv": _finds(r"\bsend", r"recv\b"),
}
COLLECTIVE_ROLES = (*_COLLECTIVES, "collective")


def read_signs(names: pl.DataFrame) -> list[Sign]:
    """One for each row of `describe_names`."""
    return [
        _sign(words(name), line, normalises)
        if kind == OpKind.KERNEL
        else Sign(Kind.MINOR, serves=int(kind == OpKind.MEMSET))
        for name, line, normalises, kind in names.select("name", "line", "normalises", "kind").iter_rows()
    ]


def collective_role(text: str) -> str:
    """From a kernel's words."""
    return next((role for role, pattern in _COLLECTIVES.items() if pattern.search(text)), "collective")


def _sign(text: str, line: str, normalises: bool) -> Sign:
    if line == "comm":
        return Sign(Kind.NORM if normalises else Kind.MINOR, collective_role(text))
    if normalises:
        return Sign(Kind.NORM, "norm")
    match line:
        case "gemm" | "gemm_fp4" if _REDUCES.search(text):
            return Sign(Kind.MINOR, serves=-1)
        case "gemm":
            return Sign(Kind.PRODUCT)
        case "gemm_fp4":
            return Sign(Kind.FP4_PRODUCT)
        case "moe" if _ROUTES.search(text):
            return Sign(Kind.ROUTER_PRODUCT if _MULTIPLIES.search(text) else Kind.ROUTING)
        case "moe":
            return Sign(Kind.EXPERTS)
        case "attention":
            return _attention_sign(text)
        case "quant" | "elementwise":
            return Sign(Kind.ACTIVATION if _ACTIVATES.search(text) else Kind.MINOR, serves=line == "quant")
        case "sampling":
            return Sign(Kind.SAMPLING)
        case "unexplained":
            return Sign(Kind.UNKNOWN)
    return Sign(Kind.MINOR)


def _attention_sign(text: str) -> Sign:
    if _SCORES.search(text) and "metadata" not in text:
        return Sign(Kind.SCORING, "indexer")
    if _INDEXES.search(text) and not _ATTENDS.search(text):
        return Sign(Kind.INDEXING, "indexer")
    return Sign(Kind.LINEAR_ATTENTION if _LINEAR.search(text) else Kind.ATTENTION)
