"""The operations that `explain` reports and `tune` times. Each registers how that is done."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxplay._cuda.device import NO_DEVICE, Device
from jaxplay._dispatch.predict import Prediction
from jaxplay._dispatch.select import Choice
from jaxplay._jaxpr.jaxprs import Equation


@dataclasses.dataclass(frozen=True)
class Facts:
    """An operation's description of one equation. `Row`, in the report, explains the fields."""

    op: str
    operands: int  # How many of the leading operands the report shows.
    backend: str
    flops: float
    cores: Prediction
    reasons: Sequence[str] = ()
    choice: str | None = None
    # Those operands' shapes as the user passed them, where the equation's own differ.
    shapes: Sequence[tuple[int, ...]] | None = None


@dataclasses.dataclass(frozen=True)
class Trial:
    """One call for `tune` to time."""

    key: str | None  # See `Selector.tuning_key`.
    estimate: str  # The candidate that runs without measurements.
    rivals: Sequence[str]
    run: Callable[..., Sequence[jax.Array]]  # It takes a policy, and then the equation's operands.


Describe = Callable[[Equation, Device | None], Facts]
# Gives a value to time with for the operand with this index, where a random one would not take the
# usual time.
Sample = Callable[[Equation, int], jax.Array | None]


@dataclasses.dataclass(frozen=True)
class Operation:
    describe: Describe
    sample: Sample | None
    trial: Callable[[Equation], Trial | None] | None


BY_PRIMITIVE: dict[str, Operation] = {}


def register(
    primitive: str,
    describe: Describe,
    sample: Sample | None = None,
    trial: Callable[[Equation], Trial | None] | None = None,
) -> None:
    BY_PRIMITIVE[primitive] = Operation(describe, sample, trial)


def reasons_against(choice: Choice, without: Sequence[str] = ()) -> list[str]:
    """The causes, but not the remedies, that kept a call off the back ends before its own."""
    return [
        f"not {backend}: {reason.cause}"
        for backend, reasons in choice.reasons.items()
        for reason in reasons
        if reason != NO_DEVICE and backend not in without
    ]


def operand_type(eqn: Equation, operands: int = 2) -> np.dtype:
    """The widest type among the equation's first operands, of which at most two count."""
    types = (var.aval.dtype for var in eqn.invars[: min(operands, 2)])
    return max(types, key=lambda dtype: dtype.itemsize)
