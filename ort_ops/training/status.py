"""A step's `status`: the first thing found wrong, as [code, index, found, other], or zeros."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ort_ops.graph import dtypes, idioms
from ort_ops.graph.builder import Builder
from ort_ops.graph.operator import ValueCheck
from ort_ops.graph.registry import OPERATORS
from ort_ops.graph.value import Node, Value


def literal(text: object) -> str:
    """Text that is safe inside a message template."""
    return str(text).replace("{", "{{").replace("}", "}}")


def node_checks(nodes: Iterable[Node]) -> Iterator[ValueCheck]:
    """What CPU kernels raise, and CUDA kernels cannot."""
    for node in nodes:
        if (operator := OPERATORS.get((node.domain, node.op_type))) is not None:
            inputs, attributes = operator.arguments(node)
            for check in operator.value_checks(*inputs, **attributes):
                yield replace(check, message=literal(f"{node.op_type} '{node.name}': ") + check.message)
        elif node.op_type == "Gather" and not node.domain and node.input(0) in node.builder.initializers:
            shape, indices = node.input(0).shape, node.input(1)
            if shape and indices.known is None and isinstance(rows := shape[node.attribute("axis")], int):
                flat = indices.reshape(-1)
                place = literal(f"{node}: {indices.name or 'Indices'}")
                message = f"{place}[{{index}}] is {{found:.0f}}, but the table has only {rows} rows."
                yield ValueCheck(message, (flat < -rows) | (flat >= rows), flat)


def finite_check(message: str, vector: Value) -> ValueCheck:
    return ValueCheck(message, ~(abs(vector) < np.inf), vector)


def combine(g: Builder, checks: Sequence[ValueCheck]) -> Value:
    """The status. Its code counts the checks from 1."""

    def padded(vector: Value) -> Value:
        return g.Concat(vector.astype(dtypes.DOUBLE), np.zeros(1), axis=0)

    status = g.constant(np.zeros(4))
    for code, check in reversed(list(enumerate(checks, 1))):
        # The place after the last stands for "none". Infinity would not do: CUDA's ReduceMin never gives it.
        size = idioms.size_of(check.bad, 0)
        end = size.astype(dtypes.DOUBLE)
        places = g.Where(check.bad, idioms.arange(size).astype(dtypes.DOUBLE), end)
        first = g.ReduceMin(g.Concat(places, end, axis=0), keepdims=1)
        index = first.astype(dtypes.INT64)
        found = padded(check.found)[index]
        other = np.zeros(1) if check.other is None else padded(check.other)[index]
        status = g.Where(first < end, g.Concat(np.array([float(code)]), first, found, other, axis=0), status)
    return status


def explain(status: np.ndarray, messages: Sequence[str], weights: Sequence[str]) -> str | None:
    code, index = int(status[0]), int(status[1])
    if code == 0:
        return None
    weight = weights[index] if index < len(weights) else ""
    return messages[code - 1].format(index=index, found=status[2], other=status[3], weight=weight)
