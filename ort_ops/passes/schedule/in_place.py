"""Fits a step's updates to our kernels: many tensors in one node, written over their old values."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from ort_ops.ir.value import Node, Value, content_reads, origin
from ort_ops.passes.schedule.shape_sources import read_for_content


def _may_share_memory(node: Node) -> bool:
    holds_tensors = any(value is not None and value.container is not None for value in (*node.inputs, *node.outputs))
    return node.traits.aliases or holds_tensors  # If, Loop and Scan copy what their bodies give


def overwritable(nodes: Sequence[Node], pairs: Mapping[str, tuple[Value, Value]], outputs: Sequence[Value]) -> set[str]:
    """Of these pairs of an input and its next value, those that may be one buffer.

    ONNX Runtime orders nodes by their data alone, so the update must depend on every other reader of that memory.
    """
    readers: dict[Value | None, list[Node]] = defaultdict(list)
    for node in nodes:
        for value in content_reads(node):
            readers[value].append(node)
    returned = set(outputs)

    @cache
    def finished_before(value: Value) -> set[Value | None]:
        return read_for_content(nodes, [value])

    def is_safe(before: Value, after: Value) -> bool:
        update = after.producer
        operator = None if update is None else update.operator
        if update is None or operator is None or (slot := update.outputs.index(after)) >= operator.in_place:
            return False
        if update.inputs[slot] is not before:
            return False
        finished = finished_before(origin(update.input(len(update.inputs) - 1)))
        others = list(readers[before])
        others.remove(update)
        while others:
            node = others.pop()
            if finished.isdisjoint(node.outputs):
                return False
            for view in node.outputs if _may_share_memory(node) else ():
                if view in returned:
                    return False
                others += readers[view]
        return True

    return {name for name, (before, after) in pairs.items() if is_safe(before, after)}


def read_across_updates(nodes: Sequence[Node]) -> set[Value]:
    """What is computed before the updates may start, and also read by something that they do not wait for."""
    gates = {node.input(len(node.inputs) - 1) for node in nodes if node.operator and node.operator.in_place}
    early = set.intersection(*(read_for_content(nodes, [gate]) for gate in gates)) if gates else set()
    late = (node for node in nodes if early.isdisjoint(node.outputs))
    return {value for node in late for value in node.reads if value is not None and value in early}


def merge_repeats(nodes: Sequence[Node]) -> list[Node]:
    """Join each run of independent nodes of an operator that repeats. Only our kernels can run the result."""
    merged: list[Node] = []
    made: set[Value | None] = set()  # by the last node, if more may join it
    for node in nodes:
        operator = node.operator
        if operator is None or not operator.repeats:
            merged.append(node)
            made = set()
            continue
        last = merged[-1] if made else node
        is_alike = last.op_type == node.op_type and last.input(0).dtype == node.input(0).dtype
        if (
            made
            and is_alike
            and operator.arguments(last)[1] == operator.arguments(node)[1]
            and made.isdisjoint(node.inputs)
        ):
            last.inputs += node.inputs
            last.outputs += node.outputs
        else:
            merged.append(replace(node, inputs=list(node.inputs), outputs=list(node.outputs)))
            made = set()
        made.update(node.outputs)
    return merged
