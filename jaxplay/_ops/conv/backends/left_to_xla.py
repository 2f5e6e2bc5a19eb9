"""The kinds of product on which XLA, through cuDNN or cuBLAS, measured faster than the kernels."""

import math

from jaxplay._ops.conv.backends.implicit_gemm.tiles import padded_products
from jaxplay._ops.conv.spec import Problem, Role

_LONG_SUM_TERMS = 384
_LARGE_MULTIPLY_ADDS = 5e9  # Below this, XLA's extra launches cost more than its kernels gain.
_TINY_MULTIPLY_ADDS = 1e9  # Below this, a call takes as long as its launch.
_FEW_RESULTS = 32 * 128 * 128  # This many results make tiles for only a quarter of the GPU.


def kind(problem: Problem, dense: bool, on_gemm: bool) -> str | None:
    """Names the kind of product if XLA is faster on it, and else returns None.

    `dense` says that it has many channels, and `on_gemm` that `implicit_gemm` is its best kernel.
    """
    rank = len(problem.axes)
    # XLA transposes three spatial axes, and is slow on a dilated one.
    if rank > 2 or (rank == 1 and _is_dilated(problem)):
        return None
    if problem.groups > 1:
        return _grouped(problem)
    if dense and problem.role != Role.FILTER and (found := _with_empty_tiles(problem)):
        return found
    if problem.taps == 1:
        return _pointwise(problem)
    # `direct` waits for memory on these, and cuDNN has narrower tiles than `implicit_gemm`.
    if on_gemm and not dense and _stride(problem) > 1 and _is_large_on_gemm(problem):
        return "large strided layers with few channels"
    if problem.dtype.itemsize == 4 and (found := _in_float32(problem, dense)):
        return found
    return _image_gradient(problem, dense) if rank == 2 and not _is_dilated(problem) else None


def _is_dilated(problem: Problem) -> bool:
    return any(axis.dilation > 1 for axis in problem.axes)


def _stride(problem: Problem) -> int:
    return max(axis.stride for axis in problem.axes)


def _gemm_fill(problem: Problem) -> float:
    """The share of `implicit_gemm`'s panels that holds channels."""
    read, written = problem.group_channels
    return read * written / padded_products(read, written, problem.dtype.itemsize)


def _is_large_on_gemm(problem: Problem) -> bool:
    """Whether the product is large for `implicit_gemm`, counting its padding, and TF32 twice."""
    padded = problem.multiply_adds / _gemm_fill(problem)
    return padded * problem.dtype.itemsize / 2 >= _LARGE_MULTIPLY_ADDS


def _grouped(problem: Problem) -> str | None:
    if problem.role == Role.FILTER:
        tiny = problem.group_inputs == 1 and 25 < problem.taps <= 49 and problem.multiply_adds < 1e7
        is_plain_image = len(problem.axes) == 2 and not _is_dilated(problem)
        return "small depthwise filter gradients" if tiny and is_plain_image else None
    is_strided_forward = problem.role == Role.OUTPUT and _stride(problem) > 1
    is_slow = problem.dtype.itemsize == 4 or is_strided_forward
    if is_slow and problem.group_inputs == problem.group_outputs == 32:
        return "groups of 32 channels"
    return None


def _with_empty_tiles(problem: Problem) -> str | None:
    if min(problem.inputs, problem.outputs) < 48 and not _is_dilated(problem):
        return "dense products that fill half a tile"
    # A short sum waits for its stores, and the empty part of a tile costs it nothing.
    is_long = problem.taps * problem.group_channels[0] >= _LONG_SUM_TERMS
    if is_long and _is_large_on_gemm(problem) and _gemm_fill(problem) < 0.8:
        return "large products whose channels leave a fifth of the tiles empty"
    return None


def _pointwise(problem: Problem) -> str | None:
    inputs, outputs, of_filter = problem.inputs, problem.outputs, problem.role == Role.FILTER
    xla_is_slow = of_filter and len(problem.axes) == 1 and problem.dtype.itemsize == 2
    if (inputs % 64 or outputs % 64) and not xla_is_slow:
        return "pointwise products whose channels fill no tile"
    if of_filter or _stride(problem) > 1:
        return None
    # One tap makes a short sum, and `implicit_gemm`'s tensor cores rest during each epilogue. That
    # shows once the product no longer waits for memory, and outlasts XLA's extra launches.
    multiply_adds_per_element = inputs * outputs / (inputs + outputs)
    # In the float32 forward XLA launches no more, since `implicit_gemm` transposes the filter too.
    transposes = problem.role == Role.OUTPUT and problem.dtype.itemsize == 4
    least = _TINY_MULTIPLY_ADDS if transposes else 2 * _LARGE_MULTIPLY_ADDS
    if multiply_adds_per_element >= 128 and problem.multiply_adds >= least:
        return "large pointwise products with many channels"
    return None


def _in_float32(problem: Problem, dense: bool) -> str | None:
    read, written = problem.group_channels
    # `implicit_gemm` splits a sum among blocks only in the filter gradient.
    has_few_results = math.prod(problem.shape(problem.role)) <= _FEW_RESULTS
    if dense and problem.role != Role.FILTER and has_few_results and problem.taps * read >= 4096:
        return "long float32 sums with few results"
    is_padded = read > 32 and written > 64 and _gemm_fill(problem) < 0.8
    keeps_up = dense and _stride(problem) == 1 and written <= 128
    if problem.role == Role.OUTPUT and is_padded and not keeps_up:
        return "float32 layers whose channels leave a fifth of the tiles empty"
    return None


def _image_gradient(problem: Problem, dense: bool) -> str | None:
    stride = _stride(problem)
    if problem.role == Role.INPUT and dense and stride > 1:
        return "dense, strided input gradients"
    # `direct` folds eight pixels into the columns of a product, which makes its patch too wide.
    if problem.role == Role.INPUT and problem.inputs == stride == 1 and problem.outputs > 64:
        return "the input gradient of one channel under many filters"
    if problem.role == Role.FILTER and stride > 8:
        return "the filter gradient of large patches"
    wide = problem.inputs * problem.outputs >= 512 * 512 and problem.dtype.itemsize == 4
    if problem.role == Role.FILTER and wide and problem.multiply_adds >= _LARGE_MULTIPLY_ADDS:
        return "large float32 filter gradients with this many channels"
    return None
