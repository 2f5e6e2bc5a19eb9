"""Markdown tables of a run. `python -m benchmarks.report FILE` prints those of a saved one."""

import itertools
import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]

_SHORTEST = 15  # Microseconds. A shorter call times little but its launch.


def figures(row: Row, key: str = "microseconds") -> dict[str, float]:
    return {name: each[key] for name, each in row["results"].items() if each.get(key)}


def is_peer(name: str) -> bool:
    return not name.startswith("jaxplay")


def best_peer(row: Row) -> str:
    times = figures(row)
    return min(filter(is_peer, times), key=times.__getitem__)


def speedup(row: Row, peer: str | None = None) -> float | None:
    """Over one peer, or over the best."""
    times = figures(row)
    rivals = [t for name, t in times.items() if (name == peer if peer else is_peer(name))]
    return min(rivals) / times["jaxplay"] if rivals and "jaxplay" in times else None


def counted(rows: Sequence[Row]) -> list[Row]:
    """Those with a speed-up that means something, worst first."""
    timed = (row for row in rows if speedup(row) and figures(row)["jaxplay"] >= _SHORTEST)
    return sorted(timed, key=speedup)


def _cell(result: Row) -> str:
    if "microseconds" in result:
        return f"{result['microseconds']:.0f}"
    return "WRONG" if "wrong" in result else "-"


def _mean(ratios: Sequence[float | None]) -> str:
    known = [ratio for ratio in ratios if ratio]
    if not known:
        return "-"
    partial = "" if len(known) == len(ratios) else f" ({len(known)} of {len(ratios)})"
    return f"{statistics.geometric_mean(known):.2f}x{partial}"


def _scratch_ratio(row: Row, peer: str) -> float | None:
    """A megabyte or less counts as one."""
    scratch = {name: max(size, 2**20) for name, size in figures(row, "scratch_bytes").items()}
    return scratch["jaxplay"] / scratch[peer] if {"jaxplay", peer} <= set(scratch) else None


def _table(rows: Sequence[Row]) -> Iterator[list[str]]:
    ran = (name for row in rows for name, each in row["results"].items() if _cell(each) != "-")
    shown = list(dict.fromkeys(ran))
    yield ["case", *shown, "vs best peer"]
    yield ["---"] * (len(shown) + 2)
    for row in rows:
        yield [
            row["case"],
            *(_cell(row["results"].get(name, {})) for name in shown),
            _mean([speedup(row)]),
        ]
    means = (_mean([speedup(row, n) for row in rows]) if is_peer(n) else "" for n in shown)
    yield ["jaxplay's speed-up", *means, _mean([speedup(row) for row in rows])]
    if rows[0]["mode"] == "train":
        ratios = (_mean([_scratch_ratio(r, n) for r in rows]) if is_peer(n) else "" for n in shown)
        yield ["jaxplay's scratch memory", *ratios, ""]


def render(run: dict[str, Any]) -> str:
    def section(row: Row) -> tuple[str, ...]:
        return row["operation"], row["group"], row["mode"]

    lines = [f"{run['device']}. Microseconds per call; the last rows are geometric means."]
    for title, rows in itertools.groupby(sorted(run["rows"], key=section), section):
        lines += ["", f"### {', '.join(title)}", ""]
        lines += [f"| {' | '.join(cells)} |" for cells in _table(list(rows))]
    if seconds := run["compile_seconds"]:
        lines += ["", f"{len(seconds)} kernels compiled, the slowest in {max(seconds):.1f} s."]
    return "\n".join(lines)


if __name__ == "__main__":
    print(render(json.loads(Path(sys.argv[1]).read_text())))
