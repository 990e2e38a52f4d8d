"""Exact sizes: polynomials in the sizes of a batch.

Each has a hint, its value for the batch at hand. A comparison answers by the hints and leaves a guard, and whatever
was concluded then holds for every batch that passes the guards.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, TypeGuard

from ort_ops.ir.symbol import Symbol

Terms = dict[tuple[int, ...], int]  # the coefficient of each product of atoms
_TYPICAL = 64


class Size(Symbol):
    """Equal polynomials are one object, so `==` asks for the same formula. `same` asks for the same value."""

    __array_ufunc__ = None
    __eq__, __hash__ = object.__eq__, object.__hash__
    algebra: Algebra
    terms: Terms
    hint: int
    typical: int

    def __init__(self, algebra: Algebra, terms: Terms) -> None:
        parts = (
            "*".join([str(scale)] * (scale != 1 or not atoms) + [f"n{a}" for a in atoms])
            for atoms, scale in terms.items()
        )
        typical = sum(scale * _TYPICAL ** len(atoms) for atoms, scale in terms.items() if atoms)
        super().__init__("+".join(parts))
        vars(self).update(algebra=algebra, terms=terms, hint=_value(terms, algebra.hints), typical=typical or 1)

    def __add__(self, other: Exact) -> Exact:
        if other == 0:
            return self
        terms = dict(self.terms)
        for atoms, scale in _terms(other).items():
            terms[atoms] = terms.get(atoms, 0) + scale
        return self.algebra.size(terms)

    def __mul__(self, other: Exact) -> Exact:
        if other == 1:
            return self
        if (found := self.algebra.products.get((self, other))) is None:
            terms: Terms = {}
            for atoms, scale in self.terms.items():
                for more, factor in _terms(other).items():
                    key = tuple(sorted(atoms + more))
                    terms[key] = terms.get(key, 0) + scale * factor
            found = self.algebra.products[self, other] = self.algebra.size(terms)
        return found

    __radd__, __rmul__ = __add__, __mul__

    def __pos__(self) -> Exact:
        return self

    def __neg__(self) -> Exact:
        return self * -1

    def __abs__(self) -> Exact:
        return self if self >= 0 else -self

    def __sub__(self, other: Exact) -> Exact:
        return self + -other

    def __rsub__(self, other: Exact) -> Exact:
        return -self + other

    def __floordiv__(self, other: Exact) -> Exact:
        return _floor_divide(self.algebra, self, other)

    def __rfloordiv__(self, other: Exact) -> Exact:
        return _floor_divide(self.algebra, other, self)

    def __mod__(self, other: Exact) -> Exact:
        return 0 if ratio(self, other) is not None else computed(operator.mod, self, other)

    def __rmod__(self, other: Exact) -> Exact:
        return 0 if other == 0 else computed(operator.mod, other, self)

    def __ge__(self, other: Exact) -> bool:
        return self.algebra.decide(operator.ge, self - other)

    def __le__(self, other: Exact) -> bool:
        return self.algebra.decide(operator.ge, other - self)

    def __lt__(self, other: Exact) -> bool:
        return not self >= other

    def __gt__(self, other: Exact) -> bool:
        return not self <= other


Exact = int | Size


@dataclass(frozen=True)
class _Atom:
    """What is no polynomial. Without a function, it is a size of the batch."""

    function: Callable[..., int] | None
    arguments: tuple[Exact, ...]


class Algebra:
    """The sizes of one graph, and the guards on them."""

    def __init__(self) -> None:
        self.hints: list[int] = []  # of the atoms
        self.products: dict[tuple[Size, Exact], Exact] = {}
        self.equalities: dict[Size, Exact] = {}  # what `same` has found an atom to be
        self._atoms: list[_Atom] = []
        self._sizes: dict[Hashable, Size] = {}
        self._by_key: dict[Hashable, Size] = {}
        self._guards: dict[tuple[Callable[[int, int], bool], Size], bool] = {}

    def size(self, terms: Terms) -> Exact:
        key = tuple(sorted(item for item in terms.items() if item[1]))
        if not key or not key[-1][0]:
            return key[0][1] if key else 0
        if key not in self._sizes:
            self._sizes[key] = Size(self, dict(key))
        return self._sizes[key]

    def variable(self, value: int) -> Size:
        """The next of the numbers that `evaluator` takes."""
        return self._add(_Atom(None, ()), value)

    def atom(self, key: Hashable, function: Callable[..., int], arguments: Sequence[Exact]) -> Exact:
        """What the function gives for the arguments' values. Equal keys stand for equal functions."""
        if (key := (key, *arguments)) not in self._by_key:
            self._by_key[key] = self._add(_Atom(function, tuple(arguments)), function(*map(hint, arguments)))
        return self.simplest(self._by_key[key])

    def simplest(self, size: Exact) -> Exact:
        while isinstance(size, Size) and size in self.equalities:
            size = self.equalities[size]
        return size

    def _add(self, atom: _Atom, value: int) -> Size:
        self._atoms.append(atom)
        self.hints.append(value)
        found = self.size({(len(self._atoms) - 1,): 1})
        assert isinstance(found, Size)
        return found

    def decide(self, relation: Callable[[int, int], bool], difference: Exact) -> bool:
        """Whether it stands in this relation to 0."""
        answer = relation(hint(difference), 0)
        if isinstance(difference, Size):
            self._guards[relation, difference] = answer
        return answer

    def note_zero(self, size: Size) -> None:
        """If that gives its latest atom in terms of the others, the next pass over the graph will do without it."""
        latest = max(atom for atoms in size.terms for atom in atoms)
        if [atoms for atoms in size.terms if latest in atoms] == [(latest,)] and size.terms[latest,] in (1, -1):
            atom = self._sizes[((latest,), 1),]
            self.equalities.setdefault(atom, atom - size * size.terms[latest,])

    def evaluator(self, variables: Sequence[int]) -> Callable[[Exact], int] | None:
        """Gives any size's value for another batch. None if that fails a guard."""
        values: list[int] = []
        given = iter(variables)

        def evaluate(size: Exact) -> int:
            return _value(size.terms, values) if isinstance(size, Size) else size

        try:
            for atom in self._atoms:
                values.append(next(given) if atom.function is None else atom.function(*map(evaluate, atom.arguments)))
        except (ArithmeticError, ValueError):
            return None
        holds = all(relation(evaluate(size), 0) == answer for (relation, size), answer in self._guards.items())
        return evaluate if holds else None


def _terms(size: Exact) -> Terms:
    return size.terms if isinstance(size, Size) else {(): int(size)}


def _value(terms: Terms, atoms: Sequence[int]) -> int:
    return sum(prod((atoms[atom] for atom in product), start=scale) for product, scale in terms.items())


def is_exact(size: object) -> TypeGuard[Exact]:
    return isinstance(size, int | Size)


def are_exact(sizes: Iterable[object] | None) -> bool:
    return sizes is not None and all(isinstance(size, int | Size) for size in sizes)


def hint(size: Exact) -> int:
    return size.hint if isinstance(size, Size) else size


def typical(size: Exact) -> int:
    """A guess for choices of speed. It ignores the hints, so that the bits do not depend on which batch came first."""
    return size.typical if isinstance(size, Size) else size


def computed(function: Callable[..., int], *arguments: Exact, key: Hashable = None) -> Exact:
    """Any function of sizes. It leaves no guard."""
    found = next((each for each in arguments if isinstance(each, Size)), None)
    return function(*arguments) if found is None else found.algebra.atom(key or function, function, arguments)


def same(a: Any, b: Any) -> bool:
    if a == b or not isinstance(difference := a - b, Size):
        return a == b
    if answer := difference.algebra.decide(operator.eq, difference):
        difference.algebra.note_zero(difference)
    return answer


def ratio(a: Exact, b: Exact) -> Exact | None:
    """a / b, if the formulas show that to be whole."""
    if a == b:
        return 1
    if not isinstance(a, Size):
        return 0 if a == 0 else a // b if isinstance(b, int) and b and a % b == 0 else None
    rest: Exact = a
    quotient: Exact = 0
    leading, divisor = max(_terms(b).items(), key=_by_degree)
    while rest != 0:
        atoms, scale = max(_terms(rest).items(), key=_by_degree)
        left = list(atoms)
        if not divisor or scale % divisor or any(left.count(atom) < leading.count(atom) for atom in leading):
            return None
        for atom in leading:
            left.remove(atom)
        term = a.algebra.size({tuple(left): scale // divisor})
        rest, quotient = rest - term * b, quotient + term
    return quotient


def _by_degree(term: tuple[tuple[int, ...], int]) -> tuple[int, tuple[int, ...]]:
    return len(term[0]), term[0][::-1]


def _floor_divide(algebra: Algebra, a: Exact, b: Exact) -> Exact:
    if (whole := ratio(a, b)) is not None:
        return whole
    if not isinstance(b, int) or b <= 0:
        return computed(operator.floordiv, a, b)
    # With the multiples taken out, equal sizes get equal formulas, as a block's output and its shortcut should.
    multiples = algebra.size({atoms: scale // b for atoms, scale in _terms(a).items() if not atoms or scale % b == 0})
    return multiples + computed(operator.floordiv, a - multiples * b, b)


def ceiling(a: Exact, b: Exact) -> Exact:
    return (a + b - 1) // b


def is_never_negative(size: Exact) -> bool:
    """Whether the formula shows it, if each atom is at least 1."""
    if not isinstance(size, Size):
        return size >= 0
    grows = all(scale > 0 for atoms, scale in size.terms.items() if atoms)
    return grows and sum(size.terms.values()) >= 0 and size >= 0


def larger(a: Any, b: Any) -> Any:
    """In a tie, the one that is likely to stay ahead."""
    first, second = (a, b) if (hint(a), typical(a - b)) >= (hint(b), 0) else (b, a)
    return first if first >= second else second


def smaller(a: Any, b: Any) -> Any:
    return -larger(-a, -b)
