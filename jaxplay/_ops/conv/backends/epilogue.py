"""What happens to a product's sums before they are rounded: in `jnp`, and for the kernels.

ffi/kernels/conv/epilogue.cuh gives the formula.
"""

import dataclasses
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxplay._codegen import source
from jaxplay._codegen.evaluate import evaluate
from jaxplay._cuda.arguments import Struct
from jaxplay._cuda.kernel import Source
from jaxplay._cuda.plan import LaunchPlan
from jaxplay._ops.conv.backends.channel_pass.plan import Pass
from jaxplay._ops.conv.operands import PARAMETERS, Operands
from jaxplay._ops.conv.spec import PREACTIVATION, Problem

FEATURES = frozenset(
    {"bias", "residual", "auxiliary", *PARAMETERS, "activation", "saves_preactivation"}
)


def is_used(problem: Problem) -> bool:
    return not FEATURES.isdisjoint(problem.features)


def apply(problem: Problem, sums: jax.Array, x: Operands) -> list[jax.Array]:
    """Applies the epilogue to a product's sums with `jnp`, and returns the product's results."""

    def read(name: object) -> jax.Array:
        if name == PREACTIVATION:
            return sums
        array = x[str(name)].astype(sums.dtype)
        return jnp.expand_dims(array, range(sums.ndim - array.ndim))

    if (activation := problem.activation) is not None:
        sums = sums.astype(activation.result_type)
    for name in ("bias", "residual"):
        if name in x:
            sums += read(name)
    results = [sums] * (1 + problem.saves_preactivation)
    if activation is not None:
        assert activation.result is not None
        results[0] = jnp.broadcast_to(evaluate(activation.result, read, {}), sums.shape)
    return [each.astype(problem.result_dtype) for each in results]


@dataclasses.dataclass(frozen=True)
class EpilogueConfig:
    Result: np.dtype
    Side: np.dtype
    Activation: Source = Source("")  # noqa: RUF009
    has_activation: bool = False
    has_residual: bool = False
    has_auxiliary: bool = False
    saves_preactivation: bool = False
    parameters: int = 0


def omitted(dtype: np.dtype) -> tuple[EpilogueConfig, Struct]:
    """The configuration and the arguments of a kernel that only rounds its sums to this type."""
    arguments: Struct = {"bias": None, "parameters": [None], "side": None, "preactivation": None}
    return EpilogueConfig(dtype, dtype), arguments


class Epilogue:
    """Declares a product's results, and fills in the kernels' `Epilogue` and `ChannelPass`.

    `order` is that of the axes in memory, in the results and the side operand.
    """

    def __init__(
        self, plan: LaunchPlan, problem: Problem, x: Operands, order: Sequence[int] | None = None
    ) -> None:
        shape, dtype = problem.shape(problem.role), problem.result_dtype
        saves, side = problem.saves_preactivation, x.get("residual", x.get("auxiliary"))
        parameters = [plan.operand(x[name]) for name in PARAMETERS if name in x]
        self.results = [plan.result(shape, dtype, order) for _ in range(1 + saves)]
        self.output = self.results[0]
        self.channel_pass = Pass(plan, problem.channel_pass, x, shape, dtype, dtype)
        self.config = EpilogueConfig(
            Result=dtype,
            Side=dtype if side is None else side.dtype,
            Activation=_activation_source(problem),
            has_activation=problem.activation is not None,
            has_residual="residual" in x,
            has_auxiliary="auxiliary" in x,
            saves_preactivation=saves,
            parameters=len(parameters),
        )
        self.arguments: Struct = {
            "bias": plan.operand(x["bias"]) if "bias" in x else None,
            "parameters": parameters or [None],
            "side": None if side is None else plan.operand(side, order),
            "preactivation": self.results[1] if saves else None,
        }


def _activation_source(problem: Problem) -> Source:
    if problem.activation is None:
        return Source("")
    assert problem.activation.result is not None
    result = source.for_rounding_to(problem.result_dtype, problem.activation.result, PREACTIVATION)
    inputs: dict[Hashable, str] = {name: f"parameters[{i}]" for i, name in enumerate(PARAMETERS)}
    body = source.statements(result, inputs | {PREACTIVATION: "value", "auxiliary": "side"}, [])
    head = "static DEVICE float apply(float value, float side, const float* parameters) {"
    return Source("\n".join([head, *body, "}"]), "common/scalar.cuh")
