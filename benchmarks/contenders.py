"""One implementation of one case, ready to be checked and timed."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

Arrays = Sequence[jax.Array]


class UnsupportedError(Exception):
    """The implementation has no way to express the case."""


@dataclasses.dataclass
class Contender:
    run: Callable[[], Any]  # Queues one call for each set of inputs.
    wait: Callable[[Any], Any]
    results: Callable[[], Arrays]  # For the first set: the output, then any gradients.
    scratch_bytes: int | None = None


def from_jax(
    function: Callable[..., jax.Array], inputs: Sequence[Arrays], train: bool
) -> Contender:
    """Each set of inputs ends with the output's cotangent. A `Partial`'s arrays are arguments."""
    if not isinstance(function, jax.tree_util.Partial):
        function = jax.tree_util.Partial(function)

    def one(function: Callable[..., jax.Array], arrays: Arrays) -> Arrays:
        if not train:
            return [function(*arrays[:-1])]
        output, pull_back = jax.vjp(function, *arrays[:-1])
        return [output, *pull_back(arrays[-1])]

    every = jax.jit(lambda function, sets: [one(function, arrays) for arrays in sets])
    compiled = every.lower(function, inputs).compile()
    return Contender(
        run=lambda: compiled(function, inputs),
        wait=jax.block_until_ready,
        results=lambda: compiled(function, inputs)[0],
        scratch_bytes=compiled.memory_analysis().temp_size_in_bytes,
    )


def from_torch(
    function: Callable[..., Any],
    inputs: Sequence[Arrays],
    train: bool,
    orders: Sequence[Sequence[int]],
    arrange: Callable[[Any], Any] = lambda tensor: tensor,
    graph: bool = False,
) -> Contender:
    """`orders` permutes each array into PyTorch's axes, and `arrange` sets its memory layout.

    With `graph` the calls replay as a CUDA graph, so that short ones do not wait for the host.
    """
    import torch

    sets = [
        [arrange(torch.from_dlpack(x).permute(*order)) for x, order in zip(arrays, orders)]
        for arrays in jax.block_until_ready(inputs)
    ]
    for tensors in sets:
        for tensor in tensors[:-1]:
            tensor.requires_grad_(train)

    def one(tensors: Sequence[Any]) -> list[Any]:
        output = function(*tensors[:-1])
        return [output, *(torch.autograd.grad(output, tensors[:-1], tensors[-1]) if train else ())]

    def results() -> Arrays:
        tensors = [
            tensor.detach().permute(*map(order.index, range(len(order)))).contiguous()
            for tensor, order in zip(one(sets[0]), [orders[-1], *orders])
        ]
        torch.cuda.synchronize()
        return [jax.dlpack.from_dlpack(tensor) for tensor in tensors]

    def every() -> list[Any]:
        return [one(tensors) for tensors in sets]

    run = _as_cuda_graph(every) if graph else every
    return Contender(run, lambda _: torch.cuda.synchronize(), results)


def _as_cuda_graph(function: Callable[[], Any]) -> Callable[[], Any]:
    import torch

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function()  # cuDNN cannot tune during a capture.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
        function()
    return graph.replay
