"""Matrix products whose float32 operands are rounded to TF32 or 16 bits, on any platform."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplay._cuda.device import Device, current_device
from jaxplay._precision import mode
from jaxplay._precision.mode import Arithmetic, EightBits
from jaxplay._precision.rounding import rounded

_PRESETS = {
    "bfloat16": lax.DotAlgorithmPreset.BF16_BF16_F32,
    "float16": lax.DotAlgorithmPreset.F16_F16_F32,
}
# A plain `dot_general` carries one of these scopes to tell `explain` why it takes no 8 bits.
SCOPES = {
    each: f"jaxplay_{each.name.lower()}" for each in (EightBits.EXEMPT, EightBits.DIFFERENTIATED)
}


class Settings(NamedTuple):
    """The settings in force at a matmul."""

    arithmetic: Arithmetic
    algorithm: lax.PrecisionLike  # What a GPU takes for float32 operands.
    device: Device | None = None  # Only the 8-bit mode needs it.

    @classmethod
    def of(cls, precision: lax.PrecisionLike = None) -> Self:
        arithmetic = mode.resolve(precision)
        device = current_device() if arithmetic.allows_8_bits else None
        if mode.autocast_type.value is not None and arithmetic.precision != lax.Precision.HIGHEST:
            return cls(arithmetic._replace(format=None), None, device)  # autocast casts a product.
        algorithm = mode.as_algorithm(precision) or _PRESETS.get(arithmetic.format or "")
        return cls(arithmetic, algorithm, device)

    def for_derivative(self) -> Self:
        return self._replace(arithmetic=self.arithmetic.for_derivative())


def multiply(
    function: Callable[..., jax.Array], a: jax.Array, b: jax.Array, settings: Settings
) -> jax.Array:
    """Calls `function(a, b, precision=...)` under these settings, but never in 8 bits."""
    arithmetic, algorithm, _ = settings
    if (scope := SCOPES.get(arithmetic.eight_bits)) is not None:
        function = jax.named_call(function, name=scope)
    plain = functools.partial(function, precision=arithmetic.precision)
    if arithmetic.format is None and algorithm is None:
        return plain(a, b)
    floats = [x.dtype for x in (a, b) if jnp.issubdtype(x.dtype, jnp.inexact)]
    if np.float32 not in floats or not all(each.itemsize <= 4 for each in floats):
        return plain(a, b)
    if jax.eval_shape(plain, a, b).dtype != np.float32:
        return plain(a, b)

    a, b = a.astype(np.float32), b.astype(np.float32)
    elsewhere = functools.partial(rounded, plain, format=arithmetic.format)
    if algorithm is None:
        return elsewhere(a, b)
    on_gpu = functools.partial(function, precision=algorithm)
    return lax.platform_dependent(a, b, cuda=on_gpu, default=elsewhere)
