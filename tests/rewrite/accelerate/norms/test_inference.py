"""Tests that in inference, `accelerate` moves a norm into the loads of the next convolution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxplay
from tests.rewrite.accelerate.norms.blocks import batch_norm, conv, group_norm, inputs
from tests.support.helpers import (
    assert_as_accurate,
    assert_close,
    kernels_of,
    shaped,
    training,
    with_multiprocessors,
)

NOTE = "it normalises its input as it loads it."
SHAPE = (2, 32, 16, 128)


def decoder_block(x, w, gains, norm=group_norm):
    y = conv(jax.nn.silu(norm(x, gains)), w)
    return conv(jax.nn.silu(norm(y, gains)), w) + x


def notes(function, *arguments):
    return sum(NOTE in row.reasons for row in jaxplay.explain(function, *arguments).rows)


def test_only_inference_leaves_the_norm_to_the_kernel(hopper):
    types = shaped(4, 256, 256, 256), shaped(3, 3, 256, 256), shaped(2, 256, dtype=np.float32)
    fast = jaxplay.accelerate(decoder_block)
    assert notes(fast, *types) == 2
    assert notes(training(fast), *types) == 0
    assert sum(getattr(x.config, "has_prologue", False) for x in kernels_of(fast, *types)) == 2


@pytest.mark.kernel
@pytest.mark.parametrize("norm", [group_norm, pytest.param(batch_norm, marks=pytest.mark.slow)])
def test_the_result_is_as_accurate(norm):
    def function(x, w, gains):
        return decoder_block(x, w, gains, norm)

    arrays, fast = inputs(SHAPE, jnp.bfloat16), jaxplay.accelerate(function)
    with with_multiprocessors(3):  # A small layer then takes the tiles that a large one would.
        assert notes(fast, *arrays) == 2
        got = np.asarray(jax.jit(fast)(*arrays))
    with jax.default_matmul_precision("highest"):
        exact = jax.jit(function)(*(each.astype(np.float32) for each in arrays))
    plain = np.asarray(jax.jit(function)(*arrays))
    assert_as_accurate([got], [np.asarray(exact)], [plain], ["output"], jnp.bfloat16)


@pytest.mark.parametrize("mapped", [(0, None, None), (None, 0, None), (None, None, 0)], ids=str)
def test_vmap(cpu_unless_marked, hopper, mapped):
    arrays = [x if axis is None else jnp.stack([x, -x]) for x, axis in zip(inputs(), mapped)]
    got = jax.vmap(jaxplay.accelerate(decoder_block), mapped)(*arrays)
    assert_close(got, jax.vmap(decoder_block, mapped)(*arrays), 1e-5)


@pytest.mark.parametrize(
    ("of_input", "of_filter"),
    [
        (P("x"), P()),
        (P(None, "x"), P()),
        (P(), P(None, None, None, "x")),
        (P(), P(None, None, "x")),
    ],
    ids=["batch", "space", "outputs", "inputs"],
)
def test_several_devices(cpu_unless_marked, hopper, of_input, of_filter):
    """A halo holds the padding, which must not go through the norm."""
    x, w, gains = inputs()
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",))
    placed = [
        jax.device_put(a, jax.NamedSharding(mesh, s)) for a, s in ((x, of_input), (w, of_filter))
    ]
    got = jax.jit(jaxplay.accelerate(decoder_block))(*placed, gains)
    assert_close(got, decoder_block(x, w, gains), 1e-5)
