"""Decides which shapes of batch get a CUDA graph, and keeps what each of those needs."""

import logging
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from ort_ops.ir import Value, live_nodes
from ort_ops.ir.redundancy import remove_identities
from ort_ops.passes.schedule import fixed_values
from ort_ops.runtime.cuda_driver import Memory
from ort_ops.runtime.gpu.capture import CudaGraph
from ort_ops.runtime.step_model import StepModel

LOG = logging.getLogger("ort_ops")
_MOST_GRAPHS, _MOST_CANDIDATES, _STALE_AFTER = 32, 256, 2000


@dataclass
class Replay:
    """One shape of batch. It is run plainly, run to learn its fixed values, run on those, and then captured."""

    last_step: int
    fixed: dict[str, np.ndarray] | None = None
    memory: Memory | None = None  # for the fixed values that the device reads
    graph: CudaGraph | None = None


class Replays:
    def __init__(self) -> None:
        self._seen_once: OrderedDict[Hashable, None] = OrderedDict()
        self._kept: OrderedDict[Hashable, Replay] = OrderedDict()
        self._steps = 0

    def find(self, shapes: Hashable) -> Replay | None:
        """Note a step on these shapes. They are kept once they recur, while there is room."""
        self._steps += 1
        if shapes not in self._kept:
            if shapes not in self._seen_once or not self._make_room():
                self._seen_once[shapes] = None
                if len(self._seen_once) > _MOST_CANDIDATES:
                    self._seen_once.popitem(last=False)
                return None
            del self._seen_once[shapes]
            self._kept[shapes] = Replay(self._steps)
        self._kept.move_to_end(shapes)
        self._kept[shapes].last_step = self._steps
        return self._kept[shapes]

    def _make_room(self) -> bool:
        """Only a shape that has long been idle gives way, or ever-changing shapes would be captured without end."""
        if len(self._kept) == _MOST_GRAPHS and next(iter(self._kept.values())).last_step < self._steps - _STALE_AFTER:
            self._kept.popitem(last=False)
        return len(self._kept) < _MOST_GRAPHS

    def drop_graphs(self) -> None:
        """Each is captured anew when its shape next comes."""
        for replay in self._kept.values():
            replay.graph = None


@dataclass
class Resolver:
    """Splits a step's shape arithmetic off, by making its results inputs."""

    model: StepModel
    values: dict[str, Value] = field(default_factory=dict)  # outputs of the whole step, by name
    sources: dict[str, str] = field(default_factory=dict)  # for each new input, the output that feeds it

    def __post_init__(self) -> None:
        g = self.model.builder
        fixed_values.flatten_lookups(g)
        self.model.outputs.update(remove_identities(g, self.model.outputs))
        self._nodes = live_nodes(g.nodes, self.model.outputs.values())[0]
        self.obstacle = fixed_values.obstacle(g, self._nodes)
        self._reads = fixed_values.fixed_reads(g, self._nodes) if self.obstacle is None else []
        found = dict.fromkeys(node.input(index) for node, index in self._reads)
        self.values = {f"ort_ops.fixed/{number}": value for number, value in enumerate(found)}

    @property
    def keeps_buffers(self) -> bool:
        """Whether a kernel of ONNX Runtime may move a buffer of its own when it meets another shape."""
        return any(n.op_type in ("Gemm", "Conv", "ConvTranspose") and n.optional(2) is not None for n in self._nodes)

    def resolve(self) -> None:
        """Change the model. A value gets an input for each kind of reader, since some want it on the host."""
        g, names = self.model.builder, {value: name for name, value in self.values.items()}
        for node, index in self._reads:
            value = node.input(index)
            name = f"{names[value]}/{node.op_type}/{index}"
            if name not in g.inputs:
                g.add_input(name, value.like())
                self.sources[name] = names[value]
            with node.relinked():
                node.inputs[index] = g.inputs[name]
        self._reads = []
