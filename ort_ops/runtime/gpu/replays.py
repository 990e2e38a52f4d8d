"""Decides which shapes of batch get a CUDA graph."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from ort_ops.runtime.cuda_driver import Memory
from ort_ops.runtime.gpu.capture import CudaGraph
from ort_ops.runtime.state import Feeds
from ort_ops.runtime.variants import Variant

_MOST_GRAPHS, _MOST_CANDIDATES, _STALE_AFTER = 512, 4096, 4000


@dataclass
class Replay:
    """A shape of batch that has come again. Its first run let each kernel plan, which it cannot while captured."""

    last_step: int
    fitted: tuple[Variant, Feeds] | None = None  # as Variants.find gave them
    sizes: Memory | None = None  # what the device reads of them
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
