"""Times an operation on shapes that nobody tuned for, drawn from a seed. The worst come first."""

import argparse
import json
import math
import os
import random
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too.

import jax

from benchmarks import report
from benchmarks.cases import Attention, Case, Conv
from benchmarks.measure import OPERATIONS, measure
from jaxplay.backends import cuda

# Those that compile in seconds.
PEERS = {
    "attention": ["jax-xla", "jax-cudnn", "fa3", "torch-flash", "torch-cudnn", "torch-efficient"],
    "conv": ["lax.conv"],
}
AUTOMATIC = {"attention": "jaxplay", "conv": "jaxplay-auto"}

_SIZES = (16, 24, 32, 40, 48, 64, 64, 64, 72, 80, 96, 128, 128, 128, 160, 192, 256, 320, 384, 512)
_HEADS = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 64)
_CHANNELS = (16, 24, 32, 40, 48, 64, 80, 96, 128, 144, 192, 256, 320, 384, 512, 768, 1024, 2048)
_FLOORS = (4, 1000)  # Of the forward, in microseconds.


def _spread(generator: random.Random, least: int, most: int) -> int:
    """Evenly in the logarithm. Half of the draws are powers of two, as in real models."""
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


def table(rows: Sequence[report.Row]) -> Iterator[str]:
    yield "| Shape | Mode | jaxplay | Best peer | Speed-up |"
    yield "|---|---|---|---|---|"
    for row in rows:
        if report.speedup(row) is None:
            own = report.figures(row).get("jaxplay", row["results"]["jaxplay"])
            yield f"| {row['case']} | {row['mode']} | {own} | | |"
    ratios = []
    for row in report.counted(rows):
        times, peer = report.figures(row), report.best_peer(row)
        ratios.append(times[peer] / times["jaxplay"])
        cells = f"{times['jaxplay']:.0f} | {times[peer]:.0f} {peer} | {ratios[-1]:.2f}x"
        yield f"| {row['case']} | {row['mode']} | {cells} |"
    if ratios:
        mean = statistics.geometric_mean(ratios)
        yield f"\n{len(ratios)} calls: geometric mean {mean:.2f}x, worst {ratios[0]:.2f}x."


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drawn", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", type=int, default=40)
    parser.add_argument("--operation", choices=list(OPERATIONS), default="attention")
    names = [name for each in OPERATIONS.values() for name in each.IMPLEMENTATIONS]
    parser.add_argument("--peers", nargs="*", choices=names, metavar="PEER")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=8, help="cases to compile and hold at once")
    parser.add_argument("--output", type=Path, help="a JSON file for every time")
    options = parser.parse_args()
    if min(options.shapes, options.rounds, options.jobs) < 1:
        parser.error("--shapes, --rounds and --jobs must be at least 1")
    if not cuda.is_available():
        parser.error("this needs a CUDA GPU, and jaxplay installed with its `cuda13` extra")

    cases, own = draw(options.seed, options.shapes, options.operation), AUTOMATIC[options.operation]
    work = [(case, mode) for case in cases for mode in case.modes]
    peers = PEERS[options.operation] if options.peers is None else options.peers
    device, rows = jax.devices()[0].device_kind, []
    for row in measure(work, [own, *peers], options.rounds, options.jobs):
        row["results"] = {"jaxplay": row["results"].pop(own), **row["results"]}
        rows.append(row)
        print(f"[{len(rows)}/{len(work)}] {row['case']} {row['mode']}", file=sys.stderr)
        if options.output:
            run = {"seed": options.seed, "device": device, "rows": rows}
            options.output.write_text(json.dumps(run, indent=1) + "\n")
    print(f"{device}, seed {options.seed}. Microseconds per call.\n", *table(rows), sep="\n")
    return any("microseconds" not in row["results"]["jaxplay"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
