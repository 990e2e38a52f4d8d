"""Everything about a training run that is not on the device."""

import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir

from ort_ops.onnx_io.base import Base
from ort_ops.onnx_io.folders import Folder
from ort_ops.passes.adapt import Adaptation
from ort_ops.passes.model.lora import Adapter
from ort_ops.step.graph import StepGraph
from ort_ops.trainer.history import History


def new_identity() -> str:
    return uuid.uuid4().hex[:12]


@dataclass
class Progress:
    """Where `fit` is."""

    epoch: int = 0  # how many are finished, over all calls
    epochs_asked: int | None = None  # by the call that is unfinished
    last_epoch: int = 0  # where that call ends
    batch: int = 0  # how many of this epoch are used up
    order: list[int | None] = field(default_factory=list)  # what decides this epoch's batches
    loss_sum: float = 0.0
    rows: int = 0
    best_loss: float | None = None  # or the least cost of whatever else is monitored
    epochs_since_best: int = 0


@dataclass
class Run:
    model: onnx_ir.Model
    step: StepGraph
    evaluation: Callable[[], StepGraph]  # built when first needed
    adapters: list[Adapter]
    seed: int
    sources: list[str]  # the files of the model and the data, which an export must not replace unasked
    labels: list[str] | None = None
    columns: list[str] | None = None  # of a table, in the order in which they feed the model
    identity: str = field(default_factory=new_identity)
    progress: Progress = field(default_factory=Progress)
    history: History = field(default_factory=History)
    best: dict[str, np.ndarray] = field(default_factory=dict)  # the weights that early stopping would go back to
    command: dict[str, Any] | None = None  # what `ort-ops train` was given, for --resume to compare
    rescue_folder: Path | None = None  # where Ctrl-C saves if `fit` has no checkpoint folder
    former_identity: str | None = None  # from before the step got a batch axis
    base: Base | None = None
    folder: Folder | None = None

    def __post_init__(self) -> None:
        self.history._inputs = self.sources

    @property
    def adaptation(self) -> Adaptation:
        return Adaptation(**self.step.description.adaptation)

    def note_source(self, path: str | os.PathLike[str]) -> None:
        if (absolute := str(Path(path).absolute())) not in self.sources:
            self.sources.append(absolute)
