"""Takes in state that was trained elsewhere, such as in a browser, or averaged over several clients."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ort_ops.data import batches
from ort_ops.errors import InputError, nearest
from ort_ops.step import layout

StateSource = Mapping[str, Any] | bytes | str | os.PathLike[str]
_REMEDY = "Use the model and the options that the state was trained with."


def _tensors(source: StateSource) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, bytes | str | os.PathLike):
        raise InputError(f"A state is a dict, or a safetensors file or its bytes, but this is {type(source).__name__}.")
    label = "The state" if isinstance(source, bytes) else f"'{source}'"
    try:
        return safetensors.numpy.load(source if isinstance(source, bytes) else Path(source).read_bytes())
    except IsADirectoryError:
        raise InputError(f"{label} is a folder. Trainer.load opens a checkpoint.") from None
    except OSError as error:
        raise InputError(f"Cannot read {label}: {error.strerror}.") from None
    except (safetensors.SafetensorError, KeyError) as error:
        raise InputError(f"{label} is not a whole safetensors file ({error}). Save or copy it again.") from None


def checked(source: StateSource, own: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The tensors in the types of `own`: all of its weights, with all of the optimiser's state or none."""
    given = _tensors(source)
    for name in given:
        if name not in own:
            raise InputError(f"The state has {name!r}, which this Trainer has not. {nearest(name, own)} {_REMEDY}")
    only_weights = all(name.startswith(layout.WEIGHT) for name in given)
    state = {}
    for name in (name for name in own if name.startswith(layout.WEIGHT) or not only_weights):
        if name not in given:
            raise InputError(f"The state lacks {name!r}. {_REMEDY}")
        array = state[name] = _like(own[name], given[name], name, _REMEDY)
        if name.startswith(layout.STATE) and not array.ndim and "/" not in name[len(layout.STATE) :] and array < 0:
            raise InputError(f"{name!r} is {array}, but cannot be negative.")
    return state


def checked_weights(given: Mapping[str, Any], own: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Any of the weights, in the types of `own`."""
    if not isinstance(given, Mapping):
        raise InputError(
            f"Weights are a dict of arrays by name, as `weights` gives, but this is {type(given).__name__}."
        )
    for name in given:
        if name not in own:
            raise InputError(f"{name!r} is not among the weights that this Trainer trains. {nearest(name, own)}")
    return {name: _like(own[name], array, name, "Is it transposed?") for name, array in given.items()}


def _like(own: np.ndarray, given: Any, name: str, remedy: str) -> np.ndarray:
    array = batches.converted(batches.as_array(name, given), own.dtype, name)
    if array.shape != own.shape:
        raise InputError(f"{name!r} has shape {list(array.shape)}, but needs {list(own.shape)}. {remedy}")
    if (bad := ~np.isfinite(array) & (array != own)).any():
        raise InputError(f"{name}[{bad.argmax()}] is {array.flat[bad.argmax()]}. Use an earlier state.")
    return array
