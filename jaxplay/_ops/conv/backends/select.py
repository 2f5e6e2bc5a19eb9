"""The convolution back ends, as the selector sees them."""

import dataclasses
from collections.abc import Callable, Sequence

import jax

from jaxplay._base.reasons import Reason
from jaxplay._dispatch.backend import Candidate, Estimate, Speed
from jaxplay._dispatch.features import TRAINING, Pass
from jaxplay._dispatch.select import Choice, Selector
from jaxplay._dispatch.settings import Policy, Switches
from jaxplay._ops.conv import transposed
from jaxplay._ops.conv.backends import (
    direct,
    fft,
    implicit_gemm,
    limits,
    padding,
    prologue,
    rules,
    xla,
)
from jaxplay._ops.conv.backends.channel_pass import plan, standalone
from jaxplay._ops.conv.backends.implicit_gemm import quantised
from jaxplay._ops.conv.backends.kernels import Kernels, runs_pass
from jaxplay._ops.conv.operands import Operands
from jaxplay._ops.conv.spec import Problem, Role
from jaxplay._precision import mode


@dataclasses.dataclass
class _Backend:
    """A back end with one candidate, which runs its `kernels` or else XLA's convolution."""

    name: str
    estimate: Callable[[Problem, Policy], Estimate]
    kernels: Kernels | None = None

    def __post_init__(self) -> None:
        own, self.has_kernels = (self.kernels or xla).SUPPORT, self.kernels is not None
        # What a back end cannot fuse runs before or after it, and a bound may be ignored.
        always = prologue.FEATURES | plan.FEATURES | {"input_bound"}
        features = {each: names | always for each, names in own.features.items()}
        self.support = dataclasses.replace(own, features=features)

    def why_not(self, problem: Problem, policy: Policy, passes: Sequence[Pass]) -> list[Reason]:
        if self.kernels is None:
            return []
        problem = padding.on_copy(problem.under(policy))
        reasons = self.kernels.why_not_on(policy.device) + limits.why_not_typed(problem)
        if (misshapen := limits.why_not_shaped(problem)) or problem.is_empty:
            return reasons + misshapen
        reasons += transposed.why_not_epilogue(problem, transforms=self.kernels is fft)
        return reasons + self.kernels.why_not(transposed.as_strided(problem), policy)

    def candidates(self, problem: Problem, policy: Policy, ranks: bool) -> list[Candidate]:
        estimate = Estimate(Speed.USUAL)
        if self._takes_8_bits(problem, policy):
            estimate = Estimate(Speed.FASTER, "it multiplies in 8 bits")
        elif ranks and not problem.is_empty:
            estimate = self.estimate(problem.under(policy), policy)
        return [Candidate(self.name, estimate, self._run)]

    def runs_pass(self, problem: Problem, policy: Policy) -> bool:
        """Whether the product's own kernel runs the problem's channel pass."""
        problem = quantised.in_fp8(problem) if self._takes_8_bits(problem, policy) else problem
        return self.kernels is not None and runs_pass(self.kernels, problem, policy)

    def runs_prologue(self, problem: Problem, policy: Policy) -> bool:
        """Whether the product's own kernel applies the problem's prologue."""
        if self.kernels is not implicit_gemm or self._takes_8_bits(problem, policy):
            return False
        own = problem if self.runs_pass(problem, policy) else problem.with_pass(None)
        return implicit_gemm.runs_prologue(own, policy)

    def _takes_8_bits(self, problem: Problem, policy: Policy) -> bool:
        return self.kernels is implicit_gemm and quantised.why_not(problem, policy) is None

    def _run(self, problem: Problem, policy: Policy, x: Operands) -> Sequence[jax.Array]:
        in_8_bits = self._takes_8_bits(problem, policy)
        if problem.prologue is not None and not (in_8_bits or self.runs_prologue(problem, policy)):
            problem, x = problem.without_prologue(), prologue.applied(problem.prologue, x)
        if problem.channel_pass is not None and not self.runs_pass(problem, policy):
            (value,) = self._run(problem.with_pass(None), policy, x.without_pass)
            return standalone.run(problem.channel_pass, policy, value, x.of_pass, value.dtype)
        if self.kernels is None:
            return xla.product(problem, policy, x)
        if in_8_bits:
            problem, x = quantised.in_fp8(problem), quantised.operands(problem, x, policy.device)
        problem, x = problem.under(policy), x.replace(input_bound=None)
        x = x.replace(**{name: array.astype(problem.dtype) for name, array in x.factors.items()})
        if problem.padding_mode != "zeros" and not self.kernels.pads_in_place(problem, policy):
            return padding.run_on_copy(self.kernels.product, problem, policy, x)
        return transposed.run_as_strided(self.kernels.product, problem, policy, x)


_BACKENDS = (
    _Backend("implicit_gemm", rules.of_implicit_gemm, implicit_gemm),
    _Backend("direct", rules.of_direct, direct),
    _Backend("fft", rules.of_fft, fft),
    _Backend("xla", rules.of_xla),
)


def _describe(problem: Problem, _: Policy) -> str:
    geometry = [
        f"{name} {[getattr(axis, name) for axis in problem.axes]}"
        for name in ("stride", "padding", "dilation", "input_dilation")
    ]
    parts = [
        f"convolution's {problem.role.operand}, {problem.dtype} to {problem.result_dtype}",
        *(f"{role.operand} {list(problem.shape(role))}" for role in (Role.INPUT, Role.FILTER)),
        *geometry,
        problem.padding_mode,
        *sorted(problem.features),
    ]
    if own := problem.channel_pass:
        parts.append(("moments" if own.moments else "sums") + " per image" * own.per_image)
    return "; ".join(parts)


SELECTOR = Selector[Problem](
    "convolution",
    {each.name: each for each in _BACKENDS},
    lambda problem, _: problem.features,
    {"bias": "a bias"},
    _describe,
)
SWITCHES = Switches(tuple(SELECTOR.backends), lambda _: "conv_kernel")


def current_policy(
    implementation: str | None = None, precision: jax.lax.PrecisionLike = None
) -> Policy:
    return SWITCHES.policy(implementation, mode.resolve(precision))


def choose(policy: Policy, problem: Problem) -> Choice:
    """Chooses by the estimates. What is fused rests on those, so tuning changes no call's form."""
    return SELECTOR.choose(problem, policy, TRAINING)


def choose_to_run(policy: Policy, problem: Problem) -> Choice:
    return SELECTOR.measured(choose(policy, problem), problem, policy, TRAINING)


def reference(problem: Problem, policy: Policy, x: Operands) -> list[jax.Array]:
    """Runs a product where no back end is chosen, as on a CPU. It rounds as a GPU would."""
    in_8_bits = quantised.why_not(problem, policy) is None
    problem, x = problem.without_prologue(), prologue.applied(problem.prologue, x)
    if in_8_bits:
        problem, x = quantised.rounded(problem, x)
    return xla.product(problem, policy, x)


def fuses_pass(choice: Choice, problem: Problem, policy: Policy) -> bool:
    """Whether the chosen back end runs the problem's channel pass in the product's own kernel."""
    return any(x.name == choice.backend and x.runs_pass(problem, policy) for x in _BACKENDS)


def fuses_prologue(choice: Choice, problem: Problem, policy: Policy) -> bool:
    """Whether the chosen back end applies the problem's prologue in the product's own kernel."""
    return any(x.name == choice.backend and x.runs_prologue(problem, policy) for x in _BACKENDS)
