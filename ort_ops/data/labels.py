"""Class names, and their numbers."""

import json
import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ort_ops.errors import InputError, nearest, some
from ort_ops.target import Target

METADATA_KEY = "ort_ops.labels"


def _text(label: object) -> str:
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)


def folded(text: object) -> str:
    """Text without the letter case, spacing and Unicode variants that people do not mean anything by."""
    return " ".join(unicodedata.normalize("NFKC", _text(text).rstrip("\0")).split()).casefold()


def is_text(array: Any) -> bool:
    if array.dtype.kind == "O":
        return isinstance(array, np.ndarray) and array.size > 0 and isinstance(array.flat[0], str | bytes)
    return array.dtype.kind in "UST"


def holds_text(array: Any) -> bool:
    """Unlike `is_text`, also where numbers come first, as in a column of 1, 2 and "3+"."""
    return is_text(array) or (array.dtype.kind == "O" and any(isinstance(each, str | bytes) for each in array.flat))


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _distinct(keys: Sequence[Any]) -> dict[Any, int]:
    """The position of each key that occurs once. NaN is no key."""
    counts = Counter(keys)
    return {key: index for index, key in enumerate(keys) if counts[key] == 1 and key == key}


class Classes:
    """Finds a label among the names: as it is written, else in any letter case and spacing, else as a number."""

    def __init__(self, names: Sequence[str], ignore_index: int | None) -> None:
        self.names = names
        self._exact, self._folded = _distinct([name.strip() for name in names]), _distinct(list(map(folded, names)))
        values = list(map(_number, names))
        self.are_numbers, self.by_value = not any(map(math.isnan, values)), _distinct(values)
        if ignore_index is not None:
            self.by_value.setdefault(ignore_index, ignore_index)

    def of_text(self, label: object) -> int | None:
        if (text := _text(label).strip()) in self._exact:
            return self._exact[text]
        return self._folded.get(folded(text), self.by_value.get(_number(text)))

    def could_mean_names(self, column: Any) -> bool:
        """Whether numbers that `encode` takes for class numbers are all names too, as 1 and 2 are of 1, 2 and 3+."""
        if self.are_numbers or column.dtype.kind not in "iuf" or not column.shape:
            return False
        if all(value == number for value, number in self.by_value.items()):
            return False
        values = np.unique(column[np.arange(column.shape[0])]).tolist()
        return all(value in self.by_value for value in values) and any(self.by_value[each] != each for each in values)


_classes = lru_cache(8)(Classes)  # each batch needs them


def checked(names: Iterable[object], target: Target | None) -> list[str]:
    """The names as text, if they can be this target's classes."""
    if target is None or not target.has_labels:
        raise InputError("Labels name classes, but the loss compares numbers. Choose a loss for classes.")
    if isinstance(names, str):
        raise InputError(f"`labels` is {names!r}, but must be a list of names.")
    found = list(map(_text, names))
    if len({name.strip() for name in found}) < len(found):
        raise InputError(f"The labels {some(found, 10)} hold one name twice.")
    if len(found) < 2 or len(found) > (target.classes or len(found)):
        remedy = "List all classes in `labels` (--labels)." if len(found) < 2 else "Is one misspelt?"
        raise InputError(
            f"{target.name!r} has {len(found)} label{'s' * (len(found) != 1)}, {some(found, 10)}, but the model "
            f"tells {target.classes or 'several'} classes apart. {remedy}"
        )
    return found


def _with_gaps_marked(array: np.ndarray, target: Target) -> np.ndarray:
    """Among the labels of a row's tokens, None stands for the ignored index."""
    if array.dtype != object or array.ndim < 2 or array.shape[-1] < 2 or target.ignore_index is None:
        return array
    return np.where(np.equal(array, np.array(None)), target.ignore_index, array)


def learn(array: np.ndarray, target: Target) -> list[str]:
    """The distinct labels in alphabetical order, so that the order of the rows does not matter."""
    spellings: dict[str, Any] = {}
    for label in dict.fromkeys(_with_gaps_marked(array, target).flat):
        if target.ignore_index is not None and _number(_text(label)) == target.ignore_index:
            continue
        if not isinstance(label, str | bytes) or not folded(label):
            raise InputError(
                f"{target.name!r} holds text labels, but also {label!r}. Remove or label those rows, or list all "
                "classes in `labels` (--labels)."
            )
        spellings.setdefault(folded(label), label.strip())
    return checked([spellings[key] for key in sorted(spellings)], target)


def encode(array: np.ndarray, names: Sequence[str] | None, target: Target) -> np.ndarray:
    """Class numbers for labels. Numbers are class numbers already, unless the names are numbers too."""
    if names is None:
        if holds_text(array) and target.has_labels:
            raise InputError(
                f"{target.name!r} holds text. Pass labels=[...] to the Trainer, so that each has a number."
            )
        return array
    classes, array = _classes(tuple(names), target.ignore_index), _with_gaps_marked(array, target)
    if holds_text(array) or (array.dtype == bool and classes.of_text(True) is not None):
        numbers = list(map(classes.of_text, array.flat))
    elif classes.are_numbers:
        numbers = list(map(classes.by_value.get, array.reshape(-1).tolist()))
    else:
        return array
    if None in numbers:
        label = _text(array.flat[index := numbers.index(None)])
        raise InputError(f"{target.name}[{index}] is {label!r}, which is not a known label. {nearest(label, names)}")
    return np.array(numbers, np.int64).reshape(array.shape)


def stored(metadata: Mapping[str, str], target: Target) -> list[str] | None:
    """The names that an earlier export left in the model, so that more training keeps their numbers."""
    if METADATA_KEY not in metadata:
        return None
    try:
        return checked(json.loads(metadata[METADATA_KEY]), target)
    except (ValueError, TypeError) as error:
        raise InputError(f"The model's metadata {METADATA_KEY!r} does not fit: {error} Pass `labels`.") from None
