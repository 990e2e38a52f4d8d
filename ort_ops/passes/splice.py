"""Replaces nodes and values in a builder that already holds a graph."""

from collections.abc import Callable, Sequence

from ort_ops.errors import ModelError
from ort_ops.graph.builder import Builder
from ort_ops.graph.value import Node, Value

RELEASED = "model/"


def release(g: Builder, name: str) -> None:
    """Free a name that the model uses inside, by putting a prefix before it."""
    value, moved = g.named.pop(name), RELEASED + name
    if name in g.inputs or value in g.initializers:
        raise ModelError(f"The model's input or weight {name!r} has a name that is needed for a new value. Rename it.")
    while moved in g.named:
        moved = RELEASED + moved
    value.name, g.named[moved] = moved, value


def take_over(old: Value, new: Value) -> None:
    """Make `old`, which nodes already read, an Identity of `new`."""
    node = old.builder.node("Identity", [new])
    node.outputs, old.producer = [old], node


def splice(g: Builder, replace: Callable[[Node], Sequence[Value] | None]) -> None:
    """Offer each node of the main graph to `replace`, which may add nodes and give stand-ins for its outputs."""
    # The builder reuses constants, so a new node may read one that stood further down.
    nodes, g.nodes = sorted(g.nodes, key=lambda node: node.op_type != "Constant"), []
    for node in nodes:
        if (results := replace(node)) is None:
            g.nodes.append(node)
        else:
            for old, new in zip(node.outputs, results, strict=False):
                take_over(old, new)
