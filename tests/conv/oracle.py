"""Convolution and its gradients as sums over taps, in NumPy's float64."""

import itertools

import numpy as np

import jaxplay
from tests.helpers import assert_as_accurate, normal, with_gradients


def _per_axis(value, rank):
    return value if isinstance(value, tuple | list) else [value] * rank


def exact(x, w, cotangent=None, *, padding=None, stride=1, dilation=1, groups=1):
    """Returns the output and both gradients. `padding` is a pair per axis."""
    rank = w.ndim - 2
    padding = padding or [(0, 0)] * rank
    x, w = x.astype(np.float64), w.astype(np.float64)
    axes = list(
        zip(x.shape[1:], w.shape, padding, *(_per_axis(v, rank) for v in (stride, dilation)))
    )
    positions = [max((n + sum(p) - (t - 1) * d - 1) // s + 1, 0) for n, t, p, s, d in axes]
    y = np.zeros((len(x), *positions, w.shape[-1]))
    dy = y if cotangent is None else cotangent.astype(np.float64)
    dx, dw = np.zeros_like(x), np.zeros_like(w)
    inputs, outputs = w.shape[-2], w.shape[-1] // groups

    for tap in itertools.product(*map(range, w.shape[:rank])):
        windows, sources = [], []
        for (size, _, (before, _), step, spacing), count, at in zip(axes, positions, tap):
            source = np.arange(count) * step + at * spacing - before
            (inside,) = np.nonzero((source >= 0) & (source < size))
            windows.append(inside)
            sources.append(source[inside])
        for group in range(groups):
            columns = slice(group * outputs, (group + 1) * outputs)
            into = (slice(None), *np.ix_(*windows), columns)
            source = (slice(None), *np.ix_(*sources), slice(group * inputs, (group + 1) * inputs))
            matrix = w[tap][:, columns]
            y[into] += x[source] @ matrix
            if cotangent is not None:
                dx[source] += dy[into] @ matrix.T
                dw[tap][:, columns] = x[source].reshape(-1, inputs).T @ dy[into].reshape(
                    -1, outputs
                )
    return y, dx, dw


def as_tf32(array):
    return ((array.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


def check_contract(
    backend, x_shape, w_shape, dtype, result_dtype=None, *, bias=False, precision=None, **geometry
):
    """Holds the output and both gradients to the error of rounding the exact answer once, which
    is what a plain run that accumulates in float32 gives. Unless the precision is "highest", a
    plain run also rounds float32 operands to TF32."""
    x, w, added = normal([x_shape, w_shape, w_shape[-1:]], dtype)
    shape = exact(x[:0], w, **geometry)[0].shape[1:]
    cotangent = normal([(len(x), *shape)], dtype, seed=1)[0].astype(result_dtype or dtype)

    def convolve(x, w):
        return jaxplay.conv(
            *(x, w, added if bias else None),
            **geometry,
            precision=precision,
            preferred_element_type=result_dtype,
            implementation=backend,
        )

    def expected(*operands):
        y, *gradients = exact(*operands, **geometry)
        return y + added.astype(np.float64) * bias, *gradients

    got = with_gradients(convolve, (x, w), cotangent)
    assert [each.dtype for each in got] == [cotangent.dtype, x.dtype, w.dtype]
    wanted = plain = expected(x, w, cotangent)
    if x.dtype == np.float32 and precision != "highest":
        plain = expected(*map(as_tf32, (x, w, cotangent)))
    names = ("output", "input gradient", "filter gradient")
    for name, ours, truth, theirs in zip(names, got, wanted, plain):
        # float32 sums err by more than one rounding, so they are held to 18 bits.
        rounded = theirs * (1 + 2**-18) if ours.dtype == np.float32 else theirs.astype(ours.dtype)
        assert_as_accurate([ours], [truth], [rounded], [name], np.float32)
