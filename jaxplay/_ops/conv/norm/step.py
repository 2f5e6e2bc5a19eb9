"""The elementwise step before a convolution, and what its backward needs of a channel pass.

    result = activation((input - center) * scale + shift + residual)

The center, scale and shift are float32 and (image, channel), where one image may stand for the
whole batch. A norm computes them from the moments of its input, in arithmetic on small arrays
that JAX differentiates by itself.

A step without a norm has been applied already, by the epilogue of the convolution before it. Only
its backward is left. Its shift is then that convolution's bias.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxplay._base.operands import NamedArrays
from jaxplay._codegen.function import ScalarFunction, cached_for_each_mesh, trace
from jaxplay._dispatch.settings import Policy
from jaxplay._jaxpr.sharding_types import broadcast_like, shard_like
from jaxplay._ops.conv.backends.channel_pass import reference
from jaxplay._ops.conv.fusion.activation import at_most_doubles, is_relu, lean_tangent
from jaxplay._ops.conv.norm import primitive as channel_pass
from jaxplay._ops.conv.norm.moments import Moments
from jaxplay._ops.conv.operands import PASS_AFFINE, PROLOGUE, Operands
from jaxplay._ops.conv.spec import PASS_ARGUMENTS, ChannelPass

_FLOAT32 = np.dtype(np.float32)
_BOUND_MARGIN = np.float32(2.25)  # For the activation, and for rounding.
# The operands whose tangents a step reads.
SOURCES = ("carrier", "scale", "shift", "residual")
EARLIER = {f"earlier.{name}": name for name in ("input", *PASS_AFFINE)}


class StepOperands(NamedArrays):
    """The arrays in a step's formula, and three more.

    The input's tangent comes through "carrier". For a norm that is the input in float32, so that
    the cotangent meets that of the moments before it is rounded. A step that has been applied has
    its "result" too, and no center, scale or residual. In the 8-bit mode a norm may have a
    "reach", which no input is farther than from its center. A step with an `earlier` one has
    that one's input, center, scale and shift too, under the names in `EARLIER`.
    """


class Step(NamedTuple):
    activation: ScalarFunction | None
    dtype: np.dtype  # The type of its result.
    # The step whose result is this one's input, as before the gate of squeeze-and-excite. The
    # backward then runs it again, and need not keep that array.
    earlier: "Step | None" = None

    def result(self, x: StepOperands) -> jax.Array:
        if "result" in x:
            return x["result"]
        own = ChannelPass(False, False, _forward(self.activation, "residual" in x))
        return reference.result(own, x["input"], _of_pass(x), self.dtype)

    def prologue(self, x: StepOperands) -> tuple[ScalarFunction, Operands] | None:
        """The step as a convolution's prologue, with its operands, or None if it cannot be one."""
        if "result" in x or "residual" in x or x["input"].dtype != self.dtype:
            return None
        shape = len(x["input"]), x["input"].shape[-1]
        affine = (jnp.broadcast_to(x[name], shape) for name in PASS_AFFINE)
        return _forward(self.activation, False), Operands(
            input=x["input"], **dict(zip(PROLOGUE, affine))
        )

    def bound(self, x: StepOperands) -> jax.Array | None:
        """A limit on the result's magnitudes in each image and channel, if the reach gives one."""
        if "residual" in x or not (self.activation is None or at_most_doubles(self.activation)):
            return None
        limit = _BOUND_MARGIN * (x["reach"] * jnp.abs(x["scale"]) + jnp.abs(x["shift"]))
        return jnp.broadcast_to(limit, (len(x["input"]), limit.shape[-1]))

    def with_moments(
        self, x: StepOperands, per_image: bool, policy: Policy
    ) -> tuple[jax.Array, Moments]:
        """Computes a norm's result in a kernel, which also sums that result's moments."""
        per_image |= len(x["scale"]) > 1
        shape = (len(x["input"]) if per_image else 1, x["input"].shape[-1])
        arrays = _of_pass(x).replace(**{n: jnp.broadcast_to(x[n], shape) for n in PASS_AFFINE})
        own = ChannelPass(True, per_image, _forward(self.activation, "residual" in x))
        result, *sums = channel_pass.on_array(own, x["input"], arrays, policy, self.dtype)
        return result, Moments(*sums)

    def backward(self, x: StepOperands, result: jax.Array) -> tuple[ChannelPass, Operands]:
        """The pass that multiplies a cotangent by the slope and sums it, with its operands."""
        function, side = None, None
        if self.activation is not None:
            function = _times_slope(self.activation, "residual" in x)
            if "residual" in x:  # ReLU's slope shows in a result that is kept anyway.
                side = result if is_relu(self.activation) else x["residual"]
        if "result" in x:
            return ChannelPass(False, False, function), Operands(norm_input=function and x["input"])  # type: ignore[arg-type]
        saved = _of_pass(x).replace(norm_input=x["input"], norm_side=side)
        return ChannelPass(False, len(x["scale"]) > 1, function), saved

    def input_again(self, earlier: StepOperands, after: jax.Array) -> jax.Array:
        """Runs the earlier step again, which XLA can do only once the array `after` exists."""
        assert self.earlier is not None
        center, _ = jax.lax.optimization_barrier((earlier["center"], after))
        return self.earlier.result(earlier.replace(center=center))


def of_earlier(x: StepOperands) -> StepOperands:
    return StepOperands(**{own: x.get(name) for name, own in EARLIER.items()})


def _of_pass(x: StepOperands) -> Operands:
    return Operands(norm_side=x.get("residual"), **{name: x[name] for name in PASS_AFFINE})


def tangent(
    own: ChannelPass, saved: Operands, sources: Mapping[str, jax.Array], result: jax.Array
) -> jax.Array:
    """The tangent of a step's result. `own` and `saved` are what its `backward` returns."""

    def linear(sources: dict[str, jax.Array]) -> jax.Array:
        def term(name: str, moved: jax.Array) -> jax.Array:
            if name in ("carrier", "residual"):
                wide = moved.astype(_FLOAT32)
                return _times_scale(wide, saved) if name == "carrier" else wide
            spread = reference.over_pixels(moved, result)
            if name == "scale":
                return spread * reference.centered(saved["norm_input"], saved)
            return broadcast_like(spread, jax.typeof(result), range(result.ndim))

        total = functools.reduce(jnp.add, map(term, sources, sources.values()))
        return reference.result(own, total, saved, result.dtype)

    return shard_like(lean_tangent(linear, dict(sources)), jax.typeof(result).sharding)


def cotangents(saved: Operands, of_pass: Sequence[jax.Array]) -> dict[str, jax.Array]:
    """The cotangents of the `SOURCES`, given the results of the backward's pass."""
    of_sum, of_shift, of_scale, _ = of_pass
    return dict(zip(SOURCES, (_times_scale(of_sum, saved), of_scale, of_shift, of_sum)))


def _times_scale(array: jax.Array, saved: Operands) -> jax.Array:
    if "scale" not in saved:
        return array
    return array.astype(_FLOAT32) * reference.over_pixels(saved["scale"], array)


def _of_scalars(function: Callable[..., jax.Array]) -> ScalarFunction:
    return trace("activation", function, dict.fromkeys(PASS_ARGUMENTS, _FLOAT32), _FLOAT32)[0]


@cached_for_each_mesh
def _forward(activation: ScalarFunction | None, has_residual: bool) -> ScalarFunction:
    def result(_: jax.Array, normalised: jax.Array, residual: jax.Array) -> jax.Array:
        total = normalised + residual if has_residual else normalised
        return activation(total) if activation else total

    return _of_scalars(result)


@cached_for_each_mesh
def _times_slope(activation: ScalarFunction, has_residual: bool) -> ScalarFunction:
    def product(value: jax.Array, normalised: jax.Array, side: jax.Array) -> jax.Array:
        if has_residual and is_relu(activation):
            return jnp.where(side > 0, value, 0)
        return jax.jvp(activation, [normalised + side if has_residual else normalised], [value])[1]

    return _of_scalars(product)
