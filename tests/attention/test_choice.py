"""Automatic choice, where the first able back end is not the fastest; and the kernels' scratch."""

import dataclasses
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplay
from benchmarks import drawn
from jaxplay._attention import rules
from jaxplay._runtime import device, plan
from jaxplay.backends import cuda
from tests.attention.oracle import check_contract, inputs_of
from tests.attention.test_options import DROPOUT, OPTIONS, S, T
from tests.helpers import assert_close, kernel_calls, lower_for_cuda, recording, shaped, training


def passes(*arrays, **options):
    step = training(lambda *x: jaxplay.dot_product_attention(*x, **options))
    return jaxplay.explain(step, *arrays).rows


def chosen(*arrays, **options):
    forward, backward = passes(*arrays, **options)
    assert forward.backend == backward.backend
    return forward


@pytest.mark.nvrtc
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("shape", "dtype", "options", "backend"),
    [
        ((64, 16, 8, 64), jnp.bfloat16, {}, "efficient"),
        ((64, 512, 8, 64), jnp.bfloat16, {}, "flash"),
        ((2, 1024, 1, 512), jnp.bfloat16, {}, "math"),
        ((2, 1024, 1, 512), jnp.bfloat16, {"is_causal": True}, "efficient"),
        ((2, 1024, 1, 320), jnp.bfloat16, {}, "efficient"),
        ((2, 1024, 1, 256), np.float32, {}, "math"),
        ((2, 1024, 1, 256), np.float32, {"precision": "highest"}, "efficient"),
        ((2, 1024, 1, 512), jnp.bfloat16, {"local_window_size": 64}, "efficient"),
        ((2, 32768, 1, 512), jnp.bfloat16, {}, "efficient"),
    ],
    ids=str,
)
def test_the_choice_follows_the_shape(shape, dtype, options, backend):
    assert chosen(*[shaped(*shape, dtype=dtype)] * 3, **options).backend == backend


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("queries", "keys", "option"), [(T, 77, "plain"), (T, 77, "huge"), (20, S, "dropout")]
)
def test_the_passes_may_take_different_kernels(queries, keys, option):
    inputs = inputs_of(jnp.bfloat16, queries=queries, keys=keys)
    options = {"plain": {}, "huge": {"scale": 1e4}, "dropout": DROPOUT}[option]
    assert [row.backend for row in passes(*inputs.values(), **options)] == ["flash", "efficient"]
    check_contract(None, inputs, options)


@pytest.mark.nvrtc
@pytest.mark.usefixtures("hopper")
def test_an_order_that_the_user_gave_stands():
    short, wide = [shaped(64, 16, 8, 64)] * 3, [shaped(2, 1024, 1, 512)] * 3
    assert "not flash: efficient is preferred" in " ".join(chosen(*short).reasons)
    assert cuda.can_use_flash_attention(cuda.SDPAParams.of(*short))
    with cuda.sdpa_kernel(list(cuda.SDPBackend), set_priority=True):
        assert [chosen(*short).backend, chosen(*wide).backend] == ["flash", "efficient"]
    with cuda.sdpa_kernel([cuda.SDPBackend.FLASH_ATTENTION, cuda.SDPBackend.EFFICIENT_ATTENTION]):
        assert [chosen(*short).backend, chosen(*wide).backend] == ["efficient", "efficient"]
    with jaxplay.deterministic():
        assert chosen(*wide).backend == "efficient"


@pytest.mark.nvrtc
@pytest.mark.usefixtures("hopper")
def test_the_limit_on_scores_counts_what_vmap_adds():
    attend, length = jax.vmap(jaxplay.dot_product_attention), 4096
    most = rules.MOST_SCORES_ON_XLA // length**2
    with recording():
        fits, exceeds = (
            kernel_calls(lower_for_cuda(attend, *[shaped(n, 1, length, 1, 512)] * 3))
            for n in (most, most + 1)
        )
    assert (fits, exceeds) == ([], ["jaxplay_efficient_attention_fwd"])


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
@pytest.mark.parametrize("option", ["scale", "everything"])
def test_wide_heads_on_xla_keep_the_contract(dtype, option):
    more, options = OPTIONS[option]
    banded = "is_causal", "query_offset", "local_window_size", "segment_ids"
    options = {name: value for name, value in options.items() if name not in banded}
    inputs = inputs_of(dtype, queries=T, keys=S, size=384) | more
    assert chosen(*list(inputs.values())[:3], **options).backend == "math"
    check_contract(None, inputs, options)


@pytest.mark.gpu
def test_cudnn_keeps_every_derivative_where_it_is_preferred():
    inputs = inputs_of(jnp.bfloat16, queries=256, keys=256, size=64)
    arrays = tuple(inputs.values())

    def derivatives(**options):
        def attend(*x):
            return jaxplay.dot_product_attention(*x, is_causal=True, **options)

        def loss(*x):
            return jnp.sum(attend(*x).astype(np.float32) ** 2)

        second = jax.jit(lambda *x: jax.jvp(jax.grad(loss), x, x))(*arrays)
        return second, jax.jit(lambda *x: jax.jvp(attend, x, x))(*arrays)

    wanted = derivatives(implementation="math")
    blackwell = dataclasses.replace(device.present_device(), compute_capability=(10, 0))
    with mock.patch.object(device, "present_device", lambda: blackwell):
        assert chosen(*arrays, is_causal=True).backend == "cudnn"
        step = jax.jit(training(jaxplay.dot_product_attention)).lower(*arrays).compile()
        assert len(re.findall(r'custom_call_target="__cudnn\$fmha', step.as_text())) == 2
        check_contract(None, inputs, {"is_causal": True}, residual=False)
        assert_close(derivatives(), wanted, 0.02)


@pytest.mark.nvrtc
@pytest.mark.parametrize("capability", [(8, 6), (9, 0)], ids=str)
def test_scratch_follows_the_real_sizes(capability):
    cases = [(each.shapes, each.dtype, each.causal, None) for each in drawn.draw(1, 16)]
    if capability == (9, 0):
        cases += [([(6272, 8, 12, 64)] * 3, "bfloat16", False, b) for b in ("flash", "efficient")]
    call, results = plan.LaunchPlan.call, []

    def watched(self, *arguments):
        results.append(sum(each.bytes for each in self._results))
        return call(self, *arguments)

    for shapes, dtype, causal, backend in cases:
        arrays = [shaped(*shape, dtype=dtype) for shape in shapes]
        options = {"is_causal": causal, "implementation": backend}
        step = training(lambda *x, options=options: jaxplay.dot_product_attention(*x, **options))
        results.clear()
        with (
            cuda.assume_device(capability),
            recording(),
            mock.patch.object(plan.LaunchPlan, "call", watched),
        ):
            on_kernels = kernel_calls(lower_for_cuda(step, *arrays))
        operands = sum(math.prod(each.shape) * each.dtype.itemsize for each in arrays)
        assert len(results) == len(on_kernels)
        # The backward's results are the gradients, as large as the operands, and its scratch.
        assert max(results, default=0) - operands <= 3 * operands + 64e6, shapes
