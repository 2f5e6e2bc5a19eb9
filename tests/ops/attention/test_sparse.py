"""`sparse_attention`, against dense attention whose bias counts how often a key is listed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplay
from jaxplay import sparse_attention
from tests.ops.attention import derivatives
from tests.ops.attention.oracle import Formula, inputs_of
from tests.rewrite.accelerate.checks import largest_array
from tests.support.helpers import (
    assert_as_accurate,
    assert_close,
    normal,
    on_cpu,
    on_kernel,
    shaped,
    training,
    with_gradients,
)

backends = pytest.mark.parametrize("backend", ["math", on_kernel("efficient")])
on_latents = pytest.mark.parametrize("backend", ["math", *map(on_kernel, ("efficient", "flash"))])
WILD = [-1, -(2**31), 2**31 - 1, 10**6]


def lists_for(inputs, count, per_head=False):
    """Some are repeated, and some are padding on either side. The second query has no key."""
    (batch, queries), (keys, key_heads) = inputs["query"].shape[:2], inputs["key"].shape[1:3]
    shape = (batch, queries, key_heads if per_head else 1, count)
    lists = np.random.default_rng(4).integers(-3, keys + 3, shape, np.int32)
    lists[:, 1] = np.resize(WILD, count)
    return lists


def log_counts(lists, heads, keys):
    counts = (lists[..., None] == np.arange(keys)).sum(-2).swapaxes(1, 2)
    with np.errstate(divide="ignore"):
        return np.log(counts.repeat(heads // counts.shape[1], 1)).astype(np.float32)


def check(backend, inputs, lists, value_size=None, **settings):
    """Holds the output, the residual and every gradient to the contract's error bound."""
    query, key = inputs["query"], inputs["key"]
    dense = inputs | ({} if value_size is None else {"value": key[..., :value_size]})
    bias = log_counts(lists, query.shape[2], key.shape[1])
    formula = Formula(dense | {"bias": bias}, {})
    (d_output,) = normal([(*query.shape[:-1], dense["value"].shape[-1])], query.dtype, seed=1)
    cotangents = d_output, *normal([query.shape[:-1]], np.float32, seed=2)
    with on_cpu():
        plain = with_gradients(formula.plain, formula.inputs.values(), cotangents)
    names = ["output", "residual", *formula.inputs]
    exact, plain = (dict(zip(names, each)) for each in (formula.exact(*cotangents), plain))
    if value_size is not None:
        for each in (exact, plain):
            each["key"] = each["key"].copy()
            each["key"][..., :value_size] += each["value"]

    def attend(*arrays):
        x = {"value": None} | dict(zip(inputs, arrays))
        own = {"value_size": value_size, "return_residual": True, "implementation": backend}
        return sparse_attention(**x, indices=lists, **own, **settings)

    names = [*names[:2], *inputs]
    got = with_gradients(attend, inputs.values(), cotangents)
    assert [x.dtype for x in got] == [query.dtype, np.float32, *(x.dtype for x in inputs.values())]
    assert not got[0][:, 1].any()
    assert_as_accurate(got, *([x[n] for n in names] for x in (exact, plain)), names, query.dtype)


@backends
@pytest.mark.sanitize
@pytest.mark.parametrize(("count", "per_head"), [(70, False), (5, True), (300, True)])
def test_grouped_heads_with_wild_and_repeated_indices(backend, count, per_head):
    inputs = inputs_of(jnp.bfloat16, queries=5, keys=90, heads=6)
    inputs |= {"sinks": normal([(6,)], np.float32)[0], "scale": np.float32(0.2)}
    check(backend, inputs, lists_for(inputs, count, per_head))


def latents_of(dtype, **sizes):
    inputs = inputs_of(dtype, **sizes)
    del inputs["value"]
    return inputs


@on_latents
@pytest.mark.sanitize
@pytest.mark.half_slow
@pytest.mark.parametrize(("dtype", "heads"), [(jnp.bfloat16, 80), (np.float16, 3)])
def test_latents(backend, dtype, heads):
    inputs = latents_of(dtype, batch=1, queries=3, keys=50, heads=heads, key_heads=1, size=576)
    check(backend, inputs, lists_for(inputs, 140), value_size=512)


@on_latents
@pytest.mark.sanitize
@pytest.mark.half_slow
@pytest.mark.parametrize(("size", "value_size", "count"), [(136, 136, 700), (72, 8, 5)])
def test_grouped_latents_with_an_offset_and_long_runs_of_padding(backend, size, value_size, count):
    inputs = latents_of(jnp.bfloat16, queries=3, keys=90, heads=6, size=size)
    inputs |= {"sinks": normal([(6,)], np.float32)[0], "scale": np.float32(0.1)}
    inputs["key"][..., :4] = 200
    lists = lists_for(inputs, count, per_head=True)
    lists[..., 60:400] = -1
    with jaxplay.deterministic(count < 64):
        check(backend, inputs, lists, value_size=value_size)


@on_latents
def test_a_latent_that_is_not_listed_reaches_nothing(backend):
    q, k = latents_of(jnp.bfloat16, queries=5, keys=90, heads=6).values()
    lists = 1 + lists_for({"query": q, "key": k}, 70) % 80
    lists[..., ::3] = -1
    own = {"value": None, "indices": lists, "value_size": 16, "implementation": backend}
    attend = functools.partial(sparse_attention, **own)
    wanted = training(attend)(q, k)
    k[:, 0] = k[:, 81:] = np.nan
    assert_close(training(attend)(q, k), wanted, 1e-3)
    of_keys = training(functools.partial(attend, q))(k)
    assert_close(of_keys[1][0], wanted[1][1], 1e-3)


@backends
@pytest.mark.slow
@pytest.mark.parametrize(("size", "value_size"), [(7, 19), (128, 128), (256, 64)])
def test_any_head_size(backend, size, value_size):
    inputs = inputs_of(np.float16, queries=4, heads=2, size=size, value_size=value_size)
    check(backend, inputs, lists_for(inputs, 33))


@backends
@pytest.mark.slow
def test_float32(backend):
    inputs = inputs_of(np.float32, queries=4)
    check(backend, inputs, lists_for(inputs, 70), precision="highest")


@backends
def test_keys_that_share_a_large_offset(backend):
    inputs = inputs_of(jnp.bfloat16, queries=5, keys=90, heads=6)
    inputs["key"][..., :4] = 200
    inputs["value"] += 30
    check(backend, inputs, lists_for(inputs, 70))


@backends
def test_a_key_that_is_not_listed_reaches_nothing(backend):
    q, k, v = inputs_of(jnp.bfloat16, queries=5, keys=90, heads=6).values()
    lists = 1 + lists_for({"query": q, "key": k}, 70) % 80
    lists[..., ::3] = -1
    attend = training(functools.partial(sparse_attention, indices=lists, implementation=backend))
    wanted = attend(q, k, v)
    k[:, 0] = v[:, 0] = k[:, 81:] = v[:, 81:] = np.nan
    assert_close(attend(q, k, v), wanted, 1e-3)


@backends
def test_gradients_repeat_when_deterministic_in_any_order_of_the_queries(backend):
    inputs = inputs_of(jnp.bfloat16, queries=9, keys=20, heads=6)
    lists = lists_for(inputs, 70)
    with jaxplay.deterministic():
        check(backend, inputs, lists)
        step = jax.jit(
            lambda i, *x: training(lambda *x: sparse_attention(*x, i, implementation=backend))(*x)
        )
        q, k, v = inputs.values()
        order = slice(None, None, 1 if backend == "math" else -1)
        first, second = step(lists, q, k, v), step(lists[:, order], q[:, order], k, v)
    np.testing.assert_array_equal(first[1][1:], second[1][1:])


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.uint32, np.int8])
@pytest.mark.parametrize("x64", [False, True])
def test_an_index_of_any_integer_type_never_wraps_round(dtype, x64):
    q, k, v = inputs_of(np.float32, batch=1, queries=1, keys=9).values()
    wild = [2**32 + 3, np.iinfo(dtype).max] if np.iinfo(dtype).bits == 64 else [np.iinfo(dtype).max]
    with jax.enable_x64(x64):
        got = sparse_attention(q, k, v, np.array([[[[5, *wild]]]], dtype))
    assert_close(got[0, 0], v[0, 5].repeat(2, 0), 1e-3)


@backends
@pytest.mark.parametrize("empty", ["batch", "queries", "keys", "count"])
def test_empty_arrays(backend, empty):
    inputs = inputs_of(jnp.bfloat16, **{"queries": 3} | ({} if empty == "count" else {empty: 0}))
    lists = np.zeros((*inputs["query"].shape[:2], 1, 4 * (empty != "count")), np.int32)
    attend = functools.partial(sparse_attention, indices=lists, implementation=backend)
    results = with_gradients(attend, inputs.values(), np.ones_like(inputs["query"]))
    assert [x.shape for x in results[1:]] == [x.shape for x in inputs.values()]
    assert not any(x.any() for x in results)


@backends
@pytest.mark.parametrize("axes", [(0, 0, 0, 0), (0, None, None, 0), (None, None, None, 0)])
def test_vmap(backend, axes):
    inputs = inputs_of(jnp.bfloat16, queries=5, keys=90, heads=6)
    arrays = [*inputs.values(), lists_for(inputs, 70)]
    *given, lists = (x if axis == 0 else x[0] for x, axis in zip(arrays, axes))
    attend = functools.partial(sparse_attention, implementation=backend)

    def looped(*x):
        examples = ([a[i] if axis == 0 else a for a, axis in zip(x, axes)] for i in range(2))
        return jnp.stack([attend(*each) for each in examples])

    got, wanted = (
        jax.jit(training(lambda *x, f=f: f(*x, lists)))(*given)
        for f in (jax.vmap(attend, axes), looped)
    )
    assert_close(got, wanted, 1e-2)


@backends
@pytest.mark.half_slow
@pytest.mark.parametrize(
    "derivative", [derivatives.tangent, derivatives.jvp_of_grad, derivatives.grad_of_grad]
)
def test_tangents_and_higher_derivatives(backend, derivative):
    inputs = inputs_of(np.float32, queries=4, keys=20)
    lists = lists_for(inputs, 9)
    direction = dict(zip(inputs, normal([x.shape for x in inputs.values()], np.float32, seed=3)))
    bias = log_counts(lists, 4, 20)

    def ours(x):
        return sparse_attention(**x, indices=lists, implementation=backend, precision="highest")

    def dense(x):
        return jaxplay.dot_product_attention(**x, bias=bias, implementation="math")

    with jax.default_matmul_precision("highest"):
        got, wanted = (
            jax.jit(functools.partial(derivative, f))(inputs, direction, direction["query"])
            for f in (ours, dense)
        )
    assert_close(got, wanted, 1e-4)


LARGE = shaped(4096, 128, 576), shaped(32768, 1, 576), shaped(4096, 1, 2048, dtype=np.int32)


def large_step(query, latents, indices):
    return training(lambda *x: sparse_attention(*x, None, indices, value_size=512))(query, latents)


def test_xla_gathers_a_few_tokens_at_a_time(cpu_unless_marked):
    gathered = 4096 * 2048 * 576 * 2
    memory = jax.jit(large_step).lower(*LARGE).compile().memory_analysis()
    assert memory.temp_size_in_bytes < gathered / 2


def test_the_kernels_gather_no_copy(hopper):
    rows = jaxplay.explain(large_step, *LARGE).rows
    assert [(row.op, row.backend) for row in rows] == [
        ("sparse_attention", "flash"),
        ("sparse_attention_grad", "flash"),
    ]
    assert {row.shapes for row in rows} == {((4096, 128, 576), (32768, 1, 576), (32768, 1, 512))}
    assert largest_array(large_step, *LARGE) <= LARGE[0].size


def test_autocast_narrows_it():
    q, k, v = inputs_of(np.float32, queries=4).values()
    attend = functools.partial(sparse_attention, indices=lists_for({"query": q, "key": k}, 9))
    narrowed = jaxplay.autocast(attend, dtype=jnp.bfloat16)
    assert [row.dtype for row in jaxplay.explain(narrowed, q, k, v).rows] == ["bfloat16"]
    assert_close(narrowed(q, k, v), attend(q, k, v), 1e-2)


Q, K, LISTS = np.ones((3, 4, 8), "f4"), np.ones((9, 2, 8), "f4"), np.zeros((3, 1, 5), np.int32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"indices": LISTS.astype("f4")}, TypeError, "indices must be an integer"),
        ({"indices": LISTS > 0}, TypeError, "indices must be an integer"),
        ({"indices": None}, TypeError, "indices"),
        ({"indices": LISTS[:, 0]}, ValueError, "indices must have query's axes"),
        ({"indices": LISTS[:2]}, ValueError, "indices must have query's axes"),
        ({"indices": LISTS.repeat(4, 1)}, ValueError, "1 or the 2 key heads"),
        ({"value": None}, ValueError, "either value, or value_size"),
        ({"value_size": 4}, ValueError, "either value, or value_size"),
        ({"value": None, "value_size": 9}, ValueError, "value_size must be at most"),
        ({"value": None, "value_size": 2.0}, TypeError, "value_size"),
        ({"key": K.astype(np.int8)}, TypeError, "key"),
        ({"key": K[..., :4]}, ValueError, "key"),
        ({"sinks": np.ones(3)}, ValueError, "sinks"),
        ({"implementation": "flash"}, jaxplay.BackendUnavailableError, "flash"),
    ],
)
def test_bad_input_names_the_argument(changes, error, message):
    with pytest.raises(error, match=message):
        sparse_attention(**{"query": Q, "key": K, "value": K, "indices": LISTS} | changes)
