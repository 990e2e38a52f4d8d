"""A formula describes a piece of graph: `x * op.Sigmoid(x)` matches those two nodes in either order, and binds x."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

from ort_ops.ir.operator import INTERNAL_DOMAIN
from ort_ops.ir.queries import made_by, number
from ort_ops.ir.table import MICROSOFT, Key
from ort_ops.ir.value import Value, origin

Bindings = dict[str, Any]


def _arithmetic(op_type: str, is_reflected: bool = False) -> Callable[[Formula, Formula | float], Formula]:
    return lambda self, other: op[op_type](*((other, self) if is_reflected else (self, other)))


@dataclass(frozen=True)
class Formula:
    # Each way in which a value fits, as the bindings so far with this formula's added.
    match: Callable[[Any, Bindings], Iterator[Bindings]]
    keys: frozenset[Key] = frozenset()  # the operators that it can end in

    __add__, __sub__, __mul__, __pow__ = map(_arithmetic, ("Add", "Sub", "Mul", "Pow"))
    __truediv__, __rtruediv__ = _arithmetic("Div"), _arithmetic("Div", is_reflected=True)

    def __or__(self, other: Formula) -> Formula:
        def match(value: Any, bound: Bindings) -> Iterator[Bindings]:
            yield from self.match(value, bound)
            yield from other.match(value, bound)

        return Formula(match, self.keys | other.keys)

    def named(self, name: str) -> Formula:
        """Also binds the node that it ends in."""
        return Formula(lambda value, bound: self.match(value, {**bound, name: origin(value).producer}), self.keys)

    def where(self, test: Callable[[Any], object]) -> Formula:
        """Only if the node that it ends in passes the test."""
        return Formula(
            lambda value, b: (each for each in self.match(value, b) if test(origin(value).producer)), self.keys
        )

    def find(self, value: Value) -> Bindings | None:
        return next(self.match(value, {}), None)


ANY = Formula(lambda value, bound: iter([bound]))


def variable(name: str) -> Formula:
    """Anything, but the same each time that the name occurs."""

    def match(found: Any, bound: Bindings) -> Iterator[Bindings]:
        if name not in bound:
            yield {**bound, name: found}
        elif origin(found) is origin(bound[name]) if isinstance(found, Value) else found == bound[name]:
            yield bound

    return Formula(match)


def formula(function: Callable[..., Formula]) -> Formula:
    """What the function gives for a variable of each of its parameters' names."""
    return function(*map(variable, signature(function).parameters))


def behind(step: Callable[[Value], Any], inner: Formula) -> Formula:
    """Matches what `step` makes of the value, unless that is None. `behind(number, x)` binds x to a constant."""
    return Formula(lambda value, bound: iter(()) if (found := step(value)) is None else inner.match(found, bound))


def _match_all(operands: Sequence[Formula | float], values: Sequence[Any], bound: Bindings) -> Iterator[Bindings]:
    if not operands:
        yield bound
    elif values and values[0] is not None:
        first = operands[0]
        for each in (
            first.match(values[0], bound) if isinstance(first, Formula) else [bound] * (number(values[0]) == first)
        ):
            yield from _match_all(operands[1:], values[1:], each)


@dataclass(frozen=True)
class _Operators:
    """`op.Gemm(a, transA=0)` is such a node, whatever its further inputs; `op["Cast", "CastLike"](x)` is either."""

    domain: str

    def __getattr__(self, op_type: str) -> Callable[..., Formula]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return self[op_type]

    def __getitem__(self, op_types: str | tuple[str, ...]) -> Callable[..., Formula]:
        return partial(self._node, (op_types,) if isinstance(op_types, str) else op_types)

    def _node(self, op_types: tuple[str, ...], *operands: Formula | float, **attributes: Any) -> Formula:
        def match(value: Value, bound: Bindings) -> Iterator[Bindings]:
            node = made_by(value, *op_types, domain=self.domain)
            if node is not None and all(node.attribute(name) == wanted for name, wanted in attributes.items()):
                yield from _match_all(operands, node.inputs, bound)
                if operands and node.traits.commutes:
                    yield from _match_all(operands, node.inputs[::-1], bound)

        return Formula(match, frozenset((self.domain, op_type) for op_type in op_types))


op, ours, microsoft = _Operators(""), _Operators(INTERNAL_DOMAIN), _Operators(MICROSOFT)
