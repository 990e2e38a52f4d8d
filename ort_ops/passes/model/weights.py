"""Tells a model's weights from the constants that exporters also store as initializers.

A float initializer is a weight unless something speaks against it: its place, the exporter's notes,
its name or its contents.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import onnx_ir

from ort_ops.ir import Graph, Kind, Node, Value, all_nodes, dtypes
from ort_ops.onnx_io.export import WEIGHT_MARK
from ort_ops.passes import globs
from ort_ops.passes.model import tables

Use = tuple[Node, int]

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
    tensor: onnx_ir.TensorProtocol
    uses: list[Use] = field(default_factory=list)  # seen through nodes that only rearrange it
    aliases: list[str] = field(default_factory=list)  # names that Identity nodes give it
    origins: list[str] = field(default_factory=list)  # what the exporter folded into it
    why_constant: str | None = None

    @property
    def names(self) -> list[str]:
        """Everything that a pattern may match."""
        users = (globs.node_names(node.name, node.op_type, node.metadata) for node, _ in self.uses)
        return [self.name, *self.aliases, *self.origins, *(name for names in users for name in names)]


def survey(g: Graph, source: onnx_ir.Model | None = None) -> list[Initializer]:
    """The float initializers that are in use, in the model's order."""
    readers: dict[Value | None, list[Use]] = defaultdict(list)
    for node in all_nodes(g.nodes):
        for index, value in enumerate(node.inputs):
            readers[value].append((node, index))

    def follow(entry: Initializer, value: Value) -> None:
        for node, index in readers[value]:
            if node.traits.rearranges and index == 0 and readers[node.output]:
                if node.op_type == "Identity" and value is entry.value and node.output.name:
                    entry.aliases.append(node.output.name)
                follow(entry, node.output)
            elif node.traits.result != "bool" and node.traits.kind is not Kind.SIZE and not node.is_a("CastLike"):
                entry.uses.append((node, index))

    stored = {} if source is None else source.graph.initializers
    kinds = torch_kinds(source)
    found = []
    for value, tensor in g.initializers.items():
        if value.dtype in dtypes.FLOATS and readers[value]:
            entry = Initializer(value, str(value.name), tensor)
            entry.origins = globs.origins(stored[entry.name]) if entry.name in stored else []
            follow(entry, value)
            entry.why_constant = _why_constant(entry, kinds)
            found.append(entry)
    return found


def trainable_initializers(g: Graph, source: onnx_ir.Model | None = None) -> list[Value]:
    """The initializers that train by default, in the model's order."""
    return [entry.value for entry in survey(g, source) if entry.why_constant is None]


def torch_kinds(source: onnx_ir.Model | None) -> dict[str, str]:
    """PARAMETER, BUFFER or CONSTANT_TENSOR for each name, where PyTorch's dynamo exporter noted it."""
    signature = "" if source is None else source.graph.metadata_props.get(_SIGNATURE, "")
    return {name: kind for kind, name in re.findall(r": ([A-Z_]+) target='([^']+)'", signature)}


def _why_constant(entry: Initializer, kinds: dict[str, str]) -> str | None:
    if any(node.op_type == "BatchNormalization" and index >= 3 for node, index in entry.uses):
        return "running statistics"
    if WEIGHT_MARK in entry.tensor.metadata_props:
        return None
    for node, index in entry.uses:
        if index in node.traits.settings:
            return f"a setting of {node.op_type}"
    if not entry.uses:
        return "only compared or measured"
    # Frameworks often hold these as parameters that take no gradient, which no exporter notes.
    is_factor = any(node.traits.kind is Kind.CONTRACTION and index < 2 for node, index in entry.uses)
    if is_factor and (table := tables.fixed_transform(entry.tensor)) is not None:
        return table
    noted = {kinds.get(name) for name in (entry.name, *entry.origins)}
    if "PARAMETER" in noted:
        return None
    if noted != {None} or (kinds and entry.origins):
        return "not a parameter in PyTorch"
    if any(_scales_integers(node) for node, _ in entry.uses):
        return "a quantisation scale"
    in_a_layer = any(index in node.traits.parameters for node, index in entry.uses)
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


def _producers(node: Node) -> list[Node]:
    return [value.producer for value in node.inputs if value is not None and value.producer is not None]


def _adds_to_a_product(node: Node) -> bool:
    return node.op_type == "Add" and any(each.is_a("MatMul", "Gemm") for each in _producers(node))


def _scales_integers(node: Node) -> bool:
    return node.op_type == "Mul" and any(each.is_a("DynamicQuantizeLinear") for each in _producers(node))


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
