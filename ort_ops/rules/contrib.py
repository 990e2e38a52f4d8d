"""What the rules for ONNX Runtime's own operators share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ort_ops.errors import GradientError
from ort_ops.ir import Node, Value, contents, dims, dtypes, idioms, schemas
from ort_ops.ir.handled import declare, unhandled
from ort_ops.ir.table import MICROSOFT, Expansion, expansion


def contrib_expansion(
    op_type: str, inputs: str, outputs: str, attributes: str = "", **only_at: Any
) -> Callable[[Expansion], Expansion]:
    """Register an expansion in com.microsoft, with the declaration that the engine holds its nodes to."""

    def decorate(function: Expansion) -> Expansion:
        declare(op_type, MICROSOFT, inputs, outputs, attributes, **only_at)

        @expansion(op_type, MICROSOFT)
        def expand(node: Node) -> Sequence[Value | None]:
            # Of other nodes the builder still asks the shapes, and a shared buffer changes all but the first.
            return function(node)[: 1 if any(unhandled(node)) else None]

        return function

    return decorate


def refused_where(node: Node, wrong: Value, x: Value, fault: str) -> Value:
    """`x`, unless the sizes are `wrong`. That is an error now if they are known, and else when the gradient runs."""
    if (known := contents.integers(wrong)) == [True]:
        raise GradientError(fault)
    if known == [False]:
        return x
    # Unlike the Gather of `idioms.require`, a Reshape fails on CUDA too, where `wrong` may have been computed.
    g = x.builder
    zero = g.op("Reshape", np.zeros(1, np.float32), g.vector(idioms.count(wrong) + 1), name=f"{node}: {fault}")
    checked = g.Reshape(x, idioms.shape_of(x) + zero.astype(dtypes.INT64), allowzero=1)
    checked.shape = x.shape
    return checked


def probe(node: Node, first: np.ndarray, *others: np.ndarray, **attributes: Any) -> Value:
    """The first entry that the node's own kernel gives for these float32 operands. It tells differing kernels apart."""
    g = node.builder
    # Reading the node's output keeps this from being folded into a constant, which the CPU's kernel would do.
    zero = (node.output.reshape(-1)[:1].astype(dtypes.FLOAT) > np.inf).astype(dtypes.FLOAT).sum()
    # The builder would infer this node's shape by expanding it, and so probe again.
    converted = {name: schemas.attribute(name, value, None) for name, value in attributes.items()}
    result = Value(g, dtypes.FLOAT, dims.unknown(first.ndim))
    g.append(Node(g, node.op_type, node.domain, [zero + first, *map(g.constant, others)], converted, outputs=[result]))
    return result.reshape(-1)[0]
