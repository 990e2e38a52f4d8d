"""The functions from a model to a model that training offers."""

from typing import Any

from ort_ops.graph import files
from ort_ops.graph.overloads import FIRST_RUNTIME_WITH_OVERLOADS
from ort_ops.passes.head import with_head
from ort_ops.passes.lower import lower
from ort_ops.passes.normalise import normalise
from ort_ops.runtime.libraries import runtime_version
from ort_ops.training import arguments, labels, writing
from ort_ops.training.options import Options
from ort_ops.training.plan import make_plan
from ort_ops.training.step import build_step


def training_model(model: files.ModelSource, *, path: files.Destination | None = None, **options: Any) -> Any:
    """One training step as a model: (weights, state, batch) to (loss, status, next weights, next state).

    `loss` is required: a name, an object from `ort_ops.losses`, a function, or None if `output` is the loss.
    The other options are `output`, `optimizer`, `lr`, `trainable`, `frozen`, `seed`, `lora`, `dropout`,
    `batch_norm`, `split`, `tie`, `precision` and `recompute`. Returns a ModelProto, or writes the model to `path`.
    """
    chosen = Options.of(options)
    plan = make_plan(model, chosen)
    if path is not None:
        writing.check_destination(path, plan.sources)
    plan.warn()
    step, state = build_step(plan, chosen, portable=True)
    linked = step.link(plan.model, state)
    # The file must run on the runtime that is installed, without the plugin too.
    return files.deliver(lower(linked) if runtime_version() < FIRST_RUNTIME_WITH_OVERLOADS else linked, path)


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
    path: files.Destination | None = None,
) -> Any:
    """The model with pooling and a new linear layer on `output`, whose `size` scores become its only output.

    `pooling` is "mean", "max", "first", "last" or "none". It skips the positions where the input `mask` is
    0; the default is "attention_mask" if there is one, and "" means no mask. Returns a ModelProto, or
    writes the model to `path`.
    """
    size, seed = arguments.whole("size", size, 1), arguments.whole("seed", seed)
    dropout = arguments.number("dropout", dropout, below=1)
    loaded = files.load(model)
    if path is not None:
        writing.check_destination(path, writing.files_of(model, loaded))
    headed = with_head(normalise(loaded), size, output, pooling, mask, dropout, name, seed)
    headed.metadata_props.pop(labels.METADATA_KEY, None)  # they named the old head's classes
    return files.deliver(headed, path)
