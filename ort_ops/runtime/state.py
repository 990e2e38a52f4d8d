"""Tensors that stay on a device from one step to the next."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import onnx_ir
import onnxruntime as ort

from ort_ops.runtime.session import Session
from ort_ops.runtime.variants import Variants
from ort_ops.step.graph import StepGraph
from ort_ops.step.layout import NEXT

ALIGNMENT = 256
Feeds = Mapping[str, np.ndarray]
Device = tuple[str, int]
HOST: Device = ("cpu", 0)


@dataclass(frozen=True)
class Slot:
    """Where a tensor lies in a block of memory."""

    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]

    def within(self, block: np.ndarray) -> np.ndarray:
        end = self.offset + prod(self.shape) * self.dtype.itemsize
        return block[self.offset : end].view(self.dtype).reshape(self.shape)

    def at(self, device: Device, base: int) -> tuple[Any, ...]:
        """What an IOBinding takes after the tensor's name."""
        return *device, int(onnx_ir.DataType.from_numpy(self.dtype)), self.shape, base + self.offset


def lay_out(arrays: Feeds, start: int = 0) -> tuple[dict[str, Slot], int]:
    """A slot for each array, one after the other, and where the last one ends."""
    slots = {}
    for name, array in arrays.items():
        slots[name] = Slot(start, array.dtype, array.shape)
        start += -(-max(array.nbytes, 1) // ALIGNMENT) * ALIGNMENT
    return slots, start


def bind_array(binding: ort.IOBinding, name: str, array: np.ndarray) -> None:
    """The array must outlive the run."""
    if array.dtype.isbuiltin == 1:
        binding.bind_cpu_input(name, array)
    else:  # ONNX Runtime does not know bfloat16 from NumPy
        binding.bind_input(name, *Slot(0, array.dtype, array.shape).at(HOST, array.ctypes.data))


class Layout:
    """One block for a step's results and its state.

    A tensor that cannot be updated in place is written to a shadow. One copy then commits all shadows, so that no
    update overtakes a reader of the old value, and a run that fails changes nothing.
    """

    def __init__(self, arrays: Feeds, in_place: Collection[str], loss_type: np.dtype) -> None:
        shadowed = {name: array for name, array in arrays.items() if name not in in_place}
        self.results, self.shadows_start = lay_out({"loss": np.zeros((), loss_type), "status": np.zeros(4)})
        shadows, self.state_start = lay_out(shadowed, self.shadows_start)
        self.shadow_bytes = self.state_start - self.shadows_start
        slots, self.size = lay_out({**shadowed, **arrays}, self.state_start)
        self.state = {name: slots[name] for name in arrays}
        self.outputs = self.results | {NEXT + name: slot for name, slot in (self.state | shadows).items()}

    def read_results(self, block: np.ndarray) -> tuple[float, np.ndarray]:
        return float(self.results["loss"].within(block)), self.results["status"].within(block).copy()


class Outcome:
    """A step's loss and status. This kind is known as soon as the step is started."""

    is_immediate = True

    def __init__(self, results: tuple[float, np.ndarray]) -> None:
        self._results = results

    def is_ready(self) -> bool:
        return True

    def wait(self) -> tuple[float, np.ndarray]:
        return self._results


class State(ABC):
    """A step's state, and the means to run the step on it."""

    layout: Layout
    variants: Variants
    address: int  # of the block that the layout describes

    @property
    def names(self) -> list[str]:
        return list(self.layout.state)

    @abstractmethod
    def read(self, name: str) -> np.ndarray:
        """A copy, as it is after all steps that were started."""

    @abstractmethod
    def write(self, name: str, array: np.ndarray) -> None: ...

    @abstractmethod
    def upload(self, feeds: Feeds) -> Any:
        """What `advance` takes; valid until the next upload."""

    @abstractmethod
    def advance(self, batch: Any) -> Outcome:
        """Start one step."""

    @abstractmethod
    def open(self, graph: StepGraph, is_brief: bool = False) -> Session:
        """A session for another graph that reads this state. A brief one keeps no memory between its runs."""

    @abstractmethod
    def run(self, session: Session, feeds: Feeds, fetches: Sequence[str]) -> list[np.ndarray]:
        """Some outputs of a session from `open`."""


def fetched(binding: ort.IOBinding, count: int) -> list[np.ndarray]:
    """The outputs that were bound first."""
    outputs = binding.get_outputs_as_ortvaluevector()
    return [np.array(outputs[index].numpy()) for index in range(count)]
