"""The launches of `efficient`: one for the forward, and two for the backward."""

import dataclasses
import math
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from jaxplay._attention.backends.efficient.tiles import (
    MOST_ROWS,
    SLICE,
    Gives,
    Tiles,
    choose,
    shared_bytes,
)
from jaxplay._attention.lowering import bias_gradient, positions, side_gradients
from jaxplay._attention.lowering.call import Call
from jaxplay._attention.lowering.options import Options
from jaxplay._attention.lowering.problem import per_batch, problem
from jaxplay._attention.lowering.saved import Saved
from jaxplay._attention.operands import MAIN, Operands
from jaxplay._attention.spec import Policy, Spec
from jaxplay._runtime.arguments import Buffer, Struct, fast_divmod
from jaxplay._runtime.extension import register_target
from jaxplay._runtime.integers import ceil_div, round_up
from jaxplay._runtime.kernel import Kernel

_FORWARD = register_target("jaxplay_efficient_attention_fwd")
_BACKWARD = register_target("jaxplay_efficient_attention_bwd")


@dataclasses.dataclass(frozen=True)
class Config:
    options: Options
    tiles: Tiles
    of_keys: bool


def _with_whole_chunks(array: jax.Array) -> jax.Array:
    """Rows are copied 16 bytes at a time."""
    extra = -array.shape[-1] % (16 // array.dtype.itemsize)
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, extra)]) if extra else array


def _padded_call(x: Operands, spec: Spec, policy: Policy) -> Call:
    return Call(x.replace(**{name: _with_whole_chunks(x[name]) for name in MAIN}), spec, policy)


def _launch(
    call: Call, gives: Gives, cotangent: Buffer, arguments: Struct, bias_sums: Buffer | None = None
) -> None:
    sizes, tiles, of_keys = call.sizes, choose(call, gives), gives == Gives.KEY_GRADIENTS
    features = {
        Gives.OUTPUT: sizes.value_size,
        Gives.QUERY_GRADIENT: sizes.head_size,
        Gives.KEY_GRADIENTS: max(sizes.head_size, sizes.value_size),
    }[gives]
    slices = ceil_div(features, SLICE)
    length, heads = (sizes.keys, sizes.key_heads) if of_keys else (sizes.queries, sizes.heads)
    row_tiles = ceil_div(length, tiles.rows)
    if gives == Gives.OUTPUT:
        names = _FORWARD, "attention/efficient/forward.cuh", "EfficientForward"
        options = Options.of(call)
    else:
        names = _BACKWARD, "attention/efficient/backward.cuh", "EfficientBackward"
        options = Options.for_backward(call, bias_gradient=bias_sums is not None)
    config = Config(options, tiles, of_keys)
    block: Struct = {
        "query": positions.by_address(call.query),
        "output_gradient": positions.by_address(cotangent),
        "kv": call.kv.by_address(),
        "problem": problem(
            call, tiles.rows, tiles.columns, transposed=of_keys, bias_gradient=bias_sums
        ),
        "slices": fast_divmod(slices),
        "tiles": fast_divmod(row_tiles),
        "heads": fast_divmod(heads),
    }
    call.plan.launch(
        Kernel(*names, config, 32 * tiles.warps, shared_bytes(call, gives, tiles)),
        sizes.batch * heads * row_tiles * slices,
        {"block": block, **arguments},
    )


def forward(x: Operands, spec: Spec, policy: Policy) -> list[jax.Array]:
    call = _padded_call(x, spec, policy)
    output = call.result_like(call.query, call.sizes.value_size)
    log_sum_exps = call.log_sum_exps()
    arguments: Struct = {"output": positions.by_address(output), "log_sum_exps": log_sum_exps}
    _launch(call, Gives.OUTPUT, output, arguments)
    padded, *residuals = call.plan.call(_FORWARD, output, *log_sum_exps.values())
    return [padded[..., : x.sizes.value_size], *residuals]


def _statistics(saved: Saved) -> jax.Array:
    """The `Statistics` of ffi/kernels/attention/score_gradients.cuh, padded to whole tiles."""
    log_sum_exp = saved.log_sum_exp
    empty = log_sum_exp == -np.inf
    is_far = jnp.abs(log_sum_exp) > (1024 if saved.output.dtype.itemsize == 2 else 64)
    shift = jnp.where(is_far & ~empty, log_sum_exp, 0)
    offset = (log_sum_exp - shift + saved.remainder) * math.log2(math.e)
    fields = [jnp.where(empty, np.inf, offset), saved.delta(), shift]
    *batch, queries, heads = log_sum_exp.shape
    edges = [(0, 0)] * len(batch) + [(0, -queries % MOST_ROWS), (0, 0), (0, 0)]
    pairs = jnp.pad(jnp.stack(fields, -1), edges).reshape(*batch, -1, 2, heads, len(fields))
    return jnp.einsum("...pehf->...hpfe", pairs)


def backward(
    x: Operands, spec: Spec, policy: Policy, active: Collection[str], saved: Saved
) -> Operands:
    call = _padded_call(x, spec, policy)
    cotangent = call.positions(_with_whole_chunks(saved.output_gradient))
    statistics = call.plan.operand(_statistics(saved))
    wanted = [call.result_like(each) for each in (call.query, call.kv.key, call.kv.value)]

    def arguments(gradient: Buffer, scale: Struct) -> Struct:
        return {
            "head_gradient": positions.by_address(gradient),
            "value_gradient": positions.by_address(wanted[2]),
            "gradient_scale": scale,
            "statistics": statistics,
            "padded_queries": round_up(call.sizes.queries, MOST_ROWS),
        }

    bias_sums = None
    if "bias" in active:
        tiles = choose(call, Gives.KEY_GRADIENTS)
        bias_sums = bias_gradient.zeroed_sums(call, tiles.columns, tiles.rows)
        wanted.append(bias_sums)
    if {"query", "scale"} & set(active):
        scale = side_gradients.query_gradient_scale(call, active)
        _launch(call, Gives.QUERY_GRADIENT, cotangent, arguments(wanted[0], scale))
    if {"key", "value", "bias"} & set(active):
        scale = per_batch(call, x.get("scale"), spec.scale)
        _launch(call, Gives.KEY_GRADIENTS, cotangent, arguments(wanted[1], scale), bias_sums)

    results = call.plan.call(_BACKWARD, *wanted)
    cropped = (result[..., : array.shape[-1]] for result, array in zip(results, x.main))
    of_bias = None if bias_sums is None else bias_gradient.from_sums(results[-1], x["bias"])
    return Operands.named(MAIN, cropped).replace(bias=of_bias)
