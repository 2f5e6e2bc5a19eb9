"""Convolution as each library spells it, and the answer that they are checked against."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxplay
from benchmarks.harness.contenders import Arrays, Contender, UnsupportedError, from_jax, from_torch
from benchmarks.harness.timing import TOLERANCE
from benchmarks.workloads.cases import FUSED, Conv
from jaxplay.backends import cuda

Function = Callable[..., Any]


def _segment_ids(case: Conv) -> np.ndarray:
    """Numbers segments of uneven lengths."""
    starts = np.random.default_rng(0).random((case.batch, *case.size))
    return (starts < case.segments / case.size[0]).cumsum(1, dtype=np.int32)


def jaxplay_conv(case: Conv, implementation: str | None = None) -> Function:
    options = {"stride": case.stride, "dilation": case.dilation, "groups": case.groups}
    options |= {"padding": case.padding, "padding_mode": case.padding_mode}
    activation = case.activation and getattr(jax.nn, case.activation)
    common = {"activation": activation, "implementation": implementation}

    def layer(x: jax.Array, w: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        if case.segments:
            ids = jax.lax.optimization_barrier(_segment_ids(case))  # As if it were an argument.
            return jaxplay.causal_conv1d(x, w[:, 0], bias, segment_ids=ids, **common)
        residual = x if case.residual else None
        return jaxplay.conv(x, w, bias, residual=residual, **common, **options)

    return layer


def _with_epilogue(case: Conv, convolve: Function) -> Function:
    def layer(x: jax.Array, w: jax.Array, bias: jax.Array) -> jax.Array:
        y = convolve(x, w) + bias
        return getattr(jax.nn, case.activation)(y + x if case.residual else y)

    return layer if case.activation else convolve


def _kernels_only(case: Conv) -> Function:
    own = [backend for backend in cuda.ConvBackend if backend != cuda.ConvBackend.XLA]
    return cuda.conv_kernel(own)(jaxplay_conv(case))


def _lax(case: Conv) -> Function:
    if case.is_long:
        raise UnsupportedError("it takes minutes over a filter this long")
    if case.segments:
        raise UnsupportedError("it has no segments")
    axes, is_circular = "DHW"[-len(case.size) :], case.padding_mode == "circular"

    def convolve(x: jax.Array, w: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(
            jnp.pad(x, [(0, 0), *case.padding, (0, 0)], "wrap") if is_circular else x,
            w,
            window_strides=[case.stride] * len(axes),
            padding="VALID" if is_circular else case.padding,
            rhs_dilation=[case.dilation] * len(axes),
            dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
            feature_group_count=case.groups,
        )

    return _with_epilogue(case, convolve)


def _accelerated(case: Conv) -> Function:
    if case.group != FUSED:
        raise UnsupportedError("it is for the fused cases")
    return jaxplay.accelerate(_lax(case))


def _by_hand(case: Conv) -> Function:
    if len(case.size) > 1 or not 1 < case.groups == case.inputs == case.outputs:
        raise UnsupportedError("it is for depthwise 1-D filters")
    (length,), (taps,) = case.size, case.taps

    def shifted(x: jax.Array, w: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, 0), *case.padding, (0, 0)]).astype(np.float32)
        terms = (padded[:, i : i + length] * w[i].astype(np.float32) for i in range(taps))
        if case.segments:
            ids = jax.lax.optimization_barrier(_segment_ids(case))[..., None]
            before = jnp.pad(ids, [(0, 0), *case.padding, (0, 0)])
            terms = (jnp.where(before[:, i : i + length] == ids, t, 0) for i, t in enumerate(terms))
        return sum(terms).astype(x.dtype)

    def by_fft(x: jax.Array, w: jax.Array) -> jax.Array:
        signal = jnp.fft.rfft(x.astype(np.float32), 2 * length, axis=1)
        response = jnp.fft.rfft(w[::-1, 0].astype(np.float32), 2 * length, axis=0)
        return jnp.fft.irfft(signal * response[None], axis=1)[:, :length].astype(x.dtype)

    return by_fft if case.is_long else _with_epilogue(case, shifted)


def _torch(case: Conv) -> Function:
    import torch

    if case.is_long:
        raise UnsupportedError("it takes minutes over a filter this long")
    if case.group == FUSED:
        raise UnsupportedError("eager PyTorch fuses nothing")
    torch.backends.cudnn.benchmark = True
    before, flat = [before for before, _ in case.padding], [1] * (len(case.size) == 1)
    rank = len(case.size)
    return functools.partial(
        getattr(torch.nn.functional, f"conv{max(rank, 2)}d"),
        stride=flat + [case.stride] * rank,
        padding=[0] * len(flat) + before,
        dilation=flat + [case.dilation] * rank,
        groups=case.groups,
    )


IMPLEMENTATIONS: dict[str, Callable[[Conv], Function]] = {
    "jaxplay": _kernels_only,
    "jaxplay-auto": jaxplay_conv,
    "jaxplay-tuned": jaxplay_conv,
    "jaxplay-accelerate": _accelerated,
    "lax.conv": _lax,
    "jnp-by-hand": _by_hand,
    "torch-nchw": _torch,
    "torch-nhwc": _torch,
}


def contender(name: str, case: Conv, inputs: Sequence[Arrays], train: bool) -> Contender:
    function = IMPLEMENTATIONS[name](case)
    if not name.startswith("torch"):
        return from_jax(function, inputs, train)

    def arrange(tensor: Any) -> Any:
        if name == "torch-nchw":
            return tensor.contiguous()
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)

    rank = max(len(case.size), 2)
    data, taps = (0, rank + 1, *range(1, rank + 1)), (rank + 1, rank, *range(rank))
    if len(case.size) > 1:
        return from_torch(function, inputs, train, [data, taps, data], arrange, graph=True)

    # Only 2-D and 3-D have a channels-last format. PyTorch pads both sides alike, so a causal
    # result is longer. Reshaping and cropping stay outside the timed call.
    ((before, after),) = case.padding
    edges = [(0, 0), (0, before - after), (0, 0)]
    flat = [[x[:, None], w[None], jnp.pad(y, edges)[:, None]] for x, w, y in inputs]
    timed = from_torch(function, flat, train, [data, taps, data], arrange, graph=True)

    def cropped() -> Arrays:
        output, *gradients = timed.results()
        return [output[:, 0, : case.result_shape[1]], *gradients]

    return dataclasses.replace(timed, results=cropped)


def sample(case: Conv, results: Arrays) -> Arrays:
    return results


def expected(case: Conv, arrays: Arrays, train: bool) -> tuple[Contender, float]:
    """A contender that gives XLA's results, and the relative error allowed."""
    function = _by_hand(case) if case.is_long or case.segments else _lax(case)
    return from_jax(function, [arrays], train), TOLERANCE
