"""Gradients of ONNX sequences.

The gradient of a sequence is one vector: its elements' gradients, flattened and joined. Gradients
then add, and pass through control flow, like any tensor. That of an optional is its content's.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ort_ops.ir import Value, idioms


def is_sequence(value: Value) -> bool:
    return value.container is not None and value.container.HasField("sequence_type")


def repeat(count: Value, body: Callable[..., Sequence[Any]], carried: Sequence[Any], stacked: int = 0) -> list[Value]:
    """A counted Loop. `body(index, *carried)` gives the next carried values, then `stacked` more."""
    attributes = {"body": lambda index, going, *state: [going, *body(index, *state)]}
    return count.builder.node("Loop", [count, True, *carried], attributes, len(carried) + stacked).outputs


def each(sequence: Value, measure: Callable[[Value], Value]) -> Value:
    """A vector with one number for each element."""
    g = sequence.builder
    return repeat(g.SequenceLength(sequence), lambda index: [measure(g.SequenceAt(sequence, index))], [], 1)[0]


def sizes(sequence: Value) -> Value:
    return each(sequence, sequence.builder.Size)


def _filled(value: Value, number: int) -> Value:
    if is_sequence(value):
        return idioms.full(value.builder.vector(sizes(value).sum()), number, value)
    if value.container is not None:
        g = value.builder
        branches = {
            "then_branch": lambda: [_filled(g.OptionalGetElement(value), number)],
            "else_branch": lambda: [g.operand([], like=value)],
        }
        return g.node("If", [g.OptionalHasElement(value)], branches).output
    return idioms.full(idioms.shape_of(value), number, value)


def zero_gradient(value: Value) -> Value:
    return _filled(value, 0)


def unit_gradient(value: Value) -> Value:
    return _filled(value, 1)


def flatten(sequence: Value) -> Value:
    g = sequence.builder

    def append(index: Value, parts: Value) -> list[Value]:
        return [g.SequenceInsert(parts, g.SequenceAt(sequence, index).reshape(-1))]

    start = g.SequenceConstruct(g.operand([], like=sequence))
    flat = g.ConcatFromSequence(repeat(g.SequenceLength(sequence), append, [start])[0], axis=0)
    return flat.reshape(-1)


def unflatten(flat: Value, like: Value) -> Value:
    g = flat.builder

    def append(index: Value, start: Value, parts: Value) -> list[Value]:
        element = g.SequenceAt(like, index)
        end = start + g.Size(element)
        return [end, g.SequenceInsert(parts, idioms.reshape_like(flat[start:end], element))]

    return repeat(g.SequenceLength(like), append, [0, g.SequenceEmpty(dtype=like.dtype)])[1]
