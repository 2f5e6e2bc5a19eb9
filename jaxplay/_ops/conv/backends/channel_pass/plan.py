"""Fills in a kernel's `ChannelPass`, divides its sums among blocks, and adds up their parts."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from jaxplay._base.integers import ceil_div, next_power_of_two
from jaxplay._codegen import source
from jaxplay._codegen.function import ScalarFunction
from jaxplay._cuda.arguments import Buffer, Struct, fast_divmod
from jaxplay._cuda.kernel import Kernel, Source
from jaxplay._cuda.plan import LaunchPlan
from jaxplay._ops.conv.operands import PASS_AFFINE, PASS_ARRAYS, Operands
from jaxplay._ops.conv.spec import PASS_ARGUMENTS, SUMS, ChannelPass

FEATURES = frozenset({"channel_pass", *PASS_ARRAYS, *PASS_AFFINE})
PARTIAL_BYTES = 16  # The size of one channel's partial sums.

_FLOAT32 = np.dtype(np.float32)
_TOTALS_THREADS = 256
_MOST_SLOTS = 4608  # Those that one block merges. A persistent kernel on an H100 writes no more.
_RUN_STEPS = 0.25  # What starting and ending a run costs, in the time of one of its steps.
_MOST_WAVES = 8


@dataclasses.dataclass(frozen=True)
class PassConfig:
    PassValue: np.dtype = _FLOAT32
    PassResult: np.dtype = _FLOAT32
    NormInput: np.dtype = _FLOAT32
    NormSide: np.dtype = _FLOAT32
    PassFunction: Source = Source("")  # noqa: RUF009
    has_pass: bool = False
    has_pass_function: bool = False
    has_skip: bool = False
    has_norm_input: bool = False
    has_norm_side: bool = False
    has_affine: bool = False
    sums_moments: bool = False


@dataclasses.dataclass(frozen=True)
class _TotalsConfig:
    sums_moments: bool


def runs_per_image(images: int, steps: int, workers: int) -> int:
    """The number of runs that share an image's `steps`, so that the `workers` finish soonest."""
    counts = (min(max(1, waves * workers // images), steps) for waves in range(1, _MOST_WAVES + 1))
    return min(
        counts, key=lambda n: ceil_div(images * n, workers) * (ceil_div(steps, n) + _RUN_STEPS)
    )


def block_vectors(vectors: int, vector_bytes: int, threads: int) -> int:
    """How many vectors of channels a block takes: whole lines of memory, with few idle threads."""

    def merit(taken: int) -> tuple[float, int]:
        busy = vectors * (threads // taken) / (ceil_div(vectors, taken) * threads)
        return round(busy, 1), -abs(taken * vector_bytes - 256)

    fitting = [
        n for n in range(1, min(vectors, threads) + 1) if n * vector_bytes % 64 == 0 or n == vectors
    ]
    return max(fitting, key=merit)


class SummingGrid(NamedTuple):
    """The kernels' `SummingGrid`, in which a thread keeps to one image and a vector of channels."""

    images: int
    image_tiles: int
    vectors: int
    lanes: int
    workers: int
    runs: int = 1

    @classmethod
    def filling(
        cls, images: int, image_tiles: int, vectors: int, lanes: int, threads: int, resident: int
    ) -> "SummingGrid":
        """The grid that keeps `resident` blocks, of so many threads each, evenly busy."""
        grid = cls(images, image_tiles, vectors, lanes, threads // lanes)
        steps = ceil_div(image_tiles, grid.workers)
        return grid._replace(runs=runs_per_image(grid.blocks, steps, resident))

    @property
    def blocks(self) -> int:
        return self.images * self.runs * ceil_div(self.vectors, self.lanes)

    def arguments(self) -> Struct:
        return {
            "channel_blocks": fast_divmod(ceil_div(self.vectors, self.lanes)),
            "runs": fast_divmod(self.runs),
            "lanes": fast_divmod(self.lanes),
            "workers": self.workers,
            "vectors": self.vectors,
            "image_tiles": self.image_tiles,
        }


class Runs(NamedTuple):
    """The kernels' `Runs`, by which persistent workers divide the tiles of each image."""

    images: int
    image_tiles: int
    per_image: int
    workers: int

    @classmethod
    def filling(cls, images: int, image_tiles: int, workers: int) -> "Runs":
        per_image = runs_per_image(images, image_tiles, workers)
        return cls(images, image_tiles, per_image, min(workers, images * per_image))

    def arguments(self, first_slot: int = 0) -> Struct:
        return {
            "per_image": fast_divmod(self.per_image),
            "image_tiles": self.image_tiles,
            "count": self.images * self.per_image,
            "workers": self.workers,
            "first_slot": first_slot,
        }


NO_GRID, NO_RUNS = SummingGrid(1, 1, 1, 1, 1), Runs(1, 1, 1, 1)


class Pass:
    """A launch's channel pass, if it has one, over values of this shape and type."""

    def __init__(
        self,
        plan: LaunchPlan,
        own: ChannelPass | None,
        x: Operands,
        shape: Sequence[int],
        value_dtype: np.dtype,
        result_dtype: np.dtype,
    ) -> None:
        self._plan, self._channels = plan, shape[-1]
        self._operands = {
            name: plan.operand(x[name]) if name in x else None
            for name in (*PASS_ARRAYS, *PASS_AFFINE)
        }
        self._partials: Buffer | None = None
        self.config, self.is_used, self.images = PassConfig(), own is not None, 1
        self.sums: list[Buffer] = []
        if own is None:
            return
        self.images = shape[0] if own.per_image else 1
        self.sums = [plan.result((self.images, shape[-1]), _FLOAT32) for _ in SUMS]
        self.config = PassConfig(
            PassValue=value_dtype,
            PassResult=result_dtype,
            NormInput=x["norm_input"].dtype if "norm_input" in x else value_dtype,
            NormSide=x["norm_side"].dtype if "norm_side" in x else value_dtype,
            PassFunction=function_source(own.function, result_dtype),
            has_pass=True,
            has_pass_function=own.function is not None,
            has_skip="skip" in x,
            has_norm_input="norm_input" in x,
            has_norm_side="norm_side" in x,
            has_affine="scale" in x,
            sums_moments=own.moments,
        )

    def arguments(self, slots: int) -> Struct:
        """The kernel's struct. The launches together write so many `slots` for each image."""
        if self.is_used and self._partials is None:
            self._partials = self._slots(slots)
        sizes = {"channels": self._channels, "slots": slots}
        return {**self._operands, "partials": self._partials, **sizes}

    def add_totals(self) -> None:
        """Launches the kernel that merges the slots. It follows the launches that write them."""
        config, partials = _TotalsConfig(self.config.sums_moments), self._partials
        kernel = Kernel(
            "jaxplay_channel_totals",
            "conv/channel_pass/totals.cuh",
            "PassTotals",
            config,
            _TOTALS_THREADS,
            _TOTALS_THREADS * PARTIAL_BYTES,
        )
        while partials is not None:
            slots = partials.shape[1]
            # A thread loads four slots at once, and two lanes read a whole sector.
            workers = min(next_power_of_two(ceil_div(slots, 4)), _TOTALS_THREADS // 2)
            runs, lanes = ceil_div(slots, _MOST_SLOTS), _TOTALS_THREADS // workers
            grid = SummingGrid(self.images, slots, self._channels, lanes, workers, runs)
            merged = self._slots(runs) if runs > 1 else None
            arguments: Struct = {
                "partials": partials,
                "merged": merged,
                **dict(zip(SUMS, self.sums)),
                "grid": grid.arguments(),
            }
            self._plan.launch(kernel, grid.blocks, arguments)
            partials = merged

    def _slots(self, count: int) -> Buffer:
        shape = (self.images, count, self._channels, PARTIAL_BYTES // _FLOAT32.itemsize)
        return self._plan.result(shape, _FLOAT32)


def image_pixels(own: ChannelPass, shape: Sequence[int]) -> int:
    """The pixels that each sum runs over, in a channels-last array of this shape."""
    return math.prod(shape[own.per_image : -1])


def function_source(function: ScalarFunction | None, dtype: np.dtype) -> Source:
    """The C++ of a function of the `PASS_ARGUMENTS`, whose result is rounded to this type."""
    if function is None:
        return Source("")
    assert function.result is not None
    inputs: dict[Hashable, str] = {name: name for name in PASS_ARGUMENTS}
    result = source.for_rounding_to(dtype, function.result, "normalised")
    head = f"static DEVICE float apply({', '.join(f'float {name}' for name in inputs)}) {{"
    return Source(
        "\n".join([head, *source.statements(result, inputs, []), "}"]), "common/scalar.cuh"
    )
