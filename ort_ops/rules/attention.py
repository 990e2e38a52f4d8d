"""The standard Attention operator: ONNX's function body, made safe for fully masked rows."""

from collections.abc import Sequence

import numpy as np

from ort_ops.autodiff import function_bodies
from ort_ops.ir import Node, Value, dtypes, expansion, idioms


def _zero_where_all_masked(node: Node) -> Sequence[Value]:
    """The body finds such rows with ReduceMax, which on CUDA never gives -inf."""
    if node.op_type != "Softmax":
        return node.outputs
    visible = (~node.input(0).equal(-np.inf)).astype(dtypes.FLOAT).sum(-1, keepdims=True)
    return [idioms.masked(node.output, visible > 0)]


@expansion("Attention")
def attention(node: Node) -> Sequence[Value | None]:
    return function_bodies.expand(node, _zero_where_all_masked)
