"""Traces a user's function of scalars, and splits off its arrays so that it can be static."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import partial_eval

from jaxplay._base.checks import Shaped, why_not_concrete
from jaxplay._codegen import build, derivative, nodes
from jaxplay._codegen.captures import Separated
from jaxplay._codegen.flatten import NotCompilableError, flatten
from jaxplay._codegen.indexing import Array
from jaxplay._codegen.nodes import Node, Stored
from jaxplay._codegen.source import TYPES
from jaxplay._jaxpr.jaxprs import Equation
from jaxplay._jaxpr.sharding_types import vary_together
from jaxplay._jaxpr.structure import ByStructure, by_structure
from jaxplay._jaxpr.walker import Value, Walker, bind, kind_of, nested_jaxprs

Made = TypeVar("Made")

_KINDS = {
    "b": ("a boolean", np.bool_),
    "i": ("an integer", np.integer),
    "f": ("a floating-point", jnp.floating),
}


@dataclasses.dataclass(frozen=True)
class ScalarFunction:
    """A traced function of scalars.

    Two that compute the same are equal, whatever their arrays hold.

    In the expressions, the inputs have the names of the arguments, and the arrays their numbers.
    """

    jaxpr: ClosedJaxpr = dataclasses.field(compare=False, repr=False)  # Arguments, then arrays.
    arguments: tuple[str, ...]
    arrays: tuple[Stored, ...]
    result: Node | None = None
    tangent: Node | None = None  # See derivative.py.
    # The reason why it has no expressions, and so cannot run in a kernel.
    why_not: str | None = None
    # A function without expressions cannot be compared. A unique object here makes it equal only
    # itself.
    identity: object = dataclasses.field(default=None, repr=False)

    def __call__(self, *values: Any, moves: jax.Array | None = None) -> jax.Array:
        """Runs the jaxpr. Where `moves` is false, not even a NaN reaches the gradients."""
        return Evaluator(moves).run_as_declared(self.jaxpr, list(map(Value, values)))[0]

    @property
    def result_type(self) -> np.dtype:
        return self.jaxpr.out_avals[0].dtype

    def reads(self, argument: str) -> bool:
        used = partial_eval.dce_jaxpr(self.jaxpr.jaxpr, [True])[1]
        return used[self.arguments.index(argument)]


def trace(
    name: str,
    function: object,
    arguments: Mapping[str, np.dtype],
    result_type: np.dtype,
    arrays: Sequence[Shaped] = (),
) -> tuple[ScalarFunction, list[Any]]:
    """Checks and traces the user's argument called `name`, and returns it with its arrays.

    Any `arrays` are passed to it after the scalars. Those that it captures follow them.
    """
    scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in arguments.values()]
    checked = functools.partial(_call, name, _callable(name, function, arguments, arrays))
    traced = jax.make_jaxpr(functools.partial(checked, result_type))(*scalars, *_types(arrays))
    if any(map(_has_effects, traced.jaxpr.eqns)):
        raise ValueError(f"{name} must have no side effects, such as printing or callbacks")
    separated = Separated(traced)
    all_arrays = [*arrays, *separated.captures()]
    jaxpr = jax.make_jaxpr(lambda *values: separated.call(values, Evaluator(None).bind))(
        *scalars, *_types(all_arrays)
    )
    return of_jaxpr(jaxpr, tuple(arguments)), all_arrays


def cached_for_each_mesh(make: Callable[..., Made]) -> Callable[..., Made]:
    """Caches a function that traces. A jaxpr's constants name the mesh that it was traced under."""
    cached = functools.lru_cache(maxsize=64)(lambda _, *arguments: make(*arguments))
    return functools.wraps(make)(lambda *x: cached(jax.sharding.get_abstract_mesh(), *x))


def of_jaxpr(jaxpr: ClosedJaxpr, arguments: tuple[str, ...]) -> ScalarFunction:
    """Wraps a jaxpr that an `Evaluator` wrote, whose inputs are `arguments` and then arrays."""
    try:
        if structure := by_structure(jaxpr):
            return dataclasses.replace(_remembered(structure, arguments), jaxpr=jaxpr)
        return _with_expressions(_plain(jaxpr, arguments))
    except NotCompilableError as reason:
        return dataclasses.replace(_plain(jaxpr, arguments), why_not=str(reason), identity=object())


@functools.lru_cache(maxsize=64)
def _remembered(structure: ByStructure, arguments: tuple[str, ...]) -> ScalarFunction:
    """An eager call traces its function each time, because what that captures may have changed.

    Finding the expressions takes longer than tracing, and need not be repeated.
    """
    return _with_expressions(_plain(structure.jaxpr, arguments))


def _plain(jaxpr: ClosedJaxpr, arguments: tuple[str, ...]) -> ScalarFunction:
    arrays = jaxpr.in_avals[len(arguments) :]
    stored = tuple(Stored(i, tuple(x.shape), x.dtype) for i, x in enumerate(arrays))
    return ScalarFunction(jaxpr, arguments, stored)


def _types(arrays: Sequence[Shaped]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]


def _has_effects(eqn: Any) -> bool:
    return any("NamedAxis" not in type(effect).__name__ for effect in eqn.effects)


def _callable(
    name: str, function: object, arguments: Mapping[str, np.dtype], arrays: Sequence[Shaped]
) -> Callable[..., Any]:
    wanted = f"{name} must be a function of ({', '.join(arguments)})"
    if not callable(function):
        raise TypeError(f"{wanted}; got {type(function).__name__}")
    try:
        inspect.signature(function).bind(*arguments, *arrays)
    except TypeError as mismatch:
        raise TypeError(f"{wanted}; {mismatch}") from None
    return function


def _call(name: str, function: Callable[..., Any], dtype: np.dtype, *values: Any) -> jax.Array:
    try:
        result = function(*values)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as failure:
        raise TypeError(
            f"{name} is traced, so it must use `jnp.where`, `&` and `|` in place of `if`, `and` "
            "and `or`, and index JAX arrays, not lists or NumPy's. The cause is above."
        ) from failure
    kind, family = _KINDS[dtype.kind if dtype.kind in "bi" else "f"]
    if not isinstance(result, jax.Array | np.ndarray | np.generic | float | int):
        raise TypeError(f"{name} must return {kind} scalar; got {type(result).__name__}")
    result = jnp.asarray(result)
    if result.shape:
        raise ValueError(f"{name} must return a scalar; got shape {result.shape}")
    if not jnp.issubdtype(result.dtype, family):
        raise TypeError(f"{name} must return {kind} scalar; got {result.dtype}")
    return result.astype(dtype)


def _with_expressions(function: ScalarFunction) -> ScalarFunction:
    for array in function.arrays:
        if symbolic := why_not_concrete(array):
            raise NotCompilableError(symbolic[0].cause)
        if str(array.dtype) not in TYPES or not 0 < math.prod(array.shape) < 2**31:
            raise NotCompilableError(
                f"it captures {array.dtype}{list(array.shape)}. Kernels read arrays of 1 to 2^31 "
                "booleans, integers, or floats of 16 bits or more."
            )
    types = function.jaxpr.in_avals
    scalars = map(nodes.named, function.arguments, (x.dtype for x in types))
    leaves: list[Node | Stored] = [*scalars, *function.arrays]
    result = flatten(function.jaxpr, list(map(_as_array, leaves)))
    moving = [i for i, each in enumerate(types) if nodes.is_float(each.dtype)]
    if not moving or not nodes.is_float(result.dtype):
        return dataclasses.replace(function, result=result)

    def tangent(primals: list[jax.Array], tangents: list[jax.Array]) -> jax.Array:
        def of_moving(*values: jax.Array) -> jax.Array:
            replaced = dict(zip(moving, values))
            return jaxpr_as_fun(function.jaxpr)(
                *(replaced.get(i, x) for i, x in enumerate(primals))
            )[0]

        return jax.jvp(of_moving, [primals[i] for i in moving], tangents)[1]

    try:
        jaxpr = jax.make_jaxpr(tangent)(_types(types), _types([types[i] for i in moving]))
    except NotImplementedError as failure:
        raise NotCompilableError(f"JAX cannot differentiate it: {failure}") from None
    leaves += [derivative.tangent_of(leaves[i]) for i in moving]
    moved = flatten(jaxpr, list(map(_as_array, leaves)))
    return dataclasses.replace(function, result=result, tangent=moved)


def _as_array(leaf: Node | Stored) -> Array:
    if isinstance(leaf, Node):
        return Array((), lambda _: leaf)
    return Array(leaf.shape, functools.partial(build.load, leaf))


class Evaluator(Walker):
    """Runs equations under another mesh than they were traced in."""

    def __init__(self, moves: jax.Array | None) -> None:
        super().__init__()
        self._moves, self._mesh = moves, jax.sharding.get_abstract_mesh()
        self._inner: Evaluator = self if moves is None else Evaluator(None)

    def holds(self, eqn: Equation) -> bool:
        return True

    def bind(self, eqn: Equation, *arrays: jax.Array) -> list[jax.Array]:
        return [value.array for value in self.equation(eqn, list(map(Value, arrays)), None)]

    def equation(self, eqn: Equation, inputs: list[Value], prepared: None) -> list[Value]:
        with jax.sharding.use_abstract_mesh(self._mesh):
            return self._without_shardings(eqn, inputs)

    def _without_shardings(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        name, arrays = kind_of(eqn), [value.array for value in inputs]
        if name in ("pvary", "reshard", "sharding_constraint"):
            return inputs
        if self._moves is not None:
            first = int(name in ("gather", "dynamic_slice"))  # Guarding a table would copy it.
            arrays[first:] = map(self._guarded, arrays[first:])
        arrays = vary_together(*arrays)
        if name in ("jit", "custom_jvp_call") and nested_jaxprs(eqn):
            return self._inner.enter(eqn, list(map(Value, arrays)), (None,) * len(eqn.outvars))
        changes: dict[str, object] = {
            x: None for x in ("sharding", "out_sharding") if x in eqn.params
        }
        if eqn.params.get("mode") == lax.GatherScatterMode.PROMISE_IN_BOUNDS and name == "gather":
            changes["mode"] = lax.GatherScatterMode.CLIP  # So that the gradient is clamped too.
        return list(map(Value, bind(eqn, *arrays, **changes)))

    def _guarded(self, array: jax.Array) -> jax.Array:
        is_scalar = isinstance(array, jax.Array) and array.size == 1
        if not is_scalar or not nodes.is_float(array.dtype):
            return array
        assert self._moves is not None
        return jnp.where(self._moves, array, lax.stop_gradient(array))
