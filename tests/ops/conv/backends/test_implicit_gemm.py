"""Random geometry on each tile shape that the cost model can pick."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxplay
from jaxplay._cuda import device
from jaxplay._ops.conv.backends.implicit_gemm import filter_tiles, tiles
from tests.ops.conv.oracle import check_contract, check_epilogue
from tests.support.helpers import (
    assert_close,
    normal,
    recording,
    shaped,
    training,
    with_multiprocessors,
)

pytestmark = pytest.mark.kernel

# (spatial axes, shape of the forward's and the input gradient's tiles, of the filter gradient's)
VARIANTS = [
    (1 + i % 3, tiles.GEMM_SHAPES[i % len(tiles.GEMM_SHAPES)], shape)
    for i, shape in enumerate(filter_tiles.FILTER_SHAPES)
]


@contextlib.contextmanager
def only_tiles(gemm, filter):
    with (
        mock.patch.object(tiles, "GEMM_SHAPES", [gemm]),
        mock.patch.object(filter_tiles, "FILTER_SHAPES", [filter]),
    ):
        yield


@pytest.fixture(autouse=True)
def _no_plans_with_other_tiles():
    jax.clear_caches()


@st.composite
def geometries(draw, rank):
    longest = {1: 300, 2: 18, 3: 7}[rank]
    channels = st.sampled_from([8, 56, 64, 72, 128, 136, 200, 264, 328]) | st.integers(1, 40)
    inputs, outputs = draw(channels), draw(channels)

    def per_axis(strategy):
        return [draw(strategy) for _ in range(rank)]

    taps, dilation = per_axis(st.integers(1, 3)), per_axis(st.sampled_from([1, 1, 2, 3]))
    padding = per_axis(st.tuples(st.integers(-1, 3), st.integers(-1, 3)))
    sizes = [
        max(draw(st.integers(1, longest)), (t - 1) * d + 1 - sum(pad))
        for t, d, pad in zip(taps, dilation, padding)
    ]
    stride = per_axis(st.integers(1, 3)) if draw(st.booleans()) else 1
    shapes = (draw(st.integers(1, 3)), *sizes, inputs), (*taps, inputs, outputs)
    return shapes, {"stride": stride, "dilation": dilation, "padding": padding}


@pytest.mark.half_slow
@pytest.mark.parametrize(("rank", "gemm", "filter"), VARIANTS, ids=str)
@settings(max_examples=8)
@given(data=st.data())
def test_random_geometry(rank, gemm, filter, data):
    shapes, geometry = data.draw(geometries(rank))
    with only_tiles(gemm, filter):
        check_contract("implicit_gemm", *shapes, jnp.bfloat16, **geometry)


@pytest.mark.half_slow
@pytest.mark.sanitize
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("rank", "gemm", "filter"), VARIANTS[:3], ids=str)
def test_ragged_tiles(rank, gemm, filter, stride):
    x = (3, *{1: (301,), 2: (17, 19), 3: (5, 7, 9)}[rank], 136)
    w, padding = (*[3] * rank, 136, 72), [(1, 2)] * rank
    with only_tiles(gemm, filter):
        check_contract("implicit_gemm", x, w, jnp.bfloat16, stride=stride, padding=padding)


@pytest.mark.slow
def test_more_tiles_than_multiprocessors():
    x, w = (40, 33, 33, 64), (2, 2, 64, 128)
    check_contract("implicit_gemm", x, w, np.float16, padding=[(1, 0), (0, 1)])


@pytest.mark.parametrize(
    ("dtype", "w", "geometry"),
    [
        pytest.param(jnp.bfloat16, (3, 72, 136), {}, marks=pytest.mark.sanitize),
        (jnp.bfloat16, (3, 64, 128), {"groups": 2, "stride": 2}),
        (np.float32, (2, 40, 72), {"bias": True}),
    ],
    ids=["ragged", "groups", "float32"],
)
def test_a_filter_that_stays_in_shared_memory(dtype, w, geometry):
    groups, stride = geometry.get("groups", 1), geometry.get("stride", 1)
    x = (device.current_device().multiprocessors + 1, 401 * stride, w[1] * groups)
    with (
        only_tiles(tiles.GemmShape(1, 64), filter_tiles.FILTER_SHAPES[-1]),
        mock.patch.object(tiles, "_HELD_SHARE", 0),
    ):
        convolve = functools.partial(
            jaxplay.conv, stride=stride, groups=groups, implementation="implicit_gemm"
        )
        with recording() as kernels:
            jax.jit(convolve).lower(shaped(*x, dtype=dtype), shaped(*w, dtype=dtype))
        assert [kernel.config.tiles.held_steps > 0 for kernel in kernels] == [True]
        check_contract("implicit_gemm", x, w, dtype, **geometry)


@pytest.mark.parametrize(
    ("x", "w", "geometry"),
    [
        ((1, 40000, 8), (2, 8, 8), dict(dilation=32768, padding=[(32768, 0)])),
        ((1, 140, 3, 8), (2, 1, 8, 8), dict(dilation=(128, 1), padding=[(128, 0), (0, 0)])),
        ((1, 3, 300, 8), (1, 2, 8, 8), dict(dilation=(1, 255), padding=[(0, 0), (128, 127)])),
        ((1, 40, 2, 2, 8), (2, 1, 1, 8, 8), dict(dilation=31, padding=[(16, 15), (0, 0), (0, 0)])),
    ],
)
def test_the_limits_of_im2col(x, w, geometry):
    check_contract("implicit_gemm", x, w, jnp.bfloat16, **geometry)


@pytest.mark.parametrize(
    ("taps", "activation", "channels"), [(3, None, 128), (3, jax.nn.silu, 256), (1, None, 256)]
)
def test_of_equal_tiles_a_longer_plain_sum_takes_the_narrower(taps, activation, channels):
    options = {"padding": "SAME", "activation": activation, "implementation": "implicit_gemm"}
    convolve = functools.partial(jaxplay.conv, **options)
    with with_multiprocessors(132), recording() as kernels:
        jax.jit(convolve).lower(shaped(16, 128, 128, 128), shaped(taps, taps, 128, 256))
    assert [kernel.config.tiles.channels for kernel in kernels] == [channels]


@pytest.mark.parametrize(("inputs", "outputs", "channels"), [(144, 24, 64), (24, 144, 192)])
def test_a_tile_has_no_empty_panel_although_the_loads_would_hide_it(inputs, outputs, channels):
    convolve = functools.partial(jaxplay.conv, implementation="implicit_gemm")
    with with_multiprocessors(132), recording() as kernels:
        jax.jit(convolve).lower(shaped(256, 56, 56, inputs), shaped(1, 1, inputs, outputs))
    assert max(kernel.config.tiles.channels for kernel in kernels) <= channels


def test_the_filter_gradient_repeats_bit_for_bit():
    x, w = normal([(8, 500, 64), (3, 64, 64)], np.float16)
    gradient = jax.jit(jax.grad(lambda w: jaxplay.conv(x, w, implementation="implicit_gemm").sum()))
    np.testing.assert_array_equal(gradient(w), gradient(w))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        pytest.param(tiles.GemmShape(1, 320), "bfloat16", marks=pytest.mark.sanitize),
        (tiles.GemmShape(1, 256), "float32"),
        (tiles.GemmShape(2, 64), "float16"),
    ],
    ids=str,
)
def test_a_residual_passes_through_the_staging_buffer(shape, dtype):
    """In each of a block's several tiles, and with more panels than the first two buffers hold."""
    with mock.patch.object(tiles, "GEMM_SHAPES", [shape]), with_multiprocessors(2):
        shapes = (2, 300, 16), (3, 16, shape.channels + 200)
        check_epilogue("implicit_gemm", *shapes, jnp.dtype(dtype), "silu", residual=True)


@pytest.mark.slow
def test_a_16_bit_residual_of_float32_operands_has_whole_rows():
    x, w = normal([(2, 70, 16), (1, 16, 12)], np.float32)
    (skip,) = normal([(2, 70, 12)], jnp.bfloat16)
    got = jaxplay.conv(x, w, residual=skip, implementation="implicit_gemm")
    assert_close(got, x @ w[0] + skip.astype(np.float32), 1e-3)


@pytest.mark.slow
def test_a_captured_array_is_read_after_the_preactivation_is_stored():
    def layer(backend, x, w, gate):
        options = {"activation": lambda y: jnp.tanh(y * gate), "implementation": backend}
        return jaxplay.conv(x, w / 8, padding="SAME", **options)

    arrays = normal([(2, 300, 16), (3, 16, 136), (2, 300, 136)], np.float16)
    got, wanted = (
        jax.jit(training(functools.partial(layer, backend)))(*arrays)
        for backend in ("implicit_gemm", "xla")
    )
    assert_close(got, wanted, 3e-3)
