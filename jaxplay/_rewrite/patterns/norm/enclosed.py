"""Marks the norms in a call or a loop that has no convolution, so that `explain` lists them.

No kernel is there to take their sums, so they stay as they are.
"""

from collections.abc import Mapping, Sequence

import jax
from jax.extend.core import ClosedJaxpr

from jaxplay._jaxpr.graph import Graph
from jaxplay._jaxpr.jaxprs import Equation, Jaxpr
from jaxplay._jaxpr.walker import Nested, ResultUses, Value, Walker, kind_of, nested_jaxprs
from jaxplay._rewrite.patterns.images import Shapes, may_sum_images
from jaxplay._rewrite.patterns.norm import declined, finder

_ENCLOSING = ("jit", "remat2", "scan", "while", "cond")


class EnclosedNorms(Walker):
    """Finds norms by the `shapes` of the convolutions outside."""

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self._shapes = shapes

    def holds(self, eqn: Equation) -> bool:
        if kind_of(eqn) not in _ENCLOSING or not may_sum_images(self._shapes, eqn):
            return False
        nested = nested_jaxprs(eqn)
        if any(Shapes(each).sizes for each in nested):
            return False
        graphs = (Graph(finder.with_sums_inlined(each, self._shapes)) for each in nested)
        has_norm = any(declined.last_sums(graph, self._shapes) for graph in graphs)
        return has_norm or any(map(self.finds, nested))

    def marked(self, eqn: Equation) -> ClosedJaxpr:
        """A jaxpr of the equation alone, in which each norm's last sum has a scope."""

        def call(*arrays: jax.Array) -> list[jax.Array]:
            results = self.enter(eqn, list(map(Value, arrays)), (None,) * len(eqn.outvars))
            return [each.array for each in results]

        return jax.make_jaxpr(call)(*(var.aval for var in eqn.invars))

    def run(self, jaxpr: Nested, inputs: Sequence[Value], asked: ResultUses) -> list[Value]:
        return super().run(finder.with_sums_inlined(jaxpr, self._shapes), inputs, asked)

    def prepare(self, jaxpr: Jaxpr, asked: ResultUses) -> Mapping[Equation, str]:
        return declined.scopes(Graph(jaxpr), self._shapes, otherwise="no_convolution")

    def equation(
        self, eqn: Equation, inputs: list[Value], prepared: Mapping[Equation, str]
    ) -> list[Value]:
        if eqn in prepared:
            with jax.named_scope(prepared[eqn]):
                return self.unchanged(eqn, inputs)
        if self.holds(eqn):
            return self.enter(eqn, inputs, (None,) * len(eqn.outvars))
        return self.unchanged(eqn, inputs)
