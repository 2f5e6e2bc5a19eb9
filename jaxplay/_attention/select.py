"""Which attention back end runs a call, and why not the others."""

from jaxplay._attention import flash
from jaxplay._attention.spec import Operands, Policy, Spec
from jaxplay._runtime.select import Choice, first_able


def why_not(backend: str, policy: Policy, spec: Spec, x: Operands) -> list[str]:
    reasons = [cause for name, cause in policy.disabled if name == backend]
    if backend == "flash":
        reasons += flash.why_not(policy, spec, x)
    return reasons


def choose(policy: Policy, spec: Spec, x: Operands) -> Choice:
    return first_able(policy.order, lambda backend: why_not(backend, policy, spec, x))
