"""`accelerate`: sends the convolutions and matmuls of existing code through jaxplay."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable

import jax
from jax import lax
from jax.extend.core import Literal

from jaxplay._conv import general, select
from jaxplay._precision import matmul, mode
from jaxplay._rewrite.patterns import padding
from jaxplay._rewrite.transform import Parameters, Result, transform
from jaxplay._rewrite.walker import Asked, Value, Walker, in_scope
from jaxplay._runtime.jaxprs import Equation, Jaxpr, Variable

_PRIMITIVES = {"conv": "conv_general_dilated", "matmul": "dot_general"}


@dataclasses.dataclass
class _Known:
    zeros: set[Variable] = dataclasses.field(default_factory=set)
    padded: dict[Variable, padding.Padded] = dataclasses.field(default_factory=dict)


class Accelerate(Walker):
    def __init__(self, ops: frozenset[str]) -> None:
        super().__init__()
        self.primitives = frozenset(_PRIMITIVES[op] for op in ops)
        # Custom derivative rules are walked later, when these may have changed.
        self._policy, self._matmul = select.current_policy(), matmul.settings(None)

    def prepare(self, jaxpr: Jaxpr, asked: Asked) -> _Known:
        return _Known()

    def equation(self, eqn: Equation, inputs: list[Value], prepared: _Known) -> list[Value]:
        name, arrays = eqn.primitive.name, [value.array for value in inputs]
        if name in self.primitives and name == "dot_general":
            return [Value(self._dot(eqn, *arrays))]
        first = eqn.invars[0] if eqn.invars else None
        padded = None if first is None or isinstance(first, Literal) else prepared.padded.get(first)
        if name in self.primitives:
            return [Value(self._conv(eqn, arrays[0], arrays[1], padded))]

        if first is not None and eqn.outvars:
            padding.note_zeros(eqn, prepared.zeros)
            if (edges := padding.zero_edges(eqn, prepared.zeros)) is not None:
                prepared.padded[eqn.outvars[0]] = padding.Padded(arrays[0], edges)
            elif padded and (padded := padding.moved(eqn, padded)):
                prepared.padded[eqn.outvars[0]] = padded
        return super().equation(eqn, inputs, prepared)

    def _own_precision(self, eqn: Equation) -> jax.lax.PrecisionLike:
        """None if it only repeats JAX's config, as tracing makes it do."""
        precision = eqn.params["precision"]
        level = self._policy.arithmetic.precision
        return None if precision == (level, level) != (lax.Precision.DEFAULT,) * 2 else precision

    def _dot(self, eqn: Equation, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        precision = self._own_precision(eqn)
        names = ("dimension_numbers", "preferred_element_type", "out_sharding")
        function = functools.partial(lax.dot_general, **{name: eqn.params[name] for name in names})
        settings = self._matmul if precision is None else matmul.settings(precision)
        return matmul.multiply(function, lhs, rhs, *settings)

    def _conv(
        self, eqn: Equation, lhs: jax.Array, rhs: jax.Array, padded: padding.Padded | None
    ) -> jax.Array:
        params, policy = dict(eqn.params), self._policy
        if (precision := self._own_precision(eqn)) is not None:
            policy = dataclasses.replace(policy, arithmetic=mode.resolve(precision))

        batch, channels, *spatial = params["dimension_numbers"].lhs_spec
        undilated = all(step == 1 for step in params["lhs_dilation"])
        if padded and undilated and padded.edges[batch] == padded.edges[channels] == (0, 0):
            lhs, edges = padded.inner, [padded.edges[axis] for axis in spatial]
            params["padding"] = [(a + c, b + d) for (a, b), (c, d) in zip(params["padding"], edges)]

        run = general.as_filter_gradient if _is_filter_gradient(eqn) else general.from_lax_params
        return run(lhs, rhs, params, eqn.outvars[0].aval, policy)


def _is_filter_gradient(eqn: Equation) -> bool:
    """JAX writes one as a convolution whose filter is the output's whole cotangent."""
    _, rhs_axes, result_axes = eqn.params["dimension_numbers"]
    taps = math.prod(eqn.invars[1].aval.shape[axis] for axis in rhs_axes[2:])
    positions = math.prod(eqn.outvars[0].aval.shape[axis] for axis in result_axes[2:])
    return (
        isinstance(taps, int)
        and isinstance(positions, int)
        and taps > positions > 0
        and eqn.params["feature_group_count"] == 1
        and (eqn.params["batch_group_count"] > 1 or taps > 49 or in_scope(eqn, "transpose"))
    )


def accelerate(
    fn: Callable[Parameters, Result], ops: str | Iterable[str] = ("conv", "matmul")
) -> Callable[Parameters, Result]:
    """Runs `fn` with its `lax` convolutions and matmuls sent through jaxplay.

    Convolutions get jaxplay's kernels, which take over a zero pad that precedes them. Both follow
    the math mode. `fn` runs under `jit`, and takes its arguments as under `autocast`.

    >>> logits = accelerate(model.apply)(params, images)

    Args:
        fn: Any JAX function, or a model.
        ops: Any of "conv" and "matmul".
    """
    names = list(ops) if isinstance(ops, Iterable) and not isinstance(ops, str) else [ops]
    if not all(isinstance(name, str) and name in _PRIMITIVES for name in names):
        raise ValueError(f"ops must hold only 'conv' and 'matmul'; got {ops!r}")
    return transform(fn, Accelerate, frozenset(names))
