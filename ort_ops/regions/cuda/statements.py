"""Writes terms as C++. Nothing but numbers and these tables' words reaches the text."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ort_ops.ir import sizes
from ort_ops.ir.dtypes import BOOL, DOUBLE, FLOAT, INT64, DataType
from ort_ops.ir.sizes import Exact, Size
from ort_ops.regions.cuda.threads import Threads, is_whole_vector
from ort_ops.regions.indices import Index, Loop, Quotient, Variable
from ort_ops.regions.terms import Buffer, Term

TYPES = {
    FLOAT: "float",
    DOUBLE: "double",
    INT64: "Long",
    BOOL: "bool",
    DataType.FLOAT16: "Half",
    DataType.BFLOAT16: "BFloat",
    DataType.INT32: "int",
    DataType.INT8: "signed char",
    DataType.UINT8: "unsigned char",
}
_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<", "less_equal": "<=", "equal": "=="}
_FORMATS = {
    **{name: f"{{}} {sign} {{}}" for name, sign in (_INFIX | {"and": "&", "or": "|"}).items()},
    **{name: f"{name}({{}})" for name in "cos erf floor log rint sigmoid sin sqrt tanh".split()},
    **{name: f"{name}({{}}, {{}})" for name in ("maximum", "minimum", "normal_distribution")},
    "absolute": "{0} < 0 ? -{0} : {0} + 0",
    "convert": "{}",
    "exp": "quick_exp({})",
    "mod": "floor_mod({}, {})",
    "negative": "-{}",
    "not": "!{}",
    "power": "pow({}, {})",
    "where": "{} ? {} : {}",
}


def literal(number: Any, dtype: DataType) -> str:
    array = np.asarray(number, dtype.numpy())
    if dtype == FLOAT:
        return f"__uint_as_float({int(array.view(np.uint32)):#x}u)"
    if dtype == BOOL:
        return "true" if array else "false"
    bits = f"Long({int(array.view(np.uint64)):#x}ull)"
    return f"__longlong_as_double({bits})" if dtype == DOUBLE else bits


def _shift(divisor: int) -> int:
    return (divisor - 1).bit_length()


def _multiplier(divisor: int) -> int:
    return ((1 << _shift(divisor)) - divisor << 32) // max(divisor, 1) + 1  # 0 comes with a launch that is not chosen


class Statements:
    """A kernel's body as it grows. Where threads take vectors, a term that changes within one is an array."""

    def __init__(self, buffers: Sequence[Buffer], inner: Loop | None, threads: Threads, is_huge: bool) -> None:
        self.lines: list[str] = []
        self.arguments: dict[Size, str] = {}
        self.names: ChainMap[Term | Variable, str] = ChainMap()
        self._buffers = {buffer: f"b{number}" for number, buffer in enumerate(buffers)}
        self._inner, self._threads, self._is_huge = inner if threads.vector > 1 else None, threads, is_huge
        self._is_array: dict[Term, bool] = {}
        self._count = 0

    def add(self, *lines: str) -> None:
        self.lines += lines

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.add(f"{head} {{")
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents
        self.add("}")

    def fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def size(self, size: Exact) -> str:
        return self.arguments.setdefault(size, f"n{len(self.arguments)}") if isinstance(size, Size) else f"I({size})"

    def divided(self, dividend: str, divisor: Exact) -> str:
        """For a dividend that is not negative."""
        if isinstance(divisor, int) or self._is_huge:
            return dividend if divisor == 1 else f"I(U({dividend}) / U({self.size(divisor)}))"
        multiplier, shift = (self.size(sizes.computed(each, divisor)) for each in (_multiplier, _shift))
        return f"quick_divide({dividend}, {multiplier}, {shift})"

    def count_through(self, loops: Sequence[Loop], turn: str) -> None:
        """Name the loops' variables, given the turn that they are in. The innermost counts in vectors."""
        for loop in reversed(loops):
            unit = self._threads.vector if loop is self._inner else 1
            name = self.names[loop] = self.fresh("i")
            if loop is loops[0]:
                return self.add(f"const I {name} = {turn} * {unit};")
            extent, rest = loop.extent // unit, self.fresh("q")
            self.add(f"const I {rest} = {self.divided(turn, extent)};")
            self.add(f"const I {name} = ({turn} - {rest} * {self.size(extent)}) * {unit};")
            turn = rest

    def index(self, index: Index) -> str:
        """For a vector's first element. Unsigned, since the terms may overflow where their sum does not."""
        parts = [f"U({self._variable(v)})" + f" * {self.size(step)}" * (step != 1) for v, step in index.steps.items()]
        return f"I({' + '.join([*parts, self.size(index.constant)])})"

    def is_array(self, term: Term) -> bool:
        if term not in self._is_array:
            own = term.op != "branch" and term.index is not None and self._inner in term.index.steps
            is_folded = term.op == "reduce" and self._inner is not None and self._inner.is_reduced
            follows = self._inner is not None if term.op == "reduce" else any(map(self.is_array, term.operands))
            self._is_array[term] = own or (follows and not is_folded)
        return self._is_array[term]

    def element(self, term: Term) -> str:
        """The term's value, inside EACH if it is an array."""
        if term.op == "constant":
            return literal(term.data, term.dtype)
        if term not in self.names:
            self.names[term] = self._define(term)
        return self.names[term] + "[j]" * self.is_array(term)

    def write(self, buffer: Buffer, offset: Index, term: Term, condition: str, shift: str = "") -> None:
        if term.op == "round_to" and term.data == buffer.dtype:
            term = term.operands[0]
        value, start = self.element(term), f"{self._buffers[buffer]} + {self.index(offset)}{shift}"
        if self._inner is None or self._inner not in offset.steps:
            return self.add(f"if ({condition}) put(*({start}), {value});")
        if not is_whole_vector(offset, self._inner, self._threads):
            return self.add(
                f"if ({condition}) EACH put(({start})[j * {self.size(offset.step(self._inner))}], {value});"
            )
        name = self.fresh("v")
        self.add(
            f"{TYPES[term.dtype]} {name}[kVector]; EACH {name}[j] = {value};",
            f"if ({condition}) store({name}, {start});",
        )

    def _variable(self, variable: Variable) -> str:
        if variable not in self.names:
            assert not isinstance(variable, Loop)
            if isinstance(variable, Quotient):
                text = self._rounded_down(variable)
            else:
                given, size = self.element(variable.load), self.size(variable.size)
                text = f"{given} >= {size} || {given} < -{size} ? -1 : {given} < 0 ? {given} + {size} : {given}"
            self.names[variable] = self.fresh("q")
            self.add(f"const I {self.names[variable]} = {text};")
        return self.names[variable]

    def _rounded_down(self, quotient: Quotient) -> str:
        dividend = self.index(quotient.dividend)
        if quotient.dividend.is_never_negative():
            return self.divided(dividend, quotient.divisor)
        self.add(f"const I {(sign := self.fresh('q'))} = -I({dividend} < 0);")
        return f"{sign} ^ {self.divided(f'{sign} ^ {dividend}', quotient.divisor)}"

    def _define(self, term: Term) -> str:
        name, is_array = self.fresh("t"), self.is_array(term)
        declaration, target = (
            f"{TYPES[term.dtype]} {name}{'[kVector]' * is_array};",
            f"EACH {name}[j]" if is_array else name,
        )
        if term.index is None:
            form = f"round_to<{TYPES[term.data]}>({{}})" if term.op == "round_to" else _FORMATS[term.op]
            self.add(f"{declaration} {target} = {form.format(*map(self.element, term.operands))};")
            return name
        first = self.index(term.index)
        if term.op == "branch":
            self.add(declaration)
            for head, operand in zip((f"if ({first} >= 0)", "else"), term.operands, strict=True):
                with self.block(head):
                    self.add(f"{target} = {self.element(operand)};")
        elif term.op == "load" and is_array and self._inner and is_whole_vector(term.index, self._inner, self._threads):
            self.add(f"{declaration} load({name}, {self._buffers[term.data]} + {first});")
        else:
            at = f"{first} + j * {self.size(term.index.step(self._inner))}" if is_array and self._inner else first
            self.add(
                f"{declaration} {target} = {f'widen({self._buffers[term.data]}[{at}])' if term.op == 'load' else at};"
            )
        return name
