"""The switch for results that repeat bit for bit."""

import contextlib
from collections.abc import Iterator

import jax

from jaxplay._runtime.checks import as_flag

setting = jax.make_user_context(False)


@contextlib.contextmanager
def deterministic(enabled: bool = True) -> Iterator[None]:
    """Makes the calls inside, and their gradients, repeat bit for bit. Also a decorator.

    It holds in this thread. Automatic choice prefers jaxplay's own kernels meanwhile. What must
    still run on XLA repeats only under `XLA_FLAGS=--xla_gpu_deterministic_ops=true`.

    >>> with deterministic():
    ...     gradients = jax.grad(loss)(params)
    """
    with setting(as_flag("enabled", enabled)):
        yield
