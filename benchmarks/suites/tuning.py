"""Times `jaxplay.tune` on each model's step, and the step before and after it."""

import time
from collections.abc import Iterator, Mapping

import jax

from benchmarks.harness.contenders import Contender
from benchmarks.harness.results import Row
from benchmarks.harness.timing import time_interleaved
from benchmarks.harness.tuning import own_measurements
from benchmarks.suites import Options, steps


def cases(_: Options) -> dict[str, steps.AnyModel]:
    return steps.EVERY_MODEL


def run(cases: Mapping[str, steps.AnyModel], options: Options) -> Iterator[Row]:
    for name, model in cases.items():
        mode, runs = "train" if model.trains else "fwd", {}
        before, after = (steps.Training(model, "jaxplay") for _ in range(2))
        with own_measurements() as tune:
            for which in ("first run", "second run"):
                start = time.perf_counter()
                tune(after.jitted, after.params, after.state, after.data)
                runs[which] = round(1e6 * (time.perf_counter() - start))
            after.compile()
        before.compile()
        for each in (before, after):
            each.data = jax.device_put(each.data)
        contenders = {"untuned step": Contender(before.step), "tuned step": Contender(after.step)}
        times = time_interleaved(contenders, options.rounds, round_seconds=0.2)
        yield Row(name, mode, runs | times)
