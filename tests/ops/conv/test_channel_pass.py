"""Each kernel's channel pass, against float64 arithmetic on the same convolution's result."""

import contextlib
import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxplay._codegen.function import trace
from jaxplay._cuda import compile
from jaxplay._ops.conv import primitive
from jaxplay._ops.conv.backends import select
from jaxplay._ops.conv.backends.channel_pass import plan
from jaxplay._ops.conv.fusion.activation import of_scalars
from jaxplay._ops.conv.norm import primitive as channel_pass
from jaxplay._ops.conv.operands import Operands
from jaxplay._ops.conv.spec import PASS_ARGUMENTS, Axis, ChannelPass, Problem, Role, Spec
from tests.support.helpers import (
    assert_close,
    kernels_of,
    normal,
    patched,
    recording,
    shaped,
    with_multiprocessors,
)

FLOAT32 = np.dtype(np.float32)
SLOW, GPU = [pytest.mark.kernel, pytest.mark.slow], [pytest.mark.gpu]
SANITIZED = [pytest.mark.kernel, pytest.mark.sanitize]


def _gated(value, normalised, side):
    return value * (normalised + side) / 2


GATED = trace("gate", _gated, dict.fromkeys(PASS_ARGUMENTS, FLOAT32), FLOAT32)[0]


def pass_operands(shape, dtype, per_image):
    arrays = normal([shape] * 3, dtype, seed=1)
    affine = normal([(shape[0] if per_image else 1, shape[-1])] * 3, np.float32, seed=2)
    names = ("skip", "norm_input", "norm_side", "center", "scale", "shift")
    return Operands.named(names, [*arrays, *affine])


def check(own, value, x, got):
    """The sums are those of the result as it was stored."""
    result, first, second, remainder = (np.asarray(each, np.float64) for each in got)
    axes, value = tuple(range(own.per_image, result.ndim - 1)), np.asarray(value, np.float64)
    x = {
        n: np.float64(a).reshape(len(a), *[1] * (value.ndim - a.ndim), *a.shape[1:])
        for n, a in x.items()
    }
    if own.moments:
        wanted = value, result.mean(axes), result.var(axes)
        assert np.all(np.abs(first + remainder - wanted[1]) <= 2e-6 * np.sqrt(wanted[2]))
    else:
        centered = x["norm_input"] - x["center"]
        gated = _gated(value + x["skip"], centered * x["scale"] + x["shift"], x["norm_side"])
        wanted = gated, result.sum(axes), (result * centered).sum(axes)
    assert_close(result, wanted[0], max(float(jnp.finfo(got[0].dtype).eps), 1e-6))
    assert_close([first, second], [each.reshape(first.shape) for each in wanted[1:]], 1e-5)


def layer(shape, outputs, taps, stride=1, groups=1, spacing=1, dtype=jnp.bfloat16):
    edges = (taps // 2, taps // 2)
    axes = tuple(Axis(size, taps, stride, edges, 1, spacing) for size in shape[1:-1])
    problem = Problem(
        Role.OUTPUT, axes, groups, shape[0], shape[-1], outputs, *[np.dtype(dtype)] * 2
    )
    return problem, Spec(axes, groups)


# The name of each case starts with the kernel that it is for.
LAYERS = {
    "ImplicitGemm": (layer((3, 9, 7, 72), 136, 1), False, SANITIZED),
    "ImplicitGemm by image": (layer((5, 1, 1010, 64), 64, 1), True, SLOW),
    "ImplicitGemm strided": (layer((2, 9, 11, 64), 64, 3, stride=2), False, SLOW),
    "ImplicitGemm transposed": (layer((2, 5, 6, 64), 64, 3, spacing=2), False, SLOW),
    "ImplicitGemm float32": (layer((2, 70, 40), 24, 3, dtype=np.float32), False, SLOW),
    "ImplicitGemm groups": (layer((2, 70, 128), 128, 3, groups=2), False, SLOW),
    "ImplicitGemm patches": (layer((3, 63, 15, 64), 64, 3, dtype=np.float32), True, SLOW),
    "ImplicitGemm large patches": (layer((24, 64, 64, 128), 128, 3), True, GPU),
    "ImplicitGemm large": (layer((37, 28, 28, 256), 520, 3), False, GPU),
    "ImplicitGemm large by image": (layer((150, 32, 31, 128), 320, 1), True, GPU),
    "ImplicitGemm large strided": (layer((9, 64, 64, 128), 128, 3, stride=2), True, GPU),
    "WgmmaHalo by image": (layer((3, 21, 30, 32), 48, 3), True, SANITIZED),
    "WgmmaHalo narrow": (layer((2, 7, 16, 23, 16), 16, 3, dtype=np.float16), False, SLOW),
    "WgmmaHalo large": (layer((33, 56, 57, 64), 64, 3), False, GPU),
    "WgmmaHalo large by image": (layer((2, 50, 64, 61, 32), 32, 3), True, GPU),
    "Depthwise by image": (layer((3, 9, 10, 70), 70, 3, stride=2, groups=70), True, SANITIZED),
    "Depthwise float32": (layer((2, 33, 12), 12, 5, groups=12, dtype=np.float32), False, SLOW),
    "Depthwise large": (layer((40, 29, 31, 144), 144, 3, groups=144), False, GPU),
    "Depthwise large by image": (layer((700, 14, 14, 96), 96, 5, groups=96), True, GPU),
    "HaloConvolution by image": (layer((3, 9, 10, 5), 3, 3, stride=2), True, SANITIZED),
    "HaloConvolution groups": (
        layer((2, 9, 7, 72), 72, 3, groups=9, dtype=np.float32),
        False,
        SLOW,
    ),
    "HaloConvolution Toeplitz": (layer((2, 12, 19, 8), 8, 11, groups=8), True, SLOW),
    "HaloConvolution large": (layer((128, 112, 112, 32), 32, 3, groups=8), False, GPU),
    "HaloConvolution large by image": (layer((2, 64, 64, 64, 32), 32, 3, stride=2), True, GPU),
    "Standalone after a long filter": (layer((2, 700, 3), 3, 601, groups=3), True, SLOW),
}


def policy_for(name):
    return select.current_policy("implicit_gemm" if name.startswith("Implicit") else "direct")


def spec_for(name, role):
    """The forwards that sum each image apart have an activation too, as before a gate."""
    (_, spec), per_image, _ = LAYERS[name]
    activation = (
        of_scalars(jnp.negative, (), FLOAT32) if per_image and role == Role.OUTPUT else None
    )
    return dataclasses.replace(spec, activation=activation)


def after_product(name, own, role):
    spec, dtype = spec_for(name, role), LAYERS[name][0][0].dtype
    return lambda x: channel_pass.after_product(own, role, x, spec, policy_for(name), dtype)


@pytest.mark.parametrize("role", [Role.OUTPUT, Role.INPUT], ids=["moments", "gradients"])
@pytest.mark.parametrize("name", [pytest.param(n, marks=x[2]) for n, x in LAYERS.items()])
def test_after_a_product(name, role):
    # With few multiprocessors, a small layer takes the kernel that a large one would.
    with contextlib.nullcontext() if LAYERS[name][2] is GPU else with_multiprocessors(3):
        check_after_a_product(name, role)


def check_after_a_product(name, role):
    ((problem, _), per_image, _), spec = LAYERS[name], spec_for(name, role)
    shapes = [problem.shape(each) for each in role.others()]
    x = Operands.named([each.operand for each in role.others()], normal(shapes, problem.dtype))
    if role == Role.OUTPUT:
        # A mean of a thousand deviations, where the type can hold that.
        offset = np.sqrt(problem.taps * problem.group_inputs) * (
            1e3 if problem.dtype == FLOAT32 else 9
        )
        (residual,) = normal([problem.shape(role)], problem.dtype, seed=3)
        x = x.replace(bias=np.full(problem.outputs, offset, np.float32), residual=residual)
        own, of_pass = ChannelPass(True, per_image), Operands()
    else:
        own = ChannelPass(False, per_image, GATED)
        of_pass = pass_operands(problem.shape(role), problem.dtype, per_image)
    fused, both = jax.jit(after_product(name, own, role)), x.replace(**of_pass)
    value = primitive.product(role, x, spec=spec, policy=policy_for(name), dtype=problem.dtype)
    check(own, value, of_pass, got := fused(both))
    jax.tree.map(np.testing.assert_array_equal, fused(both), got)

    with recording() as kernels:
        fused.lower(both)
    assert_the_pass_runs_in(name, kernels)


def assert_the_pass_runs_in(name, kernels):
    own = [
        x for x in kernels if hasattr(x.config, "channel_pass") and x.config.channel_pass.has_pass
    ]
    assert [each.template.startswith(name.split()[0]) for each in own] == [True]


@pytest.mark.parametrize("moments", [True, False], ids=["moments", "gradients"])
@pytest.mark.parametrize(
    ("shape", "dtype", "per_image"),
    [
        pytest.param((3, 17, 9, 200), jnp.bfloat16, False, marks=SANITIZED),
        pytest.param((7, 301, 3), np.float32, True, marks=SLOW),
        pytest.param((1, 2, 1), np.float16, False, marks=SLOW),
        pytest.param((2, 3, 4, 5, 2056), np.float16, True, marks=SLOW),
        pytest.param((64, 57, 55, 96), jnp.bfloat16, False, marks=GPU),
        pytest.param((3000, 7, 7, 130), np.float32, True, marks=GPU),
    ],
    ids=str,
)
def test_on_an_array(shape, dtype, per_image, moments):
    (value,) = normal([shape], dtype)
    value += np.asarray(1e3 if dtype == np.float32 else 9, dtype) * moments
    own = ChannelPass(moments, per_image, None if moments else GATED)
    x = Operands() if moments else pass_operands(shape, dtype, per_image)
    check(own, value, x, channel_pass.on_array(own, value, x, select.current_policy(), value.dtype))


@pytest.mark.kernel
@pytest.mark.slow
def test_many_slots_are_merged_in_two_launches():
    with patched(plan, "_MOST_SLOTS", 2):
        test_on_an_array((2, 4000, 8), np.float32, per_image=False, moments=True)


@pytest.mark.kernel
def test_a_nan_stays_in_its_own_image_and_channel():
    (value,) = normal([(3, 17, 9, 200)], jnp.bfloat16)
    value[1, 0, 0, 5], value[2, 16, 8, 199] = np.nan, np.inf
    own = ChannelPass(moments=True, per_image=True)
    _, *sums = channel_pass.on_array(own, value, Operands(), select.current_policy(), value.dtype)
    for each in sums:
        assert np.argwhere(~np.isfinite(each)).tolist() == [[1, 5], [2, 199]]


@pytest.mark.nvrtc
@pytest.mark.slow
@pytest.mark.parametrize("role", [Role.OUTPUT, Role.INPUT], ids=["moments", "gradients"])
@pytest.mark.parametrize("name", [name for name, each in LAYERS.items() if each[2] is GPU])
def test_spills_are_few_and_products_are_not_serialised(hopper, name, role):
    (problem, _), per_image, _ = LAYERS[name]
    x = Operands(**{each.operand: shaped(*problem.shape(each)) for each in role.others()})
    own, shape = ChannelPass(role == Role.OUTPUT, per_image), problem.shape(role)
    if role == Role.INPUT:
        affine = shaped(shape[0] if per_image else 1, shape[-1], dtype=np.float32)
        x = x.replace(norm_input=shaped(*shape), center=affine, scale=affine, shift=affine)
    kernels = kernels_of(after_product(name, own, role), x)
    assert_the_pass_runs_in(name, kernels)
    for kernel in kernels:
        _, report = compile.compile_kernel(kernel, (9, 0))
        assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 96, report
        assert not re.search(r"C75\d\d", report), report
