"""What `fit` measured."""

import csv
import io
import os
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ort_ops.errors import Error, InputError, nearest
from ort_ops.onnx_io import writing


class History:
    """One row for each epoch: `history[-1]` is a row, and `history["val_loss"]` a column.

    `steps` and `step_losses` hold the number and the loss of every step.
    """

    def __init__(self) -> None:
        self._rows: list[dict[str, float]] = []
        self._inputs: list[str] = []  # the run's files, which are never written over
        self.steps = array("q")
        self.step_losses = array("f")

    @property
    def _columns(self) -> list[str]:
        return list(dict.fromkeys(["epoch", "step", "loss", *(name for row in self._rows for name in row)]))

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[dict[str, float]]:
        return map(dict, self._rows)

    def __getitem__(self, key: int | str) -> Any:
        if not isinstance(key, str):
            return list(self)[key]
        if key not in self._columns:
            raise InputError(f"The history has no column {key!r}. {nearest(key, self._columns)}")
        return [row.get(key, float("nan")) for row in self._rows]

    def __repr__(self) -> str:
        return f"History({len(self)} epochs{f'; last: {summary(self._rows[-1])}' if self._rows else ''})"

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the epochs' rows under a header."""
        writing.check_destination(path, self._inputs)
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self._rows)
        writing.write_text(Path(path), text.getvalue())

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib Figure of the losses, and of any metrics beside them. It is saved to `path` if given."""
        metrics = [name for name in self._columns if name not in ("epoch", "step", "loss", "val_loss", "lr")]
        figure = figure_class()(figsize=(11 if metrics else 6, 4), layout="constrained")
        panels = figure.subplots(1, 1 + bool(metrics), squeeze=False)[0]
        panels[0].plot(self.steps, self.step_losses, color="C0", alpha=0.25, linewidth=0.8, label="loss of each step")
        for panel, names in zip(panels, (["loss", "val_loss"], metrics), strict=False):
            for name in filter(self._columns.__contains__, names):
                panel.plot(self["step"], self[name], marker=".", label=name)
            panel.set_xlabel("step")
            panel.grid(alpha=0.3)
            panel.legend()
        if isinstance(path, str | os.PathLike):
            writing.check_destination(path, self._inputs)
        if path is not None:
            try:
                figure.savefig(path, dpi=150)
            except (OSError, ValueError) as error:
                raise InputError(f"Cannot write the plot '{path}': {error}") from None
        return figure


def figure_class() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Error("Plots need matplotlib. Run: pip install matplotlib") from None
    return Figure


def summary(row: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in row.items() if name not in ("epoch", "step"))
