"""Compiles, checks and times the candidates for one call."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxplay._dispatch.operations import Trial
from jaxplay._dispatch.select import logger, quietly
from jaxplay._dispatch.tuning.table import Entry, Table
from jaxplay._jaxpr.jaxprs import Equation
from jaxplay._tools.explain import timing

# The most that a rival's results may differ from the estimate's, by norm.
_TOLERANCE, _TOLERANCE_IN_TRUE_FLOAT32 = 3e-2, 1e-4

Compiled = Callable[..., Any]


class Checks(NamedTuple):
    """The programs that make a call's operands, and that compare two candidates' results."""

    operands: Compiled
    difference: Compiled


@dataclasses.dataclass(frozen=True)
class Contest:
    gpu: str
    call: str
    trial: Trial
    eqn: Equation

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.trial.estimate, *self.trial.rivals]))

    def compile(self, name: str) -> Compiled | None:
        """The call on one candidate, chosen just as a measurement would choose it."""
        estimate = self.trial.estimate
        times: dict[str, float | None] = {estimate: 2, name: 1}
        table = Table([Entry(self.gpu, self.call, estimate, times)])
        policy = dataclasses.replace(self.eqn.params["policy"], tuning=table)
        run = jax.jit(lambda sets: [self.trial.run(policy, *arrays) for arrays in sets])
        with quietly(True):
            return self._unless_it_fails(
                name, lambda: run.lower([self._types] * timing.repeats(self.eqn)).compile()
            )

    def compile_checks(self) -> Checks:
        """Each takes about as long to compile as a candidate, so they are built beside those."""
        run = functools.partial(self.trial.run, self.eqn.params["policy"])
        with quietly(True):
            results = jax.eval_shape(run, *self._types)
        operands = jax.jit(functools.partial(timing.operands, self.eqn))
        return Checks(operands.lower().compile(), _difference.lower(results, results).compile())

    @property
    def _types(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in self.eqn.invars]

    def measure(self, checks: Checks, compiled: Sequence[Compiled | None]) -> Entry:
        """Times the candidates that agree with the estimate's, which is the first."""
        sets = [checks.operands()] * timing.repeats(self.eqn)
        is_exact = self.eqn.params["policy"].arithmetic.is_true_float32(sets[0][0].dtype)
        tolerance = _TOLERANCE_IN_TRUE_FLOAT32 if is_exact else _TOLERANCE
        (estimate, first), *rivals = zip(self.names, compiled)
        assert first is not None
        wanted, right = first(sets)[0], {estimate: first}

        def agrees(function: Compiled) -> bool:
            return bool(checks.difference(function(sets)[0], wanted) <= tolerance)

        for name, function in rivals:
            if function and self._unless_it_fails(name, functools.partial(agrees, function)):
                right[name] = function
        times = {name: float(f"{x:.4g}") for name, x in timing.in_turns(right, sets).items()}
        return Entry(self.gpu, self.call, estimate, {name: times.get(name) for name in self.names})

    def _unless_it_fails(self, name: str, step: Callable[[], Any]) -> Any:
        """A rival that XLA or cuDNN refuses, or that runs out of memory, only loses."""
        try:
            return step()
        except (RuntimeError, ValueError) as error:
            if name == self.trial.estimate:
                raise
            logger.info("%s failed on %s: %s", name, self.call, error)
            return None


@jax.jit
def _difference(got: Sequence[jax.Array], wanted: Sequence[jax.Array]) -> jax.Array:
    """The largest relative error.

    A result that is smaller than the first may hold only rounding, so it is measured against that.
    """

    def size(array: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.mean(jnp.where(jnp.isfinite(array), array, 0) ** 2))

    got, wanted = ([each.astype(np.float32) for each in side] for side in (got, wanted))
    floor, errors = jnp.maximum(size(wanted[0]), np.finfo(np.float32).tiny), []
    for ours, theirs in zip(got, wanted):
        is_alike = jnp.all(jnp.isfinite(ours) == jnp.isfinite(theirs))
        error = size(ours - theirs) / jnp.maximum(size(theirs), floor)
        errors.append(jnp.where(is_alike, error, np.inf))
    return jnp.stack(errors).max()
