"""The `fft` kernels that keep a depthwise filter's transforms on chip."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import jaxplay
from tests.conv.oracle import check_contract
from tests.conv.test_contract import depthwise
from tests.helpers import kernels_of, normal, on_gpu, shaped, training, with_gradients

# Each of the first five takes another size of transform.
CASES = {
    512: depthwise((3, 700, 3), (130,), padding=[(129, 0)]),
    1024: depthwise((2, 1000, 2), (1000,), padding=[(999, 0)]),
    2048: depthwise((1, 7000, 1), (1777,), padding=[(-5, 300)]),
    4096: depthwise((2, 4096, 2), (4096,), padding=[(4095, 0)]),
    8192: depthwise((1, 8192, 1), (8192,), padding=[(8191, 0)]),
    "many frames": depthwise((2, 30011, 2), (200,), padding=[(99, 100)]),
    "longer than the signal": depthwise((2, 100, 3), (901,), padding=[(900, 0)]),
    "12k taps": depthwise((1, 20000, 2), (12000,)),
}


@pytest.mark.nvrtc
@pytest.mark.parametrize("points", [512, 1024, 2048, 4096, 8192])
def test_the_cases_take_every_transform(hopper, points):
    x, w, geometry = CASES[points]
    layer = functools.partial(jaxplay.conv, **geometry, implementation="fft")
    (kernel,) = kernels_of(layer, shaped(*x), shaped(*w))
    assert kernel.config.transform.points == points


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        pytest.param(512, "float32", marks=[pytest.mark.kernel, pytest.mark.sanitize]),
        *(
            pytest.param(case, dtype, marks=[pytest.mark.kernel, pytest.mark.slow])
            for case, dtype in zip(list(CASES)[1:], ["float16", "bfloat16", *["float32"] * 4])
        ),
        *(on_gpu(case, "bfloat16") for case in (4096, 8192, "12k taps")),
    ],
)
def test_the_contract_holds(case, dtype):
    x, w, geometry = CASES[case]
    check_contract("fft", x, w, jnp.dtype(dtype), bias=True, precision="highest", **geometry)


@pytest.mark.kernel
def test_examples_and_channels_do_not_share_a_transform():
    x_shape, w_shape, geometry = CASES[512]
    x, w, cotangent = normal([x_shape, w_shape, x_shape], np.float32)
    x[1, 5, 2] = cotangent[1, 5, 2] = np.nan
    layer = functools.partial(jaxplay.conv, **geometry, implementation="fft")
    y, dx, dw = with_gradients(layer, (x, w), cotangent)
    for each in (y, dx):
        assert np.argwhere(np.isnan(each).any(1)).tolist() == [[1, 2]]
    assert np.isnan(dw).any((0, 1)).tolist() == [False, False, True]


@pytest.mark.nvrtc
@pytest.mark.parametrize(("taps", "on_chip"), [(512, True), (8192, True), (32768, False)])
def test_automatic_choice_keeps_what_fits_on_chip(hopper, taps, on_chip):
    layer = functools.partial(jaxplay.conv, padding="CAUSAL", groups=256)
    kernels = kernels_of(training(layer), shaped(8, 32768, 256), shaped(taps, 1, 256))
    templates = {kernel.template for kernel in kernels}
    assert ({"OnChipConvolution", "OnChipFilterGradient"} <= templates) == on_chip
    assert ("FrameCopy" in templates) != on_chip
