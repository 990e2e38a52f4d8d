"""Code that `fit` calls after each step and each epoch."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ort_ops import arguments
from ort_ops.errors import InputError
from ort_ops.trainer.monitor import Monitor
from ort_ops.trainer.run import Run


class Callback:
    """Override either method. Returning True ends `fit`, with that epoch. A plain function is called as `on_epoch`."""

    def on_step(self, trainer: Any, loss: float) -> bool | None:
        """After each batch that was trained on."""
        return None

    def on_epoch(self, trainer: Any, row: Mapping[str, float]) -> bool | None:
        """With the history's new row, before the checkpoint is saved."""
        return None

    def _check(self, columns: Iterable[str]) -> None:
        """Raise now for what would fail after the first epoch."""

    def _begin(self, run: Run) -> None:
        """Likewise."""

    def _close(self) -> None:
        """When `fit` ends, in any way."""


@dataclass
class _Function(Callback):
    function: Callable[..., Any]

    def on_epoch(self, trainer: Any, row: Mapping[str, float]) -> bool | None:
        return self.function(trainer, row)


def listed(given: Any) -> list[Callback]:
    found = list(given) if isinstance(given, list | tuple) else [given]
    for each in found:
        if isinstance(each, type) or not (isinstance(each, Callback) or callable(each)):
            raise InputError(
                f"`callbacks` has {each!r}, but takes functions, and instances of ort_ops.callbacks.Callback."
            )
    return [each if isinstance(each, Callback) else _Function(each) for each in found]


@dataclass(frozen=True)
class ReduceOnPlateau(Callback):
    """Multiplies the learning rate by `factor` once more than `patience` epochs have passed without a better `monitor`.

    Better means by a share of `threshold`. It counts from the history, and so goes on rightly after a resume.
    """

    monitor: str = "val_loss"
    _: KW_ONLY
    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4
    min_lr: float = 0.0
    mode: str | None = None

    def __post_init__(self) -> None:
        arguments.number("factor", self.factor, above_zero=True, below=1)
        arguments.whole("patience", self.patience)
        arguments.number("threshold", self.threshold, below=1)
        arguments.number("min_lr", self.min_lr)

    def _check(self, columns: Iterable[str]) -> None:
        Monitor.of(self.monitor, self.mode).check(columns)

    def on_epoch(self, trainer: Any, row: Mapping[str, float]) -> None:
        monitor, best, waited, is_due = Monitor.of(self.monitor, self.mode), math.inf, 0, False
        for cost in (monitor.cost(each) for each in trainer.history if self.monitor in each):
            is_better = cost < (best if math.isinf(best) else best - abs(best) * self.threshold)
            best, waited = (cost, 0) if is_better else (best, waited + 1)
            waited = 0 if (is_due := waited > self.patience) else waited
        if is_due:
            trainer.lr = max(trainer.lr * self.factor, min(self.min_lr, trainer.lr))


class TensorBoard(Callback):
    """Writes each step's loss, and each epoch's row of the history, to a folder that TensorBoard shows."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        try:
            from tensorboardX import SummaryWriter
        except ImportError:
            raise InputError("TensorBoard logs need tensorboardX. Run: pip install 'ort-ops[tensorboard]'") from None
        self._folder, self._open = os.path.abspath(folder), SummaryWriter
        try:
            os.makedirs(self._folder, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make the folder '{folder}': {error.strerror}. Choose another.") from None
        self._writer: Any = None

    def on_step(self, trainer: Any, loss: float) -> None:
        if trainer.rank:
            return
        step = trainer.history.steps[-1]
        if self._writer is None:  # a resumed run hides what the last one wrote after its checkpoint
            self._writer = self._open(self._folder, purge_step=step, flush_secs=10)
        self._writer.add_scalar("step/loss", loss, step)

    def on_epoch(self, trainer: Any, row: Mapping[str, float]) -> None:
        if trainer.rank:
            return
        writer = self._writer = self._writer or self._open(self._folder)
        for name in row.keys() - {"epoch", "step"}:
            writer.add_scalar(f"epoch/{name}", row[name], int(row["step"]))

    def _close(self) -> None:
        if self._writer is not None:
            self._writer, writer = None, self._writer
            writer.close()
