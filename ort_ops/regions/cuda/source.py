"""A region's kernels. Sizes that depend on the batch are arguments, so a new shape needs no new source."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import numpy as np

from ort_ops.ir import dtypes
from ort_ops.ir.sizes import Exact, Size, ceiling
from ort_ops.regions.cuda.statements import TYPES, Statements, literal
from ort_ops.regions.cuda.threads import Threads, launches
from ort_ops.regions.grouping import Region, Write
from ort_ops.regions.indices import Loop, extent_of
from ort_ops.regions.terms import Term

NAME = "region"
_HUGE = 2**31 - 2**16  # from here on, positions take 64 bits
_UNROLLED_TURNS = 8


@dataclass(frozen=True)
class Launch:
    source: str  # without the prelude. Its parameters are the inputs, the outputs and `arguments`
    blocks: Exact
    threads: int
    arguments: Sequence[Size]


@cache
def prelude() -> str:
    return files(__package__).joinpath("prelude.cuh").read_text()


def generate(region: Region) -> list[Launch]:
    return [_Kernel(region, threads).launch() for threads in launches(region)]


def _identity(term: Term) -> str:
    limits = (np.iinfo(np.int64).min, np.iinfo(np.int64).max) if term.dtype == dtypes.INT64 else (-np.inf, np.inf)
    return literal({"add": 0, "maximum": limits[0], "minimum": limits[1]}[term.data], term.dtype)


class _Kernel:
    def __init__(self, region: Region, threads: Threads) -> None:
        self._region, self._threads, self._terms = region, threads, region.terms
        self._kept, self._reduced = (
            [loop for loop in region.loops if loop.is_reduced == side] for side in (False, True)
        )
        self._is_row_wise = bool(region.loops) and region.loops[-1].is_reduced
        self._rows = extent_of(self._kept) // (1 if self._is_row_wise else threads.vector)
        self._turns = extent_of(self._reduced) // (threads.vector if self._is_row_wise else 1)
        self._inputs, outputs = region.inputs, [write.buffer for write in region.writes]
        self._is_huge = not all(size < _HUGE for size in (extent_of(region.loops), *(b.size for b in self._inputs)))
        self._out = Statements(
            [*self._inputs, *outputs], region.loops[-1] if region.loops else None, threads, self._is_huge
        )
        self._stage: dict[Term, int] = {}  # how many reductions must come first
        self._is_per_row: dict[Term, bool] = {}
        for term in self._terms:
            self._stage[term] = max(map(self._stage.__getitem__, term.operands), default=0) + (term.op == "reduce")
            loops = [] if term.index is None else [each for each in term.index.variables() if isinstance(each, Loop)]
            follows = all(map(self._is_per_row.__getitem__, term.operands)) and not any(
                each.is_reduced for each in loops
            )
            self._is_per_row[term] = term.op == "reduce" or follows

    def launch(self) -> Launch:
        region, threads, out = self._region, self._threads, self._out
        across = ceiling(self._rows, threads.rows * threads.repeats)
        lane, row = (f"threadIdx.x % {threads.lanes}", f"threadIdx.x / {threads.lanes}")
        if not self._is_row_wise:
            lane, row = f"threadIdx.x / {threads.rows}", f"threadIdx.x % {threads.rows}"
        part = "0" if region.parts is None else out.divided("I(blockIdx.x)", across)
        out.add(f"const I part = {part}, block = blockIdx.x - part * {out.size(across)}, lane = {lane};")
        with out.block(f"UNROLLED for (int repeat = 0; repeat < {threads.repeats}; ++repeat)"):
            # A thread past the end repeats the last row, so that no branch keeps loads from being started together.
            out.add(f"const I own = (block * {threads.repeats} + repeat) * {threads.rows} + {row};")
            out.add(f"const bool is_live = own < {out.size(self._rows)};")
            out.add(f"const I row = is_live ? own : {out.size(self._rows - 1)};")
            out.count_through(self._kept, "row")
            self._body()
        blocks = across * (region.parts or 1) * threads.is_chosen
        return Launch(self._source(), blocks, threads.count, list(out.arguments))

    def _body(self) -> None:
        region, out = self._region, self._out
        at_end = [write for write in region.writes if write.is_per_row or not self._reduced]
        on_the_way = [write for write in region.writes if write.is_per_row is False and self._reduced]
        stages = []
        for stage in range(max(self._stage.values()) + 1):
            reductions = [term for term in self._terms if term.op == "reduce" and self._stage[term] == stage + 1]
            if (writes := [write for write in on_the_way if self._stage[write.term] == stage]) or reductions:
                stages.append((reductions, writes))
        for number, (reductions, writes) in enumerate(stages):
            self._sweep(reductions, writes, is_last=number == len(stages) - 1)
        shift = "" if region.parts is None else f" + part * {out.size(extent_of(self._kept))}"
        for write in at_end:
            out.write(write.buffer, write.offset, write.term, "is_live && lane == 0", shift)

    def _sweep(self, reductions: Sequence[Term], writes: Sequence[Write], is_last: bool) -> None:
        """One pass through the reduced loops."""
        out, threads = self._out, self._threads
        self._hoist([*(term.operands[0] for term in reductions), *(write.term for write in writes)])
        totals = {term: out.fresh("s") for term in reductions}
        for term, name in totals.items():
            width = "kVector" if out.is_array(term) else "1"
            out.add(f"{TYPES[term.dtype]} {name}[{width}]; for (auto& x : {name}) x = {_identity(term)};")
        with out.block(self._loop_head()):
            out.count_through(self._reduced, "turn")
            for write in writes:
                out.write(write.buffer, write.offset, write.term, "is_live")
            for term, name in totals.items():
                total = f"{name}[{'j' if out.is_array(term) else 0}]"
                out.add(f"EACH {total} = {term.data}({total}, {TYPES[term.dtype]}({out.element(term.operands[0])}));")
        for term, name in totals.items():
            shape = f"{threads.lanes}, {1 if self._is_row_wise else threads.rows}, {threads.count}"
            fold = f"[]({TYPES[term.dtype]} a, {TYPES[term.dtype]} b) {{ return {term.data}(a, b); }}"
            out.add(f"fold_lanes<{shape}>({name}, {int(not is_last)}, {fold});")
            out.names[term] = name if out.is_array(term) else f"{name}[0]"

    def _hoist(self, terms: Sequence[Term]) -> None:
        """Compute before the loop what does not change in it, unless a branch guards that."""
        pending, seen = list(terms), set(terms)
        while pending:
            if self._is_per_row[term := pending.pop()]:
                self._out.element(term)
            elif term.op != "branch":
                pending += [each for each in dict.fromkeys(term.operands) if each not in seen]
                seen.update(term.operands)

    def _loop_head(self) -> str:
        out, lanes, turns, parts = self._out, self._threads.lanes, self._turns, self._region.parts
        if parts is None and isinstance(turns, int) and turns <= lanes * _UNROLLED_TURNS:
            within = "true" if turns % lanes == 0 else f"turn < {turns}"
            return f"UNROLLED for (I at = 0; at < {turns}; at += {lanes}) if (const I turn = at + lane; {within})"
        share = out.size(ceiling(turns, parts or 1))
        bounds = f"turn = part * {share} + lane, end = minimum(part * {share} + {share}, {out.size(turns)})"
        return f'_Pragma("unroll {4 if len(self._terms) < 40 else 2}") for (I {bounds}; turn < end; turn += {lanes})'

    def _source(self) -> str:
        out, buffers = self._out, [*self._inputs, *(write.buffer for write in self._region.writes)]
        parameters = [
            *(
                f"{'const ' * (n < len(self._inputs))}{TYPES[b.dtype]}* __restrict__ b{n}"
                for n, b in enumerate(buffers)
            ),
            *(f"Long {name}_" for name in out.arguments.values()),
        ]
        index = "Long I; typedef unsigned long long U" if self._is_huge else "int I; typedef unsigned U"
        return "\n".join(
            [
                f'extern "C" __global__ void __launch_bounds__({self._threads.count})',
                f" {NAME}({', '.join(parameters)}) {{",
                f"typedef {index}; constexpr int kVector = {self._threads.vector};",
                *(f"const I {name} = {name}_;" for name in out.arguments.values()),
                *out.lines,
                "}\n",
            ]
        )
