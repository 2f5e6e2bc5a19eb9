"""`implicit_gemm` with taps that share a patch of the input, and the prologue that this allows."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxplay._codegen.function import trace
from jaxplay._cuda import compile
from jaxplay._ops.conv import primitive
from jaxplay._ops.conv.backends import select
from jaxplay._ops.conv.backends.implicit_gemm import tiles
from jaxplay._ops.conv.norm import primitive as channel_pass
from jaxplay._ops.conv.operands import PROLOGUE, Operands
from jaxplay._ops.conv.spec import PASS_ARGUMENTS, ChannelPass, Role
from tests.ops.conv import test_channel_pass as passes
from tests.ops.conv.oracle import check_contract, check_epilogue
from tests.support.helpers import assert_close, kernels_of, normal, patched, recording, shaped

FLOAT32 = np.dtype(np.float32)
# It is not zero at zero, so padding that went through it would show.
SIGMOID = trace(
    "sigmoid",
    lambda value, normalised, side: jax.nn.sigmoid(normalised),
    dict.fromkeys(PASS_ARGUMENTS, FLOAT32),
    FLOAT32,
)[0]


@pytest.fixture
def only_patches():
    """Small layers would take other tiles."""
    offered = []

    def cycles(_, own, *counts):
        offered.append(own.patch_rows)
        return 4 * (own.patch_rows == 0) + 2 * (own.blocks != 2) + (own.channels != 64)

    with patched(tiles._Gemm, "_cycles", cycles):
        yield
    assert any(offered)


@pytest.mark.kernel
@pytest.mark.half_slow
@pytest.mark.usefixtures("only_patches")
@pytest.mark.parametrize("rank", [2, 3])
@settings(max_examples=6)
@given(data=st.data())
def test_random_geometry(rank, data):
    def per_axis(strategy):
        return [data.draw(strategy) for _ in range(rank)]

    inputs, outputs = (data.draw(st.sampled_from([8, 64, 72, 136])) for _ in range(2))
    padding = per_axis(st.tuples(st.integers(-1, 3), st.integers(-1, 3)))
    sizes = [data.draw(st.integers(5, most)) for most in (6, 40, 18)[-rank:]]
    shapes = (2, *sizes, inputs), (*[3] * rank, inputs, outputs)
    stride = (data.draw(st.integers(1, 2)), 1, 1)[-rank:]
    check_contract("implicit_gemm", *shapes, jnp.bfloat16, padding=padding, stride=stride)


@pytest.mark.kernel
@pytest.mark.slow
@pytest.mark.usefixtures("only_patches")
@pytest.mark.parametrize(
    ("x", "w", "dtype", "geometry"),
    [
        ((2, 35, 19, 40), (2, 4, 40, 24), np.float32, {"dilation": (3, 1)}),
        ((2, 35, 11, 128), (3, 1, 64, 128), np.float16, {"groups": 2, "bias": True}),
        ((1, 7, 9, 20, 16), (2, 1, 2, 16, 16), np.float16, {"dilation": (3, 1, 2)}),
    ],
    ids=["float32", "groups", "dilated planes"],
)
def test_other_layers(x, w, dtype, geometry):
    check_contract("implicit_gemm", x, w, dtype, padding=[(1, 2)] * (len(x) - 2), **geometry)


@pytest.mark.kernel
@pytest.mark.slow
@pytest.mark.usefixtures("only_patches")
def test_an_epilogue():
    shapes = (2, 35, 11, 16), (3, 3, 16, 72)
    check_epilogue("implicit_gemm", *shapes, jnp.dtype("bfloat16"), "silu", residual=True)


def with_prologue(spec, own, dtype):
    def run(x):
        policy, fused = passes.policy_for("Implicit"), dataclasses.replace(spec, prologue=SIGMOID)
        return channel_pass.after_product(own, Role.OUTPUT, x, fused, policy, np.dtype(dtype))

    return run


@pytest.mark.usefixtures("only_patches")
@pytest.mark.parametrize(
    ("shape", "dtype", "mode", "sums"),
    [
        pytest.param((2, 35, 19, 72), jnp.bfloat16, "zeros", True, marks=passes.SANITIZED),
        pytest.param((2, 34, 33, 40), np.float32, "circular", True, marks=passes.SANITIZED),
        pytest.param((1, 3, 33, 35, 8), np.float16, "reflect", False, marks=passes.SLOW),
        pytest.param((2, 4, 9, 17, 72), jnp.bfloat16, "zeros", False, marks=passes.SLOW),
        pytest.param((9, 130, 125, 136), jnp.bfloat16, "zeros", True, marks=passes.GPU),
    ],
    ids=str,
)
def test_a_prologue(shape, dtype, mode, sums):
    problem, spec = passes.layer(shape, 72, 3, dtype=dtype)
    spec, own = dataclasses.replace(spec, padding_mode=mode), ChannelPass(True, True)
    data, filter = normal([shape, problem.shape(Role.FILTER)], dtype)
    center, scale, shift = normal([(shape[0], shape[-1])] * 3, np.float32, seed=1)
    if dtype == np.float32:  # Rounding this to TF32 before the norm would leave little of it.
        data, center = data + 1000, center + 1000
    x = Operands(input=data, filter=filter)
    fused = jax.jit(with_prologue(spec, own if sums else None, dtype))
    x_with_affine = x.replace(**dict(zip(PROLOGUE, (center, scale, shift))))
    with recording() as kernels:
        fused.lower(x_with_affine)
    assert [x.config.has_prologue for x in kernels if x.template == "ImplicitGemm"] == [True]

    center, scale, shift = (
        np.expand_dims(a, tuple(range(1, data.ndim - 1))) for a in (center, scale, shift)
    )
    before = jax.nn.sigmoid((data.astype(np.float32) - center) * scale + shift).astype(dtype)
    policy = select.current_policy("xla", "highest")
    wanted = primitive.product(
        Role.OUTPUT, x.replace(input=before), spec=spec, policy=policy, dtype=problem.dtype
    )
    got = fused(x_with_affine)
    assert_close(got[0], wanted, max(float(jnp.finfo(dtype).eps), 1e-3))
    if sums:
        passes.check(own, got[0], Operands(), got)


@pytest.mark.nvrtc
@pytest.mark.slow
def test_a_prologue_and_a_pass_hardly_spill(hopper):
    problem, spec = passes.layer((4, 256, 256, 256), 256, 3)
    x = Operands(**{each.operand: shaped(*problem.shape(each)) for each in Role.OUTPUT.others()})
    x = x.replace(**dict.fromkeys(PROLOGUE, shaped(4, 256, dtype=np.float32)), residual=x["input"])
    kernels = kernels_of(with_prologue(spec, ChannelPass(True, True), jnp.bfloat16), x)
    (kernel,) = (each for each in kernels if each.template == "ImplicitGemm")
    _, report = compile.compile_kernel(kernel, (9, 0))
    assert kernel.config.has_prologue
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 48, report
    assert not re.search(r"C75\d\d", report), report
