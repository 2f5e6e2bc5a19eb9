"""Which convolution back end runs a product, and why not the others."""

import contextlib
import enum
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from jaxplay._conv import implicit_gemm
from jaxplay._conv.spec import Policy, Problem
from jaxplay._precision.mode import resolve_precision
from jaxplay._runtime import determinism
from jaxplay._runtime.checks import as_members, require_choice
from jaxplay._runtime.device import current_device
from jaxplay._runtime.select import Choice, first_able


class ConvBackend(enum.Enum):
    """The convolution back ends, in their order of preference."""

    IMPLICIT_GEMM = "implicit_gemm"
    XLA = "xla"


KERNELS = {"implicit_gemm": implicit_gemm}
_ORDER = tuple(backend.value for backend in ConvBackend)
_allowed = jax.make_user_context(_ORDER)


@contextlib.contextmanager
def conv_kernel(backends: ConvBackend | Iterable[ConvBackend]) -> Iterator[None]:
    """Allows only these back ends, in this thread. Also a decorator.

    >>> with conv_kernel(ConvBackend.IMPLICIT_GEMM):
    ...     y = jaxplay.conv(x, w)
    """
    members = as_members("backends", backends, ConvBackend)
    if not members:
        raise ValueError("backends must name at least one ConvBackend; got none")
    with _allowed(tuple(backend for backend in _ORDER if backend in members)):
        yield


def current_policy(implementation: Any = None, precision: Any = None) -> Policy:
    require_choice("implementation", implementation, (*_ORDER, None))
    allowed = _allowed.value if implementation is None else (implementation,)
    return Policy(
        allowed, current_device(), resolve_precision(precision), determinism.setting.value
    )


def why_not(backend: str, policy: Policy, problem: Problem) -> list[str]:
    reasons = [] if backend in policy.allowed else ["it is turned off by conv_kernel."]
    if backend in KERNELS:
        reasons += KERNELS[backend].why_not(problem, policy)
    return reasons


def choose(policy: Policy, problem: Problem) -> Choice:
    def against(backend: str) -> list[str]:
        reasons = why_not(backend, policy, problem)
        if (
            not reasons
            and backend in KERNELS
            and "xla" in policy.allowed
            and not policy.deterministic
        ):
            return KERNELS[backend].why_slower(problem, policy)
        return reasons

    return first_able(policy.allowed, against)
