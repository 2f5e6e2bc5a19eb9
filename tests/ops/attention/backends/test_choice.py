"""Automatic choice, where the first able back end is not the fastest; and the kernels' scratch."""

import contextlib
import math
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplay
from benchmarks.suites import drawn
from jaxplay._cuda import plan
from jaxplay._dispatch.features import Pass
from jaxplay._dispatch.select import Selector
from jaxplay._ops.attention.backends.xla import math_chunks
from jaxplay.backends import cuda
from tests.ops.attention.options import DROPOUT, OPTIONS, S, T
from tests.ops.attention.oracle import Formula, check_contract, inputs_of
from tests.support.helpers import (
    kernel_calls,
    lower_for_cuda,
    patched,
    recording,
    shaped,
    training,
)


def passes(*arrays, **options):
    step = training(lambda *x: jaxplay.dot_product_attention(*x, **options))
    return jaxplay.explain(step, *arrays).rows


@contextlib.contextmanager
def as_if_fastest(forward, backward, inputs, options):
    """Has automatic choice take these back ends, each with its last candidate."""

    def fastest(selector, request, policy, _):
        name = forward if request.which == Pass.FORWARD else backward
        candidate = selector.backends[name].candidates(request, policy, True)[-1]
        assert not candidate.estimate.drawback
        return name, candidate

    with patched(Selector, "_fastest", fastest):
        rows = passes(*list(inputs.values())[:3], **options)
        assert [row.backend for row in rows] == [forward, backward]
        yield


def chosen(*arrays, **options):
    forward, backward = passes(*arrays, **options)
    assert forward.backend == backward.backend
    return forward


@pytest.mark.kernel
@pytest.mark.half_slow
@pytest.mark.parametrize("backward", ["flash", "efficient", "math"])
@pytest.mark.parametrize("forward", ["flash", "efficient"])
def test_any_backward_can_follow_any_forward_of_the_kernels(forward, backward):
    inputs, options = inputs_of(jnp.bfloat16, queries=T, keys=S, size=64), {"scale": 0.3}
    with as_if_fastest(forward, backward, inputs, options):
        check_contract(None, inputs, options)


@pytest.mark.nvrtc
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("shape", "dtype", "backends"),
    [
        ((64, 512, 8, 64), jnp.bfloat16, "flash flash"),
        ((64, 16, 8, 64), jnp.bfloat16, "efficient efficient"),
        ((64, 512, 8, 64), np.float32, "efficient efficient"),
        ((8, 1024, 1, 512), jnp.bfloat16, "flash math"),
    ],
    ids=["usual", "short", "float32", "wide"],
)
def test_the_choices_that_the_manual_names(shape, dtype, backends):
    rows = passes(*[shaped(*shape, dtype=dtype)] * 3)
    assert " ".join(row.backend for row in rows) == backends


@pytest.mark.kernel
@pytest.mark.parametrize(("keys", "heads"), [(2503, 3), (1001, 1)])
def test_one_float32_query_on_xla_is_as_accurate_as_true_float32(keys, heads):
    inputs = inputs_of(np.float32, 2, 1, keys, heads, heads, size=328)
    with as_if_fastest("math", "math", inputs, {}):
        check_contract(None, inputs, {})


@pytest.mark.half_slow
@pytest.mark.kernel
@pytest.mark.parametrize(
    ("queries", "keys", "option"), [(T, 77, "plain"), (T, 77, "huge"), (20, S, "dropout")]
)
def test_the_passes_may_take_different_kernels(queries, keys, option):
    inputs = inputs_of(jnp.bfloat16, queries=queries, keys=keys, size=64)
    options = {"plain": {}, "huge": {"scale": 1e4}, "dropout": DROPOUT}[option]
    with as_if_fastest("flash", "efficient", inputs, options):
        check_contract(None, inputs, options)


@pytest.mark.nvrtc
@pytest.mark.usefixtures("hopper")
def test_an_order_that_the_user_gave_stands():
    short, wide = [shaped(64, 16, 8, 64)] * 3, [shaped(2, 1024, 1, 256, dtype=np.float32)] * 3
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
    attend, length = jax.vmap(partial(jaxplay.dot_product_attention, logits_soft_cap=9.0)), 4096
    most = math_chunks.MOST_SCORES // length**2
    with recording():
        fits, exceeds = (
            kernel_calls(lower_for_cuda(attend, *[shaped(n, 1, length, 1, 512, dtype="f4")] * 3))
            for n in (most, most + 1)
        )
    assert (fits, exceeds) == ([], ["jaxplay_efficient_attention_fwd"])


@pytest.mark.kernel
@pytest.mark.half_slow
@pytest.mark.parametrize(("dtype", "size"), [(jnp.bfloat16, 384), (np.float16, 512)])
@pytest.mark.parametrize("option", ["scale", "everything"])
def test_wide_heads_with_options_keep_the_contract(dtype, size, option):
    more, options = OPTIONS[option]
    banded = "is_causal", "query_offset", "local_window_size", "segment_ids"
    options = {name: value for name, value in options.items() if name not in banded}
    inputs = inputs_of(dtype, queries=T, keys=S, size=size) | more
    with as_if_fastest("flash", "math", inputs, options):
        check_contract(None, inputs, options)


@pytest.mark.kernel
@pytest.mark.half_slow
@pytest.mark.parametrize(
    ("causal", "heads", "key_heads"), [(False, 4, 1), (True, 4, 1), (True, 6, 2)]
)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
def test_wide_heads_in_chunks_keep_the_contract(dtype, causal, heads, key_heads):
    inputs = inputs_of(dtype, 1, 403, 390, heads, key_heads, size=512, value_size=456)
    options = {"is_causal": causal, "query_offset": 0}
    forward = "math" if dtype == np.float32 else "flash"
    with (
        mock.patch.object(math_chunks, "MOST_SCORES", 2**18 * key_heads),
        as_if_fastest(forward, "math", inputs, options),
    ):
        if dtype == np.float32:
            assert max(Formula(inputs, options).errors(None, None)) <= 2**-10  # TF32's epsilon.
        else:
            check_contract(None, inputs, options)


@pytest.mark.kernel
@pytest.mark.slow
def test_a_short_forward_on_efficient_serves_a_backward_in_chunks():
    inputs = inputs_of(jnp.bfloat16, 2, 35, 35, heads=16, key_heads=1, size=512)
    options = {"is_causal": True}
    with as_if_fastest("efficient", "math", inputs, options):
        check_contract(None, inputs, options)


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
