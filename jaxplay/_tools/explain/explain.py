"""`explain`: finds every product in a function, and where the user's code asks for it."""

import dataclasses
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.interpreters import partial_eval

from jaxplay._cuda.device import Device, current_device
from jaxplay._dispatch import operations, predict
from jaxplay._jaxpr.jaxprs import Equation
from jaxplay._jaxpr.walker import (
    Nested,
    Walker,
    in_scope,
    kind_of,
    nested_jaxprs,
    opaque_jaxprs,
    opened,
)
from jaxplay._rewrite.narrowing import OPT_OUT
from jaxplay._rewrite.patterns.norm import declined
from jaxplay._rewrite.transform import Arguments, call_pure, separate
from jaxplay._sharding import survey
from jaxplay._tools.explain import stock
from jaxplay._tools.explain.advice import UNKNOWN_FORM, Adviser
from jaxplay._tools.explain.report import Report, Row
from jaxplay._tools.explain.softmaxes import Softmaxes

_OWN = tuple(os.path.dirname(path) + os.sep for path in (jax.__file__, Path(__file__).parents[1]))
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})

stock.register_all()


def _source(eqn: Equation) -> str | None:
    """The innermost line of the user's own code, within the function that was traced."""
    traceback = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        name = frame.file_name
        if name.startswith(_OWN) and frame.function_name.startswith("trace_to_jaxpr"):
            break
        if not name.startswith((*_OWN, *_LIBRARIES, "<frozen")) and "-packages" not in name:
            return f"{_cell_or_file(name)}:{frame.line_num}"
    return None


def _scopes(eqn: Equation) -> list[str]:
    """The names that the model gave, without those of transformations and of `jnp.einsum`."""
    stack = (x.name for x in eqn.source_info.name_stack.stack if type(x).__name__ == "Scope")
    return [x for x in stack if "->" not in x and not x.startswith(("jaxplay_", "rematted_"))]


def _cell_or_file(name: str) -> str:
    """The label of a Jupyter cell, whose file name is temporary, or else the file's name."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    label = shell and getattr(shell.compile, "format_code_name", lambda _: None)(name)
    return label[1] if label else name


class _Place(NamedTuple):
    source: str = "unknown"
    scopes: tuple[str, ...] = ()
    calls: int = 1
    is_exempt: bool = False  # It lies inside `full_precision`.
    in_attention: Mapping[Equation | None, str] = {}  # See `Adviser`.
    opaque: str | None = None  # The enclosing operation whose body the rewrites cannot enter.


def _row(
    eqn: Equation, device: Device | None, place: _Place, adviser: Adviser, shares: survey.Found
) -> Row:
    describe = operations.BY_PRIMITIVE[eqn.primitive.name].describe
    facts, arrays = describe(eqn, device), [var.aval for var in (*eqn.invars, *eqn.outvars)]
    local = None
    if share := shares.get(survey.key(eqn.primitive.name, arrays[: len(eqn.invars)], eqn.params)):
        operands = [types.SimpleNamespace(aval=each) for each in share.operands]
        local = eqn.replace(invars=operands, params={**eqn.params, **share.changes})
        facts = dataclasses.replace(describe(local, device), flops=facts.flops)
    calls, reasons = place.calls, [*facts.cores.reasons, *facts.reasons]
    if place.is_exempt:
        reasons = [each for each in reasons if each != predict.USE_16_BITS]
    if place.opaque:
        reasons = [each for each in reasons if each != predict.USE_16_BITS]
        reasons.append(
            f"it is inside `{place.opaque}`, which accelerate and autocast cannot enter."
        )
    elif eqn in place.in_attention or eqn in adviser.beside_softmax:
        # Its sizes are sequence lengths, which the user cannot pad.
        reasons = [each for each in reasons if not each.endswith(predict.PAD)]
        reasons.append(place.in_attention.get(eqn, UNKNOWN_FORM))
    if eqn.primitive.name == "conv_general_dilated" and device is not None and not place.opaque:
        reasons += adviser.for_conv(eqn)
    if share and share.repeated:
        reasons.append(share.repeated)
    return Row(
        op=facts.op,
        name="/".join(place.scopes),
        source=place.source,
        shapes=tuple(facts.shapes or (tuple(x.shape) for x in arrays[: facts.operands])),
        dtype=operations.operand_type(eqn, facts.operands).name,
        backend=facts.backend,
        tensor_cores=facts.cores.format,
        predicted=facts.backend in ("xla", "math") and device is not None,
        calls=calls,
        flops=calls * int(facts.flops),
        bytes=calls * sum(x.size * x.dtype.itemsize for x in arrays),
        reasons=tuple(reasons),
        equation=eqn,
        choice=facts.choice,
        share=local,
    )


class Explain(Walker):
    """A walker that collects a `Row` for each product, and evaluates nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.primitives = frozenset(operations.BY_PRIMITIVE)
        self.rows: list[Row] = []
        self.shares: survey.Found = {}
        self._device = current_device()
        self.adviser = Adviser(self._device)

    def holds(self, eqn: Equation) -> bool:
        if eqn.primitive.name == "reduce_sum":
            return declined.reason(eqn) is not None
        return super().holds(eqn) or any(map(self.finds, opaque_jaxprs(eqn)))

    def search(self, jaxpr: Nested, place: _Place) -> None:
        # An attention may begin in the caller, and have only a product here.
        in_attention = {**self.adviser.in_attention(jaxpr), **place.in_attention}
        for eqn in filter(self.holds, opened(jaxpr).eqns):
            own = _Place(
                _source(eqn) or place.source,
                (*place.scopes, *_scopes(eqn)),
                place.calls * (eqn.params["length"] if eqn.primitive.name == "scan" else 1),
                place.is_exempt or in_scope(eqn, OPT_OUT),
                in_attention,
                place.opaque,
            )
            if eqn.primitive.name in self.primitives:
                self.rows.append(_row(eqn, self._device, own, self.adviser, self.shares))
            for nested in self._taken(eqn):
                self.search(nested, own)
            for nested in opaque_jaxprs(eqn):
                self.search(nested, own._replace(opaque=own.opaque or kind_of(eqn)))

    def _taken(self, eqn: Equation) -> list[Nested]:
        branches, platforms = nested_jaxprs(eqn), eqn.params.get("branches_platforms")
        if not platforms:
            return branches
        platform = "cpu" if self._device is None else self._device.platform
        return [next(b for b, own in zip(branches, platforms) if own is None or platform in own)]


def explain(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Report:
    """Lists the matmuls, convolutions and attentions of `fn(*args, **kwargs)`, without running it.

    Under `accelerate` it also says where each norm is summed, or why it is not fused.
    Pass `jax.grad(fn)` for those of the gradient. Arrays may be `jax.ShapeDtypeStruct`s. Under
    `backends.cuda.assume_device` it answers for that GPU, on any machine. With sharded arguments it
    also compiles `fn`, without the kernels, to see what each device would run.

    Args:
        fn: Any JAX function, or a model.
        *args: Its arguments. Those that are not arrays are static.
        **kwargs: Likewise.

    Returns:
        A report, which prints as a table. Its `rows` list every operation, and its `measure()`
        times them.

    Raises:
        TypeError: `fn` is not callable.
        ValueError: A shape is symbolic.

    Examples:
        >>> x, w = jnp.ones((8, 32, 32, 64), jnp.bfloat16), jnp.ones((3, 3, 64, 64), jnp.bfloat16)
        >>> with cuda.assume_device((9, 0)):
        ...     (row,) = jaxplay.explain(jaxplay.conv, x, w).rows
        >>> row.op, row.backend, row.tensor_cores
        ('conv', 'implicit_gemm', 'bfloat16')
    """
    function, leading = separate(fn)
    arguments = Arguments(((*leading, *args), kwargs))
    sizes = (n for x in jax.tree.leaves((arguments.arrays, arguments.state)) for n in np.shape(x))
    if any(map(jax.export.is_symbolic_dim, sizes)):
        raise ValueError("explain needs concrete shapes, as sizes decide the back ends")
    walker = Explain()
    pure = functools.partial(call_pure, function, arguments.structure)
    jaxpr = walker.trace(pure, arguments.arrays, arguments.state)[0].jaxpr
    walker.shares = survey.find(pure, arguments.arrays, arguments.state)
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    walker.adviser.beside_softmax = Softmaxes(cast(Nested, live)).products
    walker.search(cast(Nested, live), _Place())
    return Report(walker.rows, current_device())
