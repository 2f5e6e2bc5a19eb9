"""What NVRTC makes of the kernels: spills, serialised products, size, and other chips."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplay
from jaxplay._cuda import compile, device
from jaxplay._ops.conv.backends.implicit_gemm import filter_tiles, tiles
from jaxplay.backends import cuda
from tests.ops.attention import derivatives
from tests.ops.attention.mods.sample_mods import NEGATED_EXTREMES
from tests.support.eight_bits import at_any_size
from tests.support.helpers import kernels_of, shaped, training

pytestmark = [pytest.mark.nvrtc, pytest.mark.usefixtures("hopper")]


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        *((jaxplay.dot_product_attention, [(1, 32768, 16, size)] * 3) for size in (64, 128, 256)),
        (jaxplay.conv, [(4, 256, 256, 512), (3, 3, 512, 512)]),
    ],
)
def test_8_bit_products_are_not_serialised(function, shapes):
    """The 8-bit kernels hold a second set of sums, so they may spill a little between tiles."""
    with at_any_size():
        kernels = kernels_of(function, *(shaped(*each) for each in shapes))
    assert any("Float8E4M3" in kernel.source() for kernel in kernels)
    for kernel in kernels:
        _, report = compile.compile_kernel(kernel, (9, 0))
        assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 2 * SPILL_BUDGET_BYTES
        assert not re.search(r"C75\d\d|warning", report), (kernel.config, report)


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
        shared = ("BackwardPrepare", "Combine", "OffsetCorrection", "TypicalKeys")
        assert "efficient" in kernel.symbol or kernel.template in shared
        assert kernel.shared_bytes <= room
        assert compile.compile_kernel(kernel, capability)[0].startswith(b"\x7fELF")


@pytest.mark.slow
def test_conv_kernels_have_no_spills_or_serialised_products():
    kernels = set()
    for index, shape in enumerate(filter_tiles.FILTER_SHAPES):
        gemm = tiles.GEMM_SHAPES[index % len(tiles.GEMM_SHAPES)]
        rank, stride = 3 - index % 3, 2 - index // len(tiles.GEMM_SHAPES)
        with (
            mock.patch.object(tiles, "GEMM_SHAPES", [gemm]),
            mock.patch.object(filter_tiles, "FILTER_SHAPES", [shape]),
        ):
            step = training(
                functools.partial(jaxplay.conv, stride=stride, implementation="implicit_gemm")
            )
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
    assert len(one_of_each) == 10
    for kernel in one_of_each.values():
        assert compile.compile_kernel(kernel, capability)[0].startswith(b"\x7fELF")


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


def wrongly_joined(ptx):
    """The registers that hold min(a, -b) and feed another minimum, or the same with maxima."""
    negated = set(re.findall(r"neg\.s32\s+(%r\d+)", ptx))
    extremes = re.findall(r"(m(?:in|ax)\.[su]32)\s+(%r\d+), (%r\d+), (%r\d+)", ptx)
    used = {(op, operand) for op, _, *operands in extremes for operand in operands}
    return [own for op, own, *operands in extremes if negated & {*operands} and (op, own) in used]


@pytest.mark.parametrize(
    ("name", "chip"), [("minima", (9, 0)), ("choices", (9, 0)), ("comparisons", (10, 0))], ids=str
)
def test_no_mod_gives_ptxas_a_negation_to_drop(name, chip):
    def attend(query, reach):
        def mask_mod(batch, head, query, key):
            return NEGATED_EXTREMES[name](reach, query, key)

        return jaxplay.dot_product_attention(query, query, query, mask_mod=mask_mod)

    kernels = kernels_of(attend, shaped(1, 300, 1, 64), shaped(dtype=np.int32))
    (kernel,) = (each for each in kernels if each.template == "ClassifyTiles")
    ptx = compile.compile_kernel(kernel, chip, as_ptx=True)[0].decode()
    assert "min.s32" in ptx
    assert not wrongly_joined(ptx)
