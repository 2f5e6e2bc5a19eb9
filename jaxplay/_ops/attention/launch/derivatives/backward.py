"""What the backward of every kernel family has in common: its buffers, and its first kernel."""

import dataclasses
import math
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxplay._base.integers import ceil_div, round_up
from jaxplay._cuda.arguments import Buffer, Struct, fast_divmod
from jaxplay._cuda.kernel import Kernel
from jaxplay._ops.attention.launch import positions
from jaxplay._ops.attention.launch.call import Call
from jaxplay._ops.attention.launch.derivatives import bias_gradient, side_gradients
from jaxplay._ops.attention.launch.derivatives.atomic_sums import AtomicSums
from jaxplay._ops.attention.launch.derivatives.backward_splits import Splits
from jaxplay._ops.attention.launch.derivatives.saved import Saved
from jaxplay._ops.attention.launch.options import Options
from jaxplay._ops.attention.launch.problem import per_batch, problem
from jaxplay._ops.attention.launch.schedule import schedule
from jaxplay._ops.attention.mods.kernel import has_bias_site
from jaxplay._ops.attention.offsets.row_sums import RowSums
from jaxplay._ops.attention.operands import Operands

STATISTICS = 3  # The float32 values that the backward keeps for each query.


@dataclasses.dataclass(frozen=True)
class _PrepareConfig:
    Element: np.dtype
    head_size: int
    value_size: int
    queries: int
    tf32: bool
    has_low_bits: bool


class BlockOrder(NamedTuple):
    """The order in memory of a block of the query gradient's sums. See query_sums.cuh."""

    shape: tuple[int, ...]
    queries: tuple[int, ...]  # The axes that count its 8 queries, the outer one first.
    features: tuple[int, ...]  # The axes that count its 16 features.


class BackwardPlan:
    """The buffers and small kernels around a backward whose tiles have these `queries` and `keys`.

    If it `is_partial`, the call has only some of each query's keys. Its query gradient then holds
    large terms that cancel against those of other calls, so it is left in float32. Given the
    `order` of its sums, XLA reads those, and no kernel finishes them.

    A kernel that `joins_values` adds the gradient of latent values to that of their keys.
    """

    def __init__(
        self,
        call: Call,
        saved: Saved,
        active: Collection[str],
        queries: int,
        keys: int,
        splits: Splits,
        *,
        sums_queries: bool = True,
        joins_values: bool = False,
        order: BlockOrder | None = None,
    ) -> None:
        self._call, self._queries, self._keys, self._splits = call, queries, keys, splits
        plan, sizes = call.plan, call.sizes
        self.query_tiles, self.key_tiles = (
            ceil_div(sizes.queries, queries),
            ceil_div(sizes.keys, keys),
        )
        self._shares = sizes.key_heads * splits.shares
        self.all_key_tiles = sizes.batch * self._shares * self.key_tiles

        self.output_gradient = call.positions(saved.output_gradient)
        self.row_sums = RowSums(call, active, saved)
        self.is_partial = self.row_sums.is_partial
        self._scattered: dict[Buffer, AtomicSums] = {}
        self.key_gradient = self._gradient_of(call.kv.key)
        self.value_gradient = (
            self.key_gradient if joins_values else self._gradient_of(call.kv.value)
        )
        sums_bias = "bias" in active and not has_bias_site(call.x, call.spec)
        self._bias_sums = bias_gradient.zeroed_sums(call) if sums_bias else None
        self.options = Options.for_backward(call, sums_bias, self.row_sums.count)
        self._scale = side_gradients.query_gradient_scale(call.x, active)
        self.query_gradient_scale = per_batch(call, self._scale, call.spec.scale)

        planes = sizes.batch * sizes.heads
        self.statistics = plan.result((planes, self.query_tiles, STATISTICS * queries), np.float32)
        self.sum_blocks = ceil_div(sizes.head_size, 16), ceil_div(sizes.queries, 8)
        sums = plan.result((planes, *self.sum_blocks, 128), np.float32) if sums_queries else None
        self._order = order if self.is_partial else None
        dtype = np.float32 if self.is_partial else None
        self.query_gradient = (
            sums if sums and self._order else call.result_like(call.query, dtype=dtype)
        )
        self.sums: Struct = {
            "array": sums,
            "feature_blocks": self.sum_blocks[0],
            "query_blocks": self.sum_blocks[1],
        }
        self._counter = plan.result((1,), np.int32)
        self._prepare(saved)

    def _gradient_of(self, buffer: Buffer) -> Buffer:
        call = self._call
        if call.x.is_sparse:  # Any token may add to any key.
            pools, (keys, heads, size) = math.prod(buffer.shape[:-3]), buffer.shape[-3:]
            sums = AtomicSums(call.plan, (pools, keys * heads, size), call.policy.deterministic)
            self._scattered[buffer] = sums
            return sums.buffer
        if self._splits.shares == 1:
            return call.result_like(buffer)
        shape = (*buffer.shape[:-2], self._shares, buffer.shape[-1])
        return self._call.plan.result(shape, np.float32, buffer.order)

    def _prepare(self, saved: Saved) -> None:
        call, sizes, of_residual = self._call, self._call.sizes, saved.log_sum_exp_gradient
        dtype, row_sums = call.query.dtype, self.row_sums
        low_bits = None if saved.low_bits is None else call.positions(saved.low_bits)
        probing_blocks, probe = row_sums.probe()
        config = _PrepareConfig(
            dtype,
            row_sums.head_size,
            round_up(sizes.value_size, 64),
            self._queries,
            tf32=bool(dtype == np.float32) and not call.is_exact,
            has_low_bits=low_bits is not None,
        )
        call.plan.launch(
            Kernel(
                "jaxplay_attention_bwd_prepare",
                "attention/gradients/backward_prepare.cuh",
                "BackwardPrepare",
                config,
                threads=128,
                shared_bytes=0,
            ),
            probing_blocks + sizes.batch * sizes.heads * self.query_tiles,
            {
                "output": positions.by_address(call.positions(saved.output)),
                "low_bits": positions.low_bits(low_bits),
                "output_gradient": self.output_gradient,
                "log_sum_exp": call.per_query(saved.log_sum_exp),
                "remainder": call.per_query(saved.remainder),
                "log_sum_exp_gradient": None
                if of_residual is None
                else call.per_query(of_residual),
                "statistics": self.statistics,
                "sums": self.sums,
                "taken": self._counter,
                "row_sums": row_sums.buffer,
                "probe": probe,
                "tiles": fast_divmod(self.query_tiles),
                "heads": fast_divmod(sizes.heads),
                "queries": sizes.queries,
                "row_sum_words": row_sums.words_per_query,
            },
        )

    def arguments(self, *, counts_tiles: bool) -> Struct:
        """The members that the main kernels' arguments share."""
        call, sizes, splits = self._call, self._call.sizes, self._splits
        share_bytes = splits.streamed_bytes(call)
        counter = self._counter if counts_tiles else None
        partial = (self.key_gradient, self.value_gradient) if splits.shares > 1 else (None, None)
        return {
            "problem": problem(
                call,
                self._keys,
                self._queries,
                transposed=True,
                bias_gradient=self._bias_sums,
                row_sums=self.row_sums.struct,
            ),
            "schedule": schedule(call, self._shares, self.key_tiles, share_bytes, counter),
            "splits": {
                "key_gradients": positions.by_address(partial[0]),
                "value_gradients": positions.by_address(partial[1]),
                "head_splits": fast_divmod(splits.heads),
                "query_splits": fast_divmod(splits.queries),
                "members": sizes.group // splits.heads,
            },
            "statistics": self.statistics,
        }

    def unsplit_gradients(self) -> tuple[Buffer, Buffer]:
        """The buffers for dK and dV, or if they are summed, two unwritten stand-ins."""
        if self._splits.shares == 1 and not self._scattered:
            return self.key_gradient, self.value_gradient
        return self._call.kv.key, self._call.kv.key

    def progress(self, warps: int, ordered: bool) -> Struct:
        """The `AddProgress` of ffi/kernels/attention/gradients/add_order.cuh."""
        call, steps = self._call, None
        if ordered:
            steps = call.plan.result((self.all_key_tiles, warps), np.int32)
            call.plan.zero(steps)
        return {
            "steps": steps,
            "query_tiles": fast_divmod(self.query_tiles),
            "members": fast_divmod(call.sizes.group // self._splits.heads),
            "key_heads": self._shares,
            "key_tiles": self.key_tiles,
        }

    def call(self, target: str) -> Operands:
        wanted = [self.query_gradient, self.key_gradient, self.value_gradient]
        mods = self._call.mods
        wanted += mods.buffers + ([] if self._bias_sums is None else [self._bias_sums])
        row_sums = self.row_sums
        if row_sums.is_partial:
            assert row_sums.buffer is not None
            wanted.append(row_sums.buffer)
        elif row_sums.count and self.sums["array"] is None:
            scale = self.query_gradient_scale
            row_sums.correct(self.query_gradient, self.value_gradient, scale)
        query, key, value, *sums = self._call.plan.call(target, *wanted)
        kv = self._call.kv
        key = self._total(key, kv.key)
        if self.value_gradient is self.key_gradient:
            value, rest = jnp.split(key, [kv.value.shape[-1]], -1)
            key = jnp.concatenate([jnp.zeros_like(value), rest], -1)
        else:
            value = self._total(value, kv.value)
        result = Operands(query=query, key=key, value=value)
        if row_sums.is_partial:
            totals = row_sums.totals(sums.pop())
            result = result.replace(
                query=self._unblocked(query, self._order) if self._order else query, row_sums=totals
            )
        if self._bias_sums is not None:
            result = result.replace(bias=bias_gradient.from_sums(sums.pop(), self._call.x["bias"]))
        return result.replace(**mods.gradients(sums))

    def _unblocked(self, sums: jax.Array, order: BlockOrder) -> jax.Array:
        """The scaled query gradient, from its sums."""
        sizes, (feature_blocks, query_blocks) = self._call.sizes, self.sum_blocks
        blocks = sums.reshape(sizes.batch, sizes.heads, *self.sum_blocks, *order.shape)
        queries, features = ([4 + i for i in axes] for axes in (order.queries, order.features))
        whole = blocks.transpose(0, 3, *queries, 1, 2, *features).reshape(
            *sizes.batch_shape, 8 * query_blocks, sizes.heads, 16 * feature_blocks
        )
        scale = self._call.spec.scale if self._scale is None else self._scale[..., None, None, None]
        return scale * whole[..., : sizes.queries, :, : sizes.head_size]

    def _total(self, gradient: jax.Array, operand: Buffer) -> jax.Array:
        """The gradient of the keys or of the values, from what the kernel left for it."""
        if operand in self._scattered:
            totals = self._scattered[operand].totals(gradient)
            return totals.reshape(operand.shape).astype(operand.dtype)
        if self._splits.shares == 1:
            return gradient
        shares = gradient.reshape(*gradient.shape[:-2], -1, self._splits.shares, gradient.shape[-1])
        return shares.sum(-2).astype(self._call.query.dtype)
