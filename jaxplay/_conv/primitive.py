"""Convolution as three bilinear primitives, one for each array that the other two give.

The derivative of each is made of the three, so every order runs on the kernels. The output's
primitive may take a bias too, which the kernels add before they round.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxplay._conv import describe, select, transposed
from jaxplay._conv.backends import epilogue, xla
from jaxplay._conv.operands import Operands, axis_of, labels
from jaxplay._conv.spec import Policy, Problem, Role, Spec
from jaxplay._explain import operations
from jaxplay._runtime import partition
from jaxplay._runtime.operands import Names
from jaxplay._runtime.partition import Labels, Signature
from jaxplay._runtime.primitive import (
    Arrays,
    Batched,
    Cotangents,
    Linearised,
    MappedAxis,
    Tangents,
    define_primitive,
)
from jaxplay._runtime.select import Choice

NAMES = {
    Role.OUTPUT: "jaxplay_conv",
    Role.INPUT: "jaxplay_conv_input_gradient",
    Role.FILTER: "jaxplay_conv_filter_gradient",
}


def product(role: Role, x: Operands, *, spec: Spec, policy: Policy, dtype: np.dtype) -> jax.Array:
    """The array of this role, of type `dtype`, from the other two and any epilogue."""
    arrays = partition.vary_together(*x.values())
    return PRIMITIVES[role].bind(*arrays, names=x.names, spec=spec, policy=policy, dtype=dtype)[0]


def _signature(
    role: Role, *arrays: jax.Array, names: Names, spec: Spec, dtype: np.dtype, **_: object
) -> Signature:
    x, rank = Operands.named(names, arrays), len(spec.axes)
    splittable = {"batch", "inputs", "outputs"} if spec.groups == 1 else {"batch"}
    if x.epilogue:  # It must see the whole sum, and not each device's part.
        splittable &= set(labels(role.operand, rank))

    def split_along(name: str) -> Labels:
        return tuple(label if label in splittable else None for label in labels(name, rank))

    result = jax.ShapeDtypeStruct(Problem.of(role, spec, x, dtype).shape(role), dtype)
    return Signature(list(map(split_along, names)), [split_along(role.operand)], [result])


def _run(
    function: Callable[[Problem, Policy, Operands], jax.Array],
    role: Role,
    *arrays: jax.Array,
    names: Names,
    spec: Spec,
    policy: Policy,
    dtype: np.dtype,
) -> Arrays:
    x = Operands.named(names, arrays)
    return [function(Problem.of(role, spec, x, dtype), policy, x)]


def _on_kernel(backend: ModuleType, problem: Problem, policy: Policy, x: Operands) -> jax.Array:
    problem = problem.under(policy)
    x = x.replace(**{name: array.astype(problem.dtype) for name, array in x.factors.items()})
    return transposed.run_as_strided(backend.product, problem, policy, x)


def _choose(
    role: Role, *arrays: jax.Array, names: Names, spec: Spec, policy: Policy, dtype: np.dtype
) -> Choice:
    return select.choose(policy, Problem.of(role, spec, Operands.named(names, arrays), dtype))


# Derivatives


def _jvp(
    role: Role, primals: Arrays, tangents: Tangents, names: Names, **params: Any
) -> Linearised:
    x = Operands.named(names, primals)
    moved = {name: each for name, each in zip(names, tangents) if not isinstance(each, ad.Zero)}
    result = product(role, x, **params)
    terms = [
        product(role, x.factors.replace(**{name: moved[name]}), **params)
        for name in x.factors
        if name in moved
    ]
    if "bias" in moved:
        # Rounding last makes the bias gradient a sum in the bias's own, wider type.
        spread = partition.broadcast_like(moved["bias"], jax.typeof(result), [result.ndim - 1])
        terms.append(spread.astype(result.dtype))
    return [result], [functools.reduce(jnp.add, terms)]


def _transpose(
    role: Role, cotangents: Tangents, *inputs: jax.Array, names: Names, **params: Any
) -> Cotangents:
    """JAX puts an `UndefinedPrimal` in place of each operand whose cotangent it wants."""
    (cotangent,) = cotangents
    if isinstance(cotangent, ad.Zero):
        return [None] * len(inputs)

    def gradient(name: str, dtype: np.dtype) -> jax.Array:
        # A float32 cotangent of 16-bit operands is rounded, which keeps it on the tensor cores.
        own = cotangent.astype(dtype)
        if name == "bias":
            return own.sum(range(own.ndim - 1))
        others = Operands.named(names, inputs).replace(**{name: None, role.operand: own})
        return product(Role[name.upper()], others.factors, **{**params, "dtype": dtype})

    return [
        partition.shard_like(gradient(name, x.aval.dtype), x.aval.sharding)
        if isinstance(x, ad.UndefinedPrimal)
        else None
        for name, x in zip(names, inputs)
    ]


# vmap


def _batch(
    role: Role,
    mapped: MappedAxis,
    arrays: Arrays,
    dims: Sequence[int | None],
    names: Names,
    spec: Spec,
    **params: Any,
) -> Batched:
    """Folds the mapped axis into the one that the unmapped factor lacks, or into the groups."""
    x, dim_of, rank = Operands.named(names, arrays), dict(zip(names, dims)), len(spec.axes)
    if all(dim is None for dim in dims):
        return [product(role, x, spec=spec, **params)], [None]
    unmapped = [name for name in x.factors if dim_of[name] is None]
    label = "groups"
    if unmapped:
        (label,) = {"batch", "inputs", "outputs"}.difference(labels(unmapped[0], rank))
    axes = {name: axis_of(label, name, rank) for name in (*names, role.operand)}
    if len(unmapped) == 2 or any(axes[name] is None for name in x if dim_of[name] is not None):
        return [_with_epilogue_apart(role, mapped, x, dim_of, spec, **params)], [0]

    def with_mapped_axis_first(name: str) -> jax.Array:
        if (dim := dim_of[name]) is not None:
            return jnp.moveaxis(x[name], dim, 0)
        return batching.broadcast(x[name], mapped.size, 0, mapped.explicit_mesh_axis)

    def groups_on(axis: int, shape: Sequence[int]) -> int:
        """Channels keep their group, so the folded axis is (groups, mapped, rest)."""
        return spec.groups if label != "groups" and axis == len(shape) - 1 else 1

    def fold(name: str) -> jax.Array:
        if (axis := axes[name]) is None:
            return x[name]
        array = with_mapped_axis_first(name)
        shape = array.shape[1:]
        before, size, after, groups = (
            shape[:axis],
            shape[axis],
            shape[axis + 1 :],
            groups_on(axis, shape),
        )
        array = array.reshape(mapped.size, *before, groups, size // groups, *after)
        return jnp.moveaxis(array, 0, axis + 1).reshape(*before, mapped.size * size, *after)

    examples = Operands.abstract(names, map(_one_example, arrays, dims))
    shape = Problem.of(role, spec, examples, params["dtype"]).shape(role)
    if mapped.size == 0:
        return [jnp.zeros((0, *shape), params["dtype"])], [0]
    folded_spec = dataclasses.replace(spec, groups=spec.groups * (1 if unmapped else mapped.size))
    result = product(role, Operands.named(names, map(fold, names)), spec=folded_spec, **params)
    axis = axes[role.operand]
    assert axis is not None
    groups = groups_on(axis, shape)
    parts = (*shape[:axis], groups, mapped.size, shape[axis] // groups, *shape[axis + 1 :])
    return [jnp.moveaxis(result.reshape(parts), axis + 1, 0).reshape(mapped.size, *shape)], [0]


def _one_example(array: jax.Array, dim: int | None) -> jax.ShapeDtypeStruct:
    shape = [size for axis, size in enumerate(array.shape) if axis != dim]
    return jax.ShapeDtypeStruct(shape, array.dtype)


def _with_epilogue_apart(
    role: Role,
    mapped: MappedAxis,
    x: Operands,
    dim_of: dict[str, int | None],
    spec: Spec,
    policy: Policy,
    dtype: np.dtype,
) -> jax.Array:
    """No one call holds a filter's many epilogues. They follow a product in their wider type."""
    factors, added = x.factors, x.epilogue
    dims, wide = [dim_of[name] for name in factors], jnp.result_type(*added.values())
    (sums,), (dim,) = _batch(
        role, mapped, list(factors.values()), dims, factors.names, spec, policy=policy, dtype=wide
    )

    def apply(sums: jax.Array, *arrays: jax.Array) -> jax.Array:
        return epilogue.apply(sums, Operands.named(added.names, arrays))

    return jax.vmap(apply, (dim, *map(dim_of.get, added)))(sums, *added.values()).astype(dtype)


def _define(role: Role) -> Primitive:
    primitive = define_primitive(
        NAMES[role],
        signature=functools.partial(_signature, role),
        reference=functools.partial(_run, xla.product, role),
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
    operations.register(primitive.name, functools.partial(describe.facts, role))
    return primitive


PRIMITIVES = {role: _define(role) for role in Role}
