"""One process of `python -m tests.drawn`."""

import contextlib
import itertools
import sys
import time
import traceback

import jax

from jaxplay.backends import cuda
from tests import drawn
from tests.emulator import emulate


def work(options, job, deadline, current, checked, failed):
    """Each job takes whole families, so that it compiles their kernels once."""
    jax.config.update("jax_num_cpu_devices", 8)
    if not options.emulate and not cuda.is_available():
        sys.exit("This needs a CUDA GPU, or --emulate.")
    for seed in itertools.islice(itertools.count(options.seed), options.cases):
        if time.time() > deadline:
            return
        if seed // drawn.FAMILY_SIZE % options.jobs != job:
            continue
        current.value = seed
        try:
            with emulate() if options.emulate else contextlib.nullcontext():
                drawn.check(seed)
        except Exception as error:
            failed.value += 1
            print(*traceback.format_exception_only(error), sep="", flush=True)
        checked.value += 1
        if seed % drawn.FAMILY_SIZE == 0:
            jax.clear_caches()
