"""Small in-place edits of an onnx_ir model, for the passes whose result goes back to the user."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir

from ort_ops.onnx_io.export import WEIGHT_MARK, renamed


def is_op(node: onnx_ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.op_type in op_types and node.domain in ("", "ai.onnx")


def all_nodes(model: onnx_ir.Model) -> Iterator[onnx_ir.Node]:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        yield from graph.all_nodes()


def maker(value: onnx_ir.Value | None, *op_types: str) -> onnx_ir.Node | None:
    """The node that makes a value, if it is one of these operators."""
    node = None if value is None else value.producer()
    return node if is_op(node, *op_types) else None


def stored(value: onnx_ir.Value | None) -> onnx_ir.TensorProtocol | None:
    """The tensor of an initializer or constant, seen through Identity nodes."""
    while (node := maker(value, "Identity")) is not None:
        value = node.inputs[0]
    return None if value is None else onnx_ir.convenience.get_const_tensor(value)


def is_uniform(array: np.ndarray) -> bool:
    return array.size == 0 or bool((array.flat[:8] == array.flat[0]).all() and (array == array.flat[0]).all())


class Editor:
    """Adds and removes values of a model, keeping names unique. New initializers go to the main graph."""

    def __init__(self, model: onnx_ir.Model) -> None:
        self.graph = model.graph
        self._taken = {name for node in self.graph.all_nodes() for name in (node.name, *(v.name for v in node.outputs))}
        self._taken |= {*self.graph.initializers, *(value.name for value in self.graph.inputs)}

    def fresh(self, stem: str) -> str:
        name, count = stem, 0
        while name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name

    def release(self, names: Iterable[str]) -> None:
        """Those of initializers that have gone."""
        self._taken -= set(names) - self.graph.initializers.keys()

    def initializer(self, name: str, tensor: onnx_ir.TensorProtocol) -> onnx_ir.Value:
        """Add an initializer under a name that is free."""
        value = onnx_ir.Value(
            name=name, type=onnx_ir.TensorType(tensor.dtype), shape=onnx_ir.Shape(tensor.shape.numpy())
        )
        value.const_value = renamed(tensor, name)
        self.graph.register_initializer(value)
        return value

    def weight(self, stem: str, array: np.ndarray) -> onnx_ir.Value:
        return self.initializer(self.fresh(stem), onnx_ir.Tensor(array, metadata_props={WEIGHT_MARK: "1"}))

    def add(
        self, before: onnx_ir.Node, stem: str, op_type: str, *inputs: onnx_ir.Value | None, **attributes: Any
    ) -> onnx_ir.Value:
        """Insert a node, and return its output."""
        output = onnx_ir.Value(name=self.fresh(f"{stem}/{op_type}_output"))
        node = onnx_ir.node(op_type, inputs, attributes, outputs=[output], name=self.fresh(f"{stem}/{op_type}"))
        (self.graph if before.graph is None else before.graph).insert_before(before, node)
        return output

    def materialise(self, node: onnx_ir.Node, tensor: onnx_ir.TensorProtocol) -> None:
        """Replace a node with an initializer that has its output's name."""
        old = node.outputs[0]
        old.replace_all_uses_with(self.initializer(str(old.name), tensor))
        self.discard(old)

    def rewire(self, node: onnx_ir.Node, index: int, value: onnx_ir.Value | None) -> None:
        old = node.inputs[index]
        node.replace_input_with(index, value)
        self.discard(old)

    def discard(self, value: onnx_ir.Value | None) -> None:
        """Remove a value that nothing reads any more, and whatever served only to make it."""
        if value is None or (graph := value.graph) is None or value.uses() or value.is_graph_output():
            return
        if value.is_initializer():
            if value.is_graph_input():
                graph.inputs.remove(value)
            del graph.initializers[str(value.name)]
        elif (node := value.producer()) is not None and not any(v.uses() or v.is_graph_output() for v in node.outputs):
            inputs = list(node.inputs)
            graph.remove(node, safe=True)
            for each in inputs:
                self.discard(each)


def set_contents(value: onnx_ir.Value, array: np.ndarray) -> None:
    """Give an initializer new values, in the type that it has."""
    old = value.const_value
    assert old is not None
    value.const_value = onnx_ir.Tensor(
        array.astype(old.dtype.numpy()), name=old.name, metadata_props=dict(old.metadata_props)
    )


def hand_over(old: onnx_ir.Value, new: onnx_ir.Value, retired_name: str) -> None:
    """Give `new` the name and the readers of `old`."""
    name, old.name = old.name, retired_name
    new.name, new.type, new.shape, new.doc_string = name, old.type, old.shape, old.doc_string
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def switches_on_cache(node: onnx_ir.Node) -> bool:
    """Whether this is Optimum's If, whose branches are one decoder with a cache and without."""
    return is_op(node, "If") and node.inputs[0] is not None and str(node.inputs[0].name).endswith("use_cache_branch")


def prune(graph: onnx_ir.Graph) -> None:
    """Remove the nodes and initializers that no output needs. onnx_ir's pass would change the nodes that stay, too."""
    for node in reversed(graph):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            bodies = [each.as_graph() for each in node.attributes.values() if each.type == onnx_ir.AttributeType.GRAPH]
            for inner in (inner for body in bodies for inner in body.all_nodes()):
                inner.resize_inputs(0)
            graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not value.uses() and not value.is_graph_output():
            if value.is_graph_input():
                graph.inputs.remove(value)
            del graph.initializers[name]
