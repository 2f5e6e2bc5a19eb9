"""An elementwise step and the convolution after it, with derivatives that share passes.

Either may be absent. The layer can also sum the moments of its last result, for the next norm.

In the backward, one channel pass takes the convolution's input gradient, adds the cotangent of any
other use of the step's result, multiplies by the activation's slope, and sums the cotangents of the
scale and the shift. For a norm, XLA then makes the input's cotangent in one more pass over memory.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxplay._dispatch.settings import Policy
from jaxplay._dispatch.shortcut import with_transpose
from jaxplay._jaxpr.sharding_types import vary_together
from jaxplay._ops.conv import derivatives, primitive
from jaxplay._ops.conv.derivatives import Moved
from jaxplay._ops.conv.fusion import activation
from jaxplay._ops.conv.norm import moments, step
from jaxplay._ops.conv.norm import primitive as channel_pass
from jaxplay._ops.conv.norm.moments import Moments
from jaxplay._ops.conv.norm.step import Step, StepOperands
from jaxplay._ops.conv.operands import Operands
from jaxplay._ops.conv.spec import ChannelPass, Role, Spec


class Conv(NamedTuple):
    spec: Spec
    dtype: np.dtype
    defers: bool = False  # The next layer's step may take over the backward of its epilogue.


@dataclasses.dataclass(frozen=True)
class Layer:
    policy: Policy
    step: Step | None = None
    conv: Conv | None = None  # With moments, it does not defer.
    moments: ChannelPass | None = None

    @property
    def conv_params(self) -> dict[str, Any]:
        """The parameters of the convolution's primitive."""
        assert self.conv is not None
        return {"spec": self.conv.spec, "policy": self.policy, "dtype": self.conv.dtype}


class Results(NamedTuple):
    of_step: jax.Array | None = None
    of_conv: jax.Array | None = None
    # They have no derivative until `moments.attached` gives them one.
    moments: Moments | None = None
    # The input and the carrier of the step that a convolution defers to. Its tangent is that of the
    # preactivation without the bias. Only a derivative reads its value, for the activation's slope.
    deferred: jax.Array | None = None


@functools.partial(jax.jit, static_argnums=0)
def run(layer: Layer, of_step: StepOperands, of_conv: Operands) -> Results:
    """Runs the layer. After a step, the convolution's operands have no input."""
    arrays, tree = jax.tree.flatten((of_step, of_conv))
    # With `jax_remat3`, a custom JVP would hide from the primitives that a derivative follows.
    is_plain = layer.policy.arithmetic.allows_8_bits and jax.config.values.get("jax_remat3")
    function = _forward if is_plain else _differentiable
    return function(layer, *jax.tree.unflatten(tree, vary_together(*arrays)))


def _before_conv(layer: Layer, of_step: StepOperands, x: Operands) -> tuple[Results, Operands]:
    """The step's results, and all the operands of the convolution."""
    if layer.step is None:
        return Results(), x
    if layer.conv is None and layer.moments is not None:
        result, sums = layer.step.with_moments(of_step, layer.moments.per_image, layer.policy)
        return Results(result, moments=sums), x
    result = layer.step.result(of_step)
    has_bound = "reach" in of_step and layer.policy.arithmetic.allows_8_bits
    bound = layer.step.bound(of_step) if has_bound else None
    if layer.conv is not None and "residual" in of_step:
        # The convolution needs it in memory. Yet XLA would compute it again for the next block's
        # sum, and so read every earlier block of a residual chain.
        result = lax.optimization_barrier(result)
    return Results(result), Operands(input=result, **x, input_bound=bound)


def _convolve(layer: Layer, x: Operands) -> Results:
    assert layer.conv is not None
    if layer.moments is None and layer.conv.spec.prologue is None:
        result, sums = primitive.product(Role.OUTPUT, x, **layer.conv_params), []
    else:
        result, *sums = channel_pass.after_product(
            layer.moments, Role.OUTPUT, x, **layer.conv_params
        )
    deferred = result if layer.conv.defers else None
    return Results(of_conv=result, moments=Moments(*sums) if sums else None, deferred=deferred)


def _forward(layer: Layer, of_step: StepOperands, of_conv: Operands) -> Results:
    results, x = _before_conv(layer, of_step, of_conv)
    if layer.conv is None:
        return results
    # With no derivative to follow, nothing else may need the step's result, so the kernel can
    # compute it as it loads.
    if layer.step is not None and (own := layer.step.prologue(of_step)):
        spec = dataclasses.replace(layer.conv.spec, prologue=own[0])
        layer, x = (
            dataclasses.replace(layer, conv=layer.conv._replace(spec=spec)),
            x.replace(**own[1]),
        )
    return _convolve(layer, x)._replace(of_step=results.of_step)


_differentiable = jax.custom_jvp(_forward, nondiff_argnums=(0,))


@functools.partial(_differentiable.defjvp, symbolic_zeros=True)
def _jvp(layer: Layer, primals: Any, tangents: Any) -> tuple[Results, Results]:
    layer = dataclasses.replace(layer, policy=layer.policy.for_derivative())
    results, x = _before_conv(layer, *primals)
    of_step, moved = (
        {name: each for name, each in own.items() if not isinstance(each, SymbolicZero)}
        for own in tangents
    )
    known: dict[str, Any] = {}
    through: dict[str, jax.Array] = {}
    if sources := {name: of_step[name] for name in step.SOURCES if name in of_step}:
        known["of_step"], *after = _step_tangents(layer, primals[0], x, sources, results)
        through = dict(zip(["input"], after))
    if layer.conv is not None:
        through |= _through_factors(layer, x, moved)
        convolved, known["of_conv"], known["deferred"] = _conv_jvp(layer, x, moved, through)
        results = convolved._replace(of_step=results.of_step)
    zeros = zero_from_primal(results, symbolic_zeros=True)
    return results, zeros._replace(**{name: x for name, x in known.items() if x is not None})


def _through_factors(layer: Layer, x: Operands, moved: Moved) -> dict[str, jax.Array]:
    return derivatives.through_factors(primitive.bind, Role.OUTPUT, x, moved, **layer.conv_params)


def _conv_jvp(layer: Layer, x: Operands, moved: Moved, through: Moved) -> tuple[Results, Any, Any]:
    """The convolution's results, the tangent of its result, and that of what it defers."""
    assert layer.conv is not None
    function, params = layer.conv.spec.activation, layer.conv_params
    if not through and not moved:
        return _convolve(layer, x), None, None
    shows_slope = function is None or activation.is_relu(function)  # In the result itself.
    if function is not None and not layer.conv.defers and not (shows_slope and layer.moments):
        (result,), (tangent,) = primitive.activated_jvp(x, moved, through, **params)
        sums = moments.of_array(layer.moments, result, layer.policy) if layer.moments else None
        return Results(of_conv=result, moments=sums), tangent, None

    if shows_slope:
        results = _convolve(layer, x)
    else:
        params["spec"] = dataclasses.replace(params["spec"], saves_preactivation=True)
        result, preactivation = primitive.bind(Role.OUTPUT, x, **params)
        results = Results(of_conv=result, deferred=preactivation)
    assert results.of_conv is not None
    whole = derivatives.of_preactivation(through, moved, results.of_conv)
    if function is not None:
        slope_from = results.of_conv if results.deferred is None else results.deferred
        whole = activation.tangent(function, slope_from, x, whole, moved)
    if results.deferred is None:
        return results, whole, None
    unbiased = {name: each for name, each in moved.items() if name != "bias"}
    return results, whole, derivatives.of_preactivation(through, unbiased, results.of_conv)


def _step_tangents(
    layer: Layer, of_step: StepOperands, x: Operands, sources: Moved, results: Results
) -> Sequence[jax.Array]:
    """The tangent of the step's result, and then its convolution with any filter."""
    assert layer.step is not None and results.of_step is not None
    own, saved = layer.step.backward(of_step, results.of_step)
    tangents = [step.tangent(own, saved, sources, results.of_step)]
    if layer.conv is not None:
        tangents += _through_factors(layer, x, {"input": tangents[0]}).values()
    kept = saved.replace(norm_input=None) if layer.step.earlier else saved
    transpose, fixed = _Backward(layer, own), (kept, step.of_earlier(of_step), x.get("filter"))
    return with_transpose(transpose, tangents, fixed, sources, survives_vmap=True)


@dataclasses.dataclass(frozen=True)
class _Backward:
    """The transpose of `_step_tangents`."""

    layer: Layer
    own: ChannelPass

    def __call__(
        self,
        fixed: tuple[Operands, StepOperands, jax.Array],
        cotangents: Sequence[jax.Array | None],
    ) -> dict[str, jax.Array]:
        (saved, earlier, filter), (skip, *of_conv), layer = fixed, cotangents, self.layer
        assert layer.step is not None
        dtype = layer.step.dtype
        if layer.step.earlier:
            cotangent = next(each for each in cotangents if each is not None)
            saved = saved.replace(norm_input=layer.step.input_again(earlier, cotangent))
        if layer.conv is not None and (output := of_conv[0]) is not None:
            x = Operands(filter=filter, output=output.astype(dtype), skip=skip, **saved)
            spec = layer.conv.spec.linear()
            results = channel_pass.after_product(self.own, Role.INPUT, x, spec, layer.policy, dtype)
        else:
            assert skip is not None
            results = channel_pass.on_array(self.own, skip, saved, layer.policy, dtype)
        return step.cotangents(saved, results)
