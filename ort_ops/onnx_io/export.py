"""Writes the part of a builder's graph that its outputs need as an onnx_ir model."""

import copy
import hashlib
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir
import onnxruntime as ort

from ort_ops.errors import ModelError
from ort_ops.ir import Body, Graph, Node, Operator, Symbol, Value, live_nodes, schemas, type_protos
from ort_ops.onnx_io import files, overloads

OLDEST_IR_VERSION = 10  # the first with function overloads
WEIGHT_MARK = "ort_ops.weight"  # tensor metadata: this initializer is a weight, whatever it looks like


def renamed(tensor: onnx_ir.TensorProtocol, name: str) -> onnx_ir.TensorProtocol:
    """The same data under another name. Renaming in place would write to the caller's ModelProto."""
    if tensor.name == name:
        return tensor
    if isinstance(tensor, onnx_ir.serde.TensorProtoTensor):
        proto = onnx.TensorProto()
        proto.CopyFrom(tensor.raw)
        tensor = onnx_ir.serde.TensorProtoTensor(proto)
    else:
        tensor = copy.copy(tensor)
    tensor.name = name
    return tensor


class _Writer:
    def __init__(self, builder: Graph, reserved: Iterable[str], bare_domain: str | None = None) -> None:
        self.builder, self._bare_domain = builder, bare_domain
        self.written: dict[Value, onnx_ir.Value] = {}
        self.functions: dict[tuple[str, str, str], onnx_ir.Function] = {}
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

    def describe(self, target: onnx_ir.Value, value: Value) -> onnx_ir.Value:
        proto = type_protos.write(value, self._is_public)
        target.type = onnx_ir.serde.deserialize_type_proto_for_type(proto)
        target.shape = onnx_ir.serde.deserialize_type_proto_for_shape(proto)
        return target

    def define(self, value: Value, stem: str) -> onnx_ir.Value:
        self.written[value] = onnx_ir.Value(name=value.name or self._unique(stem, self._value_names))
        return self.written[value]

    def graph(self, body: Body, name: str, output_names: Sequence[str | None]) -> onnx_ir.Graph:
        inputs = [self.describe(self.define(value, "argument"), value) for value in body.inputs]
        live, needed = live_nodes(body.nodes, body.outputs)
        nodes = []
        for node in live:
            if not node.is_a("Identity") and not node.aliased:
                nodes.append(self._node(node, needed))
                continue
            for output, source in zip(node.outputs, node.aliased or [node.input(0)], strict=True):
                target = self.written[source]
                if output.name is None or (target.name not in self.builder.named and target.producer() is not None):
                    self.written[output], target.name = target, output.name or target.name
                else:
                    nodes.append(self._identity(target, self.define(output, ""), node.name))
        produced = {output for node in nodes for output in node.outputs}
        outputs = []
        for value, output_name in zip(body.outputs, output_names, strict=True):
            target = self.written[value]
            if output_name is None or target.name != output_name:
                if target not in produced or target.name in self.builder.named:
                    nodes.append(self._identity(target, onnx_ir.Value(), None))
                    target = nodes[-1].outputs[0]
                target.name = output_name or target.name or self._unique("result", self._value_names)
            produced.discard(target)
            outputs.append(self.describe(target, value))
        return onnx_ir.Graph(inputs, outputs, nodes=nodes, name=name)

    def _identity(self, source: onnx_ir.Value, target: onnx_ir.Value, name: str | None) -> onnx_ir.Node:
        return onnx_ir.Node(
            "", "Identity", [source], outputs=[target], name=self._unique(name or "Identity", self._node_names)
        )

    def _node(self, node: Node, needed: set[Value | None]) -> onnx_ir.Node:
        operator = node.operator
        optional = {index for index, port in enumerate(operator.outputs) if port.optional} if operator else node.blank
        wanted = [index not in optional or output in needed for index, output in enumerate(node.outputs)]
        outputs = [
            self.define(output, f"{node.op_type}_out") if keep else onnx_ir.Value(name="")
            for output, keep in zip(node.outputs, wanted, strict=True)
        ]
        attributes = list(node.attributes.values())
        for key, body in node.bodies.items():
            attributes.append(onnx_ir.AttrGraph(key, self.graph(body, key, [None] * len(body.outputs))))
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
        return onnx_ir.Node(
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
            declared = [onnx_ir.Attr(name, attribute.type, None) for name, attribute in node.attributes.items()]
            self.functions[key] = onnx_ir.Function(*key, graph=graph, attributes=declared)
        return key[2]


def to_model(
    builder: Graph, outputs: Mapping[str, Value], bare_domain: str | None = None, nodes: list[Node] | None = None
) -> onnx_ir.Model:
    """What the outputs need of the graph, or of `nodes` in its place.

    Our operators get their functions, except those of `bare_domain`, which then need kernels.
    """
    for name, value in outputs.items():
        if builder.named.get(name, value) is not value:
            raise ModelError(f"The output name {name!r} is taken by another value. Choose another.")
    writer = _Writer(builder, outputs, bare_domain)
    body = Body(list(builder.inputs.values()), nodes or builder.nodes, list(outputs.values()))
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
    return onnx_ir.Model(
        graph,
        ir_version=max(OLDEST_IR_VERSION, needs),
        producer_name="ort-ops",
        functions=[*writer.functions.values(), *overloads.tripwires(writer.functions.values())],
        metadata_props=dict(builder.metadata),
    )


def evaluate(builder: Graph, feeds: Mapping[Value, np.ndarray], outputs: Sequence[Value]) -> list[np.ndarray]:
    """Run the standard nodes of the current scope, which may read nothing outside it but `feeds`."""
    writer = _Writer(builder, ())
    graph = writer.graph(Body(list(feeds), builder.nodes, list(outputs)), "fragment", [None] * len(outputs))
    graph.opset_imports.update(builder.opsets)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = onnx_ir.serde.serialize_model(onnx_ir.Model(graph, ir_version=OLDEST_IR_VERSION)).SerializeToString()
    session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
    return session.run(None, {writer.written[value].name: array for value, array in feeds.items()})


def run(builder: Graph, outputs: Mapping[str, Value], batches: Iterable[Mapping[str, np.ndarray]]) -> list[list[Any]]:
    """Run a whole graph on the CPU, for each of some batches. Raises ModelError with whatever goes wrong."""
    options = ort.SessionOptions()
    options.log_severity_level, options.graph_optimization_level = 4, ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    with tempfile.TemporaryDirectory(prefix="ort-ops-", ignore_cleanup_errors=True) as folder:
        files.save(to_model(builder, outputs), path := f"{folder}/model.onnx")
        try:
            session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
            return [session.run(None, dict(batch)) for batch in batches]
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise ModelError(str(error).strip()) from None
