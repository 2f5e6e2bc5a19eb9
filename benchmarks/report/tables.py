"""The manual's tables. Each function takes the rows under a path, and yields lines of cells."""

import statistics
from collections.abc import Iterator, Sequence

from benchmarks.harness.results import Row
from benchmarks.harness.tuning import TUNED
from benchmarks.report.groups import GROUPS, MODES, as_factor, is_flattered, ranked, under

Rows = Sequence[Row]
Table = Iterator[list[str]]  # The header, then the lines.

_WORST_SHOWN = 3
_SHORTEST_TO_TUNE = 25  # Microseconds.
_STOCK_JAX = {"jax-xla", "jax-cudnn", "lax.conv"}
# Other ways to run a case on jaxplay, and what each is measured against.
_ROUTES = {
    **{f"jaxplay-{name}": "jaxplay" for name in ("mask", "mask-mod", "accelerate", "auto")},
    "jaxplay-efficient": "torch-flash",
}


def describe(row: Row) -> str:
    """All that a row says of its implementations, for a terminal."""
    times = ", ".join(f"{name} {time:.0f}" for name, time in row.microseconds.items())
    lines = [f"{row.case} {row.mode}: {times} us. {_with_peer(row)}".rstrip()]
    lines += [f"    {name} is WRONG: {why}" for name, why in row.wrong.items()]
    return "\n".join(lines + [f"    {name}: {why}" for name, why in row.skipped.items()])


def _name(row: Row, path: str) -> str:
    return row.case.removeprefix(f"{path}/")


def _with_peer(row: Row) -> str:
    bound = "at most " * is_flattered(row)
    return f"{bound}{as_factor(row.speedup)} {row.peers[0]}" if row.speedup else ""


def _by_case(rows: Rows, path: str) -> dict[str, dict[str, Row]]:
    cases: dict[str, dict[str, Row]] = {}
    for row in rows:
        cases.setdefault(_name(row, path), {})[row.mode] = row
    return cases


def _spread(rows: Rows, mode: str) -> str:
    """The median speed-up, and the range. It is an upper bound if any of them is."""
    if not (counted := ranked(rows, mode)):
        return ""
    ratios, bound = [row.speedup for row in counted], "at most " * any(map(is_flattered, counted))
    least, median, most = map(as_factor, (ratios[0], statistics.median(ratios), ratios[-1]))
    return f"{bound}**{median}** ({least[:-1]} to {most[:-1]})"


def summary(rows: Rows, path: str, *groups: str) -> Table:
    yield ["Group", "Cases", *MODES.values(), "Peers that ran"]
    for group in groups or GROUPS:
        own = ranked(under(rows, group))
        peers = ", ".join(sorted({peer for row in own for peer in row.peers}))
        spreads = (_spread(own, mode) for mode in MODES)
        yield [GROUPS[group], str(len({row.case for row in own})), *spreads, peers]


def headline(rows: Rows, path: str, *groups: str) -> Table:
    against = {
        "steps/unedited": "The same code on stock JAX",
        "steps/edited": "Stock JAX, with cuDNN's attention",
        "calls/attention/dense": "The best of cuDNN, tokamax and FlashAttention-3",
        "calls/attention/programmable": "FlexAttention",
        "calls/conv/dense": "The best of cuDNN and `lax`",
        "calls/conv/irregular": "The best of cuDNN, `lax` and `jnp`",
        "drawn/conv": "`lax`",
    }
    groups = groups or tuple(against)
    for line, last in zip(summary(rows, path, *groups), ["Against", *map(against.get, groups)]):
        yield [*line[:-1], last]


def cases(rows: Rows, path: str) -> Table:
    modes = [mode for mode in MODES if any(row.mode == mode for row in rows)]
    yield ["Case", *(text for mode in modes for text in (MODES[mode], "Of peak", "Speed-up"))]

    def cells(row: Row | None) -> list[str]:
        if row is None or (time := row.microseconds.get("jaxplay")) is None:
            return [""] * 3
        return [f"{time:.0f}", f"{row.floor / time:.0%}" if row.floor else "", _with_peer(row)]

    for name, passes in _by_case(rows, path).items():
        yield [name, *(cell for mode in modes for cell in cells(passes.get(mode)))]
    averages = {"Median": statistics.median, "Geometric mean": statistics.geometric_mean}
    for title, average in averages.items():
        each = (average([row.speedup for row in ranked(rows, mode)]) for mode in modes)
        yield [title, *(text for ratio in each for text in ("", "", f"**{as_factor(ratio)}**"))]


def worst(rows: Rows, path: str) -> Table:
    yield ["Shape", "Pass", "Time", "Speed-up"]
    for row in ranked(rows)[:_WORST_SHOWN]:
        time = f"{row.microseconds['jaxplay']:.0f}"
        yield [_name(row, path), MODES[row.mode], time, _with_peer(row)]


def tuning(rows: Rows, path: str) -> Table:
    """The geometric mean and the worst speed-up over stock JAX's best route, by operation."""
    yield ["Operation", "Pass", "Calls", "Untuned", "Worst", "Tuned", "Worst"]
    groups: dict[tuple[str, str], list[dict[str, float]]] = {}
    for row in rows:
        if row.microseconds.get(TUNED, 0) >= _SHORTEST_TO_TUNE and set(row.peers) & _STOCK_JAX:
            operation = _name(row, path).partition("/")[0]
            groups.setdefault((operation, MODES[row.mode]), []).append(row.microseconds)

    def cells(runs: Sequence[dict[str, float]], own: str) -> Iterator[str]:
        ratios = [min(t[name] for name in _STOCK_JAX & set(t)) / t[own] for t in runs]
        return map(as_factor, (statistics.geometric_mean(ratios), min(ratios)))

    for labels, runs in groups.items():
        yield [*labels, str(len(runs)), *cells(runs, "jaxplay"), *cells(runs, TUNED)]


def times(rows: Rows, path: str, unit: str = "us") -> Table:
    """Every implementation's time, and any error beside it."""
    scale, digits = {"us": (1, 0), "ms": (1e3, 1), "s": (1e6, 1)}[unit]
    names = list(dict.fromkeys(name for row in rows for name in row.microseconds))
    has_modes, compares = len({row.mode for row in rows}) > 1, any(row.speedup for row in rows)
    yield ["Case", *["Pass"] * has_modes, *names, *["Speed-up"] * compares]

    def cell(row: Row, name: str) -> str:
        time = f"{row.microseconds[name] / scale:.{digits}f}" if name in row.microseconds else ""
        return f"{time} ({row.errors[name]:.0e})" if name in row.errors else time

    for row in rows:
        labels = [_name(row, path), *[MODES.get(row.mode, "")] * has_modes]
        yield [*labels, *(cell(row, name) for name in names), *[as_factor(row.speedup)] * compares]


def lists(rows: Rows, path: str) -> Table:
    """Every time, for cases that each have implementations of their own."""
    has_modes = len({row.mode for row in rows}) > 1
    yield ["Case", *["Pass"] * has_modes, "Times"]
    for row in rows:
        each = ", ".join(f"{name}: {time:.0f}" for name, time in row.microseconds.items())
        yield [_name(row, path), *[MODES.get(row.mode, "")] * has_modes, each]


def routes(rows: Rows, path: str) -> Table:
    yield ["Route", "Case", "Over", *MODES.values()]
    for route, other in _ROUTES.items():
        for name, passes in _by_case(rows, path).items():
            runs = [passes[mode].microseconds if mode in passes else {} for mode in MODES]
            ratios = [t[other] / t[route] if {route, other} <= set(t) else None for t in runs]
            if any(ratios):
                yield [route, name.rpartition("/")[2], other, *map(as_factor, ratios)]


def offsets(rows: Rows, path: str) -> Table:
    yield ["Case", "Unguarded", "Keys with no offset", "With one"]
    for row in rows:
        base, *guarded = row.microseconds.values()
        yield [_name(row, path), f"{base:.0f}", *(f"{time / base - 1:+z.0%}" for time in guarded)]


def setups(rows: Rows, path: str) -> Table:
    yield ["Suites", "Card", "XLA's flags"]
    suites: dict[tuple[str, str], dict[str, None]] = {}
    for row in rows:
        name = "/".join(row.case.split("/")[: 2 if row.suite in ("calls", "drawn") else 1])
        suites.setdefault((row.card, row.xla_flags), {})[name] = None
    for (card, flags), names in suites.items():
        yield [", ".join(names), card, " ".join(f"`{each}`" for each in flags.split()) or "None"]
