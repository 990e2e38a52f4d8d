"""How the network is trained, in ort-ops and in PyTorch alike."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import ort_ops
from models.pronunciation import network
from ort_ops import Ragged, optim


@dataclass(frozen=True)
class Recipe:
    examples: dict[str, Ragged]
    sizes: network.Sizes = field(default_factory=network.Sizes)
    epochs: int = 4
    batch_size: int = 256
    lr: float = 1e-2
    warmup: int = 100

    @property
    def steps(self) -> int:
        return self.epochs * math.ceil(len(self.examples["target"]) / self.batch_size)

    def batches(self, epoch: int) -> Iterator[dict[str, Ragged]]:
        """Shuffled batches. `fit` would make them from `examples`, but PyTorch needs the same ones."""
        order = np.random.RandomState(epoch).permutation(len(self.examples["target"]))
        for start in range(0, len(order), self.batch_size):
            yield {name: data[order[start : start + self.batch_size]] for name, data in self.examples.items()}

    def trainer(self, backend: str, **keywords: Any) -> ort_ops.Trainer:
        optimizer = optim.chain(optim.Linear(self.steps, warmup=self.warmup), optim.AdamW(self.lr))
        model = network.model(self.sizes, network.first_weights(self.sizes))
        return ort_ops.Trainer(model, backend, loss="cross_entropy", optimizer=optimizer, **keywords)
