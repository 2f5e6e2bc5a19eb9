"""The `math` back end's candidates, and each pass on a formula in `jnp`."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxplay._base.operands import Names, of_some
from jaxplay._base.reasons import Reason
from jaxplay._dispatch.backend import LAST_RESORT, Candidate
from jaxplay._dispatch.features import Pass
from jaxplay._dispatch.primitive import Arrays
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.attention.backends import estimates
from jaxplay._ops.attention.backends.xla import math, math_blocks, math_chunks, math_parts
from jaxplay._ops.attention.eight_bits import reference as in_8_bits
from jaxplay._ops.attention.eight_bits import rules as eight_bit_rules
from jaxplay._ops.attention.inputs import Inputs, Request
from jaxplay._ops.attention.launch.derivatives.saved import Saved
from jaxplay._ops.attention.offsets import low_bits
from jaxplay._ops.attention.operands import MAIN, Operands
from jaxplay._ops.attention.paged import reference as paged
from jaxplay._ops.attention.sparse import reference as sparse
from jaxplay._ops.attention.spec import Spec, residual_type

_OfOperands = Callable[[Operands], Arrays]


class Math:
    support, has_kernels = math.SUPPORT, False

    def why_not(self, request: Request, policy: Policy, passes: Sequence[Pass]) -> list[Reason]:
        return []

    def candidates(self, request: Request, policy: Policy, ranks: bool) -> list[Candidate]:
        """The reference, and where XLA may beat the kernels, a variant with their arithmetic."""
        x, spec = request.x, request.spec
        plain = Candidate("math", LAST_RESORT, on_some_keys if spec.split_keys else run)
        if (
            not ranks
            or request.is_empty
            or (estimate := estimates.of_math(request, policy)) == LAST_RESORT
        ):
            return [plain]
        if math_chunks.count_chunks(x, spec) is not None:
            return [plain, Candidate("math in chunks", estimate, _in_chunks)]
        narrow = functools.partial(run, formula=math.attend_like_kernels)
        return [plain, Candidate("math like the kernels", estimate, narrow)]


def run(
    inputs: Inputs,
    spec: Spec,
    policy: Policy,
    active: Names | None,
    formula: math.Formula = math.attend,
) -> Arrays:
    """Runs any pass on a formula. Derivatives recompute the output, so they hold for any order."""
    if inputs.x.is_paged:
        return paged.attend(inputs.x, spec, policy, formula)
    formula = sparse.attend if inputs.x.is_sparse else formula
    if not inputs.results:
        output, log_sum_exp, *remainder = formula(inputs.x, spec, policy)
        results = [output, log_sum_exp, *(remainder or [jnp.zeros_like(log_sum_exp)])]
        if low_bits.are_saved(output.dtype, policy):
            results.append(low_bits.encode(output, output.dtype))
        return [*results, *math.max_logits(inputs.x, spec, policy)]
    in_blocks = inputs.directions and formula is math.attend and math_blocks.block_shape(inputs.x)
    if active is None:
        forward = math_blocks.attend if in_blocks else formula
        return _along(inputs, lambda x: forward(x, spec, policy)[:2])
    cotangents = tuple(inputs.cotangents)

    def gradients(x: Operands) -> Arrays:
        if in_blocks:
            return math_blocks.gradients(x, spec, policy, active, cotangents)
        of_active = of_some(lambda x: formula(x, spec, policy)[: len(cotangents)], x, active)
        return jax.vjp(of_active, *(x[name] for name in active))[1](cotangents)

    return _along(inputs, gradients)


def reference(inputs: Inputs, spec: Spec, policy: Policy, active: Names | None) -> Arrays:
    """Runs any pass where no back end is chosen, as on a CPU. It rounds as a GPU would."""
    is_wide = inputs.results or eight_bit_rules.why_not(inputs.x, spec, policy)
    return run(inputs, spec, policy, active, math.attend if is_wide else in_8_bits.attend)


def on_some_keys(inputs: Inputs, spec: Spec, policy: Policy, active: Names | None) -> Arrays:
    """Runs a first-order pass on some of each query's keys, giving terms that add up over parts."""
    if not inputs.results:
        return [
            *math_parts.forward(inputs.x, spec, policy),
            *math.max_logits(inputs.x, spec, policy),
        ]
    if active is not None:  # The parts of the query gradient may cancel, so they are not rounded.
        wide = residual_type(inputs.x.query.dtype)
        inputs = inputs._replace(x=inputs.x.replace(**{n: inputs.x[n].astype(wide) for n in MAIN}))
    return run(
        inputs, spec, policy, active, functools.partial(math_parts.linearised, inputs.results)
    )


def _in_chunks(inputs: Inputs, spec: Spec, policy: Policy, active: Names | None) -> Arrays:
    if active is None:
        return run(inputs, spec, policy, None, lambda x, *_: math_chunks.attend(x, spec))
    gradients = math_chunks.gradients(inputs.x, spec, Saved.of(inputs.results, inputs.cotangents))
    return [gradients[name] for name in active]


def _along(inputs: Inputs, function: _OfOperands) -> Arrays:
    """The function's derivative along each direction in turn."""

    def derivative(inner: _OfOperands, direction: Operands, x: Operands) -> Arrays:
        primals, moved = [x[name] for name in direction], list(direction.values())
        return jax.jvp(of_some(inner, x, direction.names), primals, moved)[1]

    for direction in inputs.directions:
        function = functools.partial(derivative, function, direction)
    return function(inputs.x)
