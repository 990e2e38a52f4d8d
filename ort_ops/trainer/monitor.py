"""A column of the history that says how well a run is doing."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ort_ops.errors import InputError, nearest
from ort_ops.trainer import scores


@dataclass(frozen=True)
class Monitor:
    column: str
    is_higher_better: bool

    @staticmethod
    def of(column: str, mode: str | None) -> "Monitor":
        if mode not in (None, "min", "max") or not isinstance(column, str):
            raise InputError(
                f"`monitor` must be a column's name and `mode` 'min' or 'max', not {column!r} and {mode!r}."
            )
        name = column.removeprefix("val_").partition("/")[0]
        metric = scores.find(name)
        if mode is None and metric is None and name != "loss":
            raise InputError(f"Is a higher {column!r} better, or a lower one? Say so with mode='max' or mode='min'.")
        return Monitor(column, mode == "max" if mode else metric is not None and metric.is_higher_better)

    def check(self, columns: Iterable[str]) -> None:
        if self.column not in (columns := list(columns)):
            remedy = "It needs `validation` or `metrics`. " + nearest(self.column, columns)
            raise InputError(f"`monitor` is {self.column!r}, which this fit does not measure. {remedy}")

    def cost(self, row: Mapping[str, float]) -> float:
        """Lower is better."""
        return -row[self.column] if self.is_higher_better else row[self.column]
