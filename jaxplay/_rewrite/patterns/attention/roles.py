"""Finds the query, key and value behind the two products, and says what each factor counts."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxplay._rewrite.patterns.attention.declined import DeclinedError
from jaxplay._rewrite.patterns.attention.found import Weighted
from jaxplay._rewrite.patterns.attention.scores import Product
from jaxplay._rewrite.patterns.axes import FLOATS, Axis, Factor, View, count, flat

_MOST_GROUP = 16


class Operand(NamedTuple):
    """An operand of a product, before the casts, moves and scales that the kernel does itself."""

    view: View
    scales: tuple[tuple[str, View], ...] = ()  # Scalars, each with "mul" or "div".


class Operands(NamedTuple):
    queries: tuple[Operand, ...]  # One for each product whose sum is the scores.
    keys: tuple[Operand, ...]
    value: Operand
    dtype: np.dtype

    @property
    def views(self) -> list[View]:
        return [each.view for each in (*self.queries, *self.keys, self.value)]


class Roles(NamedTuple):
    batch: Axis
    key_heads: Axis
    group: Axis
    queries: Axis
    keys: Axis
    features: tuple[Axis, ...]  # The factors that each product sums over.
    value_features: Axis

    @property
    def of_scores(self) -> Axis:
        return (*self.batch, *self.key_heads, *self.group, *self.queries, *self.keys)

    @property
    def layouts(self) -> list[Axis]:
        """The factors of each of `Operands.views`, in the order that the kernels want."""
        rows = (*self.batch, *self.queries, *self.key_heads, *self.group)
        columns = (*self.batch, *self.keys, *self.key_heads)
        pairs = [(*first, *own) for first in (rows, columns) for own in self.features]
        return [*pairs, (*columns, *self.value_features)]


def operands_of(call: Weighted, products: Sequence[Product]) -> Operands:
    factors = [*(each.query for each in products), *(each.key for each in products)]
    types = [each.source.aval.dtype for each in (*factors, call.values, call.weights)]
    if others := [each for each in types if each not in FLOATS[:3]]:
        raise DeclinedError(f"no kernel takes {others[0]}.", "Use float32 or 16 bits.")

    # Scores that were widened only to be multiplied lose nothing in the values' own type.
    dtype, n = types[-1] if types[-1] == types[-2] else np.dtype(np.float32), len(products)
    before = tuple(_origin(each, dtype, scales=n == 1) for each in factors)
    if any(each.view.source.aval.dtype != dtype for each in before):
        dtype = np.dtype(np.float32)
        before = tuple(_origin(each, dtype, scales=n == 1) for each in factors)
    value = Operand(_origin(call.values, dtype, scales=False).view.sliced())
    return Operands(before[:n], before[n:], value, dtype)


def _origin(view: View, dtype: np.dtype, scales: bool) -> Operand:
    """Follows an operand back to its earliest form in `dtype`. With none, it stays as it is."""
    earliest = current = Operand(view)
    while (earlier := _step_back(current, scales)) is not None:
        current = earlier
        if current.view.source.aval.dtype == dtype:
            earliest = current
    return earliest


def _step_back(operand: Operand, scales: bool) -> Operand | None:
    view, own = operand.view, operand.view.source.aval.dtype
    if view.op in ("name", "reshard", "sharding_constraint"):  # Users put these there for a reason.
        return None
    if (moved := view.before_move()) is not None:
        return operand._replace(view=moved)
    if (cast := view.before_cast()) is not None:
        is_widened = own == np.float32 and cast.source.aval.dtype.itemsize <= 4
        return operand._replace(view=cast) if is_widened else None
    if scales and view.op in ("mul", "div"):
        sides = view.operands()
        for array, scalar in (sides, sides[::-1]) if view.op == "mul" else (sides,):
            if array.factors and not scalar.stripped().factors:
                return Operand(array, (*operand.scales, (view.op, scalar)))
    return None


def roles_of(call: Weighted, products: Sequence[Product], operands: Operands) -> Roles:
    """Assigns the roles. Factors that all operands share count as batch or as heads, whichever
    leaves the fewest bytes to transpose."""
    query, keys = operands.queries[0].view, flat(call.softmax.keys)
    cached = [each.view for each in (*operands.keys, operands.value)]
    planes = tuple(x for x in call.weights.factors if not x.window and x not in keys)
    planes = _in_order_of(query, planes)
    rows = _without(planes, tuple(x for view in cached for x in view.factors))
    queries, shared = _queries_among(rows, count(keys)), _without(planes, rows)
    features = tuple(flat(each.features) for each in products)

    def with_batch(order: Axis, size: int) -> Roles:
        others = _without(rows, queries), queries, keys, features
        return Roles(order[:size], order[size:], *others, _without(call.product.factors, planes))

    def transposed_bytes(roles: Roles) -> int:
        pairs = zip(operands.views, roles.layouts)
        return sum(count(wanted) for view, wanted in pairs if is_transposed(view, wanted))

    first_row = planes.index(rows[0]) if rows else max(len(planes) - 1, 0)
    usual = with_batch(shared, sum(planes.index(x) < first_row for x in shared))
    others = (with_batch(_in_order_of(cached[0], shared), n) for n in range(len(shared) + 1))
    best = min((usual, *others), key=transposed_bytes)
    if count(rows) > _MOST_GROUP or count(queries) == count(keys):
        return best
    # In a step of decoding, the only rows are the heads of a group.
    return min(best, best._replace(group=rows, queries=()), key=transposed_bytes)


def is_transposed(view: View, wanted: Axis) -> bool:
    return view.factors != tuple(x for x in wanted if x in view.factors)


def _in_order_of(view: View, factors: Axis) -> Axis:
    return (*(x for x in view.factors if x in factors), *_without(factors, view.factors))


def _queries_among(rows: Axis, keys: int) -> Axis:
    """Picks the factors of the rows that count queries, and not heads.

    Heads that share their keys look like more queries. Either reading gives the same result, but
    only one lets a mask be causal.
    """
    runs = [rows[i:j] for j in range(len(rows), 0, -1) for i in range(j)]
    square = (run for run in sorted(runs, key=len) if count(run) == keys)
    return next(square, (max(rows, key=lambda x: x.size),) if rows else ())


def _without(factors: Iterable[Factor], others: Axis) -> Axis:
    return tuple(factor for factor in factors if factor not in others)
