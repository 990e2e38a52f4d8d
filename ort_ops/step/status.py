"""A step's `status`: the first thing found wrong, as [code, index, found, other], or zeros."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ort_ops.ir import Graph, Node, Value, ValueCheck, dtypes, origin
from ort_ops.ops.first_fault import FIRST_FAULT


def literal(text: object) -> str:
    """Text that is safe inside a message template."""
    return str(text).replace("{", "{{").replace("}", "}}")


def node_checks(nodes: Iterable[Node]) -> Iterator[ValueCheck]:
    """What CPU kernels raise, and CUDA kernels cannot."""
    for node in nodes:
        if (operator := node.operator) is not None:
            inputs, attributes = operator.arguments(node)
            for check in operator.value_checks(*inputs, **attributes):
                yield replace(check, message=literal(f"{node.op_type} '{node.name}': ") + check.message)
        elif node.is_a("Gather") and node.input(0) in node.builder.initializers:
            shape, indices = node.input(0).shape, node.input(1)
            if shape and indices.known is None and isinstance(rows := shape[node.attribute("axis")], int):
                flat = indices.reshape(-1)
                place = literal(f"{node}: {indices.name or 'Indices'}")
                message = f"{place}[{{index}}] is {{found:.0f}}, but the table has only {rows} rows."
                yield ValueCheck(message, (flat < -rows) | (flat >= rows), flat)


def finite_check(message: str, vector: Value) -> ValueCheck:
    return ValueCheck(message, ~(abs(vector) < np.inf), vector)


def combine(g: Graph, checks: Sequence[ValueCheck], earlier: tuple[int, Value] | None = None) -> Value:
    """The status. Its code counts the checks from 1. `earlier` is the status of so many of the first."""
    status, seen, distinct = g.constant(np.zeros(4)), set(), []
    for code, check in list(enumerate(checks, 1))[earlier[0] if earlier else 0 :]:
        if origin(check.bad) not in seen:  # a repeated check can never be the first to fail
            seen.add(origin(check.bad))
            distinct.append((code, check))
    for code, check in reversed(distinct):
        evidence = (each if each.dtype == dtypes.INT64 else each.astype(dtypes.DOUBLE) for each in check.vectors[1:])
        (status,) = FIRST_FAULT(status, check.bad, *evidence, code=code)
    return status if earlier is None else g.Where(earlier[1][:1] > 0, earlier[1], status)


def explain(status: np.ndarray, messages: Sequence[str], weights: Sequence[str]) -> str | None:
    code, index = int(status[0]), int(status[1])
    if code == 0:
        return None
    weight = weights[index] if index < len(weights) else ""
    return messages[code - 1].format(index=index, found=status[2], other=status[3], weight=weight)
