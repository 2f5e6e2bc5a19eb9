"""The convolution back ends, as the selector sees them."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax

from jaxplay._base.reasons import Reason
from jaxplay._dispatch import cost
from jaxplay._dispatch.backend import Candidate, Drawback, Estimate
from jaxplay._dispatch.features import TRAINING, Pass
from jaxplay._dispatch.select import Choice, Selector
from jaxplay._dispatch.settings import Policy, Switches
from jaxplay._ops.conv import transposed
from jaxplay._ops.conv.backends import (
    direct,
    estimates,
    fft,
    implicit_gemm,
    limits,
    padding,
    prologue,
    xla,
)
from jaxplay._ops.conv.backends.channel_pass import plan, standalone
from jaxplay._ops.conv.backends.direct import toeplitz
from jaxplay._ops.conv.backends.implicit_gemm import quantised
from jaxplay._ops.conv.backends.kernels import Kernels, runs_pass
from jaxplay._ops.conv.operands import Operands
from jaxplay._ops.conv.spec import Problem, Role
from jaxplay._precision import mode


@dataclasses.dataclass
class _Backend:
    """A back end with one candidate, which runs its `kernels` or else XLA's convolution."""

    name: str
    bare_cycles: Callable[[Problem, Policy], float]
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
        estimate = Estimate(0)
        if self._takes_8_bits(problem, policy):
            estimate = Estimate(0, "it multiplies in 8 bits")
        elif ranks and not problem.is_empty:
            drawback = self._drawback(transposed.as_strided(problem.under(policy)), policy)
            estimate = Estimate(self.cycles(problem, policy), drawback=drawback)
        return [Candidate(self.name, estimate, self._run)]

    def cycles(self, problem: Problem, policy: Policy) -> float:
        """The cycles of the product, and of a pass for each step around it that is not fused."""
        assert policy.device is not None
        passes = []
        if problem.prologue is not None and not self.runs_prologue(problem, policy):
            problem = problem.without_prologue()
            passes.append(2 * estimates.array_bytes(problem, Role.INPUT))
        if problem.channel_pass is not None and not self.runs_pass(problem, policy):
            # The backward's operands are read either way, but its value is stored twice.
            moved = 1 if problem.channel_pass.moments else 2
            passes.append(moved * estimates.array_bytes(problem, problem.role))
            problem = problem.with_pass(None)
        problem = problem.under(policy)
        if problem.padding_mode != "zeros" and not (
            self.kernels and self.kernels.pads_in_place(problem, policy)
        ):
            problem = padding.on_copy(problem)
            passes.append(2 * estimates.array_bytes(problem, Role.INPUT))
        own = transposed.as_strided(problem) if self.kernels else xla.with_zeros_inserted(problem)
        if problem.is_transposed and self.kernels is None:
            passes.append(estimates.array_bytes(own, Role.INPUT))
        bare = self.bare_cycles(own, policy)
        return bare + sum(cost.of_pass(size, policy.device) for size in passes)

    def _drawback(self, problem: Problem, policy: Policy) -> Drawback:
        is_stencil = limits.prefers_true_float32(problem, policy)
        if self.kernels is fft:  # A transform's error and its NaNs spread beyond a window.
            is_allowed = policy.arithmetic.is_fast and problem.taps >= limits.LONG_FILTER_TAPS
            return Drawback.NONE if is_allowed else Drawback.NOT_ASKED_FOR
        if self.kernels is not None:
            rounds = self.kernels is implicit_gemm or direct.rounds_to_tf32(problem, policy)
            return Drawback.LESS_EXACT if rounds and is_stencil else Drawback.NONE
        # XLA repeats only under a flag, and it is very slow or fails on huge arrays and filters.
        is_huge = any(math.prod(problem.shape(role)) >= 2**31 for role in Role)
        if policy.deterministic or is_huge or toeplitz.suits(problem):
            return Drawback.UNRELIABLE
        # XLA transposes cuDNN's filter gradient, in a kernel that can read it before it is whole.
        # See "Numbers" in docs/limits.md. implicit_gemm is as fast.
        if (
            problem.role == Role.FILTER
            and not is_stencil
            and not SELECTOR.why_not("implicit_gemm", problem, policy, TRAINING)
        ):
            return Drawback.UNRELIABLE
        return Drawback.NONE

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
            problem, x = prologue.applied(problem, x)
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
    _Backend("implicit_gemm", estimates.of_implicit_gemm, implicit_gemm),
    _Backend("direct", estimates.of_direct, direct),
    _Backend("fft", estimates.of_fft, fft),
    _Backend("xla", estimates.of_xla),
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
    problem, x = prologue.applied(problem, x)
    if in_8_bits:
        problem, x = quantised.rounded(problem, x)
    return xla.product(problem, policy, x)


def fft_would_win(choice: Choice, problem: Problem, policy: Policy) -> bool:
    """Whether `fft`, which runs only in the fast mode, should be faster than what was chosen."""
    if problem.is_empty or problem.taps < limits.LONG_FILTER_TAPS or choice.backend == "fft":
        return False
    if SELECTOR.why_not("fft", problem, policy, TRAINING):
        return False
    cycles = {
        x.name: x.cycles(problem, policy) for x in _BACKENDS if x.name in ("fft", choice.backend)
    }
    return cycles["fft"] < cycles[str(choice.backend)]


def fuses_pass(choice: Choice, problem: Problem, policy: Policy) -> bool:
    """Whether the chosen back end runs the problem's channel pass in the product's own kernel."""
    return any(x.name == choice.backend and x.runs_pass(problem, policy) for x in _BACKENDS)


def fuses_prologue(choice: Choice, problem: Problem, policy: Policy) -> bool:
    """Whether the chosen back end applies the problem's prologue in the product's own kernel."""
    return any(x.name == choice.backend and x.runs_prologue(problem, policy) for x in _BACKENDS)
