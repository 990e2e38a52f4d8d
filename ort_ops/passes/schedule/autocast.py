"""Mixed precision: which nodes of a float32 graph work in a half type, or may round to TF32."""

from collections.abc import Collection, Sequence

import onnx_ir

from ort_ops.ir import Graph, Node, Value, all_nodes, dtypes, origin, rewrite
from ort_ops.ir.queries import is_plain

PRECISIONS = ("float32", "tf32", "bfloat16", "float16")


def autocast(g: Graph, precision: str, tables: Collection[Value] = ()) -> None:
    """Run nodes in a half type as the operator table says. Every value that the graph had stays float32.

    Lookups in `tables` read those in the half type too, so that a frozen one is needed in no other.
    """
    if precision not in ("bfloat16", "float16"):
        return
    half = dtypes.parse(precision)
    born_half: dict[Value, Value] = {}  # for each float32 value that only widens a half one
    cast: dict[Value, Value] = {}

    def as_half(value: Value) -> Value:
        source = origin(value)
        if source not in born_half and source not in cast:
            cast[source] = source.astype(half)
        twin = g.node("Identity", [born_half[source] if source in born_half else cast[source]]).output
        twin.shape = value.shape
        return twin

    def replace(node: Node) -> Sequence[Value] | None:
        policy, ports = node.traits.autocast, node.operator.inputs if node.operator else ()
        tied = [index for index, port in enumerate(ports) if port.types == ("T",)] or [0]
        floats = [value for index in tied if (value := node.optional(index)) is not None]
        is_table = node.is_a("Gather") and origin(floats[0]) in tables and floats[0].dtype != half
        if policy == "never" or not is_plain(node) or (floats[0].dtype != dtypes.FLOAT and not is_table):
            return None
        if node.is_a("Gather") and not node.input(1).rank:  # its gradient is a Pad, which lacks bfloat16
            return None
        if policy == "follows" and not is_table and not any(origin(value) in born_half for value in floats):
            return None
        inputs = [as_half(v) if v is not None and index in tied else v for index, v in enumerate(node.inputs)]
        twin = g.node(node.op_type, inputs, node.attributes, len(node.outputs), domain=node.domain, name=node.name)
        results = []
        for old, new in zip(node.outputs, twin.outputs, strict=True):
            new.shape = old.shape
            results.append(new.astype(old))
            if new.dtype == half:
                born_half[results[-1]] = new
        return results

    rewrite(g, replace)


def allow_tf32(g: Graph) -> None:
    """Let our operators round float32 operands to TF32."""
    for node in all_nodes(g.nodes):
        if node.operator is not None and "tf32" in node.operator.attributes:
            node.attributes = {**node.attributes, "tf32": onnx_ir.AttrInt64("tf32", 1)}
