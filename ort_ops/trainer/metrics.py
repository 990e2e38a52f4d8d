"""The loss and metrics over a whole data set, in inference mode."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_ops.data import batches
from ort_ops.errors import InputError, nearest
from ort_ops.ragged import levels
from ort_ops.ragged.tensor import with_levels
from ort_ops.target import Target
from ort_ops.trainer.stepper import Stepper

Function = Callable[[Any, Any], float]
Metrics = str | Function | Sequence[str | Function] | Mapping[str, str | Function]


def _hits(output: np.ndarray, labels: np.ndarray, target: Target) -> np.ndarray:
    hits = output.argmax(target.axis) == labels if target.kind == "classes" else (output > 0) == (labels > 0.5)
    return hits if target.ignore_index is None else hits[labels != target.ignore_index]


def _errors(output: np.ndarray, expected: np.ndarray, target: Target) -> np.ndarray:
    if output.shape != expected.shape:
        raise InputError(f"mae and rmse need {target.name!r} in the shape of {target.output!r}. Pass a function.")
    return np.abs(output.astype(np.float64) - expected)


@dataclass(frozen=True)
class _Mean:
    """A metric that needs no more than a running sum."""

    for_classes: bool
    elements: Callable[[np.ndarray, np.ndarray, Target], np.ndarray]
    power: int = 1


NAMED = {"accuracy": _Mean(True, _hits), "mae": _Mean(False, _errors), "rmse": _Mean(False, _errors, 2)}
Chosen = dict[str, tuple[int, _Mean | Function]]  # by name: which target, and how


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
        if not callable(metric) and metric not in NAMED:
            raise InputError(f"There is no metric {metric!r}. {nearest(metric, NAMED)} A function will do too.")
        suited = [i for i, each in enumerate(targets) if NAMED[str(metric)].for_classes == (each.kind != "values")]
        if not suited:
            raise InputError(f"The metric {name!r} suits no target of this loss. Choose another, or pass a function.")
        for index in suited:
            chosen[name if len(suited) == 1 else f"{name}/{targets[index].name}"] = (index, NAMED[str(metric)])
    return chosen


def evaluate(stepper: Stepper, data: Iterable[Any], chosen: Chosen) -> dict[str, float]:
    stepper.finish()
    targets = stepper.inputs.targets
    totals, counts, seen = np.zeros(1), np.zeros(1), False
    sums = {name: np.zeros(2) for name in chosen}
    kept: list[tuple[np.ndarray, np.ndarray]] = []  # a function sees the whole set at once, as AUC must
    kept_levels: list[list[np.ndarray]] = []
    has_function = any(callable(metric) for _, metric in chosen.values())
    for batch in data:
        feeds = stepper.inputs.feeds(batch, stepper.run.labels)
        if has_function:  # a batch without rows may still hold empty sequences
            kept_levels.append([feeds[name].copy() for name in stepper.inputs.ports[targets[0].name].levels])
        if batches.has_no_rows(feeds):
            continue
        means, weights, *outputs = stepper.evaluate(stepper.evaluation, feeds, with_outputs=bool(chosen))
        totals, counts, seen = totals + means * weights, counts + weights, True
        for name, (index, metric) in chosen.items():
            if isinstance(metric, _Mean):
                elements = metric.elements(outputs[index], feeds[targets[index].name], targets[index])
                sums[name] += ((elements**metric.power).sum(), elements.size)
        if has_function:
            kept.append((outputs[0], feeds[targets[0].name].copy()))
    if not seen:
        raise InputError("The data to evaluate has no rows.")
    results = {"loss": float((totals / np.where(counts > 0, counts, 1)).sum())}
    for name, (_, metric) in chosen.items():
        if isinstance(metric, _Mean):
            results[name] = float((sums[name][0] / max(sums[name][1], 1)) ** (1 / metric.power))
        else:
            results[name] = float(metric(*(_like_target(each, kept_levels) for each in _joined(kept))))
    return results


def _like_target(rows: np.ndarray, parts: Sequence[Sequence[np.ndarray]]) -> Any:
    """The rows in the target's sequences, if it is ragged and they are its rows."""
    found = levels.joined(parts)
    return with_levels(rows, found) if found and found[-1][-1] == len(rows) else rows


def _joined(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[np.ndarray]:
    try:
        return [np.concatenate(parts) for parts in zip(*pairs, strict=True)]
    except ValueError:
        raise InputError("A metric function needs batches that differ only in their rows. Pad them alike.") from None
