"""What every model here consists of."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from sklearn.model_selection import train_test_split

Arrays = dict[str, np.ndarray]


def accuracy(scores: np.ndarray, labels: np.ndarray) -> float:
    chosen = scores[:, 0] > 0 if scores.shape[1] == 1 else scores.argmax(1)
    return float((chosen == labels.reshape(-1)).mean())


@dataclass
class Task:
    model: onnx.ModelProto
    train: Arrays
    test: Arrays
    options: dict[str, Any]  # for the Trainer
    epochs: int
    batch_size: int = 32
    score: Callable[[np.ndarray, np.ndarray], float] = accuracy
    # Simpler models' held-out scores, by name.
    baselines: dict[str, Callable[[], float]] = field(default_factory=dict)

    def batches(self, epoch: int) -> Iterator[Arrays]:
        """Shuffled batches, made here so that PyTorch can be given the same ones."""
        order = np.random.RandomState(epoch).permutation(len(self.train["target"]))
        for start in range(0, len(order), self.batch_size):
            yield {name: array[order[start : start + self.batch_size]] for name, array in self.train.items()}

    @property
    def test_inputs(self) -> Arrays:
        return {name: array for name, array in self.test.items() if name != "target"}


def hold_out(x: np.ndarray, target: np.ndarray) -> tuple[Arrays, Arrays]:
    """Three quarters of the rows to train on, and the rest to test on."""
    x_train, x_test, y_train, y_test = train_test_split(x.astype(np.float32), target, random_state=0)
    return {"x": x_train, "target": y_train}, {"x": x_test, "target": y_test}


def uniform(random: np.random.RandomState, fan_in: int, *shape: int) -> np.ndarray:
    """Starting weights, as PyTorch's layers draw them."""
    return (random.uniform(-1, 1, shape) / np.sqrt(fan_in)).astype(np.float32)
