"""`jaxplay.backends.cuda`, and what happens when a part of the toolchain is missing."""

import re
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplay
from jaxplay._cuda import compile, device, extension
from jaxplay._ops.conv.backends import estimates
from jaxplay.backends import cuda
from tests.support.helpers import (
    kernel_calls,
    lower_for_cuda,
    normal,
    on_cpu,
    patched,
    recording,
    shaped,
    training,
)

FLASH, MATH = cuda.SDPBackend.FLASH_ATTENTION, cuda.SDPBackend.MATH


Q, X, W = shaped(2, 4, 128, 64), shaped(8, 32, 32, 64), shaped(3, 3, 64, 64)
X32 = shaped(*X.shape, dtype=np.float32)


@pytest.fixture
def no_gpu():
    with mock.patch.object(device, "present_device", lambda: None):
        yield


def test_nothing_is_usable_without_a_device(no_gpu, caplog):
    assert not cuda.is_available()
    assert not cuda.is_flash_attention_available()
    assert not cuda.can_use_implicit_gemm_conv(cuda.ConvParams(X, W))
    assert not caplog.records
    assert not cuda.can_use_flash_attention(cuda.SDPAParams(Q, Q, Q), debug=True)
    assert [(r.name, r.levelname) for r in caplog.records] == [("jaxplay", "WARNING")]
    assert "no CUDA device" in caplog.text


@pytest.mark.nvrtc
def test_every_reason_is_given(caplog):
    q = shaped(2, 128, 4, 20, dtype=np.float32)
    with cuda.assume_device((8, 0)):
        assert not cuda.can_use_flash_attention(cuda.SDPAParams.of(q, q, q), debug=True)
        with pytest.raises(jaxplay.BackendUnavailableError) as raised:
            jax.eval_shape(
                lambda q: jaxplay.dot_product_attention(q, q, q, implementation="flash"), q
            )
    for reason in ("compute capability 8.0", "query is float32", "head size is 20"):
        assert reason in caplog.text
        assert reason in str(raised.value)


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("backend", "x", "w", "options", "reason"),
    [
        *((backend, X, W, {}, None) for backend in ("implicit_gemm", "direct", "fft")),
        ("implicit_gemm", X, W, {"stride": 9}, "stride 9"),
        ("implicit_gemm", X, W, {"padding": 129}, "within 128"),
        ("implicit_gemm", X, shaped(3, 3, 1, 64), {"groups": 64}, "a group has 1 inputs"),
        ("implicit_gemm", shaped(2**16, 2**8, 2**8, 64), W, {}, "4,294,967,296 pixels"),
        ("implicit_gemm", shaped(*jax.export.symbolic_shape("b"), 32, 32, 64), W, {}, "symbolic"),
        ("implicit_gemm", X32, W, {"precision": "highest"}, "in TF32"),
        ("direct", X32, W, {"precision": "highest"}, "in TF32"),
        ("direct", X32, shaped(3, 3, 1, 64), {"precision": "highest", "groups": 64}, None),
        ("direct", X, W, {"stride": 300}, "Use implicit_gemm or xla"),
        ("direct", X, W, {"dilation": 2**20, "padding": "SAME"}, "32-bit coordinates"),
        ("fft", shaped(9, 64, dtype=np.int32), shaped(3, 64, 64, dtype=np.int32), {}, "are int32"),
        ("fft", shaped(1, 2**28, 1), shaped(9, 1, 1), {}, "it takes 2^27"),
    ],
)
def test_conv_reasons(hopper, caplog, backend, x, w, options, reason):
    can_use = getattr(cuda, f"can_use_{backend}_conv")
    assert can_use(cuda.ConvParams(x, w, **options), debug=True) == (reason is None)
    if reason:
        assert reason in caplog.text
        with (
            cuda.conv_kernel(cuda.ConvBackend(backend)),
            pytest.raises(jaxplay.BackendUnavailableError, match=f"{backend} convolution"),
        ):
            jax.eval_shape(lambda *a: jaxplay.conv(*a, **options), x, w)


EVERY_PRODUCT = ["filter_grad", "fwd", "input_grad"]


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("x", "w", "stride", "kind", "products"),
    [
        ((256, 28, 28, 128), (3, 3, 128, 128), 1, "conv", EVERY_PRODUCT),
        ((256, 56, 56, 128), (3, 3, 128, 128), 2, "conv", EVERY_PRODUCT),
        ((8, 224, 224, 3), (7, 7, 3, 64), 2, "direct_conv", EVERY_PRODUCT),
        ((8, 56, 56, 128), (31, 31, 1, 128), 1, "direct_conv", EVERY_PRODUCT),
        ((8, 4096, 768), (4096, 1, 768), 1, "direct_conv", EVERY_PRODUCT),
    ],
)
def test_automatic_choice_is_made_for_each_product(hopper, x, w, stride, kind, products):
    def calls():
        options = {"stride": stride, "padding": "SAME", "groups": x[-1] // w[-2]}
        step = training(lambda *a: jaxplay.conv(*a, **options))
        with recording():
            return kernel_calls(lower_for_cuda(step, shaped(*x), shaped(*w)))

    assert calls() == [f"jaxplay_{kind}_{product}" for product in products]
    with jaxplay.deterministic():
        assert len(calls()) == 3


@pytest.mark.nvrtc
def test_the_reason_for_a_choice_gives_two_estimates(hopper, caplog):
    with recording(), caplog.at_level("INFO", "jaxplay"):
        lower_for_cuda(jaxplay.conv, shaped(8, 512, 512, 8), shaped(3, 3, 8, 8))
    own, other = re.search(
        r"on direct, because it should take (\d+) us, and \w+ (\d+)", caplog.text
    ).groups()
    assert 20 < int(own) < int(other)  # Moving the arrays takes 22 us.


@pytest.mark.nvrtc
def test_no_filter_gradient_that_implicit_gemm_can_run_goes_to_cudnn(hopper):
    """XLA's transpose of that one can start too early, which gave MobileNetV2 a NaN."""
    step = training(jaxplay.conv)
    with patched(estimates, "_XLA_MARGIN", 0.01):
        rows = jaxplay.explain(step, shaped(256, 112, 112, 32), shaped(1, 1, 32, 16)).rows
    assert {row.op for row in rows if row.backend != "xla"} == {"conv_filter_grad"}


@pytest.mark.nvrtc
def test_params_take_tracers(hopper):
    answers = []
    jax.eval_shape(
        lambda q: answers.append(cuda.can_use_flash_attention(cuda.SDPAParams(q, q, q))), Q
    )
    assert answers == [True]


@pytest.mark.nvrtc
def test_contexts_nest_restore_and_stay_in_their_thread(hopper):
    params, seen = cuda.SDPAParams(Q, Q, Q), []
    with pytest.raises(KeyError), cuda.sdpa_kernel(MATH), cuda.conv_kernel(cuda.ConvBackend.XLA):
        assert not cuda.can_use_flash_attention(params)
        assert not cuda.can_use_implicit_gemm_conv(cuda.ConvParams(X, W))
        with cuda.sdpa_kernel([FLASH]):
            assert cuda.can_use_flash_attention(params)
            assert not cuda.math_sdp_enabled()
        thread = threading.Thread(target=lambda: seen.append(cuda.flash_sdp_enabled()))
        thread.start()
        thread.join()
        raise KeyError
    assert seen == [True]
    assert cuda.can_use_flash_attention(params)
    assert cuda.sdpa_kernel(MATH)(cuda.flash_sdp_enabled)() is False


def test_switches_reach_other_threads_and_implementation_overrides_them(no_gpu):
    q = np.ones((1, 2, 1, 8), np.float32)
    thread = threading.Thread(target=cuda.enable_math_sdp, args=[False])
    thread.start()
    thread.join()
    try:
        with pytest.raises(jaxplay.BackendUnavailableError, match="enable_math_sdp"):
            jaxplay.dot_product_attention(q, q, q)
        np.testing.assert_allclose(jaxplay.dot_product_attention(q, q, q, implementation="xla"), q)
    finally:
        cuda.enable_math_sdp(True)


@pytest.mark.nvrtc
@pytest.mark.parametrize("set_priority", [False, True])
def test_priority(hopper, set_priority):
    with cuda.sdpa_kernel([MATH, FLASH], set_priority=set_priority):
        lowered = lower_for_cuda(jaxplay.scaled_dot_product_attention, Q, Q, Q)
    assert kernel_calls(lowered) == ([] if set_priority else ["jaxplay_attention_fwd"])


@pytest.mark.nvrtc
def test_falling_to_math_on_a_gpu_warns_once_with_the_reasons(hopper):
    with pytest.warns(UserWarning, match="(?s)quadratic.*not flash.*not efficient.*512") as warned:
        for length in (8, 9):
            q = shaped(1, length, 1, 520)
            assert not kernel_calls(lower_for_cuda(jaxplay.dot_product_attention, q, q, q))
    assert len(warned) == 1


def test_a_name_of_pytorchs_with_no_meaning_says_what_to_use():
    with pytest.raises(AttributeError, match="use sdpa_kernel"):
        _ = cuda.sdp_kernel


def test_reduced_precision_changes_the_arithmetic_of_math():
    inputs = [4 * x for x in normal([(1, 64, 2, 32)] * 3, jnp.bfloat16)]

    def error():
        exact = jaxplay.dot_product_attention(
            *(x.astype("f4") for x in inputs), implementation="math"
        )
        got = jaxplay.dot_product_attention(*inputs, implementation="math")
        return float(jnp.linalg.norm(got.astype("f4") - exact) / jnp.linalg.norm(exact))

    with on_cpu():
        assert not cuda.fp16_bf16_reduction_math_sdp_allowed()
        wide = error()
        cuda.allow_fp16_bf16_reduction_math_sdp(True)
        try:
            assert wide < 3e-3 < 5 * wide < error() < 0.1
        finally:
            cuda.allow_fp16_bf16_reduction_math_sdp(False)


def test_a_switch_inside_sdpa_kernel_lasts_until_the_block_ends():
    with cuda.sdpa_kernel([FLASH, MATH]):
        cuda.enable_flash_sdp(False)
        cuda.enable_cudnn_sdp(True)
        assert (cuda.flash_sdp_enabled(), cuda.cudnn_sdp_enabled()) == (False, True)
    assert cuda.flash_sdp_enabled()


def test_sdpa_params_show_their_arguments():
    mask = shaped(128, 128, dtype=bool)
    params = cuda.SDPAParams(Q, Q, Q, mask, 0.25, False, True)
    assert (params.query, params.key, params.value) == (Q, Q, Q)
    assert params.attn_mask.shape[-2:] == mask.shape
    assert (params.dropout, params.is_causal, params.enable_gqa) == (0.25, False, True)


@pytest.mark.parametrize(
    ("patch", "advice"),
    [
        (mock.patch.object(compile, "nvrtc_version", lambda: None), "`cuda13` or `cuda12`"),
        (mock.patch.object(extension, "module", None), "source tree.*pip install -e"),
        (mock.patch.object(compile, "nvrtc_version", lambda: (12, 8)), "needs 12.9 or later"),
        (mock.patch.object(compile, "known_capabilities", set), "not know compute capability 9.0"),
        (mock.patch.object(device, "driver_version", lambda: (11, 8)), "Upgrade the driver"),
    ],
    ids=["nvrtc", "extension", "old-nvrtc", "new-gpu", "old-driver"],
)
def test_a_gpu_without_the_toolchain_warns_once_and_runs_on_xla(patch, advice):
    gpu = device.Device((9, 0), 7, 227 * 1024)
    odd = shaped(2, 4, 127, 64)  # cudnn, which needs no toolchain, declines this.
    jax.clear_caches()
    with patch, mock.patch.object(device, "present_device", lambda: gpu):
        assert not cuda.is_available()
        with pytest.warns(UserWarning, match=advice) as warned:
            attention = lower_for_cuda(jaxplay.scaled_dot_product_attention, *[odd] * 3)
            conv = lower_for_cuda(jaxplay.conv, X, W)
    assert len(warned) == 1
    assert kernel_calls(attention) == kernel_calls(conv) == []


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cuda.sdpa_kernel("flash").__enter__(), TypeError, "SDPBackend.*'flash'"),
        (lambda: cuda.conv_kernel([MATH]).__enter__(), TypeError, "ConvBackend"),
        (lambda: cuda.conv_kernel([]).__enter__(), ValueError, "at least one"),
        (lambda: cuda.assume_device(9.0).__enter__(), ValueError, r"\(9, 0\).*got 9.0"),
        (lambda: cuda.enable_flash_sdp("no"), TypeError, "enabled.*'no'"),
        (lambda: cuda.can_use_flash_attention(Q), TypeError, "SDPAParams"),
        (lambda: cuda.can_use_implicit_gemm_conv(None), TypeError, "ConvParams"),
    ],
)
def test_bad_settings(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_importing_changes_no_setting_and_starts_no_device():
    script = """
import jax
before = dict(jax.config.values)
import jaxplay
assert all(jax.config.values[name] == value for name, value in before.items())
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a device has started.
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
