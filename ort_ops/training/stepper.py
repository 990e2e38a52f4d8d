"""Runs a run's graphs on a back end."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnxruntime as ort

from ort_ops.errors import Error, InputError
from ort_ops.runtime.session import Session, open_session
from ort_ops.runtime.state import State
from ort_ops.training import batches, layout, status
from ort_ops.training.layout import Description
from ort_ops.training.objective import SHAPE_COMPLAINT
from ort_ops.training.run import Run
from ort_ops.training.step import Graph

_FAILED_NODE = re.compile(r"running (\w+) node\. Name:'(.*?)' Status Message: (?!Non-zero)(.*)", re.DOTALL)
_FATAL_ONLY = 4


class Stepper:
    def __init__(
        self, run: Run, state: Mapping[str, np.ndarray], backend: str, threads: int | None, providers: Any
    ) -> None:
        self.run, self.backend, self._threads, self._providers = run, backend, threads, providers
        self.inputs, self.description = batches.Inputs(run.step), run.step.description
        self._session = self._open(run.step)
        self.backend = self._session.backend
        self.state = State(state, self._session)

    def _open(self, graph: Graph) -> Session:
        options = ort.SessionOptions()
        options.intra_op_num_threads = self._threads or 0
        options.use_deterministic_compute = True
        options.enable_mem_pattern = False  # it would keep a plan for every shape of batch ever seen
        options.log_severity_level = _FATAL_ONLY  # it would log each error that we raise
        return open_session(graph.link(self.run.model), self.backend, options, providers=self._providers)

    @cached_property
    def _evaluation(self) -> tuple[Session, Description]:
        graph = self.run.evaluation()
        return self._open(graph), graph.description

    @property
    def steps(self) -> int:
        return int(self.state.read(layout.STEP))

    def weights(self) -> dict[str, np.ndarray]:
        """What goes back into the model, in the state's types."""
        names = [name for name in self.state.names if name.startswith(layout.WEIGHT)]
        return {name.removeprefix(layout.WEIGHT): self.state.read(name) for name in names}

    def step(self, batch: Any) -> tuple[float, int]:
        """Train on one batch. Returns its loss and its number of rows."""
        try:
            feeds = self.inputs.feeds(batch, self.run.labels)
            if batches.has_no_rows(feeds):  # many exported models cannot even run on it
                return 0.0, 0
            (loss,) = self._checked_run(self._session, self.description, feeds, ["loss"])
        except InputError as error:
            raise InputError(f"Step {self.steps + 1}: {error}") from None
        self.state.advance()
        return float(loss), batches.row_count(feeds)

    def evaluate(self, feeds: Mapping[str, np.ndarray], with_outputs: bool) -> list[np.ndarray]:
        """The mean and the count of each term of the loss, then the output for each target."""
        session, description = self._evaluation
        outputs = [f"output/{index}" for index in range(len(description.targets) * with_outputs)]
        return self._checked_run(session, description, feeds, ["means", "counts", *outputs])

    def _checked_run(
        self, session: Session, description: Description, feeds: Mapping[str, np.ndarray], fetches: Sequence[str]
    ) -> list[np.ndarray]:
        try:
            verdict, *results = self.state.run(session, feeds, ["status", *fetches])
        except Error:
            raise
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise InputError(_explain(str(error), feeds)) from None
        if (fault := status.explain(verdict, description.messages, description.trained)) is not None:
            raise InputError(fault)
        return results


def _explain(failure: str, feeds: Mapping[str, np.ndarray]) -> str:
    shapes = "The batch has " + ", ".join(f"{name} {list(array.shape)}" for name, array in feeds.items())
    if (found := _FAILED_NODE.search(failure)) is None:
        return f"ONNX Runtime failed: {failure.strip().rstrip('.')}. {shapes}."
    op_type, name, message = found.groups()
    if name.startswith(SHAPE_COMPLAINT):
        return f"{name}. {shapes}."
    return f"{op_type} '{name}': {message.strip().rstrip('.')}. {shapes}."
