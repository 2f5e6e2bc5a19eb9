"""What a GPU would be given, checked without one."""

import collections
import functools
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplay
from jaxplay._cuda import device, plan
from jaxplay.backends import cuda
from tests.ops.conv.cases import CASES
from tests.support.helpers import (
    kernel_calls,
    kernels_of,
    lower_for_cuda,
    recording,
    shaped,
    training,
)

pytestmark = [pytest.mark.nvrtc, pytest.mark.usefixtures("hopper")]

ATTENTION_CALLS = ["jaxplay_attention_bwd", "jaxplay_attention_fwd"]
CONV_CALLS = ["jaxplay_conv_filter_grad", "jaxplay_conv_fwd", "jaxplay_conv_input_grad"]


def conv(x, w, **options):
    return jaxplay.conv(x, w, implementation="implicit_gemm", **options)


@pytest.mark.parametrize("precision", [None, "highest"])
def test_the_backward_of_heads_of_128_has_room_for_three_stages(precision):
    step = training(functools.partial(jaxplay.dot_product_attention, precision=precision))
    kernels = kernels_of(step, *[shaped(2, 512, 4, 128)] * 3)
    (backward,) = (each for each in kernels if each.template == "FlashBackward")
    assert backward.config.tiles.stages == 3


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
@pytest.mark.parametrize("repeatable", [False, True])
def test_no_option_needs_quadratic_memory(dtype, repeatable):
    length = 12001

    def attend(q, bias, scale, sinks):
        ids = jnp.arange(length) // 500
        return jaxplay.dot_product_attention(
            *(q, q[:, :, :2], q[:, :, :2, :32], bias, (ids > 0)[:, None]),
            scale=scale,
            is_causal=True,
            query_offset=ids[:2],
            local_window_size=(ids[-1], None),
            query_seq_lengths=ids[-2:],
            key_value_seq_lengths=ids[-2:],
            segment_ids=ids,
            logits_soft_cap=30.0,
            sinks=sinks,
            dropout_rate=0.1,
            dropout_key=jax.random.key(0),
            return_residual=True,
        )

    shapes = [(2, length, 4, 64), (2, 1, 1, length), (), (4,)]
    with jaxplay.deterministic(repeatable), recording():
        lowered = lower_for_cuda(
            training(attend), *(jax.ShapeDtypeStruct(s, dtype) for s in shapes)
        )
    assert len(kernel_calls(lowered)) == 2
    sizes = re.findall(r"tensor<((?:\d+x)+)", lowered.as_text())
    assert max(math.prod(map(int, each.split("x")[:-1])) for each in sizes) < length**2 / 4


@pytest.mark.parametrize("capability", [(8, 6), (9, 0)], ids=str)
def test_direct_launches_fit_shared_memory(capability):
    launch, asked = plan.LaunchPlan.launch, []

    def watched(self, kernel, blocks, arguments, shared_bytes=0):
        asked.append(kernel.shared_bytes + shared_bytes)
        launch(self, kernel, blocks, arguments, shared_bytes)

    with cuda.assume_device(capability), mock.patch.object(plan.LaunchPlan, "launch", watched):
        for case in ["stem", "toeplitz", "patches", "3d", "groups-of-8", "far-apart", "2d-320"]:
            (_, *x), w, geometry = CASES[case]
            options = {"implementation": "direct", "preferred_element_type": np.float32}
            step = training(functools.partial(jaxplay.conv, **geometry, **options))
            kernels_of(step, shaped(4096, *x), shaped(*w))
        assert 32 << 10 < max(asked) <= device.current_device().shared_bytes


@pytest.mark.parametrize(
    ("w", "groups", "backend"),
    [((4, 1, 64), 64, "direct"), ((9, 8, 64), 8, "direct"), ((200, 1, 64), 64, "fft")],
)
def test_new_lengths_reuse_a_few_conv_kernels(w, groups, backend):
    convolve = functools.partial(
        jaxplay.conv, groups=groups, padding="SAME", implementation=backend
    )
    lengths = (int(7 * 1.5**n) for n in range(20))
    kernels = set().union(*(kernels_of(convolve, shaped(3, n, 64), shaped(*w)) for n in lengths))
    assert len(kernels) <= 5


def test_batch_heads_and_length_do_not_make_a_new_kernel():
    step = training(lambda *x: jaxplay.dot_product_attention(*x, is_causal=True))
    first, second = (
        kernels_of(step, *[shaped(*s, 64)] * 3) for s in [(40, 3000, 4), (7, 9001, 12)]
    )
    assert first == second


@pytest.mark.parametrize("size", [40, 64, 128])
def test_a_growing_cache_needs_at_most_two_decoding_kernels_of_a_back_end(size):
    def decode(k):
        return jaxplay.dot_product_attention(k[:, :1], k, k)

    kernels = set().union(*(kernels_of(decode, shaped(1, 3**n, 4, size)) for n in range(5, 12)))
    counts = collections.Counter(each.template for each in kernels if each.template != "Combine")
    assert 1 <= max(counts.values()) <= 2
    assert counts.total() <= 3  # Narrow heads move to `efficient` once they wait for memory.


def test_one_kernel_serves_the_local_and_global_layers_of_a_scan():
    def layers(q, windows):
        def layer(x, window):
            return jaxplay.dot_product_attention(x, x, x, local_window_size=(window, 0)), None

        return jax.lax.scan(layer, q, windows)[0]

    lowered = lower_for_cuda(layers, shaped(1, 300, 2, 64), np.array([16, 300, 16], np.int32))
    assert kernel_calls(lowered) == ["jaxplay_attention_fwd"]


def test_attention_gradient_is_one_call_each_way_and_nothing_else():
    step = training(lambda *x: jaxplay.dot_product_attention(*x, is_causal=True))
    lowered = lower_for_cuda(step, *[shaped(2, 300, 4, 64)] * 3)
    assert kernel_calls(lowered) == ATTENTION_CALLS
    assert not re.search("dot_general|exponential|300x300", lowered.as_text())


@pytest.mark.parametrize("saved", [True, False])
def test_naming_the_results_keeps_checkpoint_from_running_the_forward_again(saved):
    policy = jax.checkpoint_policies.save_only_these_names(*["jaxplay_attention"] * saved)
    step = training(jax.checkpoint(jaxplay.dot_product_attention, policy=policy))
    calls = kernel_calls(lower_for_cuda(step, *[shaped(2, 300, 4, 64)] * 3))
    assert calls == ATTENTION_CALLS + ["jaxplay_attention_fwd"] * (not saved)


@pytest.mark.parametrize("axes", [None, (0, None), (None, 0), (0, 0)], ids=str)
def test_conv_gradient_is_one_call_per_product(axes):
    shapes = [(2, 20, 20, 64), (3, 3, 64, 64)]
    step = training(conv)
    if axes:
        shapes = [s if axis is None else (3, *s) for s, axis in zip(shapes, axes)]
        step = jax.vmap(step, axes)
    lowered = lower_for_cuda(step, *(shaped(*shape) for shape in shapes))
    assert kernel_calls(lowered) == CONV_CALLS
    assert "convolution" not in lowered.as_text()


def test_an_unwanted_gradient_is_not_computed():
    step = jax.grad(lambda x, w: conv(x, w).astype(np.float32).sum(), 1)
    lowered = lower_for_cuda(step, shaped(2, 20, 64), shaped(3, 64, 64))
    assert kernel_calls(lowered) == ["jaxplay_conv_filter_grad"]


def test_code_for_a_cpu_runs_the_reference():
    q = np.ones((1, 4, 1, 8), jnp.bfloat16)
    attend = jax.jit(lambda q: jaxplay.dot_product_attention(q, q, q, implementation="flash"))
    result = attend(jax.device_put(q, jax.devices("cpu")[0]))
    np.testing.assert_array_equal(result, q)


def test_a_changed_setting_is_not_served_from_the_cache():
    attend, q = jax.jit(lambda q: jaxplay.dot_product_attention(q, q, q)), shaped(1, 256, 1, 64)

    def calls():
        return kernel_calls(attend.trace(q).lower(lowering_platforms=("cuda",)))

    assert calls()
    with cuda.sdpa_kernel(cuda.SDPBackend.MATH):
        assert not calls()
    cuda.enable_flash_sdp(False)
    try:
        assert calls() == ["jaxplay_efficient_attention_fwd"]
    finally:
        cuda.enable_flash_sdp(True)
    assert calls()


@pytest.mark.parametrize(
    ("setting", "argument", "expected"),
    [
        (None, None, False),
        ("tensorfloat32", None, False),
        ("highest", None, True),
        ("F32_F32_F32", None, True),
        ("highest", "default", False),
        (None, jax.lax.DotAlgorithmPreset.TF32_TF32_F32_X3, True),
    ],
)
def test_precision_follows_the_config_in_every_product(setting, argument, expected):
    x, w = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(2, 9, 4), (3, 4, 4)])
    with jax.default_matmul_precision(setting):
        text = lower_for_cuda(
            training(lambda *a: jaxplay.conv(*a, precision=argument, implementation="xla")), x, w
        ).as_text()
    lines = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert ["HIGHEST" in line for line in lines] == [expected] * 3


@pytest.mark.parametrize("shape", [(64, 16384, 1024), (16, 32768, 1024), (1, 2**20, 256)])
def test_in_the_fast_mode_long_filters_stay_on_fft_with_bounded_scratch(hopper, shape):
    _, length, channels = shape
    layer = functools.partial(jaxplay.conv, padding="CAUSAL", groups=channels)
    with recording(), jaxplay.math_mode("fast"):
        lowered = lower_for_cuda(training(layer), shaped(*shape), shaped(length, 1, channels))
    assert {call.split("_")[1] for call in kernel_calls(lowered)} == {"fft"}
    scratch = [int(size) for size in re.findall(r"u8\[(\d+)\]", lowered.as_text("hlo"))]
    assert 0 < max(scratch) <= 1.25 * 2**30
