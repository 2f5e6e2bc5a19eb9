"""Times each model's first step, from its trace to its result, in a process of its own.

Every cache starts empty. A second run of jaxplay keeps only its cache of kernels.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

import jax

from benchmarks import steps

RUNS = {"stock": "stock", "cold": "jaxplay", "warm": "jaxplay"}  # Each with its variant.


def time_when_told(model: str, variant: str) -> None:
    """Draws the weights and starts the device, which are no part of a step, and then waits."""
    training = steps.Training(steps.EVERY_MODEL[model], variant)
    training.params, training.state, training.data = jax.block_until_ready(
        jax.device_put((training.params, training.state, training.data))
    )
    print(jax.devices()[0].device_kind, flush=True)
    input()
    start = time.perf_counter()
    training.compile().step().block_until_ready()
    print(round(time.perf_counter() - start, 1))


def time_model(model: str, kernels: str) -> tuple[str, dict[str, float]]:
    """The device and each run's seconds. The processes start together, and then take turns."""
    environment = {
        **os.environ,
        "JAXPLAY_CACHE_DIR": kernels,
        "CUDA_CACHE_DISABLE": "1",  # NVRTC and the driver have a cache of their own.
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    command = [sys.executable, "-m", "benchmarks.first_step", model, "--only"]
    processes = {
        name: Popen([*command, variant], env=environment, stdin=PIPE, stdout=PIPE, text=True)
        for name, variant in RUNS.items()
    }
    devices = [process.stdout.readline().strip() for process in processes.values()]
    seconds = {}
    for name, process in processes.items():
        answer, _ = process.communicate("\n")
        if process.returncode:
            raise RuntimeError(f"the {name} run of {model} failed")
        seconds[name] = float(answer)
    return devices[0], seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_step", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="those of benchmarks.steps")
    parser.add_argument("--output", type=Path, help="a file for the times, as JSON")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.models) - set(steps.EVERY_MODEL):
        parser.error(f"no model is called {', '.join(unknown)}")
    if options.only:
        time_when_told(options.models[0], options.only)
        return

    run: dict[str, Any] = {"cores": os.cpu_count(), "first_step": {}}
    for model in options.models or steps.EVERY_MODEL:
        with tempfile.TemporaryDirectory() as kernels:
            run["device"], run["first_step"][model] = time_model(model, kernels)
        print(model, run["first_step"][model], flush=True)
        if options.output:
            options.output.write_text(json.dumps(run, indent=1) + "\n")


if __name__ == "__main__":
    main()
