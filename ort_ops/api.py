"""The graph transformations as users call them: load, run passes, save."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import onnx_ir as ir

from ort_ops.autodiff.containers import is_sequence, unflatten
from ort_ops.autodiff.gradients import gradients, or_zeros, seed_input
from ort_ops.autodiff.rules.normalisation import without_training_batch_norm
from ort_ops.errors import ModelError
from ort_ops.graph import files
from ort_ops.passes import fuse as fusing
from ort_ops.passes import lower as lowering
from ort_ops.passes.normalise import normalise
from ort_ops.passes.variadic import split_variadic
from ort_ops.passes.weights import survey, trainable_initializers
from ort_ops.training import writing


def _load(model: files.ModelSource, path: files.Destination | None, overwrite: bool) -> ir.Model:
    loaded = files.load(model)
    if path is not None:
        writing.check_destination(
            path, () if overwrite else writing.files_of(model, loaded), ", or pass overwrite=True"
        )
    return loaded


def grad(
    model: files.ModelSource,
    of: str | None = None,
    wrt: str | Iterable[str] | None = None,
    output_grad: bool = False,
    suffix: str = "_grad",
    *,
    path: files.Destination | None = None,
    overwrite: bool = False,
) -> Any:
    """The model, with one more output `<name><suffix>` for each of `wrt`: the gradient of the sum of `of`.

    `of` defaults to the first output, and `wrt` to the trainable initializers. With `output_grad`, the
    gradient of `of` is a new input `<of><suffix>`. Returns a ModelProto, or writes the model to `path`,
    which may replace the model's own files only with `overwrite`.
    """
    program = normalise(_load(model, path, overwrite), without_training_batch_norm)
    g = program.builder
    target = program.find(next(iter(program.outputs), "") if of is None else of, "`of`")
    if wrt is None:
        # In a model written by hand, the only weight may look like a constant.
        sources = trainable_initializers(g, program.source) or [entry.value for entry in survey(g)]
    else:
        sources = [program.find(name, "`wrt`") for name in dict.fromkeys([wrt] if isinstance(wrt, str) else wrt)]
    if not sources:
        raise ModelError("There is nothing to differentiate by. Name inputs or initializers in `wrt`.")
    names = [f"{value.name}{suffix}" for value in (*sources, *[target] * output_grad)]
    for position, name in enumerate(names):
        if name in g.named or (output_grad and position < len(sources) and name == names[-1]):
            raise ModelError(f"The name {name!r} is already in use. Choose another `suffix` than {suffix!r}.")
    seed = seed_input(target, names.pop()) if output_grad else None
    found = or_zeros(target, sources, gradients(target, sources, seed))
    found = [unflatten(each, value) if is_sequence(value) else each for each, value in zip(found, sources, strict=True)]
    split_variadic(g)
    return files.deliver(program.export({**program.outputs, **dict(zip(names, found, strict=True))}), path)


def lower(model: files.ModelSource, *, path: files.Destination | None = None, overwrite: bool = False) -> Any:
    """The model in standard ONNX operators alone. `path` and `overwrite` are as for `grad`."""
    loaded = _load(model, path, overwrite)
    return files.deliver(lowering.lower(loaded) if lowering.uses_our_operators(loaded) else loaded, path)


def fuse(
    model: files.ModelSource,
    *,
    path: files.Destination | None = None,
    report: Callable[[str], object] | None = None,
    overwrite: bool = False,
) -> Any:
    """The model with our operators in place of the patterns that exporters write for them.

    `report` is called with a sentence for each change; by default these go to the logger "ort_ops".
    `path` and `overwrite` are as for `grad`.
    """
    fused, changes = fusing.fuse(_load(model, path, overwrite))
    for change in changes:
        (report or logging.getLogger("ort_ops").info)(change)
    return files.deliver(fused, path)
