"""The `efficient` back end: launch plans for the kernels in ffi/kernels/attention/efficient."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplay._attention import side_gradients
from jaxplay._attention.call import Call, Struct, why_too_large
from jaxplay._attention.side_gradients import Saved
from jaxplay._attention.spec import Operands, Policy, Spec
from jaxplay._runtime.arguments import Buffer, fast_divmod
from jaxplay._runtime.device import why_not_ampere
from jaxplay._runtime.integers import ceil_div, round_up
from jaxplay._runtime.select import why_not_concrete

_SLICE = 128  # Features. Wider heads are streamed in slices.
_LONGEST_TILE = 128


def why_not(policy: Policy, spec: Spec, x: Operands) -> list[str]:
    reasons = why_not_ampere(policy.device)
    if x.query.dtype not in (jnp.float16, jnp.bfloat16, np.float32):
        reasons.append(
            f"query is {x.query.dtype}; efficient needs float16, bfloat16 or float32. "
            "Cast the inputs."
        )
    if symbolic := why_not_concrete(*x[:3]):
        return reasons + symbolic
    for name, size in (("query", x.query.shape[-1]), ("value", x.value.shape[-1])):
        if size > 512:
            reasons.append(f"{name}'s head size is {size}; efficient takes up to 512.")
    return reasons + why_too_large(x, 4)


def _with_whole_chunks(array: jax.Array) -> jax.Array:
    """Rows are copied 16 bytes at a time."""
    extra = -array.shape[-1] % (16 // array.dtype.itemsize)
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, extra)]) if extra else array


class _EfficientCall(Call):
    def __init__(self, x: Operands, spec: Spec, policy: Policy) -> None:
        super().__init__(Operands._make([*map(_with_whole_chunks, x[:3]), *x[3:]]), spec, policy)
        sizes = (self.head_size, self.value_size)
        self.streamed = max(sizes) > _SLICE
        self.widths = [_SLICE if self.streamed else round_up(size, 16) for size in sizes]
        self.half_room = self.device.shared_bytes // 2 - 1024
        self.exact = (
            x.query.dtype == np.float32 and policy.arithmetic.precision == lax.Precision.HIGHEST
        )

    def shared_bytes(self, kind: str, warps: int, columns: int) -> int:
        head, value = (width * self.query.dtype.itemsize + 16 for width in self.widths)
        return (
            16 * warps * (head if kind == "forward" else head + value)
            + (1 if self.streamed else 2) * columns * (head + value)
            + warps * self.bias_buffer_bytes(columns, transposed=kind == "keys")
            + 32  # Members that a variant lacks still take a byte.
        )

    def tiles(self, kind: str) -> tuple[int, int]:
        """Warps and columns: the most that registers and shared memory allow."""
        head, value = self.widths
        sums = {"forward": value, "queries": head, "keys": head + value}[kind]
        per_column = (1 if kind == "forward" else 2) + (self.spec.soft_cap is not None) + self.exact
        candidates = [
            (warps, columns)
            for warps in (4, 2, 1)
            for columns in (64, 32, 16)
            if columns == 16 or sums + per_column * columns <= (224 if self.exact else 320)
        ]
        room = self.device.shared_bytes
        if (
            kind == "forward"
            and self.gains_from_large_blocks
            and self.shared_bytes(kind, 8, 64) <= room
        ):
            return 8, 64
        # Two blocks to a multiprocessor hide each other's waits.
        fitting = [each for each in candidates if self.shared_bytes(kind, *each) <= room]
        paired = [each for each in fitting if self.shared_bytes(kind, *each) <= self.half_room]
        return next((each for each in paired if each >= (4, 32)), fitting[0])

    @property
    def gains_from_large_blocks(self) -> bool:
        """A block rounds every TF32 tile that it loads, and more warps share that work."""
        tiles = ceil_div(self.queries, 128)
        rounds = self.query.dtype == np.float32 and not (self.exact or self.streamed)
        filled = 128 * tiles <= 1.15 * round_up(self.queries, 64)
        return (
            rounds and filled and self.batch * self.heads * tiles >= 2 * self.device.multiprocessors
        )

    def positions(self, buffer: Buffer) -> Struct:
        return {
            "array": buffer,
            "batch_stride": np.int64(math.prod(buffer.shape[-3:])),
            "head_stride": np.int64(buffer.stride(-2)),
            "position_stride": np.int64(buffer.stride(-3)),
            "size": buffer.shape[-1],
        }

    def launch(
        self, kind: str, cotangent: Buffer, arguments: Struct, bias_sums: Buffer | None = None
    ) -> None:
        of_keys = kind == "keys"
        warps, columns = self.tiles(kind)
        sizes = {"forward": [self.value_size], "queries": [self.head_size]}
        slices = ceil_div(max(sizes.get(kind, [self.head_size, self.value_size])), _SLICE)
        length, heads = (self.keys, self.key_heads) if of_keys else (self.queries, self.heads)
        tiles = ceil_div(length, 16 * warps)

        def pair(of_queries: Buffer, other: Buffer) -> Struct:
            sides = (other, of_queries) if of_keys else (of_queries, other)
            return dict(zip(("rows", "columns"), map(self.positions, sides)))

        config = self.options(bias_sums is not None) | {
            "head_size": self.widths[0],
            "value_size": self.widths[1],
            "warps": warps,
            "columns": columns,
            "streamed": self.streamed,
            "exact": bool(self.exact),
            "of_keys": of_keys,
        }
        name = "forward" if kind == "forward" else "backward"
        shared_bytes = self.shared_bytes(kind, warps, columns)
        if name == "backward":
            config["has_sinks"] = False  # It finds them in the log-sum-exp.
        else:
            # Registers for two large blocks, if the kernel can do with so few.
            lean = self.is_plain and self.widths[1] <= 64 and shared_bytes <= self.half_room
            config["resident_blocks"] = 2 if warps == 8 and lean else 1
        block = {
            "head_pair": pair(self.query, self.key),
            "value_pair": pair(cotangent, self.value),
            "problem": self.problem(16 * warps, columns, of_keys, bias_gradient=bias_sums),
            "slices": fast_divmod(slices),
            "tiles": fast_divmod(tiles),
            "heads": fast_divmod(heads),
        }
        self.plan.launch(
            self.kernel("efficient", name, 32 * warps, shared_bytes, **config),
            self.batch * heads * tiles * slices,
            {"block": block, **arguments},
        )


def forward(x: Operands, spec: Spec, policy: Policy) -> list[jax.Array]:
    call = _EfficientCall(x, spec, policy)
    output, log_sum_exps = call.like(call.query, call.value_size), call.log_sum_exps()
    arguments = {"output": call.positions(output), "log_sum_exps": log_sum_exps}
    call.launch("forward", output, arguments)
    wanted = [output, *log_sum_exps.values()]
    padded, *residuals = call.plan.call("jaxplay_efficient_attention_fwd", *wanted)
    return [padded[..., : x.value.shape[-1]], *residuals]


def _statistics(saved: Saved) -> jax.Array:
    """The `Statistics` of ffi/kernels/attention/score_gradients.cuh, padded to whole tiles."""
    log_sum_exp = saved.log_sum_exp
    empty = log_sum_exp == -np.inf
    is_far = jnp.abs(log_sum_exp) > (1024 if saved.output.dtype.itemsize == 2 else 64)
    shift = jnp.where(is_far & ~empty, log_sum_exp, 0)
    offset = (log_sum_exp - shift + saved.remainder) * math.log2(math.e)
    fields = [jnp.where(empty, np.inf, offset), side_gradients.delta(saved), shift]
    *batch, queries, heads = log_sum_exp.shape
    edges = [(0, 0)] * len(batch) + [(0, -queries % _LONGEST_TILE), (0, 0), (0, 0)]
    pairs = jnp.pad(jnp.stack(fields, -1), edges).reshape(*batch, -1, 2, heads, len(fields))
    return jnp.einsum("...pehf->...hpfe", pairs)


def backward(
    x: Operands, spec: Spec, policy: Policy, active: Sequence[str], saved: Saved
) -> Operands:
    call = _EfficientCall(x, spec, policy)
    cotangent = call.plan.operand(_with_whole_chunks(saved.output_gradient), call.order)
    statistics = call.plan.operand(_statistics(saved))
    wanted = [call.like(buffer) for buffer in (call.query, call.key, call.value)]

    def arguments(gradient: Buffer, scale: Struct) -> Struct:
        return {
            "head_gradient": call.positions(gradient),
            "value_gradient": call.positions(wanted[2]),
            "gradient_scale": scale,
            "statistics": statistics,
            "padded_queries": round_up(call.queries, _LONGEST_TILE),
        }

    bias_sums = None
    if "bias" in active:
        warps, columns = call.tiles("keys")
        bias_sums = side_gradients.bias_sums(call, columns, 16 * warps)
        wanted.append(bias_sums)
    if {"query", "scale"} & set(active):
        scale = side_gradients.query_gradient_scale(call, active)
        call.launch("queries", cotangent, arguments(wanted[0], scale))
    if {"key", "value", "bias"} & set(active):
        scale = call.per_batch(x.scale, spec.scale)
        call.launch("keys", cotangent, arguments(wanted[1], scale), bias_sums)

    results = call.plan.call("jaxplay_efficient_attention_bwd", *wanted)
    cropped = (result[..., : array.shape[-1]] for result, array in zip(results, x[:3]))
    return Operands(*cropped, *(side_gradients.from_bias_sums(s, x.bias) for s in results[3:]))
