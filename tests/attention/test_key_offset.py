"""The query gradient, where the keys share a large offset."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplay
from tests.attention.oracle import Formula, backends, check_contract, kernels, with_key_offset
from tests.helpers import assert_close, kernels_of, normal, shaped, training, with_gradients


def query_error(backend, inputs, options, precision):
    formula = Formula(inputs, options)
    (cotangent,) = normal([inputs["query"].shape], inputs["query"].dtype, seed=1)
    attend = formula.ours(implementation=backend, precision=precision)
    got = with_gradients(attend, inputs.values(), cotangent)[1]
    exact = formula.exact(cotangent, np.zeros(cotangent.shape[:-1]))[2]
    return np.linalg.norm(got - exact) / np.linalg.norm(exact)


@pytest.mark.sanitize
@backends
def test_the_highest_precision_errs_by_at_most_a_hundredth(backend):
    assert query_error(backend, with_key_offset(), {"is_causal": True}, "highest") <= 0.01


@pytest.mark.slow
@pytest.mark.kernel
@kernels
def test_the_pedantic_mode_does_too_and_the_default_does_not(backend):
    arguments = backend, with_key_offset(size=128), {"is_causal": True}, None
    with jaxplay.math_mode("pedantic"):
        assert query_error(*arguments) <= 0.01
    assert query_error(*arguments) > 0.03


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
        assert query_error(backend, inputs, options, "highest") <= 0.01
        check_contract(backend, inputs, options, precision="highest")


@pytest.mark.slow
@pytest.mark.kernel
@kernels
def test_keys_that_a_query_does_not_see_cannot_spoil_its_gradient(backend):
    q, k, v = with_key_offset(queries=100, keys=100).values()

    def gradient(k):
        def attend(q):
            options = {"key_value_seq_lengths": np.array([90]), "precision": "highest"}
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
    assert query_error(backend, inputs, options, "highest") <= 0.01


@pytest.mark.nvrtc
def test_only_a_query_gradient_at_the_highest_precision_keeps_row_sums(hopper):
    def row_sums(precision, dtype=jnp.bfloat16, of_query=True):
        def attend(x):
            query = x if of_query else jax.lax.stop_gradient(x)
            return jaxplay.dot_product_attention(query, x, x, precision=precision)

        found = kernels_of(training(attend), shaped(2, 512, 4, 64, dtype=dtype))
        return max(each.config.options.row_sums for each in found if "options" in vars(each.config))

    assert row_sums("highest") == 1
    assert row_sums(None) == row_sums("highest", np.float32) == 0
    assert row_sums("highest", of_query=False) == 0
