"""Finds a function's calls, and measures those that the file lacks."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

from jaxplay._base.public import public
from jaxplay._dispatch import operations
from jaxplay._dispatch.tuning import files
from jaxplay._dispatch.tuning.table import EMPTY, Entry, Table
from jaxplay._tools.explain.explain import explain
from jaxplay._tools.explain.report import Row
from jaxplay._tools.tune.contest import Contest
from jaxplay._tools.tune.report import TunedCall, Tuning


@public()
def tune(
    fn: Callable[..., object],
    /,
    *args: object,
    path: str | os.PathLike[str] | None = None,
    **kwargs: object,
) -> Tuning:
    """Times the candidates for each attention and convolution of `fn`, and keeps the fastest.

    It does not run `fn`. Each distinct call runs alone, on random operands of one device's size.
    A candidate must give the same results, and gain 3%. Calls that the file holds already are not
    timed again. Progress goes to standard error.

    This process uses the results at once, unless it is one of a job's several. Those use only
    what `load_tuning` gives them.

    Args:
        fn: A function or model that calls jaxplay, or is under `accelerate`. To tune training,
            pass the training step.
        *args: Its arguments, as for `explain`. Arrays may be `jax.ShapeDtypeStruct`s.
        path: The file to add the results to. By default it lies in the kernel cache's folder,
            where later processes find it unasked.
        **kwargs: More arguments of `fn`.

    Returns:
        Each call's candidate and time, before and after.

    Raises:
        TypeError: `fn` is not callable, or `path` is not a path.
        ValueError: The file is damaged, a shape is symbolic, or the GPU is only assumed.
        OSError: The file cannot be written.

    Examples:
        >>> x, w = jnp.ones((2, 8, 8, 1)), jnp.ones((1, 1, 1, 1))
        >>> report = jaxplay.tune(jaxplay.conv, x, w, implementation="xla")
        >>> report.rows  # A forced back end leaves no choice.
        []
    """
    if not isinstance(path, str | os.PathLike | None):
        raise TypeError(f"path must be a path or None; got {type(path).__name__}")
    file = files.default_path() if path is None else Path(path)
    table = files.read(file) if file.exists() else EMPTY
    found: dict[str, tuple[Contest, list[Row]]] = {}
    for row in explain(fn, *args, **kwargs).rows:
        if contest := _contest(row):
            found.setdefault(contest.call, (contest, []))[1].append(row)
    if missing := [each for each, _ in found.values() if not _holds(table, each)]:
        files.add(file, EMPTY)  # Fails now if it cannot be written.
        for entry in _measured(missing):
            table = files.add(file, Table([entry]))
    if found and not jax.distributed.is_initialized():
        files.loaded.set_global(files.current() + table)
    return Tuning([_summarised(table, *each) for each in found.values()], file)


def _contest(row: Row) -> Contest | None:
    describe = operations.BY_PRIMITIVE[row._share.primitive.name].trial
    if not (trial := describe and describe(row._share)) or trial.key is None:
        return None
    if not (gpu := row._share.params["policy"].device.kind):
        raise ValueError("tune times the GPU that is present, so call it outside assume_device")
    contest = Contest(gpu, trial.key, trial, row._share)
    return contest if len(contest.names) > 1 else None


def _holds(table: Table, contest: Contest) -> bool:
    entry = table.find(contest.gpu, contest.call)
    if entry is None or entry.estimate != contest.trial.estimate:
        return False
    return set(contest.names) <= set(entry.microseconds)


def _measured(contests: Sequence[Contest]) -> Iterator[Entry]:
    """Compiles everything first, because XLA's own tuning would disturb the times.

    All work runs on other threads, which have none of the caller's meshes or traces.
    """
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        pending = [
            (pool.submit(each.compile_checks), [pool.submit(each.compile, x) for x in each.names])
            for each in contests
        ]
        compiled = []
        for number, (checks, futures) in enumerate(pending, 1):
            _progress(f"compiling {number} of {len(contests)}")
            compiled.append((checks.result(), [each.result() for each in futures]))
        for number, (contest, programs) in enumerate(zip(contests, compiled), 1):
            _progress(f"timing {number} of {len(contests)}")
            yield pool.submit(contest.measure, *programs).result()
    finally:
        pool.shutdown(cancel_futures=True)


def _progress(text: str) -> None:
    print(f"jaxplay.tune: {text}...", file=sys.stderr, flush=True)


def _summarised(table: Table, contest: Contest, rows: Sequence[Row]) -> TunedCall:
    entry = table.find(contest.gpu, contest.call)
    assert entry is not None
    after = next((name for name in entry.faster if name in contest.names), entry.estimate)
    calls = sum(row.calls for row in rows)
    return TunedCall(
        rows[0].op, rows[0].shapes, calls, entry.estimate, after, {**entry.microseconds}
    )
