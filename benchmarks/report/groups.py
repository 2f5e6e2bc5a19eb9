"""The groups of cases that the manual summarises, and the speed-ups within one."""

from collections.abc import Sequence

from benchmarks.harness.results import Row

MODES = {"fwd": "Forward", "train": "Training"}
GROUPS = {
    "steps/unedited": "Unedited Flax models",
    "steps/edited": "Models that call jaxplay",
    "calls/attention/dense": "Attention, dense",
    "calls/attention/irregular": "Attention, irregular",
    "calls/attention/decoding": "Attention, decoding",
    "calls/attention/awkward": "Attention, awkward",
    "calls/attention/programmable": "Attention, programmable",
    "calls/attention/nearby": "Attention, nearby",
    "drawn/attention": "Attention, drawn",
    "serving/batches": "Attention, paged",
    "calls/conv/dense": "Convolution, dense",
    "calls/conv/irregular": "Convolution, irregular",
    "calls/conv/fused": "Convolution, fused",
    "calls/conv/nearby": "Convolution, nearby",
    "drawn/conv": "Convolution, drawn",
}
_SHORTEST = 15  # Microseconds. A shorter call times little but its launch.


def under(rows: Sequence[Row], path: str) -> list[Row]:
    return [row for row in rows if row.case.startswith(f"{path}/")]


def ranked(rows: Sequence[Row], mode: str | None = None) -> list[Row]:
    """The rows whose speed-up means something, worst first."""
    timed = (row for row in rows if row.speedup and row.microseconds["jaxplay"] >= _SHORTEST)
    return sorted((row for row in timed if mode in (None, row.mode)), key=lambda row: row.speedup)


def is_flattered(row: Row) -> bool:
    """Whether the fastest peer was plain XLA with its autotuning off, which no user would run."""
    return "autotune_level=0" in row.xla_flags and row.peers[:1] == ["jax-xla"]


def as_factor(ratio: float | None) -> str:
    return f"{ratio:.{2 if ratio < 10 else 1}f}x" if ratio else ""
