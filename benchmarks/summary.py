"""Keeps the current figure of each case, and draws the manual's tables and chart from them.

With no file, it only redraws.
"""

import argparse
import json
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.cases import CASES, Case

ROOT = Path(__file__).parents[1]
SUMMARY = ROOT / "benchmarks" / "results" / "summary.json"
MANUAL, CHART = ROOT / "docs" / "performance.md", ROOT / "docs" / "speed.png"
MODES = ("fwd", "train")
_NAMES = {"attention": "Attention", "conv": "Convolution"}

Summary = dict[str, Any]


def load() -> Summary:
    return json.loads(SUMMARY.read_text())


def merge(summary: Summary, run: dict[str, Any], source: str) -> None:
    """Takes a saved run of `benchmarks`, `benchmarks.steps` or `benchmarks.precision`."""
    if run["device"] != summary["device"]:
        raise ValueError(f"{source} is from an {run['device']}, not an {summary['device']}")
    for row in run.get("rows", ()):
        times = report.figures(row)
        if "wrong" in row["results"]["jaxplay"]:
            raise ValueError(f"in {source}, jaxplay is wrong on {row['case']} {row['mode']}")
        if "jaxplay" not in times:
            continue
        figure: dict[str, Any] = {"microseconds": times["jaxplay"], "source": source}
        if speedup := report.speedup(row):
            peer = report.best_peer(row)
            figure |= {"speedup": round(speedup, 5), "peer": peer}
        summary["cases"].setdefault(row["case"], {})[row["mode"]] = figure
    for kind in ("steps", "modes"):
        summary[kind] |= run.get(kind, {})


def groups(summary: Summary) -> dict[str, list[Case]]:
    """The cases that have a figure. Decoding stands apart, as every library is at bandwidth."""
    found: dict[str, list[Case]] = {}
    for case in CASES:
        if case.name in summary["cases"]:
            is_decoding = case.modes == ("fwd",) and case.group == "irregular"
            group = "decoding" if is_decoding else case.group
            found.setdefault(f"{_NAMES[case.operation]}, {group}", []).append(case)
    return found


def speedups(summary: Summary, cases: Sequence[Case], mode: str) -> list[float]:
    ratios = (summary["cases"][case.name].get(mode, {}).get("speedup") for case in cases)
    return [ratio for ratio in ratios if ratio]


def _times(ratio: float | None) -> str:
    return f"{ratio:.{2 if ratio < 10 else 1}f}x" if ratio else ""


def _case_table(summary: Summary, cases: Sequence[Case]) -> Iterator[list[str]]:
    modes = max((case.modes for case in cases), key=len)
    titles = {"fwd": "Forward", "train": "`train`"}
    yield ["Case", *(text for mode in modes for text in (titles[mode], "Floor", "Speed-up"))]
    for case in cases:
        cells = [case.name]
        for mode in modes:
            if (figure := summary["cases"][case.name].get(mode)) is None:
                cells += [""] * 3
                continue
            time, ratio = figure["microseconds"], _times(figure.get("speedup"))
            peer = figure.get("peer", "")
            cells += [f"{time:.0f}", f"{case.floor(mode) / time:.0%}", f"{ratio} {peer}".strip()]
        yield cells
    means = (statistics.geometric_mean(speedups(summary, cases, mode)) for mode in modes)
    yield ["Geometric mean", *(text for mean in means for text in ("", "", f"**{_times(mean)}**"))]


def _step_table(summary: Summary) -> Iterator[list[str]]:
    yield ["Model", "jaxplay (ms)", "Stock (ms)", "Speed-up", "Compiling (s)", "Stock (s)"]
    for name, step in summary["steps"].items():
        ours, stock = step["jaxplay"], step["stock"]
        yield [
            name,
            *(f"{each['milliseconds']:.1f}" for each in (ours, stock)),
            _times(stock["milliseconds"] / ours["milliseconds"]),
            *(f"{each['compile_seconds']:.0f}" for each in (ours, stock)),
        ]


def _mode_table(summary: Summary) -> Iterator[list[str]]:
    operations = summary["modes"]
    yield ["Mode", *(text for name in operations for text in (f"`{name}`", "Error"))]
    for mode in operations["matmul"]:
        rows = (each[mode] for each in operations.values())
        yield [mode, *(t for r in rows for t in (f"{r['microseconds']:.0f}", f"{r['error']:.0e}"))]


def with_tables(page: str, summary: Summary) -> str:
    """Rewrites the table under each `<!-- title -->`."""
    tables = {title: _case_table(summary, cases) for title, cases in groups(summary).items()}
    tables |= {"Training steps": _step_table(summary), "Math modes": _mode_table(summary)}

    def rewritten(match: re.Match[str]) -> str:
        header, *rows = tables[match[1]]
        lines = [f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *rows)]
        return f"<!-- {match[1]} -->\n{''.join(lines)}"

    return re.sub(r"<!-- (.+) -->\n(?:\|.*\n)*", rewritten, page)


def draw(summary: Summary, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = groups(summary)
    figure = Figure(figsize=(9, 0.8 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    margin = axes.get_yaxis_transform()
    styles = zip(MODES, ("Forward", "Forward and gradients"), ("#2a6fbb", "#e08a1e"), (-0.2, 0.2))
    for mode, label, colour, shift in styles:
        for place, cases in enumerate(rows.values()):
            if ratios := speedups(summary, cases, mode):
                mean, y = statistics.geometric_mean(ratios), place + shift
                axes.plot(ratios, [y] * len(ratios), "o", color=colour, alpha=0.4, ms=4)
                axes.plot(mean, y, "D", color=colour, mec="black", label=None if place else label)
                axes.text(1.01, y, _times(mean), color=colour, va="center", transform=margin)
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20], ["1x", "2x", "5x", "10x", "20x"])
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.minorticks_off()
    axes.set_title(
        f"Speed-up over the fastest peer that ran beside it, on an {summary['device']}", loc="left"
    )
    axes.set_xlabel("Dots are cases, and diamonds their geometric mean")
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.summary", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, metavar="FILE", help="later ones win")
    summary = load()
    for path in parser.parse_args().runs:
        try:
            merge(summary, json.loads(path.read_text()), path.name)
        except (OSError, ValueError) as failure:
            parser.error(str(failure))
    SUMMARY.write_text(json.dumps(summary, indent=1) + "\n")
    MANUAL.write_text(with_tables(MANUAL.read_text(), summary))
    draw(summary, CHART)


if __name__ == "__main__":
    main()
