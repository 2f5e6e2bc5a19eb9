"""How devices share a channel pass: as they share its convolution, and then they merge its sums."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplay._base.integers import ceil_div
from jaxplay._base.operands import Names
from jaxplay._dispatch.primitive import Arrays
from jaxplay._ops.conv.backends.channel_pass import reference
from jaxplay._ops.conv.operands import PASS_AFFINE, PASS_ARRAYS, Operands
from jaxplay._ops.conv.sharing import ConvSharing, labels_to_split, space_labels
from jaxplay._ops.conv.spec import SUMS, ChannelPass, Problem, Role, Spec
from jaxplay._sharding.split import Function, Labels, ShardedAxis, Sharing, Signature, Split


def signature(
    *arrays: jax.Array,
    names: Names,
    role: Role,
    spec: Spec | None,
    channel_pass: ChannelPass | None,
    dtype: np.dtype,
    **_: object,
) -> Signature:
    x, conv = Operands.named(names, arrays), None
    whole: Labels
    if spec is None:
        shape = x["output"].shape
        whole = ("batch", *space_labels(len(shape) - 2), "outputs")
    else:
        problem = Problem.of(role, spec, x.without_pass, dtype)
        shape, whole = problem.shape(role), labels_to_split(role.operand, spec)
        conv = ConvSharing(problem, spec, x.without_pass.names)
    by_channel, result = (whole[0], whole[-1]), jax.ShapeDtypeStruct(shape, dtype)
    own = dict.fromkeys(PASS_ARRAYS, whole) | dict.fromkeys(PASS_AFFINE, by_channel)
    labels = [own.get(name) or (labels_to_split(name, spec) if spec else whole) for name in names]
    sharing = _PassSharing(channel_pass, conv, names, result, whole)
    if channel_pass is None:
        return Signature(labels, [whole], [result], names, sharing)
    sums = jax.ShapeDtypeStruct((shape[0] if channel_pass.per_image else 1, shape[-1]), np.float32)
    results, types = [whole] + [by_channel] * len(SUMS), [result] + [sums] * len(SUMS)
    return Signature(labels, results, types, names, sharing)


class _PassSharing(Sharing):
    def __init__(
        self,
        own: ChannelPass | None,
        conv: ConvSharing | None,
        names: Names,
        result: jax.ShapeDtypeStruct,
        labels: Labels,
    ) -> None:
        self._own, self._conv, self._names = own, conv, names
        self._result, self._labels = result, labels
        self._inner, self.ragged = conv or Sharing(), frozenset(space_labels(len(labels) - 2))

    def can_split(self, label: str, sizes: Sequence[int], counts: Sequence[int]) -> bool:
        is_free = self._conv is None and label in self.ragged
        return is_free or self._inner.can_split(label, sizes, counts)

    def preferred(self, offers: list[ShardedAxis]) -> list[ShardedAxis]:
        return self._inner.preferred(offers)

    def remedy(self, label: str | None) -> str:
        return self._inner.remedy(label)

    def run(self, local: Function, split: Split, *arrays: jax.Array) -> Arrays:
        x, present = Operands.named(self._names, arrays), self._present(split)
        result, *sums = self._own_part(local, split, x, present)
        if self._own is None:
            return [result]
        summed = self._labels[self._own.per_image : -1]
        if not (axes := tuple(axis for label in summed for axis in split.line(label).axes)):
            return [result, *sums]
        if not self._own.moments:
            return [result, *lax.psum(sums[:2], axes), sums[2]]
        weight: jax.Array | float = 1 / math.prod(split.line(label).count for label in summed)
        if present is not None:
            count = jnp.sum(present, dtype=np.float32)
            counts = lax.all_gather(count, axes)
            weight = (counts / counts.sum())[:, None, None]
        every = lax.all_gather(jnp.stack(sums), axes, axis=1)
        return [result, *reference.merged(self._own, weight, *every)]

    def _own_part(
        self, local: Function, split: Split, x: Operands, present: jax.Array | None
    ) -> Arrays:
        """The device's part of the result, and the sums over that part."""
        factors, dtype = x.without_pass, self._result.dtype
        if self._conv is None:
            if present is None:
                return local(*x.values())
            return reference.run(self._own, x["output"], x.of_pass, dtype, present)

        if self._conv.exchanges_nothing(split):
            sums: list[jax.Array] = []

            def with_pass(*arrays: jax.Array, **changes: object) -> Arrays:
                result, *sums[:] = local(*arrays, *x.of_pass.values(), **changes)
                return [result]

            return [*self._conv.run(with_pass, split, *factors.values()), *sums]

        # A halo holds the padding, so any prologue comes before the exchange.
        conv, factors = self._conv.after_prologue(factors)
        alone = functools.partial(local, names=factors.names, channel_pass=None)
        (value,) = conv.run(alone, split, *factors.values())
        return reference.run(self._own, value, x.of_pass, dtype, present)

    def _present(self, split: Split) -> jax.Array | None:
        """Which of the device's pixels are no padding, or None if no device holds any."""
        masks, rank = [], len(self._labels)
        for axis in range(1, rank - 1):
            line, size = split.line(self._labels[axis]), self._result.shape[axis]
            if size % line.count:
                held = ceil_div(size, line.count)
                places = line.index() * held + jnp.arange(held)
                masks.append(jnp.expand_dims(places < size, np.delete(range(rank), axis).tolist()))
        return functools.reduce(jnp.logical_and, masks) if masks else None
