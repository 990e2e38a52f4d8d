"""Trains a model with carried state on whole recordings, by truncated backpropagation through time."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ort_ops.data import batches
from ort_ops.data.sources import Batching, Source
from ort_ops.data.spool import DiskArray
from ort_ops.errors import InputError
from ort_ops.ir import Value, dims, dtypes
from ort_ops.passes.adapt.streams import CHUNKS, REAL_CHUNKS
from ort_ops.ragged import names
from ort_ops.trainer.step_queue import Step
from ort_ops.trainer.stepper import Prepared, Stepper

Feeds = Mapping[str, np.ndarray]


class Recordings(batches.Inputs):
    """Each input is ragged: a sequence of chunks for each recording."""

    def _named(self, given: Any) -> Mapping[str, Any]:
        named = dict(super()._named(given))
        if not any(names.owner(name, self.ports) for name in named):
            for name, each in named.items():
                if (
                    name in self.ports
                    and self.ports[name].levels
                    and isinstance(each, np.ndarray | DiskArray)
                    and each.shape
                ):
                    named[name] = list(each[np.arange(each.shape[0])])
        return named


def as_recordings(inputs: Mapping[str, Value], carried: Sequence[str]) -> dict[str, Value]:
    """What a user gives for these inputs of an unrolled model."""
    found, is_first = {}, True
    for name, value in inputs.items():
        if name not in (*carried, REAL_CHUNKS):
            found[name] = Value(value.builder, value.dtype, value.shape and (CHUNKS, *value.shape[1:]))
            if value.shape and is_first:
                found[names.of_level(name, 0)], is_first = Value(value.builder, dtypes.INT64, dims.unknown(1)), False
    return found


class StreamingStepper(Stepper):
    """A batch of recordings takes one step for each window. The state starts at 0, and no gradient leaves a window."""

    def _new_inputs(self) -> batches.Inputs:
        return Recordings({}, (), ())

    def fed(self) -> dict[str, Value]:
        return as_recordings(super().fed(), list(self.run.adaptation.carry))

    def levels_of(self, name: str) -> Sequence[str]:
        return ()

    def bounds(self, feeds: Feeds) -> np.ndarray:
        return next(array for name, array in feeds.items() if names.owner(name, feeds) is not None)

    def places(self, feeds: Feeds) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each window's chunk for every row, and the rows that count. A short recording repeats its end."""
        bounds, window = self.bounds(feeds), self.run.adaptation.window
        for first in range(0, np.diff(bounds).max(initial=0), window):
            chunks = bounds[:-1] + np.arange(first, first + window)[:, None]
            yield np.minimum(chunks, np.maximum(bounds[1:] - 1, 0)).ravel(), np.flatnonzero(chunks < bounds[1:])

    def pieces(self, feeds: Feeds, averaged: bool) -> Iterator[Feeds]:
        carry, values, places = self.run.adaptation.carry, self.run.step.builder.inputs, list(self.places(feeds))
        count, state = len(self.bounds(feeds)) - 1, {}
        for name in carry:
            shape = [size if isinstance(size, int) else count for size in values[name].shape or ()]
            state[name] = np.zeros(shape, (values[name].dtype or dtypes.FLOAT).numpy())
        for number, (chunks, real) in enumerate(places, 1):
            piece = {**state, REAL_CHUNKS: real}
            for name in feeds.keys() & set(self.description.batch):
                rows = chunks if name in self.inputs.of_the_model else chunks[real]
                piece[name] = feeds[name][rows] if feeds[name].ndim else feeds[name]
            if number < len(places):  # before the window's update, as the step itself computes it
                outputs = [f"output/{name}" for name in carry.values()]
                state = dict(zip(carry, self.fetch(self.prediction(averaged), piece, outputs), strict=True))
            yield {name: piece[name] for name in self.description.batch if name in piece}

    def steps_for(self, data: Source, batching: Batching, epochs: range) -> int:
        if data.count(batching) is None:
            return 0
        given = (batch for epoch in epochs for batch, _ in data.batches(batching, epoch))
        return sum(1 for batch in given for _ in self.places(self.inputs.feeds(batch, self.run.labels)))

    def prepare(self, batch: Any) -> Prepared:
        try:
            return Prepared(self.inputs.feeds(batch, self.run.labels))
        except InputError as error:
            return Prepared({}, fault=str(error))

    def launch(self, batch: Prepared) -> Step:
        total, chunks, steps = 0.0, 0, self.steps
        if batch.fault is not None:
            return self._queue.refused(batch.fault)
        with self.lock:
            try:
                for piece in self.pieces(batch.feeds, averaged=False):
                    loss = super().launch(Prepared(piece, self.state.upload(piece))).loss()
                    total, chunks = total + loss * len(piece[REAL_CHUNKS]), chunks + len(piece[REAL_CHUNKS])
            except InputError as error:
                done = self.steps - steps
                return Step(
                    self._queue, fault=f"{error} It was window {done + 1} of these recordings.", is_partly_done=done > 0
                )
        return Step(self._queue, chunks, value=total / max(chunks, 1))

    def apply_accumulated(self, feeds: Feeds) -> None:
        super().apply_accumulated(next(self.pieces(feeds, averaged=False)))
