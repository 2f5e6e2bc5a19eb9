"""The launch plan for ffi/kernels/conv/implicit_gemm/quantise_input.cuh."""

import dataclasses
import math

import jax
import jax.numpy as jnp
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
    has_prologue: bool
    guesses: bool


def run(
    device: Device, problem: Problem, x: Operands, factors: jax.Array, scales: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the input in FP8, after any prologue and a factor for each channel, and its scales.

    There is a scale for each image. Unless the input has a bound, those given are only the least.
    """
    plan, (images, *space, channels) = LaunchPlan(device), x["input"].shape
    result, vectors = plan.result(x["input"].shape, float8.E4M3), channels // _VECTOR
    lanes = passes.block_vectors(vectors, _VECTOR, _THREADS)
    resident = _RESIDENT_BLOCKS * device.multiprocessors
    grid = passes.SummingGrid.filling(images, math.prod(space), vectors, lanes, _THREADS, resident)
    function, guesses = (
        passes.function_source(problem.prologue, problem.dtype),
        "input_bound" not in x,
    )
    config = _Config(problem.dtype, function, problem.prologue is not None, guesses)
    header = "conv/implicit_gemm/quantise_input.cuh"
    kernel = Kernel(_TARGET, header, "QuantiseInput", config, _THREADS, 0)
    needed = plan.result(scales.shape, scales.dtype) if guesses else None
    arguments: Struct = {
        "input": plan.operand(x["input"]),
        "output": result,
        "prologue": prologue.arguments(plan, x),
        "factors": plan.operand(factors),
        "scales": plan.operand(scales),
        "needed": needed,
        "redoes": 0,
        "grid": grid.arguments(),
    }
    if needed is None:
        plan.launch(kernel, grid.blocks, arguments)
        return plan.call(_TARGET, result)[0], scales
    plan.zero(needed)
    for redoes in (0, 1):
        plan.launch(kernel, grid.blocks, {**arguments, "redoes": redoes})
    data, larger = plan.call(_TARGET, result, needed)
    return data, jnp.maximum(scales, larger)
