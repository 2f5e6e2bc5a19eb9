"""Sinks, sums of products, merges and their kin: what is fused, and what it stores."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxplay
from benchmarks.workloads import forms
from benchmarks.workloads.forms import scores, weighted
from jaxplay import accelerate
from tests.rewrite.accelerate.checks import (
    assert_same,
    equations,
    fused_calls,
    largest_array,
    options_of,
)
from tests.sharding.meshes import checked, kinds, mesh_of, traffic
from tests.support.helpers import normal, shaped, training

# Each form, with its number of fused calls and whether those give their log-sum-exps.
FORMS = {
    forms.sink_column: (1, True),
    forms.sink_term: (1, True),
    forms.sink_by_log_sum_exp: (1, True),
    forms.latent: (1, False),
    forms.products_with_their_own_scales: (1, False),
    forms.joined_scores: (2, True),
    forms.joined_scores_on_whole_values: (2, True),
    forms.a_cache_and_the_new_token: (1, True),
    forms.merged_by_maxima_and_sums: (2, True),
    forms.merged_by_log_sum_exps: (2, True),
    forms.differential: (2, False),
    forms.base_two_with_an_epsilon: (1, False),
    forms.guarded_against_empty_rows: (1, False),
    forms.below_the_largest_of_all: (1, False),
    forms.with_a_factor_for_each_head: (1, False),
}
pytestmark = pytest.mark.usefixtures("cpu_unless_marked")
every_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: form.__name__)


def inputs(length=12, size=16, dtype=np.float32):
    return [*normal([(2, length, 4, size)] * 3, dtype), *normal([(4,)], np.float32, seed=1)]


@every_form
def test_it_is_fused_in_linear_memory(form):
    large = [*[shaped(2, 4096, 4, 64)] * 3, shaped(4, dtype=np.float32)]
    count, has_residual = FORMS[form]
    calls = fused_calls(form, *large)
    assert [call.params["spec"].returns_residual for call in calls] == [has_residual] * count
    assert {call.invars[0].aval.dtype for call in calls} == {np.dtype(jnp.bfloat16)}
    assert largest_array(training(accelerate(form)), *large) <= 2 * 4096 * 4 * 64


@pytest.mark.half_slow
@every_form
def test_its_results_and_gradients_are_the_originals(form):
    assert_same(form, inputs())


@pytest.mark.kernel
@pytest.mark.slow
@every_form
def test_on_the_kernels(form):
    assert_same(form, inputs(80, 64, jnp.bfloat16), 0.04)


@pytest.mark.parametrize("form", [forms.sink_column, forms.merged_by_maxima_and_sums])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_huge_logits_overflow_nothing(form, dtype):
    q, k, v, sinks = inputs(dtype=dtype)
    q = (q * 1e5).astype(dtype)
    got, wanted = (
        accelerate(form)(q, k, v, sinks),
        form(*(x.astype("f4") for x in (q, k, v)), sinks),
    )
    np.testing.assert_allclose(got.astype("f4"), wanted, atol=0.02)


@pytest.mark.parametrize("backend", ["math", pytest.param("efficient", marks=pytest.mark.kernel)])
def test_a_row_that_is_hidden_in_every_part_gives_the_mean_of_all_values(backend):
    q, k, v, sinks = inputs()
    rows = (np.arange(12) % 3 > 0)[None, None, :, None]
    form = functools.partial(
        forms.merged_by_maxima_and_sums, mask=lambda x: jnp.where(rows, x, -1e9)
    )
    with jaxplay.backends.cuda.sdpa_kernel(jaxplay.backends.cuda.SDPBackend(backend)):
        assert len(fused_calls(form, q, k, v, sinks)) == 2
        got = accelerate(form)(q, k, v, sinks)
    np.testing.assert_allclose(got[:, 0], v.mean(1), atol=2e-3)


@kinds
@pytest.mark.half_slow
@pytest.mark.parametrize("form", [forms.sink_column, forms.joined_scores, forms.differential])
def test_on_several_devices(kind, form):
    mesh, (*arrays, sinks) = mesh_of(kind, x=2), inputs()

    def attend(q, k, v):
        inner = jax.sharding.auto_axes(form, out_sharding=P("x")) if kind == "explicit" else form
        return inner(q, k, v, sinks)

    with jax.set_mesh(mesh):
        plain = jax.jit(lambda *x: form(*x, sinks))
        text = checked(accelerate(attend), arrays, [P("x")] * 3, mesh, lambda *x: plain(*x), 1e-4)
    assert not traffic(text)


def triangle(q, k, v, pair, w):
    """AlphaFold's attention along each row of a square, with a bias from the whole square."""
    x = jnp.einsum("rqhd,rkhd->rhqk", q, k) + jnp.einsum("qkc,ch->hqk", pair, w)[None]
    return jnp.einsum("rhqk,rkhd->rqhd", jax.nn.softmax(x), v)


def one_hot_bias(q, k, v, buckets, table):
    bias = jnp.einsum("hb,qkb->hqk", table, jax.nn.one_hot(buckets, table.shape[1], dtype=q.dtype))
    return weighted(jax.nn.softmax(scores(q, k) + bias[None]), v)


@pytest.mark.parametrize(
    ("attend", "others"),
    [
        (triangle, [shaped(384, 384, 128), shaped(128, 4)]),
        (one_hot_bias, [shaped(384, 384, dtype="i4"), shaped(4, 128)]),
    ],
)
def test_a_biass_own_product_is_not_taken_for_the_scores(attend, others):
    arrays = [*[shaped(384, 384, 4, 32)] * 3, *others]
    (call,) = fused_calls(attend, *arrays)
    assert [var.aval.shape for var in call.invars] == [(384, 384, 4, 32)] * 3 + [(1, 4, 384, 384)]
    assert largest_array(accelerate(attend), *arrays) <= 384 * 384 * 128


@pytest.mark.parametrize("spelling", [forms.repeated, forms.grouped, forms.by_jax])
def test_a_decoding_step_has_one_query_and_a_mask_of_keys(spelling):
    cache = shaped(4, 512, 2, 64)
    (call,) = fused_calls(spelling, shaped(4, 1, 8, 64), cache, cache, shaped(4, 512, dtype=bool))
    assert call.invars[0].aval.shape == (4, 1, 8, 64)
    assert call.invars[call.params["names"].index("mask")].aval.shape == (4, 1, 1, 512)


def test_a_bias_after_a_rounded_mask_is_still_a_bias():
    """The first row of pairs is all padding. Rounding swallows its scores, however large."""
    present = np.arange(24) < 8 * np.arange(4)[:, None]
    q, k, v, bias = normal([*[(4, 24, 2, 16)] * 3, (2, 24, 24)], jnp.bfloat16)
    q[0] *= 100

    def attend(q, k, v, bias):
        return forms.along_rows(q, k, v, bias, present)

    (call,) = fused_calls(attend, q, k, v, bias)
    assert "bias" in options_of(call)
    assert_same(attend, [q, k, v, bias], tolerance=3e-2)


@pytest.mark.parametrize("spelling", [forms.repeated, forms.grouped, forms.by_jax])
@pytest.mark.parametrize("heads_first", [False, True])
def test_a_decoding_step_reads_its_cache_in_place(spelling, heads_first):
    def step(q, k, v, visible):
        return spelling(q, *(x.swapaxes(1, 2) if heads_first else x for x in (k, v)), visible)

    cache = shaped(16, 8, 8192, 128) if heads_first else shaped(16, 8192, 8, 128)
    arrays = shaped(16, 1, 32, 128), cache, cache, shaped(16, 8192, dtype=bool)
    assert len(fused_calls(step, *arrays)) == 1
    for eqn in equations(jax.make_jaxpr(accelerate(step))(*arrays)):
        if eqn.primitive.name == "transpose":
            assert eqn.outvars[0].aval.size < 16 * 8192 * 128


def with_features_first(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("btnh,bnhs->bnts", q, k))
    return jnp.einsum("bnts,bnhs->btnh", weights, v)


def with_values_for_each_query(q, k, pair):
    return jnp.einsum("bnts,btsc->btnc", jax.nn.softmax(scores(q, k)), pair)


@pytest.mark.parametrize(
    ("attend", "shapes"),
    [
        (with_features_first, [(4, 1, 8, 64), *[(4, 8, 64, 4096)] * 2]),
        (with_values_for_each_query, [*[(1, 256, 12, 16)] * 2, (1, 256, 256, 128)]),
    ],
)
def test_a_rewrite_that_would_copy_more_than_it_saves_is_called_off(attend, shapes):
    report = jaxplay.explain(accelerate(attend), *(shaped(*shape) for shape in shapes))
    assert [row.op for row in report.rows] == ["matmul"] * 2
    assert re.search(r"not fused: fusing it would copy [\d.]+ MB", str(report))


def test_latent_decoding_leaves_its_two_caches_apart():
    def step(q, q_rope, cache, rope):
        x = jnp.einsum("bnc,bsc->bns", q, cache) + jnp.einsum("bnr,bsr->bns", q_rope, rope)
        return jnp.einsum("bns,bsc->bnc", jax.nn.softmax(x), cache)

    arrays = shaped(8, 16, 256), shaped(8, 16, 64), shaped(8, 4096, 256), shaped(8, 4096, 64)
    (call,) = fused_calls(step, *arrays)
    assert (call.invars[1].aval.shape[-1], call.params["names"][3]) == (256, "bias")


def online(q, k, v):
    def step(carry, block):
        top, total, output = carry
        x = scores(q, block[0])
        new = jnp.maximum(top, x.max(-1, keepdims=True))
        e, old = jnp.exp(x - new), jnp.exp(top - new)
        output = output * forms.by_query(old) + weighted(e, block[1])
        return (new, total * old + e.sum(-1, keepdims=True), output), None

    rows = jnp.zeros((len(q), q.shape[2], q.shape[1], 1))
    blocks = [jnp.stack(jnp.split(x, 3, 1)) for x in (k, v)]
    _, total, output = jax.lax.scan(step, (rows - 1e9, rows, 0 * q), blocks)[0]
    return output / forms.by_query(total)


def checkpointed_softmax(q, k, v):
    return weighted(jax.checkpoint(jax.nn.softmax)(scores(q, k)), v)


def talking_heads(q, k, v):
    weights = jax.nn.softmax(scores(q, k))
    return weighted(jnp.einsum("bnts,nm->bmts", weights, q[0, :4, 0, :4]), v)


def top_k(q, k, v):
    x = scores(q, k)
    return weighted(jax.nn.softmax(jnp.where(x >= jax.lax.top_k(x, 3)[0][..., -1:], x, -1e9)), v)


@pytest.mark.half_slow
@pytest.mark.parametrize("attend", [online, checkpointed_softmax, talking_heads, top_k])
def test_no_softmax_between_two_products_is_missed_in_silence(attend):
    arrays = inputs()[:3]
    first, second, *_ = jaxplay.explain(accelerate(attend), *arrays).rows
    for row in (first, second):
        assert re.search(r"^this attention is not fused: .*\. [A-Z].*\.$", row.reasons[-1])
    assert_same(attend, arrays)


def test_a_softmax_that_only_gates_is_not_called_attention():
    def model(x, w):
        gates = jax.nn.softmax(x @ w[:, :2])
        return (gates[..., None] * x[..., None, :]).sum(-2) @ w

    assert "attention" not in str(jaxplay.explain(model, *normal([(4, 8), (8, 8)], np.float32)))
