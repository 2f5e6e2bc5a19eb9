"""Writes the `Mods` of a kernel's configuration, which ffi/kernels/attention/mods.cuh calls.

A kernel computes only what differs from score to score. Whatever costs more than a few instructions
and varies with the head, the query, the key or their difference alone, XLA computes beforehand into
a table. T5's buckets thus take one load for every two scores.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import NamedTuple

from jaxplay._attention.lowering.mods.dependence import GRADIENT, Varies, dependence
from jaxplay._attention.lowering.mods.expressions import DIAGONAL, KEY, QUERY, SCORE, Expressions
from jaxplay._codegen import build, derivative, source
from jaxplay._codegen.build import apply
from jaxplay._codegen.nodes import FLOAT32, INT32, Node, Stored, constant, in_order
from jaxplay._runtime.kernel import Source

MOST_ARRAYS = 48  # Tables, captured arrays and gradients together. Arguments must fit in 4 KB.
_MOST_REPEATED = 8  # The instructions that are cheaper than a table.
_MOST_UNROLLED = 80  # The instructions of one score. More would take too long to compile.

POSITIONS = {Varies.WITH_KEY: KEY, Varies.WITH_QUERY: QUERY, Varies.WITH_DIAGONAL: DIAGONAL}
_PARAMETERS = {each.detail: each.detail for each in (SCORE, GRADIENT, QUERY, KEY, DIAGONAL)}
_SIGNATURE = (
    "static DEVICE float of(const ScalarArray* arrays, float score, float gradient, int query, "
    "int key, int diagonal)"
)


class Table(NamedTuple):
    node: Node
    varies: Varies


class Site(NamedTuple):
    """A place where the score reads an operand that needs a gradient."""

    operand: str
    element: Node  # Its index in the flattened operand.
    slope: Node

    @property
    def varies(self) -> Varies:
        """The backward stays with its keys, so sums for each key cost least."""
        return max(dependence(self.element)[self.element], Varies.WITH_KEY)


@dataclasses.dataclass(frozen=True)
class Code:
    source: Source
    arrays: tuple[Hashable, ...] = ()  # Each is a `Table`, or the name of an operand.


NO_CODE = Code(Source("static constexpr int kArrays = 1, kSites = 1;"), ())


def sites_of(expressions: Expressions) -> list[Site]:
    return [
        Site(str(derivative.seeded_name(x)), build.flat_index(x.args, x.detail.shape), slope)
        for x, slope in expressions.array_slopes
    ]


@functools.lru_cache(maxsize=64)
def write(expressions: Expressions, sites: tuple[Site, ...] | None = None) -> Code:
    """For the forward, or with `sites` for the backward."""
    writer, lines = _Writer(), []
    if expressions.score is not None:
        lines += writer.function("Score", expressions.score)
    if expressions.mask is not None:
        # Both passes must hide the same scores, so they must round alike.
        masked = apply("select", expressions.mask, -math.inf, SCORE)
        lines += writer.function("Mask", masked, fuses=False)
    if sites is not None and expressions.score_slope is not None:
        lines += writer.function("ScoreGradient", _times_gradient(expressions.score_slope))
        for number, site in enumerate(sites):
            lines += [f"struct Site{number} {{", f"static constexpr int kVaries = {site.varies:d};"]
            lines += writer.function("Term", _times_gradient(site.slope))
            if site.varies == Varies.FREELY:
                lines += writer.function("Index", apply("bitcast", site.element, dtype=FLOAT32))
            lines.append("};")
        lines.append(f"using Sites = TypeList<{', '.join(f'Site{i}' for i in range(len(sites)))}>;")
    # C++ has no empty arrays.
    arrays, sums = max(len(writer.arrays), 1), max(len(sites or ()), 1)
    lines.append(f"static constexpr int kArrays = {arrays}, kSites = {sums};")
    return Code(Source("\n".join(lines), "common/scalar.cuh"), tuple(writer.arrays))


def _times_gradient(slope: Node) -> Node:
    """A hidden score has a gradient of zero, and may have a slope of NaN."""
    product = apply("mul", GRADIENT, slope)
    if slope.is_constant() and math.isfinite(slope.detail):
        return product
    return apply("select", apply("eq", GRADIENT, 0), product, 0)


def is_worth_a_table(node: Node, varies: dict[Node, Varies]) -> bool:
    parts = in_order(node, stop=lambda each: varies[each] <= Varies.WITH_HEAD)
    repeated = [each for each in parts if varies[each] > Varies.WITH_HEAD]
    has_load = any(each.op == "load" for each in repeated)
    return has_load or sum(map(source.cost, repeated)) > _MOST_REPEATED


class _Writer:
    def __init__(self) -> None:
        self.arrays: list[Hashable] = []

    def function(self, name: str, root: Node, *, fuses: bool = True) -> list[str]:
        root = _with_tables(root, dependence(root))
        nodes = in_order(root)
        loaded = (node.detail.name for node in nodes if node.op == "load")
        self.arrays = list(dict.fromkeys([*self.arrays, *loaded]))
        is_unrolled = sum(map(source.cost, nodes)) <= _MOST_UNROLLED
        return [
            f"struct {name} {{",
            f"static constexpr bool kUnrolled = {int(is_unrolled)};",
            f"{_SIGNATURE} {{",
            *source.statements(root, _PARAMETERS, self.arrays, fuses=fuses),
            "}};",
        ]


def _with_tables(root: Node, varies: dict[Node, Varies]) -> Node:
    new: dict[Node, Node] = {}
    for node in in_order(root, stop=lambda each: varies[each] < Varies.FREELY):
        if varies[node] == Varies.FREELY:
            new[node] = build.with_args(node, [new[arg] for arg in node.args])
        elif is_worth_a_table(node, varies):
            new[node] = _from_table(node, varies[node])
        else:
            new[node] = _in_place(node, varies)
    return new[root]


def _in_place(root: Node, varies: dict[Node, Varies]) -> Node:
    """Scores on one diagonal share their work once it is spelled in terms of the diagonal."""
    on_diagonal = {QUERY: constant(0, INT32), KEY: DIAGONAL}
    new = on_diagonal if varies[root] == Varies.WITH_DIAGONAL else {}
    for node in in_order(root, stop=lambda each: varies[each] == Varies.WITH_HEAD):
        if varies[node] == Varies.WITH_HEAD:
            new[node] = _from_table(node, Varies.WITH_HEAD)
        elif node not in new:
            new[node] = build.with_args(node, [new[arg] for arg in node.args])
    return new[root]


def _from_table(node: Node, varies: Varies) -> Node:
    """Its index needs no clamping, because a table covers the overhang of the last tiles."""
    index = POSITIONS.get(varies, constant(0, INT32))
    table = Stored(Table(node, varies), (1,), node.dtype)
    return Node("load", node.dtype, (index,), table, node.bounds)
