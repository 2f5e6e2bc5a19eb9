"""Resolves a `precision` argument and JAX's config to one `lax.Precision`."""

from typing import Any

import jax
from jax import lax


def resolve_precision(precision: Any) -> lax.Precision:
    if precision is None:
        precision = jax.default_matmul_precision.value or lax.Precision.DEFAULT
    if isinstance(precision, tuple | list) and len(precision) == 2:
        return max(map(resolve_precision, precision), key=lambda each: each.value)
    if isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__:
        precision = lax.DotAlgorithmPreset[precision]
    if isinstance(precision, lax.DotAlgorithmPreset):
        return lax.Precision.DEFAULT if _is_met_by_default(precision) else lax.Precision.HIGHEST
    if isinstance(precision, lax.DotAlgorithm):
        return lax.Precision.HIGHEST
    try:
        return lax.Precision(precision)
    except (TypeError, ValueError):
        raise ValueError(
            "precision must be None, a lax.Precision, a lax.DotAlgorithmPreset or the name of "
            f"one, such as 'highest'; got {precision!r}"
        ) from None


def _is_met_by_default(preset: lax.DotAlgorithmPreset) -> bool:
    """Whether TF32 is enough. Other presets get true float32: lax's convolution ignores them."""
    one_pass = "_X" not in preset.name
    return one_pass and not preset.name.startswith(("F32", "F64"))
