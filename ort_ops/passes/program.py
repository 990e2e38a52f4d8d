"""Brings any model into the graph that the passes work on, and back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir

from ort_ops import collector
from ort_ops.builder import Builder
from ort_ops.errors import ModelError, nearest
from ort_ops.ir import Node, Symbol, Value, ValueCheck, dims
from ort_ops.ir.graph import OLDEST_OPSET
from ort_ops.ir.operator import DOMAINS
from ort_ops.onnx_io import files, maps
from ort_ops.onnx_io.export import to_model
from ort_ops.onnx_io.importer import Importer, declared
from ort_ops.passes.globs import layer_of
from ort_ops.target import Packing


@dataclass
class Program:
    """A model inside a builder, ready for more nodes."""

    source: onnx_ir.Model
    builder: Builder
    outputs: dict[str, Value]
    packing: Packing | None = None  # of a language model whose positions are fed
    longest: int | None = None  # the most positions that its tables have
    checks: Sequence[ValueCheck] = ()  # of the inputs, which restating the model has made necessary

    def find(self, name: str, role: str) -> Value:
        """Any named value of the main graph."""
        if name not in self.builder.named:
            candidates = [*self.outputs, *self.builder.named]
            raise ModelError(f"{role} names {name!r}, which the model does not have. {nearest(name, candidates)}")
        return self.builder.named[name]

    def export(self, outputs: Mapping[str, Value]) -> onnx_ir.Model:
        """A model with these outputs. What it shares with the source is declared as it was there."""
        model, source = to_model(self.builder, outputs), self.source
        stated = {value.name: value for value in (*source.graph.outputs, *source.graph.inputs)}
        for value in (*model.graph.inputs, *model.graph.outputs):
            inferred = self.builder.named.get(str(value.name))
            if (original := stated.get(value.name)) is not None and inferred is not None:
                value.type, value.doc_string = original.type or value.type, original.doc_string
                if original.shape is not None and not _is_stale(original.shape, inferred.shape):
                    value.shape = original.shape.copy()
        model.metadata_props.update({**source.metadata_props, **model.metadata_props})
        model.doc_string, model.domain, model.model_version = source.doc_string, source.domain, source.model_version
        model.graph.name, model.graph.doc_string = source.graph.name or "main", source.graph.doc_string
        model.ir_version = max(model.ir_version, source.ir_version)
        return model


def _is_stale(stated: onnx_ir.Shape, inferred: dims.Shape | None) -> bool:
    """Whether an output's stated shape contradicts the inputs'. ONNX Runtime would compute with it."""
    if inferred is None:
        return False
    return len(stated) != len(inferred) or any(
        isinstance(old, int) and old >= 0 and old != new and not (isinstance(new, Symbol) and new.is_derived)
        for old, new in zip(stated, inferred, strict=True)
    )


def _take_stated_size(reshaped: Value, stated: onnx_ir.Shape | None) -> None:
    """Exporters compute a length by formulas of their own, beside a -1 that splits the last axis into heads.

    Neither can then be inferred. But if the file states the size that this split would give, the length follows.
    """
    node, shape = reshaped.producer, reshaped.shape
    if (
        node is None
        or not node.is_a("Reshape")
        or not (before := node.input(0).shape)
        or shape is None
        or stated is None
    ):
        return
    if (
        len(stated) == len(shape) == len(before) + 1 >= 3
        and shape[:-3] == before[:-2]
        and not isinstance(shape[-3], int)
    ):
        heads = dims.quotient(before[-1:], shape[-1:])
        if (
            isinstance(heads, int)
            and isinstance(stated[-2], int)
            and stated[-2] == heads
            and not isinstance(shape[-2], int)
        ):
            reshaped.shape = (*before[:-1], heads, shape[-1])


def _uses(model: onnx_ir.Model, domain: str) -> bool:
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    return any(node.domain == domain for graph in graphs for node in graph.all_nodes())


@collector.paused()
def import_model(
    model: onnx_ir.Model,
    rewrite: Callable[[Node], Sequence[Value]] = lambda node: node.outputs,
    drops_maps: bool = False,
) -> Program:
    """Replay a model into a builder, which may reorder the model's nodes but changes nothing else in it.

    Afterwards the opset is 18 or newer, local functions are inlined, every initializer is in the main
    graph, our operators are checked, and shapes are inferred afresh from the inputs' alone. With `drops_maps`,
    the matrix that a ZipMap reads stands for its output.
    """
    if maps.are_in(model) and not drops_maps:
        raise ModelError(f"The model {maps.REFUSAL}")
    opsets = {"" if domain == "ai.onnx" else domain: version for domain, version in model.opset_imports.items()}
    for domain in DOMAINS:
        # A file that ONNX Runtime has optimised lists every domain that its process knew, used or not.
        if opsets.get(domain, 1) != 1 and (version := opsets.pop(domain)) and _uses(model, domain):
            raise ModelError(f"The model needs version {version} of {domain}, but this is 1. Upgrade ort-ops.")
    opset = opsets.pop("", OLDEST_OPSET)
    g, graph = Builder(max(opset, OLDEST_OPSET)), model.graph
    g.opsets.update(opsets)
    files.sort(model)
    names = frozenset(output.name for node in graph for output in node.outputs)
    importer = Importer(g, opset, model.functions, rewrite, reserved_names=names)
    for source in dict.fromkeys((*graph.inputs, *graph.initializers.values())):
        if source.const_value is None:
            importer.values[source] = g.add_input(str(source.name), declared(g, source))
        else:
            # Before IR 4 every initializer had to be listed as an input, which then meant nothing.
            overridable = source.is_graph_input() and model.ir_version >= 4
            value = importer.values[source] = g.add_initializer(str(source.name), source.const_value, overridable)
            if overridable and (stated := declared(g, source).shape) is not None:
                value.shape = stated
    for node in graph:
        g.layer = layer_of(node.name, node.op_type, node.metadata_props)
        if drops_maps and node.op_type == "ZipMap":
            importer.values[node.outputs[0]] = importer.read(node.inputs[0])
        else:
            importer.add(node)
        for output in node.outputs:
            if output.name and (result := importer.values.get(output)) is not None:
                if node.op_type == "Reshape":
                    _take_stated_size(result, output.shape)
                importer.values[output] = g.name(result, output.name)
    outputs = {str(output.name): importer.read(output) for output in graph.outputs}
    program = Program(model, g, {name: value for name, value in outputs.items() if value is not None})
    g.roots = set(program.outputs.values())
    return program


def through_graph(model: onnx_ir.Model, *passes: Callable[[Builder], object]) -> onnx_ir.Model:
    """The model after these passes: checked, and carrying a function for each use of our operators that is left."""
    program = import_model(model)
    for each in passes:
        each(program.builder)
    return program.export(program.outputs)
