"""Implicit GEMM's tiles that sum over only some of the channels, or only some of the taps."""

import functools
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplay
from jaxplay._ops.conv.backends.implicit_gemm import tiles
from jaxplay._ops.conv.windows import WindowAxis
from tests.ops.conv.oracle import check_contract, check_epilogue
from tests.support.helpers import patched, recording, shaped, with_multiprocessors


def forward_configs(x, w, dtype=jnp.bfloat16, **geometry):
    convolve = functools.partial(jaxplay.conv, implementation="implicit_gemm", **geometry)
    with recording() as kernels:
        jax.jit(convolve).lower(shaped(*x, dtype=dtype), shaped(*w, dtype=dtype))
    return [each.config for each in kernels if each.template == "ImplicitGemm"]


def only(has_patches):
    def can_run(_, own):
        return bool(own.patch_rows) == has_patches and (own.blocks, own.channels) == (1, 64)

    return patched(tiles._Gemm, "can_run", can_run)


def test_idle_taps_are_those_that_no_window_needs():
    for size, positions, corner, stride, dilation in itertools.product(
        (1, 3, 8), (1, 2, 5), range(-9, 3), (1, 3), (1, 4)
    ):
        axis = WindowAxis(size, positions, 5, corner, stride, dilation)
        read = corner + np.add.outer(np.arange(5) * dilation, np.arange(positions) * stride)
        inside = ((read >= 0) & (read < size)).sum(1)
        assert list(map(axis.windows_inside, range(5))) == list(inside)
        kept = axis.without_idle_taps()
        assert sum(map(kept.windows_inside, range(kept.taps))) == inside.sum()
        if stride == 1 and inside.any():
            assert kept.taps == np.count_nonzero(inside)


@pytest.mark.kernel
@pytest.mark.parametrize("stride", [1, 2])
def test_a_filter_that_is_wider_than_the_image(stride):
    x, w = (3, 4, 6, 72), (5, 5, 72, 64)
    with only(has_patches=False):
        geometry = {"dilation": (3, 4), "padding": [(6, 7), (9, 8)], "stride": stride}
        check_contract("implicit_gemm", x, w, jnp.bfloat16, **geometry)


@pytest.mark.kernel
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("x", "taps", "geometry", "has_patches"),
    [
        ((2, 30, 23, 8), (3, 2), {"dilation": (14, 1), "padding": [(30, 14), (1, 0)]}, False),
        pytest.param(
            (2, 3, 9, 10, 8), (3, 2, 2), {"padding": [(1, 1)] * 3}, True, marks=pytest.mark.slow
        ),
    ],
    ids=["lines", "planes"],
)
def test_tiles_skip_the_taps_that_lie_in_the_padding(x, taps, geometry, has_patches):
    w = (*taps, 8, 8)
    with with_multiprocessors(3), only(has_patches):
        assert forward_configs(x, w, **geometry)[0].skips_taps
        check_contract("implicit_gemm", x, w, jnp.bfloat16, **geometry)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("dtype", "groups", "has_patches"),
    [
        pytest.param(jnp.bfloat16, 1, False, marks=pytest.mark.sanitize),
        pytest.param(np.float32, 2, True, marks=pytest.mark.slow),
    ],
)
def test_blocks_share_a_long_sum(dtype, groups, has_patches):
    x, w, geometry = (
        (1, 5, 6, 584),
        (3, 3, 584 // groups, 72),
        {"padding": [(1, 1)] * 2, "groups": groups},
    )
    with with_multiprocessors(8), only(has_patches):
        assert forward_configs(x, w, dtype, **geometry)[0].split
        check_contract("implicit_gemm", x, w, dtype, bias=True, **geometry)
        check_epilogue("implicit_gemm", x, w, dtype, "silu", residual=True, **geometry)


@pytest.mark.kernel
@pytest.mark.half_slow
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
def test_smaller_tiles_fill_the_last_round(dtype):
    x, w, geometry = (3, 301, 136), (3, 136, 120), {"padding": [(1, 1)]}
    shapes = [tiles.GemmShape(1, 128), tiles.GemmShape(1, 64)]
    with (
        with_multiprocessors(7),
        patched(tiles, "_TAIL_SHARE", np.inf),
        mock.patch.object(tiles, "GEMM_SHAPES", shapes),
        mock.patch.object(
            tiles._Gemm, "candidates", lambda own: [tiles.gemm_layout(own.device, shapes[0], 4)]
        ),
        mock.patch.object(tiles._Gemm, "splits", return_value={1}),
    ):
        configs = forward_configs(x, w, dtype, **geometry)
        assert sorted(each.tiles.channels for each in configs) == [64, 128]
        assert all(each.ragged_depth for each in configs)
        check_contract("implicit_gemm", x, w, dtype, bias=True, **geometry)


@pytest.mark.kernel
@pytest.mark.parametrize(("batch", "is_split"), [(2, True), (256, False)])
def test_only_a_sum_with_too_few_tiles_is_split(batch, is_split):
    with with_multiprocessors(132):
        config, *_ = forward_configs((batch, 7, 7, 512), (3, 3, 512, 512), padding=1)
    assert (config.split, config.skips_taps) == (is_split, False)
