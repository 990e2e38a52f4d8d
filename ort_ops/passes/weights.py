"""Tells a model's weights from the constants that exporters also store as initializers.

A float initializer is a weight unless something speaks against it: its place, the exporter's notes,
its name or its contents.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ort_ops.graph import dtypes
from ort_ops.graph.builder import Builder
from ort_ops.graph.export import WEIGHT_MARK
from ort_ops.graph.value import Node, Value
from ort_ops.passes import patterns, tables

Use = tuple[Node, int]

# Float inputs that configure an operator.
_SETTINGS = {
    "Clip": (1, 2),
    "DequantizeLinear": (1, 2),
    "Dropout": (1,),
    "DynamicQuantizeMatMul": (2,),
    "GatherBlockQuantized": (2,),
    "GroupQueryAttention": (7, 8),
    "MatMulIntegerToFloat": (2, 3),
    "MatMulNBits": (2, 3),
    "NonMaxSuppression": (3, 4),
    "OneHot": (1, 2),
    "Pad": (2,),
    "Pow": (1,),
    "QuantizeLinear": (1, 2),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "RotaryEmbedding": (1, 2, 3),
    "STFT": (2,),
}
# Inputs that are meant for a layer's parameters.
_PARAMETERS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), (1, 2)),
    **{f"{kind}Normalization": (1, 2) for kind in ("Batch", "Group", "Instance", "Layer", "RMS", "SimplifiedLayer")},
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (1, 2, 3, 7)),
    "MatMul": (0, 1),
    "PRelu": (1,),
}
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
VIEWS = {"Cast", "CastLike", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_NO_GRADIENT = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Shape", "Size", "CastLike"}
_PARAMETER_NAME = re.compile(r"(^|[._/])(weight|bias|logit_scale)$")
_CONSTANT_NAME = re.compile(
    r"(^|[._/])(mean|std|eps|epsilon|mask|masked_bias|inv_freq|freqs|cos|sin|running_var)(_cached?)?$", re.IGNORECASE
)
_GENERATED_NAME = re.compile(
    r"^(\d+|val_\d+|onnx::.*|const.*|.*Constant.*|.*\.constant\.\d+|.*_output_\d+|(full|zeros|ones)(_like)?(_\d+)?)$"
)
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"


@dataclass(eq=False)
class Initializer:
    """A float initializer that the model reads."""

    value: Value
    name: str
    tensor: ir.TensorProtocol
    uses: list[Use] = field(default_factory=list)  # seen through nodes that only rearrange it
    aliases: list[str] = field(default_factory=list)  # names that Identity nodes give it
    origins: list[str] = field(default_factory=list)  # what the exporter folded into it
    why_constant: str | None = None

    @property
    def names(self) -> list[str]:
        """Everything that a pattern may match."""
        users = (patterns.node_names(node.name, node.op_type, node.metadata) for node, _ in self.uses)
        return [self.name, *self.aliases, *self.origins, *(name for names in users for name in names)]


def all_nodes(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in node.bodies.values():
            yield from all_nodes(body.nodes)


def survey(g: Builder, source: ir.Model | None = None) -> list[Initializer]:
    """The float initializers that are in use, in the model's order."""
    readers: dict[Value | None, list[Use]] = defaultdict(list)
    for node in all_nodes(g.nodes):
        for index, value in enumerate(node.inputs):
            readers[value].append((node, index))

    def follow(entry: Initializer, value: Value) -> None:
        for node, index in readers[value]:
            if node.op_type in VIEWS and index == 0 and readers[node.output]:
                if node.op_type == "Identity" and value is entry.value and node.output.name:
                    entry.aliases.append(node.output.name)
                follow(entry, node.output)
            elif node.op_type not in _NO_GRADIENT:
                entry.uses.append((node, index))

    stored = {} if source is None else source.graph.initializers
    kinds = torch_kinds(source)
    found = []
    for value, tensor in g.initializers.items():
        if value.dtype in dtypes.FLOATS and readers[value]:
            entry = Initializer(value, str(value.name), tensor)
            entry.origins = patterns.origins(stored[entry.name]) if entry.name in stored else []
            follow(entry, value)
            entry.why_constant = _why_constant(entry, kinds)
            found.append(entry)
    return found


def trainable_initializers(g: Builder, source: ir.Model | None = None) -> list[Value]:
    """The initializers that train by default, in the model's order."""
    return [entry.value for entry in survey(g, source) if entry.why_constant is None]


def torch_kinds(source: ir.Model | None) -> dict[str, str]:
    """PARAMETER, BUFFER or CONSTANT_TENSOR for each name, where PyTorch's dynamo exporter noted it."""
    signature = "" if source is None else source.graph.metadata_props.get(_SIGNATURE, "")
    return {name: kind for kind, name in re.findall(r": ([A-Z_]+) target='([^']+)'", signature)}


def _why_constant(entry: Initializer, kinds: dict[str, str]) -> str | None:
    if any(node.op_type == "BatchNormalization" and index >= 3 for node, index in entry.uses):
        return "running statistics"
    if WEIGHT_MARK in entry.tensor.metadata_props:
        return None
    for node, index in entry.uses:
        if index in _SETTINGS.get(node.op_type, ()):
            return f"a setting of {node.op_type}"
    if not entry.uses:
        return "only compared or measured"
    # Frameworks often hold these as parameters that take no gradient, which no exporter notes.
    is_factor = any(node.op_type in _PRODUCTS and index < 2 for node, index in entry.uses)
    if is_factor and (table := tables.fixed_transform(entry.tensor)) is not None:
        return table
    noted = {kinds.get(name) for name in (entry.name, *entry.origins)}
    if "PARAMETER" in noted:
        return None
    if noted != {None} or (kinds and entry.origins):
        return "not a parameter in PyTorch"
    if any(_scales_integers(node) for node, _ in entry.uses):
        return "a quantisation scale"
    in_a_layer = any(index in _PARAMETERS.get(node.op_type, ()) for node, index in entry.uses)
    if _CONSTANT_NAME.search(entry.name) and not in_a_layer:
        return "named like a constant"
    if entry.tensor.size <= 1:
        # Exporters write their constants without axes, or at least without a name.
        is_named = not kinds and not _GENERATED_NAME.match(entry.name)
        is_meant = bool(entry.value.shape) and (is_named or any(_adds_to_a_product(node) for node, _ in entry.uses))
        return None if in_a_layer or is_meant or _PARAMETER_NAME.search(entry.name) else "a single number"
    if in_a_layer and sum(size > 1 for size in entry.tensor.shape.numpy()) > 1:
        return None
    return _why_contents_are_constant(entry, in_a_layer)


def made_by(value: Value | None, *op_types: str) -> Node | None:
    node = None if value is None else value.producer
    return node if node is not None and node.op_type in op_types else None


def _adds_to_a_product(node: Node) -> bool:
    return node.op_type == "Add" and any(made_by(value, "MatMul", "Gemm") for value in node.inputs)


def _scales_integers(node: Node) -> bool:
    return node.op_type == "Mul" and any(made_by(value, "DynamicQuantizeLinear") for value in node.inputs)


def _why_contents_are_constant(entry: Initializer, in_a_layer: bool) -> str | None:
    array = entry.tensor.numpy()
    sample = array.reshape(-1)[:: max(1, array.size // 4096) | 1].astype(np.float64)
    if tables.is_geometric(sample):
        return "rotary frequencies"
    if in_a_layer:
        return None
    levels = np.unique(sample)
    if len(levels) <= 2 and not (np.abs(levels) < 1e4).all():
        return "a mask"
    if max(array.shape) == array.size and tables.is_window(array.reshape(-1)):
        return "a window function"
    if array.ndim >= 2 and len(levels) == 2 and tables.is_triangular(array):
        return "a mask"
    if array.ndim >= 2 and len(levels) > 2 and tables.is_sinusoidal(np.squeeze(array)):
        return "a table of sines and cosines"
    if _GENERATED_NAME.match(entry.name) and not any(_adds_to_a_product(node) for node, _ in entry.uses):
        is_table = any(node.op_type == "Gather" for node, _ in entry.uses)
        if (len(levels) == 1 and not is_table) or (len(levels) > 1 and (levels == np.round(levels)).all()):
            return "a nameless constant"
        if all(node.op_type in ("Sub", "Div") and index == 1 for node, index in entry.uses):
            return "input normalisation"
    return None
