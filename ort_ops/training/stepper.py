"""Runs a run's graphs on a back end."""

import re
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
from ort_ops.runtime.state import State
from ort_ops.runtime.step_model import Placement
from ort_ops.training import batches, interrupts, layout, status
from ort_ops.training.layout import Description
from ort_ops.training.ledger import Ledger, Step
from ort_ops.training.objective import SHAPE_COMPLAINT
from ort_ops.training.run import Run

_FAILED_NODE = re.compile(r"running (\w+) node\. Name:'(.*?)' Status Message: (?!Non-zero)(.*)", re.DOTALL)
_NO_MEMORY = re.compile(r"out of memory|Failed to allocate memory|Available memory of", re.IGNORECASE)


@dataclass
class Prepared:
    """A batch on its way to the device, or what is wrong with it."""

    feeds: Mapping[str, np.ndarray]
    uploaded: Any = None
    fault: str | None = None


class Stepper:
    def __init__(
        self, run: Run, state: Mapping[str, np.ndarray], backend: str, threads: int | None, providers: Any
    ) -> None:
        self.run, self.backend = run, choose_backend(backend, providers)
        self.inputs, self.description = batches.Inputs(run.step), run.step.description
        providers = providers or backends.default_providers(self.backend, self.description.precision != "float32")
        kind = GpuState if backends.CUDA in provider_names(providers) else HostState
        self.state: State = kind(run.step.link(run.model), state, Placement(self.backend, threads, providers))
        self._ledger = Ledger(self.description, int(state[layout.STEP]))

    @cached_property
    def _evaluation(self) -> tuple[Session, Description]:
        graph = self.run.evaluation()
        return self.state.open(graph.link(self.run.model)), graph.description

    @property
    def steps(self) -> int:
        return self._ledger.steps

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

    def launch(self, batch: Prepared) -> Step:
        """Start a step. What is wrong with the batch is left for `Step.loss` to raise."""
        ledger = self._ledger
        ledger.check_before_step()
        if batch.uploaded is None:
            return Step(ledger) if batch.fault is None else ledger.refused(batch.fault)
        try:
            with interrupts.postponed(), _explained(batch.feeds):
                return ledger.started(self.state.advance(batch.uploaded), batches.row_count(batch.feeds))
        except InputError as error:
            return ledger.refused(str(error))

    def step(self, batch: Any) -> Step:
        """Start a step, and raise a fault that is known without waiting."""
        step = self.launch(self.prepare(batch))
        if step.fault is not None:
            raise InputError(step.fault)
        if step.outcome is not None and step.outcome.is_immediate:
            step.loss()
        return step

    def finish(self) -> None:
        """Wait for all steps, and raise for a bad batch that nobody has heard of."""
        self._ledger.finish()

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
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        if isinstance(error, Error) and not _NO_MEMORY.search(str(error)):
            raise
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
