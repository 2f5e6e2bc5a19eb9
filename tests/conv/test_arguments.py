"""The arguments of `conv`, and `conv_general_dilated` against `lax`."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxplay
from jaxplay.backends import cuda
from tests.conv.oracle import check_contract, exact
from tests.helpers import assert_close, normal, on_cpu, ones, with_gradients


@pytest.fixture(autouse=True)
def _on_cpu(request):
    if request.node.get_closest_marker("kernel"):
        yield
    else:
        with on_cpu():
            yield


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"w": ones(4, 6)}, ValueError, r"w must have shape.*\(4, 6\)"),
        ({"w": ones(0, 3, 4, 6)}, ValueError, "at least one tap"),
        ({"x": ones(8, 4)}, ValueError, r"x must have shape.*2 spatial axes.*\(8, 4\)"),
        ({"x": ones(2, 8, 8, 5)}, ValueError, "x must have 4 channels"),
        ({"x": "image"}, TypeError, "x must be an array; got str"),
        ({"bias": ones(4)}, ValueError, r"bias must have shape.*\(6,\); got \(4,\)"),
        ({"groups": 0}, ValueError, "groups must be a positive integer; got 0"),
        ({"groups": 4, "w": ones(3, 3, 1, 6)}, ValueError, "groups must divide w's 6 outputs"),
        ({"stride": (1, 2, 3)}, ValueError, r"stride must be.*2 of them; got \(1, 2, 3\)"),
        ({"dilation": 0}, ValueError, "dilation must be a positive integer"),
        ({"padding": "FULL"}, ValueError, "padding must be 'VALID'.*'FULL'"),
        ({"padding": [(1, 1)]}, ValueError, "each of the 2 spatial axes"),
        ({"padding": 1.5}, ValueError, "padding must be.*1.5"),
        ({"preferred_element_type": np.float16}, TypeError, "no narrower.*got float16"),
        ({"preferred_element_type": np.int32}, TypeError, "operands' kind"),
        ({"implementation": "cudnn"}, ValueError, "implementation must be one of.*'cudnn'"),
    ],
)
def test_bad_arguments_raise_while_tracing(change, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(
            lambda: jaxplay.conv(**{"x": ones(2, 8, 8, 4), "w": ones(3, 3, 4, 6)} | change)
        )


@pytest.mark.parametrize(
    ("padding", "pairs"),
    [
        ("VALID", [(0, 0), (0, 0)]),
        ("SAME", [(1, 2), (1, 1)]),
        ("CAUSAL", [(4, 0), (2, 0)]),
        (2, [(2, 2), (2, 2)]),
        ((1, 3), [(1, 1), (3, 3)]),
        ([0, (1, 2)], [(0, 0), (1, 2)]),
    ],
)
def test_padding(padding, pairs):
    x, w = normal([(2, 8, 9, 3), (3, 2, 3, 4)], np.float32)
    wanted = exact(x, w, padding=pairs, stride=2, dilation=2)[0]
    assert_close(jaxplay.conv(x, w, padding=padding, stride=2, dilation=2), wanted, 1e-6)


@settings(max_examples=25)
@given(st.lists(st.integers(-2, 4), min_size=4, max_size=4), st.integers(1, 3))
def test_cropping_and_padding_together(sides, stride):
    padding = [tuple(sides[:2]), tuple(sides[2:])]
    check_contract("xla", (2, 9, 10, 4), (3, 2, 4, 8), np.float32, padding=padding, stride=stride)


def test_flip_gives_true_convolution():
    signal, taps = normal([(20,), (5,)], np.float32)
    got = jaxplay.conv(signal[:, None], taps[:, None, None], flip=True, padding=4)
    assert_close(got[:, 0], np.convolve(signal, taps), 1e-6)


def test_batch_axes_bias_and_mixed_types():
    x, w, bias = normal([(2, 3, 9, 4), (3, 4, 5), (5,)], np.float32)
    x, bias = x.astype(jnp.bfloat16), bias.astype(np.float16)
    y, *gradients = with_gradients(jaxplay.conv, (x, w, bias), ones(2, 3, 7, 5))
    wanted = exact(x.reshape(6, 9, 4), w, padding=[(0, 0)])[0].reshape(y.shape) + bias
    assert_close(y, wanted, 1e-6)
    assert [g.dtype for g in gradients] == [x.dtype, w.dtype, bias.dtype]
    np.testing.assert_array_equal(gradients[2], np.full(5, 42))


def test_the_signature_is_that_of_lax():
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert parameters(jaxplay.conv_general_dilated) == parameters(lax.conv_general_dilated)


@pytest.mark.parametrize(
    ("lhs", "rhs", "arguments", "options"),
    [
        ((2, 3, 9, 8), (4, 3, 3, 2), ((1, 2), "SAME"), {}),
        ((2, 3, 9), (4, 3, 4), ([2], "SAME_LOWER"), {"rhs_dilation": [2]}),
        (
            (9, 4, 2),
            (6, 3, 2),
            ((1,), [(1, 0)]),
            {"dimension_numbers": ("WCN", "OWI", "CNW"), "feature_group_count": 2},
        ),
        ((4, 3, 9), (6, 3, 3), ((1,), "VALID"), {"batch_group_count": 2}),
        ((2, 3, 5, 4), (4, 3, 3, 3), ((1, 2), [(2, 2), (3, 0)]), {"lhs_dilation": (2, 3)}),
        ((2, 3), (4, 3), ((), "VALID"), {}),
        ((1, 2, 3, 3, 3, 3), (2, 2, 2, 2, 2, 2), ((1,) * 4, "SAME"), {}),
    ],
)
def test_general_matches_lax(lhs, rhs, arguments, options):
    inputs = normal([lhs, rhs], np.float32)
    cotangent = lax.conv_general_dilated(*inputs, *arguments, **options)
    got, wanted = (
        with_gradients(lambda *x, f=f: f(*x, *arguments, **options), inputs, cotangent)
        for f in (jaxplay.conv_general_dilated, lax.conv_general_dilated)
    )
    assert_close(got, wanted, 1e-5)


@pytest.mark.parametrize(
    ("dtype", "preferred"), [(np.int8, np.int32), (np.int32, None), (np.complex64, None)]
)
def test_general_takes_types_that_no_kernel_covers(dtype, preferred):
    x, w = ((20 * a).astype(dtype) for a in normal([(2, 3, 9), (4, 3, 3)], np.float32))
    got, wanted = (
        f(x, w, (1,), "SAME", preferred_element_type=preferred)
        for f in (jaxplay.conv_general_dilated, lax.conv_general_dilated)
    )
    assert got.dtype == wanted.dtype
    np.testing.assert_allclose(got, wanted, rtol=1e-5)


@pytest.mark.kernel
def test_general_runs_channels_first_on_the_kernels():
    x, w, cotangent = normal([(2, 16, 9, 8), (24, 16, 3, 2), (2, 24, 9, 4)], jnp.bfloat16)
    with cuda.conv_kernel(cuda.ConvBackend.IMPLICIT_GEMM):
        got = with_gradients(
            lambda *a: jaxplay.conv_general_dilated(*a, (1, 2), "SAME"), (x, w), cotangent
        )
    wide = [a.astype(np.float32) for a in (x, w, cotangent)]
    wanted = with_gradients(
        lambda *a: lax.conv_general_dilated(*a, (1, 2), "SAME"), wide[:2], wide[2]
    )
    assert_close(got, wanted, 3e-3)
