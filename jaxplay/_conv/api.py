"""`conv`, and the description of a call that the selector takes."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxplay._conv import select
from jaxplay._conv.arguments import Types, check
from jaxplay._conv.backends import xla
from jaxplay._conv.operands import Operands
from jaxplay._conv.primitive import product
from jaxplay._conv.spec import Policy, Problem, Role, Spec
from jaxplay._runtime.checks import Described, as_flag, to_device
from jaxplay._runtime.select import is_usable, warn_of_missing_tools

Padding = str | int | Sequence[int | tuple[int, int]]


def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: Padding = "VALID",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    flip: bool = False,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Channels-last convolution in 1, 2 or 3 dimensions.

    float16 and bfloat16 accumulate in float32, in the gradients too.

    >>> x, w = jnp.ones((8, 56, 56, 64), jnp.bfloat16), jnp.ones((3, 3, 64, 128), jnp.bfloat16)
    >>> conv(x, w, stride=2, padding="SAME").shape
    (8, 28, 28, 128)

    Args:
        x: `(..., *spatial, C)`.
        w: `(*taps, C // groups, O)`.
        bias: `(O,)`.
        stride: One integer, or one per spatial axis.
        padding: "VALID", "SAME", "CAUSAL", an integer, or per axis an integer or a
            `(before, after)` pair. Negative padding crops.
        dilation: The spacing of the taps.
        groups: Channels mix only within each of this many groups.
        flip: Reverse the taps, for true convolution. The default is cross-correlation.
        precision: For float32. By default `jax_default_matmul_precision`.
        preferred_element_type: The result's type. By default the arguments' promoted type.
        implementation: "implicit_gemm", "direct", "fft" or "xla". None takes the fastest that
            is allowed.

    Returns:
        `(..., *positions, O)`.
    """
    spec, types, arrays = check(
        x, w, bias, stride, padding, dilation, groups, preferred_element_type
    )
    policy = select.current_policy(implementation, precision)
    return _conv(*to_device(arrays), spec, types, policy, as_flag("flip", flip))


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _conv(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    spec: Spec,
    types: Types,
    policy: Policy,
    flip: bool,
) -> jax.Array:
    rank = len(spec.axes)
    operands = _in_layout(x, jnp.flip(w, range(rank)) if flip else w, bias, spec, types)
    y = convolve(operands, spec, policy, types.result)
    return y.reshape(*x.shape[: -rank - 1], *y.shape[1:])


def _in_layout(
    x: jax.Array, w: jax.Array, bias: jax.Array | None, spec: Spec, types: Types
) -> Operands:
    """With one batch axis, and both factors in one type."""
    own_axes = len(spec.axes) + 1
    x = x.reshape(math.prod(x.shape[:-own_axes]), *x.shape[-own_axes:])
    return Operands(input=x.astype(types.operands), filter=w.astype(types.operands), bias=bias)


def convolve(x: Operands, spec: Spec, policy: Policy, dtype: np.dtype) -> jax.Array:
    """The forward on arrays in the primitives' layout. Raises now if no back end can run it."""
    problem = Problem.of(Role.OUTPUT, spec, x, dtype)
    if select.choose(policy, problem).require("convolution") == "xla" and policy.allowed[1:]:
        warn_of_missing_tools(policy.device)
    if not all(jnp.issubdtype(each, jnp.floating) for each in (problem.dtype, dtype)):
        return xla.product(problem, policy, x)
    if "bias" in x:
        x = x.replace(bias=x["bias"].astype(dtype if dtype.itemsize > 4 else np.float32))
    return product(Role.OUTPUT, x, spec=spec, policy=policy, dtype=dtype)


class ConvParams:
    """Describes a call of `conv`, for the `can_use_*` functions.

    Takes arrays, tracers or `jax.ShapeDtypeStruct`s, and keeps only shapes and types.

    >>> can_use_implicit_gemm_conv(ConvParams(x, w, padding="SAME"), debug=True)
    """

    def __init__(
        self,
        x: Described,
        w: Described,
        bias: Described | None = None,
        *,
        stride: int | Sequence[int] = 1,
        padding: Padding = "VALID",
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        flip: bool = False,
        precision: jax.lax.PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
        implementation: str | None = None,
    ) -> None:
        spec, types, arrays = check(
            x, w, bias, stride, padding, dilation, groups, preferred_element_type
        )
        as_flag("flip", flip)
        select.current_policy(implementation, precision)  # Checks the two.
        self._precision = precision
        convert = functools.partial(_in_layout, spec=spec, types=types)
        operands = jax.eval_shape(convert, *arrays)
        self._problem = Problem.of(Role.OUTPUT, spec, operands, types.result)

    def __repr__(self) -> str:
        problem = self._problem
        x, w = (f"{problem.dtype}{list(problem.shape(r))}" for r in Role.OUTPUT.others())
        return f"ConvParams(x={x}, w={w}, groups={problem.groups})"


def _can_use(backend: str, params: ConvParams, debug: bool) -> bool:
    if not isinstance(params, ConvParams):
        raise TypeError(f"params must be a ConvParams; got {type(params).__name__}")
    policy = select.current_policy(precision=params._precision)
    reasons = select.why_not(backend, policy, params._problem)
    return is_usable(f"{backend} convolution", reasons, debug)


def can_use_implicit_gemm_conv(params: ConvParams, debug: bool = False) -> bool:
    """Whether `implicit_gemm` can run this call and its gradients. `debug` logs each reason."""
    return _can_use("implicit_gemm", params, debug)


def can_use_direct_conv(params: ConvParams, debug: bool = False) -> bool:
    """Whether `direct` can run this call and its gradients. `debug` logs each reason."""
    return _can_use("direct", params, debug)


def can_use_fft_conv(params: ConvParams, debug: bool = False) -> bool:
    """Whether `fft` can run this call and its gradients. `debug` logs each reason."""
    return _can_use("fft", params, debug)
