"""Writes what happens to a score, or to a weight, as a scalar expression.

Its inputs are the numbers of the scores' factors. Whatever is computed from positions is spelled
out, so that it need never be stored. Other arrays become leaves, which the expression loads.
"""

import functools
from collections.abc import Collection, Hashable, Iterable, Sequence

import numpy as np
from jax import lax

from jaxplay._codegen import build, flatten
from jaxplay._codegen.build import apply, convert
from jaxplay._codegen.indexing import Array, Index
from jaxplay._codegen.nodes import (
    BOOL,
    FLOAT32,
    INT32,
    Node,
    Stored,
    constant,
    in_order,
    inputs_of,
    is_float,
    named,
)
from jaxplay._codegen.source import TYPES
from jaxplay._jaxpr.graph import Source
from jaxplay._jaxpr.jaxprs import Equation
from jaxplay._jaxpr.walker import nested_jaxprs
from jaxplay._rewrite.patterns.attention.declined import DeclinedError
from jaxplay._rewrite.patterns.attention.found import Change
from jaxplay._rewrite.patterns.attention.roles import Roles
from jaxplay._rewrite.patterns.axes import ELEMENTWISE, Axis, Factor, View, count, flat
from jaxplay._rewrite.patterns.constants import as_formula, is_closed

# The formula's input: the score, or in other formulas the weight or the exponential.
SCORE = named("score", FLOAT32)
# The most equations behind an array that are written into a formula. An array that each layer
# updates has many more.
_DEEPEST = 16


class FactorWasSplitError(Exception):
    """A reshape split a factor, so the roles are out of date and the formulas must be rewritten."""


def product_input(number: int) -> Node:
    return named(("score", number), FLOAT32) if number else SCORE


def position(number: int, size: int) -> Node:
    return named(number, INT32, (0, size - 1))


def unravelled(index: Node, numbers: Sequence[int], sizes: Sequence[int]) -> dict[Hashable, Node]:
    """The position along each of these factors, from the index that counts through them all."""
    positions: dict[Hashable, Node] = {}
    for number in reversed(numbers):
        positions[number], index = (
            apply("rem", index, sizes[number]),
            apply("div", index, sizes[number]),
        )
    return positions


def spans(node: Node, queries: Collection[int], keys: Collection[int]) -> bool:
    """Whether the expression varies with both the query and the key."""
    names = inputs_of([node])
    return not names.isdisjoint(queries) and not names.isdisjoint(keys)


def is_dense(node: Node, queries: Collection[int], keys: Collection[int]) -> bool:
    """Whether the expression reads an array that has an element for each query and key."""
    loads = (each for each in in_order(node) if each.op == "load")
    plain = ({arg.detail for arg in load.args if arg.op == "input"} for load in loads)
    return any(not names.isdisjoint(queries) and not names.isdisjoint(keys) for names in plain)


class Formulas:
    def __init__(self, roles: Roles) -> None:
        self._factors = roles.of_scores
        rows = roles.queries or roles.group
        self._axes = [list(map(self._factors.index, each)) for each in (rows, roles.keys)]
        self._matrix = count(rows) * count(roles.keys)
        self._leaves: dict[tuple[Source, tuple[int, ...]], Stored] = {}
        self._array = functools.cache(self._new_array)
        self._sides: dict[View, Node] = {}

    @property
    def leaves(self) -> list[Source]:
        """The arrays that the formulas load from, in the order of their numbers."""
        return [source for source, _ in self._leaves]

    def logits(self, view: View, products: Sequence[Source], path: Collection[Source]) -> Node:
        """Writes the logits in float32. `path` holds the arrays between them and the products.

        The first product is `SCORE`, and the others are the inputs that `product_input` names.
        """

        @functools.cache
        def value(view: View) -> Node:
            if view.source in products:
                return convert(product_input(products.index(view.source)), view.source.aval.dtype)
            if view.source not in path:
                return self.side(view)
            if (moved := view.before_move()) is not None:
                return value(moved)
            return _compiled(view, map(value, view.operands()))

        return _in_float32(value(view), map(product_input, range(len(products))))

    def weights(self, changes: Iterable[Change]) -> Node:
        """Writes what these changes make of a weight, which is `SCORE`, in float32."""
        node = SCORE
        for view, index in changes:
            own = convert(node, view.source.aval.dtype)
            args = (own if i == index else self.side(x) for i, x in enumerate(view.operands()))
            node = _compiled(view, args)
        return _in_float32(node, [SCORE])

    def side(self, view: View, depth: int = _DEEPEST) -> Node:
        """Writes an array that does not depend on the scores as an expression of the positions."""
        while (moved := view.before_move()) is not None:
            view = moved
        if view not in self._sides:
            self._sides[view] = self._new_side(view, depth)
        return self._sides[view]

    def _new_side(self, view: View, depth: int) -> Node:
        whole, view = view, view.sliced()
        source, node, is_plain = view.source, None, whole.op in ELEMENTWISE
        try:
            if is_plain and (is_closed(source) or (depth > 0 and self._is_worth_opening(view))):
                node = _elementwise(whole, (self.side(x, depth - 1) for x in whole.operands()))
            elif not is_plain and self._opens(source, index := self._index(view.layout)):
                node = self._array(source).at(index)
        except (flatten.NotCompilableError, RecursionError):
            pass
        # A dense float mask is written in terms of its booleans, which are the smaller array to
        # load.
        is_matrix = node is not None and self._reads_matrix(node)
        if node is None or (is_matrix and (not is_plain or _is_smallest(source, node))):
            factors = view.factors
            stored = self._leaf(source, tuple(factor.size for factor in factors))
            return build.load(stored, self._index(tuple((factor,) for factor in factors)))
        return node

    def _is_worth_opening(self, view: View) -> bool:
        is_spread = all(view.has_any(self._factors[i] for i in axis) for axis in self._axes)
        return is_spread or _comes_from_flags(view.source)

    def _reads_matrix(self, node: Node) -> bool:
        loads = (each for each in in_order(node) if each.op == "load")
        return any(np.prod(x.detail.shape) >= self._matrix and spans(x, *self._axes) for x in loads)

    def _opens(self, source: Source, index: Index) -> bool:
        if source.eqn is None:
            return is_closed(source)
        if nested_jaxprs(source.eqn) or source.op == "dot_general":
            return False
        if is_closed(source):
            return True
        keeps_gradient = source.op != "stop_gradient" or not is_float(source.aval.dtype)
        names = inputs_of(index)
        return keeps_gradient and all(not names.isdisjoint(axis) for axis in self._axes)

    def _new_array(self, source: Source) -> Array:
        """Writes an array as a function of its index, as gathers, slices and joins need."""
        shape = source.aval.shape

        @functools.cache
        def opened() -> Array | None:
            if source.eqn is None:
                return as_formula(source)
            try:
                inputs = list(map(self._array, source.operands))
                array = flatten.expand(source.eqn, inputs)[source.index]
                is_lookup = source.op == "gather" and is_float(source.aval.dtype)
                return _with_lookup_gradient(source.eqn, inputs, array) if is_lookup else array
            except flatten.NotCompilableError:
                return None

        @functools.cache  # Without it, each array that is read twice would double the work.
        def at(index: Index) -> Node:
            if self._opens(source, index) and (array := opened()) is not None:
                return array.at(index)
            return build.load(self._leaf(source, shape), index)

        return Array(shape, at)

    def _leaf(self, source: Source, shape: tuple[int, ...]) -> Stored:
        if str(source.aval.dtype) not in TYPES:
            raise DeclinedError(f"its logits read an array of {source.aval.dtype}.", "Cast it.")
        new = Stored(len(self._leaves), shape, source.aval.dtype)
        return self._leaves.setdefault((source, shape), new)

    def _index(self, layout: Iterable[Axis]) -> Index:
        axes = list(map(flat, layout))
        return tuple(
            build.flat_index(list(map(self._position, axis)), [x.size for x in axis])
            for axis in axes
        )

    def _position(self, factor: Factor) -> Node:
        if factor not in self._factors:
            raise FactorWasSplitError
        return position(self._factors.index(factor), factor.size)


def _is_smallest(source: Source, formula: Node) -> bool:
    """Whether reading the array is as good as its formula, which then shows no mask or cast."""
    parts = in_order(formula)
    if formula.dtype == BOOL:
        return True
    if formula.op == "convert" or any(part.dtype == BOOL for part in parts):
        return False
    loads = (part.detail for part in parts if part.op == "load" and is_float(part.dtype))
    return any(np.prod(each.shape) >= source.aval.size for each in loads)


def _with_lookup_gradient(gather: Equation, inputs: list[Array], array: Array) -> Array:
    """Makes a table lookup drop the gradient of an index that is out of range, as JAX's default
    does."""
    if gather.params["mode"] != lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        return array
    filling = {"mode": lax.GatherScatterMode.FILL_OR_DROP, "fill_value": False}
    everywhere = Array(inputs[0].shape, lambda _: constant(True, BOOL))
    (inside,) = flatten.expand(
        gather.replace(params={**gather.params, **filling}), [everywhere, inputs[1]]
    )

    def at(index: Index) -> Node:
        value = array.at(index)
        return apply(
            "select", inside.at(index), Node("stop_gradient", value.dtype, (value,)), value
        )

    return Array(array.shape, at)


def _comes_from_flags(source: Source, depth: int = 5) -> bool:
    """Whether the array is computed from one boolean array and constants alone."""
    arrays = [each for each in source.operands if not is_closed(each)]
    if source.aval.dtype == BOOL or len(arrays) != 1 or not depth:
        return False
    is_simple = source.op in ELEMENTWISE or source.op in ("broadcast_in_dim", "reshape")
    return is_simple and (arrays[0].aval.dtype == BOOL or _comes_from_flags(arrays[0], depth - 1))


def _compiled(view: View, args: Iterable[Node]) -> Node:
    try:
        return _elementwise(view, args)
    except flatten.NotCompilableError as reason:
        raise DeclinedError(str(reason), "Write that step with simpler operations.") from None


def _elementwise(view: View, args: Iterable[Node]) -> Node:
    assert view.source.eqn is not None
    scalars = [Array((), functools.partial(lambda node, _: node, arg)) for arg in args]
    return flatten.expand(view.source.eqn, scalars)[0].at((constant(0, INT32),) * len(view.layout))


def _in_float32(root: Node, scores: Iterable[Node]) -> Node:
    """Rewrites the operations on the score in float32, in which the kernels hold it.

    A sum in 16 bits is still marked as rounded, because that decides whether a large negative term
    swallows the score.
    """
    new: dict[Node, Node] = {}
    moved = set(scores)
    for node in in_order(root):
        args = [new[arg] for arg in node.args]
        if moved.isdisjoint(node.args):
            new[node] = node
            continue
        moved.add(node)
        args = [convert(arg, FLOAT32) if is_float(arg.dtype) else arg for arg in args]
        if not is_float(node.dtype):
            new[node] = build.with_args(node, args)
            continue
        new[node] = apply(node.op, *args, dtype=FLOAT32)
        if node.op in ("add", "sub") and node.dtype.itemsize == 2:
            new[node] = convert(convert(new[node], node.dtype), FLOAT32)
    return convert(new[root], FLOAT32)
