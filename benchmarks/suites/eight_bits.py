"""Times inference in the 8-bit math mode, quantising included, beside 16 bits.

"jaxplay-forced" takes 8 bits whatever the size. It shows whether the mode's estimates choose well.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxplay
from benchmarks.harness.contenders import Contender, from_jax
from benchmarks.harness.results import Row
from benchmarks.harness.timing import random_normal, relative_error, time_interleaved
from benchmarks.suites import Options, serving, steps
from benchmarks.workloads.convnets import CONVNETS
from benchmarks.workloads.models import Model, video_transformer
from jaxplay._dispatch import eight_bits

_MOST_ERROR = 0.06


class Case(NamedTuple):
    """A function, what makes its arguments, and whether it is stock JAX for `accelerate`."""

    function: Callable[..., jax.Array]
    arguments: Callable[[], Any]
    is_stock: bool = False


def call(
    function: Callable[..., jax.Array], *shapes: tuple[int, ...], is_stock: bool = False
) -> Case:
    def arguments() -> list[jax.Array]:
        return [random_normal(seed, shape, "bfloat16") for seed, shape in enumerate(shapes)]

    return Case(function, arguments, is_stock)


def _whole(model: steps.AnyModel) -> Case:
    loss = steps.loss_function(model, "stock")
    return Case(loss, lambda: jax.device_put((model.initialise(), model.data())), is_stock=True)


def _behind_norm(x: jax.Array, w: jax.Array) -> jax.Array:
    normalised = jax.nn.silu(jax.nn.standardize(x.astype(np.float32), (1, 2))).astype(x.dtype)
    layouts = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(normalised, w, (1, 1), "SAME", dimension_numbers=layouts)


def cases(_: Options) -> dict[str, Case]:
    listed = {}
    lengths = [(1, 16384, 64), (1, 16384, 128), (1, 16384, 256), (4, 4096, 128), (16, 1024, 128)]
    for batch, length, size in lengths:
        for suffix, is_causal in (("", False), ("-causal", True)):
            attend = functools.partial(jaxplay.dot_product_attention, is_causal=is_causal)
            shapes = [(batch, length, 16, size)] * 3
            listed[f"attention/{batch}x{length >> 10}k-d{size}{suffix}"] = call(attend, *shapes)
    prefill = serving.BATCHES["prefill-e4m3"]
    listed["attention/paged-e4m3"] = Case(prefill.attend, prefill.arrays)
    for side, width in ((1024, 128), (512, 256), (256, 512), (32, 512)):
        shapes = [(2, side, side, width), (3, 3, width, width)]
        listed[f"conv/{side}x{width}"] = call(functools.partial(jaxplay.conv, padding=1), *shapes)
        listed[f"conv/{side}x{width}-behind-norm"] = call(_behind_norm, *shapes, is_stock=True)
    for rows, width in ((32768, 2048), (32768, 4096), (8192, 8192), (1024, 4096)):
        shapes = [(rows, width), (width, width)]
        listed[f"matmul/{rows}x{width}"] = call(jnp.matmul, *shapes, is_stock=True)
    return listed | {
        "models/vae-decoder": _whole(CONVNETS["vae-decoder"]),
        "models/video-transformer": _whole(Model(video_transformer, (1, 32768, 1536))),
    }


def _compiled(case: Case, arguments: Any, format: str, is_forced: bool = False) -> Contender:
    jax.clear_caches()  # The patch is no part of a cache's key.
    patch = mock.patch.object(eight_bits, "repays", return_value=True)
    function = jaxplay.accelerate(case.function) if case.is_stock else case.function
    with jaxplay.math_mode("fast", format), patch if is_forced else contextlib.nullcontext():
        return from_jax(function, [[*arguments, None]], train=False)


def run(cases: Mapping[str, Case], options: Options) -> Iterator[Row]:
    for path, case in cases.items():
        arguments = case.arguments()
        contenders = {
            "jaxplay": _compiled(case, arguments, "8bit"),
            "jaxplay-forced": _compiled(case, arguments, "8bit", is_forced=True),
            "jaxplay-16bit": _compiled(case, arguments, "bfloat16"),
        }
        if case.is_stock:
            contenders["stock"] = from_jax(case.function, [[*arguments, None]], train=False)
        wanted = contenders["jaxplay-16bit"].results()
        errors = {
            name: float(f"{relative_error(each.results(), wanted):.2g}")
            for name, each in contenders.items()
        }
        if not all(each <= _MOST_ERROR for each in errors.values()):
            raise RuntimeError(f"the variants of {path} differ from 16 bits by {errors}")
        # The formats draw different power, and the clock takes this long to follow.
        times = time_interleaved(contenders, options.rounds, round_seconds=0.15)
        yield Row(path, "fwd", times, errors=errors)
