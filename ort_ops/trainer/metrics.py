"""The loss and metrics over a whole data set, in inference mode."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ort_ops.data import batches
from ort_ops.errors import InputError, nearest
from ort_ops.ragged import levels
from ort_ops.ragged.tensor import with_levels
from ort_ops.target import Target
from ort_ops.trainer import scores
from ort_ops.trainer.scores import Metric
from ort_ops.trainer.stepper import Stepper

Function = Callable[[Any, Any], float]
Metrics = str | Function | Sequence[str | Function] | Mapping[str, str | Function]
Chosen = dict[str, tuple[int, Metric | Function]]  # by name: which target, and how
_LOSS, _PAIRS, _LEVELS = range(3)  # keys among the metrics' notes


def choose(metrics: Metrics, targets: Sequence[Target]) -> Chosen:
    """A named metric is taken for each target that it suits, and a function for the first target."""
    if not isinstance(metrics, Mapping):
        listed = metrics if isinstance(metrics, Sequence) and not isinstance(metrics, str) else [metrics]
        metrics = {each if isinstance(each, str) else getattr(each, "__name__", "metric"): each for each in listed}
        if len(metrics) < len(listed):
            raise InputError("Two metrics have the same name. Pass a dict, from names to metrics.")
    chosen: Chosen = {}
    for name, metric in metrics.items():
        if name in ("epoch", "step", "loss"):
            raise InputError(f"A metric cannot be called {name!r}. Pass a dict that gives it another name.")
        if callable(metric) and targets:
            chosen[name] = (0, metric)
            continue
        named = scores.find(metric)
        if not callable(metric) and named is None:
            raise InputError(f"There is no metric {metric!r}. {nearest(metric, scores.NAMED)} A function will do too.")
        suited = [i for i, each in enumerate(targets) if named is not None and each.kind in named.kinds]
        if named is None or not suited:
            raise InputError(f"The metric {name!r} suits no target of this loss. Choose another, or pass a function.")
        for index in suited:
            chosen[name if len(suited) == 1 else f"{name}/{targets[index].name}"] = (index, named)
    return chosen


def _notes(stepper: Stepper, data: Iterable[Any], chosen: Chosen) -> dict[object, list[Any]]:
    """Under each key one sum, or else a part for each batch, with that batch's number."""
    notes: dict[object, list[Any]] = defaultdict(list)
    has_function = any(callable(metric) for _, metric in chosen.values())
    for number, batch in enumerate(data):
        whole = stepper.inputs.feeds(batch, stepper.run.labels)
        targets = stepper.inputs.targets
        if has_function:  # a batch without rows may still hold empty sequences
            notes[_LEVELS].append((number, [whole[name].copy() for name in stepper.levels_of(targets[0].name)]))
        for feeds in () if batches.has_no_rows(whole) else stepper.pieces(whole, averaged=True):
            means, weights, *outputs = stepper.evaluate(stepper.evaluation, feeds, with_outputs=bool(chosen))
            _add(notes[_LOSS], np.array([means * weights, weights], np.float64))
            for name, (index, metric) in chosen.items():
                if isinstance(metric, Metric):
                    note = metric.note(outputs[index], feeds, targets[index])
                    _add(notes[name], note) if metric.is_summed else notes[name].append((number, note))
            if has_function:  # which sees the whole set at once
                notes[_PAIRS].append((number, (outputs[0], feeds[targets[0].name].copy())))
    return notes


def evaluate(stepper: Stepper, data: Iterable[Any], chosen: Chosen) -> dict[str, float]:
    """Each process passes its part of every batch."""
    stepper.finish()
    notes = stepper.group.each(lambda: _notes(stepper, data, chosen))

    def total(key: object) -> np.ndarray:
        return np.sum([note for own in notes for note in own[key]], 0)

    def in_order(key: object) -> list[Any]:
        return [note for _, note in sorted((each for own in notes for each in own[key]), key=lambda each: each[0])]

    if not any(own[_LOSS] for own in notes):
        raise InputError("The data to evaluate has no rows.")
    totals, counts = total(_LOSS)
    results = {"loss": float((totals / np.where(counts > 0, counts, 1)).sum())}
    for name, (_, metric) in chosen.items():
        if isinstance(metric, Metric):
            results[name] = metric.score(total(name) if metric.is_summed else np.concatenate(in_order(name)))
        else:
            results[name] = float(
                metric(*(_like_target(each, in_order(_LEVELS)) for each in _joined(in_order(_PAIRS))))
            )
    return results


def _add(sums: list[np.ndarray], note: np.ndarray) -> None:
    sums[:] = [sum(sums, note)]


def _like_target(rows: np.ndarray, parts: Sequence[Sequence[np.ndarray]]) -> Any:
    """The rows in the target's sequences, if it is ragged and they are its rows."""
    found = levels.joined(parts)
    return with_levels(rows, found) if found and found[-1][-1] == len(rows) else rows


def _joined(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[np.ndarray]:
    try:
        return [np.concatenate(parts) for parts in zip(*pairs, strict=True)]
    except ValueError:
        raise InputError("A metric function needs batches that differ only in their rows. Pad them alike.") from None
