"""Times each product of convolutions from real models, on jaxplay's kernels and on XLA.

Automatic choice is made per product, and its rules come from this table.
"""

import argparse
import concurrent.futures
import functools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from benchmarks import conv
from benchmarks.cases import CASES, Conv
from benchmarks.contenders import Arrays, Contender
from benchmarks.measure import random_inputs, relative_error, time_interleaved
from jaxplay.backends import cuda

PRODUCTS = ("output", "input", "filter")
_MICROSECONDS_PER_CALL = 300
_MAX_REPEATS = 16
_CASES_AT_ONCE = 14
_SECONDS_PER_ROUND = 0.01


def _square(
    name: str, batch: int, side: int, inputs: int, outputs: int, taps: int = 3, **options: Any
) -> Conv:
    return Conv(name, "models", batch, (side, side), inputs, outputs, (taps, taps), **options)


MODELS = [
    _square("resnet-64-b1", 1, 56, 64, 64),
    _square("resnet-64-b32", 32, 56, 64, 64),
    _square("resnet-128-b8", 8, 28, 128, 128),
    _square("resnet-256-b1", 1, 14, 256, 256),
    _square("resnet-256-b64", 64, 14, 256, 256),
    _square("resnet-512-b8", 8, 7, 512, 512),
    _square("resnet-512-b256", 256, 7, 512, 512),
    _square("resnet-down-256-b64", 64, 28, 256, 256, stride=2),
    _square("resnet-expand-b64", 64, 56, 64, 256, 1),
    _square("resnet-reduce-b64", 64, 14, 1024, 256, 1),
    _square("resnet-shortcut-b64", 64, 56, 256, 512, 1, stride=2),
    _square("vgg-64-b16", 16, 224, 64, 64),
    _square("vgg-512-b32", 32, 28, 512, 512),
    _square("alexnet-5x5-b128", 128, 27, 96, 256, 5),
    _square("densenet-b64", 64, 28, 128, 32),
    _square("mobilenet-expand-b128", 128, 56, 24, 144, 1),
    _square("hrnet-48-b32", 32, 64, 48, 48),
    _square("cifar-16-b512", 512, 32, 16, 16),
    _square("convnext-down-b64", 64, 56, 96, 192, 2, stride=2, pad="valid"),
    _square("deeplab-dilated-b8", 8, 65, 512, 256, dilation=6),
    _square("diffusion-640-b2", 2, 32, 640, 640),
    _square("diffusion-1280-b16", 16, 16, 1280, 1280),
    _square("vae-128-b2", 2, 512, 128, 128),
    _square("vae-out-b4", 4, 256, 128, 3),
    _square("regnet-grouped-b64", 64, 14, 896, 896, groups=8),
    _square("resnext-grouped-b64", 64, 14, 512, 512, groups=32),
    Conv("wav2vec-b16", "models", 16, (16000,), 512, 512, (3,), stride=2, pad="valid"),
    Conv("hifigan-b16", "models", 16, (2048,), 128, 128, (11,), dilation=3),
    Conv("byte-model-b32", "models", 32, (512,), 384, 768, (4,), pad="causal"),
    Conv("unet3d-64-b2", "models", 2, (48, 48, 48), 64, 64, (3, 3, 3), "float16"),
    Conv("r2plus1d-b8", "models", 8, (16, 28, 28), 288, 128, (3, 1, 1), "float16"),
]


def _product(function: conv.Function, product: str) -> Callable[..., jax.Array]:
    def run(x: jax.Array, w: jax.Array, cotangent: jax.Array) -> jax.Array:
        output, pull_back = jax.vjp(function, x, w)
        return (output, *pull_back(cotangent))[PRODUCTS.index(product)]

    return run


def _repeated(case: Conv, inputs: Sequence[Arrays]) -> list[Arrays]:
    """Enough calls to hide Python's cost. XLA cannot tell that the arguments repeat."""
    repeats = min(_MAX_REPEATS, math.ceil(_MICROSECONDS_PER_CALL / case.floor("fwd")))
    return [inputs[i % len(inputs)] for i in range(repeats)]


def _contender(name: str, case: Conv, product: str, sets: Sequence[Arrays]) -> Contender:
    one = _product(conv.IMPLEMENTATIONS[name](case), product)
    compiled = jax.jit(lambda sets: [one(*arrays) for arrays in sets]).lower(sets).compile()
    return Contender(lambda: compiled(sets), jax.block_until_ready, lambda: compiled(sets)[:1])


Prepared = dict[str, dict[str, Contender]]


def prepare(case: Conv, names: Sequence[str]) -> tuple[Prepared, int]:
    """Contenders by product and implementation, and the calls that each run makes."""
    sets = _repeated(case, random_inputs(case, "fwd"))
    return {p: {name: _contender(name, case, p, sets) for name in names} for p in PRODUCTS}, len(
        sets
    )


def measure_products(
    cases: Sequence[Conv], names: Sequence[str], rounds: int
) -> Iterator[tuple[Conv, dict[str, dict[str, float]]]]:
    """Microseconds, by product and implementation."""
    for first in range(0, len(cases), _CASES_AT_ONCE):
        batch = cases[first : first + _CASES_AT_ONCE]
        with concurrent.futures.ThreadPoolExecutor(len(batch)) as pool:
            ready = list(pool.map(functools.partial(prepare, names=names), batch))
        for case, (prepared, calls) in zip(batch, ready):
            times = {}
            for product, contenders in prepared.items():
                wanted = contenders["lax.conv"].results()
                for name, contender in contenders.items():
                    if not relative_error(contender.results(), wanted) <= 0.02:
                        raise RuntimeError(f"{name} is wrong on the {product} of {case.name}")
                seconds = time_interleaved(contenders, rounds, _SECONDS_PER_ROUND)
                times[product] = {name: round(1e6 * s / calls, 1) for name, s in seconds.items()}
            yield case, times


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.products", description=__doc__)
    parser.add_argument("--automatic", action="store_true", help="time automatic choice too")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, help="a file for the times, as JSON")
    options = parser.parse_args()
    if not cuda.is_flash_attention_available():
        parser.error("this needs a Hopper GPU, and jaxplay installed with its `cuda13` extra")

    names = ["jaxplay", *["jaxplay-auto"] * options.automatic, "lax.conv"]
    dense = [c for c in CASES if isinstance(c, Conv) and c.group == "dense"]
    run: dict[str, Any] = {"device": jax.devices()[0].device_kind, "microseconds": {}}
    print(f"{run['device']}. Microseconds: {' / '.join(names)}")
    print(f"{'':24}" + "".join(f"{product:>24}" for product in PRODUCTS))
    cases = [case for case in MODELS + dense if case.dtype != "float32"]
    for case, times in measure_products(cases, names, options.rounds):
        run["microseconds"][case.name] = times
        cells = (" / ".join(map(str, times[product].values())) for product in PRODUCTS)
        print(f"{case.name:24}" + "".join(f"{cell:>24}" for cell in cells), flush=True)
        if options.output:
            options.output.write_text(json.dumps(run, indent=1) + "\n")


if __name__ == "__main__":
    main()
