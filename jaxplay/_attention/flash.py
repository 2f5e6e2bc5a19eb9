"""The `flash` back end: launch plans for the kernels in ffi/kernels/attention/flash."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxplay._attention import flash_tiles, side_gradients
from jaxplay._attention.call import Call, Struct, why_too_large
from jaxplay._attention.flash_tiles import PANEL
from jaxplay._attention.side_gradients import Saved
from jaxplay._attention.spec import Operands, Policy, Spec
from jaxplay._runtime.arguments import Buffer, TensorMap, fast_divmod
from jaxplay._runtime.device import why_not_hopper
from jaxplay._runtime.integers import ceil_div, round_up
from jaxplay._runtime.kernel import Kernel, Setting
from jaxplay._runtime.select import why_not_concrete

# What one section of the schedule may occupy of the 50 MB L2 cache.
_SECTION_BYTES = 24 << 20


def why_not(policy: Policy, spec: Spec, x: Operands) -> list[str]:
    reasons = why_not_hopper(policy.device)
    if x.query.dtype not in (jnp.float16, jnp.bfloat16):
        reasons.append(
            f"query is {x.query.dtype}; flash needs float16 or bfloat16. "
            'Use autocast, math_mode("fast", "bfloat16") or implementation="efficient".'
        )
    if symbolic := why_not_concrete(*x[:3]):
        return reasons + symbolic
    for name, size in (("query", x.query.shape[-1]), ("value", x.value.shape[-1])):
        if size % 8 or size > 256:
            reasons.append(
                f"{name}'s head size is {size}; flash needs a multiple of 8 up to 256. "
                'Use implementation="efficient".'
            )
    vectors = max(math.prod(each.shape[:-1]) + each.shape[-2] for each in x[:2])
    if spec.has_lengths and vectors >= 2**31:
        reasons.append(
            "with lengths, batch x positions x heads must be below 2^31. Split the call."
        )
    return reasons + why_too_large(x, 64)


class _FlashCall(Call):
    def sizes(self) -> dict[str, Setting]:
        return {
            "head_size": round_up(self.head_size, 16),
            "value_size": round_up(self.value_size, 16),
        }

    def tensor_map(self, buffer: Buffer, rows: int, heads: int = 1) -> TensorMap:
        length, all_heads, size = buffer.shape[-3:]
        strides = (buffer.stride(-2), buffer.stride(-3), length * all_heads * size)
        sizes = (size, all_heads, length, self.batch)
        return TensorMap(buffer, sizes, strides, (PANEL, heads, rows, 1))

    def positions_map(self, buffer: Buffer, rows: int) -> Struct:
        """For `load_positions`, which explains the ragged form."""
        tensor_map = self.tensor_map(buffer, rows)
        size, (head, position, example) = buffer.shape[-1], tensor_map.strides
        if not self.spec.has_lengths:
            return {"map": tensor_map, "batch_step": 0, "head_step": 0, "position_step": 0}
        far, wrap = 2**30, 2**34 // buffer.dtype.itemsize
        sizes = (size, far, (self.batch * example + position) // size, far + 1)
        return {
            "map": TensorMap(buffer, sizes, (position, size, wrap - position), (PANEL, rows, 1, 1)),
            "batch_step": example // size,
            "head_step": head // size,
            "position_step": position // size,
        }

    def bias_map(self, rows: int) -> TensorMap:
        assert self.bias is not None
        *batch, heads, queries, keys = self.bias.shape
        sizes = (keys, queries, heads, math.prod(batch))
        strides = [math.prod(sizes[:axis]) for axis in (1, 2, 3)]
        return TensorMap(self.plan.operand(self.bias), sizes, strides, (PANEL, rows, 1, 1))

    def schedule(
        self, heads: int, tiles_per_head: int, head_bytes: int, counter: Buffer | None
    ) -> Struct:
        """With a counter, blocks take tiles as they become free, longest first."""
        all_heads = self.batch * heads
        section = 1
        if counter is not None:
            sections = ceil_div(all_heads, max(1, _SECTION_BYTES // head_bytes))
            section = ceil_div(all_heads, sections)
        bias = self.bias
        batch_inner = bias is not None and math.prod(bias.shape[:-3]) == 1 < bias.shape[-2]
        return {
            "taken": counter,
            "tiles": all_heads * tiles_per_head,
            "batch_inner": int(batch_inner),
            "inner": fast_divmod(self.batch if batch_inner else heads),
            "section_tiles": fast_divmod(section * tiles_per_head),
            "section_heads": fast_divmod(section),
            "last_section_heads": fast_divmod(all_heads % section or section),
        }

    def launch_persistent(self, kernel: Kernel, arguments: Struct) -> None:
        blocks = min(arguments["schedule"]["tiles"], self.device.multiprocessors)
        self.plan.launch(kernel, blocks, arguments)


def forward(x: Operands, spec: Spec, policy: Policy) -> list[jax.Array]:
    call = _FlashCall(x, spec, policy)
    decoding = flash_tiles.is_decoding(call)
    plan, tiles = call.plan, flash_tiles.forward_tiles(call, decoding)
    output, log_sum_exps = call.like(call.query, call.value_size), call.log_sum_exps()

    packed, height, splits = 1, 64 * tiles.warpgroups, 1
    if decoding:
        packed = flash_tiles.packed_heads(call)
        height = min(height // packed, call.queries)
    heads, query_tiles = call.heads // packed, ceil_div(call.queries, height)
    if decoding:
        steps = ceil_div(call.keys, tiles.keys)
        splits = flash_tiles.key_splits(call, call.batch * heads * query_tiles, steps)
    rows = call.batch * call.heads * call.queries
    split = {
        "output": output,
        "batch_stride": np.int64(call.heads * call.queries * call.value_size),
        "head_stride": np.int64(output.stride(-2)),
        "query_stride": np.int64(output.stride(-3)),
        "partial_outputs": None,
        "partial_log_sum_exps": None,
        "splits": fast_divmod(splits),
        "tile_queries": height,
        "value_size": call.value_size,
    }
    if splits > 1:
        split["partial_outputs"] = plan.result((rows, splits, call.value_size), np.float32)
        split["partial_log_sum_exps"] = plan.result((rows, splits, 2), np.float32)

    counter = None
    if call.masked and call.batch * heads * query_tiles * splits > call.device.multiprocessors:
        counter = plan.result((1,), np.int32)
        plan.zero(counter)
    key_bytes = 2 * call.keys * (call.head_size + call.value_size)
    head_bytes = ceil_div(key_bytes * call.key_heads, heads)

    config = call.options() | call.sizes() | dataclasses.asdict(tiles)
    config |= {"decoding": decoding, "ragged": spec.has_lengths}
    threads = 128 * (tiles.warpgroups + 1)
    call.launch_persistent(
        call.kernel("flash", "forward", threads, call.device.shared_bytes, **config),
        {
            "query": call.tensor_map(call.query, height, packed),
            "key": call.tensor_map(call.key, tiles.keys),
            "value": call.positions_map(call.value, tiles.keys),
            "output": call.tensor_map(output, 16),
            "bias": call.bias_map(height) if tiles.staged_bias else call.tensor_map(output, 16),
            "problem": call.problem(height, tiles.keys, packed_heads=packed),
            "schedule": call.schedule(heads, query_tiles * splits, head_bytes, counter),
            "log_sum_exps": log_sum_exps,
            "decoding": split,
        },
    )
    if splits > 1:
        counts = {"queries": fast_divmod(call.queries), "heads": fast_divmod(call.heads)}
        arguments = {"decoding": split, "log_sum_exps": log_sum_exps, **counts}
        plan.launch(call.kernel("flash", "combine", 128, 0), rows, arguments)
    return plan.call("jaxplay_attention_fwd", output, *log_sum_exps.values())


class _BackwardCall(_FlashCall):
    """Three kernels: one prepares row statistics, one does the work, one rounds the sums."""

    def __init__(self, x: Operands, spec: Spec, policy: Policy, saved: Saved) -> None:
        super().__init__(x, spec, policy)
        self.saved, self.ordered = saved, policy.deterministic
        self.tiles = flash_tiles.backward_tiles(self)
        self.cotangent = self.plan.operand(saved.output_gradient, self.order)
        self.gradients = [self.like(buffer) for buffer in (self.query, self.key, self.value)]

        height = self.tiles.queries
        self.tiles_per_head = ceil_div(self.queries, height)
        self.query_tiles = self.batch * self.heads * self.tiles_per_head
        self.panels = ceil_div(self.head_size, PANEL)
        statistics = flash_tiles.STATISTICS * height
        self.statistics = self.plan.result((self.query_tiles, statistics), np.float32)
        self.sums = self.plan.result((self.query_tiles, height, self.panels * PANEL), np.float32)
        self.counter = self.plan.result((1,), np.int32)
        self.tile_order = {
            "tiles": fast_divmod(self.tiles_per_head),
            "heads": fast_divmod(self.heads),
        }

    def prepare(self) -> None:
        saved = self.saved

        def per_query(array: jax.Array | None) -> Buffer | None:
            return None if array is None else self.plan.operand(array, self.residual_order)

        config = self.sizes() | {"queries": self.tiles.queries}
        self.plan.launch(
            self.kernel("flash", "backward_prepare", 128, 0, **config),
            self.query_tiles,
            {
                "output": self.plan.operand(saved.output, self.order),
                "output_gradient": self.cotangent,
                "batch_stride": np.int64(self.queries * self.heads * self.value_size),
                "head_stride": np.int64(self.cotangent.stride(-2)),
                "query_stride": np.int64(self.cotangent.stride(-3)),
                "log_sum_exp": per_query(saved.log_sum_exp),
                "remainder": per_query(saved.remainder),
                "log_sum_exp_gradient": per_query(saved.log_sum_exp_gradient),
                "statistics": self.statistics,
                "query_gradient": self.sums,
                "taken": self.counter,
                **self.tile_order,
                "queries": self.queries,
                "value_size": self.value_size,
            },
        )

    def differentiate(self, bias_sums: Buffer | None) -> None:
        tiles = self.tiles
        key_tiles, steps = ceil_div(self.keys, tiles.keys), None
        if self.ordered:
            steps = self.plan.result((self.batch, self.key_heads, key_tiles, 8), np.int32)
            self.plan.zero(steps)
        counter = self.counter if self.masked or self.ordered else None
        walked_bytes = self.sums.bytes + self.query.bytes + self.cotangent.bytes
        head_bytes = walked_bytes // (self.batch * self.key_heads)

        config = self.options(bias_sums is not None) | self.sizes() | dataclasses.asdict(tiles)
        config |= {"has_sinks": False, "ragged": self.spec.has_lengths, "ordered": self.ordered}
        self.launch_persistent(
            self.kernel("flash", "backward", 384, self.device.shared_bytes, **config),
            {
                "query": self.positions_map(self.query, tiles.queries),
                "key": self.positions_map(self.key, tiles.keys),
                "value": self.positions_map(self.value, tiles.keys),
                "output_gradient": self.positions_map(self.cotangent, tiles.queries),
                "key_gradient": self.tensor_map(self.gradients[1], 16),
                "value_gradient": self.tensor_map(self.gradients[2], 16),
                "problem": self.problem(tiles.keys, tiles.queries, True, bias_gradient=bias_sums),
                "schedule": self.schedule(self.key_heads, key_tiles, head_bytes, counter),
                "statistics": self.statistics,
                "query_gradient": self.sums,
                "progress": {
                    "steps": steps,
                    "query_tiles": fast_divmod(self.tiles_per_head),
                    "group": fast_divmod(self.group),
                    "key_heads": self.key_heads,
                    "key_tiles": key_tiles,
                },
            },
        )

    def finish(self, scale: Struct) -> None:
        height, config = self.tiles.queries, self.sizes()
        threads, tile_bytes = 128 * max(self.panels, 2), 2 * height * self.panels * PANEL
        self.plan.launch(
            self.kernel("flash", "backward_finish", threads, tile_bytes, queries=height, **config),
            self.query_tiles,
            {
                "query_gradient": self.tensor_map(self.gradients[0], height),
                "sums": self.sums,
                "scale": scale,
                **self.tile_order,
            },
        )


def backward(
    x: Operands, spec: Spec, policy: Policy, active: Sequence[str], saved: Saved
) -> Operands:
    call = _BackwardCall(x, spec, policy, saved)
    wanted, bias_sums = call.gradients, None
    call.prepare()
    if "bias" in active:
        bias_sums = side_gradients.bias_sums(call, call.tiles.queries, call.tiles.keys)
        wanted = [*wanted, bias_sums]
    call.differentiate(bias_sums)
    call.finish(side_gradients.query_gradient_scale(call, active))
    query, key, value, *sums = call.plan.call("jaxplay_attention_bwd", *wanted)
    return Operands(query, key, value, *(side_gradients.from_bias_sums(s, x.bias) for s in sums))
