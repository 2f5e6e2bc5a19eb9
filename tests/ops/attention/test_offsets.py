"""Derivatives, where the keys or the values share a large offset."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxplay
from jaxplay._dispatch.backend import Estimate
from jaxplay._ops.attention.backends import estimates
from tests.drawn.case import as_multiplied
from tests.ops.attention.oracle import Formula, backends, check_contract, kernels, with_key_offset
from tests.sharding.meshes import mesh_of, placed
from tests.support.helpers import (
    assert_close,
    kernels_of,
    normal,
    on_cpu,
    on_gpu,
    on_kernel,
    patched,
    shaped,
    training,
    with_gradients,
)

# Of the keys and of the values, in standard deviations.
OFFSETS = [(0, 0), (1, 1), (10, 3), (3, 10), (30, 30), (0, 30), (30, 0), (0.5, 30)]


def query_gradient(attend, q, k, v, cotangent, *_):
    return [jax.vjp(attend, q, k, v)[1](cotangent)[0]]


def every_order(attend, q, k, v, cotangent, *tangents):
    """The query gradient, the output's tangent and the gradient's tangent."""
    gradient = functools.partial(query_gradient, attend, cotangent=cotangent)
    (first,), (second,) = jax.jvp(gradient, (q, k, v), tangents)
    return [first, jax.jvp(attend, (q, k, v), tangents)[1], second]


def multiplied(x):
    return as_multiplied(x, None)


def stock(q, k, v, is_causal=False, sinks=None):
    """`jax.nn`'s steps, which it cannot itself take in float16 or in TF32 on a CPU."""
    wide = np.promote_types(q.dtype, np.float32)
    scores = jnp.einsum("btnh,bsnh->bnts", *map(multiplied, (q, k)), preferred_element_type=wide)
    visible = jnp.tri(*scores.shape[-2:], dtype=bool)[None, None] | (not is_causal)
    logits = jnp.where(visible, scores * q.shape[-1] ** -0.5, -np.inf)
    sinks = np.full(2, -np.inf, wide) if sinks is None else sinks
    column = jnp.broadcast_to(sinks[None, :, None, None], (*logits.shape[:-1], 1))
    weights = jax.nn.softmax(jnp.concatenate([logits, column], -1))[..., :-1]
    return jnp.einsum("bnts,bsnh->btnh", multiplied(weights.astype(v.dtype)), multiplied(v))


def assert_within_twice_stock(derivatives, attend, dtype, length, place=list, **options):
    """The bound is twice the error of the plain formula in the same type, plus one rounding."""
    plain = functools.partial(stock, **options)
    ours, theirs = (jax.jit(functools.partial(derivatives, f)) for f in (attend, plain))
    *arrays, key_shift, value_shift = normal([(1, length, 2, 64)] * 7 + [(1, 1, 2, 64)] * 2, "f8")
    for key_offset, value_offset in OFFSETS:
        shifts = [0, key_offset * key_shift, value_offset * value_shift, 0, 0, 0, 0]
        inputs = [(x + shift).astype(dtype) for x, shift in zip(arrays, shifts)]
        with on_cpu():
            usual = jax.device_get(theirs(*inputs))
            with jax.enable_x64():
                exact = jax.device_get(theirs(*(x.astype("f8") for x in inputs)))
        for *pair, truth in zip(jax.device_get(ours(*place(inputs))), usual, exact, strict=True):
            own, other = (np.linalg.norm(x - truth) / np.linalg.norm(truth) for x in pair)
            rounding = max(float(jnp.finfo(dtype).eps), 2**-10)
            assert own <= 2 * other + rounding, f"{key_offset=} {value_offset=}: {own} to {other}"


@pytest.mark.half_slow
@pytest.mark.parametrize(
    ("backend", "dtype", "length", "is_causal"),
    [
        pytest.param(
            "flash", jnp.bfloat16, 300, False, marks=[pytest.mark.kernel, pytest.mark.sanitize]
        ),
        on_kernel("flash", np.float16, 200, True),
        on_kernel("efficient", np.float32, 150, False),
        pytest.param(
            "efficient", jnp.bfloat16, 50, True, marks=[pytest.mark.kernel, pytest.mark.sanitize]
        ),
        ("math", jnp.bfloat16, 100, True),
        on_gpu("flash", jnp.bfloat16, 2048, False),
        on_gpu("flash", np.float16, 2048, True),
        on_gpu("cudnn", jnp.bfloat16, 1024, True),
    ],
)
def test_by_default_the_query_gradient_is_as_good_as_stock(backend, dtype, length, is_causal):
    options = {"implementation": backend, "is_causal": is_causal}
    attend = functools.partial(jaxplay.dot_product_attention, **options)
    assert_within_twice_stock(query_gradient, attend, dtype, length, is_causal=is_causal)


@pytest.mark.kernel
@pytest.mark.half_slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
@pytest.mark.parametrize("sinks", [None, np.zeros(2, np.float32)], ids=["chunks", "whole"])
def test_so_is_that_of_xla_where_it_multiplies_in_16_bits(dtype, sinks):
    options = {"is_causal": True, "sinks": sinks}
    attend = functools.partial(jaxplay.dot_product_attention, **options)
    with patched(estimates, "of_math", lambda *_: Estimate(0)):
        rows = jaxplay.explain(training(attend), *[shaped(1, 100, 2, 64, dtype=dtype)] * 3).rows
        assert [row.backend for row in rows] == ["math", "math"]
        assert_within_twice_stock(query_gradient, attend, dtype, 100, **options)


@pytest.mark.slow
@pytest.mark.kernel
@kernels
def test_so_is_a_tangent_beside_sinks(backend):
    def tangent(attend, q, k, v, _, *tangents):
        return [jax.jvp(attend, (q, k, v), tangents)[1]]

    sinks = np.float32([3, -20])
    attend = functools.partial(jaxplay.dot_product_attention, implementation=backend, sinks=sinks)
    assert_within_twice_stock(tangent, attend, jnp.bfloat16, 200, sinks=sinks)


@pytest.mark.slow
@pytest.mark.kernel
@kernels
def test_so_are_tangents_and_second_derivatives(backend):
    attend = functools.partial(jaxplay.dot_product_attention, implementation=backend)
    assert_within_twice_stock(every_order, attend, jnp.bfloat16, 200)


@pytest.mark.slow
@pytest.mark.emulator
@pytest.mark.parametrize("way", ["ring", "split keys"])
@kernels
def test_so_are_those_of_a_split_sequence(backend, way):
    mesh, spec = mesh_of(x=2), P(None, "x")
    attend = functools.partial(jaxplay.dot_product_attention, implementation=backend)
    if way == "ring":
        ring = functools.partial(jaxplay.ring_attention, axis_name="x", implementation=backend)
        attend = jax.shard_map(ring, mesh=mesh, in_specs=spec, out_specs=spec)
    own = spec if way == "ring" else P()
    place = functools.partial(placed, specs=[own, spec, spec, own, own, spec, spec], mesh=mesh)
    assert_within_twice_stock(
        every_order if way == "ring" else query_gradient, attend, jnp.bfloat16, 256, place
    )


def query_error(backend, inputs, options):
    formula = Formula(inputs, options)
    (cotangent,) = normal([inputs["query"].shape], inputs["query"].dtype, seed=1)
    attend = formula.ours(implementation=backend)
    got = with_gradients(attend, inputs.values(), cotangent)[1]
    exact = formula.exact(cotangent, np.zeros(cotangent.shape[:-1]))[2]
    return np.linalg.norm(got - exact) / np.linalg.norm(exact)


@pytest.mark.sanitize
@backends
def test_it_errs_by_at_most_a_hundredth(backend):
    assert query_error(backend, with_key_offset(), {"is_causal": True}) <= 0.01


@pytest.mark.slow
@pytest.mark.sanitize
@pytest.mark.kernel
@kernels
@pytest.mark.parametrize("case", ["cap", "sinks and dropout", "mod", "wide", "short"])
def test_with_options(backend, case):
    sizes = {"wide": {"size": 256, "queries": 100}, "short": {"keys": 40, "batch": 2}}
    inputs, options = with_key_offset(**sizes.get(case, {})), {}
    inputs["query"][..., :4] /= 64  # So that a cap and a sink have logits of their own size.
    if case == "cap":
        options = {"logits_soft_cap": 50.0}
    elif case == "mod":
        inputs["gains"] = np.array([0.5, 1, 2, 0.25], np.float32)
        options = {"score_mod": lambda score, batch, head, query, key, x: score * x["gains"][head]}
    elif case == "sinks and dropout":
        inputs |= {"sinks": np.array([-np.inf, 0, 5, 9], np.float32), "scale": np.float32(0.1)}
        options = {"dropout_rate": 0.2, "dropout_key": jax.random.key(0)}
    with jaxplay.deterministic(case != "cap"):
        assert query_error(backend, inputs, options) <= 0.01
        check_contract(backend, inputs, options)


@pytest.mark.slow
@pytest.mark.kernel
@kernels
def test_keys_that_a_query_does_not_see_cannot_spoil_its_gradient(backend):
    q, k, v = with_key_offset(queries=100, keys=100).values()

    def gradient(k):
        def attend(q):
            options = {"key_value_seq_lengths": np.array([90])}
            return jaxplay.dot_product_attention(
                q, k, v, is_causal=True, implementation=backend, **options
            )

        return with_gradients(attend, [q], q)[1][:, :80]

    spoilt = k.copy()
    spoilt[:, 80:90, :, 4:] *= 1e4
    spoilt[:, 90:] = np.nan
    assert_close(gradient(spoilt), gradient(k), 0.01)


@pytest.mark.slow
@pytest.mark.kernel
@kernels
@pytest.mark.parametrize("visible", [1301, 4])
def test_a_sample_of_many_keys_finds_those_that_are_visible(backend, visible):
    inputs = with_key_offset(queries=60, keys=1301)
    options = {"key_value_seq_lengths": np.array([visible])}
    assert query_error(backend, inputs, options) <= 0.01


@pytest.mark.nvrtc
def test_only_a_query_gradient_keeps_row_sums(hopper):
    def row_sums(of_query):
        def attend(x):
            return jaxplay.dot_product_attention(x if of_query else jax.lax.stop_gradient(x), x, x)

        found = kernels_of(training(attend), shaped(2, 512, 4, 64))
        return max(each.config.options.row_sums for each in found if "options" in vars(each.config))

    assert (row_sums(True), row_sums(False)) == (1, 0)


@pytest.mark.slow
@pytest.mark.kernel
@kernels
def test_a_call_with_part_of_the_keys_gives_the_same_derivatives(backend):
    """A ring of one device takes that path, and so a single GPU can test it."""
    inputs, mesh = (
        normal([(2, 75, 4, 40), *[(2, 75, 2, 40)] * 2], jnp.bfloat16),
        jax.make_mesh((1,), ("x",), (AxisType.Auto,)),
    )
    inputs[1] += inputs[1][:, :1]
    options = {"implementation": backend, "is_causal": True, "sinks": np.float32([0, 1, 2, 3])}
    ring = functools.partial(jaxplay.ring_attention, axis_name="x", **options)
    functions = (
        jax.shard_map(ring, mesh=mesh, in_specs=P(None, "x"), out_specs=P(None, "x")),
        functools.partial(jaxplay.dot_product_attention, **options),
    )
    assert_close(*(with_gradients(each, inputs, inputs[0]) for each in functions), 0.01)
    assert_close(*(jax.jvp(jax.jit(each), inputs, inputs) for each in functions), 0.01)
