"""Times each product of convolutions from real models, on jaxplay's kernels and on XLA.

Automatic choice is made per product, and this table shows how well its estimates choose.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

import jaxplay
from benchmarks.harness.contenders import Arrays, Contender
from benchmarks.harness.results import Row
from benchmarks.harness.timing import in_batches, require_close, time_interleaved
from benchmarks.peers import conv
from benchmarks.suites import Options
from benchmarks.workloads.cases import Conv, random_inputs

PRODUCTS = ("output", "input", "filter")
ROUTES = ("implicit_gemm", "direct", "fft", "jaxplay-auto")
_MICROSECONDS_PER_CALL = 300
_MAX_REPEATS = 16
_SECONDS_PER_ROUND = 0.01


def _square(
    name: str, batch: int, side: int, inputs: int, outputs: int, taps: int = 3, **options: Any
) -> Conv:
    return Conv(name, "models", batch, (side, side), inputs, outputs, (taps, taps), **options)


def _depthwise(name: str, batch: int, side: int, channels: int, taps: int, **options: Any) -> Conv:
    return _square(name, batch, side, channels, channels, taps, groups=channels, **options)


def _line(
    name: str, batch: int, length: int, inputs: int, outputs: int, taps: int, **options: Any
) -> Conv:
    return Conv(name, "models", batch, (length,), inputs, outputs, (taps,), **options)


MODELS = [
    _square("resnet-64-b1", 1, 56, 64, 64),
    _square("resnet-256-b1", 1, 14, 256, 256),
    _square("resnet-128-b32", 32, 28, 128, 128),
    _square("resnet-512-b8", 8, 7, 512, 512),
    _square("resnet-down-b64", 64, 28, 256, 256, stride=2),
    _square("resnet-expand-b64", 64, 56, 64, 256, 1),
    _square("resnet-shortcut-b64", 64, 56, 256, 512, 1, stride=2),
    _square("resnet-256-f32-b32", 32, 14, 256, 256, dtype="float32"),
    _square("resnet-stem-b1", 1, 224, 3, 64, 7, stride=2),
    _square("resnet-stem-f32-b32", 32, 224, 3, 64, 7, stride=2, dtype="float32"),
    _square("vgg-first-b16", 16, 224, 3, 64),
    _square("vgg-512-b32", 32, 28, 512, 512),
    _square("densenet-b64", 64, 28, 128, 32),
    _square("hrnet-48-b32", 32, 64, 48, 48),
    _square("cifar-16-b512", 512, 32, 16, 16),
    _square("mnist-f32-b128", 128, 28, 1, 32, dtype="float32"),
    _square("vit-patches-b64", 64, 224, 3, 768, 16, stride=16, pad="valid"),
    _square("convnext-stem-b64", 64, 224, 3, 96, 4, stride=4, pad="valid"),
    _square("convnext-down-b64", 64, 56, 96, 192, 2, stride=2, pad="valid"),
    _square("mobilenet-expand-b128", 128, 56, 24, 144, 1),
    _square("diffusion-640-b2", 2, 32, 640, 640),
    _square("vae-out-b4", 4, 256, 128, 3),
    _square("regnet-groups-b64", 64, 14, 896, 896, groups=8),
    _square("resnext-groups-4-b32", 32, 56, 128, 128, groups=32),
    _square("resnext-groups-16-b64", 64, 14, 512, 512, groups=32),
    _depthwise("mobilenet-dw-b1", 1, 28, 192, 3),
    _depthwise("mobilenet-dw-down-b64", 64, 112, 96, 3, stride=2),
    _depthwise("mobilenet-dw-7x7-b128", 128, 7, 960, 3),
    _depthwise("mobilenet-dw-f32-b32", 32, 56, 144, 3, dtype="float32"),
    _depthwise("efficientnet-dw5-b64", 64, 28, 240, 5),
    _depthwise("convnext-dw-b1", 1, 14, 384, 7),
    _depthwise("convnext-dw-b64", 64, 14, 384, 7),
    _depthwise("deeplab-dw-dilated-b8", 8, 65, 1024, 3, dilation=12),
    _depthwise("unireplk-dw13-b32", 32, 14, 512, 13),
    _depthwise("ssim-f32-b8", 8, 256, 3, 11, dtype="float32", pad="valid"),
    _line("mamba-b1", 1, 2048, 1536, 1536, 4, groups=1536, pad="causal"),
    _line("conformer-f32-b8", 8, 500, 256, 256, 31, groups=256, dtype="float32"),
    _line("wav2vec-first-b8", 8, 80000, 1, 512, 10, stride=5, pad="valid"),
    _line("wav2vec-b8", 8, 8000, 512, 512, 3, stride=2, pad="valid"),
    _line("wav2vec-position-b8", 8, 500, 768, 768, 128, groups=16),
    _line("hifigan-b16", 16, 2048, 128, 128, 11, dilation=3),
    _line("hifigan-32-b4", 4, 32768, 32, 32, 7),
    _line("sincnet-f32-b32", 32, 3200, 1, 80, 251, dtype="float32", pad="valid"),
    Conv("unet3d-64-b2", "models", 2, (32, 32, 32), 64, 64, (3, 3, 3), "float16"),
    Conv("unet3d-first-b2", "models", 2, (96, 96, 96), 1, 32, (3, 3, 3), "float16"),
    Conv("x3d-dw-b8", "models", 8, (16, 28, 28), 108, 108, (3, 3, 3), groups=108),
]


def _implementation(name: str, case: Conv) -> conv.Function | None:
    """The convolution on one back end, or None if that cannot run it or has no hope."""
    if name in conv.IMPLEMENTATIONS:
        return conv.IMPLEMENTATIONS[name](case)
    function = conv.jaxplay_conv(case, name)
    try:
        jax.eval_shape(function, *(jax.ShapeDtypeStruct(s, case.dtype) for s in case.shapes))
    except jaxplay.BackendUnavailableError:
        return None
    return None if name == "fft" and math.prod(case.taps) < 100 else function


def _product(function: conv.Function, product: str) -> Callable[..., jax.Array]:
    def run(x: jax.Array, w: jax.Array, cotangent: jax.Array) -> jax.Array:
        output, pull_back = jax.vjp(function, x, w)
        return (output, *pull_back(cotangent))[PRODUCTS.index(product)]

    return run


def _repeated(case: Conv, inputs: Sequence[Arrays]) -> list[Arrays]:
    """Repeats the inputs to hide Python's cost. XLA cannot tell that the arguments repeat."""
    repeats = min(_MAX_REPEATS, math.ceil(_MICROSECONDS_PER_CALL / case.floor("fwd")))
    return [inputs[i % len(inputs)] for i in range(repeats)]


def _contender(function: conv.Function, product: str, sets: Sequence[Arrays]) -> Contender:
    one = _product(function, product)
    compiled = jax.jit(lambda sets: [one(*arrays) for arrays in sets]).lower(sets).compile()
    return Contender(lambda: compiled(sets), lambda: compiled(sets)[:1], len(sets))


def _prepare(case: Conv) -> dict[str, dict[str, Contender]]:
    """Compiles and checks each product on each route, and on `lax`."""
    sets, prepared = _repeated(case, random_inputs(case, "fwd")), {}
    functions = {name: f for name in (*ROUTES, "lax.conv") if (f := _implementation(name, case))}
    for product in PRODUCTS:
        prepared[product] = {name: _contender(f, product, sets) for name, f in functions.items()}
        wanted = prepared[product]["lax.conv"].results()
        for name, contender in prepared[product].items():
            require_close(f"the {product} of {case.name} on {name}", contender.results(), wanted)
    return prepared


def cases(_: Options) -> dict[str, Conv]:
    return {case.name: case for case in MODELS}


def run(cases: Mapping[str, Conv], options: Options) -> Iterator[Row]:
    for name, prepared in zip(cases, in_batches(_prepare, cases.values(), options.jobs)):
        for product, each in prepared.items():
            yield Row(name, product, time_interleaved(each, options.rounds, _SECONDS_PER_ROUND))
