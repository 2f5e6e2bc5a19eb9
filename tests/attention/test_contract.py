"""What every attention back end must compute."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplay
from jaxplay.backends import cuda
from tests.attention.oracle import check_contract, inputs_of
from tests.helpers import assert_close, normal, on_kernel, with_gradients

BACKENDS = ["math", on_kernel("flash"), on_kernel("efficient")]
backends = pytest.mark.parametrize("backend", BACKENDS)

SHAPES = {
    "one-key": dict(queries=5, keys=1),
    "one-query": dict(queries=1, keys=300),
    "length-192": dict(queries=192, keys=192, size=128),
    "length-197": dict(queries=197, keys=197, size=64),
    "cross-77": dict(batch=1, queries=600, keys=77, size=40),
    "multi-query": dict(heads=6, key_heads=1),
    "no-groups": dict(batch=3, heads=3, key_heads=3),
    "size-8": dict(size=8),
    "size-96": dict(size=96),
    "size-136": dict(size=136),
    "size-256": dict(size=256, queries=150, keys=170),
    "narrower-value": dict(size=192, value_size=128),
    "wider-value": dict(size=24, value_size=200),
}


@backends
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("shape", SHAPES)
def test_shapes(backend, shape, causal):
    options = {"is_causal": True, "query_offset": 0} if causal else {}
    check_contract(backend, inputs_of(jnp.bfloat16, **SHAPES[shape]), options, residual=False)


@backends
@pytest.mark.parametrize("size", [32, 128, 256])
def test_float16(backend, size):
    check_contract(
        backend, inputs_of(np.float16, queries=140, keys=140, size=size), {"is_causal": True}
    )


def test_math_in_float32():
    inputs = inputs_of(np.float32)
    with jax.default_matmul_precision("highest"):
        check_contract("math", inputs, {"is_causal": True})


T, S = 150, 290
RANDOM = np.random.default_rng(3)
MASK = RANDOM.random((2, 4, T, S)) < 0.7
MASK[:, :, 5:9] = False
SEGMENTS = RANDOM.integers(-2, 2, (2, T)), RANDOM.integers(-1, 3, (2, S))
BIAS = RANDOM.standard_normal((2, 4, T, S)).astype(np.float32)
SINKS = RANDOM.standard_normal(4).astype(np.float32) + 3
DROPOUT = {"dropout_rate": 0.25, "dropout_key": np.array([0, 7], np.uint32)}

# Each entry: more differentiable inputs, and other options.
OPTIONS = {
    "scale": ({}, {"scale": 0.4}),
    "negative-scale": ({}, {"scale": -0.2, "is_causal": True, "query_offset": 0}),
    "zero-scale": ({}, {"scale": 0.0, "is_causal": True, "query_offset": 0}),
    "traced-scale": ({"scale": np.float32(0.3)}, {}),
    "window": ({}, {"local_window_size": (16, 0)}),
    "symmetric-window": ({}, {"local_window_size": 40}),
    "open-window": ({}, {"local_window_size": (None, 3), "query_offset": 100}),
    "offset": ({}, {"is_causal": True, "query_offset": S - T}),
    "offset-per-row": ({}, {"is_causal": True, "query_offset": np.array([-140, 33])}),
    "key-lengths": ({}, {"key_value_seq_lengths": np.array([129, 0])}),
    "query-lengths": ({}, {"query_seq_lengths": np.array([3, 10**12])}),
    "segments": ({}, {"segment_ids": SEGMENTS}),
    "soft-cap": ({}, {"logits_soft_cap": 1.5}),
    "sinks": ({"sinks": SINKS}, {"local_window_size": (4, 0), "query_offset": -20}),
    "dropout": ({}, DROPOUT),
    "mask": ({}, {"mask": MASK}),
    "padding-mask": ({}, {"mask": MASK[:, :1, :1]}),
    "bias": ({"bias": BIAS}, {}),
    "shared-bias": ({"bias": BIAS[:1].astype(jnp.bfloat16)}, {}),
    "key-bias": ({"bias": BIAS[0, 0, 0]}, {}),
    "masking-bias": ({"bias": np.where(MASK, BIAS, -np.inf)}, {}),
    "everything": (
        {"bias": BIAS[:, :1], "sinks": SINKS, "scale": np.float32(0.2)},
        {
            "mask": MASK[:1],
            "is_causal": True,
            "query_offset": np.array([140, 60]),
            "local_window_size": (170, None),
            "query_seq_lengths": np.array([T, 100]),
            "key_value_seq_lengths": np.array([200, S]),
            "segment_ids": SEGMENTS,
            "logits_soft_cap": 4.0,
            **DROPOUT,
        },
    ),
}


@backends
@pytest.mark.parametrize("option", OPTIONS)
def test_options(backend, option):
    more, options = OPTIONS[option]
    check_contract(backend, inputs_of(jnp.bfloat16, queries=T, keys=S) | more, options)


@backends
def test_logits_that_keep_growing(backend):
    """Every tile of keys raises the maximum, in whichever order they are visited."""
    inputs = inputs_of(np.float16, batch=1, queries=64, keys=700)
    ramp = np.abs(np.linspace(-1, 1, 700) - 0.1)[None, :, None, None]
    for growth in (ramp, 1 - ramp):
        changed = {
            "query": np.abs(inputs["query"]),
            "key": (inputs["key"] + 8 * growth).astype("f2"),
        }
        check_contract(backend, inputs | changed, {})


@backends
def test_nan_in_a_hidden_key_leaves_the_output_alone(backend):
    q, k, v = inputs_of(jnp.bfloat16).values()
    poisoned = k.copy()
    poisoned[:, 40:] = np.nan
    clean, got = (
        jaxplay.dot_product_attention(q, keys, v, is_causal=True, implementation=backend)
        for keys in (k, poisoned)
    )
    np.testing.assert_array_equal(got[:, :40], clean[:, :40])
    assert np.isnan(np.asarray(got[:, 40:], np.float32)).all()


@backends
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_any_number_of_batch_axes(backend, batch):
    shapes = [(*batch, 20, 2, 32)] * 4
    *inputs, cotangent = normal(shapes, jnp.bfloat16)

    def attend(*arrays):
        return jaxplay.dot_product_attention(*arrays, is_causal=True, implementation=backend)

    got = with_gradients(attend, inputs, cotangent)
    flat = with_gradients(
        attend, [x.reshape(-1, 20, 2, 32) for x in inputs], cotangent.reshape(-1, 20, 2, 32)
    )
    assert_close(got, [x.reshape(shapes[0]) for x in flat], 1e-3)


@backends
def test_pytorch_layout(backend):
    inputs = inputs_of(jnp.bfloat16, queries=140, keys=140, value_size=16).values()
    (cotangent,) = normal([(2, 140, 4, 16)], jnp.bfloat16, seed=1)
    with cuda.sdpa_kernel(cuda.SDPBackend(backend)):
        wanted = with_gradients(
            lambda *x: jaxplay.dot_product_attention(*x, is_causal=True), inputs, cotangent
        )
        got = with_gradients(
            lambda *x: jaxplay.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True),
            [x.swapaxes(1, 2) for x in inputs],
            cotangent.swapaxes(1, 2),
        )
    assert_close([x.swapaxes(1, 2) for x in got], wanted, 1e-3)


@backends
@pytest.mark.parametrize("empty", ["batch", "queries", "keys", "heads", "size"])
def test_empty_arrays(backend, empty):
    sizes = {empty: 0} | ({"key_heads": 0} if empty == "heads" else {})
    inputs = list(inputs_of(jnp.bfloat16, **sizes).values())
    cotangent = np.ones(inputs[0].shape, jnp.bfloat16)
    results = with_gradients(
        lambda *x: jaxplay.dot_product_attention(*x, implementation=backend), inputs, cotangent
    )
    assert [x.shape for x in results] == [x.shape for x in (cotangent, *inputs)]
    assert not any(x.any() for x in results)
