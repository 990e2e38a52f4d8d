"""The functions from a model to a model, as users call them: load, run passes, save."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import onnx_ir

from ort_ops import arguments
from ort_ops.autodiff.containers import is_sequence, unflatten
from ort_ops.autodiff.gradients import gradients, or_zeros, seed_input
from ort_ops.data import labels
from ort_ops.errors import InputError, ModelError
from ort_ops.onnx_io import files, writing
from ort_ops.onnx_io.overloads import FIRST_RUNTIME_WITH_OVERLOADS
from ort_ops.passes import fuse as fusing
from ort_ops.passes.canonicalise.variadic import split_variadic
from ort_ops.passes.model.head import with_head
from ort_ops.passes.model.weights import survey, trainable_initializers
from ort_ops.passes.program import import_model, through_graph
from ort_ops.passes.schedule import lower as lowering
from ort_ops.rules.normalisation import without_training_batch_norm
from ort_ops.runtime.libraries import runtime_version
from ort_ops.step.options import Options
from ort_ops.step.pipeline import build_step
from ort_ops.step.plan import make_plan
from ort_ops.web.file import web_step


def _load(model: files.ModelSource, path: files.Destination | None, overwrite: bool) -> onnx_ir.Model:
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
    program = import_model(_load(model, path, overwrite), without_training_batch_norm)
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
    g.roots.update(found)
    split_variadic(g)
    return files.deliver(program.export({**program.outputs, **dict(zip(names, found, strict=True))}), path)


def lower(model: files.ModelSource, *, path: files.Destination | None = None, overwrite: bool = False) -> Any:
    """The model in standard ONNX operators alone. `path` and `overwrite` are as for `grad`."""
    loaded = _load(model, path, overwrite)
    return files.deliver(through_graph(loaded, lowering.lower) if lowering.uses_our_operators(loaded) else loaded, path)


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


def training_model(
    model: files.ModelSource, *, path: files.Destination | None = None, runtime: str = "native", **options: Any
) -> Any:
    """One training step as a model: (weights, state, batch) to (loss, status, next weights, next state).

    `loss` is required: a name, an object from `ort_ops.losses`, a function, or None if `output` is the loss.
    The other options are `output`, `optimizer`, `lr`, `trainable`, `frozen`, `seed`, `lora`, `dropout`,
    `batch_norm`, `split`, `tie`, `precision`, `recompute`, `qat`, `carry` and `window`. Returns a ModelProto, or
    writes the model to `path`. With `runtime="web"` it is the step that the npm package opens, which suits
    Java and other bindings too.
    """
    if runtime not in ("native", "web"):
        raise InputError(f"runtime is {runtime!r}, but must be 'native' or 'web'.")
    chosen = Options.of(options)
    plan = make_plan(model, chosen)
    if path is not None:
        writing.check_destination(path, plan.sources)
    plan.warn()
    if runtime == "web":
        file = web_step(plan, chosen)
        return file if path is None else writing.write_bytes(Path(path), file.SerializeToString())
    step, state = build_step(plan, chosen)
    linked = step.linked(plan.model, state)
    if runtime_version() < FIRST_RUNTIME_WITH_OVERLOADS:
        lowering.lower(linked.builder)  # the file must run on the runtime that is installed, without the plugin too
    return files.deliver(linked.to_model(), path)


def add_head(
    model: files.ModelSource,
    size: int,
    *,
    output: str | None = None,
    pooling: str = "mean",
    mask: str | None = None,
    dropout: float = 0.0,
    name: str = "logits",
    seed: int = 0,
    replace: bool = False,
    path: files.Destination | None = None,
) -> Any:
    """The model with pooling and a new linear layer on `output`, whose `size` scores become its only output.

    `pooling` is "mean", "max", "first", "last" or "none". It skips the positions where the input `mask` is
    0; the default is "attention_mask" if there is one, and "" means no mask. With `replace`, the head takes
    the place of the layer that makes `output`. Returns a ModelProto, or writes the model to `path`.
    """
    size, seed = arguments.whole("size", size, 1), arguments.whole("seed", seed)
    dropout = arguments.number("dropout", dropout, below=1)
    loaded = files.load(model)
    if path is not None:
        writing.check_destination(path, writing.files_of(model, loaded))
    headed = with_head(import_model(loaded), size, output, pooling, mask, dropout, name, seed, bool(replace))
    headed.metadata_props.pop(labels.METADATA_KEY, None)  # they named the old head's classes
    return files.deliver(headed, path)
