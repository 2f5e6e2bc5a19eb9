"""Keeps what `jax.jit` gave a function when a rewrite wraps it: donation, and `lower`.

Both belong to the outermost `jit`. So the rewritten function gets a `jit` of its own, with the
static and the donated arguments of the original.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_CACHE = "_jaxplay_jits"


def like_jitted(
    original: jax.stages.Wrapped, rewritten: Callable[..., Any], rewrite: object
) -> Callable[..., Any]:
    # On the original, so that compiled code lives as long as it does, however often it is wrapped.
    cache: dict[object, tuple[Any, bool]] = vars(original).setdefault(_CACHE, {})

    def outer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bool]:
        key = rewrite, tuple(map(_has_arrays, args)), tuple(kwargs)
        if key not in cache:
            options = _options(original, args, kwargs)
            # It has no signature from which `jit` would infer further names or numbers.
            anonymous = functools.partial(lambda *args, **kwargs: rewritten(*args, **kwargs))
            donates = bool(options["donate_argnums"] or options["donate_argnames"])
            cache[key] = jax.jit(anonymous, **options), donates
        return cache[key]

    @functools.wraps(rewritten)
    def call(*args: Any, **kwargs: Any) -> Any:
        jitted, donates = outer(args, kwargs)
        return (jitted if donates else rewritten)(*args, **kwargs)

    def forward(method: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(outer(args, kwargs)[0], method)(*args, **kwargs)

    for method in ("lower", "trace", "eval_shape"):
        setattr(call, method, functools.partial(forward, method))
    return call


def _has_arrays(argument: object) -> bool:
    kinds = jax.Array | jax.ShapeDtypeStruct | np.ndarray
    return any(isinstance(leaf, kinds) for leaf in jax.tree.leaves(argument))


def _options(
    original: jax.stages.Wrapped, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """A trace lists the arguments that are not static, but not where they stood."""
    traced, traced_keywords = original.trace(*args, **kwargs).args_info
    numbers = list(range(len(args)))
    if len(traced) < len(args):  # Whatever has no array is static under a rewrite anyway.
        numbers = [i for i in numbers if _has_arrays(args[i])]
    left = iter(traced)
    donated = []
    for number in numbers:
        shapes = jax.tree.map(np.shape, args[number])
        info = next((x for x in left if jax.tree.map(lambda y: y.shape, x) == shapes), None)
        donated += [number] * _is_donated(info)
    return {
        "static_argnums": tuple(i for i in range(len(args)) if i not in numbers),
        "static_argnames": tuple(name for name in kwargs if name not in traced_keywords),
        "donate_argnums": tuple(donated),
        "donate_argnames": tuple(name for name, x in traced_keywords.items() if _is_donated(x)),
    }


def _is_donated(info: object) -> bool:
    return any(leaf.donated for leaf in jax.tree.leaves(info))
