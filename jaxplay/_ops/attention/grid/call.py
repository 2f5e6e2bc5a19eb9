"""Rewrites a call with a window on a grid as one on tokens that are ordered in boxes."""

import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxplay._base.checks import why_not_concrete
from jaxplay._codegen.function import trace
from jaxplay._codegen.nodes import BOOL
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.attention import primitive
from jaxplay._ops.attention.backends import select
from jaxplay._ops.attention.grid import boxes
from jaxplay._ops.attention.grid.boxes import Boxes
from jaxplay._ops.attention.inputs import Request
from jaxplay._ops.attention.mods.mod_arguments import INDICES
from jaxplay._ops.attention.operands import Operands, all_labels
from jaxplay._ops.attention.spec import Spec


def attention(x: Operands, spec: Spec, policy: Policy) -> Sequence[jax.Array]:
    """Does what `primitive.attention` does, in boxes if the call's window gains by them."""
    if spec.window is None or not _can_reorder(x, spec) or not (both := boxes.choose(spec.window)):
        return primitive.attention(x, spec, policy)
    (of_queries, of_keys), axis = both, len(x.sizes.batch_shape)
    boxed = x.replace(
        query=of_queries.ordered(x.query, axis),
        key=of_keys.ordered(x.key, axis),
        value=of_keys.ordered(x.value, axis),
    )
    own = _with_mods_on_boxes(spec, of_queries, of_keys)
    if not select.choose(Request(boxed, own), policy).is_kernel:
        return primitive.attention(x, spec, policy)
    return [of_queries.restored(each, axis) for each in primitive.attention(boxed, own, policy)]


def _can_reorder(x: Operands, spec: Spec) -> bool:
    """Whether the tokens are the grid's, and nothing but the mods goes by their positions."""
    assert spec.window is not None
    rank, tokens = len(x.sizes.batch_shape), math.prod(spec.window.sizes)
    if why_not_concrete(*x.main) or (x.sizes.queries, x.sizes.keys) != (tokens, tokens):
        return False
    sides = list(x.items())[3:]
    has_positions = any({"queries", "keys"} & set(all_labels(n, a.ndim, rank)) for n, a in sides)
    is_split = any(jax.typeof(each).sharding.spec[rank] is not None for each in x.main)
    has_band = spec.bounds != (None, None) or not {"band", "seeds", "mod_offset"}.isdisjoint(x)
    return not (has_positions or is_split or has_band or spec.block_mask or spec.ring)


def _with_mods_on_boxes(spec: Spec, of_queries: Boxes, of_keys: Boxes) -> Spec:
    """Gives the mods the positions that the caller knows.

    The window is tested on the boxes' own coordinates, from which intervals can judge whole tiles.
    """
    window, mask_mod, score_mod = spec.window, spec.mask_mod, spec.score_mod
    assert window is not None and mask_mod is not None

    def positions(query: jax.Array, key: jax.Array) -> list[jax.Array]:
        """Row-major positions. Padding takes those of the nearest tokens."""
        both = of_queries.coordinates(query), of_keys.coordinates(key)
        return [jnp.ravel_multi_index(each, window.sizes, mode="clip") for each in both]

    def mask(
        batch: jax.Array, head: jax.Array, query: jax.Array, key: jax.Array, *arrays: jax.Array
    ) -> jax.Array:
        own = of_queries.coordinates(query)
        # A thread has too few predicate registers to keep each axis's test. Sums need none.
        terms = [window.distance(own, of_keys.coordinates(key)) <= 0]
        # A query of the padding sees nothing, so that it cannot disturb a gradient.
        terms += [
            x < size for x, size, side in zip(own, window.sizes, of_queries.sides) if size % side
        ]
        if not window.is_whole_mask:
            terms.append(mask_mod(batch, head, *positions(query, key), *arrays))
        return functools.reduce(operator.and_, terms)

    def changed(
        score: jax.Array,
        batch: jax.Array,
        head: jax.Array,
        query: jax.Array,
        key: jax.Array,
        *arrays: jax.Array,
    ) -> jax.Array:
        assert score_mod is not None
        return score_mod(score, batch, head, *positions(query, key), *arrays)

    mods = {"mask_mod": trace("mask_mod", mask, INDICES, BOOL, mask_mod.arrays)[0]}
    if score_mod is not None:
        arguments, dtype = {"score": score_mod.result_type, **INDICES}, score_mod.result_type
        mods["score_mod"] = trace("score_mod", changed, arguments, dtype, score_mod.arrays)[0]
    return spec.replace(**mods, window=None)
