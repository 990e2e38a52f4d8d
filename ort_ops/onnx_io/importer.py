"""Replays onnx_ir graphs into a builder, inlining functions and upgrading old operators."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
import onnx_ir

from ort_ops import limits
from ort_ops.errors import ModelError
from ort_ops.ir import Graph, Node, Value, contents, control, dims, type_protos, window_sizes
from ort_ops.ir.operator import DOMAINS
from ort_ops.ir.table import RULES
from ort_ops.onnx_io.upgrade import Call, upgrade


def declared(builder: Graph, source: onnx_ir.Value) -> Value:
    """An unconnected value with the type and shape that the source states."""
    proto = onnx.TypeProto()
    if source.type is not None:
        onnx_ir.serde.serialize_type_into(proto, source.type)
        if source.shape is not None:
            onnx_ir.serde.serialize_shape_into(proto, source.shape)
    return type_protos.read(proto, Value(builder), dims.of_input)


def _check_size(node: Node) -> None:
    """Refuse what no run could hold. A large value that depends on an input may yet be fused away."""
    for output in node.outputs:
        sizes = [size for size in output.shape or () if isinstance(size, int)]
        if limits.extent(sizes) <= limits.LARGEST_CONSTANT:
            continue
        if max(sizes) >= 2**63 or all(map(_is_constant, node.inputs)):
            raise ModelError(
                f"{node} makes a tensor of shape {dims.show(output.shape)}, but the limit for a constant is "
                f"{limits.LARGEST_CONSTANT:,} elements. Check the sizes that the model was exported with."
            )


def _is_constant(value: Value | None) -> bool:
    if value is None or contents.integers(value) is not None:
        return True
    return value in value.builder.initializers if value.producer is None else value.producer.op_type == "Constant"


@dataclass
class Importer:
    builder: Graph
    opset: int  # that the nodes were written for
    functions: Mapping[onnx_ir.OperatorIdentifier, onnx_ir.Function] = field(default_factory=dict)
    # Gives what stands for each output of a node just added; a way to lower operators.
    rewrite: Callable[[Node], Sequence[Value]] = lambda node: node.outputs
    values: ChainMap[onnx_ir.Value, Value | None] = field(default_factory=ChainMap)
    call_attributes: Mapping[str, onnx_ir.Attr] = field(default_factory=dict)
    callers: tuple[str, ...] = ()
    loops: int = 0  # how many hold these nodes
    # Initializers of subgraphs, which move to the main graph.
    lifted: dict[onnx_ir.Value, Value] = field(default_factory=dict)
    reserved_names: frozenset[str | None] = frozenset()

    def read(self, source: onnx_ir.Value | None) -> Value | None:
        if source is None or not source.name:
            return None
        if source not in self.values:
            raise ModelError(f"The model is not valid: it reads '{source.name}', which nothing makes.")
        return self.values[source]

    def add(self, source: onnx_ir.Node) -> None:
        """Add one node, and remember what stands for its outputs."""
        inputs = [self.read(value) for value in source.inputs]
        attributes = self._attributes(source)
        domain = "" if source.domain == "ai.onnx" else source.domain
        function = None if domain in DOMAINS else self.functions.get(source.op_identifier())
        if function is None:
            results = self._add_operator(source, domain, inputs, attributes)
        else:
            results = self.call(function, inputs, attributes, source.name or source.op_type)
            if (domain, source.op_type) in RULES:
                results = self.builder.alias(source.op_type, domain, inputs, attributes, source.name, results).outputs
        for output, result in zip(source.outputs, results, strict=False):
            if output.name:
                self.values[output] = result
                if result is not None and (result.dtype is None or result.shape is None):
                    control.fill_gaps(result, declared(self.builder, output))

    def call(
        self,
        function: onnx_ir.Function,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, onnx_ir.Attr],
        name: str,
    ) -> list[Any]:
        """Add a function's nodes, and return its outputs."""
        defaults = {key: attribute for key, attribute in function.attributes.items() if attribute.value is not None}
        given = [*inputs, *[None] * (len(function.inputs) - len(inputs))]
        inner = replace(
            self,
            opset=function.opset_imports.get("", self.opset),
            values=ChainMap(dict(zip(function.inputs, given, strict=False))),
            call_attributes={**defaults, **attributes},
            callers=(*self.callers, name),
        )
        for domain, version in function.opset_imports.items():
            self.builder.opsets.setdefault(domain, version)
        for node in function:
            inner.add(node)
        return [inner.values.get(output) for output in function.outputs]

    def _attributes(self, source: onnx_ir.Node) -> dict[str, Any]:
        attributes: dict[str, Any] = {}
        for name, attribute in source.attributes.items():
            found = self.call_attributes.get(str(attribute.ref_attr_name)) if attribute.is_ref() else attribute
            if isinstance(found, onnx_ir.Attr) and found.type == onnx_ir.AttributeType.GRAPH:
                attributes[name] = self._tracer(found.as_graph(), source.op_type)
            elif found is not None:
                attributes[name] = found
        return attributes

    def _add_operator(
        self, source: onnx_ir.Node, domain: str, inputs: list[Any], attributes: dict[str, Any]
    ) -> list[Any]:
        blank = frozenset(index for index, output in enumerate(source.outputs) if not output.name)
        count = max((index + 1 for index in range(len(source.outputs)) if index not in blank), default=1)
        call = Call(self.builder, source.op_type, inputs, attributes, count)
        if not domain:
            upgrade(call, self.opset)
        name = "/".join((*self.callers, source.name or source.op_type)) if self.callers else source.name
        if call.op_type in ("Split", *control.TRACED):
            call.outputs, blank = len(source.outputs), frozenset()  # for these, the count carries meaning
        try:
            node = self.builder.node(
                call.op_type, call.inputs, call.attributes, call.outputs, domain=domain, name=name, strict=False
            )
        except OverflowError:
            raise ModelError(
                f"The model is not valid: a size in {call.op_type} '{name or ''}' exceeds int64."
            ) from None
        _check_size(node)
        node.blank, node.metadata, node.is_imported = blank, source.metadata_props, True
        return call.finish(list(map(window_sizes.pinned, self.rewrite(node))))

    def _tracer(self, graph: onnx_ir.Graph, op_type: str) -> control.Tracer:
        loops, is_loop = self.loops + (op_type != "If"), op_type == "Loop"
        if loops > limits.DEEPEST_LOOP:
            raise ModelError(
                f"The model nests loops more than {limits.DEEPEST_LOOP} deep, which is the limit. Merge some."
            )

        def trace(*arguments: Value) -> list[Any]:
            inner = replace(self, values=self.values.new_child(), loops=loops)
            if len(arguments) != len(graph.inputs):
                raise ModelError(f"The model is not valid: its subgraph '{graph.name}' needs {len(arguments)} inputs.")
            for formal, argument in zip(graph.inputs, arguments, strict=True):
                hint = declared(self.builder, formal)
                if argument.dtype is None:
                    control.fill_gaps(argument, hint)
                elif argument.shape == () and hint.shape == (1,) and formal in graph.inputs[:2] and is_loop:
                    argument = argument.reshape(1)  # a body may take its counter and condition as vectors
                inner.values[formal] = argument
            for source in graph.initializers.values():
                inner.values[source] = self._lift(source)
            for node in graph:
                inner.add(node)
            return [inner.read(output) for output in graph.outputs]

        return trace

    def _lift(self, source: onnx_ir.Value) -> Value:
        if source not in self.lifted:
            name = str(source.name)
            while name in self.builder.named or name in self.reserved_names:
                name += "_"
            assert source.const_value is not None
            self.lifted[source] = self.builder.add_initializer(name, source.const_value)
        return self.lifted[source]
