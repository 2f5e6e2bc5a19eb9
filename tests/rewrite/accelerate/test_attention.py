"""What `accelerate` makes of attention: in libraries, in transformations, and where it must not."""

import functools
import re

import equinox
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxplay
from jaxplay import accelerate
from tests.rewrite.accelerate.checks import assert_same, fused_calls, options_of
from tests.support.helpers import lower_for_cuda, normal, on_kernel, recording, shaped, training

pytestmark = pytest.mark.usefixtures("cpu_unless_marked")

Q, K, V, BIAS = normal([(2, 12, 4, 8), (2, 12, 2, 8), (2, 12, 2, 8), (1, 4, 12, 12)], np.float32)
FLAGS, LENGTHS = (BIAS[:, :1] > 0) & (np.arange(12) != 5)[None, None, :, None], np.int32([7, 0])
CAUSAL = (None, 0)


def by_hand(q, k, v, change=lambda x: x, finish=None):
    scores = jnp.einsum("btnh,bsnh->bnts", q, k) / q.shape[-1] ** 0.5
    weights = jax.nn.softmax(change(scores).astype(np.float32)).astype(v.dtype)
    output = jnp.einsum("bnts,bsnh->btnh", weights, v)
    return output if finish is None else finish(output, weights)


def causal(scores):
    return jnp.where(jnp.tri(scores.shape[-1], dtype=bool)[None, None], scores, -1e9)


def stock(q, k, v):
    return by_hand(q, k, v, causal)


@pytest.mark.half_slow
@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        (lambda *_: {}, set()),
        (lambda *_: {"is_causal": True, "scale": 0.3}, {CAUSAL}),
        (lambda *_: {"local_window_size": (3, 1)}, {(-3, 1)}),
        (lambda bias, *_: {"bias": bias}, {"bias"}),
        (lambda _, flags, __: {"mask": flags}, {"mask"}),
        (lambda bias, flags, _: {"bias": bias, "mask": flags}, {"bias", "mask", "score_mod"}),
        (
            lambda *x: {"query_seq_lengths": x[2], "key_value_seq_lengths": x[2] + 1},
            {"mask_mod", "score_mod"},
        ),
        (lambda *_: {"is_causal": True, "return_residual": True}, {CAUSAL}),
    ],
)
def test_jax_nn(options, wanted):
    def attend(q, k, v, *others):
        return jax.nn.dot_product_attention(q, k, v, **options(*others))

    inputs = Q, K, V, BIAS, FLAGS, LENGTHS
    with jax.numpy_rank_promotion("allow"):
        (call,) = fused_calls(attend, *inputs)
        assert options_of(call) == wanted
        assert [var.aval.shape for var in call.invars[:3]] == [Q.shape, K.shape, V.shape]
        assert_same(attend, inputs)


def test_flax_linen_with_padding_and_dropout():
    layer, (x,) = flax.linen.MultiHeadAttention(2, dropout_rate=0.25), normal([(2, 12, 8)], "f4")
    params = layer.init(jax.random.key(0), x, deterministic=True)

    def model(params, x, lengths):
        present = jnp.arange(12)[None] < lengths[:, None]
        masks = (
            flax.linen.make_causal_mask(present),
            flax.linen.make_attention_mask(present, present),
        )
        mask, rngs = flax.linen.combine_masks(*masks), {"dropout": jax.random.key(1)}
        return layer.apply(params, x, mask=mask, deterministic=False, rngs=rngs)

    (call,) = fused_calls(model, params, x, LENGTHS)
    assert options_of(call) == {"kept", "mask_mod", "score_mod"}
    assert_same(model, (params, x, LENGTHS))


def test_flax_nnx(nnx):
    layer = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
    (graph, state), (x,) = nnx.split(layer), normal([(2, 12, 8)], "f4")

    def model(state, x):
        return nnx.merge(graph, state)(x, mask=nnx.make_causal_mask(x[..., 0]))

    with jax.numpy_rank_promotion("allow"):
        assert [options_of(call) for call in fused_calls(model, state, x)] == [{CAUSAL}]
        assert_same(model, (state, x))


def test_equinox():
    layer = equinox.nn.MultiheadAttention(2, 8, key=jax.random.key(0))
    (params, rest), (x,) = equinox.partition(layer, equinox.is_array), normal([(2, 12, 8)], "f4")

    def model(params, x):
        attend = functools.partial(equinox.combine(params, rest), mask=jnp.tri(12, dtype=bool))
        return jax.vmap(attend)(x, x, x)

    assert [options_of(call) for call in fused_calls(model, params, x)] == [{CAUSAL}]
    assert_same(model, (params, x))


def divided_last(q, k, v):
    scores = jnp.einsum("btnh,bsnh->bnts", q, k)
    e = jnp.exp(scores - scores.max(-1, keepdims=True))
    return jnp.einsum("bnts,bsnh->btnh", e, v) / e.sum(-1).swapaxes(1, 2)[..., None]


def with_where(q, k, v):
    weights = jax.nn.softmax(
        jnp.einsum("btnh,bsnh->bnts", q, k), where=q[:, None, None, :, 0, 0] > 0
    )
    return jnp.einsum("bnts,bsnh->btnh", weights, v)


def in_three_calls(q, k, v):
    scores = jax.jit(lambda q, k: (jnp.einsum("btnh,bsnh->bnts", q, k), 2 * k))
    weights, values = jax.jit(lambda x, y: (jax.nn.softmax(causal(x)), y + v))(*scores(q, k))
    return jax.jit(lambda w, v: jnp.einsum("bnts,bsnh->btnh", w, v) + 1)(weights, values)


def on_a_grid(q, k, v):
    q, k, v = (x.reshape(2, 3, 4, 4, 8) for x in (q, k, v))
    weights = jax.nn.softmax(jnp.einsum("bxynh,bijnh->bnxyij", q, k), (-1, -2))
    return jnp.einsum("bnxyij,bijnh->bxynh", weights, v)


def with_a_mask_from_outside(wrap):
    def attend(q, k, v):
        mask = jnp.tri(12, dtype=bool)[None, None]
        return wrap(lambda q, mask: by_hand(q, k, v, lambda x: jnp.where(mask, x, -1e9)))(q, mask)

    return attend


def in_a_scan(layer):
    return lambda q, mask: jax.lax.scan(lambda x, _: (layer(x, mask), None), q, length=2)[0]


def with_weights_that_nobody_uses(q, k, v):
    return jax.checkpoint(functools.partial(by_hand, finish=lambda *both: both))(q, k, v)[0]


@pytest.mark.half_slow
@pytest.mark.parametrize(
    ("attend", "wanted"),
    [
        (divided_last, set()),
        (with_where, {"mask"}),
        (in_three_calls, {CAUSAL}),
        (on_a_grid, set()),
        (with_a_mask_from_outside(jax.checkpoint), {CAUSAL}),
        (with_a_mask_from_outside(in_a_scan), {CAUSAL}),
        (
            lambda *x: by_hand(*x, lambda s: s + np.triu(np.full((1, 1, 12, 12), -1e9, "f4"), 1)),
            {CAUSAL},
        ),
        (with_weights_that_nobody_uses, set()),
        (lambda *x: by_hand(*x, lambda s: causal(5 * jnp.tanh(s / 5))), {"soft_cap", CAUSAL}),
        (lambda *x: by_hand(*x, lambda s: jnp.tanh(causal(s))), {"score_mod"}),
        (
            lambda *x: by_hand(
                *x, lambda s: s + jnp.einsum("btnh,bsnh->bnts", x[0][..., :2], x[2][..., :2])
            ),
            {"bias"},
        ),
    ],
)
def test_other_spellings(attend, wanted):
    inputs = normal([Q.shape] * 3, np.float32)
    assert [options_of(call) for call in fused_calls(attend, *inputs)] == [wanted]
    assert_same(attend, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["math", on_kernel("flash"), on_kernel("efficient")])
@pytest.mark.parametrize("masking", ["select", "add", "array"])
def test_a_row_that_a_finite_constant_hides_gives_the_mean(backend, masking):
    q, k, v = normal([(2, 150, 2, 32)] * 3, jnp.bfloat16)
    present = np.arange(150) < np.array([[90], [0]])

    def attend(q, k, v, present, array):
        def change(scores):
            if masking == "add":
                return scores + jnp.where(present, 0, -1e9).astype(scores.dtype)[:, None, None]
            return jnp.where(array if masking == "array" else present[:, None, None], scores, -1e4)

        kept = jax.random.bernoulli(jax.random.key(0), 0.5, (1, 1, 150, 150))
        weights = jax.nn.softmax(change(jnp.einsum("btnh,bsnh->bnts", q, k) / 8).astype("f4"))
        return [
            jnp.einsum("bnts,bsnh->btnh", each.astype(v.dtype), v)
            for each in (
                jnp.where(kept, 2 * weights, 0),
                jax.nn.softmax(change(jnp.einsum("btnh,bsnh->bnts", k, q))),
            )
        ]

    inputs = q, k / 4, v, present, present[:, None, :, None] & present[:, None, None]
    with jaxplay.backends.cuda.sdpa_kernel(jaxplay.backends.cuda.SDPBackend(backend)):
        assert len(fused_calls(attend, *inputs)) == 2
        assert_same(attend, inputs, 0.04)
        mean = np.broadcast_to(v[1].astype("f4").mean(0), v[1].shape)
        np.testing.assert_allclose(accelerate(attend)(*inputs)[1][1].astype("f4"), mean, atol=2e-3)


@pytest.mark.parametrize(
    ("attend", "reason"),
    [
        (functools.partial(by_hand, finish=lambda *both: both), "also used elsewhere, or returned"),
        (training(stock), r"Use grad\(accelerate\(f\)\)"),
        (lambda *x: by_hand(*x, lambda s: s + s.mT), "two arrangements"),
        (lambda *x: by_hand(*(jnp.tile(each, 80) for each in x)), "heads have size 640"),
    ],
)
def test_what_it_leaves_alone_explain_accounts_for(attend, reason):
    inputs = normal([Q.shape] * 3, np.float32)
    report = jaxplay.explain(accelerate(attend), *inputs)
    assert {row.op for row in report.rows} == {"matmul"}
    assert re.search(f"this attention is not fused: .*{reason}", str(report))
    assert "Use jaxplay.accelerate" not in str(report)
    assert_same(attend, inputs)


def test_it_can_be_left_out_and_keeps_the_precision():
    def backends(function, **options):
        return [
            (x.op, x.tensor_cores)
            for x in jaxplay.explain(accelerate(function, **options), Q, Q, Q).rows
        ]

    def exact(*arrays):
        with jax.default_matmul_precision("highest"):
            return stock(*arrays)

    with jaxplay.backends.cuda.assume_device((9, 0)):
        assert [op for op, _ in backends(stock, ops=("conv", "matmul"))] == ["matmul"] * 2
    (call,) = fused_calls(exact, Q, Q, Q)
    assert call.params["policy"].arithmetic.precision == jax.lax.Precision.HIGHEST


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_with_autocast_in_either_order(dtype):
    cast = functools.partial(jaxplay.autocast, dtype=dtype)
    for function in (accelerate(cast(stock)), cast(accelerate(stock))):
        rows = jaxplay.explain(training(function), Q, Q, Q).rows
        assert [(x.op, x.dtype) for x in rows] == [
            (op, np.dtype(dtype).name) for op in ("attention", "attention_grad")
        ]
        assert_same(stock, normal([Q.shape] * 3, np.float32), 0.03, function)


@pytest.mark.parametrize("way", ["shard_map", "auto", "explicit"])
@pytest.mark.half_slow
def test_on_several_devices(way):
    kind = AxisType.Explicit if way == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("b", "h"), (kind, kind), devices=jax.devices("cpu")[:4])
    spec = P("b", None, "h")
    attend = (
        jax.shard_map(stock, mesh=mesh, in_specs=spec, out_specs=spec)
        if way == "shard_map"
        else stock
    )
    with jax.set_mesh(mesh):
        inputs = jax.device_put(normal([Q.shape] * 3, np.float32), NamedSharding(mesh, spec))
        assert len(fused_calls(attend, *inputs)) == 1
        step = jax.jit(training(accelerate(attend))).lower(*inputs).compile()
        assert not re.search("all-gather|all-to-all", step.as_text())
        for got, wanted in zip(
            *map(jax.tree.leaves, (step(*inputs), jax.jit(training(attend))(*inputs)))
        ):
            np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.nvrtc
def test_positions_are_never_materialised(hopper):
    def model(q, table, documents):
        i, j = jnp.arange(q.shape[1])[:, None], jnp.arange(q.shape[1])[None]
        bias = table[jnp.clip(j - i, -64, 64)].transpose(2, 0, 1)[None]
        mask = ((i >= j)[None] & (documents[:, :, None] == documents[:, None]))[:, None]
        return by_hand(q, q, q, lambda scores: jnp.where(mask, scores + bias, -1e9))

    inputs = shaped(2, 8192, 4, 64), shaped(129, 4), shaped(2, 8192, dtype="i4")
    with recording():
        text = lower_for_cuda(training(accelerate(model)), *inputs).as_text()
    assert "jaxplay_attention_bwd" in text
    assert "8192x8192" not in text


def test_a_users_own_rule_for_a_softmax_is_kept():
    @jax.custom_jvp
    def _softmax(x):
        return jax.nn.softmax(x)

    _softmax.defjvps(lambda tangent, weights, x: tangent)

    def attend(q, k, v):
        return _softmax(q @ k.swapaxes(-1, -2)) @ v

    inputs = normal([(2, 3, 8, 4)] * 3, np.float32)
    assert not fused_calls(attend, *inputs)
    assert_same(attend, inputs)
