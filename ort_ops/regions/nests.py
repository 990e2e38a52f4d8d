"""A nest is the loops that fill one buffer. They are cut until positions are linear, and run in memory's order."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

from ort_ops.ir.sizes import Exact, ratio, typical
from ort_ops.regions.indices import ZERO, Index, Loop, Quotient, extent_of
from ort_ops.regions.terms import Buffer, Substitution, Term, walk


@dataclass(eq=False)
class Nest:
    loops: list[Loop]  # from the outside in
    term: Term
    buffer: Buffer
    offset: Index = ZERO  # in the buffer
    # A reduction may be cut into parts. Each part's results then follow those of the part before.
    parts: Exact | None = None
    position: list[Index] = field(default_factory=list)  # of the element in its tensor

    @cached_property
    def terms(self) -> list[Term]:
        return walk([self.term])

    @cached_property
    def loads(self) -> list[Term]:
        return [term for term in self.terms if term.op == "load"]

    @property
    def indices(self) -> list[Index]:
        own = [term.index for term in self.terms if term.index is not None]
        return [*own, *(each.dividend for each in _quotients(own))]

    @property
    def kept(self) -> list[Loop]:
        return [loop for loop in self.loops if not loop.is_reduced]

    def substituted(self, loops: list[Loop], mapping: Mapping[Loop, Index]) -> Nest:
        new = Substitution(mapping)
        position = [*map(new.index, self.position)]
        return replace(self, loops=loops, term=new.term(self.term), offset=new.index(self.offset), position=position)

    def linear(self) -> Nest:
        """With each loop cut in two where that saves a division."""
        for quotient in _quotients(term.index for term in self.terms if term.index is not None):
            for loop, step in quotient.dividend.steps.items():
                if isinstance(loop, Loop) and (cut := _cut(loop, ratio(quotient.divisor, step))):
                    at = self.loops.index(loop)
                    mapping = {loop: Index.of(cut[0]) * cut[1].extent + Index.of(cut[1])}
                    return self.substituted([*self.loops[:at], *cut, *self.loops[at + 1 :]], mapping).linear()
        return self

    def in_reading_order(self) -> Nest:
        """With the loops ordered by their steps in the largest load. Smaller ones settle what that leaves open."""
        reads = [term.index for term in sorted(self.loads, key=_bytes_read, reverse=True) if term.index is not None]

        def goes_outside(a: Loop, b: Loop) -> bool | None:
            pairs = ((abs(typical(index.step(a))), abs(typical(index.step(b)))) for index in reads)
            return next((first > second for first, second in pairs if first and second and first != second), None)

        ordered: list[Loop] = []
        for loop in self.loops:
            at = len(ordered)
            for place in reversed(range(len(ordered))):
                if (answer := goes_outside(loop, ordered[place])) is False:
                    break
                at = place if answer else at
            ordered.insert(at, loop)
        return replace(self, loops=ordered)

    def merged(self) -> Nest:
        """With neighbouring loops joined wherever every index runs straight through both."""
        indices, runs = [*self.indices, self.offset], [self.loops[:1]]
        for outer, inner in pairwise(self.loops):
            is_straight = all(index.step(outer) == index.step(inner) * inner.extent for index in indices)
            if is_straight and outer.is_reduced == inner.is_reduced:
                runs[-1].append(inner)
            else:
                runs.append([inner])
        if len(runs) >= len(self.loops):
            return self
        loops = [Loop(extent_of(run), run[0].is_reduced) for run in runs]
        mapping = dict.fromkeys(self.loops, ZERO) | {
            run[-1]: Index.of(loop) for run, loop in zip(runs, loops, strict=True)
        }
        return replace(self, position=[]).substituted(loops, mapping)


def _quotients(indices: Iterable[Index]) -> Sequence[Quotient]:
    return [*dict.fromkeys(each for index in indices for each in index.variables() if isinstance(each, Quotient))]


def _cut(loop: Loop, inner: Exact | None) -> tuple[Loop, Loop] | None:
    outer = None if inner is None or typical(inner) < 2 else ratio(loop.extent, inner)
    if inner is None or outer is None or outer == 1:
        return None
    return Loop(outer, loop.is_reduced), Loop(inner, loop.is_reduced)


def _bytes_read(load: Term) -> int:
    assert load.index is not None
    loops = dict.fromkeys(each for each in load.index.variables() if isinstance(each, Loop))
    return typical(extent_of(loops)) * load.data.dtype.itemsize
