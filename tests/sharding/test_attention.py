"""Under `jit`, each device's attention kernel sees only its share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxplay
from tests.sharding.meshes import checked, kernel_operands, kinds, mesh_of, placed, traffic
from tests.support.helpers import assert_close, normal

pytestmark = pytest.mark.emulator

HEADS, SEQUENCE = P(None, None, "x"), P(None, "x")
attend = functools.partial(jaxplay.dot_product_attention, implementation="efficient")
causal = functools.partial(attend, is_causal=True)


def inputs(queries, keys, heads, key_heads, *others):
    shapes = [(2, queries, heads, 16), *[(2, keys, key_heads, 16)] * 2, *others]
    return normal(shapes, np.float16)


def with_every_option(q, k, v, sinks, table, backend="efficient"):
    queries, keys = q.shape[1], k.shape[1]
    return jaxplay.dot_product_attention(
        *(q, k, v),
        is_causal=True,
        query_offset=np.array([keys - queries, keys - queries - 3]),
        local_window_size=(40, None),
        key_value_seq_lengths=np.array([keys, keys - 9]),
        segment_ids=(np.arange(keys - queries, keys) // 50, np.arange(keys) // 50),
        sinks=sinks,
        dropout_rate=0.25,
        dropout_key=jax.random.key(0),
        score_mod=lambda score, b, h, i, j: score + table[(i - 2 * j) % 7],
        implementation=backend,
    )


@kinds
@pytest.mark.half_slow
@pytest.mark.parametrize(
    ("devices", "heads", "key_heads", "local"),
    [(8, 16, 2, 1), (4, 12, 3, 3), (2, 12, 3, 3), (2, 8, 4, 2)],
)
def test_query_heads_are_split_over_more_devices_than_divide_the_key_heads(
    kind, devices, heads, key_heads, local
):
    arrays, specs = inputs(16, 16, heads, key_heads), [HEADS, P(), P()]
    text = checked(causal, arrays, specs, mesh_of(kind, x=devices))
    wanted = {((2, 16, heads // devices, 16), (2, 16, local, 16))}
    assert kernel_operands(text, "fwd") == kernel_operands(text, "bwd") == wanted


@kinds
def test_key_heads_split_over_one_of_the_querys_two_axes_stay_there(kind):
    specs = [P(None, None, ("x", "y")), HEADS, HEADS]
    text = checked(causal, inputs(16, 16, 8, 4), specs, mesh_of(kind, x=2, y=4))
    assert kernel_operands(text, "fwd") == {((2, 16, 1, 16), (2, 16, 1, 16))}
    assert kind == "auto" or set(traffic(text)) == {"all-reduce"}  # XLA may re-split a gradient.


@kinds
@pytest.mark.half_slow
@pytest.mark.parametrize("devices", [2, 4, 8])
def test_a_split_sequence_keeps_its_queries_and_gathers_the_keys(kind, devices):
    arrays, specs = inputs(64, 64, 4, 2, (4,), (7,)), [SEQUENCE] * 3 + [P()] * 2
    text = checked(with_every_option, arrays, specs, mesh_of(kind, x=devices))
    wanted = {((2, 64 // devices, 4, 16), (2, 64, 2, 16))}
    assert kernel_operands(text, "fwd") == kernel_operands(text, "bwd") == wanted


@pytest.mark.slow
def test_a_split_sequence_takes_a_bias_and_every_derivative():
    def penalty(q, k, v, bias):
        first = jax.grad(lambda q: (causal(q, k, v, bias).astype(np.float32) ** 2).sum())(q)
        return first + jax.jvp(lambda k: causal(q, k, v, bias), [k], [v])[1]

    specs = [P(None, ("y", "x"))] * 3 + [P()]
    checked(penalty, inputs(32, 32, 2, 2, (1, 2, 32, 32)), specs, mesh_of(x=2, y=2), tolerance=2e-2)


@kinds
@pytest.mark.half_slow
@pytest.mark.parametrize(("devices", "queries"), [(2, 1), (4, 3), (8, 1)])
def test_a_split_cache_stays_where_it_is(kind, devices, queries):
    arrays, specs = inputs(queries, 128, 4, 2, (4,), (7,)), [P(), SEQUENCE, SEQUENCE, P(), P()]
    text = checked(with_every_option, arrays, specs, mesh_of(kind, x=devices))
    assert kernel_operands(text, "fwd") == {((2, queries, 4, 16), (2, 128 // devices, 2, 16))}
    assert set(traffic(text)) == {"all-reduce"}
    assert traffic(text)["all-reduce"] < 3 * arrays[0].size + 64


def test_a_split_cache_counts_its_keys_beside_a_huge_bias():
    def hidden(q, k, v):
        return attend(q, k, v, jnp.full((1, 1, 1, 64), -1e30), key_value_seq_lengths=40)

    checked(hidden, inputs(1, 64, 2, 2), [P(), SEQUENCE, SEQUENCE], mesh_of(x=4), trains=False)


@kinds
@pytest.mark.half_slow
def test_math_runs_on_a_split_cache_where_it_is(kind):
    arrays, specs = inputs(3, 128, 4, 2, (4,), (7,)), [P(), SEQUENCE, SEQUENCE, P(), P()]
    on_math = functools.partial(with_every_option, backend="math")
    assert set(traffic(checked(on_math, arrays, specs, mesh_of(kind, x=4)))) == {"all-reduce"}


@kinds
@pytest.mark.half_slow
def test_each_device_chooses_for_its_own_share(kind):
    """The whole call would go to `flash`, but a device has so few keys that `efficient` wins."""
    arrays, specs = [np.tile(x, 4) for x in inputs(72, 256, 8, 8)], [P(), SEQUENCE, SEQUENCE]
    automatic, mesh = jaxplay.dot_product_attention, mesh_of(kind, x=8)
    assert jaxplay.explain(automatic, *arrays).rows[0].backend == "flash"
    assert jaxplay.explain(automatic, *placed(arrays, specs, mesh)).rows[0].backend == "efficient"
    text = checked(automatic, arrays, specs, mesh, attend, trains=False)
    assert kernel_operands(text, "efficient_attention_fwd") == {((2, 72, 8, 64), (2, 32, 8, 64))}


@pytest.mark.slow
def test_a_pool_of_two_heads_serves_eight_devices():
    def decode(q, pool):
        table, lengths = np.arange(4).reshape(2, 2), np.array([20, 31])
        return jaxplay.paged_attention(q, pool, pool, table, lengths, implementation="efficient")

    arrays = normal([(2, 1, 8, 16), (4, 16, 2, 16)], np.float16)
    specs = [P(None, None, ("x", "y")), HEADS]
    text = checked(decode, arrays, specs, mesh_of(x=2, y=4), trains=False)
    assert not traffic(text)


@kinds
def test_repeated_work_is_named_once_and_shown_by_explain(kind):
    arrays = inputs(16, 16, 2, 2)
    split = placed(arrays, [P(None, None, None, "model")] * 3, mesh_of(kind, model=2))
    (row,) = jaxplay.explain(causal, *split).rows
    words = r"2 devices along mesh axis 'model' do the same work, as query .* axis 3\. Split the"
    with pytest.warns(UserWarning, match=words) as caught:
        got = jax.jit(lambda q, k, v: causal(causal(q, k, v), k, v))(*split)
    assert [str(each.message).partition(", ")[2] for each in caught] == [row.reasons[-1]]
    assert_close(got, causal(causal(*arrays), *arrays[1:]), 1e-2)

    (row,) = jaxplay.explain(causal, *placed(arrays, [SEQUENCE] * 3, mesh_of(kind, x=2))).rows
    assert not any("same work" in reason for reason in row.reasons)


@kinds
@pytest.mark.half_slow
@pytest.mark.parametrize("spec", [P("x"), HEADS], ids=["batch", "heads"])
@pytest.mark.parametrize("backend", ["efficient", "math"])
def test_sparse_attention_needs_no_traffic(kind, spec, backend):
    lists = np.random.default_rng(0).integers(-2, 30, (2, 3, 2, 9), np.int32)

    def sparse(q, k, v):
        return jaxplay.sparse_attention(q, k, v, lists, implementation=backend)

    assert not traffic(checked(sparse, inputs(3, 30, 4, 2), [spec] * 3, mesh_of(kind, x=2)))


@kinds
@pytest.mark.half_slow
@pytest.mark.parametrize("backend", ["efficient", "math"])
def test_sparse_attention_of_latents_that_split_heads_share(kind, backend):
    lists = np.random.default_rng(0).integers(-2, 30, (2, 3, 1, 9), np.int32)

    def sparse(q, k):
        return jaxplay.sparse_attention(q, k, None, lists, value_size=8, implementation=backend)

    text = checked(sparse, inputs(3, 30, 4, 1)[:2], [HEADS, P()], mesh_of(kind, x=2))
    assert set(traffic(text)) == {"all-reduce"}


@kinds
@pytest.mark.half_slow
@pytest.mark.parametrize(
    "specs",
    [[HEADS] * 3, [SEQUENCE, P(), P()], [P(), SEQUENCE, SEQUENCE]],
    ids=["heads", "queries", "keys"],
)
def test_the_largest_logit(kind, specs):
    logged = functools.partial(attend, return_max_logit=True)
    checked(logged, inputs(16, 256, 4, 2), specs, mesh_of(kind, x=2))
