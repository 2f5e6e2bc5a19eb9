"""Plans the kernels that keep the keys' offset out of the query gradient.

dQ = scale dS K, so an error in a row's sum of dS comes out multiplied by what the keys share. The
backward's first kernel probes the keys. Where it finds an offset, the main kernel measures the
sums, and the last kernel subtracts their errors times a typical key.

A call that has only some of each query's keys cannot tell the errors. It hands its sums to
`partial_rows.py`.
"""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from jaxplay._base.integers import ceil_div, round_up
from jaxplay._codegen.nodes import inputs_of
from jaxplay._cuda.arguments import Buffer, Struct, fast_divmod
from jaxplay._cuda.kernel import Kernel
from jaxplay._ops.attention.launch import positions
from jaxplay._ops.attention.launch.call import Call
from jaxplay._ops.attention.launch.derivatives.atomic_sums import AtomicSums, bytes_of_one
from jaxplay._ops.attention.launch.derivatives.saved import Saved
from jaxplay._ops.attention.launch.problem import NO_ROW_SUMS, band
from jaxplay._ops.attention.mods.expressions import KEY, SCORE

_MOST_PROBED_RUNS, _KEYS_PER_RUN = 16, 64  # The probe reads four keys of each run.
_CORRECTED_QUERIES = 64  # The queries in a tile of the kernel that corrects in place.
# The warps in a block of these kernels, and the blocks on a multiprocessor.
_WARPS, _RESIDENT_BLOCKS = 4, 4


@dataclasses.dataclass(frozen=True)
class ErrorsConfig:
    """The part of a kernel's `Config` that its `RowErrors` reads."""

    row_sums: int
    exact_sums: bool


@dataclasses.dataclass(frozen=True)
class _SamplingConfig:
    Element: np.dtype
    ValueGradient: np.dtype
    head_size: int
    errors: ErrorsConfig


class RowSums:
    """The row sums of one backward, with the arguments of the kernels that use them."""

    def __init__(self, call: Call, active: Collection[str], saved: Saved) -> None:
        self._call, self._saved, sizes = call, saved, call.sizes
        self.is_partial = is_partial(active)
        self._true_sums_are_zero = "sinks" not in call.x and saved.log_sum_exp_gradient is None
        self.count = (1 if self._one_sum_suffices() else 3) if are_needed(active) else 0
        self.head_size = round_up(sizes.head_size, 64)
        self._corrects = bool(self.count) and not self.is_partial
        exact = self._corrects and call.policy.deterministic
        self.config = ErrorsConfig(self.count if self._corrects else 0, exact)
        self.struct, self.buffer, self._has_offset = NO_ROW_SUMS, None, None
        if not self.count:
            return
        shape = sizes.batch, sizes.heads, sizes.queries * self.count
        self._sums = AtomicSums(call.plan, shape, call.policy.deterministic, zeroed=False)
        self.buffer = self._sums.buffer
        if not self.is_partial:
            self._has_offset = call.plan.result((sizes.batch, sizes.key_heads), np.int32)
        self.struct = {
            "array": self.buffer,
            "has_offset": self._has_offset,
            "key_heads": sizes.key_heads,
        }

    def _one_sum_suffices(self) -> bool:
        """Whether the true sum of dS is known without the slopes of a soft cap or a `score_mod`."""
        slope = self._call.mods.score_slope
        if self._call.spec.soft_cap is not None:
            return False
        if slope is None or slope.is_constant(1):
            return True
        return self._true_sums_are_zero and inputs_of([slope]).isdisjoint(
            (KEY.detail, SCORE.detail)
        )

    @property
    def words_per_query(self) -> int:
        return self.count * bytes_of_one(self._call.policy.deterministic) // 4

    def probe(self) -> tuple[int, Struct]:
        """The number of blocks that probe the keys, and the arguments of their `OffsetProbe`."""
        call, sizes = self._call, self._call.sizes
        runs = min(max(sizes.keys // _KEYS_PER_RUN, 2), _MOST_PROBED_RUNS)
        head_warps = 1 if runs <= 4 else 4
        warps = 0 if self._has_offset is None else sizes.batch * sizes.key_heads * head_warps
        return ceil_div(warps, _WARPS), {
            "key": positions.by_address(call.kv.key),
            "has_offset": self._has_offset,
            "band": band(call),
            "head_warps": fast_divmod(head_warps),
            "key_heads": fast_divmod(sizes.key_heads),
            "runs": runs,
            "warps": warps,
        }

    def errors(self, value_gradient: Buffer) -> Struct:
        """The `RowErrors` of a kernel that finishes the query gradient. Finds the typical keys."""
        if not self._corrects:
            return self._errors(None)
        sizes = self._call.sizes
        warps = sizes.batch * sizes.key_heads
        typical = self._call.plan.result((warps, self.head_size), np.float32)
        self._call.plan.launch(
            self._kernel("typical_keys", "TypicalKeys", value_gradient),
            ceil_div(warps, _WARPS),
            {
                "keys": self._seen_keys(value_gradient),
                "has_offset": self._has_offset,
                "typical": typical,
                "key_heads": fast_divmod(sizes.key_heads),
                "warps": warps,
            },
        )
        return self._errors(typical)

    def correct(self, query_gradient: Buffer, value_gradient: Buffer, scale: Struct) -> None:
        """Launches the kernel that corrects a finished query gradient in place."""
        call, sizes = self._call, self._call.sizes
        tiles = ceil_div(sizes.queries, _CORRECTED_QUERIES)
        all_tiles = sizes.batch * sizes.heads * tiles
        resident = _WARPS * _RESIDENT_BLOCKS * call.device.multiprocessors
        warps = ceil_div(all_tiles, min(ceil_div(all_tiles, resident), 32))
        call.plan.launch(
            self._kernel("correction", "OffsetCorrection", value_gradient),
            ceil_div(warps, _WARPS),
            {
                "query_gradient": positions.by_address(query_gradient),
                "keys": self._seen_keys(value_gradient),
                "errors": self._errors(None),
                "scale": scale,
                "tiles": fast_divmod(tiles),
                "heads": fast_divmod(sizes.heads),
                "all_tiles": all_tiles,
            },
        )

    def _kernel(self, name: str, template: str, value_gradient: Buffer) -> Kernel:
        types = self._call.query.dtype, value_gradient.dtype
        return Kernel(
            f"jaxplay_attention_bwd_{name}",
            f"attention/offsets/{name}.cuh",
            template,
            _SamplingConfig(*types, self.head_size, self.config),
            threads=32 * _WARPS,
            shared_bytes=0,
        )

    def _seen_keys(self, value_gradient: Buffer) -> Struct:
        return {
            "key": positions.by_address(self._call.kv.key),
            "value_gradient": positions.by_address(value_gradient),
            "band": band(self._call),
            "shares": value_gradient.shape[-2] // self._call.sizes.key_heads,
        }

    def _errors(self, typical: Buffer | None) -> Struct:
        call, true_sums = self._call, None
        if self._corrects and not self._true_sums_are_zero:
            true_sums = call.per_query(self._saved.sums_of_logit_gradients(call.x))
        return {
            "row_sums": self.struct,
            "true_sums": true_sums,
            "typical": typical,
            "group": fast_divmod(call.sizes.group),
            "queries": call.sizes.queries,
            "typical_size": self.head_size,
        }

    def totals(self, sums: jax.Array) -> jax.Array:
        """The sums as (..., query, head, count), from what the kernel left in `buffer`."""
        sizes = self._call.sizes
        shape = *sizes.batch_shape, sizes.heads, sizes.queries, self.count
        return jnp.swapaxes(self._sums.totals(sums).reshape(shape), -2, -3)


def is_partial(active: Collection[str]) -> bool:
    """Whether the call has only some of each query's keys, and so is asked for its sums."""
    return "row_sums" in active


def are_needed(active: Collection[str]) -> bool:
    """Whether any of these gradients is the query's, or is made from it."""
    return not {"query", "scale"}.isdisjoint(active)
