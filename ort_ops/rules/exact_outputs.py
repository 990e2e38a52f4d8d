"""For rules that find the winning input by comparing it with the output.

ONNX Runtime's CPU provider computes float16 in float32, and drops the casts between some nodes but not others. One
reader then sees a value rounded and the next does not, so that a maximum may equal none of its inputs.
"""

from ort_ops.autodiff.engine import through_expansion
from ort_ops.ir import Node, Value, dtypes, idioms
from ort_ops.ir.table import Gradients, Rule


def _in_float32(node: Node) -> list[Value]:
    inputs = [idioms.widen(value) for value in node.inputs]
    return [node.builder.node(node.op_type, inputs, node.attributes, strict=False).output.astype(node.output)]


def with_exact_output(rule: Rule) -> Rule:
    """The rule, applied to a float32 twin of a node of a half type."""

    def exact(node: Node, dy: Value) -> Gradients:
        return through_expansion(_in_float32, node, dy) if node.output.dtype in dtypes.HALVES else rule(node, dy)

    return exact
