"""Writes the part of a builder's graph that its outputs need as an onnx_ir model."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import onnx
import onnx_ir as ir

from ort_ops.errors import ModelError
from ort_ops.graph import overloads, schemas, type_protos
from ort_ops.graph.dims import Symbol
from ort_ops.graph.operator import Operator
from ort_ops.graph.registry import OPERATORS
from ort_ops.graph.value import Body, Node, Value

if TYPE_CHECKING:
    from ort_ops.graph.builder import Builder

OLDEST_IR_VERSION = 10  # the first with function overloads
WEIGHT_MARK = "ort_ops.weight"  # tensor metadata: this initializer is a weight, whatever it looks like


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Value]) -> tuple[list[Node], set[Value | None]]:
    """The nodes that the outputs depend on, in order, and the values that are read."""
    needed: set[Value | None] = set(outputs)
    live = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            live.append(node)
            needed.update(node.reads)
    return live[::-1], needed


def renamed(tensor: ir.TensorProtocol, name: str) -> ir.TensorProtocol:
    """The same data under another name. Renaming in place would write to the caller's ModelProto."""
    if tensor.name == name:
        return tensor
    if isinstance(tensor, ir.serde.TensorProtoTensor):
        proto = onnx.TensorProto()
        proto.CopyFrom(tensor.raw)
        tensor = ir.serde.TensorProtoTensor(proto)
    else:
        tensor = copy.copy(tensor)
    tensor.name = name
    return tensor


class _Writer:
    def __init__(self, builder: Builder, reserved: Iterable[str], bare_domain: str | None = None) -> None:
        self.builder, self._bare_domain = builder, bare_domain
        self.written: dict[Value, ir.Value] = {}
        self.functions: dict[tuple[str, str, str], ir.Function] = {}
        self.domains = {""}
        self._value_names = {*builder.named, *reserved}
        self._node_names: set[str] = set()
        self._count = 0
        self._public_symbols = {dim for value in builder.inputs.values() for dim in value.shape or ()}

    def _unique(self, stem: str, taken: set[str]) -> str:
        name = stem
        while name in taken:
            self._count += 1
            name = f"{stem}_{self._count}"
        taken.add(name)
        return name

    def _is_public(self, symbol: Symbol) -> bool:
        return symbol in self._public_symbols and "?" not in symbol.name

    def describe(self, target: ir.Value, value: Value) -> ir.Value:
        proto = type_protos.write(value, self._is_public)
        target.type = ir.serde.deserialize_type_proto_for_type(proto)
        target.shape = ir.serde.deserialize_type_proto_for_shape(proto)
        return target

    def define(self, value: Value, stem: str) -> ir.Value:
        self.written[value] = ir.Value(name=value.name or self._unique(stem, self._value_names))
        return self.written[value]

    def graph(self, body: Body, name: str, output_names: Sequence[str | None]) -> ir.Graph:
        inputs = [self.describe(self.define(value, "argument"), value) for value in body.inputs]
        live, needed = live_nodes(body.nodes, body.outputs)
        nodes = []
        for node in live:
            is_identity = node.op_type == "Identity" and not node.domain
            if not is_identity and not node.aliased:
                nodes.append(self._node(node, needed))
                continue
            for output, source in zip(node.outputs, node.aliased or [node.input(0)], strict=True):
                if output.name is None:
                    self.written[output] = self.written[source]
                else:
                    nodes.append(self._identity(self.written[source], self.define(output, ""), node.name))
        produced = {output for node in nodes for output in node.outputs}
        outputs = []
        for value, output_name in zip(body.outputs, output_names, strict=True):
            target = self.written[value]
            if output_name is None or target.name != output_name:
                if target not in produced or target.name in self.builder.named:
                    nodes.append(self._identity(target, ir.Value(), None))
                    target = nodes[-1].outputs[0]
                target.name = output_name or target.name or self._unique("result", self._value_names)
            produced.discard(target)
            outputs.append(self.describe(target, value))
        return ir.Graph(inputs, outputs, nodes=nodes, name=name)

    def _identity(self, source: ir.Value, target: ir.Value, name: str | None) -> ir.Node:
        return ir.Node(
            "", "Identity", [source], outputs=[target], name=self._unique(name or "Identity", self._node_names)
        )

    def _node(self, node: Node, needed: set[Value | None]) -> ir.Node:
        operator = OPERATORS.get((node.domain, node.op_type))
        optional = {index for index, port in enumerate(operator.outputs) if port.optional} if operator else node.blank
        wanted = [index not in optional or output in needed for index, output in enumerate(node.outputs)]
        outputs = [
            self.define(output, f"{node.op_type}_out") if keep else ir.Value(name="")
            for output, keep in zip(node.outputs, wanted, strict=True)
        ]
        attributes = list(node.attributes.values())
        for key, body in node.bodies.items():
            attributes.append(ir.AttrGraph(key, self.graph(body, key, [None] * len(body.outputs))))
        if schemas.find(node.op_type, node.domain, self.builder.opsets[node.domain]) is None or node.bodies:
            # ONNX Runtime cannot be relied on to infer these.
            for target, output in zip(outputs, node.outputs, strict=True):
                if target.name:
                    self.describe(target, output)
        overload = ""
        if operator is not None:
            overload = "" if node.domain == self._bare_domain else self._function(operator, node, wanted)
            outputs = outputs[: max(index for index, keep in enumerate(wanted) if keep) + 1]
        self.domains.add(node.domain)
        return ir.Node(
            node.domain,
            node.op_type,
            [None if value is None else self.written[value] for value in node.inputs],
            attributes,
            outputs=outputs,
            overload=overload,
            name=self._unique(node.name or node.op_type, self._node_names),
            metadata_props=dict(node.metadata),
        )

    def _function(self, operator: Operator, node: Node, wanted: list[bool]) -> str:
        """Add the decomposition for this use of an operator, and return its overload.

        A function can test neither types nor omitted inputs, so each variant has its own. It
        assumes nothing about shapes, and so stays right if a tool later changes the model's.
        """
        count = max(index for index, keep in enumerate(wanted) if keep) + 1
        types = [None if value is None else int(value.dtype or 0) for value in node.inputs]
        variant = repr((types, operator.arguments(node)[1], sorted(node.attributes), count))
        key = (node.domain, node.op_type, hashlib.sha256(variant.encode()).hexdigest()[:8])
        if key not in self.functions:
            g = type(self.builder)(self.builder.opsets[""])
            inputs = [
                g.add_input(port.name, Value(g, None if value is None else value.dtype))
                for port, value in zip(operator.inputs, node.inputs, strict=False)
            ]
            present = [None if value is None else formal for value, formal in zip(node.inputs, inputs, strict=True)]
            results = operator.expand(Node(g, node.op_type, node.domain, present, node.attributes))[:count]
            names = [port.name for port in operator.outputs[:count]]
            graph = _Writer(g, names).graph(Body(inputs, g.nodes, results), node.op_type, names)
            for value in (*graph.inputs, *graph.outputs):
                value.type = value.shape = None
            graph.opset_imports[""] = g.opsets[""]
            declared = [ir.Attr(name, attribute.type, None) for name, attribute in node.attributes.items()]
            self.functions[key] = ir.Function(*key, graph=graph, attributes=declared)
        return key[2]


def to_model(builder: Builder, outputs: Mapping[str, Value], bare_domain: str | None = None) -> ir.Model:
    """Our operators get their functions, except those of `bare_domain`, which then need kernels."""
    for name, value in outputs.items():
        if builder.named.get(name, value) is not value:
            raise ModelError(f"The output name {name!r} is taken by another value. Choose another.")
    writer = _Writer(builder, outputs, bare_domain)
    body = Body(list(builder.inputs.values()), builder.nodes, list(outputs.values()))
    needed = live_nodes(body.nodes, body.outputs)[1]
    for value in builder.initializers:
        if value in needed:
            writer.define(value, "")
    graph = writer.graph(body, "main", list(outputs))
    for value, tensor in builder.initializers.items():
        if (target := writer.written.get(value)) is not None:
            target.const_value = renamed(tensor, str(value.name))
            graph.register_initializer(target)
    graph.opset_imports.update({domain: builder.opsets[domain] for domain in sorted(writer.domains)})
    needs = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", builder.opsets[""])])
    return ir.Model(
        graph,
        ir_version=max(OLDEST_IR_VERSION, needs),
        producer_name="ort-ops",
        functions=[*writer.functions.values(), *overloads.tripwires(writer.functions.values())],
        metadata_props=dict(builder.metadata),
    )


def to_fragment(builder: Builder, outputs: Sequence[Value]) -> ir.Model:
    """A model without inputs, from the current scope, which must read nothing outside itself."""
    graph = _Writer(builder, ()).graph(Body([], builder.nodes, list(outputs)), "fragment", [None] * len(outputs))
    graph.opset_imports.update(builder.opsets)
    return ir.Model(graph, ir_version=OLDEST_IR_VERSION)
