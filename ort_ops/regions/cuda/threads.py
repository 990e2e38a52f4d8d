"""Shares a region's loops out among a GPU's threads.

A row is one turn of the loops that are kept. Some lanes share each row's reduced loops. Neighbours in the innermost
loop go to one thread as a vector, and then to neighbouring threads.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ort_ops.ir import sizes
from ort_ops.ir.sizes import Exact, Size, ceiling, ratio, typical
from ort_ops.regions.grouping import Region
from ort_ops.regions.indices import Index, Loop, Quotient, counted, extent_of, least
from ort_ops.regions.nests import Nest
from ort_ops.regions.terms import Buffer, Term, load

_THREADS, _WARP = 256, 32
_LONGEST_ROW, _SHORT_ROW, _ROW_PART = 16384, 2048, 4096
_SHORT_COLUMN, _COLUMN_PART, _MOST_PARTS = 128, 64, 528
_BLOCKS, _COLUMNS_AT_ONCE = 2048, 135168  # that fill a large GPU
_NARROW = 128  # a reduced loop that is too short to be read by itself


def _parts(loops: Sequence[Loop]) -> Exact | None:
    rows, length = (extent_of(loop for loop in loops if loop.is_reduced == side) for side in (False, True))
    if loops[-1].is_reduced:
        has_few_rows = isinstance(rows, int) and rows < 64
        fits = length <= _LONGEST_ROW if isinstance(length, int) else typical(length) <= _ROW_PART and not has_few_rows
        return None if fits else least(ceiling(length, _ROW_PART), ceiling(_BLOCKS, rows))
    if isinstance(length, int) and length <= _SHORT_COLUMN * (1 + 7 * (typical(rows) > _COLUMNS_AT_ONCE)):
        return None
    return least(ceiling(length, _COLUMN_PART), least(ceiling(_COLUMNS_AT_ONCE, rows), _MOST_PARTS))


def split(nest: Nest) -> Sequence[Nest]:
    """A reduction that would leave the GPU idle, as one over its parts and one over their results."""
    if nest.term.op != "reduce":
        return [nest]
    loops, last = list(nest.loops), nest.loops[-1]
    # As in GroupNorm with channels last: the first pass keeps the channels apart.
    is_interleaved = last.is_reduced and len(loops) > 2 and not loops[-2].is_reduced and loops[-3].is_reduced
    if is_interleaved := is_interleaved and isinstance(last.extent, int) and last.extent <= _NARROW:
        loops[-1] = Loop(last.extent)
    if (parts := _parts(loops)) is None and not is_interleaved:
        return [nest]
    first = nest.substituted(loops, {last: Index.of(loops[-1])})
    results = Buffer(nest.term.dtype, extent_of(first.kept) * (parts or 1))
    rest = [Loop(parts, is_reduced=True)] if parts is not None and parts != 1 else []
    rest += [*nest.kept, *[last] * is_interleaved]
    total = load(results, counted(rest))
    if any(loop.is_reduced for loop in rest):
        total = Term("reduce", total.dtype, (total,), nest.term.data)
    first = replace(first, buffer=results, offset=counted(first.kept), parts=None if parts == 1 else parts)
    return [first.merged(), replace(nest, loops=rest, term=total).merged()]


@dataclass(frozen=True)
class Threads:
    """One launch. Of a region's launches just one has any blocks for a given batch."""

    vector: int
    lanes: int
    rows: int  # of a block; in vectors, where those run along the rows
    repeats: int = 1  # rows that a thread takes in turn
    aligned: tuple[Size, ...] = ()  # the sizes that must be multiples of the vector
    is_chosen: Exact = 1

    @property
    def count(self) -> int:
        return self.lanes * self.rows


def is_multiple(size: Exact, vector: int, aligned: Sequence[Size]) -> bool:
    return ratio(size, vector) is not None or any(ratio(size, each) is not None for each in aligned)


def _others(index: Index, inner: Loop) -> list[Exact]:
    return [index.constant, *(step for variable, step in index.steps.items() if variable is not inner)]


def is_whole_vector(index: Index, inner: Loop, threads: Threads) -> bool:
    """Whether a vector's elements lie side by side at an aligned address."""
    sides = (is_multiple(size, threads.vector, threads.aligned) for size in _others(index, inner))
    return index.step(inner) == 1 and all(sides)


def _needs(region: Region, inner: Loop) -> list[Exact] | None:
    """What must be a multiple of the vector, so that its elements take the same branches. None if nothing will do."""
    needs = [inner.extent]
    for term in region.terms:
        for variable in () if term.index is None else term.index.variables():
            if not isinstance(variable, Loop):
                reads = [variable.dividend] if isinstance(variable, Quotient) else variable.load.indices()
                if any(inner in index.steps for index in reads):
                    return None
        if term.op == "branch" and term.index is not None and (step := term.index.step(inner)) != 0:
            if step not in (1, -1):
                return None
            needs += _others(term.index + int(step == -1), inner)
    return needs


def _vectors(region: Region, widest: int) -> Iterator[tuple[int, tuple[Size, ...]]]:
    """The best vector if some sizes allow it, and then the best for any."""
    needs = _needs(region, region.loops[-1]) if region.loops else None
    hopes = True
    for vector in (8, 4, 2):
        if needs is not None and vector <= widest:
            open_ = [size for size in needs if ratio(size, vector) is None]
            if not open_:
                yield vector, ()
                return
            if hopes and all(isinstance(size, Size) for size in open_):
                hopes = False
                yield vector, tuple(dict.fromkeys(open_))  # type: ignore[arg-type]
    yield 1, ()


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _shapes(region: Region, vector: int) -> list[Threads]:
    rows, length = (extent_of(loop for loop in region.loops if loop.is_reduced == side) for side in (False, True))
    if not any(loop.is_reduced for loop in region.loops):
        return [Threads(vector, 1, _THREADS // 2, repeats=1 if typical(rows) < 1 << 16 else max(2, 4 // vector))]
    if region.loops[-1].is_reduced:
        if region.parts is not None:
            return [Threads(vector, _THREADS, 1)]
        if isinstance(length, int):
            lanes = min(_power_of_two(ceiling(length, vector * (2 if vector > 2 else 4))), 2 * _THREADS)  # type: ignore[arg-type]
            return [Threads(vector, lanes, max(_THREADS // 2 // lanes, 1))]
        is_short = sizes.computed(_is_short, length)
        return [Threads(vector, _WARP, 4, is_chosen=is_short), Threads(vector, 2 * _THREADS, 1, is_chosen=1 - is_short)]
    if isinstance(length, int) and length <= 16:
        return [Threads(vector, 1, _THREADS // 2)]
    across = 16
    if isinstance(rows, int):  # as few idle threads as may be, with at least a sector for each row
        width, choices = rows // vector, (16, 8, 4) if vector > 1 else (16,)
        across = min(_power_of_two(width), min(choices, key=lambda n: -(-width // n) * n * (1 + 0.4 / n)))
    return [Threads(vector, (_THREADS if vector > 1 else 2 * _THREADS) // across, across)]


def _is_short(length: int) -> int:
    return int(length <= _SHORT_ROW)


def _are_multiples(vector: int, *numbers: int) -> int:
    return int(all(number % vector == 0 for number in numbers))


def launches(region: Region) -> list[Threads]:
    inner = region.loops[-1] if region.loops else None
    moved = [(term.data, term.index) for term in region.terms if term.op == "load"]
    moved += [(write.buffer, write.offset) for write in region.writes]
    widths = [buffer.dtype.itemsize for buffer, index in moved if index is not None and inner in index.steps]
    kept = extent_of(loop for loop in region.loops if not loop.is_reduced)
    is_column = inner is not None and not inner.is_reduced and kept != extent_of(region.loops)
    has_few_columns = is_column and region.parts is None and typical(kept) <= 8192
    found: list[Threads] = []
    left: Exact = 1
    for vector, aligned in _vectors(region, 1 if has_few_columns else min(16 // int(min(widths, default=4)), 8)):
        fits = sizes.computed(_are_multiples, vector, *aligned)
        shapes = _shapes(region, vector)
        found += [replace(each, aligned=aligned, is_chosen=each.is_chosen * fits * left) for each in shapes]
        left = left * (1 - fits)
    return found
