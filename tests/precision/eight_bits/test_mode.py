"""Which calls the 8-bit mode takes, what `explain` says of the others, and several devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxplay
from jaxplay.backends import cuda
from tests.rewrite.accelerate.norms import blocks
from tests.sharding.meshes import kinds, mesh_of, placed
from tests.support.eight_bits import LEAST_ERROR, error
from tests.support.helpers import kernels_of, normal, shaped, training

pytestmark = pytest.mark.usefixtures("cpu_unless_marked")
FP8, MIXED = "float8_e4m3fn", "int8+float8_e4m3fn"


def attention(q, k, v, precision=None):
    weights = jax.nn.softmax(jnp.einsum("btnh,bsnh->bnts", q, k, precision=precision) / 8)
    return jnp.einsum("bnts,bsnh->btnh", weights, v, precision=precision)


def conv(x, w, precision=None):
    layouts = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layouts, precision=precision)


# Each operation as stock JAX and as jaxplay has it, with its format, large shapes and small ones.
CALLS = {
    "attention": (
        attention,
        jaxplay.dot_product_attention,
        MIXED,
        [(1, 16384, 16, 128)] * 3,
        [(8, 512, 16, 128)] * 3,
    ),
    "conv": (
        conv,
        jaxplay.conv,
        FP8,
        [(4, 256, 256, 512), (3, 3, 512, 512)],
        [(1, 14, 14, 512), (3, 3, 512, 512)],
    ),
    "matmul": (
        jnp.matmul,
        jaxplay.matmul,
        FP8,
        [(32768, 4096), (4096, 8192)],
        [(64, 4096), (4096, 8192)],
    ),
}
calls = pytest.mark.parametrize("op", CALLS)


def row_of(function, shapes, capability=(9, 0), dtype=jnp.bfloat16):
    with cuda.assume_device(capability), jaxplay.math_mode("fast", "8bit"):
        return jaxplay.explain(function, *(shaped(*x, dtype=dtype) for x in shapes)).rows[0]


def says(row, words):
    return any(each.startswith("not in 8 bits") and words in each for each in row.reasons)


def test_the_mode_reads_back():
    with jaxplay.math_mode("fast", "8bit"):
        assert jaxplay.get_math_mode() == ("fast", "8bit")
    with (
        pytest.raises(ValueError, match="only the 'fast' mode"),
        jaxplay.math_mode("default", "8bit"),
    ):
        pass


@calls
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_large_calls_take_8_bits_and_small_ones_16(op, dtype):
    stock, own, format, large, small = CALLS[op]
    stock = jaxplay.accelerate(stock)
    for function in (
        own,
        stock,
        jaxplay.autocast(stock),
        jaxplay.accelerate(jaxplay.autocast(CALLS[op][0])),
    ):
        assert row_of(function, large, dtype=dtype).tensor_cores == format
        row = row_of(function, small, dtype=dtype)
        assert row.tensor_cores == "bfloat16" and says(row, "would take longer")


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float32])
def test_jax_nns_own_choice_of_an_algorithm_exempts_nothing(dtype):
    stock = jaxplay.accelerate(jax.nn.dot_product_attention)
    assert row_of(stock, CALLS["attention"][3], dtype=dtype).tensor_cores == MIXED


@calls
def test_other_gpus_and_derivatives_keep_16_bits(op):
    _, own, _, large, _ = CALLS[op]
    for row, words in [
        (row_of(own, large, (8, 0)), "compute capability 9.0"),
        (row_of(training(own), large), "part of a derivative"),
    ]:
        assert row.tensor_cores == "bfloat16" and says(row, words)


@calls
def test_a_precision_or_full_precision_exempts_a_layer(op):
    stock, own, _, large, _ = CALLS[op]
    exempt = [functools.partial(stock, precision="default"), jaxplay.full_precision(jax.jit(stock))]
    for function in (
        functools.partial(own, precision="default"),
        jaxplay.full_precision(own),
        *map(jaxplay.accelerate, exempt),
    ):
        row = row_of(function, large)
        assert row.tensor_cores == "bfloat16" and says(row, "precision of its own")
    under_autocast = jaxplay.accelerate(jaxplay.autocast(exempt[0]))
    assert row_of(under_autocast, large, dtype=np.float32).tensor_cores == "bfloat16"


@pytest.mark.parametrize(
    ("function", "shapes", "words"),
    [
        (jnp.matmul, CALLS["matmul"][3], "only under jaxplay.accelerate"),
        (jaxplay.matmul, [(32768, 4096), (4096, 128256)], "vocabulary"),
        (jaxplay.matmul, [(2, 8192, 8192)] * 2, "batch axes"),
        (jaxplay.dot_product_attention, [(1, 16384, 16, 96)] * 3, "heads of 64, 128 or 256"),
        (
            functools.partial(jaxplay.dot_product_attention, implementation="efficient"),
            CALLS["attention"][3],
            "only flash",
        ),
        (
            functools.partial(jaxplay.conv, groups=2),
            [(4, 256, 256, 1024), (3, 3, 512, 1024)],
            "groups",
        ),
        (jaxplay.conv, [(4, 256, 256, 520), (3, 3, 520, 512)], "multiples of 16"),
        (jaxplay.conv, [(64, 256, 256, 512), (3, 3, 512, 64)], "under 128 channels"),
    ],
)
def test_explain_says_why_a_call_stays_in_16_bits(function, shapes, words):
    assert says(row_of(function, shapes), words)


@calls
@pytest.mark.usefixtures("hopper")
def test_a_small_call_runs_as_in_bfloat16(op):
    _, own, _, _, small = CALLS[op]

    def kernels(format):
        with jaxplay.math_mode("fast", format):
            return kernels_of(own, *(shaped(*x, dtype=np.float32) for x in small))

    assert kernels("8bit") == kernels("bfloat16")


@pytest.mark.usefixtures("in_8_bits")
@kinds
@pytest.mark.parametrize(
    ("function", "shapes", "specs"),
    [
        (jaxplay.matmul, [(64, 128), (128, 64)], [P("a"), P(None, "b")]),
        (jaxplay.dot_product_attention, [(2, 160, 2, 64)] * 3, [P("a", None, "b")] * 3),
        pytest.param(
            jaxplay.dot_product_attention,
            [(2, 160, 2, 64)] * 3,
            [P("a", "b")] * 3,
            marks=pytest.mark.emulator,
        ),
        pytest.param(
            jaxplay.accelerate(lambda x, w, gains: blocks.conv(blocks.group_norm(x, gains), w)),
            [(2, 16, 16, 32), (3, 3, 32, 32), (2, 32)],
            [P("a", "b"), P(), P()],
            marks=[pytest.mark.emulator, pytest.mark.slow],
        ),
    ],
    ids=["matmul", "attention", "split sequence", "conv behind a norm"],
)
def test_several_devices(function, shapes, specs, kind):
    arrays, mesh = normal(shapes, np.float32), mesh_of(kind, a=2, b=2)
    with jaxplay.math_mode("pedantic"):
        wanted = function(*arrays)
    with jax.set_mesh(mesh):
        got = jax.jit(function)(*placed(arrays, specs, mesh))
    assert LEAST_ERROR < error(got, wanted) <= 0.045


@pytest.mark.usefixtures("in_8_bits")
@kinds
def test_a_matmul_leaves_split_rows_on_their_devices(kind):
    arrays, mesh = normal([(64, 128), (128, 64)], np.float32), mesh_of(kind, a=4)
    with jax.set_mesh(mesh):
        lowered = jax.jit(jaxplay.matmul).lower(*placed(arrays, [P("a"), P()], mesh))
    assert "f8E4M3FN" in lowered.as_text()
    assert "all-gather" not in lowered.compile().as_text()


@pytest.mark.usefixtures("in_8_bits")
@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        ("attention", [(1, 160, 2, 64)] * 3),
        ("conv", [(1, 8, 8, 32), (3, 3, 32, 32)]),
        ("matmul", [(64, 128), (128, 64)]),
    ],
)
def test_an_exported_call_gives_the_same_results(op, shapes):
    function, arrays = jax.jit(CALLS[op][1]), normal(shapes, np.float32)
    saved = jax.export.export(function, disabled_checks=jaxplay.export_checks())(*arrays)
    got = jax.export.deserialize(saved.serialize()).call(*arrays)
    np.testing.assert_array_equal(got, function(*arrays))
