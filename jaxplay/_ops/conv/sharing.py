"""How devices share a convolution under `jit`: by batch, channels, groups or space."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxplay._base.operands import Names
from jaxplay._dispatch.primitive import Arrays
from jaxplay._ops.conv import halos
from jaxplay._ops.conv.backends import epilogue, prologue
from jaxplay._ops.conv.operands import PROLOGUE, Operands, labels
from jaxplay._ops.conv.spec import Axis, Problem, Role, Spec
from jaxplay._sharding.line import DeviceGroup
from jaxplay._sharding.split import Function, Labels, ShardedAxis, Sharing, Split


def labels_to_split(name: str, spec: Spec) -> Labels:
    own = list(labels(name, len(spec.axes)))
    if own[0] == "batch" and name not in ("input_bound", *PROLOGUE):
        own[1 : 1 + len(spec.axes)] = space_labels(len(spec.axes))
    if spec.groups > 1 and own[-1] in ("inputs", "outputs"):  # A group's channels stay together.
        own = [*(None if label == "inputs" else label for label in own[:-1]), "groups"]
    return tuple(own)


def space_labels(rank: int) -> list[str]:
    return [f"space{index}" for index in range(rank)]


class ConvSharing(Sharing):
    def __init__(self, problem: Problem, spec: Spec, names: Names) -> None:
        self._problem, self._spec, self._names = problem, spec, names
        self._axes = dict(zip(space_labels(len(spec.axes)), spec.axes))
        self._summed = {Role.OUTPUT: "inputs", Role.INPUT: "outputs"}.get(problem.role, "nothing")
        self.ragged = frozenset(self._axes)

    def exchanges_nothing(self, split: Split) -> bool:
        """Whether a device's own call gives its part of a forward or an input gradient."""
        return all(split.line(label).count == 1 for label in (*self._axes, self._summed))

    def after_prologue(self, x: Operands) -> tuple["ConvSharing", Operands]:
        """Applies any prologue to a device's operands, and returns the sharing of the rest too."""
        spec, x = prologue.applied(self._spec, x)
        return ConvSharing(self._problem.without_prologue(), spec, x.names), x

    def can_split(self, label: str, sizes: Sequence[int], counts: Sequence[int]) -> bool:
        count = math.prod(counts)
        if label == "groups":
            return self._spec.groups % count == 0
        if (axis := self._axes.get(label)) is None:
            return super().can_split(label, sizes, counts)
        line = DeviceGroup(("any",), (("any", count),))
        return min(axis.size, axis.positions) > 1 and bool(self._local(axis, line))

    def preferred(self, offers: list[ShardedAxis]) -> list[ShardedAxis]:
        """Puts a split of the summed channels last, and drops it if gathering a factor is cheaper.

        Such a split costs an all-reduce of the result, which moves twice its size. XLA chooses
        alike.
        """
        problem, role, summed = self._problem, self._problem.role, self._summed
        of_sums = [offer for offer in offers if offer.label == summed]
        if len(of_sums) == 1:
            factor = problem.shape(role.others()[of_sums[0].operand])
            if 2 * math.prod(problem.shape(role)) > math.prod(factor):
                of_sums = []
        others = (offer for offer in offers if offer.label != summed)
        return sorted(others, key=lambda offer: offer.label == "inputs") + of_sums

    def remedy(self, label: str | None) -> str:
        if label in self._axes:
            return "Pad the convolution so that the devices divide both its input and its output."
        if label in ("groups", "inputs", "outputs"):
            return f"Split the filter's {label} the same way, over devices that divide them."
        return "Split the batch, space or the channels instead, over devices that divide them."

    def _from_outputs(self, axis: Axis, line: DeviceGroup) -> halos.Local | None:
        """Plans an input gradient's fetch of a halo of the output's gradient, where that suffices.

        Otherwise it returns None. The device then computes the gradient of its input's halo too,
        and sends that back.
        """
        is_plain = self._spec.padding_mode == "zeros" and not self._problem.is_segmented
        return (
            halos.of_output(axis, line) if is_plain and self._problem.role == Role.INPUT else None
        )

    def _local(self, axis: Axis, line: DeviceGroup) -> halos.Local | None:
        return self._from_outputs(axis, line) or halos.of_input(axis, line, self._spec.padding_mode)

    def run(self, local: Function, split: Split, *arrays: jax.Array) -> Arrays:
        x, role, axes, returns = Operands.named(self._names, arrays), self._problem.role, [], []
        for number, (label, axis) in enumerate(self._axes.items(), 1):
            if (line := split.line(label)).count == 1:
                axes.append(axis)
                continue
            own = self._local(axis, line)
            assert own is not None
            axes.append(own.axis)
            fetch = functools.partial(own.fetch, axis=number, device=line.index())
            if self._from_outputs(axis, line):
                x = x.replace(output=fetch(x["output"]))
                continue
            x = x.replace(
                **{name: fetch(x[name]) for name in ("input", "segment_ids") if name in x}
            )
            if role != Role.OUTPUT:
                x = x.replace(
                    output=halos.without_padding(x["output"], number, axis.positions, line)
                )
            if role == Role.INPUT:
                returns.append((fetch, number, own.fetch.held))

        groups = self._spec.groups // split.line("groups").count
        spec = dataclasses.replace(self._spec, axes=tuple(axes), groups=groups)
        if role == Role.OUTPUT and split.line("inputs").count > 1:  # The epilogue needs whole sums.
            (sums,) = split.summed(
                local(*x.bilinear.values(), names=x.bilinear.names, spec=spec.linear())
            )
            return epilogue.apply(self._problem, sums, x)
        results = local(*x.values(), spec=spec)
        for fetch, number, held in reversed(returns):
            shape = (*results[0].shape[:number], held, *results[0].shape[number + 1 :])
            results = jax.linear_transpose(fetch, jnp.zeros_like(results[0], shape=shape))(*results)
        return split.summed(results)
