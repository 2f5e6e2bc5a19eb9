"""The launch plan for ffi/kernels/conv/implicit_gemm/quantise_input.cuh."""

import dataclasses
import math

import jax
import numpy as np

from jaxplay._cuda.arguments import Struct
from jaxplay._cuda.device import Device
from jaxplay._cuda.extension import register_target
from jaxplay._cuda.kernel import Kernel, Source
from jaxplay._cuda.plan import LaunchPlan
from jaxplay._ops.conv.backends import prologue
from jaxplay._ops.conv.backends.channel_pass import plan as passes
from jaxplay._ops.conv.operands import Operands
from jaxplay._ops.conv.spec import Problem
from jaxplay._precision import float8

_TARGET = register_target("jaxplay_conv_quantise_input")
_THREADS, _VECTOR, _RESIDENT_BLOCKS = 256, 8, 3


@dataclasses.dataclass(frozen=True)
class _Config:
    Element: np.dtype
    PrologueFunction: Source


def run(device: Device, problem: Problem, x: Operands, factors: jax.Array) -> jax.Array:
    """The prologue's result in FP8, times a factor for each image and channel."""
    plan, (images, *space, channels) = LaunchPlan(device), x["input"].shape
    result, vectors = plan.result(x["input"].shape, float8.E4M3), channels // _VECTOR
    lanes = passes.block_vectors(vectors, _VECTOR, _THREADS)
    resident = _RESIDENT_BLOCKS * device.multiprocessors
    grid = passes.SummingGrid.filling(images, math.prod(space), vectors, lanes, _THREADS, resident)
    config = _Config(problem.dtype, passes.function_source(problem.prologue, problem.dtype))
    header = "conv/implicit_gemm/quantise_input.cuh"
    arguments: Struct = {
        "input": plan.operand(x["input"]),
        "output": result,
        "prologue": prologue.arguments(plan, x),
        "factors": plan.operand(factors),
        "grid": grid.arguments(),
    }
    plan.launch(
        Kernel(_TARGET, header, "QuantiseInput", config, _THREADS, 0), grid.blocks, arguments
    )
    return plan.call(_TARGET, result)[0]
