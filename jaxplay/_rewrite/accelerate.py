"""`accelerate`: sends the attention, convolutions and matmuls of existing code through jaxplay."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Literal
from jax.interpreters import partial_eval
from jax.tree_util import PyTreeDef

from jaxplay._attention import settings as attention_settings
from jaxplay._conv import general, select
from jaxplay._conv.primitive import NAMES as CONV_NAMES
from jaxplay._precision import matmul, mode
from jaxplay._rewrite.patterns import conv_gradients, padding
from jaxplay._rewrite.patterns.attention.finder import Finder
from jaxplay._rewrite.patterns.attention.replace import Replacer
from jaxplay._rewrite.transform import Parameters, Result, transform
from jaxplay._rewrite.walker import Asked, Nested, Value, Walker
from jaxplay._runtime.jaxprs import Equation, Jaxpr, Variable

_PRIMITIVES = {"conv": "conv_general_dilated", "matmul": "dot_general", "attention": "dot_general"}
_KERNEL_TYPES = (jnp.bfloat16, np.float16, np.float32)


@dataclasses.dataclass
class _Known:
    zeros: set[Variable] = dataclasses.field(default_factory=set)
    padded: dict[Variable, padding.Padded] = dataclasses.field(default_factory=dict)
    # What an array was before `lax.rev`, and the axes that were reversed.
    reversed: dict[Variable, tuple[jax.Array, tuple[int, ...]]] = dataclasses.field(
        default_factory=dict
    )


class Accelerate(Walker):
    passes_notes_into_loops = True  # A note is a mask's recipe.

    def __init__(self, ops: frozenset[str]) -> None:
        super().__init__()
        self._ops, self.primitives = ops, frozenset(_PRIMITIVES[op] for op in ops)
        # Custom derivative rules are walked later, when these may have changed.
        self._policy, self._matmul = select.current_policy(), matmul.settings(None)
        self._attention_policy = attention_settings.current_policy()

    def trace(
        self, function: Callable[..., object], *avals: object
    ) -> tuple[ClosedJaxpr, PyTreeDef]:
        """Layers often return weights that their caller drops, which must not count as a use."""
        traced, structure = super().trace(function, *avals)
        if "attention" not in self._ops:
            return traced, structure
        used = [True] * len(traced.out_avals)
        live, consts, _ = partial_eval.dce_jaxpr_consts(traced.jaxpr, used, instantiate=True)
        return ClosedJaxpr(live, [x for x, kept in zip(traced.consts, consts) if kept]), structure

    def run(self, jaxpr: Nested, inputs: Sequence[Value], asked: Asked) -> list[Value]:
        if "attention" not in self._ops:
            return super().run(jaxpr, inputs, asked)
        finder = Finder(jaxpr, [value.note for value in inputs])
        return Replacer(self, finder, self._attention_policy, _Known()).run(jaxpr, inputs)

    def prepare(self, jaxpr: Jaxpr | None, asked: Asked) -> _Known:
        return _Known()

    def equation(self, eqn: Equation, inputs: list[Value], prepared: _Known) -> list[Value]:
        name, arrays = eqn.primitive.name, [value.array for value in inputs]
        if name == "dot_general" and "matmul" in self._ops:
            return [Value(self._dot(eqn, *arrays))]
        first = eqn.invars[0] if eqn.invars else None
        padded = None if first is None or isinstance(first, Literal) else prepared.padded.get(first)
        if name == "conv_general_dilated" and "conv" in self._ops:
            if any(var.aval.dtype not in _KERNEL_TYPES for var in eqn.invars):
                return self.unchanged(eqn, inputs)
            taps = (
                None if isinstance(eqn.invars[1], Literal) else prepared.reversed.get(eqn.invars[1])
            )
            return [Value(self._conv(eqn, arrays[0], arrays[1], padded, taps))]
        if name == "rev":
            prepared.reversed[eqn.outvars[0]] = arrays[0], tuple(eqn.params["dimensions"])

        if first is not None and eqn.outvars and "conv" in self._ops:
            padding.note_zeros(eqn, prepared.zeros)
            if (edges := padding.zero_edges(eqn, prepared.zeros)) is not None:
                prepared.padded[eqn.outvars[0]] = padding.Padded(arrays[0], edges)
            elif padded and (padded := padding.moved(eqn, padded)):
                prepared.padded[eqn.outvars[0]] = padded
        if name == "remat2" and eqn.params["policy"] is not None:
            eqn = eqn.replace(params={**eqn.params, "policy": _AsForLax(eqn.params["policy"])})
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
        self,
        eqn: Equation,
        lhs: jax.Array,
        rhs: jax.Array,
        padded: padding.Padded | None,
        unreversed: tuple[jax.Array, tuple[int, ...]] | None,
    ) -> jax.Array:
        params, policy = dict(eqn.params), self._policy
        if (precision := self._own_precision(eqn)) is not None:
            policy = dataclasses.replace(policy, arithmetic=mode.resolve(precision))

        batch, channels, *spatial = params["dimension_numbers"].lhs_spec
        undilated = all(step == 1 for step in params["lhs_dilation"])
        if padded and undilated and padded.edges[batch] == padded.edges[channels] == (0, 0):
            lhs, edges = padded.inner, [padded.edges[axis] for axis in spatial]
            params["padding"] = [(a + c, b + d) for (a, b), (c, d) in zip(params["padding"], edges)]

        run = general.from_lax_params
        if unreversed and conv_gradients.is_input_gradient(eqn, unreversed[1]):
            run, rhs = general.as_input_gradient, unreversed[0]
        elif conv_gradients.is_filter_gradient(eqn):
            run = general.as_filter_gradient
        return run(lhs, rhs, params, eqn.outvars[0].aval, policy)


@dataclasses.dataclass(frozen=True)
class _AsForLax:
    """A checkpoint policy that saves a jaxplay convolution wherever it would have saved `lax`'s."""

    policy: Callable[..., Any]

    def __call__(self, primitive: Any, *types: object, **params: object) -> Any:
        is_conv = primitive.name in CONV_NAMES.values()
        return self.policy(lax.conv_general_dilated_p if is_conv else primitive, *types, **params)


def accelerate(
    fn: Callable[Parameters, Result], ops: str | Iterable[str] = ("conv", "matmul", "attention")
) -> Callable[Parameters, Result]:
    """Runs `fn` with its attention, convolutions and matmuls sent through jaxplay.

    Attention is found by its dataflow, however it is written, and runs on the fused kernels. So do
    convolutions, which take over a zero pad that precedes them. All three follow the math mode.
    `fn` runs under `jit`, and takes its arguments as under `autocast`.

    To train, take the gradient of the accelerated function. Under `accelerate(grad(fn))` attention
    stays as it is.

    >>> logits = accelerate(model.apply)(params, tokens)

    Args:
        fn: Any JAX function, or a model.
        ops: Any of "conv", "matmul" and "attention".
    """
    names = list(ops) if isinstance(ops, Iterable) and not isinstance(ops, str) else [ops]
    if not all(isinstance(name, str) and name in _PRIMITIVES for name in names):
        raise ValueError(f"ops must hold only 'conv', 'matmul' and 'attention'; got {ops!r}")
    return transform(fn, Accelerate, frozenset(names))
