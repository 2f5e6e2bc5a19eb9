"""Lets some contenders compile on measurements that no other contender sees."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jaxplay
from jaxplay._dispatch.tuning import files
from jaxplay._dispatch.tuning.table import EMPTY

TUNED = "jaxplay-tuned"


def forget() -> None:
    """Drops all measurements, those in this machine's cache too."""
    files.loaded.set_global(EMPTY)


@contextlib.contextmanager
def own_measurements() -> Iterator[Callable[..., jaxplay.Tuning]]:
    """Gives a `jaxplay.tune` whose results hold in every thread, until the block ends."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(forget)
        yield functools.partial(jaxplay.tune, path=Path(folder, "tuning.json"))
