"""Times several calls in turns, so that a GPU's drifting clock treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

# The first calls are slow, and would leave the first contender too few in each round.
_WARM_UP_ROUNDS = 3


class Timed(NamedTuple):
    run: Callable[[], Any]  # Queues the work, and returns what `wait` takes.
    wait: Callable[[Any], Any] = jax.block_until_ready

    def seconds(self, calls: int) -> float:
        start, last = time.perf_counter(), None
        for _ in range(calls):
            last = self.run()
        self.wait(last)
        return (time.perf_counter() - start) / calls


def median_seconds(
    contenders: Mapping[str, Timed], rounds: int, round_seconds: float
) -> dict[str, float]:
    """Each contender's seconds for one run.

    A GPU's clock stays low for a while after heavy work. So each round starts from another
    contender, and every other one goes backwards.
    """
    names, calls = list(contenders), dict.fromkeys(contenders, 1)
    for _ in range(_WARM_UP_ROUNDS):
        for name, contender in contenders.items():
            calls[name] = max(1, round(round_seconds / contender.seconds(calls[name])))
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in (names[(turn + i * (-1) ** turn) % len(names)] for i in range(len(names))):
            seconds[name].append(contenders[name].seconds(calls[name]))
    return {name: statistics.median(times) for name, times in seconds.items()}
