"""Adds up the partial sums of a product whose sums were split among blocks, in a fixed order."""

import dataclasses
import math

import numpy as np

from jaxplay._base.integers import ceil_div, round_up
from jaxplay._cuda.arguments import Buffer, Struct
from jaxplay._cuda.kernel import Kernel
from jaxplay._cuda.plan import LaunchPlan
from jaxplay._ops.conv.backends import epilogue

_THREADS = 256


@dataclasses.dataclass(frozen=True)
class _Config:
    epilogue: epilogue.EpilogueConfig
    ways: int  # The number of threads that share the partial sums of one value.


def scratch(plan: LaunchPlan, splits: int, total: Buffer) -> Buffer:
    return plan.result((splits, round_up(math.prod(total.shape), 4)), np.float32)


def add(
    plan: LaunchPlan, partials: Buffer, total: Buffer, added: epilogue.Epilogue | None = None
) -> None:
    """Plans the launch. An epilogue needs channels last, and a multiple of four of them."""
    splits, stride = partials.shape
    ways = 32 if splits >= 128 else 4 if splits >= 8 else 1
    fused, of_epilogue = (added.config, added.arguments) if added else epilogue.omitted(total.dtype)
    config = _Config(fused, ways)
    kernel = Kernel(
        "jaxplay_conv_sum_partials",
        "conv/sum_partials.cuh",
        "SumPartials",
        config,
        _THREADS,
        16 * _THREADS,
    )
    arguments: Struct = {
        "partials": partials,
        "total": total,
        "values": np.int64(math.prod(total.shape)),
        "split_stride": np.int64(stride),
        "splits": splits,
        "channels": total.shape[-1],
        "epilogue": of_epilogue,
    }
    plan.launch(kernel, ceil_div(stride // 4, _THREADS // ways), arguments)
