"""What the plans of `flash` and `efficient` share: the `Problem` and the kernels' options."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxplay._attention import dropout, tile_states
from jaxplay._attention.reference import narrow
from jaxplay._attention.spec import Operands, Policy, Spec
from jaxplay._runtime.arguments import Aligned16, Buffer, fast_divmod
from jaxplay._runtime.integers import ceil_div, round_up
from jaxplay._runtime.kernel import Kernel, Setting
from jaxplay._runtime.plan import LaunchPlan

Struct = dict[str, Any]
FLOAT32 = np.dtype(np.float32)


class Call:
    def __init__(self, x: Operands, spec: Spec, policy: Policy) -> None:
        assert policy.device is not None
        self.x, self.spec, self.device = x, spec, policy.device
        self.plan = LaunchPlan(policy.device)
        *batch, self.queries, self.heads, self.head_size = x.query.shape
        self.keys, self.key_heads, self.value_size = x.value.shape[-3:]
        self.batch_shape, self.batch = tuple(batch), math.prod(batch)
        self.group = self.heads // self.key_heads
        self.has_arrays = x.mask is not None or x.query_segments is not None
        # These options need registers of their own.
        changes_scores = any(each is not None for each in (x.bias, x.seeds, spec.soft_cap))
        self.is_plain = not (changes_scores or self.has_arrays)
        self.masked = spec.bounds != (None, None) or x.band is not None or self.has_arrays

        # XLA is asked for the caller's layout, so a transpose before the call costs nothing.
        first = len(batch)
        self.residual_order = (*range(first), first + 1, first)
        self.order = (*self.residual_order, first + 2) if spec.heads_first else None
        self.query, self.key, self.value = (self.plan.operand(a, self.order) for a in x[:3])
        self.bias = None if x.bias is None else _with_whole_chunks(x.bias)

    def like(self, buffer: Buffer, size: int | None = None) -> Buffer:
        shape = (*buffer.shape[:-1], size or buffer.shape[-1])
        return self.plan.result(shape, buffer.dtype, self.order)

    def log_sum_exps(self) -> Struct:
        def result() -> Buffer:
            return self.plan.result(self.query.shape[:-1], np.float32, self.residual_order)

        return {"rounded": result(), "remainders": result()}

    def kernel(
        self, family: str, name: str, threads: int, shared_bytes: int, **config: Setting
    ) -> Kernel:
        """The template `name` of ffi/kernels/attention/`family`."""
        short = name.replace("forward", "fwd").replace("backward", "bwd")
        return Kernel(
            f"jaxplay_{family}_attention_{short}",
            f"attention/{family}/{name}.cuh",
            f"{family}_{name}".title().replace("_", ""),
            tuple({"Element": self.query.dtype, **config}.items()),
            threads,
            shared_bytes,
        )

    def options(self, bias_gradient: bool = False) -> dict[str, Setting]:
        """The settings that the shared mask, logit, softmax and dropout code reads."""
        x = self.x
        return {
            "Bias": FLOAT32 if self.bias is None else self.bias.dtype,
            "Segment": np.dtype(np.int32) if x.key_segments is None else x.key_segments.dtype,
            "has_bias": self.bias is not None,
            "has_mask": x.mask is not None,
            "has_segments": x.key_segments is not None,
            "has_soft_cap": self.spec.soft_cap is not None,
            "has_sinks": x.sinks is not None,
            "has_dropout": x.seeds is not None,
            "bias_gradient": bias_gradient,
            "queries_share_bias": bias_gradient and x.bias.shape[-2] == 1,
            "decoding": False,
        }

    def bias_buffer_bytes(self, columns: int, transposed: bool) -> int:
        """The size of one warp's `BiasBuffer`."""
        if self.bias is None:
            return 0
        width = self.bias.dtype.itemsize
        if transposed:
            return columns * (16 * width + 16)
        return 16 * (columns + 8) * width

    def problem(
        self,
        height: int,
        width: int,
        transposed: bool = False,
        packed_heads: int = 1,
        bias_gradient: Buffer | None = None,
    ) -> Struct:
        """For a kernel whose tiles have `height` rows and `width` columns."""
        x, spec = self.x, self.spec
        lowest, highest = spec.bounds
        band = Aligned16(
            rows=self.queries,
            columns=self.keys,
            lowest=-self.queries if lowest is None else max(lowest, -self.queries),
            highest=self.keys if highest is None else min(highest, self.keys),
        )
        flip = -1 if transposed else 1
        seeds = [None, None] if x.seeds is None else [x.seeds[..., 0], x.seeds[..., 1]][::flip]
        sinks = None if x.sinks is None else narrow(x.sinks, FLOAT32)
        cap = spec.soft_cap or 1.0
        return {
            "band": self.per_batch(x.band, band),
            "scale": self.per_batch(x.scale, spec.scale),
            "sinks": self._per_head(sinks, 0.0),
            "row_seed": self._per_head(seeds[0], 0),
            "column_seed": self._per_head(seeds[1], 0),
            "bias": self._matrices(self.bias),
            **self._masks(height, width, transposed, self.group if transposed else packed_heads),
            "bias_gradient": self._matrices(bias_gradient),
            "soft_cap": cap,
            "inverse_soft_cap": 1 / cap,
            "dropout_threshold": np.uint32(dropout.threshold(spec.dropout_rate)),
            "dropout_gain": 1 / (1 - spec.dropout_rate),
            "packed_heads": fast_divmod(packed_heads),
            "queries": self.queries,
            "keys": self.keys,
            "heads": self.heads,
            "group": self.group,
        }

    def _masks(self, height: int, width: int, transposed: bool, heads: int) -> Struct:
        x, states = self.x, []
        bits = row_ids = column_ids = packed_states = None
        if x.mask is not None:
            bits = tile_states.to_bits(jnp.swapaxes(x.mask, -1, -2) if transposed else x.mask)
            states.append(tile_states.of_mask(bits, heads, height, width))
        if x.key_segments is not None:
            rows, columns = (x.query_segments, x.key_segments)[:: -1 if transposed else 1]
            states.append(tile_states.of_segments(rows, columns, height, width))
            row_ids = rows[..., None, None, :]
            column_ids = tile_states.in_blocks(columns, -1, width).reshape(
                *columns.shape[:-1], 1, 1, -1
            )
        if states:
            column_tiles = ceil_div(self.queries if transposed else self.keys, width)
            packed_states = tile_states.combined(states, column_tiles)
        return {
            "mask": self._matrices(bits),
            "row_segments": self._matrices(row_ids),
            "column_segments": self._matrices(column_ids),
            "tile_states": self._matrices(packed_states),
        }

    def per_batch(self, array: jax.Array | None, constant: Any) -> Struct:
        """A `PerHead` that is the same for all heads."""
        rank = len(self.batch_shape)
        return self._per_head(None if array is None else jnp.expand_dims(array, rank), constant)

    def _per_head(self, array: jax.Array | None, constant: Any) -> Struct:
        buffer, batch_stride, head_stride = None, 0, 0
        if array is not None:
            rank = len(self.batch_shape)
            if math.prod(array.shape[:rank]) > 1:
                array = jnp.broadcast_to(array, self.batch_shape + array.shape[rank:])
                batch_stride = array.shape[rank]
            buffer, head_stride = self.plan.operand(array), int(array.shape[rank] > 1)
        return {
            "array": buffer,
            "batch_stride": batch_stride,
            "head_stride": head_stride,
            "constant": constant,
        }

    def _matrices(self, array: jax.Array | Buffer | None) -> Struct:
        """`array` is (..., heads, rows, columns). Any further axes make up one element."""
        rank = len(self.batch_shape)
        shape = (1,) * (rank + 3) if array is None else array.shape
        own_batch, (heads, rows, columns) = shape[:rank], shape[rank : rank + 3]
        count, batches = math.prod(own_batch), None
        if 1 < count < self.batch:
            numbers = jnp.arange(count, dtype=np.int32).reshape(own_batch)
            batches = self.plan.operand(jnp.broadcast_to(numbers, self.batch_shape))
        return {
            "array": array if isinstance(array, Buffer | None) else self.plan.operand(array),
            "batches": batches,
            "batch_stride": np.int64(heads * rows * columns * (count > 1)),
            "head_stride": np.int64(rows * columns * (heads > 1)),
            "rows": rows,
            "columns": columns,
        }


def _with_whole_chunks(bias: jax.Array) -> jax.Array:
    """Rows are copied 16 bytes at a time. A lone column fills one chunk, which all keys read."""
    if bias.dtype not in (jnp.float16, jnp.bfloat16):
        bias = narrow(bias, FLOAT32)
    chunk = 16 // bias.dtype.itemsize
    return tile_states.in_blocks(bias, -1, chunk).reshape(
        *bias.shape[:-1], round_up(bias.shape[-1], chunk)
    )


def why_too_large(x: Operands, tile_rows: int) -> list[str]:
    """Positions and tiles are counted in 32 bits."""
    *batch, queries, heads, _ = x.query.shape
    longest = max(queries, x.key.shape[-3])
    if longest >= 2**26 or math.prod(batch) * heads * ceil_div(longest, tile_rows) >= 2**30:
        return ["the call has 2^26 positions or 2^30 tiles, or more. Split it."]
    return []
