"""Makes a back end of a family of kernels, and runs each pass on it."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

import jax

from jaxplay._base.operands import Names
from jaxplay._base.reasons import Reason
from jaxplay._dispatch.backend import Candidate, Estimate
from jaxplay._dispatch.features import Pass, Support
from jaxplay._dispatch.primitive import Arrays
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.attention.backends import efficient
from jaxplay._ops.attention.inputs import Inputs, Request
from jaxplay._ops.attention.launch import max_logits
from jaxplay._ops.attention.launch.derivatives import side_gradients, tangent
from jaxplay._ops.attention.launch.derivatives.saved import Saved
from jaxplay._ops.attention.offsets import centring, partial_rows
from jaxplay._ops.attention.operands import MAIN, Operands
from jaxplay._ops.attention.sparse import operands as sparse
from jaxplay._ops.attention.spec import Spec


class Kernels(Protocol):
    """A module of launch plans."""

    SUPPORT: Support

    def why_not(
        self, policy: Policy, spec: Spec, x: Operands, passes: Sequence[Pass]
    ) -> list[Reason]: ...
    def forward(self, x: Operands, spec: Spec, policy: Policy) -> list[jax.Array]: ...
    def paged(self, x: Operands, spec: Spec, policy: Policy) -> list[jax.Array]: ...
    def backward(
        self, x: Operands, spec: Spec, policy: Policy, active: Collection[str], saved: Saved
    ) -> Operands: ...
    def tangent(
        self, x: Operands, spec: Spec, policy: Policy, results: tangent.Results, direction: Operands
    ) -> list[jax.Array]: ...


class OnKernels:
    has_kernels = True

    def __init__(
        self, name: str, kernels: Kernels, estimate: Callable[[Request, Policy], Estimate]
    ) -> None:
        self._name, self._kernels, self._estimate = name, kernels, estimate
        self.support = kernels.SUPPORT

    def why_not(self, request: Request, policy: Policy, passes: Sequence[Pass]) -> list[Reason]:
        reasons = self._kernels.why_not(policy, request.spec, request.x, passes)
        if request.tangent is not None and Pass.SECOND in self.support.features:
            reasons += [] if request.tangent.is_kernel else request.tangent.reasons[self._name]
            sides = sorted({name.partition(".")[0] for name in request.varied} - set(MAIN))
            reasons += [Reason(f"it takes no second derivative by the {name}.") for name in sides]
        return reasons

    def candidates(self, request: Request, policy: Policy, ranks: bool) -> list[Candidate]:
        estimate = (
            self._estimate(request, policy) if ranks and not request.is_empty else Estimate(0)
        )
        if request.tangent is None:
            return [Candidate(self._name, estimate, self._run)]
        run = functools.partial(_second_order, request.tangent.candidate.run)
        return [Candidate(self._name, estimate, run)]

    def _run(self, inputs: Inputs, spec: Spec, policy: Policy, active: Names | None) -> Arrays:
        x, kernels = inputs.x, self._kernels
        if not inputs.results:
            x = sparse.with_mask(x) if x.is_sparse else x
            *others, last = (kernels.paged if x.is_paged else kernels.forward)(x, spec, policy)
            return [*others, max_logits.decoded(last) if spec.returns_max_logit else last]
        if active is None:
            results = tangent.Results(*inputs.results)
            return tangent.tangents(kernels, x, spec, policy, results, *inputs.directions)
        saved = Saved.of(inputs.results, inputs.cotangents)
        # The kernels that correct for an offset in the keys cannot follow a sparse call's indices.
        is_partial = bool(spec.split_keys) or x.is_sparse
        asked = partial_rows.with_terms(active) if is_partial else active
        backward = (
            functools.partial(sparse.gradients, kernels.backward)
            if x.is_sparse
            else kernels.backward
        )
        gradients = side_gradients.gradients(backward, x, spec, policy, asked, saved)
        if is_partial:
            gradients = partial_rows.corrected(gradients, x, spec, saved, spec.split_keys)
        return [gradients[name] for name in active]


def _second_order(
    first_order: Callable[..., Arrays], inputs: Inputs, spec: Spec, policy: Policy, active: Names
) -> Arrays:
    output_only = dataclasses.replace(policy, is_differentiated=False)
    without_dropout = spec.replace(dropout_rate=0.0)
    x = centring.centred(
        inputs.x,
        lambda x: first_order(Inputs(x), without_dropout, output_only, None)[0],
        inputs.results[0],
        keeps_residual=len(inputs.cotangents) > 1,
    )
    if x is not inputs.x:
        inputs = inputs._replace(x=x, results=first_order(Inputs(x), spec, policy, None))
    moved = first_order(inputs, spec, policy, None)
    saved = Saved.of(inputs.results, inputs.cotangents)
    gradients = efficient.second_order(x, spec, policy, active, saved, inputs.directions[0], moved)
    return [gradients[name] for name in active]
