"""Masked pooling and a linear layer on top of a bare encoder."""

import warnings

import numpy as np
import onnx_ir

from ort_ops.errors import ModelError, nearest
from ort_ops.ir import Value, dims, dtypes, idioms
from ort_ops.passes.model import probabilities
from ort_ops.passes.model.graft import graft
from ort_ops.passes.program import Program

HEAD_MARK = "ort_ops.head"  # tensor metadata: a new layer, which trains in full beside adapters
POOLINGS = ("mean", "max", "first", "last", "none")
_USUAL_MASK = "attention_mask"


def _mask(program: Program, name: str | None, features: Value) -> Value | None:
    """Which positions of [batch, positions, width] are real."""
    if name is None:
        likely = [each for each in program.builder.inputs if "mask" in each.lower()]
        if likely and _USUAL_MASK not in likely:
            raise ModelError(f"Is {likely[0]!r} the padding mask? Say so with mask={likely[0]!r}, or pass mask=''.")
        name = _USUAL_MASK if likely else ""
    if not name:
        return None
    mask = program.find(name, "`mask`")
    if features.rank != 3 or mask.rank not in (2, None):
        raise ModelError(
            f"Masked pooling needs features [batch, positions, width] and a mask [batch, positions], but they are "
            f"{dims.show(features.shape)} and {dims.show(mask.shape)}. Choose another `output`, or pass mask=''."
        )
    return mask.astype(dtypes.BOOL)


def _pool(features: Value, pooling: str, real: Value | None) -> Value:
    g = features.builder
    if real is None:
        if pooling in ("first", "last"):
            return features[:, 0 if pooling == "first" else -1]
        axes = [1] if features.rank == 3 else list(range(2, features.rank or 0))
        return features.mean(axes) if pooling == "mean" else features.max(axes)
    share = real.astype(features)
    count = share.sum(1, keepdims=True)
    if pooling == "max":
        return idioms.masked(g.Where(real[:, :, None], features, -np.inf).max(1), count > 0)
    if pooling == "mean":
        return idioms.masked(features, real[:, :, None]).sum(1) / g.Max(count, 1)
    chosen = real & g.CumSum(share, 1, reverse=int(pooling == "last")).equal(1)
    return idioms.masked(features, chosen[:, :, None]).sum(1)


def pooled(program: Program, features: Value, pooling: str, mask: str | None) -> Value:
    return _pool(features, pooling, _mask(program, mask, features))


def _width(program: Program, features: Value, axis: int) -> int:
    stated = next((value.shape for value in program.source.graph.outputs if value.name == features.name), None)
    for shape in (features.shape, stated):
        if shape is not None and isinstance(size := shape[axis], int):
            return size
    raise ModelError(f"The width of {features.name!r} is unknown. Declare it in the model's output shape.")


def _features_behind(scores: Value, is_asked: bool) -> tuple[Value, int | None]:
    """What a classifier's last layer reads, and its width. Little can be learnt from the probabilities themselves."""
    layer = probabilities.last_layer(scores)
    found = f"{scores.name!r} holds probabilities"
    if layer is None and is_asked:
        raise ModelError(f"No product or convolution makes {scores.name!r} by itself. Name the features with `output`.")
    if layer is None:
        warnings.warn(f"{found}, on which a head learns little. Name the features with `output`.", stacklevel=4)
        return scores, None
    features, weights = layer.input(0), layer.input(1).shape or ()
    if not is_asked:
        warnings.warn(
            f"{found}, so the head replaces {layer}, on {features.name!r}. `output` chooses otherwise.", stacklevel=4
        )
    if layer.op_type.startswith("Conv"):
        return features.transpose(0, 2, 1) if features.rank == 3 else features, None
    width = weights[layer.attribute("transB") or 0] if len(weights) == 2 else None
    return features, width if isinstance(width, int) else None


def with_head(
    program: Program,
    size: int,
    output: str | None,
    pooling: str,
    mask: str | None,
    dropout: float,
    name: str,
    seed: int,
    replace: bool,
) -> onnx_ir.Model:
    """The model with one output, `name`: [batch, size], or [batch, positions, size] without pooling."""
    g = program.builder
    features = program.find(next(iter(program.outputs), "") if output is None else output, "`output`")
    known_width, first_new = None, len(g.nodes)
    if replace or (output is None and probabilities.are_probabilities(features)):
        features, known_width = _features_behind(features, replace)
    if pooling not in POOLINGS:
        raise ModelError(f"There is no pooling {pooling!r}. {nearest(pooling, POOLINGS)}")
    if features.dtype not in dtypes.FLOATS or not features.rank:
        raise ModelError(
            f"A head needs float features whose rank is known, but {features.name!r} is "
            f"{dtypes.show(features.dtype)}{dims.show(features.shape)}. Choose another `output`."
        )
    is_image = (features.rank or 0) > 3
    if is_image and pooling not in ("mean", "max"):
        raise ModelError(f"{features.name!r} is [batch, channels, ...], which takes only 'mean' or 'max' pooling.")
    if name in g.named:
        g.release(name)
    width, x = known_width or _width(program, features, 1 if is_image else -1), idioms.widen(features)
    if (features.rank or 0) > 2 and pooling != "none":
        x = _pool(x, pooling, _mask(program, mask, features))
    stem = "head" if "head.weight" not in g.named and "head.bias" not in g.named else f"head.{name}"
    if dropout:
        x = g.Dropout(x, np.float32(dropout), name=f"{stem}/Dropout")
    random = np.random.default_rng(seed)

    def parameter(role: str, *shape: int) -> Value:
        start = random.uniform(-1, 1, shape) / np.sqrt(width)  # as torch.nn.Linear starts
        value = g.weight(f"{stem}.{role}", start.astype((x.dtype or dtypes.FLOAT).numpy()))
        g.initializers[value].metadata_props[HEAD_MARK] = "1"
        return value

    product = g.MatMul(x, parameter("weight", width, size), name=f"{stem}/MatMul")
    scores = g.name(g.Add(product, parameter("bias", size), name=f"{stem}/Add"), name)
    if (grafted := graft(program, g.nodes[first_new:], scores)) is not None:
        return grafted
    model = program.export({name: scores})
    # The exporter's notes on what is a parameter are still needed.
    model.graph.metadata_props.update(program.source.graph.metadata_props)
    for key, value in model.graph.initializers.items():
        if key in program.source.graph.initializers:
            value.metadata_props.update(program.source.graph.initializers[key].metadata_props)
    return model
