"""Turns the formulas of the logits and the weights into attention's options.

A score that `-inf` hides is simply masked. A finite constant is different: in a row with no visible
key the hidden scores share the weight, and the result must still be the original's. So a finite
constant becomes a mask in one of three ways:

- A band leaves every row a key, and there is nothing more to do.
- With a mask array, empty rows get the mean of the values.
- Otherwise `score_mod` keeps the whole formula, and the mask only lets tiles be skipped. It spares
  every row that is not seen to have a visible key.

A mild constant, such as -10,000, always takes the third way, as large scores can outweigh it. If
the norms of the queries and keys allow such scores, every row is spared.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from jaxplay._codegen.build import apply, convert, rewritten, substituted
from jaxplay._codegen.flatten import MOST_OPERATIONS, TOO_LARGE
from jaxplay._codegen.nodes import (
    BOOL,
    FLOAT32,
    INT32,
    Node,
    constant,
    in_order,
    inputs_of,
    is_float,
    named,
)
from jaxplay._rewrite.patterns.attention import formulas, masks
from jaxplay._rewrite.patterns.attention.declined import DeclinedError
from jaxplay._rewrite.patterns.attention.formulas import SCORE
from jaxplay._rewrite.patterns.attention.masks import Band, Condition
from jaxplay._rewrite.patterns.folding import (
    all_of,
    conjuncts,
    folded,
    is_choice,
    negated,
)

# The most loads in mods. With their tables and gradients, they then stay within the kernels' limit.
_MOST_LOADS = 12
_ONE = constant(1, FLOAT32)


class Positions(NamedTuple):
    """The size of each of the scores' factors, and which of them count queries and keys."""

    sizes: tuple[int, ...]
    queries: tuple[int, ...]
    keys: tuple[int, ...]

    def spans(self, node: Node) -> bool:
        return formulas.spans(node, self.queries, self.keys)

    def is_dense(self, node: Node) -> bool:
        return formulas.is_dense(node, self.queries, self.keys)

    def length(self, axis: tuple[int, ...]) -> int:
        return math.prod(self.sizes[i] for i in axis)


class Options(NamedTuple):
    scale: Node = _ONE
    soft_cap: float | None = None
    bias: Node | None = None
    score_mod: Node | None = None
    band: Band = Band()
    # A key is seen where all of `visible` hold, and all of `unless_spared` too unless the row is
    # `spared`.
    visible: tuple[Node, ...] = ()
    unless_spared: tuple[Node, ...] = ()
    spared: Node | None = None  # None spares the rows that have no visible key.
    # A bound on the unscaled scores. If any may pass it, all rows are spared.
    largest_score: Node | None = None
    kept: Node | None = None  # Where dropout keeps a weight.
    gain: float = 1.0


class _Affine(NamedTuple):
    """soft_cap * tanh(scale * score / soft_cap) + the sum of the terms."""

    scale: Node = _ONE
    soft_cap: float | None = None
    terms: tuple[Node, ...] = ()


@functools.lru_cache(maxsize=256)
def options_of(
    logits: Node,
    summed: Node,
    weights: Node,
    positions: Positions,
    has_residual: bool,
    least: float,
) -> Options:
    """Chooses attention's options for these formulas, or raises `DeclinedError`.

    `summed` is what the softmax does to an exponential before it adds it up.

    `least` is the lowest finite number in the type of the scores.
    """
    logits = folded(logits)
    if len(in_order(logits)) > MOST_OPERATIONS // 4:
        raise DeclinedError(TOO_LARGE.replace(str(MOST_OPERATIONS), str(MOST_OPERATIONS // 4)))
    conditions = [
        each
        for each in masks.conditions_in(logits)
        # An added mask array is a bias like any other.
        if each.level == -math.inf
        or not positions.is_dense(each.selector)
        or _selects(logits, each)
    ]
    keeping, gain = _dropout(folded(weights))
    hiding = _visible_under(conditions)
    # Weights that are zeroed afterwards make the hidden ones count for nothing, as -inf would.
    are_hard = all(
        each.level <= masks.OVERWHELMING or (each.level <= least and _selects(logits, each))
        for each in conditions
    )
    zeroes_hidden = are_hard and set(hiding) <= set(keeping) and not has_residual
    strict = [each for each in conditions if each.level == -math.inf or zeroes_hidden]
    finite = [each for each in conditions if each not in strict]
    visible = _visible_under(strict)
    summing, total_gain = _dropout(folded(summed))
    if total_gain != 1 or not set(summing) <= set(visible):
        raise DeclinedError(
            "its softmax sums other weights than it uses.", "Mask the logits, and not the weights."
        )

    logits = masks.where_visible(logits, strict)
    if are_hard:
        options = _with_hard_masks(logits, visible, finite, positions, has_residual)
    else:
        options = _with_mild_masks(logits, visible, finite, positions)
    mods = filter(None, (options.score_mod, *options.visible, *options.unless_spared))
    if sum(node.op == "load" for node in in_order(*mods)) > _MOST_LOADS:
        raise DeclinedError(
            f"its logits read more than {_MOST_LOADS} arrays.", "Add them up first."
        )
    dropping = [part for part in keeping if part not in visible]
    return options._replace(kept=all_of(dropping) if dropping else None, gain=gain)


def _with_hard_masks(
    logits: Node, visible: list[Node], finite: list[Condition], positions: Positions, exact: bool
) -> Options:
    """The options for masks whose constants outweigh any score.

    If `exact`, as for a residual, the logits of a row with no visible key keep their level too.
    """
    hiding, plain = _visible_under(finite), masks.where_visible(logits, finite)
    band, others = _split_band([*visible, *hiding], positions)
    lengths = map(positions.length, (positions.queries, positions.keys))
    is_never_empty = not others and band.leaves_every_row_a_key(*lengths)
    if not finite or (is_never_empty and not _may_hide(plain, positions)):
        return _with_changes(plain, positions)._replace(band=band, visible=tuple(others))

    are_alike = len({each.level for each in finite}) == 1 and all(
        _selects(logits, x) for x in finite
    )
    if are_alike and not exact and not visible and any(map(positions.is_dense, hiding)):
        options = _with_changes(plain, positions)
        if options.bias is None and options.score_mod is None:
            return options._replace(unless_spared=tuple(hiding))
    return _with_spared_rows(logits, visible, finite, positions)


def _with_mild_masks(
    logits: Node, visible: list[Node], finite: list[Condition], positions: Positions
) -> Options:
    """The options for masks that large scores can outweigh.

    Tiles are skipped only if a bound on the scores is also a bound on the hidden logits.
    """
    options = _with_spared_rows(logits, visible, finite, positions)
    plain = _affine(_unrounded(masks.where_visible(logits, finite), lambda *_: False))
    hidden = (masks.assuming(logits, {each.selector: not each.keeps_if}) for each in finite)
    if plain is None or (plain.terms and not all(each.is_constant() for each in hidden)):
        return options._replace(unless_spared=(), spared=None)
    # The witness of a row is above half the level. This leaves a tenth of it between the two.
    room = constant(-max(each.level for each in finite) / 5, FLOAT32)
    return options._replace(largest_score=folded(apply("div", room, apply("abs", plain.scale))))


def _with_spared_rows(
    logits: Node, visible: list[Node], finite: list[Condition], positions: Positions
) -> Options:
    """The options that keep the whole formula as a mod, and skip hidden tiles where that is safe.

    One visible key whose logit is not low itself is a witness that the hidden keys have no weight.
    A row without such a witness is spared, and so skips nothing.
    """
    hiding, plain = _visible_under(finite), masks.where_visible(logits, finite)
    band, others = _split_band(visible, positions)
    floor = max(each.level for each in finite) / 2
    at_zero = substituted(plain, {SCORE.detail: constant(0, FLOAT32)})
    counts = all_of([*visible, *hiding, apply("gt", at_zero, floor)])
    spared = all_of([apply("not", substituted(counts, key)) for key in _likely_keys(positions)])
    return _with_changes(logits, positions)._replace(
        band=band, visible=tuple(others), unless_spared=tuple(hiding), spared=spared
    )


def _visible_under(conditions: list[Condition]) -> list[Node]:
    return list(dict.fromkeys(part for each in conditions for part in each.visible))


def _likely_keys(positions: Positions) -> list[dict[Hashable, Node]]:
    """The keys to try as witnesses: the first, the last, and the query's own from either end."""
    sizes, keys = positions.sizes, positions.length(positions.keys)
    query = constant(0, INT32)
    for number in positions.queries:
        query = apply(
            "add", apply("mul", query, sizes[number]), formulas.position(number, sizes[number])
        )
    from_end = apply("max", apply("add", query, keys - positions.length(positions.queries)), 0)
    ends = constant(0, INT32), constant(keys - 1, INT32)
    places = dict.fromkeys([*ends, apply("min", query, keys - 1), from_end])
    return [formulas.unravelled(place, positions.keys, sizes) for place in places]


def _split_band(visible: list[Node], positions: Positions) -> tuple[Band, list[Node]]:
    if len(positions.queries) != 1 or len(positions.keys) != 1:
        return Band(), visible
    return masks.split_band(visible, positions.queries[0], positions.keys[0])


def _selects(logits: Node, condition: Condition) -> bool:
    """Whether a hidden logit is a constant, and so has no gradient."""
    hidden = masks.assuming(logits, {condition.selector: not condition.keeps_if})
    return SCORE not in in_order(hidden)


def _may_hide(logits: Node, positions: Positions) -> bool:
    """Whether the logits may hold a further mask: a low constant, or an array over positions."""
    for node in in_order(logits):
        if node.op == "load" and is_float(node.dtype) and len(node.args):
            indices = {arg.detail for arg in node.args if arg.op == "input"}
            if not indices.isdisjoint((*positions.queries, *positions.keys)):
                return True
        if node.is_constant() and is_float(node.dtype) and node.detail <= masks.HIDING:
            return True
    return False


def _with_changes(logits: Node, positions: Positions) -> Options:
    """Splits the logits into a scale, a soft cap and a bias around the score, and a mod for the
    rest."""
    logits = _without_needless_rounding(logits, positions)
    marker = named("changed", FLOAT32)
    for node in reversed(in_order(logits)):
        if (affine := _affine(node)) is None:
            continue
        is_whole = node == logits and not any(map(positions.spans, affine.terms))
        native = [term for term in affine.terms if is_whole or positions.is_dense(term)]
        inner = _sum([marker, *(term for term in affine.terms if term not in native)])
        rest = rewritten(logits, lambda x, node=node, inner=inner: inner if x == node else x)  # type: ignore[misc]
        if SCORE not in in_order(rest):
            mod = None if rest == marker else substituted(rest, {marker.detail: SCORE})
            return Options(affine.scale, affine.soft_cap, _sum(native) if native else None, mod)
    return Options(score_mod=logits)


def _without_needless_rounding(logits: Node, positions: Positions) -> Node:
    """Drops the roundings to 16 bits that cannot swallow a score.

    The constants of bfloat16 masks are so large that float32 swallows a score too, and a dense bias
    is much faster with no mod.
    """

    def is_needed(total: Node, dtype: np.dtype) -> bool:
        return (dtype == np.float16 or not positions.is_dense(total)) and _may_hide(
            total, positions
        )

    return _unrounded(logits, is_needed)


def _unrounded(logits: Node, is_needed: Callable[[Node, np.dtype], bool]) -> Node:
    """Drops the roundings of the logits' sums to 16 bits, except where `is_needed`."""

    def change(node: Node) -> Node:
        if (total := _before_rounding(node)) is None or is_needed(total, node.args[0].dtype):
            return node
        # A term that was rounded for a mask's sake would keep the other out of the bias. One
        # rounding of the whole sum swallows the same.
        for own, other in itertools.permutations(total.args, 2) if total.op == "add" else ():
            earlier = _before_rounding(own)
            if earlier is not None and own.args[0].dtype == node.args[0].dtype:
                return convert(convert(apply("add", earlier, other), own.args[0].dtype), FLOAT32)
        return total

    return rewritten(logits, change)


def _before_rounding(node: Node) -> Node | None:
    """What the node rounds to 16 bits and widens again, if that is float32 and holds the score."""
    inner = node.args[0] if node.op == "convert" else None
    if inner is None or inner.op != "convert" or SCORE not in in_order(inner):
        return None
    total = inner.args[0]
    return total if total.dtype == node.dtype == FLOAT32 and inner.dtype.itemsize == 2 else None


def _sum(terms: list[Node]) -> Node:
    return functools.reduce(functools.partial(apply, "add"), terms)


def _affine(node: Node) -> _Affine | None:
    if node == SCORE:
        return _Affine()
    moved = [SCORE in in_order(arg) for arg in node.args]
    if node.op not in ("add", "sub", "mul", "div", "tanh") or sum(moved) != 1:
        return None
    own, other = node.args[moved.index(True)], node.args[-1 if moved[0] else 0]
    if (inner := _affine(own)) is None or (node.op in ("sub", "div") and not moved[0]):
        return None
    if node.op in ("add", "sub"):
        term = other if node.op == "add" else apply("neg", other)
        return inner._replace(terms=(*inner.terms, term))
    if node.op == "tanh":
        return inner._replace(soft_cap=1.0) if inner[1:] == (None, ()) else None

    is_positive = other.is_constant() and node.op == "mul" and 0 < other.detail < math.inf
    if inputs_of([other]) or ((inner.soft_cap or inner.terms) and not is_positive):
        return None
    scale, *terms = (folded(apply(node.op, each, other)) for each in (inner.scale, *inner.terms))
    return _Affine(scale, inner.soft_cap and inner.soft_cap * other.detail, tuple(terms))


def _dropout(node: Node) -> tuple[list[Node], float]:
    """Reads the weights as `where(conditions, gain * weight, 0)`, and returns those two."""
    if node == SCORE:
        return [], 1.0
    moved = [SCORE in in_order(arg) for arg in node.args]
    if sum(moved) == 1 and node.op in ("select", "mul", "convert"):
        keeping, gain = _dropout(node.args[moved.index(True)])
        other = node.args[-1 if moved[0] else 0]
        if node.op == "convert" and is_float(node.dtype):
            return keeping, gain
        if node.op == "mul" and other.is_constant():
            return keeping, gain * other.detail
        choice = node if node.op == "select" else other
        if node.op == "mul" and other.op == "convert" and other.args[0].dtype != BOOL:
            choice = folded(convert(other.args[0], FLOAT32))
        if choice is node or is_choice(choice):
            for side in (0, 1):
                if choice.args[1 + side].is_constant(0) and not moved[0] * (choice is node):
                    condition = negated(choice.args[0]) if side else choice.args[0]
                    factor = 1 if choice is node else choice.args[2 - side].detail
                    return [*keeping, *conjuncts(condition)], gain * factor
    raise DeclinedError(
        "it changes the weights after the softmax, and not as dropout does.",
        "Fold the change into the logits or the values, if it can be.",
    )
