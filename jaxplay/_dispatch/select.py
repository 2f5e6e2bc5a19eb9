"""The selector, which picks a back end for a call of any operation, and says why not the others."""

import dataclasses
import logging
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Generic

import jax

from jaxplay._base.reasons import Reason
from jaxplay._cuda.device import missing_tools
from jaxplay._dispatch.backend import Backend, Candidate, Estimate, Problem
from jaxplay._dispatch.cost import CYCLES_PER_MICROSECOND
from jaxplay._dispatch.features import Pass
from jaxplay._dispatch.settings import Policy

logger = logging.getLogger("jaxplay")
THEN = " + "  # Joins the names of a forward's candidate and a backward's, where they differ.
_HOPELESS = 4  # A candidate whose estimate is so many times the best is not worth measuring.


class BackendUnavailableError(RuntimeError):
    """None of the allowed back ends can run a call. The message gives each one's reasons.

    Examples:
        >>> q = jnp.ones((1, 8, 1, 20))  # flash takes neither float32 nor this size.
        >>> try:
        ...     jaxplay.dot_product_attention(q, q, q, implementation="flash")
        ... except jaxplay.BackendUnavailableError as error:
        ...     print(str(error).splitlines()[0])
        flash attention cannot run this call:
    """


BackendUnavailableError.__module__ = "jaxplay"


@dataclasses.dataclass(frozen=True)
class Choice:
    """The back end that runs a call, if any can, and the reasons against those before it."""

    operation: str
    reasons: Mapping[str, Sequence[Reason]]
    backend: str | None = None
    chosen: Candidate | None = None
    is_kernel: bool = False
    basis: str | None = None  # "estimated" or "measured", if speed decided between candidates.

    @property
    def candidate(self) -> Candidate:
        """The candidate that was chosen. Raises `BackendUnavailableError` if there is none."""
        if self.chosen is not None:
            return self.chosen
        lines = []
        for backend, reasons in self.reasons.items():
            lines.append(f"{backend} {self.operation} cannot run this call:")
            lines += [f"  - {reason}" for reason in reasons]
        raise BackendUnavailableError("\n".join(lines))

    def require(self, policy: Policy) -> str:
        """Returns the back end or raises, and warns if a missing tool ruled out a kernel."""
        missing = missing_tools(policy.device) if self.candidate and policy.device else []
        if missing and any(missing[0] in each for each in self.reasons.values()):
            causes = " ".join(map(str, missing))
            warn_once(f"jaxplay's kernels cannot run here, so its calls run on XLA. {causes}")
        return str(self.backend)

    def __str__(self) -> str:
        because = self.chosen and self.chosen.estimate.because
        own = f"{self.backend}, because {because}" if because else self.backend or "the reference"
        return own + self.describe_reasons()

    def describe_reasons(self) -> str:
        return "".join(
            f"\n  not {name}: {why}" for name, all in self.reasons.items() for why in all
        )


@dataclasses.dataclass(frozen=True)
class Selector(Generic[Problem]):
    operation: str
    backends: Mapping[str, Backend[Problem]]
    features: Callable[[Problem, Policy], Sequence[str]]
    phrases: Mapping[str, str]  # The user's words for features whose names are internal.
    # Describes all that a call's time depends on. It gives None if that includes the data.
    call: Callable[[Problem, Policy], str | None]

    def why_not(
        self, name: str, problem: Problem, policy: Policy, passes: Sequence[Pass]
    ) -> list[Reason]:
        """The reasons why a back end may not or cannot run these passes."""
        if disabled := [reason for own, reason in policy.disabled if own == name]:
            return disabled
        backend = self.backends[name]
        lacking = backend.support.why_not(self.features(problem, policy), passes, self.phrases)
        return backend.why_not(problem, policy, passes) + lacking

    def choose(
        self, problem: Problem, policy: Policy, needed: Sequence[Pass], running: Sequence[Pass] = ()
    ) -> Choice:
        """Chooses the first back end that can run all the passes that the call may need.

        If that has kernels and the choice is automatic, the best estimate wins instead, among
        the candidates that can run the pass that is `running` now.
        """
        reasons: dict[str, Sequence[Reason]] = {}
        for first in policy.order:
            if not (against := self.why_not(first, problem, policy, needed)):
                break
            reasons[first] = against
        else:
            return Choice(self.operation, reasons)
        name, candidate = first, self.backends[first].candidates(problem, policy, False)[0]
        if ranks := policy.automatic and self.backends[first].has_kernels:
            name, candidate = self._fastest(problem, policy, running or needed)
        choice = self._choice(problem, policy, needed, name, candidate, reasons)
        return dataclasses.replace(choice, basis="estimated") if ranks else choice

    def rivals(
        self, problem: Problem, policy: Policy, passes: Sequence[Pass]
    ) -> dict[str, tuple[str, Candidate]]:
        """The candidates that a measurement may choose, by name, each with its back end."""
        able = [
            each for each in self._able(problem, policy, passes) if not each[1].estimate.drawback
        ]
        most = _HOPELESS * min((each.estimate.cycles for _, each in able), default=0)
        return {each.name: (name, each) for name, each in able if each.estimate.cycles <= most}

    def tuning_key(self, choice: Choice, problem: Problem, policy: Policy) -> str | None:
        """The call's name in a tuning file, or None if measurements do not apply to it."""
        arithmetic = policy.arithmetic
        # In the 8-bit mode, the candidates' results differ by more than rounding.
        if not choice.basis or arithmetic.allows_8_bits or not (call := self.call(problem, policy)):
            return None
        mode = arithmetic.format or arithmetic.precision.name.lower()
        return f"{call}; {mode} precision" + "; deterministic" * policy.deterministic

    def measured(
        self,
        choice: Choice,
        problem: Problem,
        policy: Policy,
        passes: Sequence[Pass],
        without: Collection[str] = (),
    ) -> Choice:
        """Revises an estimated choice by any measurements of the call on this GPU."""
        key = self.tuning_key(choice, problem, policy) if policy.tuning.entries else None
        if not (key and policy.device and (entry := policy.tuning.find(policy.device.kind, key))):
            return choice
        rivals = self.rivals(problem, policy, passes)
        if faster := [each for each in entry.faster if each in rivals and each not in without]:
            name, candidate = rivals[faster[0]]
            candidate = candidate._replace(estimate=Estimate(0, "it measured fastest"))
            choice = self._choice(problem, policy, passes, name, candidate, {})
        elif entry.faster or choice.candidate.name not in entry.estimate.split(THEN):
            return choice
        return dataclasses.replace(choice, basis="measured")

    def _choice(
        self,
        problem: Problem,
        policy: Policy,
        needed: Sequence[Pass],
        name: str,
        candidate: Candidate,
        reasons: Mapping[str, Sequence[Reason]],
    ) -> Choice:
        """The choice of this candidate. `reasons` are those that are known already."""
        because = candidate.estimate.because or "it is the fastest that can run this call"
        preferred = [Reason(f"{name} is preferred: {because}.")]
        reasons = {
            each: reasons.get(each) or self.why_not(each, problem, policy, needed) or preferred
            for each in policy.order[: policy.order.index(name)]
        }
        return Choice(self.operation, reasons, name, candidate, self.backends[name].has_kernels)

    def _able(
        self, problem: Problem, policy: Policy, passes: Sequence[Pass]
    ) -> list[tuple[str, Candidate]]:
        """Every candidate that can run these passes, with its back end and its estimate."""
        return [
            (name, candidate)
            for name in policy.order
            if not self.why_not(name, problem, policy, passes)
            for candidate in self.backends[name].candidates(problem, policy, True)
        ]

    def _fastest(
        self, problem: Problem, policy: Policy, passes: Sequence[Pass]
    ) -> tuple[str, Candidate]:
        able = self._able(problem, policy, passes)
        (name, best), *others = sorted(
            able, key=lambda each: (each[1].estimate.drawback, each[1].estimate.cycles)
        )
        if best.estimate.because or not others or others[0][1].estimate.drawback:
            return name, best
        second = others[0][1]
        own, other = (each.estimate.cycles / CYCLES_PER_MICROSECOND for each in (best, second))
        because = f"it should take {own:,.0f} us, and {second.name} {other:,.0f}"
        return name, best._replace(estimate=best.estimate._replace(because=because))

    def can_use(
        self, name: str, problem: Problem, policy: Policy, passes: Sequence[Pass], debug: bool
    ) -> bool:
        """Whether there is no reason against a back end. With `debug` it logs each."""
        reasons = self.why_not(name, problem, policy, passes)
        for reason in reasons if debug else ():
            logger.warning("%s %s cannot run: %s", name, self.operation, reason)
        return not reasons


_warned: set[str] = set()
# Silences warnings while a call is planned that may never run.
quietly = jax.make_user_context(False)


def warn_once(message: str, topic: str | None = None) -> None:
    """Warns the first time that `topic`, by default the message itself, comes up."""
    if (topic or message) not in _warned and not quietly.value:
        _warned.add(topic or message)
        warnings.warn(message, stacklevel=2)
