"""A window on a grid, and the mask mods that are known to lie within one."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxplay._ops.attention.mods.mod_arguments import MaskMod


class GridWindow(NamedTuple):
    """A box of `widths` around each query of a row-major grid. At an edge it moves inwards."""

    sizes: tuple[int, ...]
    widths: tuple[int, ...]
    is_whole_mask: bool = True  # Otherwise the mask hides more.

    def coordinates(self, position: jax.Array) -> list[jax.Array]:
        return [position // math.prod(self.sizes[i + 1 :]) % n for i, n in enumerate(self.sizes)]

    def _bounds(self, query: Sequence[jax.Array]) -> list[tuple[jax.Array, jax.Array]]:
        """Along each axis, the first key in the query's window and the end of its keys."""
        firsts = (
            jnp.clip(own - width // 2, 0, max(size - width, 0))
            for size, width, own in zip(self.sizes, self.widths, query)
        )
        return [(x, x + min(*both)) for x, *both in zip(firsts, self.sizes, self.widths)]

    def distance(self, query: Sequence[jax.Array], key: Sequence[jax.Array]) -> jax.Array:
        """How far the key lies outside the query's window, summed over the axes."""
        beyond = (
            jnp.maximum(jnp.maximum(first - own, own + 1 - end), 0)
            for (first, end), own in zip(self._bounds(query), key)
        )
        return functools.reduce(operator.add, beyond)

    def holds(self, query: Sequence[jax.Array], key: Sequence[jax.Array]) -> jax.Array:
        """Whether the query's window holds the key. Both are given by their coordinates."""
        inside = ((first <= x) & (x < end) for (first, end), x in zip(self._bounds(query), key))
        return functools.reduce(operator.and_, inside)

    def mask_mod(
        self, batch: jax.Array, head: jax.Array, query: jax.Array, key: jax.Array
    ) -> jax.Array:
        return self.holds(self.coordinates(query), self.coordinates(key))


@dataclasses.dataclass(frozen=True)
class WithinWindow:
    """A mask mod that shows nothing outside the window."""

    window: GridWindow
    function: MaskMod

    def __call__(
        self, batch: jax.Array, head: jax.Array, query: jax.Array, key: jax.Array
    ) -> jax.typing.ArrayLike:
        return self.function(batch, head, query, key)


def window_of(mask_mod: object) -> GridWindow | None:
    return mask_mod.window if isinstance(mask_mod, WithinWindow) else None
