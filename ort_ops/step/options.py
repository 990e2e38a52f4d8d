"""The options that `training_model` and `Trainer` share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ort_ops import arguments
from ort_ops.errors import InputError, nearest
from ort_ops.passes import globs
from ort_ops.passes.globs import Patterns
from ort_ops.passes.model.lora import LoRA
from ort_ops.passes.schedule.autocast import PRECISIONS
from ort_ops.step import losses
from ort_ops.step.optimisers import chain

BATCH_NORM_MODES = ("auto", "train", "frozen")
_USUAL_WINDOW, _LONGEST_WINDOW = 16, 256


@dataclass
class Options:
    loss: Any
    output: str | None = None
    optimizer: Any = "adamw"
    lr: float | None = None
    trainable: Patterns | None = None
    frozen: Patterns | None = None
    seed: int = 0
    lora: LoRA | Patterns | None = None
    dropout: bool = True
    batch_norm: str = "auto"
    split: bool | Patterns | None = None
    tie: bool | Iterable[Sequence[str]] | None = None
    precision: str = "float32"
    recompute: bool = False
    qat: bool = False
    carry: Mapping[str, str] | None = None
    window: int | None = None

    def __post_init__(self) -> None:
        self.loss, self.optimizer = losses.resolve(self.loss), chain.resolve(self.optimizer, self.lr)
        self.seed = arguments.whole("seed", self.seed)
        self.frozen = globs.listed(self.frozen, "frozen")
        if self.trainable is not None:
            self.trainable = globs.listed(self.trainable, "trainable")
        if self.lora is not None and not isinstance(self.lora, LoRA):
            self.lora = LoRA(globs.listed(self.lora, "lora"))
        if self.batch_norm not in BATCH_NORM_MODES:
            raise InputError(f"batch_norm is {self.batch_norm!r}, but must be 'auto', 'train' or 'frozen'.")
        if self.precision not in PRECISIONS:
            raise InputError(f"precision is {self.precision!r}, but must be one of {', '.join(map(repr, PRECISIONS))}.")
        for name in ("recompute", "qat"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} is {getattr(self, name)!r}, but must be True or False.")
        if self.qat and self.lora is not None:
            raise InputError("`qat` trains the integer weights themselves, and `lora` leaves them alone. Choose one.")
        if self.carry is not None and not (isinstance(self.carry, Mapping) and self.carry):
            raise InputError(f"carry is {self.carry!r}, but must be a dict from each state's input to its output.")
        if self.window is not None and not self.carry:
            raise InputError("`window` is for a model with state. Name that with `carry`.")
        if self.carry:
            self.window = arguments.whole("window", _USUAL_WINDOW if self.window is None else self.window, 1)
            if self.window > _LONGEST_WINDOW:
                raise InputError(
                    f"window is {self.window}, but the limit is {_LONGEST_WINDOW}. The state goes on beyond it."
                )
        if not isinstance(self.dropout, bool):
            raise InputError(f"dropout is {self.dropout!r}, but must be True or False: the ratios are the model's own.")

    @staticmethod
    def of(given: Mapping[str, Any]) -> Options:
        known = [field.name for field in fields(Options)]
        for name in given:
            if name not in known:
                raise InputError(f"There is no option {name!r}. {nearest(name, known)}")
        if "loss" not in given:
            raise InputError(
                f"`loss` is required: {', '.join(losses.NAMED)}, or None if the model's output is the loss."
            )
        return Options(**given)
