"""Mods among the rest of JAX and jaxplay: tracing, refusals, transformations and sharding."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxplay
from jaxplay import mods
from jaxplay.backends import cuda
from tests.ops.attention.mods.sample_mods import t5_bucket
from tests.support.helpers import (
    assert_close,
    kernels_of,
    lower_for_cuda,
    normal,
    recording,
    shaped,
    training,
    with_gradients,
)

QUERY = shaped(2, 256, 4, 64)


def attend(query, **options):
    return jaxplay.dot_product_attention(query, query, query, **options)


def printing(score, *_):
    jax.debug.print("{}", score)
    return score


@pytest.mark.parametrize(
    ("name", "mod", "error", "message"),
    [
        ("score_mod", 3.0, TypeError, r"be a function of \(score, batch, head, query, key\)"),
        ("score_mod", lambda b, h, q, k: 1.0, TypeError, "too many"),
        (
            "mask_mod",
            lambda s, b, h, q, k: True,
            TypeError,
            r"\(batch, head, query, key\); missing",
        ),
        ("score_mod", lambda s, b, h, q, k: q - k, TypeError, "floating-point scalar; got int32"),
        ("score_mod", lambda s, *_: None, TypeError, "got NoneType"),
        ("score_mod", lambda s, *_: (s, s), TypeError, "got tuple"),
        ("score_mod", lambda s, *_: s + jnp.ones(3), ValueError, r"got shape \(3,\)"),
        ("mask_mod", lambda b, h, q, k: (q > k) * 1.0, TypeError, "boolean scalar; got float32"),
        ("mask_mod", lambda b, h, q, k: q > k or k < 2, TypeError, "in place of `if`"),
        ("mask_mod", lambda b, h, q, k: np.ones(3, bool)[k], TypeError, "index JAX arrays"),
        ("score_mod", printing, ValueError, "no side effects"),
    ],
)
def test_a_bad_mod_raises_while_tracing(name, mod, error, message):
    with pytest.raises(error, match=f"^{name} .*{message}"):
        jax.eval_shape(functools.partial(attend, **{name: mod}), QUERY)


def sorting(score, batch, head, query, key):
    return jnp.sort(jnp.stack([score, -score]))[1]


def doubling(times):
    """A short jaxpr, whose calls unfold into 2^times operations."""
    function = jnp.sin
    for _ in range(times):
        function = jax.jit(lambda x, inner=function: inner(inner(x)))
    return lambda score, *_: function(score)


@pytest.mark.parametrize(
    ("score_mod", "reason"),
    [
        (sorting, rf"`sort`, at .*_programs.py:{sorting.__code__.co_firstlineno + 1}\b"),
        (lambda s, *_: s.astype(jnp.float8_e5m2).astype(s.dtype), "float8_e5m2"),
        (doubling(11), "more than 1000 operations"),
        pytest.param(doubling(30), "more than 1000 operations", marks=pytest.mark.slow),
        (lambda s, b, h, q, k: jnp.tanh(s + jnp.arange(10**6)).sum(), "more than 1000 operations"),
        (
            lambda s, b, h, q, k: s + sum(jnp.ones((i + 2, 9))[q, k] for i in range(60)),
            "120 arrays.*takes 48",
        ),
    ],
)
def test_what_kernels_cannot_compute_is_declined_with_a_reason(hopper, caplog, score_mod, reason):
    params = cuda.SDPAParams.of(QUERY, QUERY, QUERY, score_mod=score_mod)
    assert not cuda.can_use_flash_attention(params, debug=True)
    assert re.search(reason, caplog.text)


def test_such_a_mod_raises_if_forced_and_otherwise_warns(hopper):
    with pytest.raises(jaxplay.BackendUnavailableError, match="score_mod: it uses `sort`"):
        lower_for_cuda(functools.partial(attend, score_mod=sorting, implementation="flash"), QUERY)
    with pytest.warns(UserWarning, match=r"(?s)runs on `math`.*`sort`"):
        assert not kernels_of(functools.partial(attend, score_mod=sorting), QUERY)


def test_math_runs_it():
    (query,) = normal([(1, 9, 2, 4)], np.float32)
    got, wanted = (
        with_gradients(functools.partial(attend, score_mod=mod), [query], query)
        for mod in (sorting, lambda score, *_: jnp.abs(score))
    )
    assert_close(got, wanted, 1e-5)


def test_can_use_and_explain_know_mods(hopper, caplog):
    options = {"score_mod": mods.alibi(np.ones(4)), "mask_mod": mods.chunked(8)}
    params = cuda.SDPAParams(*[shaped(2, 4, 256, 64)] * 3, **options)
    assert cuda.can_use_flash_attention(params)
    assert cuda.can_use_efficient_attention(params)
    assert not cuda.can_use_cudnn_attention(params, debug=True)
    assert "does not take score_mod" in caplog.text
    report = jaxplay.explain(training(functools.partial(attend, **options)), QUERY)
    assert [(row.op, row.backend) for row in report.rows] == [
        ("attention", "flash"),
        ("attention_grad", "flash"),
    ]


def test_equal_functions_share_kernels_whose_source_has_none_of_the_users_words(hopper):
    def sources(name, table):
        def score_mod(score, batch, head, query, key):
            return score + table[head, t5_bucket(key - query)]

        score_mod.__name__ = name
        step = training(functools.partial(attend, score_mod=jax.jit(score_mod)))
        return sorted(kernel.source() for kernel in kernels_of(step, QUERY))

    first = sources("*/ secret", jnp.zeros((4, 32)))
    assert first == sources("other", jnp.ones((4, 32)))
    assert "secret" not in "".join(first)


def test_a_fresh_lambda_compiles_nothing(caplog):
    (query,) = normal([(1, 9, 2, 4)], np.float32)
    first, second = jnp.zeros(2), jnp.ones(2)
    before = attend(query, score_mod=lambda s, b, h, q, k: s * first[h])
    with jax.log_compiles():
        after = attend(query, score_mod=lambda s, b, h, q, k: s * second[h])
    assert "ompil" not in caplog.text
    assert_close(after, attend(query), 1e-5)
    assert_close(before, attend(query, scale=0.0), 1e-5)


def test_one_function_is_read_again_when_a_number_that_it_captures_changes():
    (query,) = normal([(1, 9, 2, 4)], np.float32)
    state = {}

    def score_mod(score, *_):
        return score * jnp.sign(jnp.reciprocal(state["zero"]))

    for state["zero"], scale in ((0.0, 0.5), (-0.0, -0.5), (0.0, 0.5)):
        assert_close(attend(query, score_mod=score_mod), attend(query, scale=scale), 1e-5)


def test_functions_that_differ_only_in_their_derivative_are_kept_apart():
    (query,) = normal([(1, 9, 2, 4)], np.float32)

    def of_keys(score_mod):
        return jax.grad(
            lambda k: jaxplay.dot_product_attention(query, k, query, score_mod=score_mod).sum()
        )(query)

    assert np.any(of_keys(lambda score, *_: score))
    assert not np.any(of_keys(lambda score, *_: jax.lax.stop_gradient(score)))


@pytest.mark.parametrize("deterministic", [False, True])
def test_no_array_is_quadratic(hopper, deterministic):
    length = 2**17

    def model(query, table, documents):
        return attend(
            query,
            score_mod=mods.relative_bias(table, lambda distance: distance + length - 1),
            mask_mod=lambda b, h, q, k: (q >= k) & (documents[q] == documents[k]),
        )

    inputs = shaped(1, length, 2, 64), shaped(2, 2 * length, dtype="f4"), shaped(length, dtype="i4")
    with recording(), jaxplay.deterministic(deterministic):
        text = lower_for_cuda(training(model), *inputs).as_text()
    shapes = re.findall(r"tensor<((?:\d+x)+)", text)
    assert max(np.prod([int(n) for n in shape[:-1].split("x")]) for shape in shapes) <= 2**24


def model(backend, query, table, prefixes):
    def score_mod(score, batch, head, query, key):
        return jax.nn.softplus(score) * jax.nn.relu(1 + table[head, 0]) + table[head, key - query]

    return attend(
        query, score_mod=score_mod, mask_mod=mods.prefix_lm(prefixes), implementation=backend
    )


def model_inputs():
    query, table = normal([(4, 40, 4, 16), (4, 80)], np.float32)
    return query.astype(np.float16), table, np.int32([3, 30, 0, 11])


@pytest.mark.parametrize("backend", ["math", pytest.param("efficient", marks=pytest.mark.emulator)])
@pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.half_slow
def test_sharding_changes_no_index(cpu_unless_marked, backend, axes):
    query, *captured = model_inputs()
    step = training(functools.partial(model, backend))
    output, gradients = jax.jit(step)(query, *captured)
    mesh = jax.make_mesh((2, 2), ("b", "h"), (axes, axes), devices=jax.devices("cpu")[:4])
    with jax.set_mesh(mesh):
        split = jax.device_put(query, NamedSharding(mesh, P("b", None, "h")))
        got, got_gradients = jax.jit(step)(split, *captured)
    assert_close([got, *got_gradients[:2]], [output, *gradients[:2]], 2e-3)


@pytest.mark.parametrize("backend", ["math", pytest.param("efficient", marks=pytest.mark.emulator)])
@pytest.mark.half_slow
def test_under_shard_map_a_call_counts_its_own_batch(cpu_unless_marked, backend):
    inputs = model_inputs()
    mesh = jax.make_mesh((2,), ("b",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    own = functools.partial(model, backend)
    split = jax.shard_map(own, mesh=mesh, in_specs=(P("b"), P(), P("b")), out_specs=P("b"))
    (got, got_gradients), (output, gradients) = (
        jax.jit(training(f))(*inputs) for f in (split, own)
    )
    assert_close([got, *got_gradients[:2]], [output, *gradients[:2]], 2e-3)


@pytest.mark.parametrize("backend", ["math", pytest.param("efficient", marks=pytest.mark.kernel)])
@pytest.mark.slow
def test_vmap_over_captures_scan_and_second_order(backend):
    query, table, prefixes = model_inputs()
    tables, all_prefixes = np.stack([table, -table]), np.stack([prefixes, prefixes[::-1]])

    def loss(table, prefixes):
        return jnp.square(model(backend, query, table, prefixes).astype(np.float32)).sum()

    def with_curvature(table, prefixes):
        return jax.jvp(lambda t: jax.grad(jax.checkpoint(loss))(t, prefixes), [table], [table])

    mapped = jax.jit(jax.vmap(with_curvature))(tables, all_prefixes)
    scanned = jax.jit(lambda *x: jax.lax.map(lambda each: with_curvature(*each), x))
    assert_close(mapped, scanned(tables, all_prefixes), 2e-3)


def test_float64_and_autocast():
    query, table, prefixes = model_inputs()
    query, own = query.astype(np.float32), functools.partial(model, None)
    with jax.enable_x64():
        exact = jax.jit(training(own))(query.astype(np.float64), table.astype(np.float64), prefixes)
    output, gradients = jax.jit(training(jaxplay.autocast(own)))(query, table, prefixes)
    assert gradients[1].dtype == np.float32
    assert_close([output, *gradients[:2]], [exact[0], *exact[1][:2]], 2e-2)


@pytest.mark.kernel
@pytest.mark.slow
def test_kernels_take_64_bit_indices_and_tables():
    query, table, prefixes = model_inputs()
    with jax.enable_x64():
        inputs = query, table.astype(np.float64), prefixes.astype(np.int64)
        got, wanted = (
            jax.jit(training(functools.partial(model, each)))(*inputs)
            for each in ("efficient", "math")
        )
    assert_close([got[0], *got[1][:2]], [wanted[0], *wanted[1][:2]], 3e-3)
