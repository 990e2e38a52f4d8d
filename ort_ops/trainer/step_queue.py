"""Accounts for steps that a GPU may not have finished, so that each bad batch is reported once and in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from ort_ops.errors import InputError
from ort_ops.runtime.state import Outcome


@dataclass(eq=False)
class Step:
    queue: StepQueue
    rows: int = 0
    outcome: Outcome | None = None  # until it is accounted for
    value: float = 0.0
    fault: str | None = None
    is_partly_done: bool = False  # of a batch that takes several steps

    @property
    def is_over(self) -> bool:
        return self.outcome is None or self.outcome.is_ready()

    def loss(self) -> float:
        """Waits for the step. Raises for a bad batch not yet reported, and then for its own."""
        self.queue.finish(self)
        if self.fault is not None:
            raise InputError(self.fault)
        return self.value


class StepQueue:
    """It holds no tensor, so a loss that is kept does not keep a Trainer's memory."""

    def __init__(self, explain: Callable[[np.ndarray], str | None], steps: int, lock: AbstractContextManager) -> None:
        self._explain, self._steps, self._lock = explain, steps, lock
        self._running: deque[Step] = deque()
        self._unreported: deque[str] = deque()

    @property
    def steps(self) -> int:
        """How many good ones there are, once all are over."""
        with self._lock:
            while self._running:
                self._account()
            return self._steps

    def started(self, outcome: Outcome, rows: int) -> Step:
        self._running.append(Step(self, rows, outcome))
        return self._running[-1]

    def refused(self, fault: str) -> Step:
        return Step(self, fault=f"Step {self.steps + 1}: {fault}")

    def knows_of_a_fault(self, waits: bool = False) -> bool:
        while self._running and (waits or self._running[0].is_over):
            self._account()
        return bool(self._unreported)

    def check_before_step(self, waits: bool = False) -> None:
        """Raise for a bad batch that is not yet reported."""
        if self.knows_of_a_fault(waits):
            raise InputError(f"{self._unreported.popleft()}\nThis call's own batch was not used; pass it again.")

    def finish(self, last: Step | None = None) -> None:
        """Wait for all steps, or for those up to `last`, and raise for the first bad batch not yet reported."""
        with self._lock:
            while self._running and (last is None or last.outcome is not None):
                self._account()
            if self._unreported:
                raise InputError(self._unreported.popleft())

    def _account(self) -> None:
        step = self._running[0]
        assert step.outcome is not None
        value, verdict = step.outcome.wait()
        fault = self._explain(verdict)
        self._running.popleft()
        step.outcome, step.value = None, value
        if fault is None:
            self._steps += 1
        else:
            step.fault = f"Step {self._steps + 1}: {fault}"
            self._unreported.append(step.fault)
