"""The contract of `score_mod`, `mask_mod` and the arrays that they capture."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplay
from jaxplay import mods
from jaxplay._ops.attention.launch.derivatives import atomic_sums
from tests.ops.attention.mods.sample_mods import NEGATED_EXTREMES, t5_bucket, uneven
from tests.ops.attention.oracle import backends, check_contract, inputs_of, kernels
from tests.support.helpers import assert_close, normal, with_gradients, with_multiprocessors


def learned(batch=2, heads=4, length=200):
    """An array for each way in which an index can vary."""
    shapes = {
        "temperature": (heads,),
        "table": (heads, 32),
        "key_gate": (batch, length),
        "query_gate": (length, heads),
        "pairs": (7, 9),
        "gain": (),
    }
    return dict(zip(shapes, (x / 2 for x in normal(shapes.values(), np.float32, seed=3))))


def with_all_learned(score, batch, head, query, key, x):
    gated = (
        score * jnp.exp(x["temperature"][head] / 2) * jax.nn.sigmoid(x["query_gate"][query, head])
    )
    placed = x["table"][head, t5_bucket(key - query)] + x["pairs"][query % 7, key // 5 % 9]
    return gated + placed + x["gain"] * x["key_gate"][batch, key]


@pytest.mark.half_slow
@pytest.mark.sanitize
@pytest.mark.kernel
@kernels
def test_learned_arrays_and_a_mask(backend):
    inputs = inputs_of(jnp.bfloat16, queries=200, keys=200) | learned()
    check_contract(backend, inputs, {"score_mod": with_all_learned, "mask_mod": uneven})


@pytest.mark.half_slow
@pytest.mark.kernel
@kernels
@pytest.mark.parametrize("keys", [200, 280])  # Their tiles start at multiples of 16 and of 32.
def test_quotients_and_remainders_of_the_positions(backend, keys):
    def mixed(x):
        return x % 64 // 8 + x % 256 % 16 + x // 32 % 4 + x % 128 // 48 + x % 64 % 5 + x // 256

    def score_mod(score, batch, head, query, key, _):
        return score + (mixed(key) * (query % 3) - mixed(query) * (key % 8 // 2)) / 16

    inputs = inputs_of(jnp.bfloat16, 1, 300, keys, heads=1, key_heads=1, size=64)
    check_contract(backend, inputs, {"score_mod": score_mod})


@pytest.mark.slow
@pytest.mark.kernel
@kernels
@pytest.mark.parametrize("name", ["distance", "minima"])
def test_minima_and_maxima_of_negated_positions(backend, name):
    """ptxas 13.0 drops a sign in these, in a kernel and in XLA's judgement of the tiles. At these
    sizes the latter took a tile that is partly hidden for a full one."""
    reach = np.int32([152])

    def mask_mod(batch, head, query, key):
        return NEGATED_EXTREMES[name](jnp.asarray(reach)[batch], query, key)

    inputs = inputs_of(jnp.bfloat16, 1, 124, 225, heads=1, key_heads=1, size=64)
    check_contract(backend, inputs, {"mask_mod": mask_mod})


@backends
@pytest.mark.parametrize(
    "shape",
    [dict(queries=3, keys=900), dict(queries=150, keys=330, size=128), dict(size=256)],
    ids=["decoding", "size-128", "size-256"],
)
@pytest.mark.slow
def test_mods_with_every_other_option(backend, shape):
    inputs = inputs_of(np.float16, **shape)
    (_, queries, heads, _), keys = inputs["query"].shape, inputs["key"].shape[1]
    bias, sinks = normal([(1, heads, queries, keys), (heads,)], np.float32, seed=4)
    inputs |= {"bias": np.where(bias > 2, -np.inf, bias), "sinks": sinks, "scale": np.float32(0.1)}
    options = {
        "score_mod": with_all_learned,
        "mask_mod": uneven,
        "is_causal": True,
        "query_offset": np.array([keys - queries, keys // 3]),
        "key_value_seq_lengths": np.array([keys, keys - 9]),
        "mask": normal([(queries, keys)], np.float32)[0] > -1,
        "logits_soft_cap": 4.0,
        "dropout_rate": 0.2,
        "dropout_key": jax.random.key(1),
    }
    check_contract(backend, inputs | learned(length=keys + queries), options)


@backends
@pytest.mark.slow
def test_a_score_of_minus_infinity_masks_and_a_bias_for_each_query_gets_its_gradient(backend):
    def score_mod(score, batch, head, query, key, x):
        return jnp.where((key <= query - 5) & (key % 3 > 0), 3 * jnp.tanh(score), -jnp.inf)

    inputs = inputs_of(jnp.bfloat16) | {"bias": normal([(2, 1, 70, 1)], np.float32)[0]}
    check_contract(backend, inputs, {"score_mod": score_mod})


@backends
@pytest.mark.slow
def test_a_nan_under_the_mask_reaches_no_gradient(backend):
    """The logarithm of a later key's distance is NaN."""
    *main, cotangent = normal([(1, 90, 2, 32)] * 4, jnp.bfloat16)

    def attend(safe, query, key, value, slopes):
        def score_mod(score, batch, head, query, key):
            distance = jnp.maximum(query - key, 0) if safe else query - key
            return score * jnp.sqrt(1.0 + distance) / 8 - slopes[head] * jnp.log(1.0 + distance)

        return jaxplay.dot_product_attention(
            query, key, value, is_causal=True, score_mod=score_mod, implementation=backend
        )

    got, wanted = (
        with_gradients(
            lambda *x, safe=safe: attend(safe, *x), [*main, np.float32([0.5, 1])], cotangent
        )
        for safe in (False, True)
    )
    assert_close(got, wanted, 1e-3)


@pytest.mark.kernel
@kernels
@pytest.mark.slow
def test_a_long_mod_runs_as_a_loop(backend):
    def score_mod(score, batch, head, query, key, x):
        for _ in range(4):
            score = score + jnp.sin(score * x["temperature"][head] + key) / 4
        return score

    inputs = inputs_of(jnp.bfloat16) | {"temperature": learned()["temperature"]}
    check_contract(backend, inputs, {"score_mod": score_mod})


@pytest.mark.kernel
@kernels
@pytest.mark.slow
@pytest.mark.parametrize("multiprocessors", [2, 132])
def test_rows_of_uneven_work(backend, multiprocessors):
    """The first keys and the last queries see far more than the rest."""

    def mask_mod(batch, head, query, key):
        return (query // 64 == key // 64) | (key < 2) | (query > 2300)

    inputs = inputs_of(jnp.bfloat16, 1, 2310, 2310, heads=3, key_heads=3, size=16)
    with with_multiprocessors(multiprocessors):
        check_contract(backend, inputs, {"mask_mod": mask_mod}, residual=False)


@pytest.mark.kernel
@kernels
@pytest.mark.slow
def test_gradients_of_captures_repeat_under_deterministic(backend):
    inputs = inputs_of(jnp.bfloat16, queries=200, keys=200) | learned()
    options = {"score_mod": with_all_learned, "mask_mod": uneven}

    def attend(*arrays):
        x = dict(zip(inputs, arrays))
        score_mod = lambda *scalars: with_all_learned(*scalars, x)  # noqa: E731
        return jaxplay.dot_product_attention(
            *arrays[:3], score_mod=score_mod, mask_mod=uneven, implementation=backend
        )

    with jaxplay.deterministic():
        check_contract(backend, inputs, options, residual=False)
        first, *later = (with_gradients(attend, inputs.values(), inputs["query"]) for _ in range(3))
    for again in later:
        assert [x.tobytes() for x in again] == [x.tobytes() for x in first]


def test_copies_of_an_exact_sum_add_up_as_integers():
    """The emulator runs blocks in a fixed order, so it cannot vary which copy gets a term."""
    copies = np.random.default_rng(0).integers(-(2**55), 2**55, (128, 50), np.int64)
    copies[:, 0], copies[:, 1] = -1, 2**32 - 1
    low, high = atomic_sums._sum_of_copies(jnp.asarray(copies[..., None].view(np.int32)))
    np.testing.assert_array_equal(np.stack([low, high], -1).view(np.int64)[:, 0], copies.sum(0))


@backends
@pytest.mark.slow
def test_indices_out_of_range_follow_jnp(backend):
    *main, cotangent = normal([(1, 40, 2, 16)] * 4, jnp.bfloat16)
    (table,) = normal([(11,)], np.float32)
    query, key = np.indices((40, 40))
    wild = (query - 20) * key * 99_999 // 1_000_003
    tame = np.clip(np.where(wild < 0, wild + 11, wild), 0, 10)

    def by_mod(q, k, v, table):
        def score_mod(score, batch, head, query, key):
            return score + table[(query - 20) * key * 99_999 // 1_000_003]

        return jaxplay.dot_product_attention(q, k, v, score_mod=score_mod, implementation=backend)

    def by_bias(q, k, v, table):
        return jaxplay.dot_product_attention(q, k, v, table[tame], implementation="math")

    got, wanted = (with_gradients(f, [*main, table], cotangent) for f in (by_mod, by_bias))
    assert_close(got, wanted, 1e-2)


def test_the_ready_made_masks():
    query, key = np.indices((24, 24))

    def dense(mask_mod, batch=None):
        return np.asarray(jaxplay.block_mask(mask_mod, batch, None, 24, 24).to_dense()[-1, 0])

    def box(grid, window):
        flags = np.ones((24, 24), bool)
        for own, other, size, width in zip(
            *(np.unravel_index(x, grid) for x in (query, key)), grid, window
        ):
            centre = np.clip(own, width // 2, size - 1 - width // 2)
            flags &= np.abs(other - centre) <= width // 2
        return flags

    start = np.arange(24) // 3
    fours, sixes = query // 4 == key // 4, query // 6 == key // 6
    pairs = [
        (dense(mods.prefix_lm([2, 9]), 2), (query >= key) | (key < 9)),
        (dense(mods.prefix_lm(4)), (query >= key) | (key < 4)),
        (dense(mods.key_ranges(start, [start, start + 5]), 2), (key - query // 3) // 5 == 0),
        (dense(mods.chunked(5)), query // 5 == key // 5),
        (dense(mods.streaming(3, 2)), np.tri(24, dtype=bool) & ((key > query - 3) | (key <= 1))),
        (dense(mods.neighbourhood(24, 5)), box((24,), (5,))),
        (dense(mods.neighbourhood((4, 6), 3)), box((4, 6), (3, 3))),
        (dense(mods.neighbourhood((2, 3, 4), (1, 3, 3))), box((2, 3, 4), (1, 3, 3))),
        (dense(mods.and_masks(mods.chunked(4), mods.chunked(6))), fours & sixes),
        (dense(mods.or_masks(mods.chunked(4), mods.chunked(6))), fours | sixes),
    ]
    for got, wanted in pairs:
        np.testing.assert_array_equal(got, wanted)


def test_the_ready_made_biases():
    *main, table, slopes = normal([*[(1, 150, 2, 8)] * 3, (2, 32), (2,)], np.float32)
    query, key = np.indices((150, 150))
    for score_mod, bias in [
        (mods.alibi(slopes / 8), slopes[:, None, None] / 8 * (key - query)),
        (mods.relative_bias(table, t5_bucket), table[:, t5_bucket(key - query)]),
    ]:
        got = jaxplay.dot_product_attention(*main, score_mod=score_mod, precision="highest")
        wanted = jaxplay.dot_product_attention(*main, bias.astype("f4"), precision="highest")
        assert_close(got, wanted, 1e-5)
