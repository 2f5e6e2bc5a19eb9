"""Splits an operation over devices, so that its launch plan sees concrete local shapes.

A signature labels the axes along which the operation splits. An axis of size one is shared. A
result that lacks a split axis is a partial sum, and is added up across devices. An array is
gathered over the mesh axes that do not divide it evenly.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
from jax import lax

# The project's one private import. JAX's own cuDNN attention needs it for the same reason.
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxplay._runtime import submesh

Labels = tuple[str | None, ...]
Function = Callable[..., Sequence[jax.Array]]
_Placed = ShapedArray | jax.ShapeDtypeStruct  # Each has a sharding.


@dataclasses.dataclass(frozen=True)
class Signature:
    operands: Sequence[Labels]
    results: Sequence[Labels]
    result_types: Sequence[jax.ShapeDtypeStruct]


def allow_partitioning(primitive: Primitive) -> None:
    prim_requires_devices_during_lowering.add(primitive)


class _Split:
    """The mesh axes of each label, taken from the first operand that is split along it."""

    def __init__(
        self, signature: Signature, mesh: Mesh | AbstractMesh, operands: Sequence[_Placed]
    ) -> None:
        shapes = [x.shape for x in (*operands, *signature.result_types)]
        labelled = list(zip((*signature.operands, *signature.results), shapes))
        self.axes: dict[str | None, tuple[str, ...]] = {}
        for labels, operand in zip(signature.operands, operands):
            for label, size, entry in zip(labels, operand.shape, _spec_entries(operand)):
                axes = tuple(jax.tree.leaves(entry))
                taken = {axis for used in self.axes.values() for axis in used}
                if not (label and axes) or size == 1 or label in self.axes or taken & set(axes):
                    continue
                common = math.gcd(*(n for n in _sizes(label, labelled) if n != 1))
                while common % math.prod(mesh.shape[axis] for axis in axes):
                    axes = axes[:-1]
                if axes:
                    self.axes[label] = axes

        specs = [
            PartitionSpec(*(None if n == 1 else self.axes.get(a) for a, n in zip(labels, shape)))
            for labels, shape in labelled
        ]
        self.operands, self.results = tuple(specs[: len(operands)]), tuple(specs[len(operands) :])

    def with_sums(self, local: Function) -> Function:
        def summed(*operands: jax.Array) -> tuple[jax.Array, ...]:
            results = []
            for result, spec in zip(local(*operands), self.results):
                kept = jax.tree.leaves(tuple(spec))
                partial = tuple(a for axes in self.axes.values() for a in axes if a not in kept)
                results.append(lax.psum(result, partial) if partial else result)
            return tuple(results)

        return summed


def _spec_entries(array: _Placed) -> tuple[str | tuple[str, ...] | None, ...]:
    return tuple(getattr(array.sharding, "spec", ()))


def _sizes(label: str, labelled: Sequence[tuple[Labels, Sequence[int]]]) -> list[int]:
    return [n for labels, shape in labelled for a, n in zip(labels, shape) if a == label]


def _mesh(types: Sequence[ShapedArray]) -> AbstractMesh:
    meshes = [x.sharding.mesh for x in types]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def result_types(signature: Signature, operands: Sequence[ShapedArray]) -> list[ShapedArray]:
    """The results' types, with their explicit sharding and varying axes."""
    mesh = _mesh(operands)
    return [
        operands[0].update(
            shape=x.shape, dtype=x.dtype, weak_type=False, sharding=NamedSharding(mesh, spec)
        )
        for x, spec in zip(signature.result_types, _Split(signature, mesh, operands).results)
    ]


def run_locally(local: Function, signature: Signature, *operands: jax.Array) -> Sequence[jax.Array]:
    """Runs `local` on each device's part. For use inside a lowering rule."""
    types = [jax.typeof(x) for x in operands]
    mesh = _mesh(types)
    free_axes = set(mesh.axis_names) - set(mesh.manual_axes)
    if mesh.manual_axes and not free_axes:
        return local(*operands)
    if mesh.explicit_axes or mesh.manual_axes:
        split = _Split(signature, mesh, types)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.shard_map(
                split.with_sums(local),
                in_specs=split.operands,
                out_specs=split.results,
                axis_names=free_axes,
                check_vma=False,
            )(*map(_reshard, operands, split.operands))

    def partition(
        mesh: Mesh, operands: Sequence[jax.ShapeDtypeStruct], _: object
    ) -> tuple[object, ...]:
        mesh, operands = submesh.with_named_shardings(mesh, operands)
        split = _Split(signature, mesh, operands)
        results, inputs = (
            tuple(NamedSharding(mesh, spec) for spec in specs)
            for specs in (split.results, split.operands)
        )
        return mesh, split.with_sums(local), results, inputs

    # XLA calls `partition` once it has chosen the split. On one device this is a plain call.
    function = custom_partitioning(lambda *arrays: tuple(local(*arrays)))
    function.def_partition(partition, decode_shardings=False, **_sharding_rule(signature, types))
    return function(*operands)


def _sharding_rule(signature: Signature, operands: Sequence[_Placed]) -> dict[str, object]:
    """Tells XLA's propagation which axes correspond."""
    shapes = [x.shape for x in (*operands, *signature.result_types)]
    labelled = list(zip((*signature.operands, *signature.results), shapes))
    whole: list[str] = []
    multiples: dict[str, int] = {}

    def factor(label: str | None, size: int) -> str:
        if label is None or size == 1:
            whole.append(f"whole{len(whole)}")
            return whole[-1]
        common = min(n for n in _sizes(label, labelled) if n > 1)
        if size == common:
            return label
        multiples[f"{label}_times{size // common}"] = size // common
        return f"({label} {label}_times{size // common})"

    terms = [" ".join(map(factor, labels, shape)) for labels, shape in labelled]
    rule = f"{', '.join(terms[: len(operands)])} -> {', '.join(terms[len(operands) :])}"
    return {"sharding_rule": rule, "need_replication_factors": tuple(whole), **multiples}


def run_on_xla(
    function: Function, types: Sequence[ShapedArray], *operands: jax.Array
) -> Sequence[jax.Array]:
    """Runs plain `jnp` code that knows nothing of explicit axes, giving results of `types`."""
    mesh = _mesh(types)
    if not mesh.explicit_axes:
        return function(*operands)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(
            lambda *arrays: list(function(*arrays)),
            axes=mesh.explicit_axes,
            out_sharding=[x.sharding.spec for x in types],
        )(*operands)


def _reshard(array: jax.Array, spec: PartitionSpec) -> jax.Array:
    mesh = jax.sharding.get_abstract_mesh()
    return jax.reshard(array, spec) if mesh.explicit_axes else array


def shard_like(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Gives `array` this explicit sharding, if there is one."""
    if not sharding.mesh.explicit_axes or jax.typeof(array).sharding == sharding:
        return array
    return jax.reshard(array, sharding)


def broadcast_like(array: jax.Array, aval: ShapedArray, axes: Sequence[int]) -> jax.Array:
    """To this type's shape and any explicit sharding. The array's own axes become `axes`."""
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return lax.broadcast_in_dim(array, aval.shape, tuple(axes), out_sharding=sharding)


def vary_together(*arrays: jax.Array) -> list[jax.Array]:
    """Under `shard_map`, makes every array vary over the axes that any of them varies over."""
    own = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    union = frozenset().union(*own)
    return [
        x if axes == union else lax.pcast(x, tuple(union - axes), to="varying")
        for x, axes in zip(arrays, own)
    ]
