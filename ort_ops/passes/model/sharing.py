"""Finds and undoes what exporters do to sharing: merging weights that are equal, and untying tied ones."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import onnx_ir

from ort_ops.errors import ModelError, nearest
from ort_ops.ir import table
from ort_ops.onnx_io.export import WEIGHT_MARK
from ort_ops.passes import globs
from ort_ops.passes.model import edits
from ort_ops.passes.model.weights import Initializer, torch_kinds

_LARGEST_MERGED_BY_DYNAMO = 1024


@dataclass(frozen=True)
class Twins:
    """Two initializers with the same values."""

    kept: str
    copy: str
    transposed: bool


def _is_table(weight: Initializer) -> bool:
    return any(node.op_type == "Gather" and index == 0 for node, index in weight.uses)


def merged(weights: Iterable[Initializer], source: onnx_ir.Model) -> list[Initializer]:
    """The weights that seem to be shared only because they were equal when the model was exported."""
    from_dynamo = bool(torch_kinds(source))

    def seems_merged(weight: Initializer) -> bool:
        if len(weight.uses) < 2 or _is_table(weight) or WEIGHT_MARK in weight.tensor.metadata_props:
            return False
        if from_dynamo:
            modules = {globs.module_of(node.metadata) for node, _ in weight.uses}
            if len(modules) > 1 and weight.tensor.size <= _LARGEST_MERGED_BY_DYNAMO:
                return True
        return bool(weight.aliases) or (weight.tensor.size > 1 and edits.is_uniform(weight.tensor.numpy()))

    return list(filter(seems_merged, weights))


def untied(weights: Sequence[Initializer]) -> list[Twins]:
    """Matrices that repeat an embedding table, or are each other's transpose."""
    groups = defaultdict(list)
    for weight in sorted(weights, key=lambda each: not _is_table(each)):
        if len(weight.tensor.shape) == 2 and not edits.is_uniform(array := weight.tensor.numpy()):
            groups[array.dtype, array.size, np.diagonal(array)[:8].tobytes()].append(weight)
    found: dict[str, Twins] = {}
    for first, second in (pair for group in groups.values() for pair in combinations(group, 2)):
        transposed = _relation(first.tensor.numpy(), second.tensor.numpy())
        if transposed is not None and (transposed or _is_table(first)) and first.name not in found:
            found.setdefault(second.name, Twins(first.name, second.name, transposed))
    return list(found.values())


def _relation(first: np.ndarray, second: np.ndarray) -> bool | None:
    """False if the arrays are equal, True if one is the other's transpose, and None otherwise."""
    if first.dtype != second.dtype:
        return None
    return False if np.array_equal(first, second) else True if np.array_equal(first.T, second) else None


def named_twins(model: onnx_ir.Model, pairs: Iterable[Sequence[str]]) -> list[Twins]:
    stored, found = model.graph.initializers, []
    for pair in pairs:
        if isinstance(pair, str) or len(pair) != 2 or pair[0] == pair[1]:
            raise ModelError(f"`tie` has {pair!r}, but takes True, False or a list of pairs of initializer names.")
        arrays = []
        for name in pair:
            if (tensor := edits.stored(stored.get(name))) is None:
                raise ModelError(f"`tie` names {name!r}, which is no initializer. {nearest(name, stored)}")
            arrays.append(tensor.numpy())
        if (transposed := _relation(*arrays)) is None:
            raise ModelError(f"Cannot tie {pair[0]!r} and {pair[1]!r}: they are neither equal nor transposes.")
        found.append(Twins(pair[0], pair[1], transposed))
    return found


def tie(model: onnx_ir.Model, twins: Iterable[Twins]) -> None:
    """Make each copy's readers read the initializer that is kept."""
    editor, graph = edits.Editor(model), model.graph
    for pair in twins:
        if pair.kept not in graph.initializers or pair.copy not in graph.initializers:
            raise ModelError(f"`tie` uses {pair.kept!r} or {pair.copy!r} after tying it away. Put the kept name first.")
        kept, copy = graph.initializers[pair.kept], graph.initializers[pair.copy]
        copy.replace_all_uses_with(editor.add(graph[0], pair.copy, "Transpose", kept) if pair.transposed else kept)
        editor.discard(copy)


def split(model: onnx_ir.Model, names: Iterable[str]) -> None:
    """Give each reader of these initializers a copy of its own."""
    editor = edits.Editor(model)
    for name in names:
        if (value := model.graph.initializers.get(name)) is None:
            continue
        tensor = value.const_value
        assert tensor is not None
        _separate_views(editor, value)
        readers = []
        for node, index in list(value.uses()):
            if edits.is_op(node, "Identity") and node.graph is model.graph and not node.outputs[0].is_graph_output():
                editor.materialise(node, tensor)  # the Identity still has the name that was merged away
            elif not edits.is_op(node, "Shape", "Size"):
                readers.append((node, index))
        for node, index in readers[1:]:
            module = globs.module_of(node.metadata_props)
            stem = f"{module}.{name.rpartition('.')[2]}" if module else name
            copy = editor.initializer(editor.fresh(stem), tensor)
            copy.metadata_props.update(value.metadata_props)
            node.replace_input_with(index, copy)


def _separate_views(editor: edits.Editor, value: onnx_ir.Value) -> None:
    """Repeat each node that rearranges the value, so that it serves a single reader."""
    for view, index in list(value.uses()):
        if (
            index == 0
            and edits.is_op(view, *table.standard(table.Kind.VIEW, table.Kind.CAST))
            and view.graph is editor.graph
        ):
            _separate_views(editor, view.outputs[0])
            for reader, position in list(view.outputs[0].uses())[1:]:
                twin = editor.add(view, str(value.name), view.op_type, *view.inputs, **view.attributes)
                reader.replace_input_with(position, twin)


def separate_statistics(model: onnx_ir.Model) -> None:
    """Give each BatchNormalization running statistics that it can update without touching anything else.

    Fresh statistics are zeros and ones, so exporters merge them with each other, and with biases and
    scales. Trained ones that several nodes share belong to one layer that is called several times.
    """
    editor = edits.Editor(model)
    for node in [node for node in model.graph if edits.is_op(node, "BatchNormalization")]:
        for index, role in ((3, "running_mean"), (4, "running_var")):
            value = node.inputs[index]
            if value is None or (tensor := edits.stored(value)) is None:
                continue
            is_merged = len(value.uses()) > 1 and edits.is_uniform(tensor.numpy())
            if is_merged or value.is_graph_output():
                layer = globs.module_of(node.metadata_props) or (node.name or node.op_type).strip("/")
                editor.rewire(node, index, editor.initializer(editor.fresh(f"{layer}.{role}"), tensor))
            elif (producer := value.producer()) is not None:
                editor.materialise(producer, tensor)
