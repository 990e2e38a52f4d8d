"""A step's `status`: the first thing found wrong, as [code, index, found, other], or zeros."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ort_ops.graph import dtypes
from ort_ops.graph.builder import Builder
from ort_ops.graph.operator import ValueCheck
from ort_ops.graph.registry import OPERATORS
from ort_ops.graph.value import Node, Value, origin
from ort_ops.ops.first_fault import FIRST_FAULT
from ort_ops.passes.fixed_values import is_repeatable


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
    status, seen, distinct = g.constant(np.zeros(4)), set(), []
    for code, check in enumerate(checks, 1):
        if (formula := _formula(check.bad)) not in seen:  # a repeated check can never be the first to fail
            seen.add(formula)
            distinct.append((code, check))
    for code, check in reversed(distinct):
        evidence = (each if each.dtype == dtypes.INT64 else each.astype(dtypes.DOUBLE) for each in check.vectors[1:])
        (status,) = FIRST_FAULT(status, check.bad, *evidence, code=code)
    return status


def _formula(value: Value | None, depth: int = 6) -> Hashable:
    """Equal for values that are computed alike from the same ones."""
    value = value if value is None else origin(value)
    if value is not None and value.known is not None and None not in (entries := value.known.ravel().tolist()):
        return value.dtype, value.known.shape, tuple(entries)
    node = None if value is None else value.producer
    if node is None or not depth or not node.inputs or not is_repeatable(node) or len(node.outputs) > 1:
        return value
    attributes = repr([(name, node.attribute(name)) for name in node.attributes])
    return node.domain, node.op_type, attributes, tuple(_formula(each, depth - 1) for each in node.inputs)


def explain(status: np.ndarray, messages: Sequence[str], weights: Sequence[str]) -> str | None:
    code, index = int(status[0]), int(status[1])
    if code == 0:
        return None
    weight = weights[index] if index < len(weights) else ""
    return messages[code - 1].format(index=index, found=status[2], other=status[3], weight=weight)
