"""`accelerate` finds a norm however it is written, and keeps its results and gradients."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxplay
from tests.rewrite.accelerate.checks import assert_same
from tests.rewrite.accelerate.norms.blocks import (
    WIDTH,
    batch_norm,
    conv,
    group_norm,
    inputs,
    passes,
    per_channel,
    standardised,
)
from tests.support.helpers import normal, training

pytestmark = [pytest.mark.nvrtc, pytest.mark.usefixtures("cpu_unless_marked", "hopper")]

BETWEEN = {"conv": 1, "conv_input_grad": 1}  # Both passes run in the convolutions' calls.
SPACE = (1, 2)


def _gated(y, gains):
    return y * jax.nn.sigmoid(y.mean(SPACE) * gains[:1])[:, None, None]


def _broadcast_first(y, gains):
    mean, variance, gain = (
        jnp.broadcast_to(each, y.shape)
        for each in (y.mean(SPACE, keepdims=True), y.var(SPACE, keepdims=True), gains[0])
    )
    return gain * lax.rsqrt(variance + 1e-5) * (y - mean)


def _with_time(y, gains):
    time = jnp.outer(jnp.arange(len(y)), gains[0])[:, None, None]
    return group_norm(y + per_channel(gains[1], y) + time, gains) * (1 + time) - time


def _flattened(y, _):
    rows = y.reshape(-1, WIDTH)
    return ((rows - rows.mean(0)[None]) / rows.std(0)[None]).reshape(y.shape)


def _channels_first_groups(y, _):
    groups = jnp.moveaxis(y, -1, 1).reshape(len(y), 2, -1)
    first = jax.nn.standardize(groups).reshape(len(y), WIDTH, *y.shape[1:-1])
    return jnp.moveaxis(first, 1, -1)


def _in_a_jit(y, gains):
    return jax.jit(lambda y, gains: jax.nn.hard_swish(batch_norm(y, gains)))(y, gains)


SPELLINGS = {
    "batch": batch_norm,
    "group": group_norm,
    "instance": lambda y, _: standardised(y, SPACE),
    "whole image": lambda y, _: standardised(y, (1, 2, 3)),
    "root mean square": lambda y, _: y / jnp.sqrt((y**2.0).mean(SPACE, keepdims=True)),
    "negated": lambda y, _: (y.mean(SPACE, keepdims=True) - y) / -(y * y).sum(SPACE)[:, None, None],
    "one axis at a time": lambda y, _: y / (3 + y.mean(1).mean(1))[:, None, None],
    "frozen statistics": lambda y, _: y / lax.stop_gradient(y.std(SPACE, keepdims=True)),
    "squeeze and excite": _gated,
    "broadcast first": _broadcast_first,
    "time embedding": _with_time,
    "flattened": _flattened,
    "channels-first groups": _channels_first_groups,
    "in a jit": _in_a_jit,
    "gelu": lambda y, gains: jax.nn.gelu(group_norm(y, gains), approximate=False),
    "maximum": lambda y, gains: jnp.maximum(batch_norm(y, 0 * gains) * 0, 0) + 1,
}


@pytest.mark.half_slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_norm_between_convolutions(name):
    def layers(x, w, gains):
        return conv(SPELLINGS[name](conv(x, w), gains), w)

    assert passes(layers, *inputs()) == BETWEEN
    assert_same(layers, inputs())


def _read_twice(x, w, gains):
    y = conv(x, w) + per_channel(gains[1], x)
    return conv(jax.nn.silu(group_norm(y, gains)), w) + y


def _projected(x, w, gains):
    return conv(jax.nn.relu(batch_norm(conv(x, w), gains) + batch_norm(conv(x, 2 * w), gains)), w)


def _after_a_join(x, w, gains):
    skip = conv(x, w)
    joined = jnp.concatenate([conv(group_norm(skip, gains), w), skip, jnp.sin(x[..., :4])], -1)
    return conv(group_norm(joined, jnp.tile(gains, 3)[:, :36], 3), jnp.tile(w, (3, 1))[:, :, :36])


def _with_steps_read(x, w, gains):
    y = conv(x, w)
    centered = y - y.mean(SPACE, keepdims=True)
    squares = centered**2
    return conv(centered * lax.rsqrt(squares.mean(SPACE, keepdims=True)), w), centered, squares


def _padded(x, w, gains):
    y = jnp.pad(jnp.tanh(batch_norm(conv(x, w), gains)), [(0, 0), (1, 1), (1, 1), (0, 0)], "wrap")
    return lax.conv_general_dilated(y, w, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC"))


def _prelu(x, w, gains):
    y = batch_norm(conv(x, w), gains)
    return conv(jnp.where(y > 0, y, y * per_channel(gains[0], y)), w)


SURROUNDINGS = {
    "the input is read again": (_read_twice, BETWEEN),
    "two norms are added": (_projected, {"conv": 2, "conv_input_grad": 2, "norm_grad": 1}),
    "the input is a join": (_after_a_join, {"conv": 2, "norm": 1, "conv_input_grad": 2}),
    "its steps are read again": (_with_steps_read, BETWEEN),
    "circular padding follows": (_padded, BETWEEN),
    "a flip and a pad follow": (
        lambda x, w, gains: conv(
            jnp.pad(batch_norm(conv(x, w), gains)[:, ::-1], [(0, 0), (1, 0), (0, 0), (0, 0)]), w
        ),
        {"conv": 1, "norm_grad": 1},
    ),
    "the activation has weights": (_prelu, {"conv": 1, "norm_grad": 1}),
    "a gate follows": (
        lambda x, w, gains: conv(_gated(jax.nn.silu(batch_norm(conv(x, w), gains)), gains), w),
        {"conv": 1, "norm": 1, "conv_input_grad": 1, "norm_grad": 1},
    ),
    "activations come first": (
        lambda x, w, gains: jax.nn.gelu(conv(batch_norm(jax.nn.relu(conv(x, w)), gains), w)),
        BETWEEN,
    ),
    "silu comes before a gate": (
        lambda x, w, gains: conv(
            _gated(jax.nn.silu(conv(x, w) * per_channel(gains[1], x)), gains), w
        ),
        {"norm": 1, "conv_input_grad": 1},
    ),
    "a residual comes before silu": (
        lambda x, w, gains: conv(jax.nn.silu(group_norm(x, gains) + x * x), w, stride=2),
        {"norm": 1, "conv_input_grad": 1},
    ),
}


@pytest.mark.half_slow
@pytest.mark.parametrize("name", SURROUNDINGS)
def test_what_surrounds_a_norm(name):
    function, wanted = SURROUNDINGS[name]
    assert passes(function, *inputs()) == wanted
    assert_same(function, inputs())


def test_in_inference_a_gate_pools_in_the_epilogue():
    rows = jaxplay.explain(
        jaxplay.accelerate(SURROUNDINGS["silu comes before a gate"][0]), *inputs((8, 64, 64, WIDTH))
    ).rows
    assert [row.op for row in rows] == ["conv", "conv"]
    assert rows[0].reasons[-1] == "it also sums a norm's statistics."


def test_an_export_with_any_batch():
    def layers(x, w, gains):
        return conv(jax.nn.relu(batch_norm(conv(x, w), gains)), w)

    x, *rest = inputs()
    images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, ...", like=x.shape), x.dtype)
    exported = jax.export.export(jax.jit(jaxplay.accelerate(layers)))(images, *rest)
    np.testing.assert_allclose(exported.call(x, *rest), layers(x, *rest), atol=1e-5)


def _masked(y, _):
    present = (jnp.arange(y.shape[1]) < 4)[None, :, None, None]
    mean = y.mean(SPACE, keepdims=True, where=present)
    return (y - mean) * lax.rsqrt(y.var(SPACE, keepdims=True, where=present))


LOOKALIKES = {
    "masked": _masked,
    "over the channels": lambda y, _: standardised(y, -1),
    "over the rows": lambda y, _: standardised(y, 1),
    "over the batch": lambda y, _: standardised(y, 0),
    "only centered": lambda y, _: y - y.mean(SPACE, keepdims=True),
    "by the largest": lambda y, _: y / jnp.abs(y).max(SPACE, keepdims=True),
    "a gain for each pixel": lambda y, _: y * (y.mean(SPACE, keepdims=True) * y[..., :1]),
    "a quotient": lambda y, _: y.mean(SPACE, keepdims=True) / (9 + y),
}


@pytest.mark.half_slow
@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_resembles_a_norm_stays(name):
    def layers(x, w, gains):
        return conv(LOOKALIKES[name](conv(x, w), gains), w)

    assert not passes(layers, *inputs())
    assert_same(layers, inputs())


def _weighted(y, _):
    present = (jnp.arange(y.shape[1]) < 4)[None, :, None, None].astype(y.dtype)
    return y * lax.rsqrt((y * y * present).sum(SPACE, keepdims=True))


def _in_a_loop(y, gains):
    return lax.fori_loop(0, 2, lambda _, y: jax.checkpoint(group_norm)(y, gains), y)


def test_a_norm_with_no_convolution_in_its_loop_keeps_its_results():
    assert_same(lambda x, w, gains: conv(_in_a_loop(conv(x, w), gains), w), inputs())


@pytest.mark.parametrize(
    ("norm", "transformed", "words"),
    [
        (_masked, lambda f: training(jaxplay.accelerate(f)), ["it has a mask"]),
        (_weighted, jaxplay.accelerate, ["it has a mask"]),
        (group_norm, lambda f: jaxplay.accelerate(training(f)), ["Write grad(accelerate(f))"]),
        (lambda y, _: y / jnp.sqrt((y**4).sum(SPACE))[:, None, None], jaxplay.accelerate, ["only"]),
        (jax.checkpoint(group_norm), jaxplay.accelerate, ["holds no convolution"]),
        # The backward computes it again.
        (_in_a_loop, lambda f: training(jaxplay.accelerate(f)), ["holds no convolution"] * 2),
        (jax.checkpoint(_masked), jaxplay.accelerate, ["it has a mask"]),
        (LOOKALIKES["over the channels"], jaxplay.accelerate, []),
        (group_norm, lambda f: f, []),
    ],
)
def test_explain_says_why_a_norm_stays(norm, transformed, words):
    function = transformed(lambda x, w, gains: conv(norm(conv(x, w), gains), w))
    report = jaxplay.explain(function, *inputs())
    rows = [row for row in report.rows if row.op == "norm"]
    assert [row.backend for row in rows] == ["xla"] * len(words)
    assert all(each in row.reasons[0] and each in str(report) for each, row in zip(words, rows))


def _own(x, w, **options):
    return jaxplay.conv(x, w, padding="SAME", **options)


def _own_channels_first(x, w, gains):
    def first(x):
        return jaxplay.conv_general_dilated(
            x, w, (1, 1), "SAME", None, None, ("NCHW", "HWIO", "NCHW")
        )

    return first(jax.nn.relu(standardised(first(jnp.moveaxis(x, -1, 1)), (0, 2, 3))))


@pytest.mark.half_slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, gains: _own(jax.nn.silu(group_norm(_own(x, w), gains)), w),
        lambda x, w, gains: _own(
            batch_norm(_own(x, w, bias=gains[0]), gains), w, activation=jnp.tanh
        ),
        _own_channels_first,
    ],
)
def test_between_jaxplays_own_convolutions(function):
    assert passes(function, *inputs()) == BETWEEN
    assert_same(function, inputs())


def drawn_like(tree):
    leaves, structure = jax.tree.flatten(tree)
    drawn = normal([np.shape(each) for each in leaves], np.float32, seed=5)
    return structure.unflatten([x + y / 9 for x, y in zip(leaves, drawn)])


@pytest.mark.half_slow
@pytest.mark.parametrize("space", [(9,), (5, 6), (3, 4, 5)], ids=str)
@pytest.mark.parametrize(
    "norm",
    [nn.BatchNorm(False, momentum=0.5), nn.GroupNorm(4), nn.InstanceNorm(use_fast_variance=False)],
    ids=lambda norm: type(norm).__name__,
)
def test_linen(norm, space):
    taps, (x,) = (3,) * len(space), normal([(3, *space, 4)], np.float32)
    model = nn.Sequential([nn.Conv(WIDTH, taps), norm, nn.relu, nn.Conv(8, taps)])

    def apply(variables, x):
        return model.apply(variables, x, mutable="batch_stats")

    variables = drawn_like(model.init(jax.random.key(0), x))
    assert passes(apply, variables, x) == BETWEEN
    assert_same(apply, (variables, x))


def test_nnx_updates_its_running_statistics(nnx):
    def make():
        rngs = {"rngs": nnx.Rngs(0)}
        return nnx.Sequential(nnx.Conv(4, 8, (3, 3), **rngs), nnx.BatchNorm(8, **rngs), nnx.relu)

    (x,), stock, fast = normal([(3, 5, 6, 4)], np.float32), make(), make()
    assert jaxplay.explain(jaxplay.accelerate(fast), x).rows[0].reasons[-1].endswith("statistics.")
    np.testing.assert_allclose(jaxplay.accelerate(fast)(x), stock(x), atol=1e-5)
    for name in ("mean", "var"):
        ours, theirs = (getattr(model.layers[1], name)[...] for model in (fast, stock))
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize("inside", [True, False], ids=["vmap inside", "vmap outside"])
def test_equinox(inside):
    keys, (x,) = jax.random.split(jax.random.key(0), 3), normal([(3, 4, 6, 6)], np.float32)
    options = {"padding": "SAME", "padding_mode": "CIRCULAR"}
    layers = [
        eqx.nn.Conv2d(4, 8, 3, key=keys[0], **options),
        eqx.nn.GroupNorm(2, 8),
        eqx.nn.Lambda(jax.nn.gelu),
        eqx.nn.Conv2d(8, 8, 3, key=keys[1], **options),
        eqx.nn.BatchNorm(8, "batch", mode="batch"),
        eqx.nn.Conv2d(8, 2, 1, key=keys[2]),
    ]
    model, state = eqx.nn.make_with_state(eqx.nn.Sequential)(layers)
    weights, rest = eqx.partition(model, eqx.is_inexact_array)

    def one(weights, x):
        y, new = eqx.combine(weights, rest)(x, jax.tree.map(lambda each: each, state))
        return y, [each for each in jax.tree.leaves(new) if each.dtype == np.float32]

    def mapped(function):
        return jax.vmap(function, (None, 0), axis_name="batch")

    fast = jaxplay.accelerate(mapped(one)) if inside else mapped(jaxplay.accelerate(one))
    assert passes(fast, weights, x, rewrite=lambda f: f) == {"conv": 2, "conv_input_grad": 2}
    assert_same(mapped(one), (drawn_like(weights), x), accelerated=fast)
