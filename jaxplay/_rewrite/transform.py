"""Turns a walker into a transformation of functions that take any arguments.

Arrays are traced, and all else is static, as in Equinox's `filter_jit`. What a function changes in
the Flax nnx objects among its arguments is written back to them.
"""

import dataclasses
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxplay._rewrite.jitted import like_jitted
from jaxplay._rewrite.walker import Value, Walker
from jaxplay._runtime.checks import to_device

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_ARRAYS = (jax.Array, jax.Ref, jax.ShapeDtypeStruct, np.ndarray, np.generic)
_JITTED: type[jax.stages.Wrapped] = type(jax.jit(abs))
_ARRAY, _NODE = "array", "node"


@dataclasses.dataclass(frozen=True)
class _Structure:
    """A pytree without its arrays. Leaves keep their types, because 1 == 1.0 == True."""

    tree: PyTreeDef
    leaves: tuple[tuple[str | type, object], ...]
    graph: object = None  # Of the nnx objects, whose state comes after the other arrays.

    def restore(
        self, arrays: Iterable[object], state: object = None
    ) -> tuple[Any, tuple[object, ...]]:
        nodes = () if self.graph is None else _nnx().merge(self.graph, state, copy=True)
        taken = {_ARRAY: iter(arrays), _NODE: iter(nodes)}
        leaves = (next(taken[kind]) if kind in taken else leaf for kind, leaf in self.leaves)
        return self.tree.unflatten(leaves), nodes


@jax.tree_util.register_static
class _Static:
    """What cannot be hashed may have changed since the last call, so it equals nothing else."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            self._hash: int | None = hash(value)
        except TypeError:
            self._hash = None

    def __hash__(self) -> int:
        return id(self) if self._hash is None else self._hash

    def __eq__(self, other: object) -> bool:
        hashed = isinstance(other, _Static) and None not in (self._hash, other._hash)
        return self is other or (hashed and self.value == getattr(other, "value", None))


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def _is_node(value: object) -> bool:
    nnx = _nnx()
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)


def _is_array(value: object) -> bool:
    return isinstance(value, _ARRAYS) and getattr(value.dtype, "kind", "") not in ("O", "U", "S")


class Arguments:
    """A pytree, split into its structure and its arrays."""

    def __init__(self, tree: object, with_nodes: bool = True) -> None:
        is_node = _is_node if with_nodes else lambda _: False
        leaves, structure = jax.tree.flatten(tree, is_leaf=is_node)
        self.arrays = [leaf for leaf in leaves if not is_node(leaf) and _is_array(leaf)]
        self.nodes = tuple(filter(is_node, leaves))
        self.state: object
        graph, self.state = _nnx().split(self.nodes) if self.nodes else (None, None)
        kinds = tuple(
            (_NODE, None) if is_node(x) else (_ARRAY, None) if _is_array(x) else (type(x), x)
            for x in leaves
        )
        self.structure = _Structure(structure, kinds, graph)


def separate(fn: Callable[..., object]) -> tuple[Callable[..., object], tuple[object, ...]]:
    """A plain function, and leading arguments that hold whatever arrays `fn` itself has."""
    if not callable(fn):
        raise TypeError(f"fn must be callable; got {type(fn).__name__}")
    if inspect.ismethod(fn):
        return fn.__func__, (fn.__self__,)
    if type(fn) is functools.partial:
        function, leading = separate(fn.func)
        return _call_partial, (function, (*leading, *fn.args), fn.keywords)
    if _is_node(fn) or not jax.tree_util.all_leaves([fn]) or not _is_weak_key(fn):
        return _call, (fn,)
    return fn, ()


def _call(function: Callable[..., Result], /, *args: object, **kwargs: object) -> Result:
    return function(*args, **kwargs)


def _call_partial(
    function: Callable[..., Result],
    first: Iterable[object],
    given: dict[str, object],
    /,
    *args: object,
    **kwargs: object,
) -> Result:
    return function(*first, *args, **{**given, **kwargs})


def _is_weak_key(value: object) -> bool:
    try:
        hash(weakref.ref(value))
    except TypeError:
        return False
    return True


def call_pure(
    function: Callable[..., object], structure: _Structure, arrays: Iterable[object], state: object
) -> object:
    """Gives the result's structure and arrays, and the nnx variables that changed."""
    (args, kwargs), nodes = structure.restore(arrays, state)
    before = {path: jax.tree.leaves(variable) for path, variable in _variables(nodes).items()}
    result = Arguments(function(*args, **kwargs), with_nodes=False)
    changed = {
        path: variable
        for path, variable in _variables(nodes).items()
        if list(map(id, jax.tree.leaves(variable))) != list(map(id, before.get(path, [])))
    }
    updates = _nnx().from_flat_state(changed) if changed else None
    return _Static(result.structure), result.arrays, updates


def _variables(nodes: tuple[object, ...]) -> dict[Hashable, object]:
    return dict(_nnx().to_flat_state(_nnx().state(nodes))) if nodes else {}


def _jitted(function: Callable[[], Any]) -> Callable[..., Any]:
    def walked(
        walker_type: Callable[..., Walker],
        settings: tuple[Hashable, ...],
        structure: _Static,
        *inputs: object,
    ) -> object:
        walker = walker_type(*settings)
        pure = functools.partial(call_pure, function(), structure.value)
        jaxpr, results = walker.trace(pure, *inputs)
        values = [Value(array) for array in jax.tree.leaves(inputs)]
        return results.unflatten(walker.run_as_declared(jaxpr, values))

    walked.__name__ = walked.__qualname__ = getattr(function(), "__name__", "function")
    return jax.jit(walked, static_argnums=(0, 1, 2))


# Compiled code lives as long as the user's function, however often that is wrapped.
_by_function: weakref.WeakKeyDictionary[object, Callable[..., Any]] = weakref.WeakKeyDictionary()


def transform(
    fn: Callable[Parameters, Result], walker_type: type[Walker], *settings: Hashable
) -> Callable[Parameters, Result]:
    """Runs `fn` under `jit`, through a `walker_type(*settings)`."""
    separate(fn)

    @functools.wraps(fn, updated=())
    def transformed(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        function, leading = separate(fn)
        arguments = Arguments(((*leading, *args), kwargs))
        if function not in _by_function:
            _by_function[function] = _jitted(weakref.ref(function))
        run, structure = _by_function[function], _Static(arguments.structure)
        inputs = to_device((arguments.arrays, arguments.state))
        result, arrays, changed = run(walker_type, settings, structure, *inputs)
        if changed is not None:
            _nnx().update(arguments.nodes, changed)
        return result.value.restore(arrays)[0]

    if isinstance(fn, _JITTED):
        return like_jitted(fn, transformed, (walker_type, settings))
    return transformed
