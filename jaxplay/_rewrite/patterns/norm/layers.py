"""Joins each convolution to the step before it, and to the norm after it, while a jaxpr is walked.

A step's result is first computed alone. If a convolution then reads it before anything else does,
the two run again as one layer, whose result all later readers get. So that convolution's input
gradient comes last in the backward, and can add the cotangents from the other readers.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from jaxplay._codegen.elementwise import RESHAPES
from jaxplay._dispatch.settings import Policy
from jaxplay._jaxpr.jaxprs import Equation, Variable
from jaxplay._jaxpr.sharding_types import varying_over
from jaxplay._jaxpr.walker import is_derivative, opened
from jaxplay._ops.conv import derivatives
from jaxplay._ops.conv.api.conv import convolve, for_kernels
from jaxplay._ops.conv.backends import select
from jaxplay._ops.conv.norm import layer, moments
from jaxplay._ops.conv.norm.layer import Conv, Layer
from jaxplay._ops.conv.norm.moments import Moments
from jaxplay._ops.conv.norm.step import EARLIER, Step, StepOperands
from jaxplay._ops.conv.operands import Operands
from jaxplay._ops.conv.spec import ChannelPass, Problem, Role, Spec
from jaxplay._precision import mode
from jaxplay._rewrite.narrowing import OPT_OUT
from jaxplay._rewrite.patterns.arranging import as_type
from jaxplay._rewrite.patterns.axes import count, keeps_order
from jaxplay._rewrite.patterns.images import CONVOLUTIONS, Images
from jaxplay._rewrite.patterns.norm.finder import Match
from jaxplay._rewrite.patterns.pattern import Body

_MOVES = {*RESHAPES, "pad", "slice", "rev", "concatenate", "convert_element_type"}
_SLICES = ("slice", "dynamic_slice", "gather")


class Earlier(NamedTuple):
    """A step whose result is `var`, which holds these images."""

    var: Variable
    images: Images
    step: Step
    operands: StepOperands

    def as_declared(self, result: jax.Array) -> jax.Array:
        """Gives a channels-last result the variable's type."""
        aval = self.var.aval
        array = as_type(result, self.images.axes, self.images.layout, aval)
        return varying_over(aval.manual_axis_type.varying, array)


class Layers:
    def __init__(self, body: Body, policy: Policy, norms: Sequence[Match]) -> None:
        self._body, self._policy, self._roots = body, policy, {each.root for each in norms}
        self._steps: dict[Variable, Earlier] = {}  # Those that no convolution has taken.
        self._before_norms: dict[Variable, Earlier] = {}  # Those that a backward can run again.
        # The arrays whose moments a norm needs, and those that a layer has summed on the way.
        self._wanted = {var: (x, images) for x in reversed(norms) for var, images in x.parts}
        self._moments: dict[Variable, Moments] = {}

    def moments(self, norm: Match) -> Moments:
        """The moments of a norm's input. A part that no layer has summed is read once more."""
        own, parts = ChannelPass(moments=True, per_image=norm.per_image), []
        for var, images in norm.parts:
            known = self._moments.get(var) if self._wanted[var][1].reads_as(images) else None
            rows = count(images.batch) if norm.per_image else 1
            # A lone array's moments serve as well if they are those of each image.
            fits = known is not None and rows <= len(known.mean)
            if known is None or not fits or (len(norm.parts) > 1 and rows < len(known.mean)):
                array = images.channels_last(self._body.read(var), images.layout)
                known = moments.of_array(own, array, self._policy)
            parts.append(known)
        if len(parts) == 1:
            return parts[0]
        return Moments(*(jnp.concatenate(each, axis=1) for each in zip(*parts)))

    def normalise(self, norm: Match, own: Earlier) -> jax.Array:
        """Computes a norm's result alone."""
        wanted, before = None, self._before_norms.get(norm.root)
        if before is not None and before.images.reads_as(norm.images):
            arrays = {name: before.operands[each] for name, each in EARLIER.items()}
            step = own.step._replace(earlier=before.step)
            own = own._replace(step=step, operands=own.operands.replace(**arrays))
        elif own.var in self._roots and "residual" not in own.operands:
            self._before_norms[own.var] = own
        if own.var in self._roots:
            wanted = self._moments_wanted(own.var, own.images)
        else:
            self._steps[own.var] = own
        result = self._run(Layer(self._policy, own.step, None, wanted), own, Operands(), own.var)
        assert result.of_step is not None
        return own.as_declared(result.of_step)

    def take(
        self, conv: Equation, var: Variable, given: Images, problem: Problem, policy: Policy
    ) -> Earlier | None:
        """Takes the step that gave a convolution's input, if the convolution is its first reader.

        `var` holds the images that it is `given`. Without a step, other readers are reason enough
        for a layer.
        """
        graph, place = self._body.graph, self._body.graph.places[conv] - 1
        while var not in self._steps and len(graph.readers[var]) == 1:
            if var not in graph.producers or not keeps_order(graph.producers[var][0]):
                return None
            if isinstance(var := graph.producers[var][0].invars[0], Literal):
                return None
        readers, images, eqns = graph.readers[var], given.reshaped(var.aval), graph.jaxpr.eqns
        earlier = (eqns[each] for each in readers if each < place)
        if images is None or not all(map(_only_moves, earlier)):
            return None
        found = self._steps.pop(var, None)
        if found is not None and not found.images.reads_as(images):
            return None
        if found is not None and "result" not in found.operands:
            return found
        if not _may_join_without_norm(conv, problem) or not _runs_pass(problem, policy):
            return None
        # The cotangent of a slice is mostly zeros, which are not worth storing and reading.
        slices = {i for i in readers if i < len(eqns) and eqns[i].primitive.name in _SLICES}
        if found is None and max(readers - slices, default=place) > place:
            array = images.channels_last(self._body.read(var), images.layout)
            operands = StepOperands(result=array, carrier=array)
            found = Earlier(var, images, Step(None, var.aval.dtype), operands)
        return found

    def convolve(
        self,
        conv: Equation,
        earlier: Earlier | None,
        x: Operands,
        spec: Spec,
        policy: Policy,
        result: Variable,
        given: Images,
    ) -> jax.Array:
        """Runs a convolution, and returns the images that it has `given`, with their channels last.

        `result` is the variable that holds those after the epilogue.
        """
        aval, images = given.aval, given.reshaped(result.aval)
        problem, wanted, defers = Problem.of(Role.OUTPUT, spec, x, aval.dtype), None, False
        if images is not None and result in self._wanted:
            wanted = self._moments_wanted(result, images)
        elif images is not None and _may_join_without_norm(conv, problem):
            defers = _can_defer(problem) and self._leads_to_convolution(result)
        if earlier is None and wanted is None and not defers:
            return convolve(x, spec, policy, aval.dtype)

        select.choose(policy, problem).require(policy)
        x = for_kernels(x, aval.dtype)
        own = Layer(policy, earlier and earlier.step, Conv(spec, aval.dtype, defers), wanted)
        results = self._run(own, earlier, x.replace(input=None) if earlier else x, result)
        assert results.of_conv is not None
        if earlier is not None and results.of_step is not None:
            self._body.arrays[earlier.var] = earlier.as_declared(results.of_step)
        if images is not None and defers:
            arrays = dict.fromkeys(("input", "carrier"), results.deferred)
            bias = x["bias"][None] if "bias" in x else None
            operands = StepOperands(**arrays, shift=bias, result=results.of_conv)
            self._steps[result] = Earlier(
                result, images, Step(spec.activation, aval.dtype), operands
            )
        return results.of_conv

    def _run(
        self, own: Layer, earlier: Earlier | None, x: Operands, result: Variable
    ) -> layer.Results:
        with beyond_autocast():
            results = layer.run(own, earlier.operands if earlier else StepOperands(), x)
        if results.moments is not None:
            self._moments[result] = results.moments
        return results

    def _moments_wanted(self, var: Variable, images: Images) -> ChannelPass | None:
        norm, wanted = self._wanted.get(var, (None, images))
        return ChannelPass(True, norm.per_image) if norm and wanted.reads_as(images) else None

    def _leads_to_convolution(self, var: Variable) -> bool:
        """Whether the variable's first reader is a convolution, or may be a step towards one."""
        graph = self._body.graph
        while (first := min(graph.readers[var], default=None)) not in (None, len(graph.jaxpr.eqns)):
            eqn = graph.jaxpr.eqns[first]
            if not _only_moves(eqn) or not eqn.outvars:
                return _convolves(eqn) and eqn.invars[0] is var
            var = eqn.outvars[0]
        return False


def _can_defer(problem: Problem) -> bool:
    """Whether the epilogue's backward is a bias's sum and a slope, and has no faster way."""
    if problem.activation is None:
        return "bias" in problem.features
    return len(problem.activation.arguments) == 1 and not derivatives.is_cheap(problem)


def _may_join_without_norm(conv: Equation, problem: Problem) -> bool:
    """Whether a backward may still follow, and no enclosing `autocast` is to change the types."""
    has_final_types = mode.autocast_type.value is None or problem.result_dtype.itemsize == 2
    return has_final_types and not is_derivative(conv)


def _runs_pass(forward: Problem, policy: Policy) -> bool:
    """Whether the input gradient's own kernel would run a pass. Otherwise XLA's is as good."""
    features = tuple(name for name in forward.features if name == "padding_mode")
    changes = {"role": Role.INPUT, "result_dtype": forward.dtype, "activation": None}
    gradient = dataclasses.replace(forward, features=features, **changes)  # type: ignore[arg-type]
    gradient = gradient.with_pass(ChannelPass(moments=False, per_image=False))
    return select.fuses_pass(select.choose(policy, gradient), gradient, policy)


def _convolves(eqn: Equation) -> bool:
    if eqn.primitive.name == "jit":
        return any(each.primitive.name in CONVOLUTIONS for each in opened(eqn.params["jaxpr"]).eqns)
    return eqn.primitive.name in CONVOLUTIONS


def _only_moves(eqn: Equation) -> bool:
    """Whether the equation may be a step of a reshape or a pad, on the way to a convolution."""
    if eqn.primitive.name == "jit":
        return all(map(_only_moves, opened(eqn.params["jaxpr"]).eqns))
    return eqn.primitive.name in _MOVES


def beyond_autocast() -> contextlib.AbstractContextManager[object]:
    """Keeps out an enclosing `autocast`, which chose the types in `Accelerate.trace`."""
    is_inside = mode.autocast_type.value is not None
    return jax.named_scope(OPT_OUT) if is_inside else contextlib.nullcontext()
