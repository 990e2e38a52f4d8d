"""What patterns ask about a graph. Every question looks through Identity, which only names or describes a value."""

from collections.abc import Iterator

import numpy as np

from ort_ops.ir import handled
from ort_ops.ir.dims import Symbol
from ort_ops.ir.table import RULES
from ort_ops.ir.value import Node, Value, content_reads, origin


def is_plain(node: Node) -> bool:
    """Whether a pattern may swallow the node, which would lose a user's gradient rule, or our refusal."""
    rule = RULES.get(node.key)
    is_ours = rule is None or getattr(rule, "__module__", "").startswith("ort_ops.")
    return is_ours and not node.aliased and not any(handled.unhandled(node))


def made_by(value: Value | None, *op_types: str, domain: str = "") -> Node | None:
    """The node whose first output this is, if it is of one of these types."""
    if value is None or (node := origin(value).producer) is None or node.output is not origin(value):
        return None
    return node if node.is_a(*op_types, domain=domain) and is_plain(node) else None


_FOLDED = {"Sqrt": np.sqrt, "Reciprocal": np.reciprocal, "Mul": np.multiply, "Div": np.divide, "Pow": np.power}


def number(value: Value | None) -> float | None:
    """The one entry of a constant, of whatever rank. A weight is no constant."""
    if value is None:
        return None
    if (known := origin(value).known) is not None:
        return float(known.item()) if known.size == 1 and not isinstance(known.item(), Symbol | None) else None
    if value.dtype is None or not value.dtype.is_floating_point():
        return None
    if node := made_by(value, "Cast", "CastLike", "Reshape", "Squeeze", "Unsqueeze"):
        found = number(node.input(0))
    elif (node := made_by(value, *_FOLDED)) and None not in (operands := _numbers(node)):
        with np.errstate(all="ignore"):
            found = _FOLDED[node.op_type](*operands)
    else:
        return None
    with np.errstate(all="ignore"):
        return None if found is None else float(np.array(found).astype(value.dtype.numpy()))


def _numbers(node: Node) -> list[float | None]:
    small = all(each is not None and each.shape is not None and set(each.shape) <= {1} for each in node.inputs)
    return [number(each) for each in node.inputs] if small else [None]


def _needs(value: Value) -> Iterator[Node | None]:
    """None stands for a root."""
    pending = [value]
    while pending:
        if (value := pending.pop()) in value.builder.roots:
            yield None
        for node in value.uses:
            if node.is_a("Identity"):
                pending.append(node.output)
            else:
                yield from [node] * content_reads(node).count(value)


def readers(value: Value) -> list[Node]:
    """The nodes that read the value's contents, once for each time they do."""
    return [node for node in _needs(origin(value)) if node is not None]


def only_reader(value: Value) -> Node | None:
    """The one node that needs the value's contents, if nothing else does."""
    needs = list(_needs(origin(value)))
    return needs[0] if len(needs) == 1 else None
