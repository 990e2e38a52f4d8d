"""The Trainer."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial, total_ordering
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx_ir

from ort_ops import arguments
from ort_ops.data import labels as labelling
from ort_ops.data import sources
from ort_ops.data.text import TextData, is_text_file
from ort_ops.errors import InputError, ModelError
from ort_ops.onnx_io import files, folders
from ort_ops.passes.adapt import Adaptation, linear_models
from ort_ops.runtime.processes.group import ALONE, warn_of_copies, world
from ort_ops.step import data_parallel, layout
from ort_ops.step.options import Options
from ort_ops.step.pipeline import STEP_PASSES, Inference, build_step
from ort_ops.step.plan import make_plan, plan_with_batch_axis
from ort_ops.target import GROUPS, Target
from ort_ops.trainer import callbacks as calling
from ort_ops.trainer import checkpoint, exchange, export, loop, observers, prediction
from ort_ops.trainer import metrics as measuring
from ort_ops.trainer.history import History
from ort_ops.trainer.monitor import Monitor
from ort_ops.trainer.parallel import ParallelStepper, is_parallel
from ort_ops.trainer.run import Run, new_identity
from ort_ops.trainer.step_queue import Step
from ort_ops.trainer.stepper import Stepper
from ort_ops.trainer.streaming import StreamingStepper


class _Unstated(int):
    """A default that can be told from the same number, given."""


USUAL_BATCH_SIZE, _TEXTS_IN_A_BATCH = _Unstated(32), 8


@total_ordering
class StepLoss:
    """A step's loss, before its update. `float(loss)` gives the number; it also formats and compares as one."""

    def __init__(self, value: float | Step) -> None:
        self._value = value

    def __float__(self) -> float:
        if isinstance(self._value, Step):
            self._value = self._value.loss()
        return self._value

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return StepLoss, (float(self),)

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __repr__(self) -> str:
        return repr(float(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(float(self), dtype)

    def __eq__(self, other: Any) -> bool:
        return float(self) == other

    def __lt__(self, other: Any) -> bool:
        return float(self) < other


def _add_batch_axis(stepper: Stepper, options: Options) -> None:
    """Build the step anew, for a model that has turned out to take single examples. Its state stays."""
    with stepper.lock, warnings.catch_warnings(action="ignore"):  # the first step gave them already
        run, state = stepper.run, stepper.read()
        try:
            plan = plan_with_batch_axis(run.model, run.adapters, options)
        except ModelError as error:
            raise InputError(f"The data has a batch axis, but the model has none. {error}") from None
        run.step = build_step(plan, options, data_parallel.PASSES if is_parallel(run) else STEP_PASSES)[0]
        run.evaluation = cache(partial(Inference(run.model, plan.adaptation, set(state)).evaluation, options))
        run.former_identity, run.identity = run.identity, new_identity()  # a checkpoint's graphs never change
        stepper.inputs.add_batch_axis = None
        stepper.start(state)


def _checked(distributed: bool | str) -> bool | str:
    if not isinstance(distributed, bool) and distributed != "sharded":
        raise InputError(f"distributed is {distributed!r}, but must be True, False or 'sharded'.")
    return distributed


def _own_labels(model: onnx_ir.Model, target: Target) -> list[str] | None:
    names = linear_models.class_names(model)
    return names if names and len(names) == target.classes else None


class Trainer:
    """Trains a model, keeping its weights and the optimiser's state on the device.

    `options` are those of `training_model`. `labels` names the classes in order. `threads` limits the
    CPU threads, and `providers` goes to ONNX Runtime. With `distributed`, all processes that MPI started train one
    model, and must make the same calls; "sharded" also divides the optimiser's state among them.
    """

    def __init__(
        self,
        model: files.ModelSource,
        backend: str = "auto",
        *,
        labels: Iterable[object] | None = None,
        threads: int | None = None,
        providers: Any = None,
        distributed: bool | str = False,
        **options: Any,
    ) -> None:
        chosen, passes = Options.of(options), data_parallel.PASSES if _checked(distributed) else STEP_PASSES
        if distributed and chosen.carry:
            raise InputError("A model with `carry` trains in one process. Leave out `distributed`.")
        plan = make_plan(model, chosen, is_for_trainer=True)
        plan.warn()
        checks_statistics = chosen.batch_norm == "auto" and not distributed and observers.has_learnt_statistics(plan)
        step, state = build_step(plan, chosen, passes)
        inference = Inference(plan.model, plan.adaptation, set(state), plan.adapters)
        run = Run(
            plan.model, step, cache(partial(inference.evaluation, chosen)), plan.adapters, chosen.seed, plan.sources
        )
        run.base, run.folder = plan.base, plan.folder
        if (
            plan.base is not None
            and plan.folder is None
            and (plan.adaptation.language or GROUPS in step.description.batch)
        ):
            run.folder = folders.around(plan.base.source)
        self._start(run, state, backend, threads, providers, distributed)
        self._stepper.observers.append(observers.UnshiftedLabelsCheck())
        if checks_statistics:
            self._stepper.observers.append(observers.BatchStatisticsCheck(chosen))
        if plan.adaptation == Adaptation(chosen.qat) and plan.batch_obstacle is None:
            self._stepper.inputs.add_batch_axis = partial(_add_batch_axis, weakref.proxy(self._stepper), chosen)
        labelled = self._stepper.inputs.labelled
        if labels is not None:
            run.labels = labelling.checked(labels, labelled)
        elif labelled is not None:
            run.labels = labelling.stored(plan.model.metadata_props, labelled) or _own_labels(plan.model, labelled)

    def _start(
        self,
        run: Run,
        state: dict[str, np.ndarray],
        backend: str,
        threads: int | None,
        providers: Any,
        distributed: bool | str,
    ) -> None:
        threads = None if threads is None else arguments.whole("threads", threads, 1)
        kind: Callable[..., Stepper] = StreamingStepper if run.adaptation.carry else Stepper
        if is_parallel(run):
            kind = partial(
                ParallelStepper, group=world() if distributed else ALONE, is_sharded=distributed == "sharded"
            )
        elif distributed:
            raise InputError(
                "This run was begun without `distributed`, so its step has no exchange. Make a Trainer with "
                "distributed=True, and give its load_state the `state()` of this one."
            )
        if not distributed:
            warn_of_copies()
        self._run, self._stepper = run, kind(run, state, backend, threads, providers)
        if self._stepper.description.ends_at_zero:
            self._stepper.observers.append(observers.ScheduleEndCheck())
        self._fitting_thread: int | None = None
        files.page_out(run.model)
        self._sources = sources.Opener(self._stepper.inputs, run, self._stepper.group.spread)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        backend: str = "auto",
        *,
        threads: int | None = None,
        providers: Any = None,
        distributed: bool | str = False,
        base: str | os.PathLike[str] | None = None,
    ) -> Self:
        """The trainer that `save` wrote to this folder, on any back end and any number of processes.

        `base` is where the model is now, for a checkpoint that only refers to it.
        """
        trainer = cls.__new__(cls)
        trainer._start(
            *checkpoint.load(Path(path), None if base is None else Path(base)),
            backend,
            threads,
            providers,
            _checked(distributed),
        )
        return trainer

    @property
    def backend(self) -> str:
        """The back end in use; never "auto"."""
        return self._stepper.backend

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._stepper.group.rank

    @property
    def processes(self) -> int:
        """How many train together."""
        return self._stepper.group.size

    @property
    def steps(self) -> int:
        """How many batches have been trained on."""
        return self._stepper.steps

    @property
    def labels(self) -> list[str] | None:
        """The names of the classes, in the order of their numbers, if they have names."""
        return None if self._run.labels is None else list(self._run.labels)

    @property
    def history(self) -> History:
        """What all calls of `fit` measured."""
        return self._run.history

    @property
    def lr(self) -> float:
        """The learning rate, before any schedule scales it. It can be set between steps."""
        return self._stepper.scalar(layout.LEARNING_RATE)

    @lr.setter
    def lr(self, rate: float) -> None:
        self._stepper.write(layout.LEARNING_RATE, arguments.number("lr", rate))

    def step(self, batch: Any) -> StepLoss:
        """Train on one batch: a dict of arrays by input name, or a tuple in the inputs' order.

        Each process of a distributed run passes its own rows, and gets the loss over all of them.

        It may return while a GPU still works. A bad batch changes nothing, and its error comes by the next
        `float(loss)`, `weights`, `save` or `export`.
        """
        with self._stepper.lock:
            self._refuse_during_fit()
            return StepLoss(self._stepper.step(batch))

    def _batching(self, size: int) -> sources.Batching:
        size = _TEXTS_IN_A_BATCH if size is USUAL_BATCH_SIZE and self._stepper.description.packing else size
        return sources.Batching(arguments.whole("batch_size", size, 1), part=(self.rank, self.processes))

    def _as_data(self, data: Any) -> Any:
        return TextData(data) if self._stepper.inputs.reads_text and is_text_file(data) else data

    def _refuse_during_fit(self) -> None:
        if self._fitting_thread not in (None, threading.get_ident()):
            raise InputError("Another thread is in this Trainer's fit. Wait for it, or give each thread its own.")

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        with self._stepper.lock:
            self._refuse_during_fit()
            outer, self._fitting_thread = self._fitting_thread, threading.get_ident()
        try:
            yield
        finally:
            self._fitting_thread = outer

    def fit(
        self,
        data: Any,
        epochs: int = 1,
        batch_size: int = USUAL_BATCH_SIZE,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        validation: Any = None,
        metrics: measuring.Metrics = (),
        patience: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        progress: bool | None = None,
        monitor: str = "val_loss",
        mode: str | None = None,
        callbacks: Any = (),
    ) -> History:
        """Train for `epochs` more epochs; the same call after an interruption trains only for the rest.

        `data` is a dict or tuple of arrays, a file, an iterable of batches, or a function from the epoch's
        number to such an iterable. A language model's batches have 8 examples, unless `batch_size` is given.
        `validation` is any of these, or the share of the rows to hold out.
        `patience` stops after so many epochs without a better `monitor`, and keeps the best weights; `mode` is "min"
        or "max", for a metric of your own. `callbacks` holds functions, or objects from `ort_ops.callbacks`.
        The folder `checkpoint` is saved to after each epoch, every `checkpoint_every` steps, and on Ctrl-C.
        """
        epochs = arguments.whole("epochs", epochs)
        batching = replace(self._batching(batch_size), shuffle=bool(shuffle), drop_last=bool(drop_last), augment=True)
        if (
            patience is not None
            and arguments.whole("patience", patience, 1)
            and validation is None
            and monitor == "val_loss"
        ):
            raise InputError("`patience` watches the validation loss, so it needs `validation`.")
        if checkpoint_every is not None and arguments.whole("checkpoint_every", checkpoint_every, 1) and not checkpoint:
            raise InputError("`checkpoint_every` needs `checkpoint`, the folder to save to.")
        chosen = measuring.choose(metrics, self._stepper.inputs.targets)
        training, held_out = self._sources.open_pair(self._as_data(data), self._as_data(validation))
        training.check(batching, passes=epochs * (2 if chosen and held_out is None else 1))
        if held_out is not None:
            held_out.check(batching.in_order(), passes=epochs)
        folder = None if checkpoint is None else Path(checkpoint)
        settings = epochs, batching, chosen, patience, folder, checkpoint_every, False if self.rank else progress
        watchers = Monitor.of(monitor, mode), calling.listed(callbacks), self
        with self._fitting():
            loop.Loop(self._stepper, training, held_out, *settings, *watchers).fit()
        return self.history

    def evaluate(
        self, data: Any, batch_size: int = USUAL_BATCH_SIZE, *, metrics: measuring.Metrics = ()
    ) -> dict[str, float]:
        """The loss and metrics over all of `data`, in inference mode."""
        batching = self._batching(batch_size)
        chosen, source = (
            measuring.choose(metrics, self._stepper.inputs.targets),
            self._sources.open(self._as_data(data)),
        )
        source.check(batching, passes=1)
        return measuring.evaluate(self._stepper, (batch for batch, _ in source.batches(batching, 0)), chosen)

    def predict(self, data: Any, batch_size: int = 32) -> dict[str, Any]:
        """Each of the model's outputs for all of `data`, in inference mode and in the order of the rows."""
        return prediction.predict(self._stepper, data, sources.Batching(arguments.whole("batch_size", batch_size, 1)))

    def weights(self) -> dict[str, np.ndarray]:
        """Copies of the initializers that training changes, running statistics and adapters included."""
        stored = self._run.model.graph.initializers
        types = {name: each.const_value.dtype.numpy() for name, each in stored.items() if each.const_value is not None}
        return {name: a.astype(types.get(name, a.dtype), copy=False) for name, a in self._stepper.weights().items()}

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Replace any of the weights that `weights` gives. The optimiser keeps its state. A bad one changes nothing."""
        with self._stepper.lock:
            self._refuse_during_fit()
            self._stepper.set_weights(exchange.checked_weights(weights, self._stepper.weights()))

    def state(self) -> dict[str, np.ndarray]:
        """Copies of the weights and the optimiser's state, by their names in a step file."""
        return self._stepper.read()

    def load_state(self, state: exchange.StateSource) -> None:
        """Go on from a state: a dict such as `state` gives, or a safetensors file or its bytes, from any binding.

        If it holds only the `weight/` entries, the optimiser keeps its own state. A bad one changes nothing.
        """
        with self._stepper.lock:
            self._refuse_during_fit()
            self._stepper.restore(exchange.checked(state, self._stepper.read()))

    def export(
        self, path: files.Destination | None = None, *, overwrite: bool = False, merge: bool | None = None
    ) -> Any:
        """The model with its new weights, in inference mode: written to `path`, or else returned as a ModelProto.

        One that came as a folder goes to a folder, with its tokenizer and configs. Replacing the files that the model
        came from takes `overwrite=True`. Adapters are merged into their float matrices unless rounding would lose
        much of them; `merge` decides for all.
        """
        if path is None:
            return export.model(self._run, self._stepper.weights(), None, overwrite, merge)
        return self._on_first(lambda weights: export.model(self._run, weights, path, overwrite, merge))

    def export_adapter(
        self, path: files.Destination, format: str = "onnx", *, base: files.Destination | bool = True
    ) -> Path | None:
        """Write the adapters alone: as an .onnx_adapter, or with format="peft" to a folder that PEFT reads.

        An .onnx_adapter needs a base model with inputs for it, whose path is returned. That goes to `base`: by default
        beside the adapter, as NAME.base for a folder and NAME.base.onnx for a file. False writes none.
        """
        return self._on_first(lambda weights: export.adapter(self._run, weights, path, format, base))

    def _on_first(self, write: Callable[[dict[str, np.ndarray]], Any]) -> Any:
        self._stepper.finish()
        return self._stepper.group.each(lambda: None if self.rank else write(self._stepper.weights()))[0]

    def save(self, path: str | os.PathLike[str], *, copy_base: bool | None = None) -> None:
        """Write a checkpoint to this folder. One that is there stays whole until the new one is.

        Without `copy_base` it refers to the model's files for the frozen weights, and needs them unchanged. That is
        the default for a language model with adapters.
        """
        loop.save(self._stepper, Path(path), copy_base)
