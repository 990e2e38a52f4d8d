"""The model's own outputs for a whole data set, in inference mode."""

from collections import defaultdict
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_ops.data import batches, sources
from ort_ops.errors import InputError
from ort_ops.onnx_io.folders import Folder
from ort_ops.ragged import levels, names
from ort_ops.ragged.tensor import with_levels
from ort_ops.target import TARGET
from ort_ops.trainer.stepper import Stepper
from ort_ops.trainer.streaming import StreamingStepper

_PREFIX = "output/"


@dataclass
class _Conventions:
    """A run's, which data without targets must not change."""

    seed: int
    labels: list[str] | None
    columns: list[str] | None
    folder: Folder | None = None

    def note_source(self, path: Any) -> None: ...


def predict(stepper: Stepper, data: Any, batching: sources.Batching) -> dict[str, Any]:
    stepper.finish()
    inputs, run = _without_targets(stepper), stepper.run
    source = sources.Opener(inputs, _Conventions(run.seed, None, run.columns)).open(data)
    source.check(batching, passes=1)
    parts: dict[str, list[np.ndarray]] = defaultdict(list)
    for batch, _ in source.batches(batching, 0):
        if not batches.has_no_rows(feeds := inputs.feeds(batch, None)):
            for name, array in _outputs(stepper, feeds).items():
                parts[name].append(array)
    if not parts:
        raise InputError("The data to predict from has no rows.")
    return {name: _joined(name, parts) for name in parts if names.owner(name, parts) is None}


def _without_targets(stepper: Stepper) -> batches.Inputs:
    """The model's own inputs. Those that the loss has added may be given, and are passed over."""
    if stepper.inputs.reads_text:
        unused = stepper.prediction()[1].unused
        plain = batches.Inputs(stepper.predicted_from, (), [*unused, TARGET])
        plain.mask_is_optional = stepper.description.packing is not None
        return plain
    inputs = copy(stepper.inputs)

    def describe() -> None:
        fed = stepper.fed()
        own = {name: x for name, x in fed.items() if (names.owner(name, fed) or name) in inputs.of_the_model}
        inputs.describe(own, (), [*stepper.description.unused, *(fed.keys() - own.keys())])

    def add_batch_axis() -> None:
        if stepper.inputs.add_batch_axis is not None:
            stepper.inputs.add_batch_axis()
        inputs.add_batch_axis = None
        describe()

    inputs.add_batch_axis = add_batch_axis
    describe()
    return inputs


def _outputs(stepper: Stepper, feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    graph, carried = stepper.prediction(), stepper.run.adaptation.carry.values()
    found = [port.name.removeprefix(_PREFIX) for port in graph[0].get_outputs() if port.name.startswith(_PREFIX)]
    wanted = [name for name in found if name not in carried]
    pieces = [stepper.fetch(graph, piece, [_PREFIX + name for name in wanted]) for piece in stepper.pieces(feeds, True)]
    if not isinstance(stepper, StreamingStepper):
        return dict(zip(wanted, pieces[0], strict=True))
    order = np.argsort(np.concatenate([chunks[real] for chunks, real in stepper.places(feeds)]))
    outputs = {name: np.concatenate(arrays)[order] for name, *arrays in zip(wanted, *pieces, strict=True)}
    return outputs | {names.of_level(name, 0): stepper.bounds(feeds) for name in wanted}


def _joined(name: str, parts: dict[str, list[np.ndarray]]) -> Any:
    """A scalar gives one entry for each batch, and a ragged output a Ragged."""
    try:
        rows = np.concatenate([np.atleast_1d(part) for part in parts[name]])
    except ValueError:
        shapes = sorted({str(list(part.shape[1:])) for part in parts[name]})
        raise InputError(
            f"The rows of {name!r} are {' and '.join(shapes[:2])} in different batches. Pad the data alike."
        ) from None
    own = names.of_levels(name, parts)
    return with_levels(rows, levels.joined(list(zip(*(parts[each] for each in own), strict=True)))) if own else rows
