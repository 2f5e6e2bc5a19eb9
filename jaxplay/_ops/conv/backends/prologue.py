"""A norm and its activation, applied to a forward's input as the kernel loads it.

    convolved = prologue((input - center) * scale + shift)

The center, scale and shift are float32, with a value for each image and input channel. Padding with
zeros follows the prologue. Only `norm/primitive.py` takes one.
"""

from typing import TypeVar

from jaxplay._cuda.arguments import Struct
from jaxplay._cuda.plan import LaunchPlan
from jaxplay._ops.conv.backends.channel_pass import reference
from jaxplay._ops.conv.operands import PASS_AFFINE, PROLOGUE, Operands
from jaxplay._ops.conv.spec import ChannelPass, Problem, Spec

FEATURES = frozenset({"prologue", *PROLOGUE})
Described = TypeVar("Described", Spec, Problem)


def applied(product: Described, x: Operands) -> tuple[Described, Operands]:
    """Runs any prologue in `jnp`, and returns the product and its operands without it."""
    if (function := product.prologue) is None:
        return product, x
    affine = Operands.named(PASS_AFFINE, [x[name] for name in PROLOGUE])
    result = reference.result(
        ChannelPass(False, True, function), x["input"], affine, x["input"].dtype
    )
    return product.without_prologue(), x.replace(input=result, **dict.fromkeys(PROLOGUE))


def arguments(plan: LaunchPlan, x: Operands) -> Struct:
    """The kernels' `PrologueOperands`, which are null if there is no prologue."""
    return {
        own: plan.operand(x[name]) if name in x else None
        for own, name in zip(PASS_AFFINE, PROLOGUE)
    }
