"""The registries of our operators, of gradient rules, and of other operators' expansions."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ort_ops.graph.operator import Operator
from ort_ops.graph.value import Node, Value

# One entry per input: its gradient, None for zero, or a function that builds the gradient if wanted.
Gradients = Sequence[Value | Callable[[], Value | None] | None]
Rule = Callable[..., Gradients]
Expansion = Callable[[Node], Sequence[Value | None]]
Key = tuple[str, str]  # domain, operator type

OPERATORS: dict[Key, Operator] = {}
RULES: dict[Key, Rule] = {}
EXPANSIONS: dict[Key, Expansion] = {}

_R = TypeVar("_R", bound=Rule)
_E = TypeVar("_E", bound=Expansion)


def register(operator: Operator) -> Operator:
    OPERATORS[operator.domain, operator.name] = operator
    return operator


def rule(op_type: str, domain: str = "") -> Callable[[_R], _R]:
    """Register the decorated function as an operator's gradient, in place of any earlier rule.

    It is called as `function(node, dy, ...)`, with the gradient of each of the node's outputs (None
    where that is zero), and returns one gradient for each input (None for zero).
    """

    def decorate(function: _R) -> _R:
        RULES["" if domain == "ai.onnx" else domain, op_type] = function
        return function

    return decorate


def expansion(op_type: str, domain: str = "") -> Callable[[_E], _E]:
    """Register a function that spells an operator out in others. Its gradient is then theirs."""

    def decorate(function: _E) -> _E:
        EXPANSIONS[domain, op_type] = function
        return function

    return decorate
