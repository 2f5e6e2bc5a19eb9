"""Convolution as three bilinear primitives, one for each array that the other two give.

The derivative of each is made of the three, so every order runs on the kernels. The output's
primitive may take a bias too, which the kernels add before they round.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxplay._conv import reference, select, transposed
from jaxplay._conv.spec import Policy, Problem, Role, Spec
from jaxplay._runtime import partition
from jaxplay._runtime.partition import Signature
from jaxplay._runtime.primitive import define_primitive
from jaxplay._runtime.select import Choice

NAMES = {
    Role.OUTPUT: "jaxplay_conv",
    Role.INPUT: "jaxplay_conv_input_gradient",
    Role.FILTER: "jaxplay_conv_filter_gradient",
}


def product(
    role: Role, *operands: jax.Array, spec: Spec, policy: Policy, dtype: np.dtype
) -> jax.Array:
    """The array of this role, of type `dtype`, from the other two in their order, and any bias."""
    together = partition.vary_together(*operands)
    return PRIMITIVES[role].bind(*together, spec=spec, policy=policy, dtype=dtype)[0]


def _signature(role: Role, *operands: Any, spec: Spec, dtype: np.dtype, **_: Any) -> Signature:
    spatial = (None,) * len(spec.axes)
    inputs, outputs = ("inputs", "outputs") if spec.groups == 1 else (None, None)
    bias = [(outputs,)] * (len(operands) - 2)
    if bias:
        inputs = None  # Each partial sum would add it again.
    labels = {
        Role.INPUT: ("batch", *spatial, inputs),
        Role.FILTER: (*spatial, inputs, outputs),
        Role.OUTPUT: ("batch", *spatial, outputs),
    }
    shape = Problem.of(role, spec, operands, dtype).shape(role)
    result = jax.ShapeDtypeStruct(shape, dtype)
    return Signature([labels[each] for each in role.others()] + bias, [labels[role]], [result])


def _run(
    function: Callable[..., jax.Array],
    role: Role,
    *operands: jax.Array,
    spec: Spec,
    policy: Policy,
    dtype: np.dtype,
) -> list[jax.Array]:
    return [function(Problem.of(role, spec, operands, dtype), policy, *operands)]


def _on_kernel(backend: Any, problem: Problem, policy: Policy, *operands: jax.Array) -> jax.Array:
    problem = problem.under(policy)
    a, b = (x.astype(problem.dtype) for x in operands[:2])
    return transposed.run_as_strided(backend.product, problem, policy, a, b, *operands[2:])


def _choose(role: Role, *operands: Any, spec: Spec, policy: Policy, dtype: np.dtype) -> Choice:
    return select.choose(policy, Problem.of(role, spec, operands, dtype))


def _jvp(role: Role, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    (a, b, *_), (da, db, *bias) = primals, tangents
    result = product(role, *primals, **params)
    pairs = [pair for pair in ((da, b), (a, db)) if not any(isinstance(x, ad.Zero) for x in pair)]
    terms = [product(role, *pair, **params) for pair in pairs]
    if bias and not isinstance(bias[0], ad.Zero):
        # Rounding last makes the bias gradient a sum in the bias's own, wider type.
        spread = partition.broadcast_like(bias[0], jax.typeof(result), [result.ndim - 1])
        terms.append(spread.astype(result.dtype))
    return [result], [functools.reduce(jnp.add, terms)]


def _transpose(role: Role, cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    (cotangent,) = cotangents

    def gradient(index: int, unknown: Any) -> jax.Array:
        # A float32 cotangent of 16-bit operands is rounded, which keeps it on the tensor cores.
        own = cotangent.astype(unknown.dtype)
        if index == 2:
            return own.sum(range(own.ndim - 1))
        arrays, wanted = dict(zip(role.others(), operands)) | {role: own}, role.others()[index]
        a, b = (arrays[each] for each in wanted.others())
        return product(wanted, a, b, **{**params, "dtype": unknown.dtype})

    return [
        partition.shard_like(gradient(index, x.aval), x.aval.sharding)
        if ad.is_undefined_primal(x) and not isinstance(cotangent, ad.Zero)
        else None
        for index, x in enumerate(operands)
    ]


# The axis into which vmap folds, by the array that is not mapped: the one that the other two share.
_FOLDS = {
    Role.FILTER: {Role.INPUT: 0, Role.OUTPUT: 0},
    Role.INPUT: {Role.FILTER: -1, Role.OUTPUT: -1},
    Role.OUTPUT: {Role.INPUT: -1, Role.FILTER: -2},
    None: {Role.INPUT: -1, Role.FILTER: -1, Role.OUTPUT: -1},  # Into the groups.
}


def _batch(
    role: Role, mapped: Any, operands: Sequence[Any], dims: Sequence[Any], spec: Spec, **params: Any
) -> Any:
    if all(dim is None for dim in dims):
        return [product(role, *operands, spec=spec, **params)], [None]
    if len(operands) == 3 and dims[1] is None and dims[2] is not None:
        return [_with_mapped_bias(mapped, operands, dims, spec, **params)], [0]
    unmapped = next((each for each, dim in zip(role.others(), dims) if dim is None), None)
    axes = {each: axis % (len(spec.axes) + 2) for each, axis in _FOLDS[unmapped].items()}
    examples = [
        x if dim is None else jax.ShapeDtypeStruct(x.shape[:dim] + x.shape[dim + 1 :], x.dtype)
        for x, dim in zip(operands, dims)
    ]
    example = Problem.of(role, spec, examples, params["dtype"])

    def unfolded(each: Role) -> tuple[int, ...]:
        """The shape with the folded axis as (groups, mapped, rest): channels keep their group."""
        shape, axis = example.shape(each), axes[each]
        groups = spec.groups if unmapped is not None and axis == len(shape) - 1 else 1
        return (*shape[:axis], groups, mapped.size, shape[axis] // groups, *shape[axis + 1 :])

    def fold(each: Role, x: jax.Array, dim: int | None) -> jax.Array:
        if dim is None:
            return x
        shape, axis, parts = example.shape(each), axes[each], unfolded(each)
        x = jnp.moveaxis(x, dim, 0).reshape(mapped.size, *parts[: axis + 1], *parts[axis + 2 :])
        folded = (*shape[:axis], mapped.size * shape[axis], *shape[axis + 1 :])
        return jnp.moveaxis(x, 0, axis + 1).reshape(folded)

    if mapped.size == 0:
        return [jnp.zeros((0, *example.shape(role)), params["dtype"])], [0]
    groups = spec.groups * (mapped.size if unmapped is None else 1)
    a, b = map(fold, role.others(), operands, dims)
    bias = operands[2:]
    if bias and dims[1] is not None:  # It follows the filter's outputs.
        if dims[2] is None:
            biases = batching.broadcast(bias[0], mapped.size, 0, mapped.explicit_mesh_axis)
        else:
            biases = jnp.moveaxis(bias[0], dims[2], 0)
        *_, own_groups, _, group_outputs = unfolded(Role.OUTPUT)
        per_group = biases.reshape(mapped.size, own_groups, group_outputs)
        bias = [jnp.swapaxes(per_group, 0, 1).reshape(b.shape[-1])]
    result = product(role, a, b, *bias, spec=dataclasses.replace(spec, groups=groups), **params)
    result = jnp.moveaxis(result.reshape(unfolded(role)), axes[role] + 1, 0)
    return [result.reshape(mapped.size, *example.shape(role))], [0]


def _with_mapped_bias(
    mapped: Any,
    operands: Sequence[Any],
    dims: Sequence[Any],
    spec: Spec,
    policy: Policy,
    dtype: np.dtype,
) -> jax.Array:
    """No one call holds a filter's many biases. They are added to a result in their wider type."""
    *pair, biases = operands
    (y,), (dim,) = _batch(
        Role.OUTPUT, mapped, pair, dims[:2], spec, policy=policy, dtype=biases.dtype
    )
    return jax.vmap(reference.add_bias, (dim, dims[2]))(y, biases).astype(dtype)


def _define(role: Role) -> Primitive:
    primitive = define_primitive(
        NAMES[role],
        signature=functools.partial(_signature, role),
        reference=functools.partial(_run, reference.product, role),
        choose=functools.partial(_choose, role),
        # XLA's own partitioner doubles a convolution that is split over space and input channels.
        split_reference=True,
        kernels={
            name: functools.partial(_run, functools.partial(_on_kernel, backend), role)
            for name, backend in select.KERNELS.items()
        },
    )
    ad.primitive_jvps[primitive] = functools.partial(_jvp, role)
    ad.primitive_transposes[primitive] = functools.partial(_transpose, role)
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, role)
    return primitive


PRIMITIVES = {role: _define(role) for role in Role}
