"""Runs a run's graphs on a back end, and accounts for steps that a GPU has yet to finish."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ort_ops.errors import Error, InputError
from ort_ops.runtime import backends
from ort_ops.runtime.gpu.state import GpuState
from ort_ops.runtime.host_state import HostState
from ort_ops.runtime.session import Session, choose_backend, provider_names
from ort_ops.runtime.state import Outcome, State
from ort_ops.runtime.step_model import Placement
from ort_ops.training import batches, interrupts, layout, status
from ort_ops.training.layout import Description
from ort_ops.training.objective import SHAPE_COMPLAINT
from ort_ops.training.run import Run

_FAILED_NODE = re.compile(r"running (\w+) node\. Name:'(.*?)' Status Message: (?!Non-zero)(.*)", re.DOTALL)
_NO_MEMORY = re.compile(r"out of memory|Failed to allocate memory", re.IGNORECASE)


@dataclass
class Prepared:
    """A batch on its way to the device, or what is wrong with it."""

    feeds: Mapping[str, np.ndarray]
    uploaded: Any = None
    fault: str | None = None


@dataclass(eq=False)
class Step:
    stepper: Stepper
    rows: int
    outcome: Outcome | None = None  # until it is accounted for
    value: float = 0.0
    fault: str | None = None

    @property
    def is_over(self) -> bool:
        return self.outcome is None or self.outcome.is_ready()

    def loss(self) -> float:
        """Waits for the step. Raises for an earlier bad batch that nobody has heard of, and then for its own."""
        self.stepper.finish(self)
        if self.fault is not None:
            raise InputError(self.fault)
        return self.value


class Stepper:
    def __init__(
        self, run: Run, state: Mapping[str, np.ndarray], backend: str, threads: int | None, providers: Any
    ) -> None:
        self.run, self.backend = run, choose_backend(backend, providers)
        self.inputs, self.description = batches.Inputs(run.step), run.step.description
        providers = providers or backends.default_providers(self.backend, self.description.precision != "float32")
        kind = GpuState if backends.CUDA in provider_names(providers) else HostState
        self.state: State = kind(run.step.link(run.model), state, Placement(self.backend, threads, providers))
        self._steps = int(state[layout.STEP])
        self._running: deque[Step] = deque()
        self._unheard: deque[Step] = deque()  # bad batches whose errors have not been raised

    @cached_property
    def _evaluation(self) -> tuple[Session, Description]:
        graph = self.run.evaluation()
        return self.state.open(graph.link(self.run.model)), graph.description

    @property
    def steps(self) -> int:
        while self._running:
            self._account()
        return self._steps

    def weights(self) -> dict[str, np.ndarray]:
        """What goes back into the model, in the state's types."""
        self.finish()
        names = [name for name in self.state.names if name.startswith(layout.WEIGHT)]
        return {name.removeprefix(layout.WEIGHT): self.state.read(name) for name in names}

    def prepare(self, batch: Any) -> Prepared:
        """Check a batch and start its upload. Only the latest one can be launched."""
        try:
            feeds = self.inputs.feeds(batch, self.run.labels)
        except InputError as error:
            return Prepared({}, fault=str(error))
        # Many exported models cannot even run on a batch with no rows.
        return Prepared(feeds, None if batches.has_no_rows(feeds) else self.state.upload(feeds))

    def launch(self, batch: Prepared, deferring: bool = False) -> Step:
        """Start a step. A fault that is known at once is raised, unless `deferring` leaves that to `Step.loss`."""
        while self._running and self._running[0].is_over:
            self._account()
        if self._unheard:
            raise InputError(f"{self._unheard.popleft().fault}\nThis call's own batch was not used; pass it again.")
        step, fault = Step(self, 0), batch.fault
        if batch.uploaded is not None:
            try:
                with interrupts.postponed(), _explained(batch.feeds):
                    step.outcome, step.rows = self.state.advance(batch.uploaded), batches.row_count(batch.feeds)
                    self._running.append(step)
            except InputError as error:
                fault = str(error)
        if fault is not None:
            step.fault = f"Step {self.steps + 1}: {fault}"
        if not deferring and (step.outcome is None or step.outcome.is_immediate):
            if step.fault is not None:
                raise InputError(step.fault)
            if step.outcome is not None:
                step.loss()
        return step

    def finish(self, last: Step | None = None) -> None:
        """Wait for all steps, or for those up to `last`, and raise for the first bad batch not yet heard of."""
        while self._running and (last is None or last.outcome is not None):
            self._account()
        if self._unheard:
            raise InputError(str(self._unheard.popleft().fault))

    def _account(self) -> None:
        step = self._running[0]
        assert step.outcome is not None
        value, verdict = step.outcome.wait()
        fault = status.explain(verdict, self.description.messages, self.description.trained)
        self._running.popleft()
        step.outcome, step.value = None, value
        if fault is None:
            self._steps += 1
        else:
            step.fault = f"Step {self._steps + 1}: {fault}"
            self._unheard.append(step)

    def evaluate(self, feeds: Mapping[str, np.ndarray], with_outputs: bool) -> list[np.ndarray]:
        """The mean and the count of each term of the loss, then the output for each target."""
        self.finish()
        session, description = self._evaluation
        outputs = [f"output/{index}" for index in range(len(description.targets) * with_outputs)]
        with _explained(feeds):
            verdict, *results = self.state.run(session, feeds, ["status", "means", "counts", *outputs])
        if (fault := status.explain(verdict, description.messages, description.trained)) is not None:
            raise InputError(fault)
        return results


@contextmanager
def _explained(feeds: Mapping[str, np.ndarray]) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise InputError(_explain(str(error), feeds)) from None


def _explain(failure: str, feeds: Mapping[str, np.ndarray]) -> str:
    shapes = "The batch has " + ", ".join(f"{name} {list(array.shape)}" for name, array in feeds.items())
    if _NO_MEMORY.search(failure):
        return f"Memory ran out. {shapes}. Use smaller batches, a half `precision`, or `recompute`."
    if (found := _FAILED_NODE.search(failure)) is None:
        return f"ONNX Runtime failed: {failure.strip().rstrip('.')}. {shapes}."
    op_type, name, message = found.groups()
    if name.startswith(SHAPE_COMPLAINT):
        return f"{name}. {shapes}."
    return f"{op_type} '{name}': {message.strip().rstrip('.')}. {shapes}."
