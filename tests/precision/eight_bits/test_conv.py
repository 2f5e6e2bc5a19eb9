"""Convolution in the 8-bit mode: the kernel, and the rounding that a CPU does in its place."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplay
from jaxplay._cuda import device
from tests.rewrite.accelerate.norms import blocks
from tests.support.eight_bits import LEAST_ERROR, error, on
from tests.support.helpers import assert_close, normal, on_cpu, on_kernel, training

pytestmark = pytest.mark.usefixtures("in_8_bits")
platforms = pytest.mark.parametrize("platform", ["cpu", on_kernel("implicit_gemm")])
same = functools.partial(jaxplay.conv, padding="SAME")


def exactly(function, *arrays):
    with on_cpu(), jaxplay.math_mode("pedantic"):
        return jax.jit(function)(*(np.float32(x) for x in arrays))


def check(platform, function, *arrays, bound=0.06):
    """Holds each output channel of each example to the bound."""
    with on(platform):
        got = jax.jit(function)(*arrays)
    wanted = exactly(function, *arrays)
    assert got.dtype == arrays[0].dtype
    assert error(got, wanted) > LEAST_ERROR
    assert error(got, wanted, tuple(range(1, got.ndim - 1))).max() <= bound


def with_epilogue(x, w, bias, residual):
    return same(x, w, bias, residual=20 * residual, activation=lambda y: jax.nn.silu(y) - y / 4)


def doubled(x, w):
    return jaxplay.conv_transpose(x, w, (2, 2), "SAME")


LAYERS = {
    "2-D": (same, [(3, 11, 13, 144), (3, 3, 144, 80)], jnp.bfloat16),
    "3-D": (same, [(2, 5, 6, 7, 32), (3, 3, 3, 32, 272)], np.float16),
    "strided": (functools.partial(same, stride=2), [(2, 300, 48), (5, 48, 16)], np.float32),
    "epilogue": (
        with_epilogue,
        [(2, 14, 14, 32), (3, 3, 32, 64), (64,), (2, 14, 14, 64)],
        jnp.bfloat16,
    ),
    "transposed": (doubled, [(2, 7, 9, 160), (4, 4, 160, 48)], jnp.bfloat16),
    "circular": (
        functools.partial(same, padding_mode="circular"),
        [(2, 5, 40, 32), (3, 3, 32, 16)],
        jnp.bfloat16,
    ),
    "reflected": (
        functools.partial(same, padding_mode="reflect"),
        [(3, 11, 13, 144), (3, 3, 144, 80)],
        jnp.bfloat16,
    ),
}


@platforms
@pytest.mark.parametrize(
    "layer",
    [pytest.param(x, marks=[pytest.mark.sanitize] * (x in ("2-D", "epilogue"))) for x in LAYERS],
)
@pytest.mark.half_slow
def test_layers(platform, layer):
    function, shapes, dtype = LAYERS[layer]
    check(platform, function, *normal(shapes, dtype))


_INPUTS, _OUTPUTS = np.logspace(-3, 3, 144)[:, None], np.logspace(-6, 6, 80)
HARD = {
    "uneven inputs": lambda x, w: (x * _INPUTS.T, w),
    "uneven inputs that the filter undoes": lambda x, w: (x * _INPUTS.T, w / _INPUTS),
    "uneven outputs": lambda x, w: (x, w * _OUTPUTS),
    "all uneven": lambda x, w: (x / _INPUTS.T, w * _INPUTS * _OUTPUTS),
    "uneven examples": lambda x, w: (x * np.float32([1e-12, 1, 1e12])[:, None, None, None], w),
}


@platforms
@pytest.mark.parametrize("kind", HARD)
def test_channels_and_examples_of_different_sizes(platform, kind):
    x, w = normal(LAYERS["2-D"][1], np.float32)
    check(platform, same, *(each.astype(jnp.bfloat16) for each in HARD[kind](x, w)))


@platforms
@pytest.mark.parametrize("background", [0, 1e-4])
def test_large_pixels_that_the_sample_misses(platform, background):
    x, w = normal([(2, 24, 24, 144), (3, 3, 144, 80)], np.float32)
    x[1].reshape(-1, 3, 144)[:, 0] *= background  # Every third pixel is sampled.
    check(platform, same, x.astype(jnp.bfloat16), w.astype(jnp.bfloat16))


@platforms
def test_a_long_sum_of_one_sign_loses_nothing(platform):
    x, w = (abs(each) for each in normal([(1, 4, 4, 2048), (3, 3, 2048, 80)], jnp.bfloat16))
    with on(platform):
        assert error(same(x, w), exactly(same, x, w), (0, 1, 2)).max() <= 0.02


@platforms
def test_zeros_give_zeros_and_an_infinity_stays_in_its_windows(platform):
    x, w = normal(LAYERS["2-D"][1], jnp.bfloat16)
    x[1], w[..., 3], w[..., 5, :] = 0, 0, 0
    with on(platform):
        before = np.float32(same(x, w))
        x[2, 5, 5, 7] = np.inf
        after = np.float32(same(x, w))
    assert not before[1].any() and not before[..., 3].any()
    before[2, 4:7, 4:7] = np.nan
    np.testing.assert_array_equal(after, before)


@pytest.mark.kernel
def test_a_cpu_rounds_as_the_kernel_does():
    arrays = normal(LAYERS["2-D"][1], jnp.bfloat16)
    with device.assumed(None), on_cpu():
        rounded = same(*arrays)
    assert error(same(*arrays), rounded) < LEAST_ERROR < error(rounded, exactly(same, *arrays))


def behind_norm(activation, norm=blocks.group_norm):
    def model(x, w, gains):
        y = blocks.conv(activation(norm(x, gains)), w)
        return norm(y, gains)

    return model


def bounded_inputs(function, *arrays):
    rows = jaxplay.explain(function, *arrays).rows
    return ["input_bound" in row._equation.params["names"] for row in rows if row.op == "conv"]


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("activation", "norm", "has_bound"),
    [
        pytest.param(jax.nn.silu, blocks.group_norm, True, marks=pytest.mark.sanitize),
        pytest.param(jax.nn.relu, blocks.batch_norm, True, marks=pytest.mark.slow),
        pytest.param(jnp.square, blocks.group_norm, False, marks=pytest.mark.slow),
    ],
)
def test_a_norms_statistics_give_the_scale(activation, norm, has_bound):
    x, w, gains = blocks.inputs((2, 24, 24, 32), jnp.bfloat16)
    x[0, 3, 3, 3] = 1e4 if has_bound else 0  # One value holds all of its channel's variance.
    model = behind_norm(activation, norm)
    assert bounded_inputs(jaxplay.accelerate(model), x, w, gains) == [has_bound]
    got = jaxplay.accelerate(model)(x, w, gains)
    assert LEAST_ERROR < error(got, exactly(model, x, w, gains)) <= 0.06
    mapped = jax.vmap(jaxplay.accelerate(model), (0, None, None))(np.stack([x, x]), w, gains)
    assert error(mapped[1], got) < LEAST_ERROR


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    "trained",
    [
        lambda f: training(jaxplay.accelerate(f)),
        lambda f: jaxplay.accelerate(training(f)),
        lambda f: training(jaxplay.accelerate(jax.checkpoint(f))),
    ],
    ids=["outside", "inside", "checkpoint"],
)
def test_a_differentiated_network_runs_in_16_bits(trained):
    arrays = blocks.inputs((4, 16, 16, 128), jnp.bfloat16)

    def formats(function):
        rows = jaxplay.explain(function, *arrays).rows
        return {row.tensor_cores for row in rows if row.op.startswith("conv")}

    assert formats(jaxplay.accelerate(blocks.block)) == {"float8_e4m3fn"}
    assert formats(trained(blocks.block)) == {"bfloat16"}
    small = blocks.inputs((2, 4, 4, 128), np.float32)
    got = jax.jit(trained(blocks.block))(*small)
    with jaxplay.math_mode("fast", "bfloat16"):
        assert_close(got, jax.jit(trained(blocks.block))(*small), 5e-3)
