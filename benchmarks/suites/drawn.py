"""Automatic choice on shapes that nobody tuned for, which are drawn from a seed."""

import dataclasses
import math
import random
from collections.abc import Iterator, Mapping

from benchmarks.harness.results import Row
from benchmarks.harness.tuning import TUNED
from benchmarks.suites import Options, calls
from benchmarks.workloads.cases import Attention, Case, Conv

# The peers that compile in seconds.
PEERS = {
    "attention": ["jax-xla", "jax-cudnn", "fa3", "torch-flash", "torch-cudnn", "torch-efficient"],
    "conv": ["lax.conv"],
}
AUTOMATIC = {"attention": "jaxplay", "conv": "jaxplay-auto"}

_SIZES = (16, 24, 32, 40, 48, 64, 64, 64, 72, 80, 96, 128, 128, 128, 160, 192, 256, 320, 384, 512)
_HEADS = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 64)
_CHANNELS = (16, 24, 32, 40, 48, 64, 80, 96, 128, 144, 192, 256, 320, 384, 512, 768, 1024, 2048)
_FLOORS = (4, 1000)  # The range of the forward's floor, in microseconds.


def _spread(generator: random.Random, least: int, most: int) -> int:
    """Draws a size evenly in the logarithm. Half are powers of two, as in real models."""
    exponent = generator.uniform(math.log2(least), math.log2(most))
    return round(2 ** (round(exponent) if generator.random() < 0.5 else exponent))


def _draw_attention(generator: random.Random) -> Attention:
    batch, keys = _spread(generator, 1, 4096), _spread(generator, 8, 65536)
    queries = generator.choices([keys, _spread(generator, 8, 65536), 1], (6, 3, 1))[0]
    heads, size = generator.choice(_HEADS), generator.choice(_SIZES)
    key_heads = generator.choice([heads, generator.choice([n for n in _HEADS if heads % n == 0])])
    dtype = generator.choices(["bfloat16", "float16", "float32"], (5, 3, 2))[0]
    # Libraries disagree on where the diagonal of a mask that is not square lies.
    causal = queries == keys and generator.random() < 0.6
    has_window = causal and keys >= 256 and generator.random() < 0.3
    window = _spread(generator, 32, keys // 2) if has_window else None
    name = f"{batch} x {queries} x {keys}, {heads}/{key_heads} x {size}, {dtype}"
    name += f", window {window}" if window else ", causal" * causal
    return Attention(
        name, "drawn", batch, queries, keys, heads, key_heads, size, causal, dtype, window=window
    )


def _draw_conv(generator: random.Random) -> Conv:
    rank, inputs = generator.choices([1, 2, 3], (3, 6, 1))[0], generator.choice(_CHANNELS)
    kind = generator.choices(
        ["dense", "pointwise", "depthwise", "grouped", "stem"], (4, 2, 3, 1, 1)
    )[0]
    outputs = generator.choice([inputs, inputs, 2 * inputs, generator.choice(_CHANNELS)])
    taps = generator.choice({1: (2, 3, 4, 5, 7, 9), 2: (3, 3, 3, 5), 3: (3,)}[rank])
    stride, groups = generator.choice((1, 1, 1, 2)), 1
    if kind == "pointwise":
        taps = 1
    elif kind == "depthwise":
        outputs = groups = inputs
        taps = generator.choice({1: (3, 4, 15, 31), 2: (3, 3, 5, 7), 3: (3, 5)}[rank])
    elif kind == "grouped":
        outputs, groups = inputs, generator.choice([n for n in (2, 4, 8, 32) if inputs % n == 0])
    elif kind == "stem":
        inputs, outputs, taps = (
            generator.choice((1, 3, 4)),
            min(outputs, 128),
            generator.choice((3, 7)),
        )
    dilation = generator.choices([1, 2, 4], (8, 1, 1))[0] if stride == 1 < taps else 1
    size = (_spread(generator, *{1: (128, 65536), 2: (7, 512), 3: (8, 128)}[rank]),) * rank
    batch = _spread(generator, 1, 512)
    dtype = generator.choices(["bfloat16", "float16", "float32"], (5, 3, 2))[0]
    name = f"{batch} x {size[0]}^{rank}, {inputs} to {outputs}, {taps} taps, {dtype}"
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    name += "".join(f", {option} {value}" for option, value in options.items() if value > 1)
    return Conv(name, "drawn", batch, size, inputs, outputs, (taps,) * rank, dtype, **options)


def draw(seed: int, count: int, operation: str = "attention") -> list[Case]:
    generator, cases = random.Random(seed), []
    while len(cases) < count:
        case = (_draw_attention if operation == "attention" else _draw_conv)(generator)
        elements = sum(map(math.prod, case.shapes))
        if elements <= 2**28 and _FLOORS[0] <= case.floor("fwd") <= _FLOORS[1]:
            cases.append(case)
    return cases


def cases(options: Options) -> dict[str, Case]:
    drawn = (case for name in PEERS for case in draw(options.seed, options.shapes, name))
    return {f"{case.operation}/{case.name}": case for case in drawn}


def run(cases: Mapping[str, Case], options: Options) -> Iterator[Row]:
    for operation, own in AUTOMATIC.items():
        some = {path: case for path, case in cases.items() if case.operation == operation}
        peers = (*PEERS[operation], TUNED) if options.peers is None else options.peers
        for row in calls.run(some, dataclasses.replace(options, peers=peers, closest=False), own):
            for figures in (row.microseconds, row.scratch_megabytes, row.wrong, row.skipped):
                figures.update({"jaxplay": figures.pop(own)} if own in figures else {})
            yield row
