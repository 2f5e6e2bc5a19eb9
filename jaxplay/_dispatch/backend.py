"""What a back end of any operation tells the selector."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import jax

from jaxplay._base.reasons import Reason
from jaxplay._dispatch.features import Pass, Support
from jaxplay._dispatch.settings import Policy

Problem = TypeVar("Problem", contravariant=True)  # An operation's description of one call.


class Drawback(enum.IntEnum):
    """Why a candidate runs only if every other has as bad a one, however fast it is."""

    NONE = 0
    LESS_EXACT = 1
    UNRELIABLE = 2
    NOT_ASKED_FOR = 3


class Estimate(NamedTuple):
    """The time that a candidate is expected to take, in the cycles of `cost.py`."""

    cycles: float
    because: str = ""  # Why it wins, if that is not for its time.
    drawback: Drawback = Drawback.NONE


LAST_RESORT = Estimate(math.inf, drawback=Drawback.NOT_ASKED_FOR)


class Candidate(NamedTuple):
    """One way in which a back end can run a call."""

    name: str
    estimate: Estimate
    run: Callable[..., Sequence[jax.Array]]  # Each operation defines its arguments.


class Backend(Protocol[Problem]):
    support: Support
    has_kernels: bool  # It runs jaxplay's own kernels, and not XLA's or cuDNN's.

    def why_not(self, problem: Problem, policy: Policy, passes: Sequence[Pass]) -> list[Reason]:
        """The reasons why the device, the types or the sizes rule out these passes."""

    def candidates(self, problem: Problem, policy: Policy, ranks: bool) -> list[Candidate]:
        """The ways to run the call, of which a user who forces this back end gets the first.

        Their estimates matter only if the selector `ranks` them, which it does only where some
        kernel can run the call. So there is then a GPU, and the sizes are concrete.
        """
