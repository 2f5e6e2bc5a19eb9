"""Which attention back end runs a call, and why not the others."""

from jaxplay._attention import cudnn, efficient, flash
from jaxplay._attention.spec import Operands, Policy, Spec
from jaxplay._runtime.device import missing_tools
from jaxplay._runtime.select import Choice, first_able, warn_once

KERNELS = {"flash": flash, "efficient": efficient}
_FUSED = {**KERNELS, "cudnn": cudnn}


def why_not(backend: str, policy: Policy, spec: Spec, x: Operands) -> list[str]:
    reasons = [cause for name, cause in policy.disabled if name == backend]
    if backend in _FUSED:
        reasons += _FUSED[backend].why_not(policy, spec, x)
    return reasons


def choose(policy: Policy, spec: Spec, x: Operands) -> Choice:
    return first_able(policy.order, lambda backend: why_not(backend, policy, spec, x))


def warn_of_fallback(policy: Policy, choice: Choice) -> None:
    """For a call on a GPU that no enabled fused back end can run."""
    if choice.backend != "math" or policy.device is None or missing_tools(policy.device):
        return
    declined = {b: r for b, r in choice.reasons.items() if b not in dict(policy.disabled)}
    if declined:
        reasons = Choice("math", declined).describe_reasons()
        warn_once(
            f"Attention runs on `math`, whose memory is quadratic in the length.{reasons}",
            topic=repr(next(iter(declined.items()))),
        )
