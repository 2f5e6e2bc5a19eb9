"""Writes what happens to a score, or to a weight, as a scalar expression.

Its inputs are the numbers of the scores' factors. Whatever is computed from positions is spelled
out, so that it need never be stored. Other arrays become leaves, which the expression loads.
"""

import functools
from collections.abc import Collection, Hashable, Iterable, Sequence

import numpy as np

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
from jaxplay._rewrite.patterns.attention.dataflow import DeclinedError
from jaxplay._rewrite.patterns.attention.roles import Roles
from jaxplay._rewrite.patterns.axes import ELEMENTWISE, Axis, Factor, View, count, flat
from jaxplay._rewrite.patterns.graph import Source
from jaxplay._rewrite.walker import nested_jaxprs

SCORE = named("score", FLOAT32)  # Or the weight, or the exponential.


class FactorWasSplitError(Exception):
    """The roles are out of date, and the formulas must be written again."""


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
    """Whether it varies with both the query and the key."""
    names = inputs_of([node])
    return not names.isdisjoint(queries) and not names.isdisjoint(keys)


def is_dense(node: Node, queries: Collection[int], keys: Collection[int]) -> bool:
    """Whether it reads an array that has an element for each query and key."""
    loads = (each for each in in_order(node) if each.op == "load")
    plain = ({arg.detail for arg in load.args if arg.op == "input"} for load in loads)
    return any(not names.isdisjoint(queries) and not names.isdisjoint(keys) for names in plain)


class Formulas:
    def __init__(self, roles: Roles) -> None:
        self._factors = roles.of_scores
        self._axes = [list(map(self._factors.index, each)) for each in (roles.queries, roles.keys)]
        self._matrix = count(roles.queries) * count(roles.keys)
        self._leaves: dict[tuple[Source, tuple[int, ...]], Stored] = {}
        self._array = functools.cache(self._new_array)

    @property
    def leaves(self) -> list[Source]:
        """In the order of their names."""
        return [source for source, _ in self._leaves]

    def of(self, view: View, start: View, path: Collection[Source] | None = None) -> Node:
        """In terms of `start`, in float32. With no `path`, it is found by following floats."""

        @functools.cache
        def value(view: View) -> Node:
            dtype = view.source.aval.dtype
            if view.is_same(start):
                return convert(SCORE, dtype)
            if not (view.source in path if path else _leads_to(view, start)):
                return self.side(view)
            if (moved := view.before_move()) is not None:
                return value(moved)
            try:
                return _elementwise(view, map(value, view.operands()))
            except flatten.NotCompilableError as reason:
                raise DeclinedError(str(reason)) from None

        return _in_float32(value(view))

    def side(self, view: View) -> Node:
        """An array that does not depend on the scores."""
        source = view.source
        if (moved := view.before_move()) is not None:
            return self.side(moved)
        node, is_plain = None, view.op in ELEMENTWISE
        try:
            if is_plain and (source.is_closed() or self._is_worth_opening(view)):
                node = _elementwise(view, map(self.side, view.operands()))
            elif not is_plain and self._opens(source, index := self._index(view.layout)):
                node = self._array(source).at(index)
        except (flatten.NotCompilableError, RecursionError):
            pass
        # The float of a dense mask is opened, because the boolean is then the smaller leaf.
        if node is None or (self._reads_matrix(node) and (not is_plain or node.dtype == BOOL)):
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
            return source.is_closed()
        if nested_jaxprs(source.eqn) or source.op == "dot_general":
            return False
        if source.is_closed():
            return True
        keeps_gradient = source.op != "stop_gradient" or not is_float(source.aval.dtype)
        names = inputs_of(index)
        return keeps_gradient and all(not names.isdisjoint(axis) for axis in self._axes)

    def _new_array(self, source: Source) -> Array:
        """For what indexes, slices or joins, where factors cannot follow."""
        shape = source.aval.shape

        @functools.cache
        def opened() -> Array | None:
            if source.eqn is None:
                return source.formula
            try:
                inputs = list(map(self._array, source.operands))
                return flatten.expand(source.eqn, inputs)[source.index]
            except flatten.NotCompilableError:
                return None

        def at(index: Index) -> Node:
            if self._opens(source, index) and (array := opened()) is not None:
                return array.at(index)
            return build.load(self._leaf(source, shape), index)

        return Array(shape, at)

    def _leaf(self, source: Source, shape: tuple[int, ...]) -> Stored:
        if str(source.aval.dtype) not in TYPES:
            raise DeclinedError(f"its logits read an array of {source.aval.dtype}.")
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


def _leads_to(view: View, start: View, depth: int = 16) -> bool:
    if view.is_same(start):
        return True
    if not depth or not is_float(view.source.aval.dtype):
        return False
    moved = view.before_move()
    operands = [moved] if moved else view.operands() if view.op in ELEMENTWISE else []
    return any(_leads_to(each, start, depth - 1) for each in operands if each.factors)


def _comes_from_flags(source: Source, depth: int = 5) -> bool:
    """Whether it only puts numbers to a boolean."""
    arrays = [each for each in source.operands if not each.is_closed()]
    if source.aval.dtype == BOOL or len(arrays) != 1 or not depth:
        return False
    is_simple = source.op in ELEMENTWISE or source.op in ("broadcast_in_dim", "reshape")
    return is_simple and (arrays[0].aval.dtype == BOOL or _comes_from_flags(arrays[0], depth - 1))


def _elementwise(view: View, args: Iterable[Node]) -> Node:
    assert view.source.eqn is not None
    scalars = [Array((), functools.partial(lambda node, _: node, arg)) for arg in args]
    return flatten.expand(view.source.eqn, scalars)[0].at((constant(0, INT32),) * len(view.layout))


def _in_float32(root: Node) -> Node:
    """The kernels hold scores in float32. A sum in 16 bits is still marked as rounded, because
    that decides whether a large negative term swallows the score."""
    new: dict[Node, Node] = {}
    moved = {SCORE}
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
