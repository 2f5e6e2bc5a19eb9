"""Calls jaxplay's attention in the place of what was recognised."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplay._codegen import build
from jaxplay._codegen.evaluate import evaluate, operate
from jaxplay._codegen.nodes import FLOAT32, INT32, Node, Stored, constant, in_order, named
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.attention import api, arguments
from jaxplay._rewrite.patterns.arranging import Numbers, arranged
from jaxplay._rewrite.patterns.attention import formulas
from jaxplay._rewrite.patterns.attention.options import Options, Positions
from jaxplay._rewrite.patterns.folding import all_of


class Plan(NamedTuple):
    """The static description of a match. Its factors are numbered in the order of these roles."""

    sizes: tuple[int, ...]
    batch: Numbers
    key_heads: Numbers
    group: Numbers
    queries: Numbers
    keys: Numbers
    features: tuple[Numbers, ...]  # Those of each product. The scores are their weighted sum.
    gains: tuple[float, ...]  # The weights in that sum.
    value_features: Numbers
    operands: tuple[Numbers, ...]  # The factors of the queries, keys and value as they come.
    # Those of the output, of any residual and its remainder, and of any largest logits.
    results: tuple[Numbers, ...]
    dtype: np.dtype
    options: Options

    @property
    def heads(self) -> Numbers:
        return self.key_heads + self.group

    @property
    def positions(self) -> Positions:
        scores = len(self.batch + self.heads + self.queries + self.keys)
        return Positions(self.sizes[:scores], self.queries, self.keys)

    def shape(self, *axes: Numbers) -> tuple[int, ...]:
        return tuple(math.prod(self.sizes[i] for i in axis) for axis in axes)


@functools.partial(jax.jit, static_argnums=(0, 1))
def attention(plan: Plan, policy: Policy, *arrays: jax.Array) -> list[jax.Array]:
    """Runs a match on jaxplay's attention. Each result has an axis for each of its factors.

    `arrays` are the queries, the keys and the value, and then those that the formulas load from.
    """
    batch = [(number,) for number in plan.batch]
    rows = (*batch, plan.queries, plan.heads)
    columns = (*batch, plan.keys, plan.key_heads)
    axes = [(*first, own) for first in (rows, columns) for own in plan.features]
    *factors, value = (
        arranged(plan.sizes, array, own, wanted).astype(plan.dtype)
        for array, own, wanted in zip(
            arrays, plan.operands, [*axes, (*columns, plan.value_features)]
        )
    )
    query = _joined([x if gain == 1 else x * gain for x, gain in zip(factors, plan.gains)])
    key = _joined(factors[len(plan.gains) :])
    options, scores = plan.options, _Scores(plan, arrays[len(plan.operands) :])
    mask, mask_mod, is_empty = scores.masks(query, key)
    score_mod = options.score_mod
    if is_empty is not None and options.kept is not None:  # Dropout gives each row its own mean.
        assert mask is not None
        mask, score_mod, is_empty = mask | is_empty, scores.zeroed_where(is_empty), None
    lowest, highest = options.band
    spec, checked = arguments.check(
        query,
        key,
        value,
        bias=None if options.bias is None else scores.dense(_narrowest(options.bias)),
        mask=mask,
        scale=options.scale.detail if options.scale.is_constant() else scores.scalar(options.scale),
        local_window_size=(None if lowest is None else -lowest, highest),
        logits_soft_cap=options.soft_cap,
        score_mod=None if score_mod is None else scores.mod(score_mod),
        mask_mod=None if mask_mod is None else functools.partial(scores.mod(mask_mod), None),
        return_residual=len(plan.results) > 1,
        return_max_logit=len(plan.results) > 3,
    )
    gain = options.gain
    if options.kept is not None:
        checked = checked._replace(kept=scores.dense(options.kept))
        if gain > 1:
            spec, gain = dataclasses.replace(spec, dropout_rate=1 - 1 / gain), 1
    output, *residuals = api.attend(arguments.on_device(checked), spec, policy)
    if is_empty is not None:
        mean = value.mean(-3, keepdims=True, dtype=np.float32).astype(output.dtype)
        mean = jnp.repeat(mean, plan.shape(plan.group)[0], -2)
        output = jnp.where(jnp.swapaxes(is_empty, -2, -3), mean, output)
    results = [(output if gain == 1 else output * gain, plan.value_features)]
    results += [(each, ()) for each in residuals]
    own = plan.batch + plan.queries + plan.heads
    return [
        arranged(plan.sizes, array, own + last, [(number,) for number in wanted])
        for (array, last), wanted in zip(results, plan.results)
    ]


def _joined(parts: Sequence[jax.Array]) -> jax.Array:
    return parts[0] if len(parts) == 1 else jnp.concatenate(parts, -1)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def tail(
    node: Node,
    sizes: Numbers,
    inputs: tuple[tuple[tuple[str, int], Numbers], ...],
    *arrays: jax.Array,
) -> jax.Array:
    """Computes a tail, with an axis for each factor. `inputs` has names and factors."""
    axes, values = [(number,) for number in range(len(sizes))], dict[Hashable, jax.Array]()
    for (name, own), array in zip(inputs, arrays):
        is_widened = name[0] == "output" and node.op != "input"
        values[name] = arranged(sizes, array.astype(np.float32) if is_widened else array, own, axes)
    return jnp.broadcast_to(evaluate(node, values.__getitem__, {}), sizes)


def _narrowest(bias: Node) -> Node:
    """Strips a cast from a 16-bit bias, which the kernels read as it is."""
    is_widened = bias.op == "convert" and bias.args[0].dtype.name in ("bfloat16", "float16")
    return bias.args[0] if is_widened else bias


def _largest_norm(vectors: jax.Array) -> jax.Array:
    return jnp.linalg.norm(lax.stop_gradient(vectors).astype(np.float32), axis=-1).max()


class _Scores:
    """Turns expressions of the scores' factors into arrays, and into mods."""

    def __init__(self, plan: Plan, leaves: Sequence[jax.Array]) -> None:
        self._plan, self._positions = plan, plan.positions
        self._arrays: dict[Hashable, jax.Array] = dict(enumerate(leaves))

    def masks(
        self, query: jax.Array, key: jax.Array
    ) -> tuple[jax.Array | None, Node | None, jax.Array | None]:
        """The mask array, the mask's mod, and the empty rows that must weigh all keys alike."""
        options, is_empty = self._plan.options, None
        dense = [each for each in options.visible if self._is_array(each)]
        mods = [each for each in options.visible if each not in dense]
        arrays = [self.dense(each) for each in dense]
        if options.unless_spared:
            hiding = all_of(list(options.unless_spared))
            if options.spared is None:
                arrays.append(self.dense(hiding))
                is_empty = ~arrays[-1].any(-1, keepdims=True)
            else:
                spared = self._in_factors(options.spared)
                if options.largest_score is not None:
                    reach = _largest_norm(query) * _largest_norm(key)
                    # A NaN spares every row too.
                    spared |= ~(reach < self.scalar(options.largest_score))
                either = build.apply("or", hiding, self._stored(spared))
                if self._is_array(either):
                    arrays.append(self.dense(either))
                else:
                    mods.append(either)
        mask = functools.reduce(jnp.logical_and, arrays) if arrays else None
        return mask, all_of(mods) if mods else None, is_empty

    def zeroed_where(self, rows: jax.Array) -> Node:
        """The score, or zero in these rows, which have the axes that `dense` gives."""
        plan, sizes = self._plan, self._positions.sizes
        axes = [*((number,) for number in plan.batch), plan.heads, plan.queries, plan.keys]
        shape = [sizes[i] if size > 1 else 1 for axis, size in zip(axes, rows.shape) for i in axis]
        zero = constant(0, FLOAT32)
        return build.apply("select", self._stored(rows.reshape(shape)), formulas.SCORE, zero)

    def scalar(self, node: Node) -> jax.Array:
        return self._in_factors(node).reshape(())

    def dense(self, node: Node) -> jax.Array:
        """Evaluates an expression as (..., heads, queries, keys), with size one where it is
        constant."""
        plan, array = self._plan, self._in_factors(node)
        axes = [*((number,) for number in plan.batch), plan.heads, plan.queries, plan.keys]
        varying = [axis if any(array.shape[i] > 1 for i in axis) else () for axis in axes]
        kept = {number for axis in varying for number in axis}
        whole = [size if i in kept else 1 for i, size in enumerate(self._positions.sizes)]
        return jnp.broadcast_to(array, whole).reshape(plan.shape(*varying))

    def mod(self, node: Node) -> Callable[..., jax.Array]:
        plan, inputs = self._plan, dict[Hashable, Node]()
        names = ("score", "batch", "head", "query", "key")
        for name, axis in zip(names[1:], (plan.batch, plan.heads, plan.queries, plan.keys)):
            index = named(name, INT32, (0, plan.shape(axis)[0] - 1))
            inputs |= formulas.unravelled(index, axis, plan.sizes)
        node = build.substituted(node, inputs)

        def function(*scalars: jax.Array) -> jax.Array:
            given: dict[Hashable, jax.Array] = dict(zip(names, scalars))
            return evaluate(node, given.__getitem__, self._arrays)

        return function

    def _is_array(self, condition: Node) -> bool:
        # A mask of keys alone is small, and far fewer kernels find the hidden tiles of an array.
        return self._positions.is_dense(condition) or not self._positions.spans(condition)

    def _stored(self, array: jax.Array) -> Node:
        """A load from a new leaf, which has an axis for each of the scores' factors."""
        name = len(self._arrays)
        indices = [formulas.position(i, size) for i, size in enumerate(array.shape) if size > 1]
        self._arrays[name] = array = array.squeeze()
        return build.load(Stored(name, array.shape, array.dtype), indices)

    def _in_factors(self, root: Node) -> jax.Array:
        sizes, values = self._positions.sizes, dict[Node, jax.Array]()
        for node in in_order(root):
            numbers = [arg.detail for arg in node.args if arg.op == "input"]
            if node.op == "input":
                shape = [size if i == node.detail else 1 for i, size in enumerate(sizes)]
                values[node] = lax.broadcasted_iota(np.int32, shape, node.detail)
            elif node.op == "load" and _is_whole(node, numbers, sizes):  # It needs no gather.
                array = self._arrays[node.detail.name].reshape(node.detail.shape)
                shape = [size if i in numbers else 1 for i, size in enumerate(sizes)]
                values[node] = array.transpose(np.argsort(numbers).tolist()).reshape(shape)
            else:
                values[node] = operate(node, [values[arg] for arg in node.args], self._arrays)
        return jnp.expand_dims(values[root], range(len(sizes) - values[root].ndim))


def _is_whole(load: Node, numbers: list[int], sizes: Sequence[int]) -> bool:
    is_plain = len(set(numbers)) == len(load.args)
    return is_plain and load.detail.shape == tuple(sizes[i] for i in numbers)
