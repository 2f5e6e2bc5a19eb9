"""Works out a norm's statistics, scale and shift from the moments of its input."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplay._jaxpr.graph import Source
from jaxplay._jaxpr.sharding_types import varying_over
from jaxplay._ops.conv.norm import moments
from jaxplay._ops.conv.norm.step import StepOperands
from jaxplay._rewrite.patterns.arranging import as_type
from jaxplay._rewrite.patterns.axes import count, factors_of, flat
from jaxplay._rewrite.patterns.images import Images
from jaxplay._rewrite.patterns.norm.forms import Form, Statistic

# With more values in a channel, the reach is so far that FP8 has no range left for the usual ones.
_MOST_TERMS_FOR_A_REACH = 2**22


class _Value(NamedTuple):
    """A form's mean over space and, if it is linear, its slope. They broadcast like the moments."""

    mean: jax.Array
    slope: jax.Array


class Collapsed:
    """The forms of one root, on small arrays. `array` is the root with its channels last."""

    def __init__(
        self,
        images: Images,
        array: jax.Array,
        raw: moments.Moments,
        read: Callable[[Source], jax.Array],
    ) -> None:
        self._images, self._array, self._read = images, array, read
        self._wide = array.astype(np.float32)
        self._moments = moments.attached(raw, array, self._wide)
        self._value = functools.cache(self._evaluate)

    def statistic(self, statistic: Statistic) -> jax.Array:
        """The result of the statistic's equation."""
        images, aval = self._images, statistic.eqn.outvars[0].aval
        mean = self._value(statistic.form).mean
        own = (images.batch if len(mean) > 1 else (), images.channels)
        summed = flat(statistic.summed)
        left = tuple(factor for factor in summed if factor in factors_of(own))
        total = as_type(mean, own, statistic.layout, aval, left) * float(
            count(summed) // count(left)
        )
        return varying_over(aval.manual_axis_type.varying, total.astype(aval.dtype))

    def operands(self, form: Form, with_reach: bool) -> StepOperands:
        """The operands of the step that gives a linear form."""
        (mean, scale), of_root = self._value(form), self._moments.mean
        # Subtracting a center first keeps a large mean from costing accuracy.
        center = shift = jnp.zeros_like(of_root)
        if form.has_offset:
            center = lax.stop_gradient(of_root)
            shift = mean + scale * (center - of_root)
        center, scale, shift = jnp.broadcast_arrays(center, scale, shift)
        arrays = {"input": self._array, "carrier": self._wide}
        reach, terms = None, self._array.size // of_root.size
        if with_reach and terms <= _MOST_TERMS_FOR_A_REACH:
            # At most, one value holds all of the variance.
            reach = jnp.sqrt(terms * self._moments.variance)
            reach = lax.stop_gradient(reach + jnp.abs(of_root - center))
        return StepOperands(**arrays, center=center, scale=scale, shift=shift, reach=reach)

    def _evaluate(self, form: Form) -> _Value:
        if not form.parents:
            return _Value(self._moments.mean, jnp.float32(1))
        (mean, slope), parent = self._value(form.parents[0]), form.parents[0]
        if form.step == "product":
            other = self._value(form.parents[1])
            return _Value(mean * other.mean + slope * other.slope * self._moments.variance, slope)
        if form.step == "partial_sum":
            return _Value(mean * float(parent.var.aval.size // form.var.aval.size), slope)
        if form.coefficient is None:
            return _Value(-mean, -slope) if form.step == "neg" else _Value(mean, slope)
        coefficient = form.coefficient.value(self._read)
        if form.step == "mul":
            return _Value(mean * coefficient, slope * coefficient)
        if form.step == "div":
            return _Value(mean / coefficient, slope / coefficient)
        if form.step == "sub_from":
            return _Value(coefficient - mean, -slope)
        return _Value(mean + coefficient if form.step == "add" else mean - coefficient, slope)
