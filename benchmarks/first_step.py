"""Times each model's first step, from its trace to its result, in a process of its own.

Every cache starts empty. A second run of jaxplay keeps only its cache of kernels.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax

from benchmarks import steps

RUNS = {"stock": "stock", "cold": "jaxplay", "warm": "jaxplay"}  # Each with its variant.


def first_step_seconds(model: str, variant: str) -> float:
    jax.devices()  # Starting the device is no part of a step.
    training = steps.Training(steps.EVERY_MODEL[model], variant)
    training.params, training.state, training.data = jax.block_until_ready(
        jax.device_put((training.params, training.state, training.data))
    )
    start = time.perf_counter()
    training.step().block_until_ready()
    return training.compile_seconds + time.perf_counter() - start


def in_new_process(model: str, variant: str, kernels: str) -> dict[str, Any]:
    environment = {
        **os.environ,
        "JAXPLAY_CACHE_DIR": kernels,
        "CUDA_CACHE_DISABLE": "1",  # NVRTC and the driver have a cache of their own.
        "JAX_ENABLE_COMPILATION_CACHE": "false",
    }
    command = [sys.executable, "-m", "benchmarks.first_step", model, "--only", variant]
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_step", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="those of benchmarks.steps")
    parser.add_argument("--output", type=Path, help="a file for the times, as JSON")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.models) - set(steps.EVERY_MODEL):
        parser.error(f"no model is called {', '.join(unknown)}")
    if options.only:
        seconds = round(first_step_seconds(options.models[0], options.only), 1)
        print(json.dumps({"device": jax.devices()[0].device_kind, "seconds": seconds}))
        return

    run: dict[str, Any] = {"cores": os.cpu_count(), "first_step": {}}
    for model in options.models or steps.EVERY_MODEL:
        with tempfile.TemporaryDirectory() as kernels:
            results = {name: in_new_process(model, each, kernels) for name, each in RUNS.items()}
        run["device"] = results["stock"]["device"]
        run["first_step"][model] = {name: each["seconds"] for name, each in results.items()}
        print(model, run["first_step"][model], flush=True)
        if options.output:
            options.output.write_text(json.dumps(run, indent=1) + "\n")


if __name__ == "__main__":
    main()
