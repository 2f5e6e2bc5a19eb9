"""Writes the `Mods` of a kernel's configuration, which ffi/kernels/attention/scores/mods.cuh calls.

A kernel computes only what differs from score to score. Whatever costs more than a few instructions
and varies with the head, the query, the key or their difference alone, XLA computes beforehand into
a table. T5's buckets thus take one load for every two scores.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from jaxplay._base.operands import Names
from jaxplay._codegen import build, derivative, source
from jaxplay._codegen.build import apply
from jaxplay._codegen.nodes import FLOAT32, INT32, Node, Stored, constant, in_order
from jaxplay._cuda.kernel import Source
from jaxplay._ops.attention.mods import positions
from jaxplay._ops.attention.mods.dependence import GRADIENT, Varies, dependence
from jaxplay._ops.attention.mods.expressions import DIAGONAL, KEY, QUERY, SCORE, Expressions

# The most tables, captured arrays and gradients together. Arguments must fit in 4 KB.
MOST_ARRAYS = 48
# An expression of up to this many instructions is cheaper to repeat than to tabulate.
_MOST_REPEATED = 8
_MOST_LIGHT = 24  # The most instructions per score, in all functions, that need no smaller tiles.
# The most instructions per score that are unrolled. More would take too long to compile.
_MOST_UNROLLED = 80

POSITIONS = {Varies.WITH_KEY: KEY, Varies.WITH_QUERY: QUERY, Varies.WITH_DIAGONAL: DIAGONAL}
_PARAMETERS: dict[Hashable, str] = {
    **{each.detail: each.detail for each in (SCORE, GRADIENT, DIAGONAL)},
    **positions.NAMES,
}
_SIGNATURE = (
    "static DEVICE float of(const ScalarArray* arrays, float score, float gradient, "
    "ModPosition query, ModPosition key, int diagonal)"
)


class Table(NamedTuple):
    node: Node
    varies: Varies


class Site(NamedTuple):
    """A place where the score reads an operand that needs a gradient."""

    operand: str
    element: Node  # The element's index in the flattened operand.
    slope: Node

    @property
    def varies(self) -> Varies:
        """What the site's index varies with.

        A constant one counts as the key, whose sums cost least.
        """
        return max(dependence(self.element)[self.element], Varies.WITH_KEY)


@dataclasses.dataclass(frozen=True)
class Code:
    source: Source
    arrays: tuple[Hashable, ...] = ()  # Each is a `Table`, or the name of an operand.
    is_light: bool = True  # The code needs few registers of its own.


NO_CODE = Code(Source("static constexpr int kArrays = 1, kSites = 1;"), ())


def sites_of(expressions: Expressions) -> list[Site]:
    return [
        Site(str(derivative.seeded_name(x)), build.flat_index(x.args, x.detail.shape), slope)
        for x, slope in expressions.array_slopes
    ]


@functools.lru_cache(maxsize=64)
def write(
    expressions: Expressions,
    sites: tuple[Site, ...] | None = None,
    is_16_bit: bool = False,
    moving: Names | None = None,
) -> Code:
    """Writes the code for a forward, for a backward with `sites`, or for a tangent by `moving`."""
    writer, lines = _Writer(is_16_bit), []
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
    if moving is not None and expressions.score_slope is not None:
        terms = [
            apply("mul", slope, apply("convert", seed, dtype=FLOAT32))
            for seed, slope in expressions.array_slopes
            if derivative.seeded_name(seed) in moving
        ]
        add, of_score = functools.partial(apply, "add"), _times_gradient(expressions.score_slope)
        lines += writer.function("ScoreTangent", functools.reduce(add, terms, of_score))
    # C++ has no empty arrays.
    arrays, sums = max(len(writer.arrays), 1), max(len(sites or ()), 1)
    lines.append(f"static constexpr int kArrays = {arrays}, kSites = {sums};")
    slopes = [] if sites is None else [expressions.score_slope, *(site.slope for site in sites)]
    keeps_scores = SCORE in in_order(*filter(None, slopes))
    is_light = writer.cost <= _MOST_LIGHT and not keeps_scores
    return Code(Source("\n".join(lines), "common/scalar.cuh"), tuple(writer.arrays), is_light)


def _times_gradient(slope: Node) -> Node:
    """Multiplies a slope by the score's gradient, so that a hidden score's NaN slope gives zero."""
    product = apply("mul", GRADIENT, slope)
    if slope.is_constant() and math.isfinite(slope.detail):
        return product
    return apply("select", apply("eq", GRADIENT, 0), product, 0)


def _is_worth_a_table(node: Node, varies: dict[Node, Varies]) -> bool:
    parts = in_order(node, stop=lambda each: varies[each] <= Varies.WITH_HEAD)
    repeated = [each for each in parts if varies[each] > Varies.WITH_HEAD]
    has_load = any(each.op == "load" for each in repeated)
    return has_load or _cost(node, repeated) > _MOST_REPEATED


def _cost(root: Node, nodes: Iterable[Node]) -> float:
    """The instructions for each score that these nodes of an expression take."""
    of_columns = positions.shares(root)
    return sum(source.cost(node) * of_columns[node] for node in nodes)


class _Writer:
    def __init__(self, is_16_bit: bool) -> None:
        self._is_16_bit = is_16_bit
        self.cost = 0.0
        self.arrays: list[Hashable] = []

    def function(self, name: str, root: Node, *, fuses: bool = True) -> list[str]:
        root = _with_tables(root, dependence(root))
        if self._is_16_bit:
            root = source.approximated(root, SCORE)
        nodes = in_order(root)
        loaded = (node.detail.name for node in nodes if node.op == "load")
        self.arrays = list(dict.fromkeys([*self.arrays, *loaded]))
        cost = _cost(root, nodes)
        self.cost += cost
        return [
            f"struct {name} {{",
            f"static constexpr bool kUnrolled = {int(cost <= _MOST_UNROLLED)};",
            f"{_SIGNATURE} {{",
            *source.statements(positions.in_parts(root), _PARAMETERS, self.arrays, fuses=fuses),
            "}};",
        ]


def _with_tables(root: Node, varies: dict[Node, Varies]) -> Node:
    new: dict[Node, Node] = {}
    for node in in_order(root, stop=lambda each: varies[each] < Varies.FREELY):
        if varies[node] == Varies.FREELY:
            new[node] = build.with_args(node, [new[arg] for arg in node.args])
        elif _is_worth_a_table(node, varies):
            new[node] = _from_table(node, varies[node])
        else:
            new[node] = _in_place(node, varies)
    return new[root]


def _in_place(root: Node, varies: dict[Node, Varies]) -> Node:
    """Rewrites an expression of key - query in terms of the diagonal, which scores share."""
    on_diagonal = {QUERY: constant(0, INT32), KEY: DIAGONAL}
    new = on_diagonal if varies[root] == Varies.WITH_DIAGONAL else {}
    for node in in_order(root, stop=lambda each: varies[each] == Varies.WITH_HEAD):
        if varies[node] == Varies.WITH_HEAD:
            new[node] = _from_table(node, Varies.WITH_HEAD)
        elif node not in new:
            new[node] = build.with_args(node, [new[arg] for arg in node.args])
    return new[root]


def _from_table(node: Node, varies: Varies) -> Node:
    """A load from the node's table.

    It needs no clamping, as tables cover the last tiles' overhang.
    """
    index = POSITIONS.get(varies, constant(0, INT32))
    table = Stored(Table(node, varies), (1,), node.dtype)
    return Node("load", node.dtype, (index,), table, node.bounds)
