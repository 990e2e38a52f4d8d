"""Mixed precision: which nodes of a float32 graph work in a half type, or may round to TF32."""

from collections.abc import Sequence

import onnx_ir as ir

from ort_ops.graph import dtypes
from ort_ops.graph.builder import Builder
from ort_ops.graph.export import live_nodes
from ort_ops.graph.registry import OPERATORS
from ort_ops.graph.value import Node, Value, origin
from ort_ops.passes.recognise.view import is_plain
from ort_ops.passes.splice import splice
from ort_ops.passes.weights import all_nodes

PRECISIONS = ("float32", "tf32", "bfloat16", "float16")
_MOVERS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")


def narrow(g: Builder, outputs: Sequence[Value], precision: str) -> None:
    """Run our operators in a half type as their `half` says. Every value that the graph had stays float32."""
    if precision not in ("bfloat16", "float16"):
        return
    half, live = dtypes.parse(precision), set(live_nodes(g.nodes, outputs)[0])
    born_half: dict[Value, Value] = {}  # for each float32 value that only widens a half one
    cast: dict[Value, Value] = {}

    def narrowed(value: Value) -> Value:
        source = origin(value)
        if source not in born_half and source not in cast:
            cast[source] = source.astype(half)
        twin = g.node("Identity", [born_half[source] if source in born_half else cast[source]]).output
        twin.shape = value.shape
        return twin

    def replace(node: Node) -> Sequence[Value] | None:
        policy, tied = _policy(node)
        floats = [value for index in tied if (value := node.optional(index)) is not None]
        if node not in live or not is_plain(node) or policy == "never" or floats[0].dtype != dtypes.FLOAT:
            return None
        if policy == "follows" and not any(origin(value) in born_half for value in floats):
            return None
        inputs = [narrowed(v) if v is not None and index in tied else v for index, v in enumerate(node.inputs)]
        twin = g.node(node.op_type, inputs, node.attributes, len(node.outputs), domain=node.domain, name=node.name)
        results = []
        for old, new in zip(node.outputs, twin.outputs, strict=True):
            new.shape = old.shape
            results.append(new.astype(old))
            if new.dtype == half:
                born_half[results[-1]] = new
        return results

    splice(g, replace)


def _policy(node: Node) -> tuple[str, list[int]]:
    """When the node is narrowed, and which of its inputs are then."""
    if (operator := OPERATORS.get((node.domain, node.op_type))) is not None:
        return operator.half, [index for index, port in enumerate(operator.inputs) if port.types == ("T",)]
    return "follows" if node.op_type in _MOVERS and not node.domain else "never", [0]


def allow_tf32(g: Builder) -> None:
    """Let our operators round float32 operands to TF32."""
    for node in all_nodes(g.nodes):
        operator = OPERATORS.get((node.domain, node.op_type))
        if operator is not None and "tf32" in operator.attributes:
            node.attributes = {**node.attributes, "tf32": ir.AttrInt64("tf32", 1)}
