"""Split-KV: the `SplitOutput` of ffi/kernels/attention/split_kv.cuh, and the combine kernel."""

import dataclasses

import numpy as np

from jaxplay._attention.lowering import positions
from jaxplay._attention.lowering.call import Call
from jaxplay._runtime.arguments import Buffer, Struct, fast_divmod
from jaxplay._runtime.integers import ceil_div
from jaxplay._runtime.kernel import Kernel

COMBINED_FEATURES = 128  # Those of one warp of a combine kernel.


@dataclasses.dataclass(frozen=True)
class _CombineConfig:
    Element: np.dtype


class SplitOutput:
    """The forward's results, and the partial ones of a kernel that splits the keys."""

    def __init__(self, call: Call, splits: int) -> None:
        self._call, self._splits, sizes = call, splits, call.sizes
        self._rows = sizes.batch * sizes.heads * sizes.queries
        self.output = call.result_like(call.query, sizes.value_size)
        self.log_sum_exps = call.log_sum_exps()

        def partial(size: int) -> Buffer | None:
            return call.plan.result((self._rows, splits, size), np.float32) if splits > 1 else None

        self.struct: Struct = {
            "output": positions.by_address(self.output),
            "partial_outputs": partial(sizes.value_size),
            "partial_log_sum_exps": partial(2),
            "splits": fast_divmod(splits),
        }

    def combine(self) -> None:
        """Follows the launch of the kernel that fills `struct`."""
        if self._splits == 1:
            return
        call, config = self._call, _CombineConfig(self.output.dtype)
        slices = ceil_div(call.sizes.value_size, COMBINED_FEATURES)
        call.plan.launch(
            Kernel("jaxplay_attention_combine", "attention/combine.cuh", "Combine", config, 128, 0),
            ceil_div(self._rows * slices, 4),
            {
                "split": self.struct,
                "log_sum_exps": self.log_sum_exps,
                "slices": fast_divmod(slices),
                "queries": fast_divmod(call.sizes.queries),
                "heads": fast_divmod(call.sizes.heads),
                "rows": self._rows,
            },
        )
