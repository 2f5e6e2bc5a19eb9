"""Compares jaxprs by what they compute. JAX compares them by identity."""

import dataclasses
from collections.abc import Hashable

import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from jaxplay._jaxpr.jaxprs import Variable
from jaxplay._jaxpr.walker import nested_jaxprs, opened


@dataclasses.dataclass(frozen=True)
class ByStructure:
    """A jaxpr as the key of a cache. It equals any other with the same equations and literals."""

    key: Hashable
    jaxpr: ClosedJaxpr = dataclasses.field(compare=False)


def by_structure(jaxpr: ClosedJaxpr) -> ByStructure | None:
    """Returns None if the jaxpr has constants or calls, which may hide a custom derivative."""
    body = opened(jaxpr)
    if jaxpr.consts or any(map(nested_jaxprs, body.eqns)):
        return None
    defined = (*body.invars, *(var for eqn in body.eqns for var in eqn.outvars))
    numbers = {var: number for number, var in enumerate(defined)}

    def read(var: Variable) -> Hashable:
        if isinstance(var, Literal):  # Bytes tell -0.0 from 0.0, and make a NaN equal itself.
            return var.aval, np.asarray(var.val, var.aval.dtype).tobytes()
        return numbers[var]

    steps = [(eqn.primitive, repr(eqn.params), *map(read, eqn.invars)) for eqn in body.eqns]
    types = tuple(var.aval for var in defined)
    return ByStructure((types, tuple(steps), *map(read, body.outvars)), jaxpr)
