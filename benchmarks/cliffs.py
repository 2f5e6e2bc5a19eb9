"""Times convolutions on which speed might fall off: channels first, and past 2^31 elements."""

import argparse
import concurrent.futures
import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jaxplay
from benchmarks import conv
from benchmarks.cases import CASES, Conv
from benchmarks.contenders import Contender, from_jax
from benchmarks.measure import random_inputs, relative_error, time_interleaved
from jaxplay.backends import cuda

LAYOUT_CASES = ("resnet-3x3-128", "resnet-stem", "convnext-dw7", "wavenet-dilated")
LARGE = Conv("513x513", "dense", 64, (513, 513), 128, 128, (3, 3), stride=2, pad="valid")
_ROUNDS = 3


def layouts(case: Conv, mode: str) -> dict[str, Contender]:
    """The channels-first arrays are transposed beforehand, as a model would hold them."""
    last, train = random_inputs(case, mode), mode == "train"
    first = [
        [jnp.moveaxis(x, -1, 1), jnp.moveaxis(w, (-1, -2), (0, 1)), jnp.moveaxis(y, -1, 1)]
        for x, w, y in last
    ]
    options = {
        "window_strides": [case.stride] * len(case.size),
        "padding": case.padding,
        "rhs_dilation": [case.dilation] * len(case.size),
        "feature_group_count": case.groups,
    }
    contenders = {"jaxplay, channels last": from_jax(conv.jaxplay_conv(case), last, train)}
    for name, module in (("jaxplay", jaxplay), ("lax", jax.lax)):
        function = functools.partial(module.conv_general_dilated, **options)
        contenders[f"{name}, channels first"] = from_jax(function, first, train)
    return contenders


def time_layouts(contenders: dict[str, Contender]) -> dict[str, float]:
    ours, theirs = (contenders[f"{name}, channels first"].results() for name in ("jaxplay", "lax"))
    if not relative_error(ours, theirs) <= 0.02:
        raise RuntimeError("jaxplay and lax disagree on a channels-first convolution")
    calls = len(contenders["lax, channels first"].run())
    seconds = time_interleaved(contenders, _ROUNDS)
    return {name: round(1e6 * each / calls, 1) for name, each in seconds.items()}


def time_per_image(case: Conv, mode: str) -> dict[str, float]:
    """At the case's batch, and at one less."""
    contenders, images = {}, {}
    for batch in (case.batch - 1, case.batch):
        name, inputs = f"batch {batch}", random_inputs(dataclasses.replace(case, batch=batch), mode)
        contenders[name] = from_jax(conv.jaxplay_conv(case), inputs, mode == "train")
        images[name] = batch * len(inputs)
    # One call at a time, because each result takes gigabytes.
    for contender in contenders.values():
        contender.run = functools.partial(lambda run: jax.block_until_ready(run()), contender.run)
    seconds = time_interleaved(contenders, _ROUNDS)
    return {name: round(1e6 * each / images[name], 1) for name, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cliffs", description=__doc__)
    parser.add_argument("--output", type=Path, help="a file for the times, as JSON")
    options = parser.parse_args()
    if not cuda.is_available():
        parser.error("this needs a CUDA GPU, and jaxplay installed with its `cuda13` extra")

    run: dict[str, Any] = {"device": jax.devices()[0].device_kind, "cliffs": {}}

    def record(title: str, times: dict[str, float]) -> None:
        print(title, times, flush=True)
        run["cliffs"][title] = times
        if options.output:
            options.output.write_text(json.dumps(run, indent=1) + "\n")

    work = [(case, mode) for case in CASES if case.name in LAYOUT_CASES for mode in case.modes]
    with concurrent.futures.ThreadPoolExecutor(len(work)) as pool:
        prepared = list(pool.map(layouts, *zip(*work)))
    for case, mode in work:
        record(f"{case.name} {mode}", time_layouts(prepared.pop(0)))
    for mode in LARGE.modes:
        record(f"{LARGE.name} {mode}, per image", time_per_image(LARGE, mode))


if __name__ == "__main__":
    main()
