"""Puts links together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ort_ops import arguments
from ort_ops.errors import InputError, nearest
from ort_ops.passes.model.weights import Initializer
from ort_ops.step.layout import LEARNING_RATE, STATE, UPDATES
from ort_ops.step.optimisers.average import MovingAverage
from ort_ops.step.optimisers.gradients import Accumulate
from ort_ops.step.optimisers.link import Link, Part, Update, Weights
from ort_ops.step.optimisers.rules import SGD, Adam, AdamW, UpdateRule
from ort_ops.step.optimisers.schedules import Decay, Rates, Schedule, describe
from ort_ops.step.optimisers.transform import Transform, TransformLink
from ort_ops.step.optimisers.transforms import Adafactor, Lion, Muon, Optimiser, RMSprop


@dataclass(frozen=True)
class Chain:
    """Links in the order they apply. The rule that changes the weights comes last."""

    links: tuple[Link, ...]
    lr: float

    @property
    def _complete(self) -> list[Link]:
        """Each transform's state has a place of its own, and plain descent ends a chain that has no rule."""
        links = [
            replace(link, prefix=f"{STATE}transform{index}.") if isinstance(link, TransformLink) else link
            for index, link in enumerate(self.links)
        ]
        links = links if isinstance(links[-1], UpdateRule) else [*links, SGD()]
        return sorted(links, key=lambda link: isinstance(link, MovingAverage))

    def for_weights(self, entries: Sequence[Initializer]) -> Chain:
        return replace(self, links=tuple(link._for_weights(entries) for link in self.links))

    @property
    def schedules(self) -> list[dict[str, Any]]:
        return [describe(link) for link in self.links if isinstance(link, Schedule)]

    def initial_state(self, weights: Weights, parts: Sequence[Part]) -> dict[str, np.ndarray]:
        state = {UPDATES: np.array(0, np.int64), LEARNING_RATE: np.array(self.lr, np.float64)}
        for link in self._complete:
            state |= link._initial_state(weights, parts)
        return state

    def apply(self, update: Update) -> Update:
        for link in self._complete:
            update = link._apply(update)
        return update

    @property
    def batches_per_update(self) -> int:
        return next((int(link.batches) for link in self.links if isinstance(link, Accumulate)), 1)

    @property
    def ends_at_zero(self) -> bool:
        return any(isinstance(link, Decay) and not link.final for link in self.links)


NAMED = {kind.__name__.lower(): kind for kind in (SGD, Adam, AdamW, RMSprop, Lion, Muon, Adafactor)}


def chain(*links: Link | Transform | Chain | str) -> Chain:
    """One optimiser from several links: what treats gradients, in order, then a rule such as AdamW.

    Schedules and Rates may stand anywhere, and multiply. After a Transform the rule may be left out, for plain SGD.
    """
    flat: list[Link] = []
    for link in links:
        if isinstance(link, str):
            if link not in NAMED:
                raise InputError(f"There is no optimiser {link!r}. {nearest(link, NAMED)}")
            link = NAMED[link]()
        if isinstance(link, Optimiser):
            link = Chain((TransformLink(link), link._descent()), link.lr)
        if isinstance(link, Transform):
            link = TransformLink(link)
        if not isinstance(link, Link | Chain):
            raise InputError(f"{link!r} is no optimiser. Use a name, or an instance from ort_ops.optim.")
        flat.extend(link.links if isinstance(link, Chain) else [link])
    rules = [link for link in flat if isinstance(link, UpdateRule)]
    transforms = [index for index, link in enumerate(flat) if isinstance(link, TransformLink)]
    if len(rules) > 1 or not (rules or transforms):
        raise InputError(
            f"An optimiser needs exactly one of SGD, Adam, AdamW and their kin, but has {len(rules)}. See optim.chain."
        )
    others = [link for link in flat if not isinstance(link, Schedule | Rates | MovingAverage)]
    if rules and (last := others[-1]) is not rules[0]:
        name = last if isinstance(last, TransformLink) else type(last).__name__
        raise InputError(f"{name} treats gradients, so put it before {type(rules[0]).__name__}.")
    if transforms and any(isinstance(link, Accumulate) for link in flat[transforms[0] :]):
        raise InputError(f"Accumulate gathers the batches' gradients, so put it before {flat[transforms[0]]}.")
    for kind, label in ((Accumulate, "Accumulate"), (Decay, "of Cosine and Linear"), (MovingAverage, "MovingAverage")):
        if sum(isinstance(link, kind) for link in flat) > 1:
            raise InputError(f"A chain takes only one {label}.")
    return Chain((*(link for link in flat if not isinstance(link, UpdateRule)), *rules), (rules or [SGD()])[0].lr)


def resolve(optimizer: Any, lr: float | None) -> Chain:
    """What the options `optimizer` and `lr` stand for."""
    found = chain(optimizer)
    return found if lr is None else replace(found, lr=arguments.number("lr", lr))
