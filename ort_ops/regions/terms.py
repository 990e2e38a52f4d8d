"""What a loop computes for one element."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_ops.ir import Value, dtypes
from ort_ops.ir.dtypes import BOOL, DOUBLE, FLOAT, INT64, DataType
from ort_ops.ir.sizes import Exact
from ort_ops.regions.indices import Index, Lookup, Loop, Quotient, Variable, weighted

# The types that a kernel can read and write, and the type that each computes in.
COMPUTED_IN = {
    **dict.fromkeys((FLOAT, *dtypes.HALVES), FLOAT),
    **dict.fromkeys((INT64, DataType.INT32, DataType.INT8, DataType.UINT8), INT64),
    DOUBLE: DOUBLE,
    BOOL: BOOL,
}
COMPARISONS = ("less", "less_equal", "equal")
_FOLDED: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*COMPARISONS, "add", "subtract", "multiply", "negative", "sqrt")},
    "divide": lambda a, b: a / b if a.dtype.kind == "f" else np.sign(a) * (abs(a) // b),
    "not": operator.invert,
}


@dataclass(eq=False)
class Buffer:
    """A block of memory. It has a value if the graph does, or once a node that is no region needs one."""

    dtype: DataType
    size: Exact
    value: Value | None = None


@dataclass(eq=False, slots=True)
class Term:
    """A function of its operands, named as in NumPy, or one of these:

    `constant` is the number `data`, and `position` the value of `index`. `load` reads the buffer `data` at `index`.
    `branch` is its first operand where `index` is not negative, and else its second; the other may not be evaluated.
    `convert` changes the type, and `round_to` keeps it but rounds to the narrower `data`.
    `reduce` folds its operand over the reduced loops, with the function `data`.
    """

    op: str
    dtype: DataType
    operands: tuple[Term, ...] = ()
    data: Any = None
    index: Index | None = None

    def indices(self) -> Iterator[Index]:
        return (term.index for term in walk([self]) if term.index is not None)

    def like(self, number: Any) -> Term:
        return number if isinstance(number, Term) else constant(number, self.dtype)

    def __add__(self, other: Any) -> Term:
        return apply("add", self, other)

    def __sub__(self, other: Any) -> Term:
        return apply("subtract", self, other)

    def __rsub__(self, other: Any) -> Term:
        return apply("subtract", other, self)

    def __mul__(self, other: Any) -> Term:
        return apply("multiply", self, other)

    def __truediv__(self, other: Any) -> Term:
        return apply("divide", self, other)

    def __rtruediv__(self, other: Any) -> Term:
        return apply("divide", other, self)

    def __neg__(self) -> Term:
        return apply("negative", self)

    def __lt__(self, other: Any) -> Term:
        return apply("less", self, other)

    def __le__(self, other: Any) -> Term:
        return apply("less_equal", self, other)

    def __gt__(self, other: Any) -> Term:
        return apply("less", other, self)

    def __invert__(self) -> Term:
        return apply("not", self)


def constant(number: Any, dtype: DataType) -> Term:
    with np.errstate(all="ignore"):
        return Term("constant", dtype, data=np.asarray(number).astype(dtype.numpy())[()])


def position(index: Index) -> Term:
    is_number = not index.steps and isinstance(index.constant, int)
    return constant(index.constant, INT64) if is_number else Term("position", INT64, index=index)


def load(buffer: Buffer, index: Index) -> Term:
    return Term("load", COMPUTED_IN[buffer.dtype], data=buffer, index=index)


def apply(op: str, *given: Any) -> Term:
    like = next(each for each in given if isinstance(each, Term))
    operands, dtype = tuple(map(like.like, given)), BOOL if op in COMPARISONS else like.dtype
    if op in _FOLDED and all(each.op == "constant" for each in operands):
        with np.errstate(all="ignore"):
            return constant(_FOLDED[op](*(each.data for each in operands)), dtype)
    if op in ("multiply", "divide") and operands[1].op == "constant" and operands[1].data == 1:
        return operands[0]
    return Term(op, dtype, operands)


def where(condition: Term, a: Any, b: Any) -> Term:
    like = a if isinstance(a, Term) else b
    a, b = like.like(a), like.like(b)
    return (a if condition.data else b) if condition.op == "constant" else Term("where", like.dtype, (condition, a, b))


def branch(index: Index, inside: Callable[[], Term], outside: Callable[[], Term]) -> Term:
    if index.is_never_negative():
        return inside()
    if index.is_below(0):
        return outside()
    operands = inside(), outside()
    return Term("branch", operands[0].dtype, operands, index=index)


def cast(term: Term, dtype: DataType) -> Term:
    """The term as a tensor of this type would hold it."""
    wide = COMPUTED_IN[dtype]
    if term.op == "constant":
        with np.errstate(all="ignore"):
            return constant(np.asarray(term.data).astype(dtype.numpy()), wide)
    if term.dtype != wide:
        term = ~apply("equal", term, 0) if wide == BOOL else Term("convert", wide, (term,))
    held = term.data.dtype if term.op == "load" else term.data if term.op == "round_to" else wide
    return term if dtype in (wide, held) else Term("round_to", wide, (term,), dtype)


def walk(terms: Iterable[Term]) -> list[Term]:
    """Each term once, after those that it reads."""
    seen: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in seen:
            for operand in term.operands:
                visit(operand)
            for variable in () if term.index is None else term.index.variables():
                if isinstance(variable, Lookup):
                    visit(variable.load)
            seen[term] = None

    for term in terms:
        visit(term)
    return list(seen)


class Substitution:
    """Puts indices in place of loops. What is then equal becomes one term, also from one mapping to the next."""

    def __init__(self, loops: Mapping[Loop, Index], written: Mapping[Buffer, Term] | None = None) -> None:
        self._written = {} if written is None else written  # loads of these need no memory
        self._distinct: dict[tuple, Term] = {}
        self.use(loops)

    def use(self, loops: Mapping[Loop, Index]) -> None:
        self._variables: dict[Any, Index] = dict(loops)
        self._terms: dict[Term, Term] = {}

    def index(self, index: Index) -> Index:
        return weighted(((self._variable(variable), step) for variable, step in index.steps.items()), index.constant)

    def term(self, term: Term) -> Term:
        if term not in self._terms:
            self._terms[term] = self._shared(self._rebuilt(term))
        return self._terms[term]

    def _variable(self, variable: Variable) -> Index:
        if variable not in self._variables:
            if isinstance(variable, Quotient):
                self._variables[variable] = self.index(variable.dividend) // variable.divisor
            elif isinstance(variable, Lookup):
                self._variables[variable] = Index.of(Lookup(self.term(variable.load), variable.size))
            else:
                return Index.of(variable)
        return self._variables[variable]

    def _rebuilt(self, term: Term) -> Term:
        if term.op == "load" and term.data in self._written:
            return cast(self._written[term.data], term.data.dtype)
        index = None if term.index is None else self.index(term.index)
        if index is not None and term.op == "branch":
            return branch(index, lambda: self.term(term.operands[0]), lambda: self.term(term.operands[1]))
        return Term(term.op, term.dtype, tuple(map(self.term, term.operands)), term.data, index)

    def _shared(self, term: Term) -> Term:
        data = term.data.tobytes() if term.op == "constant" else term.data
        return self._distinct.setdefault((term.op, term.dtype, term.operands, data, term.index), term)
