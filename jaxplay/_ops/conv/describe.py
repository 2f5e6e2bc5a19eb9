"""Describes the convolution primitives to `explain` and `tune`."""

import numpy as np

from jaxplay._cuda.device import Device
from jaxplay._dispatch import eight_bits, predict
from jaxplay._dispatch.features import TRAINING
from jaxplay._dispatch.operations import Facts, Trial, reasons_against
from jaxplay._dispatch.predict import Prediction
from jaxplay._dispatch.settings import Policy
from jaxplay._jaxpr.jaxprs import Equation
from jaxplay._ops.conv import transposed
from jaxplay._ops.conv.backends import direct, select
from jaxplay._ops.conv.backends.implicit_gemm import quantised
from jaxplay._ops.conv.operands import Operands
from jaxplay._ops.conv.spec import Problem, Role, Spec
from jaxplay._precision import float8

_OPS = {Role.OUTPUT: "conv", Role.INPUT: "conv_input_grad", Role.FILTER: "conv_filter_grad"}
_PLAIN_ARITHMETIC = Prediction(None, ("this depthwise filter is faster without tensor cores.",))
_FFT_IS_FASTER = (
    "fft would be faster, but its error and any NaN spread over a whole channel. "
    'To allow it, use math_mode("fast") or implementation="fft".'
)


def _problem(role: Role, eqn: Equation) -> Problem:
    operands = Operands.abstract(eqn.params["names"], [var.aval for var in eqn.invars])
    return Problem.of(role, eqn.params["spec"], operands, eqn.params["dtype"])


def facts(role: Role, eqn: Equation, _: Device | None) -> Facts:
    return of_problem(_problem(role, eqn), eqn.params["spec"], eqn.params["policy"])


def trial(role: Role, eqn: Equation) -> Trial:
    return trial_of(_problem(role, eqn), eqn)


def trial_of(problem: Problem, eqn: Equation) -> Trial:
    policy = eqn.params["policy"]
    choice = select.choose(policy, problem)
    key = None if problem.is_empty else select.SELECTOR.tuning_key(choice, problem, policy)
    return Trial(
        key,
        choice.candidate.name,
        list(select.SELECTOR.rivals(problem, policy, TRAINING)) if key else [],
        lambda policy, *arrays: eqn.primitive.bind(*arrays, **{**eqn.params, "policy": policy}),
    )


def of_problem(problem: Problem, spec: Spec, policy: Policy) -> Facts:
    choice, against = select.choose_to_run(policy, problem), quantised.why_not(problem, policy)
    if against is None and policy.device is not None and choice.backend != "implicit_gemm":
        against = f"it runs on {choice.backend}."
    problem = problem.under(policy)
    backend, precision = choice.require(policy), policy.arithmetic.precision
    strided, reasons = transposed.as_strided(problem), []
    if backend == "xla":
        dtype = max(problem.dtype, problem.result_dtype, key=lambda each: each.itemsize)
        cores = predict.for_conv(
            problem.group_inputs, problem.groups, dtype, precision, policy.device
        )
        reasons = reasons_against(choice, without=["fft"])
    elif backend == "fft":
        cores = Prediction(None, ("an FFT needs far fewer operations than the FLOPs shown.",))
    elif backend == "direct" and not direct.uses_tensor_cores(strided, policy):
        cores = _PLAIN_ARITHMETIC
    elif (
        backend == "direct"
        and problem.dtype == np.float32
        and not direct.rounds_to_tf32(strided, policy)
    ):
        cores = predict.THREE_TF32_PRODUCTS
    else:
        cores = predict.for_type(problem.dtype, precision, policy.device)
    if select.fft_would_win(choice, problem, policy):
        reasons.append(_FFT_IS_FASTER)
    if why := spec.why_not_fused:
        reasons.append(f"the activation runs after the kernel: {why}")
    own = Facts(
        _OPS[problem.role], 2, backend, 2 * problem.multiply_adds, cores, reasons, choice.basis
    )
    return eight_bits.described(own, policy.arithmetic, policy.device, float8.E4M3.name, against)


def of_fused_backward(eqn: Equation, _: Device | None) -> Facts:
    """Describes the fused backward, which does the forward's product and the filter gradient's."""
    problem = _problem(Role.FILTER, eqn)
    return Facts(_OPS[Role.FILTER], 2, "direct", 4 * problem.multiply_adds, _PLAIN_ARITHMETIC)
