"""`accelerate`'s rewrite of the norms in one jaxpr.

A norm's own equations stay. Its statistics and its result get new values, which leaves the rest as
dead code.
"""

import functools
from collections.abc import Sequence

import jax

from jaxplay._cuda.device import why_not_ampere
from jaxplay._dispatch.settings import Policy
from jaxplay._jaxpr.jaxprs import Equation
from jaxplay._jaxpr.walker import Nested, bind
from jaxplay._ops.conv.backends import select
from jaxplay._ops.conv.norm.step import Step
from jaxplay._rewrite.patterns import images
from jaxplay._rewrite.patterns.norm import declined, finder
from jaxplay._rewrite.patterns.norm.collapsing import Collapsed
from jaxplay._rewrite.patterns.norm.enclosed import EnclosedNorms
from jaxplay._rewrite.patterns.norm.finder import Match, Output
from jaxplay._rewrite.patterns.norm.layers import Earlier, Layers, beyond_autocast
from jaxplay._rewrite.patterns.pattern import Body, Pattern


class Norms(Pattern):
    op, primitives = "norm", images.CONVOLUTIONS

    @staticmethod
    def read_settings() -> Policy | None:
        """The policy, or None where no kernel can run and XLA's own fusions should stay."""
        policy = select.current_policy()
        allowed = policy.allowed - {"xla", "fft"}
        return policy if allowed and not why_not_ampere(policy.device) else None

    @staticmethod
    def prepared(jaxpr: Nested, settings: Policy | None) -> Nested:
        return jaxpr if settings is None else finder.with_sums_inlined(jaxpr, images.Shapes(jaxpr))

    def __init__(self, body: Body, settings: Policy | None) -> None:
        super().__init__(body, settings)
        graph, matches = body.graph, []
        self._declined: dict[Equation, str] = {}
        self._enclosed: EnclosedNorms | None = None
        if settings is not None and (shapes := images.Shapes(graph.jaxpr)).sizes:
            taken = body.taken | body.dead
            matches = finder.find(graph, shapes, taken, body.also_read)
            self._declined = declined.scopes(graph, shapes, taken)
            self._enclosed = EnclosedNorms(shapes)
            body.taken.update(taken - body.dead)
        self.layers = None if settings is None else Layers(body, settings, matches)
        self._statistics = {x.eqn: (match, x) for match in matches for x in match.statistics}
        self._outputs = {graph.producers[x.var][0]: (m, x) for m in matches for x in m.outputs}
        self._collapsed = functools.cache(self._collapse)

    def rewrite(self, eqn: Equation) -> Sequence[jax.Array] | None:
        if eqn in self._statistics:
            match, statistic = self._statistics[eqn]
            with beyond_autocast():
                return [self._collapsed(match).statistic(statistic)]
        if eqn in self._outputs:
            with beyond_autocast():
                return [self._normalise(*self._outputs[eqn])]
        if eqn in self._declined:
            with jax.named_scope(self._declined[eqn]):
                return bind(eqn, *map(self.body.read, eqn.invars))
        if self._enclosed is not None and self._enclosed.holds(eqn):
            marked = self._enclosed.marked(eqn)
            return self.body.walker.run_as_declared(marked, self.body.operands(eqn))
        return None

    def _collapse(self, match: Match) -> Collapsed:
        assert self.layers is not None
        array = match.images.channels_last(self.body.read(match.root), match.images.layout)
        return Collapsed(match.images, array, self.layers.moments(match), self.body.recomputed)

    def _normalise(self, match: Match, output: Output) -> jax.Array:
        assert self.layers is not None
        with_reach, fold, var = self.settings.arithmetic.allows_8_bits, output.fold, output.var
        operands = self._collapsed(match).operands(output.form, with_reach)
        if fold is not None and "residual" in fold.operands:
            residual = self.body.read(fold.operands["residual"].var)
            operands = operands.replace(
                residual=match.images.channels_last(residual, output.layout)
            )
        own = images.Images(match.images.axes, output.layout, var.aval)
        step = Step(fold.activation if fold else None, var.aval.dtype)
        return self.layers.normalise(match, Earlier(var, own, step, operands))


def layers_of(body: Body) -> Layers | None:
    """The layers of the jaxpr that is being walked, or None if norms stay as they are."""
    return body.patterns[Norms].layers if Norms in body.patterns else None
