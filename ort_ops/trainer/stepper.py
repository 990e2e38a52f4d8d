"""Runs a run's graphs on a back end."""

import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from ort_ops.data import batches, tokens
from ort_ops.data.sources import Batching, Source
from ort_ops.errors import Error, InputError
from ort_ops.ir import Value
from ort_ops.runtime import backends
from ort_ops.runtime.gpu.state import GpuState
from ort_ops.runtime.host_state import HostState
from ort_ops.runtime.processes.group import ALONE, Group
from ort_ops.runtime.session import Session, choose_backend
from ort_ops.runtime.state import Outcome, State
from ort_ops.runtime.step_model import Placement
from ort_ops.step import layout, status
from ort_ops.step.graph import StepGraph
from ort_ops.step.layout import Description
from ort_ops.step.objective import SHAPE_COMPLAINT
from ort_ops.step.optimisers import schedules
from ort_ops.step.pipeline import Inference
from ort_ops.target import DECODER_PREFIX, TOKENS
from ort_ops.trainer import interrupts
from ort_ops.trainer.run import Run
from ort_ops.trainer.step_queue import Step, StepQueue

_FAILED_NODE = re.compile(r"running (\w+) node\. Name:'(.*?)' Status Message: (?!Non-zero)(.*)", re.DOTALL)
_NO_MEMORY = re.compile(r"out of memory|Failed to allocate memory|Available memory of", re.IGNORECASE)
Evaluation = tuple[Session, Description]
Explainer = Callable[[np.ndarray], str | None]  # of a status


@dataclass
class Prepared:
    """A batch on its way to the device, or what is wrong with it."""

    feeds: Mapping[str, np.ndarray]
    uploaded: Any = None
    fault: str | None = None
    rows: int | None = None  # of the whole batch, if these feeds are a part


class Stepper:
    """Threads take turns: each method holds `lock`, as must whoever uses `state` or needs two calls to be one."""

    group: Group = ALONE

    def __init__(
        self, run: Run, state: Mapping[str, np.ndarray], backend: str, threads: int | None, providers: Any
    ) -> None:
        self.run, self.backend = run, choose_backend(backend, providers)
        tf32 = run.step.description.precision != "float32"
        providers = backends.with_defaults(providers or backends.default_providers(self.backend, tf32), tf32)
        self._placement, self.inputs = Placement(self.backend, threads, providers), self._new_inputs()
        self.lock = threading.RLock()
        self.observers: list[Callable[[Stepper, Mapping[str, np.ndarray]], None]] = []  # called before each step
        self.start(state)

    def _new_inputs(self) -> batches.Inputs:
        described, folder, rounds = self.run.step.description, self.run.folder, self.backend == "cuda"
        if described.packing is None:
            return (
                tokens.Groups()
                if any(each.kind == "matches" for each in described.targets)
                else batches.Inputs({}, (), ())
            )
        if DECODER_PREFIX + TOKENS in described.batch:
            return tokens.SourceAndTarget(folder and folder.setting("decoder_start_token_id"), rounds)
        return tokens.Tokens(described.packing, described.longest, rounds)

    def fed(self) -> dict[str, Value]:
        return {name: self.run.step.builder.inputs[name] for name in self.description.batch}

    def start(self, state: Mapping[str, np.ndarray]) -> None:
        """Take up the run's step, in this state."""
        run, inputs = self.run, self.inputs
        self.description = described = run.step.description
        inputs.describe(self.fed(), described.targets, described.unused)
        inputs.batch_obstacle, inputs.of_the_model = described.batch_obstacle, {v.name for v in run.model.graph.inputs}
        self.state = self._new_state(run.step.linked(run.model), state)
        self._queue = StepQueue(self._explainer(), int(state[layout.STEP]), self.lock)
        self._predictions: dict[bool, Evaluation] = {}
        vars(self).pop("evaluation", None)
        # A user who did not ask for float16 does not expect the first batches to be spent on finding its scale.
        is_unasked = layout.LOSS_SCALE in state and described.precision != "float16"
        self._seeks_scale = is_unasked and not state[layout.STEP]

    def _new_state(self, step: StepGraph, state: Mapping[str, np.ndarray]) -> State:
        kind = GpuState if backends.CUDA in backends.provider_names(self._placement.providers) else HostState
        return kind(step, state, self._placement)

    def _explainer(self) -> Explainer:
        return partial(status.explain, messages=self.description.messages, weights=self.description.trained)

    @cached_property
    def evaluation(self) -> Evaluation:
        return self.open(self.run.evaluation())

    def prediction(self, averaged: bool = True) -> Evaluation:
        averaged &= bool(self._averaged)
        if averaged not in self._predictions:
            inference = Inference(self.run.model, self.run.adaptation, self.state.names)
            graph = inference.prediction(averaged)
            self.predicted_from = {name: graph.builder.inputs[name] for name in graph.description.batch}
            self._predictions[averaged] = self.open(graph)
        return self._predictions[averaged]

    def pieces(self, feeds: Mapping[str, np.ndarray], averaged: bool) -> Iterator[Mapping[str, np.ndarray]]:
        """What the graphs are fed for a batch."""
        yield feeds

    def steps_for(self, data: Source, batching: Batching, epochs: range) -> int:
        """0 if that is not known."""
        return (data.count(batching) or 0) * len(epochs)

    def levels_of(self, name: str) -> Sequence[str]:
        """The offsets that split an input's rows as `pieces` gives them."""
        return self.inputs.ports[name].levels

    def open(self, graph: StepGraph, is_brief: bool = False) -> Evaluation:
        with self.lock:
            return self.state.open(graph.linked(self.run.model), is_brief), graph.description

    @property
    def steps(self) -> int:
        return self._queue.steps

    def read(self, prefix: str = "") -> dict[str, np.ndarray]:
        """Copies of the state's tensors whose names start so, after all steps that were started."""
        with self.lock:
            self.finish()
            return {name: self.state.read(name) for name in self.state.names if name.startswith(prefix)}

    @property
    def _averaged(self) -> list[str]:
        return [name.removeprefix(layout.AVERAGE) for name in self.state.names if name.startswith(layout.AVERAGE)]

    def weights(self) -> dict[str, np.ndarray]:
        """What goes back into the model, in the state's types."""
        with self.lock:
            prefixes = layout.WEIGHT, layout.AVERAGE
            return {name.removeprefix(prefix): x for prefix in prefixes for name, x in self.read(prefix).items()}

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        with self.lock, interrupts.postponed():
            for name, array in weights.items():
                self.state.write(layout.WEIGHT + name, array)
            for name in weights.keys() & set(self._averaged):
                self.state.write(layout.AVERAGE + name, weights[name])

    def rate(self) -> float | None:
        """The learning rate of the latest update, or else the first; None if the step did not note its schedules."""
        if self.description.schedules is None:
            return None
        names = {layout.LEARNING_RATE, layout.UPDATES, layout.SCHEDULE_STEPS}.intersection(self.state.names)
        state = {name: np.array(self.scalar(name)) for name in names}
        state[layout.UPDATES] = np.array(max(state[layout.UPDATES] - 1, 0))
        return schedules.rate_at(self.description.schedules, state)

    def scalar(self, name: str) -> Any:
        """One number of the state; None if this step has no such."""
        with self.lock:
            return self.state.read(name).item() if name in self.state.names else None

    def write(self, name: str, array: Any) -> None:
        with self.lock:
            self.state.write(name, np.asarray(array))

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        with self.lock, interrupts.postponed():
            for name, array in state.items():
                self.state.write(name, array)
            self._queue = StepQueue(self._explainer(), self.scalar(layout.STEP), self.lock)
            self._seeks_scale &= not self.steps

    def prepare(self, batch: Any) -> Prepared:
        """Check a batch and start its upload. Only the latest one can be launched."""
        try:
            feeds = self.inputs.feeds(batch, self.run.labels)
        except InputError as error:
            return Prepared({}, fault=str(error))
        with self.lock:
            # Many exported models cannot even run on a batch with no rows.
            return Prepared(feeds, None if batches.has_no_rows(feeds) else self.state.upload(feeds))

    def launch(self, batch: Prepared) -> Step:
        """Start a step. What is wrong with the batch is left for `Step.loss` to raise."""
        queue = self._queue
        with self.lock:
            self._check_before_step()
            if batch.uploaded is None:
                return Step(queue) if batch.fault is None else queue.refused(batch.fault)
            for observer in self.observers:
                observer(self, batch.feeds)
            try:
                with interrupts.postponed(), explained(batch.feeds):
                    outcome = (
                        self._seek_scale(batch) if self._seeks_scale else self._advance(batch.uploaded, batch.feeds)
                    )
                    return queue.started(outcome, batch.rows or batches.row_count(batch.feeds))
            except InputError as error:
                return queue.refused(str(error))

    def is_over(self, step: Step) -> bool:
        return step.is_over

    def _check_before_step(self) -> None:
        self._queue.check_before_step()

    def _advance(self, uploaded: Any, feeds: Mapping[str, np.ndarray]) -> Outcome:
        return self.state.advance(uploaded)

    def _upload_again(self, feeds: Mapping[str, np.ndarray]) -> Any:
        return self.state.upload(feeds)

    def _seek_scale(self, batch: Prepared) -> Outcome:
        """Repeat the batch for as long as it overflows, and so halves the loss scale."""
        trained = {layout.WEIGHT + name for name in self.description.trained}
        moving = [name for name in self.state.names if name.startswith(layout.WEIGHT) and name not in trained]
        before, uploaded = {name: self.state.read(name) for name in (layout.STEP, *moving)}, batch.uploaded
        while True:
            scale, outcome = self.scalar(layout.LOSS_SCALE), self._advance(uploaded, batch.feeds)
            self._seeks_scale = bool(outcome.wait()[1].any())
            if self.scalar(layout.LOSS_SCALE) == scale:
                return outcome
            for name, array in before.items():
                self.state.write(name, array)
            uploaded = self.state.upload(batch.feeds)

    def step(self, batch: Any) -> Step:
        """Start a step, and raise a fault that is known without waiting."""
        with self.lock:
            step = self.launch(self.prepare(batch))
            if step.fault is not None:
                raise InputError(step.fault)
            if step.outcome is not None and step.outcome.is_immediate:
                step.loss()
            return step

    def apply_accumulated(self, feeds: Mapping[str, np.ndarray]) -> None:
        """Update from the batches accumulated so far. The step needs feeds to run, but these count for nothing."""
        with self.lock, interrupts.postponed():
            self.finish()
            waiting, uploaded = self.scalar(layout.ACCUMULATED), self._upload_again(feeds)
            self.write(layout.ACCUMULATED, self.description.batches_per_update)
            try:
                with explained(feeds):
                    self._advance(uploaded, feeds).wait()
            except InputError:
                self.write(layout.ACCUMULATED, waiting)
                raise

    def finish(self) -> None:
        """Wait for all steps, and raise for a bad batch not yet reported."""
        self._queue.finish()

    def evaluate(self, evaluation: Evaluation, feeds: Mapping[str, np.ndarray], with_outputs: bool) -> list[np.ndarray]:
        """The mean and the count of each term of the loss, then the output for each target."""
        outputs = [f"output/{index}" for index in range(len(evaluation[1].targets) * with_outputs)]
        return self.fetch(evaluation, feeds, ["means", "counts", *outputs])

    def fetch(self, evaluation: Evaluation, feeds: Mapping[str, np.ndarray], names: Sequence[str]) -> list[np.ndarray]:
        session, description = evaluation
        with self.lock, explained(feeds):
            verdict, *results = self.state.run(
                session, {name: feeds[name] for name in description.batch}, ["status", *names]
            )
        if (fault := status.explain(verdict, description.messages, description.trained)) is not None:
            raise InputError(fault)
        return results


@contextmanager
def explained(feeds: Mapping[str, np.ndarray]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        if isinstance(error, Error) and not _NO_MEMORY.search(str(error)):
            raise
        raise InputError(_failure(str(error), feeds)) from None


def _failure(failure: str, feeds: Mapping[str, np.ndarray]) -> str:
    shapes = "The batch has " + ", ".join(f"{name} {list(array.shape)}" for name, array in feeds.items())
    if _NO_MEMORY.search(failure):
        return f"Memory ran out. {shapes}. Use smaller batches, a half `precision`, or `recompute`."
    if (found := _FAILED_NODE.search(failure)) is None:
        return f"ONNX Runtime failed: {failure.strip().rstrip('.')}. {shapes}."
    op_type, name, message = found.groups()
    if name.startswith(SHAPE_COMPLAINT):
        return f"{name}. {shapes}."
    return f"{op_type} '{name}': {message.strip().rstrip('.')}. {shapes}."
