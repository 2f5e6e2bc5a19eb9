"""Dense convolutions in FP8: when they gain, and their operands with scales.

XLA quantises the filter, and a kernel the input, in the same pass as any norm before it.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxplay._base.integers import ceil_div
from jaxplay._cuda.device import Device
from jaxplay._dispatch import eight_bits
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.conv import transposed
from jaxplay._ops.conv.backends import limits, padding, prologue
from jaxplay._ops.conv.backends.implicit_gemm import im2col, quantise_input
from jaxplay._ops.conv.backends.implicit_gemm.tiles import padded_products, panel_channels
from jaxplay._ops.conv.operands import Operands
from jaxplay._ops.conv.spec import Problem, Role
from jaxplay._precision import float8

# The multiply-adds in a second on an H100, by the bytes of an operand.
_RATES = {2: 380e12, 1: 590e12}
_LAUNCHES = 3  # For the filter. The input takes three more, unless its bound is known.
# In FP8, the 64 channels of ResNet-50's first stage move its logits four times as far as any other.
_LEAST_CHANNELS = 128
_MOST_STEPS = 256  # A longer sum would lose accuracy in the mainloop's bfloat16 totals.
# An input with no bound gets this much more room than some of its pixels need.
_SAMPLED_PIXELS, _HEADROOM = 256, 8


def why_not(problem: Problem, policy: Policy) -> str | None:
    """The reason why a product does not multiply in 8 bits, or None if it does."""
    types = [jax.ShapeDtypeStruct(problem.shape(role), problem.dtype) for role in Role]
    if reason := eight_bits.why_not(policy.arithmetic, policy.device, *types):
        return reason
    if problem.role != Role.OUTPUT:
        return eight_bits.BECAUSE[policy.arithmetic.for_derivative().eight_bits]
    if problem.groups > 1 or problem.is_segmented:
        return "it has groups or segments."
    if min(problem.inputs, problem.outputs) < _LEAST_CHANNELS:
        return f"it has under {_LEAST_CHANNELS} channels. Such layers lose too much accuracy."
    if problem.inputs % 16 or problem.outputs % 16:
        return f"it has {problem.inputs} and {problem.outputs} channels, not multiples of 16."
    if problem.taps * ceil_div(problem.inputs, panel_channels(1)) > _MOST_STEPS:
        return f"its sums have {problem.taps * problem.inputs:,} terms, which is too many."
    padded = padding.on_copy(problem.under(policy))
    if (
        "implicit_gemm" not in policy.allowed
        or limits.why_not_typed(padded)
        or limits.why_not_shaped(padded)
        or transposed.why_not_epilogue(padded, transforms=False)
        or im2col.why_not_im2col(transposed.as_strided(padded))
    ):
        return "only implicit_gemm has them, and it may not or cannot run this call."
    return None if _is_faster(problem) else eight_bits.NOT_FASTER


def _is_faster(problem: Problem) -> bool:
    inputs, weights, outputs = (math.prod(problem.shape(role)) for role in Role)
    pairs = problem.multiply_adds // (problem.inputs * problem.outputs)  # Of a tap and a pixel.

    def seconds(width: int) -> float:
        products = pairs * padded_products(problem.inputs, problem.outputs, width)
        moved = inputs * width + outputs * problem.result_dtype.itemsize
        return max(products / _RATES[width], moved / eight_bits.BYTES_PER_SECOND)

    size, is_bounded = problem.dtype.itemsize, "input_bound" in problem.features
    # The input is read and written. float32 would need a cast anyway. A norm would not need a pass,
    # but it slows 16-bit products as much as moving one more byte.
    moved = inputs * (3 - (problem.prologue is not None)) * (size == 2) + weights * (3 * size + 1)
    return eight_bits.repays(seconds(2) - seconds(1), moved, _LAUNCHES + 3 * (not is_bounded))


def operands(problem: Problem, x: Operands, device: Device | None = None) -> Operands:
    """Applies any prologue, quantises the factors, and adds an "input_scale" and a "filter_scale".

    The first has a value for each image, and the second for each output channel. Input channels
    have no scales of their own, as the sum runs over them. Instead each moves the size of its
    weights over to the input, which evens out large inputs that meet small weights.
    """
    _, applied = prologue.applied(problem, x)
    data, filter = (applied[name].astype(np.float32) for name in ("input", "filter"))
    *taps, inputs, outputs = range(filter.ndim)
    # Unless the filter is flattened, XLA transposes it for this too, which is far slower.
    rows = filter.reshape(problem.taps, -1)
    peaks = float8.largest(rows, [0]).reshape(*[1] * len(taps), *filter.shape[-2:])
    of_outputs = float8.scale_for(peaks.max(inputs, keepdims=True))
    filter, of_inputs = float8.quantised(filter * (1 / of_outputs), [outputs], peaks / of_outputs)
    of_inputs = of_inputs.ravel()
    of_images = float8.scale_for(float8.largest(_bound(data, x) * of_inputs[None, None], (1, 2)))
    if device is not None:
        data, of_images = quantise_input.run(device, problem, x, of_inputs, of_images)
    else:
        data, of_images = _quantised_in_jnp(data, x, of_inputs, of_images)
    return applied.replace(
        input=data,
        filter=filter,
        input_bound=None,
        input_scale=of_images.ravel(),
        filter_scale=of_outputs.ravel(),
    )


def _bound(data: jax.Array, x: Operands) -> jax.Array:
    """Magnitudes (image, any, channel) that bound the input, or else a guess from some pixels."""
    if "input_bound" in x:
        return x["input_bound"][:, None]
    pixels = data.reshape(len(data), -1, data.shape[-1])
    return _HEADROOM * pixels[:, :: pixels.shape[1] // _SAMPLED_PIXELS | 1]


def _quantised_in_jnp(
    data: jax.Array, x: Operands, factors: jax.Array, scales: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """What `quantise_input.run` returns, on other platforms."""
    scaled = data.reshape(len(data), -1, data.shape[-1]) * factors[None, None]
    if "input_bound" not in x:
        scales = jnp.maximum(scales, float8.scale_for(float8.largest(scaled, (1, 2))))
    return (scaled * (1 / scales)).astype(float8.E4M3).reshape(data.shape), scales


def in_fp8(problem: Problem) -> Problem:
    return dataclasses.replace(problem.without_prologue(), dtype=float8.E4M3)


def rounded(problem: Problem, x: Operands) -> tuple[Problem, Operands]:
    """The same product on float32 factors that hold what FP8 would, for other platforms."""
    own, rank = operands(problem, x), len(problem.axes) + 2
    return dataclasses.replace(problem, dtype=np.dtype(np.float32)), x.replace(
        input=float8.widened(own["input"]) * jnp.expand_dims(own["input_scale"], range(1, rank)),
        filter=float8.widened(own["filter"])
        * jnp.expand_dims(own["filter_scale"], range(rank - 1)),
    )
