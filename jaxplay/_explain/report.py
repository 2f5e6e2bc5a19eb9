"""What `explain` returns, as text and as HTML."""

import dataclasses
import html
import os
from collections.abc import Hashable

from jaxplay._explain import timing
from jaxplay._runtime.device import Device
from jaxplay._runtime.jaxprs import Equation


@dataclasses.dataclass
class Row:
    """One matmul, convolution or attention.

    Attributes:
        op: "matmul", "conv", "conv_input_grad", "conv_filter_grad", "attention", "attention_grad"
            or "attention_tangent".
        source: The file, or the notebook's cell, and the line of the user's code.
        shapes: Of the main operands.
        dtype: Of the operands.
        backend: "xla", "math", "cudnn", or one of jaxplay's kernels.
        tensor_cores: The format that they multiply in, such as "tf32". None if they are not used.
        predicted: Whether `tensor_cores` is a prediction about a kernel that XLA picks.
        calls: How often enclosing scans run it. Other loops and branches count once.
        flops: Of all the calls.
        bytes: Of the operands and results of all the calls.
        reasons: Why it runs as it does, and what to change.
        microseconds: Of all the calls, once measured.
    """

    op: str
    source: str
    shapes: tuple[tuple[int, ...], ...]
    dtype: str
    backend: str
    tensor_cores: str | None
    predicted: bool
    calls: int
    flops: int
    bytes: int
    reasons: tuple[str, ...]
    equation: dataclasses.InitVar[Equation]
    microseconds: float | None = None

    def __post_init__(self, equation: Equation) -> None:
        self._equation = equation


class Report:
    """The `rows` of a function. It prints as a table, and renders as HTML in Jupyter."""

    def __init__(self, rows: list[Row], device: Device | None) -> None:
        self.rows = rows
        self._device = device

    def measure(self) -> "Report":
        """Adds each row's time on this machine's device, alone and on random operands."""
        times: dict[Hashable, float] = {}
        for row in self.rows:
            key = timing.identity(row._equation)
            if key not in times:
                times[key] = timing.microseconds(row._equation)
            row.microseconds = times[key] * row.calls
        return self

    def _summary(self) -> str:
        if not self.rows:
            return "No matmul, convolution or attention."
        total = sum(row.flops for row in self.rows)
        # Rounded down, so that 100% means all.
        share = 100 * sum(row.flops for row in self.rows if row.tensor_cores) // max(total, 1)
        device = "with no CUDA device"
        if self._device is not None:
            device = "on compute capability {}.{}".format(*self._device.compute_capability)
        return f"{share}% of {total / 1e9:.3g} GFLOP run on tensor cores, {device}."

    def _table(self) -> tuple[list[list[str]], list[str]]:
        """The header and rows, and the notes that they refer to."""
        reasons = list(dict.fromkeys(reason for row in self.rows for reason in row.reasons))
        total = max(sum(row.flops for row in self.rows), 1)
        timed = any(row.microseconds is not None for row in self.rows)
        header = ["op", "source", "shapes", "type", "back end", "tensor cores", "FLOPs"]
        table = [[*header, *["time"] * timed, "notes"]]
        for row in self.rows:
            table.append(
                [
                    row.op + f" x{row.calls}" * (row.calls != 1),
                    os.path.basename(row.source),
                    " ".join("x".join(map(str, shape)) for shape in row.shapes),
                    row.dtype,
                    row.backend,
                    (row.tensor_cores or "no") + " (predicted)" * row.predicted,
                    f"{row.flops / total:.1%}",
                    *[f"{row.microseconds or 0:,.0f} us"] * timed,
                    ",".join(str(reasons.index(reason) + 1) for reason in row.reasons),
                ]
            )
        return table, reasons

    def __repr__(self) -> str:
        table, notes = self._table()
        widths = [max(map(len, column)) for column in zip(*table)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        numbered = [f"{number}. {note}" for number, note in enumerate(notes, 1)]
        parts = [[self._summary()], lines * bool(self.rows), numbered]
        return "\n\n".join("\n".join(part) for part in parts if part)

    def _repr_html_(self) -> str:
        (header, *rows), notes = self._table()

        def tagged(tag: str, texts: list[str], style: str = "") -> str:
            return "".join(f"<{tag}{style}>{html.escape(text)}</{tag}>" for text in texts)

        left = ' style="text-align: left"'
        body = "".join(f"<tr>{tagged('td', cells, left)}</tr>" for cells in rows)
        table = f"<table><thead><tr>{tagged('th', header, left)}</tr></thead>{body}</table>"
        return f"{tagged('p', [self._summary()])}{table * bool(rows)}<ol>{tagged('li', notes)}</ol>"
