"""The links that change the weights, with PyTorch's formulas."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache

import numpy as np

from ort_ops import arguments
from ort_ops.errors import InputError
from ort_ops.ir import Operator, Value, dtypes
from ort_ops.ops.weight_updates import ADAM_UPDATE, MOMENTUM_UPDATE, SGD_UPDATE
from ort_ops.passes import globs
from ort_ops.step.layout import STATE, UPDATES, WEIGHT
from ort_ops.step.optimisers.link import Link, Part, Update, Weights, zeros


@dataclass(frozen=True)
class UpdateRule(Link):
    """The link that changes the weights. `no_decay` holds glob patterns, as `frozen` does."""

    lr: float = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    no_decay: globs.Patterns | None = None

    def __post_init__(self) -> None:
        arguments.number("lr", self.lr)
        arguments.number("weight_decay", self.weight_decay)
        object.__setattr__(self, "no_decay", tuple(globs.listed(self.no_decay, "no_decay")))

    @property
    @abstractmethod
    def _operator(self) -> tuple[Operator, Sequence[str]]:
        """What updates a weight, and the slots of state that it takes after the weight."""

    @abstractmethod
    def _settings(self, update: Update) -> Callable[[float], Sequence[Value | float]]:
        """The operator's settings after `scale`, as a function of the weight decay."""

    def _initial_state(self, weights: Weights, parts: Sequence[Part]) -> dict[str, np.ndarray]:
        return {name: array for slot in self._operator[1] for name, array in zeros(slot, weights).items()}

    def _apply(self, update: Update) -> Update:
        exempt = globs.select(self.no_decay, update.names, "no_decay", "weight")
        operator, slots = self._operator

        @cache
        def settings(factor: float) -> Callable[[float], Sequence[Value | float]]:
            return self._settings(update if factor == 1 else replace(update, rate=update.rate * factor))

        @cache
        def scalars(factor: float, decay: float) -> Value:
            return update.scalars(update.scale, *settings(factor)(decay))

        # All are made before the first update, so that the updates stand side by side and share a launch.
        chosen = {
            name: scalars(update.factors.get(name, 1), 0.0 if name in exempt else float(self.weight_decay))
            for name in update.gradients
        }
        changes = {UPDATES: update.state[UPDATES] + update.go.astype(dtypes.INT64)}
        changes |= {name: new.builder.Where(update.go, new, update.state[name]) for name, new in update.ungated.items()}
        for name, gradient in update.gradients.items():
            held = [WEIGHT + name, *(f"{STATE}{slot}/{name}" for slot in slots)]
            changes.update(zip(held, operator(*map(update.state.get, held), gradient, chosen[name]), strict=True))
        return replace(update, changes=update.changes | changes, ungated={})


@dataclass(frozen=True, kw_only=True)
class SGD(UpdateRule):
    """Gradient descent, with momentum if asked for."""

    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not arguments.number("momentum", self.momentum, most=1) and self.nesterov:
            raise InputError("nesterov needs a momentum above 0.")

    @property
    def _operator(self) -> tuple[Operator, Sequence[str]]:
        return (MOMENTUM_UPDATE, ["momentum"]) if self.momentum else (SGD_UPDATE, [])

    def _settings(self, update: Update) -> Callable[[float], Sequence[Value | float]]:
        shares = (1, self.momentum) if self.nesterov else (0, 1)
        return lambda decay: [update.rate, decay, *([self.momentum, *shares] if self.momentum else [])]


@dataclass(frozen=True, kw_only=True)
class Adam(UpdateRule):
    """Adam. Its weight decay is added to the gradient."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, Sequence) or len(self.betas) != 2:
            raise InputError(f"betas is {self.betas!r}, but must be two numbers.")
        for index, beta in enumerate(self.betas):
            arguments.number(f"betas[{index}]", beta, below=1)
        arguments.number("eps", self.eps, above_zero=True)

    @property
    def _operator(self) -> tuple[Operator, Sequence[str]]:
        return ADAM_UPDATE, ["mean", "square"]

    def _settings(self, update: Update) -> Callable[[float], Sequence[Value | float]]:
        count = update.done + 1
        correction1, correction2 = (1 - float(beta) ** count for beta in self.betas)
        root = update.rate.builder.Sqrt(correction2)
        rate, eps = update.rate * root / correction1, root * self.eps  # these hold both bias corrections
        return lambda decay: [rate, *self._decay_and_shrink(update.rate, decay), eps, *self.betas]

    def _decay_and_shrink(self, rate: Value, decay: float) -> Sequence[Value | float]:
        return decay, 1


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly."""

    weight_decay: float = 0.01

    def _decay_and_shrink(self, rate: Value, decay: float) -> Sequence[Value | float]:
        return 0, 1 - rate * decay if decay else 1
