"""A Trainer as `ort-ops train` drives it."""

from pathlib import Path
from typing import Any

from ort_ops.step.graph import StepGraph
from ort_ops.trainer.profile import Profile, measure
from ort_ops.trainer.trainer import Trainer


class CommandTrainer(Trainer):
    """A command is repeated to resume it, so its checkpoints remember it, and its epochs count the whole run."""

    @property
    def command(self) -> dict[str, Any] | None:
        return self._run.command

    @property
    def input_names(self) -> list[str]:
        return list(self._stepper.inputs.entries)

    def remember(self, command: dict[str, Any]) -> None:
        self._run.command = command

    def end_at(self, epoch: int, rescue_folder: Path) -> None:
        """The next `fit` of so many epochs stops after this one. Ctrl-C saves to the folder."""
        self._run.progress.epochs_asked = self._run.progress.last_epoch = epoch
        self._run.rescue_folder = rescue_folder

    @property
    def step_graph(self) -> StepGraph:
        return self._run.step

    def profile(self, batch: Any) -> Profile:
        return measure(self._stepper, batch)
