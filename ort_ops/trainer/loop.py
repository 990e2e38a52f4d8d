"""The training loop."""

import math
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ort_ops.data.sources import Batching, Source
from ort_ops.errors import InputError
from ort_ops.step import layout
from ort_ops.trainer import checkpoint, interrupts, metrics
from ort_ops.trainer.callbacks import Callback
from ort_ops.trainer.history import summary
from ort_ops.trainer.monitor import Monitor
from ort_ops.trainer.step_queue import Step
from ort_ops.trainer.stepper import Prepared, Stepper

_ROWS_SHOWN = 32


def save(stepper: Stepper, folder: Path, copy_base: bool | None = None) -> None:
    with stepper.lock:
        stepper.group.on_first(partial(checkpoint.save, folder, stepper.run, stepper.read(), copy_base))


@dataclass
class Loop:
    stepper: Stepper
    data: Source
    validation: Source | None
    epochs: int
    batching: Batching
    chosen: metrics.Chosen
    patience: int | None
    folder: Path | None
    save_every: int | None
    progress_bar: bool | None
    monitor: Monitor
    callbacks: Sequence[Callback]
    trainer: Any  # for them
    _is_told_to_stop: bool = False
    _steps: int = 0  # after the batch before
    _interrupted: threading.Event = field(default_factory=threading.Event)
    _is_whole: bool = True  # whether the state and the position agree
    _latest: Mapping[str, np.ndarray] | None = None  # the feeds of a step that went well

    def fit(self) -> None:
        progress = self.stepper.run.progress
        self._begin()
        steps = self._steps = self.stepper.steps
        updates = self.stepper.scalar(layout.UPDATES)
        try:
            with self._deferring_interrupts():
                while progress.epoch < progress.last_epoch and not self._has_stalled() and not self._is_told_to_stop:
                    self._epoch(progress.last_epoch)
                self._finish()
        except KeyboardInterrupt:
            if self._is_whole:
                folder = (
                    self.folder
                    or self.stepper.run.rescue_folder
                    or Path(f"ort-ops-checkpoint-{self.stepper.run.identity}")
                )
                save(self.stepper, folder)
                if not self.stepper.group.rank:
                    print(f"Interrupted after step {self.stepper.steps}. Saved to '{folder}'.", file=sys.stderr)
            raise
        finally:
            for callback in self.callbacks:
                callback._close()
        if self.folder is not None:
            save(self.stepper, self.folder)
        if self.stepper.steps > steps and self.stepper.scalar(layout.UPDATES) == updates and not self._waiting:
            warnings.warn(
                "No weight changed: every batch overflowed float16, and only lowered the loss scale. Train for longer.",
                stacklevel=3,
            )

    def _begin(self) -> None:
        stepper, progress = self.stepper, self.stepper.run.progress
        stepper.finish()
        measured = [name if self.validation is None else f"val_{name}" for name in ("loss", *self.chosen)]
        if self.patience is not None:
            self.monitor.check(["loss", *measured])
        for callback in self.callbacks:
            callback._check(["loss", *measured])
            callback._begin(stepper.run)
        if self.folder is not None:
            stepper.group.on_first(partial(checkpoint.claim_folder, self.folder, stepper.run))
        order = self.data.order(self.batching)
        if stepper.group.size > 1:
            data = [
                source and (source.count(self.batching), source.checksum()) for source in (self.data, self.validation)
            ]
            settings = self.epochs, list(self.chosen), self.patience, self.monitor, self.folder is None, self.save_every
            stepper.group.require_alike(data=(order, data), arguments_of_fit=settings, progress=progress)
        if progress.batch and order != progress.order:
            warnings.warn(
                "The data, batch size or shuffling differs from that of the unfinished epoch, which starts again.",
                stacklevel=4,
            )
            progress.batch, progress.loss_sum, progress.rows = 0, 0.0, 0
        progress.order = order
        if stepper.scalar(layout.SCHEDULE_STEPS) == 0:
            batches = stepper.steps_for(self.data, self.batching, range(progress.epoch, progress.epoch + self.epochs))
            stepper.write(layout.SCHEDULE_STEPS, math.ceil(batches / stepper.description.batches_per_update))
        if progress.epochs_asked != self.epochs:
            progress.epochs_asked, progress.last_epoch = self.epochs, progress.epoch + self.epochs

    def _epoch(self, last: int) -> None:
        stepper, progress, history = self.stepper, self.stepper.run.progress, self.stepper.run.history
        label = f"epoch {progress.epoch + 1}/{last}"
        hidden = None if self.progress_bar is None else not self.progress_bar  # None: hidden unless on a terminal
        count = self.data.count(self.batching)
        with tqdm(desc=label, total=count, initial=progress.batch, unit="batch", leave=False, disable=hidden) as bar:
            self._train(bar)
        if not progress.batch:
            raise InputError(f"The data gave no batch in {label}.")
        if progress.epoch + 1 == last:
            self._apply_accumulated()
        row = {"epoch": progress.epoch + 1, "step": stepper.steps, "loss": progress.loss_sum / max(progress.rows, 1)}
        row |= self._measure()
        if (rate := stepper.rate()) is not None:
            row.setdefault("lr", rate)
        with self._changing():
            history._rows.append(row)
            progress.epoch, progress.batch, progress.loss_sum, progress.rows = progress.epoch + 1, 0, 0.0, 0
            if self.patience is not None:
                self._remember_if_best(self.monitor.cost(row))
            if self.progress_bar is not False:
                print(f"{label}: {summary(row)}", file=sys.stderr)
            self._call(lambda callback: callback.on_epoch(self.trainer, dict(row)))
        self._stop_if_asked()
        if self.folder is not None and progress.epoch < last:
            save(stepper, self.folder)

    def _call(self, hook: Callable[[Callback], object]) -> None:
        answers = list(map(hook, self.callbacks))
        wish = any(isinstance(answer, bool | np.bool_) and answer for answer in answers)
        self._is_told_to_stop |= any(self.stepper.group.gather(wish))

    def _train(self, bar: tqdm) -> None:
        """The rest of the epoch. While a GPU works on one batch, the next is read and uploaded."""
        progress = self.stepper.run.progress
        running: tuple[Step, Prepared, np.ndarray | None] | None = None
        try:
            for batch, rows in self.data.batches(self.batching, progress.epoch, skip=progress.batch):
                prepared = self.stepper.prepare(batch)
                if running is not None:
                    finished, running = running, None
                    self._record(*finished, bar)
                if self._is_told_to_stop:
                    break
                self._is_whole = False
                running = self.stepper.launch(prepared), prepared, rows
                # A batch from an iterator could not be read again after a stop, so none is read ahead.
                if rows is None or self.stepper.is_over(running[0]):
                    finished, running = running, None
                    self._record(*finished, bar)
                    if self._is_told_to_stop:
                        break
        finally:
            if running is not None:
                self._record(*running, bar)

    def _record(self, step: Step, batch: Prepared, rows: np.ndarray | None, bar: tqdm) -> None:
        stepper, progress = self.stepper, self.stepper.run.progress
        with self._changing():
            progress.batch += 1  # a batch that fails is used up too, so that fit can go on after it
            try:
                loss = step.loss()
            except InputError as error:
                where = f"That was batch {progress.batch} of epoch {progress.epoch + 1}"
                if rows is not None and len(rows := np.concatenate(stepper.group.gather(rows))) <= _ROWS_SHOWN:
                    where += f", with the data's rows {', '.join(map(str, rows))} (counted from 0)"
                outcome = "only its earlier windows were trained on" if step.is_partly_done else "it changed nothing"
                raise InputError(f"{error}\n{where}; {outcome}.") from None
            progress.loss_sum, progress.rows = progress.loss_sum + loss * step.rows, progress.rows + step.rows
            if step.rows:
                self._latest = batch.feeds
                stepper.run.history.steps.append(stepper.steps)
                stepper.run.history.step_losses.append(loss)
                self._call(lambda callback: callback.on_step(self.trainer, loss))
        bar.set_postfix_str(f"loss {progress.loss_sum / max(progress.rows, 1):.4g}", refresh=False)
        bar.update()
        self._stop_if_asked()
        before, self._steps = self._steps, stepper.steps
        if self.folder is not None and self.save_every and self._steps // self.save_every > before // self.save_every:
            save(stepper, self.folder)

    @property
    def _waiting(self) -> int:
        """How many batches are accumulated, and not yet applied."""
        return self.stepper.scalar(layout.ACCUMULATED) or 0

    def _apply_accumulated(self) -> None:
        if self._waiting and layout.COUNTED in self.stepper.state.names:
            with self._changing(), suppress(InputError, StopIteration):
                self.stepper.apply_accumulated(self._latest or self._first_feeds())
        if self._waiting:
            warnings.warn(
                f"The last {self._waiting} batches are accumulated, but not yet applied. The next fit or steps will.",
                stacklevel=5,
            )

    def _first_feeds(self) -> Mapping[str, np.ndarray]:
        batch, _ = next(self.data.batches(self.batching, self.stepper.run.progress.epoch))
        return self.stepper.inputs.feeds(batch, self.stepper.run.labels)

    def _measure(self) -> dict[str, float]:
        source = self.data if self.validation is None else self.validation
        if self.validation is None and not self.chosen:
            return {}

        def batches() -> Iterator[Any]:
            for batch, _ in source.batches(self.batching.in_order(), self.stepper.run.progress.epoch):
                if self.stepper.group.size == 1:  # several go through their parts at their own pace
                    self._stop_if_asked()
                yield batch

        try:
            results = metrics.evaluate(self.stepper, batches(), self.chosen)
        except InputError as error:
            raise InputError(f"Validation after step {self.stepper.steps}: {error}") from None
        if self.validation is None:
            return {name: results[name] for name in self.chosen}
        return {f"val_{name}": value for name, value in results.items()}

    def _remember_if_best(self, loss: float) -> None:
        run = self.stepper.run
        if loss < (math.inf if run.progress.best_loss is None else run.progress.best_loss):
            run.progress.best_loss, run.progress.epochs_since_best, run.best = loss, 0, self.stepper.weights()
        else:
            run.progress.epochs_since_best += 1

    def _has_stalled(self) -> bool:
        return self.patience is not None and self.stepper.run.progress.epochs_since_best >= self.patience

    def _finish(self) -> None:
        run, progress = self.stepper.run, self.stepper.run.progress
        if progress.epoch < progress.last_epoch:  # stopped early
            self._apply_accumulated()
        with self._changing():
            if self.patience is not None and progress.epochs_since_best and run.best:
                self.stepper.set_weights(run.best)
                if self.progress_bar is not False:
                    print(
                        f"Kept the best weights, of epoch {progress.epoch - progress.epochs_since_best}.",
                        file=sys.stderr,
                    )
            progress.epochs_asked, progress.best_loss, progress.epochs_since_best, run.best = None, None, 0, {}
        self._stop_if_asked()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        self._is_whole = False
        try:
            yield
        except Exception:
            self._is_whole = True
            raise
        self._is_whole = True

    def _stop_if_asked(self) -> None:
        if any(self.stepper.group.gather(self._interrupted.is_set())):
            raise KeyboardInterrupt

    @contextmanager
    def _deferring_interrupts(self) -> Iterator[None]:
        """Ctrl-C waits until the step is over. A second one ends a wait for data."""

        def note(*_: object) -> None:
            if self._interrupted.is_set() and self._is_whole and self.stepper.group.size == 1:
                raise KeyboardInterrupt
            self._interrupted.set()

        with interrupts.handled_by(note):
            yield
