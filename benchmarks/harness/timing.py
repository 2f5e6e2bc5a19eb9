"""Random operands, the check of a result, and the timer."""

import concurrent.futures
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.contenders import Arrays, Contender
from jaxplay._tools.timer import Timed, median_seconds

Work, Prepared = TypeVar("Work"), TypeVar("Prepared")

TOLERANCE = 0.02  # The relative error allowed between two 16-bit results.


@functools.partial(jax.jit, static_argnums=(1, 2))
def random_normal(seed: int, shape: tuple[int, ...], dtype: str) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, np.float32).astype(dtype)


@jax.jit
def relative_error(got: Arrays, wanted: Arrays) -> jax.Array:
    """The largest relative error among the arrays, or NaN if any holds one."""
    pairs = [
        (a.astype(np.float32).ravel(), b.astype(np.float32).ravel()) for a, b in zip(got, wanted)
    ]
    return jnp.max(jnp.stack([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in pairs]))


def require_close(name: str, got: Arrays, wanted: Arrays) -> None:
    if not (error := relative_error(got, wanted)) <= TOLERANCE:
        raise RuntimeError(f"{name} has a relative error of {error}")


def at_once(prepare: Callable[[Work], Prepared], work: Sequence[Work]) -> list[Prepared]:
    with concurrent.futures.ThreadPoolExecutor(len(work)) as pool:
        return list(pool.map(prepare, work))


def in_batches(
    prepare: Callable[[Work], Prepared],
    work: Iterable[Work],
    jobs: int,
    finish: Callable[[Sequence[Prepared]], None] = lambda _: None,
) -> Iterator[Prepared]:
    """Prepares `jobs` items at once, since compiling takes most of a run.

    `finish` then gets the whole batch. Nothing compiles while the caller times an item.
    """
    rest = iter(work)
    while batch := list(islice(rest, jobs)):
        finish(prepared := at_once(prepare, batch))
        while prepared:
            yield prepared.pop(0)


def time_interleaved(
    contenders: Mapping[str, Contender], rounds: int, round_seconds: float = 0.04
) -> dict[str, float]:
    """Each contender's microseconds for one call."""
    timed = {name: Timed(each.run, each.wait) for name, each in contenders.items()}
    seconds = median_seconds(timed, rounds, round_seconds)
    return {name: round(1e6 * seconds[name] / each.calls, 1) for name, each in contenders.items()}
