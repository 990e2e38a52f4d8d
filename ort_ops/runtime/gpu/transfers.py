"""Moves batches to the GPU, and losses back, while it works on the step before."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from ort_ops.runtime.cuda_driver import Event, Gpu, Memory, PinnedMemory
from ort_ops.runtime.gpu.staging import Staging
from ort_ops.runtime.state import Feeds, Layout, Outcome, Slot, lay_out

# The host runs ahead by one step less than there are lanes. With many, the GPU stays busy while a new shape is planned.
_LANES, _LANES_FOR_LARGE = 32, 3
_LARGE = 1 << 17  # bytes from which a batch goes over its own stream
_ROOM = 1 << 18  # bytes of a batch that each lane starts with


class _Lane:
    """What one step in flight needs."""

    def __init__(self, gpu: Gpu, batch: PinnedMemory, results: PinnedMemory) -> None:
        self.batch, self.results, self.finished = batch, results, Event(gpu)
        self.outcome: Outcome | None = None

    def wait(self) -> None:
        if self.outcome is not None:
            self.outcome.wait()


class _Pending(Outcome):
    is_immediate = False

    def __init__(self, lane: _Lane, layout: Layout) -> None:
        self._lane: _Lane | None = lane
        self._layout = layout

    def is_ready(self) -> bool:
        return self._lane is None or self._lane.finished.has_passed()

    def wait(self) -> tuple[float, np.ndarray]:
        if (lane := self._lane) is not None:
            lane.finished.wait()
            self._results = self._layout.read_results(lane.results.bytes)
            self._lane = lane.outcome = None
        return self._results


@dataclass
class Batch:
    feeds: Feeds
    slots: dict[str, Slot]
    size: int

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(slot.shape for slot in self.slots.values())


class Transfers:
    def __init__(self, gpu: Gpu, layout: Layout, backend: str) -> None:
        self._gpu, self._layout, self._staging = gpu, layout, Staging(backend)
        size = _ROOM + layout.shadows_start
        block = PinnedMemory(gpu, _LANES * size)
        self._lanes = deque(
            _Lane(gpu, block.part(start, _ROOM), block.part(start + _ROOM, layout.shadows_start))
            for start in range(0, block.size, size)
        )
        self._uploaded, self._delivered = Event(gpu), Event(gpu)
        self._landing: Memory | None = None
        self._is_unused = False  # whether the latest upload has had no step
        self.inputs = Memory(gpu, 0)  # what the step reads its batch from

    @property
    def size(self) -> int:
        return self.inputs.size + (self._landing.size if self._landing else 0)

    def upload(self, feeds: Feeds) -> Batch:
        """Copy the batch, so that the caller may change it, and start sending a large one."""
        gpu, batch = self._gpu, Batch(feeds, *lay_out(feeds))
        gpu.enter()
        self._wait_for_unused_upload()
        while batch.size > _ROOM and len(self._lanes) > _LANES_FOR_LARGE:  # each would need pinned memory of its own
            self._lanes.popleft().wait()
        (lane := self._lanes[0]).wait()
        if lane.batch.size < batch.size:
            lane.batch = PinnedMemory(gpu, _with_room(batch.size, lane.batch if lane.batch.size > _ROOM else None))
        self._staging.fill(lane.batch.bytes[: batch.size], batch.slots, feeds)
        if batch.size >= _LARGE:
            if self._landing is None or self._landing.size < batch.size:
                self._landing = Memory(gpu, _with_room(batch.size, self._landing))
            self._delivered.hold_back(gpu.upload_stream)
            gpu.copy(self._landing.address, lane.batch.address, batch.size, gpu.upload_stream)
            self._uploaded.record(gpu.upload_stream)
        self._is_unused = True
        return batch

    def _wait_for_unused_upload(self) -> None:
        """A batch whose step never ran may still be on its way out of the lane."""
        if self._is_unused:
            self._uploaded.wait()
            self._gpu.wait()

    def deliver(self, batch: Batch) -> None:
        """Put the latest upload into `inputs`, once the steps before have read theirs."""
        gpu, source = self._gpu, self._landing if batch.size >= _LARGE else self._lanes[0].batch
        assert source is not None
        if self.inputs.size < batch.size:
            self.inputs = Memory(gpu, _with_room(batch.size, self.inputs))
        if source is self._landing:
            self._uploaded.hold_back(gpu.stream)
        gpu.copy(self.inputs.address, source.address, batch.size)
        if source is self._landing:
            self._delivered.record(gpu.stream)

    def fetch_results(self, block: Memory) -> Outcome:
        """End the step that the latest upload began."""
        lane = self._lanes[0]
        self._gpu.copy(lane.results.address, block.address, lane.results.size)
        lane.finished.record(self._gpu.stream)
        lane.outcome, self._is_unused = _Pending(lane, self._layout), False
        self._lanes.rotate(-1)
        return lane.outcome


def _with_room(size: int, outgrown: Memory | PinnedMemory | None) -> int:
    """Batches that have outgrown a buffer once are likely to do so again."""
    return size * 3 // 2 if outgrown is not None and outgrown.size else size
