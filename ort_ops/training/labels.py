"""Class names, and their numbers."""

import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ort_ops.errors import InputError, nearest
from ort_ops.training.objective import Target
from ort_ops.training.plan import some

METADATA_KEY = "ort_ops.labels"


def _text(label: object) -> str:
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)


def folded(text: object) -> str:
    """Text without the letter case, spacing and Unicode variants that people do not mean anything by."""
    return " ".join(unicodedata.normalize("NFKC", _text(text)).split()).casefold()


def is_text(array: Any) -> bool:
    if array.dtype.kind == "O":
        return isinstance(array, np.ndarray) and array.size > 0 and isinstance(array.flat[0], str | bytes)
    return array.dtype.kind in "UST"


def checked(names: Iterable[object], target: Target | None) -> list[str]:
    """The names as text, if they can be this target's classes."""
    if target is None or target.kind == "values":
        raise InputError("Labels name classes, but the loss compares numbers. Choose a loss for classes.")
    if isinstance(names, str):
        raise InputError(f"`labels` is {names!r}, but must be a list of names.")
    found = list(map(_text, names))
    if len(set(map(folded, found))) < len(found):
        raise InputError(f"The labels {some(found, 10)} hold one name twice.")
    if len(found) < 2 or len(found) > (target.classes or len(found)):
        remedy = "List all classes in `labels` (--labels)." if len(found) < 2 else "Is one misspelt?"
        raise InputError(
            f"{target.name!r} has {len(found)} label{'s' * (len(found) != 1)}, {some(found, 10)}, but the model "
            f"tells {target.classes or 'several'} classes apart. {remedy}"
        )
    return found


def learn(array: np.ndarray, target: Target) -> list[str]:
    """The distinct labels in alphabetical order, so that the order of the rows does not matter."""
    spellings: dict[str, Any] = {}
    for label in dict.fromkeys(array.flat):
        if not isinstance(label, str | bytes) or not folded(label):
            raise InputError(f"{target.name!r} holds text labels, but also {label!r}. Remove or label those rows.")
        spellings.setdefault(folded(label), label.strip())
    return checked([spellings[key] for key in sorted(spellings)], target)


def encode(array: np.ndarray, names: Sequence[str] | None, target: Target) -> np.ndarray:
    """Class numbers for labels. Numbers are class numbers already, unless the names are numbers too."""
    if names is None:
        if is_text(array) and target.kind != "values":
            raise InputError(
                f"{target.name!r} holds text. Pass labels=[...] to the Trainer, so that each has a number."
            )
        return array
    numbers: dict[Any, int]
    if is_text(array):
        numbers, keys = {folded(name): index for index, name in enumerate(names)}, list(map(folded, array.flat))
    else:
        try:
            numbers, keys = {float(name): index for index, name in enumerate(names)}, array.reshape(-1).tolist()
        except ValueError:
            return array
        if target.ignore_index is not None:
            numbers.setdefault(target.ignore_index, target.ignore_index)
    for index, key in enumerate(keys):
        if key not in numbers:
            label = str(array.flat[index])
            raise InputError(
                f"{target.name}[{index}] is {label!r}, which is not a known label. {nearest(label, names)}"
            )
    return np.array([numbers[key] for key in keys], np.int64).reshape(array.shape)


def stored(metadata: Mapping[str, str], target: Target) -> list[str] | None:
    """The names that an earlier export left in the model, so that more training keeps their numbers."""
    if METADATA_KEY not in metadata:
        return None
    try:
        return checked(json.loads(metadata[METADATA_KEY]), target)
    except (ValueError, TypeError) as error:
        raise InputError(f"The model's metadata {METADATA_KEY!r} does not fit: {error} Pass `labels`.") from None
