"""A channel pass as a primitive: on the result of a convolution, or on the array called "output".

Its results are the pass's array and its sums. The convolution may have a prologue, and then needs
no pass. The derivatives come from the same steps apart.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import batching

from jaxplay._base.operands import Names
from jaxplay._cuda.device import Device
from jaxplay._dispatch import operations
from jaxplay._dispatch.operations import Facts
from jaxplay._dispatch.predict import Prediction
from jaxplay._dispatch.primitive import (
    Arrays,
    Batched,
    MappedAxis,
    define_primitive,
    differentiate_as,
    mapped_axis_first,
)
from jaxplay._dispatch.select import Choice
from jaxplay._dispatch.settings import Policy
from jaxplay._jaxpr.jaxprs import Equation
from jaxplay._jaxpr.sharding_types import vary_together
from jaxplay._ops.conv import describe, primitive
from jaxplay._ops.conv.backends import prologue, select
from jaxplay._ops.conv.backends.channel_pass import reference, standalone
from jaxplay._ops.conv.norm import sharing
from jaxplay._ops.conv.operands import PASS_AFFINE, PASS_ARRAYS, PROLOGUE, Operands
from jaxplay._ops.conv.spec import SUMS, ChannelPass, Problem, Role, Spec

NAME = "jaxplay_channel_pass"
_BY_IMAGE: tuple[str, ...] = ("input", "output", "residual", "auxiliary", "input_bound")
_BY_IMAGE += (*PROLOGUE, *PASS_ARRAYS, *PASS_AFFINE)
_IN_THE_LOADS = "it normalises its input as it loads it."
_ALONE = "it reads the array once more, as no convolution's kernel sums it."


def after_product(
    own: ChannelPass | None, role: Role, x: Operands, spec: Spec, policy: Policy, dtype: np.dtype
) -> Arrays:
    """Computes a product, which saves no preactivation, and runs any pass on it."""
    return _bind(x, role=role, spec=spec, channel_pass=own, policy=policy, dtype=dtype)


def on_array(
    own: ChannelPass, value: jax.Array, x: Operands, policy: Policy, dtype: np.dtype
) -> Arrays:
    """Runs the pass on a channels-last array. `dtype` is its result's type."""
    x = Operands(output=value, **x)
    return _bind(x, role=Role.OUTPUT, spec=None, channel_pass=own, policy=policy, dtype=dtype)


def _bind(x: Operands, **params: Any) -> Arrays:
    x = Operands(**x.without_pass, **x.of_pass)
    return _PRIMITIVE.bind(*vary_together(*x.values()), names=x.names, **params)


def _problem(
    x: Operands, role: Role, spec: Spec, channel_pass: ChannelPass | None, dtype: np.dtype
) -> Problem:
    return Problem.of(role, spec, x, dtype).with_pass(channel_pass)


def _choose(
    *arrays: jax.Array, names: Names, spec: Spec | None, policy: Policy, **params: Any
) -> Choice:
    x = Operands.named(names, arrays)
    if spec is not None:
        return select.choose_to_run(policy, _problem(x, spec=spec, **params))
    if reasons := standalone.why_not(params["channel_pass"], x["output"].shape, policy):
        return Choice("norm", {"direct": reasons}, "xla")
    return Choice("norm", {}, "direct", is_kernel=True)


def _run(
    choice: Choice | None,
    *arrays: jax.Array,
    names: Names,
    role: Role,
    spec: Spec | None,
    channel_pass: ChannelPass | None,
    policy: Policy,
    dtype: np.dtype,
) -> Arrays:
    x = Operands.named(names, arrays)
    if spec is None:
        assert channel_pass is not None
        if choice is None:
            return reference.run(channel_pass, x["output"], x.of_pass, dtype)
        return standalone.run(channel_pass, policy, x["output"], x.of_pass, dtype)
    problem = _problem(x, role, spec, channel_pass, dtype)
    if choice is not None:
        return choice.candidate.run(problem, policy, x)
    (value,) = select.reference(problem, policy, x.without_pass)
    return reference.run(channel_pass, value, x.of_pass, dtype)


def _value(x: Operands, role: Role, spec: Spec | None, **params: Any) -> jax.Array:
    """The array that the pass runs on."""
    if spec is None:
        return x["output"]
    spec, x = prologue.applied(spec, x)
    return primitive.product(role, x.without_pass, spec=spec, **params)


def _apart(
    *arrays: jax.Array, names: Names, channel_pass: ChannelPass | None, **params: Any
) -> Arrays:
    x = Operands.named(names, arrays)
    return reference.run(channel_pass, _value(x, **params), x.of_pass, params["dtype"])


def _batch(
    mapped: MappedAxis,
    arrays: Arrays,
    dims: Sequence[int | None],
    names: Names,
    channel_pass: ChannelPass | None,
    **params: Any,
) -> Batched:
    """Folds the mapped axis into the images, each of which then has sums of its own."""
    x, count = Operands.named(names, arrays), 1 + (len(SUMS) if channel_pass else 0)
    if all(dim is None for dim in dims):
        return _bind(x, channel_pass=channel_pass, **params), [None] * count
    if any(dim is not None and name not in _BY_IMAGE for name, dim in zip(names, dims)):

        def in_two_calls(*arrays: jax.Array) -> Arrays:
            own = Operands.named(names, arrays)
            value = _value(own, **params)
            if channel_pass is None:
                return [value]
            return on_array(channel_pass, value, own.of_pass, params["policy"], params["dtype"])

        return jax.vmap(in_two_calls, tuple(dims))(*arrays), [0] * count

    stacked = {
        name: mapped_axis_first(mapped, x[name], dim)
        for name, dim in zip(names, dims)
        if name in _BY_IMAGE
    }
    images = stacked["input" if "input" in x else "output"].shape[:2]

    def folded(array: jax.Array) -> jax.Array:
        rest = array.shape[2:]
        return jnp.broadcast_to(array, (*images, *rest)).reshape(images[0] * images[1], *rest)

    per_image = channel_pass and dataclasses.replace(channel_pass, per_image=True)
    results = _bind(x.replace(**jax.tree.map(folded, stacked)), channel_pass=per_image, **params)
    result, *sums = (each.reshape(*images, *each.shape[1:]) for each in results)
    if channel_pass and not channel_pass.per_image:
        merged = functools.partial(reference.merged, channel_pass, 1 / images[1])
        sums = [each[:, None] for each in jax.vmap(merged)(*sums)]
    return [result, *sums], [0] * count


def _facts(eqn: Equation, device: Device | None) -> Facts:
    params, types = eqn.params, [var.aval for var in eqn.invars]
    own, policy = params["channel_pass"], params["policy"]
    if params["spec"] is None:
        backend = str(_choose(*types, **params).backend)  # type: ignore[arg-type]
        op = "norm" if own.moments else "norm_grad"
        return Facts(op, 1, backend, 0, Prediction(None), [_ALONE])
    x = Operands.abstract(params["names"], types)
    problem = _problem(x, params["role"], params["spec"], own, params["dtype"])
    facts = describe.of_problem(problem, params["spec"], policy)
    choice = select.choose_to_run(policy, problem)
    if select.fuses_prologue(choice, problem, policy):
        facts = dataclasses.replace(facts, reasons=[*facts.reasons, _IN_THE_LOADS])
    if own is None:
        return facts
    sums = "a norm's statistics" if own.moments else "a norm's gradients"
    if not own.moments and "scale" not in x:
        sums = "the gradients of the steps before it"
    is_fused = select.fuses_pass(choice, problem, policy)
    note = f"it also sums {sums}." if is_fused else f"a second kernel sums {sums}."
    return dataclasses.replace(facts, reasons=[*facts.reasons, note])


def _trial(eqn: Equation) -> operations.Trial | None:
    params, x = eqn.params, Operands.abstract(eqn.params["names"], [v.aval for v in eqn.invars])
    if params["spec"] is None:
        return None
    problem = _problem(x, params["role"], params["spec"], params["channel_pass"], params["dtype"])
    return describe.trial_of(problem, eqn)


_PRIMITIVE = define_primitive(
    NAME, signature=sharing.signature, choose=_choose, run=_run, splits_reference=True
)
differentiate_as(_PRIMITIVE, _apart)
batching.fancy_primitive_batchers[_PRIMITIVE] = _batch
operations.register(NAME, _facts, trial=_trial)
