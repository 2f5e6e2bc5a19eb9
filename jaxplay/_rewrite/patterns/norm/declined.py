"""Finds the norms over space that `accelerate` leaves as they are, so that `explain` can say why.

The search is far looser than the one that fuses them: a sum over all of some images' pixels, whose
result goes on to a square root. `accelerate` puts each such sum in a scope that names the reason.
"""

from collections.abc import Container

from jaxplay._jaxpr.graph import Graph, Source
from jaxplay._jaxpr.jaxprs import Equation
from jaxplay._jaxpr.walker import in_scope, is_derivative
from jaxplay._ops.conv.backends.limits import KERNEL_TYPES
from jaxplay._rewrite.patterns.axes import MOVES
from jaxplay._rewrite.patterns.images import Shapes
from jaxplay._sharding.split import hidden_axes

_SCOPE = "jaxplay_norm_with_"
_REASONS = {
    "derivative": "JAX has differentiated it already. Write grad(accelerate(f)).",
    "type": "kernels take float16, bfloat16 and float32 alone.",
    "mesh": "kernels cannot be split over automatic mesh axes beside explicit or manual ones.",
    "mask": "it has a mask, and kernels sum over every pixel.",
    "no_convolution": "it is in a checkpoint, a loop or a large jit that holds no convolution.",
    "other_form": (
        "accelerate knows only sums of an array and of its square, and then a scale and a shift "
        "that are the same at every pixel."
    ),
}
_FARTHEST = 24  # The most equations between a sum and its square root, or its mask.


def scopes(
    graph: Graph, shapes: Shapes, taken: Container[Equation] = (), otherwise: str = "other_form"
) -> dict[Equation, str]:
    """The scope for each of the `last_sums`. `otherwise` names the reason if a sum shows none."""
    sums = last_sums(graph, shapes, taken)
    return {eqn: _SCOPE + (_obstacle(graph, eqn) or otherwise) for eqn in sums}


def last_sums(graph: Graph, shapes: Shapes, taken: Container[Equation] = ()) -> list[Equation]:
    """The last sum of each norm that is not `taken`."""
    by_root = {
        root: eqn
        for eqn in graph.jaxpr.eqns
        if eqn.primitive.name == "reduce_sum" and eqn not in taken
        if shapes.spans_space(eqn.invars[0].aval.shape, eqn.params["axes"])
        if (root := _square_root_after(graph, eqn)) is not None
    }
    return list(by_root.values())


def reason(eqn: Equation) -> str | None:
    """Why `accelerate` left the norm that this sum belongs to, if it did."""
    found = (text for name, text in _REASONS.items() if in_scope(eqn, _SCOPE + name))
    return None if in_scope(eqn, "transpose") else next(found, None)


def _square_root_after(graph: Graph, start: Equation) -> Equation | None:
    eqns, whole, reached = graph.jaxpr.eqns, start.invars[0].aval.size, [start]
    for eqn in reached:  # The list grows as it is read.
        if eqn.primitive.name in ("sqrt", "rsqrt", "pow"):
            return eqn
        places = (place for var in eqn.outvars for place in graph.readers[var] if place < len(eqns))
        for later in (eqns[place] for place in places):
            is_small = all(getattr(var.aval, "size", whole) != whole for var in later.outvars)
            if is_small and later not in reached and len(reached) < _FARTHEST:
                reached.append(later)
    return None


def _obstacle(graph: Graph, eqn: Equation) -> str | None:
    aval = eqn.invars[0].aval
    if is_derivative(eqn):
        return "derivative"
    if aval.dtype not in KERNEL_TYPES:
        return "type"
    if hidden_axes(aval.sharding.mesh):
        return "mesh"
    return "mask" if _is_masked(graph.source(eqn.invars[0])) else None


def _is_masked(summed: Source) -> bool:
    """Whether the terms of a sum are picked, or multiplied, by booleans."""
    if summed.op not in ("select_n", "mul"):
        return False
    pending = list(summed.operands[:1] if summed.op == "select_n" else summed.operands)
    for source in pending:
        if source.aval.dtype == bool:
            return True
        if source.op in (*MOVES, "convert_element_type") and len(pending) < _FARTHEST:
            pending += source.operands
    return False
