"""Each operation's role. Most steps are alike, so one of each shape is aligned and the others copy it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import polars as pl

from nsyspipe.analysis.intervals import DURATION
from nsyspipe.analysis.operations import IS_COMM, LINE
from nsyspipe.analysis.operators.align import Aligner, Label
from nsyspipe.analysis.operators.order import launch_order
from nsyspipe.analysis.operators.program import PRODUCTS, build_graph
from nsyspipe.analysis.operators.signs import COLLECTIVE_ROLES, Kind, Sign, read_signs
from nsyspipe.analysis.operators.slots import Habits
from nsyspipe.analysis.steps.parts import PART
from nsyspipe.floor.serving import Serving
from nsyspipe.floor.shapes import Model

UNASSIGNED = "unassigned"
# Beside the roles of the model's matrices.
ROLES = (
    UNASSIGNED, "attention", "linear_attention", "indexer", "norm", "activation", "preparation", "sampling",
    "draft", *COLLECTIVE_ROLES,
)  # fmt: skip
MAX_ALIGNED_OPS = 150_000  # on one rank, about 0.3 s. The rarest shapes beyond that stay unassigned.

Calls = Counter[tuple[str, str]]  # (role, whose work it does)


@dataclass(frozen=True)
class Program:
    """A model as its steps should show it. The same for every rank."""

    layers: int
    in_stages: bool
    roles: pl.Enum
    signs: list[Sign]  # each once
    sign_of_name: pl.Series
    # By whether the order of launches is known, which streams can hide, and whether the step only decodes.
    aligners: dict[tuple[bool, bool], Aligner]

    @classmethod
    def of(
        cls,
        model: Model,
        serving: Serving,
        bytes_per_second: float,
        habits: Habits,
        names: pl.DataFrame,
    ) -> "Program":
        signs = read_signs(names)
        numbers = {sign: number for number, sign in enumerate(dict.fromkeys(signs))}
        of_matrices = (matrix.role for layer in model.layers for matrix in (*layer.matrices, model.head))
        return cls(
            len(model.layers),
            serving.pp > 1,
            pl.Enum(dict.fromkeys((*ROLES, *of_matrices)).keys()),
            list(numbers),
            pl.Series([numbers[sign] for sign in signs], dtype=pl.UInt8),
            {
                (is_exact, decodes): Aligner(
                    partial(build_graph, model, serving, bytes_per_second, own, decodes)
                )
                for is_exact, own in ((True, habits), (False, habits._replace(orders=())))
                for decodes in (True, False)
            },
        )


class Roles(NamedTuple):
    role: pl.Series  # for each operation
    layer: pl.Series  # from 0; null outside the layers
    calls: Calls  # summed over the analysed steps


def find_roles(ops: pl.DataFrame, steps: pl.DataFrame, program: Program) -> Roles:
    """`steps` has `analysed`. Those come first if there are too many shapes."""
    order, is_exact = launch_order(ops)
    signs = program.sign_of_name.gather(ops["name_id"])
    signs = signs if order is None else signs.gather(order)
    position = pl.int_range(ops.height, eager=True, dtype=pl.UInt32)
    place = position - steps["first"].gather(ops["step"])
    hashes = (place * 256 + signs).hash().reinterpret(signed=False) // 2**24
    sums = pl.concat([pl.Series([0], dtype=pl.UInt64), hashes.cum_sum()])
    first, count = pl.col("first"), pl.col("ops")
    steps = steps.select(
        "first", "ops", "analysed", decodes=pl.col("kind") == "decode",
        shape=pl.lit(sums).gather(first + count) - pl.lit(sums).gather(first),
    )  # fmt: skip
    shapes = (
        steps.group_by("shape", "decodes")
        .agg(pl.col("first", "ops").get(pl.len() // 2), pl.col("analysed").sum(), steps=pl.len())
        .sort("analysed", "steps", "first", descending=True)
        .with_columns(offset=(count.cum_sum() - count).cast(pl.UInt32))
        .filter(pl.col("offset") < MAX_ALIGNED_OPS)
    )
    roles: list[str | None] = []
    layers: list[int | None] = []
    calls: Calls = Counter()
    for start, length, decodes, analysed in shapes.select("first", "ops", "decodes", "analysed").iter_rows():
        example = ops.slice(start, length) if order is None else ops[order.slice(start, length)]
        own = [program.signs[number] for number in signs.slice(start, length)]
        aligner = program.aligners[is_exact, decodes]
        aligned = aligner.align([sign.kind for sign in own], example.select(DURATION).to_series())
        found = _read_alignment(own, aligned, program, decodes)
        roles += found[0]
        layers += found[1]
        calls.update({key: each * analysed for key, each in found[2].items()})

    offsets = steps.join(shapes, on=("shape", "decodes"), how="left", maintain_order="left")["offset"]
    source = offsets.gather(ops["step"]) + place
    if order is not None:
        source = source.gather(position.clone().scatter(order, position))
    role = pl.Series(roles, dtype=program.roles).gather(source)

    def named(role: str) -> pl.Expr:
        return pl.lit(role, program.roles)

    picking = [each for each in ("indexer", "router") if each in program.roles.categories]
    sampling = pl.when((LINE == "sampling") & ~pl.lit(role).is_in(picking).fill_null(False)).then(
        named("sampling")
    )
    around = (
        pl.when(PART.is_in(["sampling", "delivery"]))
        .then(named("sampling"))
        .when((PART == "preparation") & (LINE != "unexplained"))
        .then(named("preparation"))
    )
    by_name = pl.Series([sign.role for sign in program.signs], dtype=program.roles)
    collective = pl.when(IS_COMM).then(pl.lit(by_name.gather(program.sign_of_name)).gather("name_id"))
    role = ops.select(role=pl.coalesce(collective, sampling, role, around, named(UNASSIGNED))).to_series()
    return Roles(role, pl.Series("layer", layers, dtype=pl.UInt16).gather(source), calls)


def _read_alignment(
    signs: Sequence[Sign], aligned: Sequence[tuple[str | None, Label]], program: Program, decodes: bool
) -> tuple[list[str | None], list[int | None], Calls]:
    """Only a pass with the model's number of layers counts. Beside it, a decode step's others draft."""
    roles: list[str | None] = [None] * len(signs)
    layers: list[int | None] = [None] * len(signs)
    calls: Calls = Counter()
    passes = _passes([label.block for _, label in aligned])
    start, numbers = max(passes, key=lambda each: each[1][-1], default=(0, [-1]))
    if not (0 <= numbers[-1] < program.layers if program.in_stages else numbers[-1] + 1 == program.layers):
        return [UNASSIGNED] * len(signs), layers, calls
    span = slice(start, start + len(numbers))
    roles[span] = [role for role, _ in aligned[span]]
    roles = _with_helpers(signs, roles)
    elsewhere = {role for role, _ in (*aligned[: span.start], *aligned[span.stop :])}
    if decodes and {"attention", "lm_head"} <= elsewhere:
        roles = [*["draft"] * span.start, *roles[span], *["draft"] * (len(roles) - span.stop)]
    layers[span] = [
        None if label.block == "head" else n for n, (_, label) in zip(numbers, aligned[span], strict=True)
    ]
    for role, label in aligned[span]:
        for work, share in label.calls if role else ():
            calls[str(role), work] += share  # type: ignore[assignment]
    return roles, layers, calls


def _passes(blocks: Sequence[str | None]) -> list[tuple[int, list[int]]]:
    """Where each pass of a model starts, and the layer of each of its operations."""
    passes: list[tuple[int, list[int]]] = []
    position, last, layer = 0, None, 0
    for block, run in groupby(blocks):
        length = sum(1 for _ in run)
        if block and last in (None, "head"):
            passes.append((position, []))
            layer = 0
        elif block == "attention":
            layer += 1
        if block:
            passes[-1][1].extend([layer] * length)
        position, last = position + length, block
    return passes


def _with_helpers(signs: Sequence[Sign], agreed: Sequence[str | None]) -> list[str | None]:
    """A product takes in its quantisation and its reduction, and an operator whatever lies within it."""
    roles = [sign.role or role for sign, role in zip(signs, agreed, strict=True)]
    for direction in (-1, 1):
        served = None
        for index in range(len(signs))[::-direction]:
            sign = signs[index]
            # The indexer quantises its queries and keys for itself, whatever product comes next.
            if sign.serves == direction and served and (direction, roles[index]) != (1, "indexer"):
                roles[index] = served
            elif sign.kind in PRODUCTS or (sign.kind == Kind.UNKNOWN and roles[index]):
                served = roles[index]
            elif sign.kind not in (Kind.MINOR, Kind.ROUTING):
                served = None
    last = 0
    for index, (sign, role) in enumerate(zip(signs, roles, strict=True)):
        if role or sign.kind not in (Kind.MINOR, Kind.UNKNOWN):
            if role == roles[last] and role not in COLLECTIVE_ROLES:
                roles[last:index] = [role] * (index - last)
            last = index
    return roles
