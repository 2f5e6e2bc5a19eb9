"""Tells which axes of an array are its batch, its space and its channels.

Where no equation says, an array is read as the convolutions nearby read one of its shape.
A wrong guess costs only speed.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from jaxplay._base.checks import are_integers
from jaxplay._jaxpr.jaxprs import Equation
from jaxplay._jaxpr.walker import Nested, nested_jaxprs, opened
from jaxplay._ops.conv.primitive import NAMES
from jaxplay._ops.conv.spec import Role
from jaxplay._rewrite.patterns.arranging import as_type
from jaxplay._rewrite.patterns.axes import Axis, Layout, count, factors_of, flat, fresh, regrouped

LAX_CONV = "conv_general_dilated"
CONVOLUTIONS = (LAX_CONV, NAMES[Role.OUTPUT])

Shape = Sequence[int]
Order = Sequence[int]  # The axes of the batch, the channels and then space, as in lax.


def _long(shape: Shape) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


class Shapes:
    """The shapes of the inputs and results of the convolutions in a jaxpr, at any depth."""

    def __init__(self, jaxpr: Nested) -> None:
        self._known: dict[tuple[int, ...], tuple[Shape, Order]] = {}
        for shape, order in _convolved(opened(jaxpr).eqns, set()):
            if are_integers(shape) and 0 not in shape and any(shape[i] > 1 for i in order[2:]):
                self._known.setdefault(_long(shape), (shape, order))
        self.sizes = set(map(math.prod, self._known))

    def spans_space(self, shape: Shape, axes: Sequence[int]) -> bool:
        """Whether these axes of an array may hold all the pixels of a channel of some images."""
        if not are_integers(shape):
            return False
        sizes = [shape[axis] for axis in axes]
        return any(
            math.prod(own) == math.prod(shape)
            and math.prod(sizes) % math.prod(own[axis] for axis in order[2:]) == 0
            and _long(sizes) != (own[order[1]],)
            for own, order in self._known.values()
        )

    def images(self, aval: ShapedArray) -> "Images | None":
        """Reads an array of this type as images, if some convolution has its shape."""
        if not are_integers(aval.shape) or _long(aval.shape) not in self._known:
            return None
        return Images.of(aval, *self._known[_long(aval.shape)])


def _convolved(eqns: Sequence[Equation], seen: set[Nested]) -> Iterator[tuple[Shape, Order]]:
    """Yields each convolution's result and input, and any transpose of a result."""
    orders: dict[int, Order] = {}  # By each result's identity, as a literal has no hash.
    for eqn in eqns:
        if eqn.primitive.name in CONVOLUTIONS:
            numbers, rank = eqn.params.get("dimension_numbers"), eqn.outvars[0].aval.ndim
            channels_last = (0, rank - 1, *range(1, rank - 1))
            order = orders[id(eqn.outvars[0])] = numbers.out_spec if numbers else channels_last
            yield eqn.outvars[0].aval.shape, order
            yield eqn.invars[0].aval.shape, numbers.lhs_spec if numbers else channels_last
        elif eqn.primitive.name == "transpose" and (known := orders.get(id(eqn.invars[0]))):
            yield eqn.outvars[0].aval.shape, tuple(map(eqn.params["permutation"].index, known))
        for nested in nested_jaxprs(eqn):
            if nested not in seen:
                seen.add(nested)
                yield from _convolved(opened(nested).eqns, seen)


@dataclasses.dataclass(frozen=True)
class Images:
    """An array that is read as a batch of images. Arrays made from it share its factors."""

    axes: Layout  # The factors of the batch, each spatial axis and the channels.
    layout: Layout  # Those of the array's own axes.
    aval: ShapedArray

    @classmethod
    def of(cls, aval: ShapedArray, shape: Shape, order: Order) -> "Images | None":
        """Reads an array as a convolution would, once it had this shape and these axes."""
        if not are_integers(shape) or 0 in shape:
            return None
        axes = fresh(shape)
        layout = regrouped(factors_of(axes), aval.shape)
        own = tuple(axes[i] for i in (order[0], *order[2:], order[1]))
        return None if layout is None else cls(own, layout, aval)

    def reshaped(self, aval: ShapedArray) -> "Images | None":
        """The same images in an array that holds their elements in the same order."""
        layout = regrouped(factors_of(self.layout), aval.shape)
        return None if layout is None else Images(self.axes, layout, aval)

    def with_channels(self, aval: ShapedArray) -> "Images | None":
        """The images of an array that differs from this one in its number of channels alone."""
        if (channels := self.channels) not in (layout := list(map(flat, self.layout))):
            return None
        axis = layout.index(channels)
        (layout[axis],) = fresh([aval.shape[axis]])
        is_alike = channels and _shape(tuple(layout)) == tuple(aval.shape) and aval.size
        return Images((*self.axes[:-1], layout[axis]), tuple(layout), aval) if is_alike else None

    @property
    def batch(self) -> Axis:
        return flat(self.axes[0])

    @property
    def space(self) -> Axis:
        return factors_of(self.axes[1:-1])

    @property
    def channels(self) -> Axis:
        return flat(self.axes[-1])

    def reads_as(self, other: "Images") -> bool:
        """Whether another reading of the same array finds the same images in it."""
        return self._places() == other._places()

    def _places(self) -> list[list[tuple[int, int]]]:
        """Tells where the batch, each spatial axis and the channels lie in the flattened array.

        An axis is a list of `(size, stride)` pairs. Factors that lie side by side make one pair.
        """
        own = factors_of(self.layout)
        strides = {factor: count(own[place + 1 :]) for place, factor in enumerate(own)}
        places: list[list[tuple[int, int]]] = []
        for axis in self.axes:
            runs: list[tuple[int, int]] = []
            places.append(runs)
            for factor in flat(axis):
                follows = bool(runs) and runs[-1][1] == strides[factor] * factor.size
                runs.append(((runs.pop()[0] if follows else 1) * factor.size, strides[factor]))
        return places

    def channels_last(self, array: jax.Array, layout: Layout) -> jax.Array:
        return self.rearranged(array, layout, self.axes)

    def rearranged(self, array: jax.Array, own: Layout, wanted: Layout) -> jax.Array:
        """Gives an array the `wanted` axes, which are sharded as those of the images are."""
        entries = dict(zip(map(flat, self.layout), self.aval.sharding.spec))
        spec = PartitionSpec(*(entries.get(flat(axis)) if axis else None for axis in wanted))
        sharding = NamedSharding(self.aval.sharding.mesh, spec)
        return as_type(
            array, own, wanted, self.aval.update(shape=_shape(wanted), sharding=sharding)
        )


def _shape(layout: Layout) -> Shape:
    return tuple(map(count, layout))


def may_sum_images(shapes: Shapes, eqn: Equation) -> bool:
    """Whether a call, such as that of `jnp.var`, sums an array that is as large as some images."""
    if eqn.primitive.name == "reduce_sum":
        return are_integers(eqn.invars[0].aval.shape) and eqn.invars[0].aval.size in shapes.sizes
    inner = (each for nested in nested_jaxprs(eqn) for each in opened(nested).eqns)
    return any(may_sum_images(shapes, each) for each in inner)
