"""Attention as three primitives.

`forward` gives the output and the log-sum-exp. Its JVP binds `tangent`, which is linear in the
tangents and lowers to `jnp`. The transpose of `tangent` is the fused `backward`. So `grad` makes
one call each way, and forward mode and higher orders still work.

The operands come first, listed in the parameter `names`. `tangent` and `backward` then take the
forward's results, and last the arrays in which they are linear: the tangents of the operands named
in `active`, or the cotangents of the output and, if it has one, of the log-sum-exp.

The forward has a third result, for the fused backward alone: what rounding took from the
log-sum-exp.
"""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxplay._attention import describe, quantised, select
from jaxplay._attention.backends import cudnn, math, math_chunks
from jaxplay._attention.lowering import side_gradients
from jaxplay._attention.lowering.saved import Saved
from jaxplay._attention.operands import MAIN, Operands, labels
from jaxplay._attention.spec import Policy, Spec, residual_type
from jaxplay._explain import operations
from jaxplay._runtime import partition
from jaxplay._runtime.features import Pass
from jaxplay._runtime.operands import Names
from jaxplay._runtime.partition import Signature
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

_RESULTS = ("output", "log_sum_exp")
_SAVED = (*_RESULTS, "remainder")

_Formula = Callable[[Operands, Spec, Policy], tuple[jax.Array, jax.Array]]  # Gives _RESULTS.


def attention(x: Operands, spec: Spec, policy: Policy) -> Sequence[jax.Array]:
    return (_on_narrow_cache if x.has_narrow_cache else _bind)(x, spec, policy)


def _bind(x: Operands, spec: Spec, policy: Policy) -> Sequence[jax.Array]:
    arrays = partition.vary_together(*x.values())
    return forward_p.bind(*arrays, names=x.names, spec=spec, policy=policy)[:2]


_on_narrow_cache = jax.custom_jvp(_bind, nondiff_argnums=(1, 2))


@functools.partial(_on_narrow_cache.defjvp, symbolic_zeros=True)
def _(spec: Spec, policy: Policy, primals: tuple[Operands], tangents: tuple[Operands]) -> Any:
    """Only the forward kernels read 8 bits. A derivative makes a copy in the query's type."""
    (x,), (moved,) = primals, tangents
    moving = {name: each for name, each in moved.items() if not isinstance(each, SymbolicZero)}

    def function(values: dict[str, jax.Array]) -> Sequence[jax.Array]:
        return _bind(quantised.restored(x.replace(**values), x.query.dtype), spec, policy)

    return jax.jvp(function, ({name: x[name] for name in moving},), (moving,))


# Types


def _first_linear(names: Names) -> int:
    return len(names) + len(_SAVED)


def _signature(arrays: Arrays, operands: Names, results: Names) -> Signature:
    query, _, value = arrays[:3]
    types = {
        **{name: (x.shape, x.dtype) for name, x in zip(operands, arrays)},
        "output": ((*query.shape[:-1], value.shape[-1]), query.dtype),
        "log_sum_exp": (query.shape[:-1], residual_type(query.dtype)),
        "remainder": (query.shape[:-1], residual_type(query.dtype)),
    }
    axes = {name: labels(name, len(shape), query.ndim - 3) for name, (shape, _) in types.items()}
    return Signature(
        [axes[name] for name in operands[: len(arrays)]],
        [axes[name] for name in results],
        [jax.ShapeDtypeStruct(*types[name]) for name in results],
    )


def _forward_signature(*arrays: jax.Array, names: Names, **_: object) -> Signature:
    return _signature(arrays, names, _SAVED)


def _tangent_signature(*arrays: jax.Array, names: Names, active: Names, **_: object) -> Signature:
    return _signature(arrays, names + _SAVED + active, _RESULTS)


def _backward_signature(*arrays: jax.Array, names: Names, active: Names, **_: object) -> Signature:
    return _signature(arrays, names + _SAVED + _RESULTS, active)


# The reference. Its derivatives recompute the output, so they hold for any order.


def _forward(
    *arrays: jax.Array, names: Names, spec: Spec, policy: Policy, formula: _Formula = math.attend
) -> Arrays:
    output, log_sum_exp = formula(Operands.named(names, arrays), spec, policy)
    return [output, log_sum_exp, jnp.zeros_like(log_sum_exp)]


def _restricted(
    arrays: Arrays,
    names: Names,
    active: Names,
    spec: Spec,
    policy: Policy,
    formula: _Formula = math.attend,
) -> tuple[Callable[..., Arrays], Arrays]:
    """The reference as a function of the active operands, and their values."""
    x = Operands.named(names, arrays)

    def function(*values: jax.Array) -> Arrays:
        return formula(x.replace(**dict(zip(active, values))), spec, policy)

    return function, [x[name] for name in active]


def _tangent(*arrays: jax.Array, names: Names, **params: Any) -> Arrays:
    function, primals = _restricted(arrays, names, **params)
    return jax.jvp(function, primals, list(arrays[_first_linear(names) :]))[1]


def _backward(*arrays: jax.Array, names: Names, **params: Any) -> Arrays:
    function, primals = _restricted(arrays, names, **params)
    cotangents = arrays[_first_linear(names) :]
    return jax.vjp(lambda *values: function(*values)[: len(cotangents)], *primals)[1](cotangents)


# Back ends


def _choose(
    which: Pass, *arrays: jax.Array, names: Names, spec: Spec, policy: Policy, **_: object
) -> Choice:
    choice = select.choose(policy, spec, Operands.named(names, arrays), which)
    select.warn_of_fallback(policy, choice)
    return choice


def _runs_in_chunks(x: Operands, spec: Spec, policy: Policy, which: Pass) -> bool:
    for_speed = select.choose(policy, spec, x, which).for_speed
    return for_speed and math_chunks.count_chunks(x, spec) is not None


def _math_on_gpu(x: Operands, spec: Spec, policy: Policy) -> tuple[jax.Array, jax.Array]:
    if _runs_in_chunks(x, spec, policy, Pass.FORWARD):
        return math_chunks.attend(x, spec)
    for_speed = select.choose(policy, spec, x, Pass.BACKWARD).for_speed
    return (math.attend_like_kernels if for_speed else math.attend)(x, spec, policy)


def _math_backward_on_gpu(*arrays: jax.Array, names: Names, active: Names, **params: Any) -> Arrays:
    x = Operands.named(names, arrays)
    if not _runs_in_chunks(x, **params, which=Pass.BACKWARD):
        return _backward(*arrays, names=names, active=active, formula=_math_on_gpu, **params)
    gradients = math_chunks.gradients(x, params["spec"], Saved(*arrays[len(names) :]))
    return [gradients[name] for name in active]


def _fused_forward(
    backend: ModuleType, *arrays: jax.Array, names: Names, spec: Spec, policy: Policy
) -> Arrays:
    return backend.forward(Operands.named(names, arrays), spec, policy)


def _fused_backward(
    backend: ModuleType, *arrays: jax.Array, names: Names, active: Names, spec: Spec, policy: Policy
) -> Arrays:
    x = Operands.named(names, arrays)
    saved = Saved(*arrays[len(names) :])
    gradients = side_gradients.gradients(backend.backward, x, spec, policy, active, saved)
    return [gradients[name] for name in active]


forward_p = define_primitive(
    "jaxplay_attention",
    signature=_forward_signature,
    reference=_forward,
    choose=functools.partial(_choose, Pass.FORWARD),
    kernels={
        name: functools.partial(_fused_forward, each) for name, each in select.KERNELS.items()
    },
    on_xla={
        "cudnn": functools.partial(_forward, formula=cudnn.attend_before_backward),
        "math": functools.partial(_forward, formula=_math_on_gpu),
    },
)
tangent_p = define_primitive(
    "jaxplay_attention_tangent", signature=_tangent_signature, reference=_tangent
)
backward_p = define_primitive(
    "jaxplay_attention_backward",
    signature=_backward_signature,
    reference=_backward,
    choose=functools.partial(_choose, Pass.BACKWARD),
    kernels={
        name: functools.partial(_fused_backward, each) for name, each in select.KERNELS.items()
    },
    on_xla={
        "cudnn": functools.partial(_backward, formula=cudnn.attend_in_primitive),
        "math": _math_backward_on_gpu,
    },
)

for _primitive, _pass in zip((forward_p, backward_p, tangent_p), Pass):
    operations.register(_primitive.name, functools.partial(describe.facts, _pass), describe.sample)


# Derivatives


def _is_zero(tangent: jax.Array | ad.Zero) -> bool:
    return isinstance(tangent, ad.Zero) or tangent.dtype == jax.dtypes.float0


def _forward_jvp(
    primals: Arrays, tangents: Tangents, *, names: Names, **params: object
) -> Linearised:
    results = forward_p.bind(*primals, names=names, **params)
    results = [checkpoint_name(result, "jaxplay_attention") for result in results]
    active = {name: tangent for name, tangent in zip(names, tangents) if not _is_zero(tangent)}
    moved = tangent_p.bind(
        *primals, *results, *active.values(), names=names, active=tuple(active), **params
    )
    return results, [*moved, *(ad.Zero(jax.typeof(each)) for each in results[2:])]


def _linear_jvp(
    primitive: Primitive,
    formula: Callable[..., Arrays],
    primals: Arrays,
    tangents: Tangents,
    **params: Any,
) -> Linearised:
    """The JVP of `tangent` or `backward`: itself for the linear arrays, `jnp` for the operands."""
    first_linear = _first_linear(params["names"])
    results = primitive.bind(*primals, **params)
    terms = []
    if not all(map(_is_zero, tangents[first_linear:])):
        linear = map(ad.instantiate_zeros, tangents[first_linear:])
        terms.append(primitive.bind(*primals[:first_linear], *linear, **params))

    moving = [i for i in range(len(params["names"])) if not _is_zero(tangents[i])]

    def derivative(*arrays: jax.Array) -> Arrays:
        def function(*values: jax.Array) -> Arrays:
            replaced = dict(zip(moving, values))
            return formula(*(replaced.get(i, arrays[i]) for i in range(len(primals))), **params)

        return jax.jvp(function, [arrays[i] for i in moving], list(arrays[len(primals) :]))[1]

    types = [jax.typeof(result) for result in results]
    if moving:
        terms.append(
            partition.run_on_xla(
                derivative,
                types,
                *primals,
                *map(ad.instantiate_zeros, (tangents[i] for i in moving)),
            )
        )
    if not terms:
        return results, [ad.Zero(each) for each in types]
    return results, [functools.reduce(jnp.add, parts) for parts in zip(*terms)]


def _cotangents_for(inputs: Sequence[ad.UndefinedPrimal], values: Arrays, fixed: int) -> Cotangents:
    return [None] * fixed + [
        partition.shard_like(value, x.aval.sharding) if ad.is_undefined_primal(x) else None
        for x, value in zip(inputs[fixed:], values)
    ]


def _tangent_transpose(
    cotangents: Tangents, *inputs: ad.UndefinedPrimal, **params: Any
) -> Cotangents:
    fixed = _first_linear(params["names"])
    given = cotangents[:1] if _is_zero(cotangents[1]) else cotangents
    gradients = backward_p.bind(*inputs[:fixed], *map(ad.instantiate_zeros, given), **params)
    return _cotangents_for(inputs, gradients, fixed)


def _backward_transpose(
    cotangents: Tangents, *inputs: ad.UndefinedPrimal, **params: Any
) -> Cotangents:
    fixed = _first_linear(params["names"])
    tangents = tangent_p.bind(*inputs[:fixed], *map(ad.instantiate_zeros, cotangents), **params)
    return _cotangents_for(inputs, tangents, fixed)


ad.primitive_jvps[forward_p] = _forward_jvp
ad.primitive_jvps[tangent_p] = functools.partial(_linear_jvp, tangent_p, _tangent)
ad.primitive_jvps[backward_p] = functools.partial(_linear_jvp, backward_p, _backward)
ad.primitive_transposes[tangent_p] = _tangent_transpose
ad.primitive_transposes[backward_p] = _backward_transpose


# vmap


def _batch(
    primitive: Primitive,
    axis: MappedAxis,
    arrays: Arrays,
    dims: Sequence[int | None],
    **params: Any,
) -> Batched:
    """Adds a batch axis. Unmapped side operands get size one there, so they are not copied."""
    if all(dim is None for dim in dims):
        results = primitive.bind(*arrays, **params)
        return results, [None] * len(results)
    per_example = (*MAIN, *params.get("active", ()))
    shared = [i for i, name in enumerate(params["names"]) if name not in per_example]

    def with_axis(index: int, array: jax.Array, dim: int | None) -> jax.Array:
        if dim is not None:
            return jnp.moveaxis(array, dim, 0)
        if index in shared:
            return array[None]
        return batching.broadcast(array, axis.size, 0, axis.explicit_mesh_axis)

    batched = partition.vary_together(*map(with_axis, range(len(arrays)), arrays, dims))
    results = primitive.bind(*batched, **params)
    return results, [0] * len(results)


for _primitive in (forward_p, tangent_p, backward_p):
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
