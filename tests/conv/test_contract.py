"""What every convolution back end must compute."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplay
from tests.conv.oracle import check_contract
from tests.helpers import normal, on_kernel, with_gradients

backends = pytest.mark.parametrize("backend", ["xla", on_kernel("implicit_gemm")])

HALF = [(1, 1), (1, 1)]
CASES = {
    "1d": ((3, 100, 32), (5, 32, 48), {}),
    "1d-causal-dilated": ((2, 300, 64), (2, 64, 128), dict(dilation=64, padding=[(64, 0)])),
    "1d-stride-8": ((2, 203, 16), (11, 16, 16), dict(stride=8, padding=[(2, 7)])),
    "2d": ((3, 14, 15, 128), (3, 3, 128, 128), dict(padding=HALF)),
    "2d-1x1": ((2, 9, 9, 200), (1, 1, 200, 72), {}),
    "2d-strided": ((3, 19, 23, 64), (3, 3, 64, 128), dict(stride=2, padding=HALF)),
    "2d-stride-beyond-filter": ((2, 13, 14, 24), (1, 2, 24, 24), dict(stride=(2, 3))),
    "2d-stride-and-dilation": (
        (2, 21, 20, 16),
        (3, 4, 16, 24),
        dict(stride=(2, 4), dilation=(3, 2)),
    ),
    "2d-uneven": ((2, 8, 9, 16), (2, 3, 16, 16), dict(padding=[(0, 5), (4, 1)])),
    "2d-cropped": ((2, 12, 12, 16), (3, 3, 16, 16), dict(padding=[(-2, 1), (0, -3)])),
    "2d-only-padding": ((1, 2, 2, 8), (1, 1, 8, 8), dict(stride=5, padding=[(2, 2), (1, 1)])),
    "2d-320": ((1, 12, 12, 320), (3, 3, 320, 320), dict(padding=HALF)),
    "2d-groups": ((2, 9, 9, 96), (3, 3, 32, 120), dict(groups=3, padding=HALF)),
    "3d": ((2, 5, 6, 7, 32), (3, 3, 3, 32, 32), dict(padding=[(1, 1)] * 3)),
    "3d-strided": ((1, 7, 9, 8, 8), (3, 2, 3, 8, 20), dict(stride=(1, 3, 2), dilation=(2, 1, 1))),
    "one-channel-1d": ((4, 100, 1), (50, 1, 15), {}),
    "one-channel-3d": ((1, 16, 16, 16, 1), (3, 3, 3, 1, 1), {}),
    "one-window": ((1, 3, 3, 3), (3, 3, 3, 64), {}),
}


@backends
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16], ids=["bfloat16", "float16"])
@pytest.mark.parametrize("case", CASES)
def test_cases(backend, case, dtype):
    x, w, geometry = CASES[case]
    check_contract(backend, x, w, dtype, **geometry)


@backends
@pytest.mark.parametrize("case", ["1d", "2d-strided", "2d-groups"])
def test_float32_results_give_16_bit_gradients(backend, case):
    x, w, geometry = CASES[case]
    check_contract(backend, x, w, jnp.bfloat16, np.float32, **geometry)


@pytest.mark.parametrize("case", ["2d-strided", "2d-groups"])
def test_xla_in_float32(case):
    x, w, geometry = CASES[case]
    with jax.default_matmul_precision("highest"):
        check_contract("xla", x, w, np.float32, **geometry)


@backends
def test_float16_sums_in_float32(backend):
    """In float16, 2048 + 1 is 2048."""
    x, w = np.ones((1, 5000, 8), np.float16), np.ones((1, 8, 8), np.float16)
    gradient = jax.grad(lambda w: jaxplay.conv(x, w, implementation=backend).astype("f4").sum())(w)
    np.testing.assert_array_equal(gradient, np.full_like(w, 5000))


@backends
def test_nan_stays_in_its_group_and_window(backend):
    x, w = normal([(1, 20, 48), (3, 16, 48)], jnp.bfloat16)
    x[0, 10, 20] = np.nan
    y = np.asarray(jaxplay.conv(x, w, groups=3, implementation=backend), np.float32)
    wanted = np.zeros(y.shape, bool)
    wanted[0, 8:11, 16:32] = True
    np.testing.assert_array_equal(np.isnan(y), wanted)


@backends
@pytest.mark.parametrize(
    ("x", "w", "y"),
    [
        ((0, 9, 8), (3, 8, 16), (0, 7, 16)),
        ((2, 0, 8), (3, 8, 16), (2, 0, 16)),
        ((2, 2, 8), (3, 8, 16), (2, 0, 16)),
        ((2, 9, 0), (3, 0, 16), (2, 7, 16)),
        ((2, 9, 8), (3, 8, 0), (2, 7, 0)),
    ],
)
def test_empty_arrays(backend, x, w, y):
    *inputs, cotangent = normal([x, w, y], jnp.bfloat16)
    results = with_gradients(lambda *a: jaxplay.conv(*a, implementation=backend), inputs, cotangent)
    assert [each.shape for each in results] == [y, x, w]
    assert not any(each.any() for each in results)
