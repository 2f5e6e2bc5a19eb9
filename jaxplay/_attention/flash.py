"""The `flash` back end: tiles and launch plans for the kernels in ffi/kernels/attention."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxplay._attention.spec import Operands, Policy, Spec
from jaxplay._runtime.arguments import Aligned16, Buffer, TensorMap, divisor
from jaxplay._runtime.device import why_not_hopper
from jaxplay._runtime.integers import ceil_div, round_up
from jaxplay._runtime.kernel import Kernel, Setting
from jaxplay._runtime.plan import Plan
from jaxplay._runtime.select import why_not_concrete

_PANEL = 64
# What one section of the schedule may occupy of the 50 MB L2 cache.
_SECTION_BYTES = 24 << 20

_UNFUSED = {
    "bias": "a bias",
    "mask": "a mask array",
    "scale": "a traced scale",
    "sinks": "sinks",
    "query_segments": "segment_ids",
    "seeds": "dropout",
}


def why_not(policy: Policy, spec: Spec, x: Operands) -> list[str]:
    reasons = why_not_hopper(policy.device)
    if x.query.dtype not in (jnp.float16, jnp.bfloat16):
        reasons.append(
            f"query is {x.query.dtype}; flash needs float16 or bfloat16. Cast the inputs."
        )
    options = [text for name, text in _UNFUSED.items() if getattr(x, name) is not None]
    options += ["sequence lengths"] * spec.has_lengths + ["a soft cap"] * bool(spec.soft_cap)
    reasons += [f'flash does not take {text}. Use implementation="math".' for text in options]
    if symbolic := why_not_concrete(*x[:3]):
        return reasons + symbolic

    for name, size in (("query", x.query.shape[-1]), ("value", x.value.shape[-1])):
        if size % 8 or size > 256:
            reasons.append(
                f"{name}'s head size is {size}; flash needs a multiple of 8 up to 256. "
                "Pad with zeros, and pass the original scale."
            )
    for name, array in (("query", x.query), ("key", x.key)):
        *batch, length, heads, _ = array.shape
        if length >= 2**29 or math.prod(batch) * heads * ceil_div(length, 64) >= 2**30:
            reasons.append(f"{name} has shape {array.shape}, which is too many tiles. Split it.")
    return reasons


@dataclasses.dataclass(frozen=True)
class ForwardTiles:
    warpgroups: int  # 64 queries each.
    keys: int
    stages: int
    query_stages: int


@dataclasses.dataclass(frozen=True)
class BackwardTiles:
    queries: int
    keys: int
    stages: int


def forward_tiles(size: int, masked: bool) -> ForwardTiles:
    if size <= 64:
        return ForwardTiles(warpgroups=3, keys=128, stages=3, query_stages=2)
    if size <= 128:
        return ForwardTiles(warpgroups=2, keys=128 if masked else 160, stages=2, query_stages=2)
    if size <= 192:
        return ForwardTiles(warpgroups=2, keys=112, stages=2, query_stages=1)
    return ForwardTiles(warpgroups=2, keys=64, stages=2, query_stages=1)


def backward_tiles(size: int) -> BackwardTiles:
    if size <= 64:
        return BackwardTiles(queries=128, keys=128, stages=2)
    if size <= 128:
        return BackwardTiles(queries=64, keys=128, stages=3)
    return BackwardTiles(queries=64, keys=64, stages=2)


class _Call:
    """What the forward's and the backward's plans share."""

    def __init__(self, x: Operands, spec: Spec, policy: Policy) -> None:
        assert policy.device is not None
        self.plan = Plan(policy.device)
        self.device = policy.device
        self.spec = spec
        *batch, self.queries, self.heads, self.head_size = x.query.shape
        self.keys, self.key_heads, self.value_size = x.value.shape[-3:]
        self.batch_shape, self.batch = tuple(batch), math.prod(batch)
        self.dtype = x.query.dtype
        self.masked = spec.causal or x.band is not None
        self.widest = max(self.head_size, self.value_size)

        # XLA is asked for the caller's layout, so a transpose before the call costs nothing.
        first = len(batch)
        self.residual_order = (*range(first), first + 1, first)
        self.order = (*self.residual_order, first + 2) if spec.heads_first else None
        self.query, self.key, self.value = (self.plan.operand(a, self.order) for a in x[:3])

        band = Aligned16(
            rows=self.queries,
            columns=self.keys,
            lowest=-self.queries,
            highest=0 if spec.causal else self.keys,
        )
        self.scale = self._per_batch(None, spec.scale)
        self.problem = {
            "band": self._per_batch(x.band, band),
            "scale": self.scale,
            "queries": self.queries,
            "heads": self.heads,
            "group": self.heads // self.key_heads,
        }

    def _per_batch(self, array: jax.Array | None, constant: Any) -> dict[str, Any]:
        buffer, stride = None, 0
        if array is not None:
            rank = len(self.batch_shape)
            if math.prod(array.shape[:rank]) > 1:
                array, stride = jnp.broadcast_to(array, self.batch_shape + array.shape[rank:]), 1
            buffer = self.plan.operand(array)
        return {"array": buffer, "batch_stride": stride, "head_stride": 0, "constant": constant}

    def like(self, buffer: Buffer, size: int | None = None) -> Buffer:
        shape = (*buffer.shape[:-1], size or buffer.shape[-1])
        return self.plan.result(shape, buffer.dtype, self.order)

    def tensor_map(self, buffer: Buffer, rows: int) -> TensorMap:
        length, heads, size = buffer.shape[-3:]
        strides = (buffer.stride(-2), buffer.stride(-3), length * heads * size)
        return TensorMap(buffer, (size, heads, length, self.batch), strides, (_PANEL, 1, rows, 1))

    def kernel(self, name: str, threads: int, shared_bytes: int, **config: Setting) -> Kernel:
        symbol = name.replace("forward", "fwd").replace("backward", "bwd")
        settings = {
            "Element": self.dtype,
            "head_size": round_up(self.head_size, 16),
            "value_size": round_up(self.value_size, 16),
            **config,
        }
        return Kernel(
            f"jaxplay_attention_{symbol}",
            f"attention/{name}.cuh",
            f"Attention{name.title().replace('_', '')}",
            tuple(settings.items()),
            threads,
            shared_bytes,
        )

    def schedule(
        self, heads: int, tiles_per_head: int, head_bytes: int, counter: Buffer | None
    ) -> dict[str, Any]:
        """With a counter, blocks take tiles as they become free, longest first."""
        all_heads = self.batch * heads
        section = 1
        if counter is not None:
            sections = ceil_div(all_heads, max(1, _SECTION_BYTES // head_bytes))
            section = ceil_div(all_heads, sections)
        return {
            "taken": counter,
            "tiles": all_heads * tiles_per_head,
            "heads": divisor(heads),
            "section_tiles": divisor(section * tiles_per_head),
            "section_heads": divisor(section),
            "last_section_heads": divisor(all_heads % section or section),
        }

    def launch_persistent(self, kernel: Kernel, arguments: dict[str, Any]) -> None:
        blocks = min(arguments["schedule"]["tiles"], self.device.multiprocessors)
        self.plan.launch(kernel, blocks, arguments)


def forward(x: Operands, spec: Spec, policy: Policy) -> list[jax.Array]:
    call = _Call(x, spec, policy)
    plan, tiles = call.plan, forward_tiles(call.widest, call.masked)
    output = call.like(call.query, call.value_size)
    log_sum_exp = plan.result(call.query.shape[:-1], np.float32, call.residual_order)

    tiles_per_head = ceil_div(call.queries, 64 * tiles.warpgroups)
    counter = None
    if call.masked and call.batch * call.heads * tiles_per_head > call.device.multiprocessors:
        counter = plan.result((1,), np.int32)
        plan.zero(counter)
    key_bytes = 2 * call.keys * (call.head_size + call.value_size)
    head_bytes = ceil_div(key_bytes * call.key_heads, call.heads)

    threads = 128 * (tiles.warpgroups + 1)
    call.launch_persistent(
        call.kernel("forward", threads, call.device.shared_bytes, **dataclasses.asdict(tiles)),
        {
            "query": call.tensor_map(call.query, 64 * tiles.warpgroups),
            "key": call.tensor_map(call.key, tiles.keys),
            "value": call.tensor_map(call.value, tiles.keys),
            "output": call.tensor_map(output, 16),
            "problem": call.problem,
            "schedule": call.schedule(call.heads, tiles_per_head, head_bytes, counter),
            "log_sum_exp": log_sum_exp,
        },
    )
    return plan.call("jaxplay_attention_fwd", output, log_sum_exp)


def backward(
    x: Operands,
    spec: Spec,
    policy: Policy,
    output: jax.Array,
    log_sum_exp: jax.Array,
    output_gradient: jax.Array,
    log_sum_exp_gradient: jax.Array | None = None,
) -> Operands:
    call = _Call(x, spec, policy)
    plan, tiles = call.plan, backward_tiles(call.widest)
    cotangent = plan.operand(output_gradient, call.order)
    gradients = [call.like(buffer) for buffer in (call.query, call.key, call.value)]

    tiles_per_head = ceil_div(call.queries, tiles.queries)
    query_tiles = call.batch * call.heads * tiles_per_head
    panels = ceil_div(call.head_size, _PANEL)
    statistics = plan.result((query_tiles, 2, tiles.queries), np.float32)
    sums = plan.result((query_tiles, tiles.queries, panels * _PANEL), np.float32)
    counter = plan.result((1,), np.int32)
    tile_order = {"tiles": divisor(tiles_per_head), "heads": divisor(call.heads)}

    plan.launch(
        call.kernel("backward_prepare", 128, 0, queries=tiles.queries),
        query_tiles,
        {
            "output": plan.operand(output, call.order),
            "output_gradient": cotangent,
            "batch_stride": np.int64(call.queries * call.heads * call.value_size),
            "head_stride": np.int64(cotangent.stride(-2)),
            "query_stride": np.int64(cotangent.stride(-3)),
            "log_sum_exp": plan.operand(log_sum_exp, call.residual_order),
            "log_sum_exp_gradient": None
            if log_sum_exp_gradient is None
            else plan.operand(log_sum_exp_gradient, call.residual_order),
            "statistics": statistics,
            "query_gradient": sums,
            "taken": counter,
            **tile_order,
            "queries": call.queries,
            "value_size": call.value_size,
        },
    )

    head_bytes = (sums.bytes + call.query.bytes + cotangent.bytes) // (call.batch * call.key_heads)
    call.launch_persistent(
        call.kernel("backward", 384, call.device.shared_bytes, **dataclasses.asdict(tiles)),
        {
            "query": call.tensor_map(call.query, tiles.queries),
            "key": call.tensor_map(call.key, tiles.keys),
            "value": call.tensor_map(call.value, tiles.keys),
            "output_gradient": call.tensor_map(cotangent, tiles.queries),
            "key_gradient": call.tensor_map(gradients[1], 16),
            "value_gradient": call.tensor_map(gradients[2], 16),
            "problem": call.problem,
            "schedule": call.schedule(
                call.key_heads,
                ceil_div(call.keys, tiles.keys),
                head_bytes,
                counter if call.masked else None,
            ),
            "statistics": statistics,
            "query_gradient": sums,
        },
    )

    tile_bytes = 2 * tiles.queries * panels * _PANEL
    plan.launch(
        call.kernel("backward_finish", 128 * max(panels, 2), tile_bytes, queries=tiles.queries),
        query_tiles,
        {
            "query_gradient": call.tensor_map(gradients[0], tiles.queries),
            "sums": sums,
            "scale": call.scale,
            **tile_order,
        },
    )
    return Operands(*plan.call("jaxplay_attention_bwd", *gradients))
