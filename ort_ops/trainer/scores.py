"""The metrics that have names. Each notes something of every batch, and scores the sum or the join of its notes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from ort_ops.errors import InputError
from ort_ops.target import PADDING, Kind, Target

Feeds = Mapping[str, np.ndarray]
_FOR_CLASSES: tuple[Kind, ...] = ("binary", "classes", "distribution")
_OF_MARGINS: tuple[Kind, ...] = ("preferences", "matches")  # the output says by how much the right choice leads


def _ratio(sums: np.ndarray) -> float:
    return float(sums[0] / max(sums[1], 1))


@dataclass(frozen=True)
class Metric:
    kinds: tuple[Kind, ...]
    note: Callable[[np.ndarray, Feeds, Target], np.ndarray]
    score: Callable[[np.ndarray], float] = _ratio
    is_higher_better: bool = True
    is_summed: bool = True  # else its notes are joined


def _mean(elements: np.ndarray) -> np.ndarray:
    return np.array([elements.sum(dtype=np.float64), elements.size])


def _flat(output: np.ndarray, feeds: Feeds, target: Target) -> tuple[np.ndarray, np.ndarray]:
    """Scores [places, classes] and a class for each place, without the ignored ones. Yes or no has one column."""
    given = feeds[target.name]
    kept = np.ones(given.shape, bool) if target.ignore_index is None else given != target.ignore_index
    if target.kind == "binary":
        return (output - 0.5 * target.probabilities)[kept][:, None], (given[kept] > 0.5).astype(np.int64)
    if target.kind == "distribution":
        given, kept = given.argmax(target.axis), kept.all(target.axis)
    return np.moveaxis(output, target.axis, -1)[kept], given[kept]


def _chosen(scores: np.ndarray) -> np.ndarray:
    return (scores[:, 0] > 0).astype(np.int64) if scores.shape[1] == 1 else scores.argmax(1)


def _decoded(output: np.ndarray, feeds: Feeds, target: Target) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each row, what its best path spells, and what it should."""
    pairs = []
    for row, path in enumerate(np.moveaxis(output.argmax(2), target.axis, 1)):
        path, wanted = path[: None if target.lengths is None else feeds[target.lengths][row]], feeds[target.name][row]
        pairs.append((path[(np.diff(path, prepend=-1) != 0) & (path != target.blank)], wanted[wanted != PADDING]))
    return pairs


def _hits(output: np.ndarray, feeds: Feeds, target: Target) -> np.ndarray:
    if target.kind in _OF_MARGINS:
        return _mean(output > 0)
    if target.kind == "sequence":
        return _mean(np.array([np.array_equal(*pair) for pair in _decoded(output, feeds, target)]))
    scores, labels = _flat(output, feeds, target)
    return _mean(_chosen(scores) == labels)


def _surprises(output: np.ndarray, feeds: Feeds, target: Target) -> np.ndarray:
    if target.kind == "tokens":  # the output holds them already
        return _mean(output[feeds[target.name] != PADDING])
    scores, labels = _flat(output, feeds, target)
    own = np.take_along_axis(scores, labels[:, None], 1)[:, 0]
    return _mean(-np.log(own) if target.probabilities else np.logaddexp.reduce(scores, 1) - own)


def _among_the_best(count: int, output: np.ndarray, feeds: Feeds, target: Target) -> np.ndarray:
    scores, labels = _flat(output, feeds, target)
    own, is_earlier = np.take_along_axis(scores, labels[:, None], 1), np.arange(scores.shape[1]) < labels[:, None]
    return _mean(((scores > own) | ((scores == own) & is_earlier)).sum(1) < count)


def _confusions(output: np.ndarray, feeds: Feeds, target: Target) -> np.ndarray:
    """For each class: how often it was rightly chosen, was chosen, and was right. Of two, only the second counts."""
    scores, labels = _flat(output, feeds, target)
    chosen, classes = _chosen(scores), max(scores.shape[1], 2)
    counts = np.array([np.bincount(each, minlength=classes) for each in (chosen[chosen == labels], chosen, labels)])
    return counts[:, 1:] if classes == 2 else counts


def _overlap(is_f1: bool, counts: np.ndarray) -> float:
    hits, chosen, right = counts[:, counts[1:].any(0)]
    shares = 2 * hits / (chosen + right) if is_f1 else hits / (chosen + right - hits)
    return float(shares.mean()) if shares.size else 0.0


def _ranked(output: np.ndarray, feeds: Feeds, target: Target) -> np.ndarray:
    """The class of each place, and then what ranks the places for each class."""
    scores, labels = _flat(output.astype(np.float64), feeds, target)
    if scores.shape[1] > 1 and not target.probabilities:
        scores = scores - np.logaddexp.reduce(scores, 1, keepdims=True)
    return np.column_stack([labels, scores[:, 1:] if scores.shape[1] == 2 else scores])


def _area_under_curve(notes: np.ndarray) -> float:
    """The chance that a member of a class outranks a stranger, where a tie counts half; the mean over the classes."""
    areas = []
    for number, scores in enumerate(notes[:, 1:].T, start=int(notes.shape[1] == 2)):
        members, strangers = scores[notes[:, 0] == number], np.sort(scores[notes[:, 0] != number])
        if members.size and strangers.size:
            below = sum(np.searchsorted(strangers, members, side).sum() for side in ("left", "right"))
            areas.append(below / (2 * members.size * strangers.size))
    return float(np.mean(areas)) if areas else float("nan")


def _edits(output: np.ndarray, feeds: Feeds, target: Target) -> np.ndarray:
    sums = np.zeros(2)
    for found, wanted in _decoded(output, feeds, target):
        distances = steps = np.arange(len(wanted) + 1)
        for label in found:
            reached = np.append(distances[0] + 1, np.minimum(distances[1:] + 1, distances[:-1] + (wanted != label)))
            distances = np.minimum.accumulate(reached - steps) + steps
        sums += distances[-1], len(wanted)
    return sums


def _errors(power: int, output: np.ndarray, feeds: Feeds, target: Target) -> np.ndarray:
    if output.shape != feeds[target.name].shape:
        raise InputError(f"mae and rmse need {target.name!r} in the shape of {target.output!r}. Pass a function.")
    return _mean(np.abs(output.astype(np.float64) - feeds[target.name]) ** power)


NAMED = {
    "accuracy": Metric((*_FOR_CLASSES, *_OF_MARGINS, "sequence"), _hits),
    "perplexity": Metric(
        ("tokens", "classes"), _surprises, lambda sums: float(np.exp(_ratio(sums))), is_higher_better=False
    ),
    "top5": Metric(("classes", "distribution"), partial(_among_the_best, 5)),
    "f1": Metric(_FOR_CLASSES, _confusions, partial(_overlap, True)),
    "iou": Metric(_FOR_CLASSES, _confusions, partial(_overlap, False)),
    "auc": Metric(_FOR_CLASSES, _ranked, _area_under_curve, is_summed=False),
    "cer": Metric(("sequence",), _edits, is_higher_better=False),
    "mae": Metric(("values",), partial(_errors, 1), is_higher_better=False),
    "rmse": Metric(("values",), partial(_errors, 2), lambda sums: _ratio(sums) ** 0.5, is_higher_better=False),
}


def find(name: object) -> Metric | None:
    """`top5` stands for any number."""
    if top := re.fullmatch(r"top([1-9]\d{0,8})", str(name)):
        return Metric(NAMED["top5"].kinds, partial(_among_the_best, int(top[1])))
    return NAMED.get(str(name))
