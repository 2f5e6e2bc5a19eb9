"""What a GPU would be given, checked without one."""

import functools
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplay
from jaxplay._conv.backends.implicit_gemm import tiles
from jaxplay._runtime import compile, device, plan
from jaxplay.backends import cuda
from tests.attention import derivatives
from tests.conv.test_contract import CASES
from tests.helpers import kernel_calls, kernels_of, lower_for_cuda, recording, shaped, training

pytestmark = [pytest.mark.nvrtc, pytest.mark.usefixtures("hopper")]

ATTENTION_CALLS = ["jaxplay_attention_bwd", "jaxplay_attention_fwd"]
CONV_CALLS = ["jaxplay_conv_filter_grad", "jaxplay_conv_fwd", "jaxplay_conv_input_grad"]


def conv(x, w, **options):
    return jaxplay.conv(x, w, implementation="implicit_gemm", **options)


def assert_compile_cleanly(kernels):
    assert kernels
    for kernel in kernels:
        _, report = compile.compile_kernel(kernel, (9, 0))
        assert " 0 bytes stack frame, 0 bytes spill stores" in report, (kernel.config, report)
        # C7508 and up: setmaxnreg ignored, wgmma serialised, or a wait injected.
        assert not re.search(r"C75\d\d|warning", report), (kernel.config, report)


@pytest.mark.half_slow
@pytest.mark.parametrize(
    ("size", "causal"), [(64, True), (128, True), (128, False), (192, True), (256, True)]
)
def test_attention_kernels_have_no_spills_or_serialised_products(size, causal):
    step = training(lambda *x: jaxplay.dot_product_attention(*x, is_causal=causal))
    assert_compile_cleanly(kernels_of(step, *[shaped(2, 512, 4, size)] * 3))


@pytest.mark.parametrize("precision", [None, "highest"])
def test_the_backward_of_heads_of_128_has_room_for_three_stages(precision):
    step = training(functools.partial(jaxplay.dot_product_attention, precision=precision))
    kernels = kernels_of(step, *[shaped(2, 512, 4, 128)] * 3)
    (backward,) = (each for each in kernels if each.template == "FlashBackward")
    assert backward.config.tiles.stages == 3


# A few spills outside the mainloop cost nothing. More than this mean that a tile is too large.
SPILL_BUDGET_BYTES = 96
OPTIONS = {
    "bias": lambda q: {"bias": q[:1, :, 0, :1].mT * q[:1, :, 0, :1]},
    "float32 bias": lambda q: {"bias": (q[:1, :, 0, :1].mT * q[:1, :, 0, :1]).astype(np.float32)},
    "cap": lambda q: {"logits_soft_cap": 30.0},
    "dropout": lambda q: {"dropout_rate": 0.1, "dropout_key": jax.random.key(0)},
    "mask": lambda q: {"mask": q[:1, :, 0, :1].mT > q[:1, :, 0, :1]},
    "segments": lambda q: {"segment_ids": q[:, :, 0, 0].astype(int)},
    "score_mod": lambda q: {
        "score_mod": lambda s, b, h, i, j: s * q[0, 0, h, 0] + q[0, j - i, h, 1]
    },
    "mask_mod": lambda q: {"mask_mod": jaxplay.mods.neighbourhood((16, 32), 7)},
    "lengths": lambda q: {"key_value_seq_lengths": q[:, 0, 0, 0].astype(int)},
}


@pytest.mark.slow
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("backend", ["flash", "efficient"])
@pytest.mark.parametrize(
    "names",
    [
        ["bias"],
        ["score_mod"],
        ["mask_mod"],
        ["cap", "segments"],
        ["dropout", "mask"],
        ["float32 bias", "lengths"],
        ["bias", "cap", "dropout"],
    ],
    ids="+".join,
)
def test_options_keep_within_the_spill_budget(names, backend, size):
    def attend(q):
        options = {key: value for name in names for key, value in OPTIONS[name](q).items()}
        return jaxplay.dot_product_attention(q, q, q, implementation=backend, **options)

    assert_within_budget(kernels_of(training(attend), shaped(2, 512, 4, size)))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["flash", "efficient"])
@pytest.mark.parametrize(
    ("size", "names"), [(64, []), (64, ["bias"]), (128, ["dropout"]), (256, [])], ids=str
)
def test_derivatives_keep_within_the_spill_budget(names, backend, size):
    """Above heads of 64, the second-order kernel spills up to 200 bytes."""

    def program(q):
        options = {key: value for name in names for key, value in OPTIONS[name](q).items()}

        def attend(x):
            return jaxplay.dot_product_attention(
                x, x, x, implementation=backend, precision="highest", **options
            )

        second = [derivatives.grad_of_grad] * (size == 64)
        return [
            each(attend, q, q, q) for each in (derivatives.tangent, derivatives.gradient, *second)
        ]

    assert_within_budget(kernels_of(program, shaped(4, 2048, 16, size)))


def assert_within_budget(kernels):
    for kernel in kernels:
        if hasattr(kernel.config, "options"):
            _, report = compile.compile_kernel(kernel, (9, 0))
            spilled = int(re.search(r"(\d+) bytes spill stores", report)[1])
            assert spilled <= SPILL_BUDGET_BYTES, (kernel.config, report)
            assert not re.search(r"C75\d\d|warning", report), (kernel.config, report)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (10, 0), (12, 0)], ids=str)
def test_efficient_attention_compiles_for_other_chips(capability):
    """Each kernel's source asserts that it fits the shared memory that its launch asks for."""

    def everything(q, bias):
        options = {"dropout_rate": 0.1, "dropout_key": jax.random.key(0), "logits_soft_cap": 5.0}
        return jaxplay.dot_product_attention(q, q, q, bias, bias > 0, **options)

    def second_order(q):
        return derivatives.grad_of_grad(lambda x: jaxplay.dot_product_attention(x, x, x), q, q, q)

    widest = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(1, 99, 2, 512), (99, 99)]]
    with cuda.assume_device(capability):
        kernels = kernels_of(training(jaxplay.dot_product_attention), *[shaped(2, 99, 4, 64)] * 3)
        kernels |= kernels_of(training(everything), *widest)
        assert [kernel.template for kernel in kernels].count("EfficientBackward") == 2
        with cuda.sdpa_kernel(cuda.SDPBackend.EFFICIENT_ATTENTION):
            kernels |= kernels_of(second_order, shaped(2, 999, 4, 128))
        room = device.current_device().shared_bytes
    assert {"EfficientTangent", "EfficientSecondOrder"} <= {kernel.template for kernel in kernels}
    for kernel in kernels:
        assert "efficient" in kernel.symbol or kernel.template in ("BackwardPrepare", "Combine")
        assert kernel.shared_bytes <= room
        assert compile.compile_kernel(kernel, capability)[0].startswith(b"\x7fELF")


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


@pytest.mark.slow
def test_conv_kernels_have_no_spills_or_serialised_products():
    kernels = set()
    for index, shape in enumerate(tiles.FILTER_SHAPES):
        gemm = tiles.GEMM_SHAPES[index % len(tiles.GEMM_SHAPES)]
        rank, stride = 3 - index % 3, 2 - index // len(tiles.GEMM_SHAPES)
        with mock.patch.multiple(tiles, GEMM_SHAPES=[gemm], FILTER_SHAPES=[shape]):
            step = training(lambda x, w, stride=stride: conv(x, w, stride=stride))
            kernels |= kernels_of(step, shaped(2, *[9] * rank, 64), shaped(*[3] * rank, 64, 64))
    assert_compile_cleanly(kernels)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((64, 224, 224, 3), (7, 7, 3, 64), {"stride": 2}),
        ((64, 224, 224, 3), (7, 7, 3, 64), {"stride": 2, "activation": jax.nn.relu}),
        ((64, 56, 56, 64), (3, 3, 64, 64), {}),
        ((64, 56, 56, 64), (3, 3, 64, 64), {"activation": jax.nn.silu}),
        ((2, 64, 64, 64, 32), (3, 3, 3, 32, 32), {}),
        ((64, 56, 56, 96), (3, 3, 1, 96), {"groups": 96, "activation": jax.nn.silu}),
        ((64, 64, 64, 96), (7, 7, 1, 96), {"groups": 96}),
        ((64, 1500, 512), (31, 1, 512), {"groups": 512}),
    ],
)
def test_the_large_tiles_of_direct_have_no_spills(x, w, options):
    step = training(functools.partial(jaxplay.conv, padding="SAME", **options))
    kernels = kernels_of(step, shaped(*x), shaped(*w))
    assert_compile_cleanly(
        [each for each in kernels if each.template.startswith(("Wgmma", "Depth"))]
    )


@pytest.mark.slow
def test_depthwise_takes_no_more_code_in_float16():
    """The compiler is apt to widen a float16 weight anew for each use."""

    def code_bytes(dtype):
        arrays = shaped(64, 28, 28, 96, dtype=dtype), shaped(7, 7, 1, 96, dtype=dtype)
        (kernel,) = kernels_of(functools.partial(jaxplay.conv, groups=96), *arrays)
        return len(compile.compile_kernel(kernel, (9, 0))[0])

    assert code_bytes(jnp.float16) < 1.05 * code_bytes(jnp.bfloat16)


@pytest.mark.half_slow
@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (12, 0)], ids=str)
def test_direct_and_fft_compile_for_other_chips(capability):
    def everything(x, stem, depthwise, long):
        y = jaxplay.conv(x, stem, stride=2)
        y = jaxplay.conv(y, depthwise, groups=32)
        return jaxplay.conv(y.reshape(2, -1, 32), long, groups=32, implementation="fft")

    shapes = [(2, 60, 60, 3), (7, 7, 3, 32), (3, 3, 1, 32), (99, 1, 32)]
    with cuda.assume_device(capability):
        kernels = kernels_of(training(everything), *(shaped(*shape) for shape in shapes))
    one_of_each = {kernel.template: kernel for kernel in sorted(kernels, key=str)}
    assert len(one_of_each) == 9
    for kernel in one_of_each.values():
        assert compile.compile_kernel(kernel, capability)[0].startswith(b"\x7fELF")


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
        kernels_of(step, *[shaped(*s, 64)] * 3) for s in [(40, 1000, 4), (7, 9001, 12)]
    )
    assert first == second


def test_a_growing_cache_needs_no_kernel_but_those_of_decoding():
    def decode(k):
        return jaxplay.dot_product_attention(k[:, :1], k, k)

    kernels = set().union(*(kernels_of(decode, shaped(1, 3**n, 4, 64)) for n in range(5, 12)))
    assert sorted(kernel.template for kernel in kernels) == ["Combine", "FlashDecode"]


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
def test_long_filters_stay_on_fft_with_bounded_scratch(hopper, shape):
    _, length, channels = shape
    layer = functools.partial(jaxplay.conv, padding="CAUSAL", groups=channels)
    with recording():
        lowered = lower_for_cuda(training(layer), shaped(*shape), shaped(length, 1, channels))
    assert {call.split("_")[1] for call in kernel_calls(lowered)} == {"fft"}
    scratch = [int(size) for size in re.findall(r"u8\[(\d+)\]", lowered.as_text("hlo"))]
    assert 0 < max(scratch) <= 1.25 * 2**30


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["flash", "efficient"])
@pytest.mark.parametrize("stored", [jnp.bfloat16, jnp.float8_e4m3fn])
@pytest.mark.parametrize("queries", [1, 512])
def test_paged_kernels_keep_within_the_spill_budget(backend, stored, queries):
    pool, tables = (
        shaped(99, 16, 8, 128, dtype=stored),
        [shaped(*s, dtype="i4") for s in [(4, 64), (4,)]],
    )
    attend = functools.partial(jaxplay.paged_attention, implementation=backend)
    assert_within_budget(kernels_of(attend, shaped(4, queries, 32, 128), pool, pool, *tables))
