"""One call on its way to a launch plan: its sizes, and the buffers that every kernel takes."""

import dataclasses
from collections.abc import Collection

import jax
import numpy as np

from jaxplay._base.integers import ceil_div
from jaxplay._base.reasons import Reason
from jaxplay._cuda.arguments import Buffer
from jaxplay._cuda.plan import LaunchPlan
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.attention.launch import bias
from jaxplay._ops.attention.launch.kv_layout import KvLayout, streams_adjacent_heads
from jaxplay._ops.attention.mods.kernel import KernelMods
from jaxplay._ops.attention.offsets import low_bits
from jaxplay._ops.attention.operands import Operands, Sizes
from jaxplay._ops.attention.spec import Spec


class Call:
    """A call with its launch plan, and the buffers that every kernel takes.

    For a backward, `active` names the operands that need a gradient. For a tangent, `direction`
    holds the operands' tangents. A paged call passes `sizes`, which its arrays do not show.
    """

    def __init__(
        self,
        x: Operands,
        spec: Spec,
        policy: Policy,
        active: Collection[str] | None = None,
        sizes: Sizes | None = None,
        direction: Operands | None = None,
    ) -> None:
        assert policy.device is not None
        self.x, self.spec, self.policy = x, spec, policy
        self.sizes, self.device = sizes or x.sizes, policy.device
        self.plan = LaunchPlan(policy.device)
        self.mods = KernelMods(x, self.sizes, spec, policy, self.plan, active, direction)
        self.has_mask_mod = spec.mask_mod is not None or spec.block_mask is not None
        self.judges_tiles = self.has_mask_mod and not x.is_paged
        self.has_tile_states = "mask" in x or "query_segments" in x or self.judges_tiles
        # With a mask, tiles differ in how much of them is visible, and so in their cost.
        self.is_masked = spec.bounds != (None, None) or "band" in x or self.has_tile_states

        # XLA is asked for the caller's layout, so a transpose before the call costs nothing.
        first = len(self.sizes.batch_shape)
        self._residual_order = (*range(first), first + 1, first)
        self._order = (*self._residual_order, first + 2) if spec.heads_first else None
        self.query = self.positions(x.query)
        key, is_latent = self.positions(x.key), spec.values_are_keys
        value = (
            dataclasses.replace(key, shape=x.value.shape) if is_latent else self.positions(x.value)
        )
        self.kv = KvLayout(key, value, is_latent)
        self.streams_adjacent_heads = streams_adjacent_heads(x, spec)
        self.bias = bias.for_kernels(x["bias"]) if "bias" in x else None
        self.max_logits: list[Buffer] = []  # A forward's last result, if it is asked for.
        if spec.returns_max_logit:
            self.max_logits.append(self.result_per_query(np.uint32))
            self.plan.zero(*self.max_logits)

    def positions(self, array: jax.Array) -> Buffer:
        """Declares an operand of shape (..., position, head, size).

        A slice of a cache is not copied.
        """
        return self.plan.operand(array, self._order, in_place=True)

    def per_query(self, array: jax.Array) -> Buffer:
        """Declares an operand of shape (..., query, head). Kernels see (batch, head, query)."""
        return self.plan.operand(array, self._residual_order)

    def result_like(
        self, buffer: Buffer, size: int | None = None, dtype: type | None = None
    ) -> Buffer:
        shape = (*buffer.shape[:-1], size or buffer.shape[-1])
        return self.plan.result(shape, dtype or buffer.dtype, self._order)

    def low_bits_of(self, output: Buffer) -> list[Buffer]:
        """The result for the output's low bits, if the forward saves them."""
        is_saved = low_bits.are_saved(output.dtype, self.policy)
        return [self.plan.result(output.shape, np.int8, self._order)] if is_saved else []

    def result_per_query(self, dtype: type = np.float32) -> Buffer:
        return self.plan.result(self.query.shape[:-1], dtype, self._residual_order)

    @property
    def is_exact(self) -> bool:
        """Whether the call asks for true float32, which takes three TF32 products for each."""
        return self.policy.arithmetic.is_true_float32(self.query.dtype)

    def log_sum_exps(self) -> dict[str, Buffer]:
        """The results that make up a `LogSumExps`."""
        return {name: self.result_per_query() for name in ("rounded", "remainders")}


def why_too_large(x: Operands, tile_rows: int) -> list[Reason]:
    """The reason why the call's positions or tiles do not fit the kernels' 32-bit counts, if so."""
    sizes = x.sizes
    longest = max(sizes.queries, sizes.keys)
    if longest >= 2**26:
        return [Reason(f"a sequence must have under 2^26 positions; got {longest}.", "Split it.")]
    tiles = sizes.heads * ceil_div(longest, tile_rows)
    if x.is_sparse:  # Its heads share their tiles of keys.
        tiles = max(sizes.heads, sizes.key_heads * ceil_div(longest, 16))
    if sizes.batch * tiles >= 2**30:
        shape = f"{sizes.batch} examples of {sizes.heads} heads and {longest} positions"
        return [Reason(f"{shape} make 2^30 tiles or more, which is too many.", "Split the batch.")]
    return []
