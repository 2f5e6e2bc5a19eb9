"""Checks and times the implementations of one case, interleaved."""

import concurrent.futures
import contextlib
import functools
import math
import statistics
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import attention, conv
from benchmarks.cases import PROGRAMMABLE, Case
from benchmarks.contenders import Arrays, Contender
from benchmarks.rivals import is_close_rival

OPERATIONS = {"attention": attention, "conv": conv}

# A call from Python costs about 50 us, so short work runs several times per call, on separate
# inputs. That also keeps it from living in the L2 cache.
_MICROSECONDS_PER_CALL = 250
_MAX_SETS = 8
# The first calls are slow, and would leave the first contender too few in each round.
_WARM_UP_ROUNDS = 3
_ONE_REFERENCE_AT_A_TIME = threading.Lock()  # Each may take gigabytes of scratch.


def random_inputs(case: Case, mode: str) -> list[Arrays]:
    """Each set holds the operands, then a cotangent."""
    sets = min(_MAX_SETS, math.ceil(_MICROSECONDS_PER_CALL / case.floor(mode)))
    types = [(shape, case.dtype) for shape in (*case.shapes, case.result_shape)]
    if case.group == PROGRAMMABLE:
        sets = 1  # Several calls would share the work of building their mask.
        types = [(shape, "float32" if len(shape) == 2 else dtype) for shape, dtype in types]
    return [
        [random_normal(i * len(types) + j, *each) for j, each in enumerate(types)]
        for i in range(sets)
    ]


@functools.partial(jax.jit, static_argnums=(1, 2))
def random_normal(seed: int, shape: tuple[int, ...], dtype: str) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, np.float32).astype(dtype)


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


def time_interleaved(
    contenders: Mapping[str, Contender], rounds: int, round_seconds: float = 0.04
) -> dict[str, float]:
    """Median seconds per `run`. Each round starts from another contender: a hot GPU slows down."""
    calls = dict.fromkeys(contenders, 1)
    for _ in range(_WARM_UP_ROUNDS):
        for name, contender in contenders.items():
            calls[name] = max(2, round(round_seconds / _seconds(contender, calls[name])))
    names = list(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for i in range(len(names)):
            name = names[(turn + i) % len(names)]
            seconds[name].append(_seconds(contenders[name], calls[name]))
    return {name: statistics.median(times) for name, times in seconds.items()}


class Trial:
    """One case in one mode. An implementation that fails or is wrong gets a reason and no time."""

    def __init__(self, case: Case, mode: str) -> None:
        self.case, self.mode, self.operation = case, mode, OPERATIONS[case.operation]
        self.inputs = random_inputs(case, mode)
        expected, self.allowed = self.operation.expected(case, self.inputs[0], mode == "train")
        with _ONE_REFERENCE_AT_A_TIME:
            self._wanted = jax.block_until_ready(expected.results())
        self._judge = jax.jit(lambda a, b: relative_error(self.operation.sample(case, a), b))
        self.contenders: dict[str, Contender] = {}
        self.results: dict[str, dict[str, Any]] = {}

    @contextlib.contextmanager
    def _skipping(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as failure:  # Peers refuse a case with all sorts of exceptions.
            reason = " ".join(str(failure).split())[:160]
            self.results[name] = {"skipped": f"{type(failure).__name__}: {reason}"}

    def compile(self, name: str) -> None:
        if name in self.operation.IMPLEMENTATIONS:
            self.results[name], train = {}, self.mode == "train"
            with self._skipping(name):
                self.contenders[name] = self.operation.contender(
                    name, self.case, self.inputs, train
                )

    def error(self, name: str) -> float:
        return float(self._judge(self.contenders[name].results(), self._wanted))

    def _right_ones(self) -> dict[str, Contender]:
        right = {}
        for name, contender in self.contenders.items():
            with self._skipping(name):
                error = self.error(name)
                self.results[name] = {"wrong": f"relative error {error:.3g}"}
                if error <= self.allowed:
                    self.results[name] = {"error": error, "scratch_bytes": contender.scratch_bytes}
                    right[name] = contender
        return right

    def check_and_time(self, rounds: int) -> dict[str, Any]:
        for name, seconds in time_interleaved(self._right_ones(), rounds).items():
            self.results[name]["microseconds"] = round(1e6 * seconds / len(self.inputs), 1)
        return {
            "operation": self.case.operation,
            "group": self.case.group,
            "case": self.case.name,
            "mode": self.mode,
            "floor_microseconds": round(self.case.floor(self.mode), 1),
            "results": self.results,
        }


def measure(
    work: Sequence[tuple[Case, str]],
    names: Sequence[str],
    rounds: int,
    at_once: int,
    closest: bool = False,
) -> Iterator[dict[str, Any]]:
    """Compiling takes most of a run, so `at_once` trials compile together. Each runs alone.

    With `closest`, a peer runs only on the cases where it is among the fastest.
    """
    # XLA's autotuners take turns at the GPU. Those of other libraries do not.
    serial = [name for name in names if name.startswith(("torch", "tokamax"))]

    def compile_some(trial: Trial, some: Sequence[str]) -> None:
        for name in some:
            if not closest or is_close_rival(name, trial.case, trial.mode):
                trial.compile(name)

    def prepare(case_and_mode: tuple[Case, str]) -> Trial:
        trial = Trial(*case_and_mode)
        compile_some(trial, [name for name in names if name not in serial])
        with contextlib.suppress(Exception):  # The real check records any failure.
            trial.error(names[0])  # Compiles the check while other threads work.
        return trial

    for first in range(0, len(work), at_once):
        with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
            trials = list(pool.map(prepare, work[first : first + at_once]))
        while trials:
            compile_some(trials[0], serial)
            yield trials.pop(0).check_and_time(rounds)
