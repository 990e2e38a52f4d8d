"""A region as a program for kernels/ops/region/, which runs each instruction on a whole tile of elements.

A tile is some rows, each a run of the innermost loops. kernels/ops/region/program.h reads these words.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from ort_ops.ir.dtypes import BOOL, FLOAT, DataType
from ort_ops.ir.sizes import Exact
from ort_ops.regions.grouping import Region
from ort_ops.regions.indices import Index, Loop, Quotient, Variable
from ort_ops.regions.terms import Term, walk

# In the order of `Op`. A bool is the float32 0 or 1.
OPS = """constant load position inside store sum_into maximum_into minimum_into convert round_to where add subtract
multiply divide mod maximum minimum power less less_equal equal normal_distribution negative absolute not sqrt exp log
sigmoid tanh erf floor rint sin cos pair choose""".split()
_SHORT_ROW, _LONGEST_JOINED = 32, 256
_PAIRED = ("add", "subtract", "multiply")
_SAME_AS = {"and": "multiply", "or": "maximum", "branch": "where"}
_FOLDS = {"add": "sum_into", "maximum": "maximum_into", "minimum": "minimum_into"}


def _held_as(dtype: DataType) -> int:
    return int(FLOAT if dtype == BOOL else dtype)


def _nested(region: Region, derived: list[Any]) -> tuple[list[Loop], int]:
    """The loops, and how many of the innermost make up a row. Quotients and lookups are worked out once for each."""
    reads = [each.dividend if isinstance(each, Quotient) else each.load.index for each in derived]
    count, length = 0, 1
    for loop in reversed(region.loops):
        is_short = length < _SHORT_ROW and isinstance(loop.extent, int) and length * loop.extent <= _LONGEST_JOINED
        if any(loop in index.steps for index in reads) or (count and not is_short):
            break
        count, length = count + 1, length * loop.extent if isinstance(loop.extent, int) else _SHORT_ROW
    loops = [*region.loops, *[Loop(1)] * (not count)]
    return [*[Loop(1)] * (len(loops) == max(count, 1)), *loops], max(count, 1)


def encode(region: Region, slot: Callable[[Exact], int]) -> list[int]:
    """`slot` gives the place of a size among those that the node is fed."""
    buffers = {buffer: number for number, buffer in enumerate([*region.inputs, *(w.buffer for w in region.writes)])}
    used = (each for term in region.terms if term.index is not None for each in term.index.variables())
    derived: list[Any] = [each for each in dict.fromkeys(used) if not isinstance(each, Loop)]
    loops, column_loops = _nested(region, derived)
    variables: list[Variable] = [*loops, *derived]
    indices: dict[Index | None, int] = {}

    def number(index: Index | None) -> int:
        return indices.setdefault(index, len(indices))

    definitions = [
        [-1, number(each.dividend), slot(each.divisor)]
        if isinstance(each, Quotient)
        else [buffers[each.load.data], number(each.load.index), slot(each.size)]
        for each in derived
    ]
    code = _Code(loops[-1 - column_loops])
    for write in region.writes:
        is_reduced = write.term.op == "reduce"
        term = (
            write.term.operands[0]
            if is_reduced or (write.term.op, write.term.data) == ("round_to", write.buffer.dtype)
            else write.term
        )
        for each in _operands_first(term):
            code.compute(each, buffers, number)
        op = _FOLDS[write.term.data] if is_reduced else "store"
        code.add(op, _held_as(term.dtype), None, [term], buffers[write.buffer], number(write.offset))
    instructions, registers = code.finished()
    steps = [
        [slot(index.constant), *(slot(index.step(v)) for v in variables)] for index in indices if index is not None
    ]
    tables = [[slot(loop.extent), int(loop.is_reduced)] for loop in loops], definitions, steps, instructions
    return [
        registers,
        column_loops,
        *(word for table in tables for word in (len(table), *(each for row in table for each in row))),
    ]


def _operands_first(term: Term) -> list[Term]:
    """Without the loads that only lookups need."""
    found = walk([term])
    read = {term, *(operand for each in found for operand in each.operands)}
    return [each for each in found if each in read]


class _Code:
    def __init__(self, rows: Loop) -> None:
        self._rows = rows
        self._lines: list[tuple[str, int, object, list[Any], int, int]] = []
        self._is_steady: dict[object, bool] = {}  # whether it is the same in each row, and so kept from tile to tile

    def add(self, op: str, dtype: int, result: object, operands: list[Any], detail: int = 0, index: int = -1) -> None:
        self._lines.append((op, dtype, result, operands, detail, index))

    def compute(self, term: Term, buffers: dict[Any, int], number: Callable[[Index], int]) -> None:
        if term in self._is_steady:
            return
        operands: list[Any] = list(term.operands)
        dtype, detail, index = _held_as(term.dtype), 0, -1 if term.index is None else number(term.index)
        is_steady = term.index is None or all(isinstance(v, Loop) and v is not self._rows for v in term.index.steps)
        if term.op == "branch":
            operands.insert(0, term.index)
            if term.index not in self._is_steady:
                self._is_steady[term.index] = is_steady
                self.add("inside", int(FLOAT), term.index, [], index=index)
            index = -1
        elif term.op == "constant":
            detail = int(np.asarray(term.data, np.int64 if term.dtype.is_integer() else np.float64).view(np.int64))
        elif term.op in ("load", "round_to"):
            detail = buffers[term.data] if term.op == "load" else int(term.data)
        elif term.op != "where" and operands:
            dtype, detail = _held_as(operands[0].dtype), dtype
        self._is_steady[term] = is_steady and all(self._is_steady[each] for each in operands)
        self.add(_SAME_AS.get(term.op, term.op), dtype, term, operands, detail, index)

    def _join_pairs(self) -> None:
        uses = Counter(operand for line in self._lines for operand in line[3])
        single = {
            line[2]: line
            for line in self._lines
            if uses[line[2]] == 1 and line[1] == FLOAT and not self._is_steady[line[2]]
        }
        lines = {line[2] or at: line for at, line in enumerate(self._lines)}
        for key, (op, dtype, result, operands, _, index) in list(lines.items()):
            for place in (
                range(2 if op in ("add", "multiply") else 1) if dtype == FLOAT and op in (*_PAIRED, "where") else ()
            ):
                inner = lines.get(operands[place]) if operands[place] in single else None
                if inner is not None and inner[0] in (("less", "less_equal") if op == "where" else _PAIRED):
                    others, both = operands[:place] + operands[place + 1 :], OPS.index(inner[0]) | OPS.index(op) << 8
                    lines[key] = "choose" if op == "where" else "pair", dtype, result, inner[3] + others, both, index
                    del lines[operands[place]]
                    break
        self._lines = list(lines.values())

    def finished(self) -> tuple[list[list[int]], int]:
        """The instructions, and how many registers they take."""
        self._join_pairs()
        last_use = {operand: at for at, line in enumerate(self._lines) for operand in line[3]}
        registers: dict[object, int] = {None: -1}
        free: list[int] = []
        count, instructions = 0, []
        for at, (op, dtype, result, operands, detail, index) in enumerate(self._lines):
            is_steady = result is not None and self._is_steady[result]
            if result is not None:
                registers[result] = free.pop() if free and not is_steady else count
                count = max(count, registers[result] + 1)
            free += [
                registers[each]
                for each in dict.fromkeys(operands)
                if last_use[each] == at and not self._is_steady[each]
            ]
            read = [*(registers[each] for each in operands), -1, -1, -1, -1][:4]
            instructions.append([OPS.index(op), dtype, int(is_steady), registers[result], *read, detail, index])
        return instructions, count
