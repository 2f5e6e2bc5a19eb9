"""Checks and times the implementations of one case, interleaved."""

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import attention, conv
from benchmarks.cases import Case
from benchmarks.contenders import Arrays, Contender

OPERATIONS = {"attention": attention, "conv": conv}

# A call from Python costs about 50 us, so short work runs several times per call, on separate
# inputs. That also keeps it from living in the L2 cache.
_MICROSECONDS_PER_CALL = 250
_MAX_SETS = 8
_SECONDS_PER_ROUND = 0.04


def random_inputs(case: Case, mode: str) -> list[Arrays]:
    """Each set holds the operands, then a cotangent."""
    sets = min(_MAX_SETS, math.ceil(_MICROSECONDS_PER_CALL / case.floor(mode)))
    shapes = [*case.shapes, case.result_shape]
    return [
        [_normal(i * len(shapes) + j, shape, case.dtype) for j, shape in enumerate(shapes)]
        for i in range(sets)
    ]


def _normal(seed: int, shape: tuple[int, ...], dtype: str) -> jax.Array:
    # One flat generator per size compiles less often than one per shape.
    flat = jax.random.normal(jax.random.key(seed), (math.prod(shape),), np.float32)
    return flat.astype(dtype).reshape(shape)


@jax.jit
def relative_error(got: Arrays, wanted: Arrays) -> jax.Array:
    """The worst over the arrays. NaN if any holds one."""
    pairs = [
        (a.astype(np.float32).ravel(), b.astype(np.float32).ravel()) for a, b in zip(got, wanted)
    ]
    return jnp.max(jnp.stack([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in pairs]))


def _seconds(contender: Contender, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        last = contender.run()
    contender.wait(last)
    return (time.perf_counter() - start) / calls


def time_interleaved(contenders: Mapping[str, Contender], rounds: int) -> dict[str, float]:
    """Median seconds per `run`. Each round starts from another contender: a hot GPU slows down."""
    calls = {}
    for name, contender in contenders.items():
        _seconds(contender, 1)
        calls[name] = max(2, round(_SECONDS_PER_ROUND / _seconds(contender, 2)))
    names = list(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for i in range(len(names)):
            name = names[(turn + i) % len(names)]
            seconds[name].append(_seconds(contenders[name], calls[name]))
    return {name: statistics.median(times) for name, times in seconds.items()}


def measure(case: Case, mode: str, names: Sequence[str], rounds: int) -> dict[str, Any]:
    """An implementation that fails or is wrong gets a reason and no time."""
    operation, train = OPERATIONS[case.operation], mode == "train"
    inputs = random_inputs(case, mode)
    wanted, allowed = operation.expected(case, inputs[0], train)
    contenders, results = {}, {}
    for name in (name for name in operation.IMPLEMENTATIONS if name in names):
        try:
            contender = operation.contender(name, case, inputs, train)
            error = float(relative_error(operation.sample(case, contender.results()), wanted))
        except Exception as failure:  # Peers refuse a case with all sorts of exceptions.
            reason = " ".join(str(failure).split())[:160]
            results[name] = {"skipped": f"{type(failure).__name__}: {reason}"}
            continue
        if error <= allowed:
            contenders[name] = contender
            results[name] = {"error": error, "scratch_bytes": contender.scratch_bytes}
        else:
            results[name] = {"wrong": f"relative error {error:.3g}"}

    for name, seconds in time_interleaved(contenders, rounds).items():
        results[name]["microseconds"] = round(1e6 * seconds / len(inputs), 1)
    return {
        "operation": case.operation,
        "group": case.group,
        "case": case.name,
        "mode": mode,
        "floor_microseconds": round(case.floor(mode), 1),
        "results": results,
    }
