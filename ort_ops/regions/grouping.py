"""Puts nests that run over the same elements into one region, so that what they share is read once or never stored."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from ort_ops.ir import Node
from ort_ops.ir.sizes import Exact, ratio, typical
from ort_ops.regions.indices import Index, Lookup, Loop, counted, extent_of
from ort_ops.regions.nests import Nest
from ort_ops.regions.terms import Buffer, Substitution, Term, walk

_MOST_TERMS, _MOST_BUFFERS = 160, 40
_RECENT = 16  # regions that a nest may join
_FARTHEST = 4  # other nodes that it may pass; more would keep tensors alive for long


@dataclass(frozen=True)
class Write:
    buffer: Buffer
    offset: Index
    term: Term
    is_per_row: bool  # whether it is made once for all turns of the reduced loops


@dataclass(frozen=True)
class Region:
    """What one kernel does."""

    loops: Sequence[Loop]
    writes: Sequence[Write]
    parts: Exact | None

    @property
    def terms(self) -> list[Term]:
        return walk(write.term for write in self.writes)

    @property
    def inputs(self) -> list[Buffer]:
        return [*dict.fromkeys(term.data for term in self.terms if term.op == "load")]


@dataclass(eq=False)
class Group:
    """Nests that share loops, or one node that is not fused."""

    number: int
    moment: int  # how many nodes came before
    node: Node | None = None
    nests: list[Nest] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    parts: Exact | None = None
    needs: dict[Group, None] = field(default_factory=dict)
    ancestors: int = 0  # a bit for each group that must run earlier

    @property
    def buffers(self) -> set[Buffer]:
        return {each for nest in self.nests for each in (nest.buffer, *(load.data for load in nest.loads))}

    def region(self, wanted: Collection[Buffer]) -> Region:
        written: dict[Buffer, Term] = {}
        new, writes = Substitution({}, written), []
        for nest in self.nests:
            new.use(_embedding(nest, self.loops))
            term = written[nest.buffer] = new.term(nest.term)
            if nest.buffer in wanted:
                is_per_row = term.op == "reduce" or _is_per_row(nest, self.loops)
                writes.append(Write(nest.buffer, new.index(nest.offset), term, is_per_row))
        return Region(self.loops, writes, self.parts)


def _reduces(loops: Sequence[Loop]) -> bool:
    return any(loop.is_reduced for loop in loops)


def _is_per_row(nest: Nest, loops: Sequence[Loop]) -> bool:
    return _reduces(loops) and not _reduces(nest.loops) and extent_of(nest.loops) != extent_of(loops)


def _embedding(nest: Nest, loops: Sequence[Loop]) -> dict[Loop, Index]:
    """The nest's loops in terms of these, which cut them finer."""
    is_per_row = _is_per_row(nest, loops)
    rest, mapping = [loop for loop in loops if not (is_per_row and loop.is_reduced)], {}
    for loop in reversed(nest.loops):
        run = [rest.pop()]
        while extent_of(run) != loop.extent:
            run.insert(0, rest.pop())
        mapping[loop] = counted(run)
    return mapping


def _common_loops(loops: Sequence[Loop], nest: Nest) -> list[Loop] | None:
    """Loops that run through both these and the nest's in order."""
    is_per_row, both_reduce = _is_per_row(nest, loops), _reduces(loops) and _reduces(nest.loops)
    ours, theirs, common = list(loops), list(nest.loops), []
    while ours:
        a = ours.pop()
        if is_per_row and a.is_reduced:
            common.append(a)
            continue
        if not theirs or (both_reduce and a.is_reduced != theirs[-1].is_reduced):
            return None
        b = theirs.pop()
        if (rest := ratio(a.extent, b.extent)) is not None:
            inner, ours = b.extent, ours + [Loop(rest, a.is_reduced)] * (rest != 1)
        elif (rest := ratio(b.extent, a.extent)) is not None:
            inner, theirs = a.extent, [*theirs, Loop(rest, b.is_reduced)]
        else:
            return None
        common.append(Loop(inner, a.is_reduced or b.is_reduced))
    return None if theirs else common[::-1]


class Grouping:
    """Takes nodes and nests in an order in which they could run."""

    def __init__(self, has_stages: bool) -> None:
        self._has_stages = has_stages  # whether a kernel can go on with the result of its own reduction
        self._groups: list[Group] = []
        self._regions: list[Group] = []
        self._makers: dict[object, Group] = {}  # of values and buffers
        self._moment = 0

    def add_node(self, node: Node, reads: Sequence[object]) -> None:
        self._moment += not node.traits.aliases and not node.is_a("Constant") and node.output.known is None
        group = self._new_group(node)
        self._link(group, self._needs(reads))
        self._makers.update(dict.fromkeys(node.outputs, group))

    def add_nest(self, nest: Nest) -> None:
        needs = self._needs([load.data for load in nest.loads])
        for group in self._candidates(nest):
            if (loops := self._joined_loops(group, nest, needs)) is not None:
                break
        else:
            group, loops = self._new_group(None), nest.loops
            self._regions.append(group)
        group.loops, group.parts = loops, nest.parts if _reduces(nest.loops) else group.parts
        group.nests.append(nest)
        self._link(group, [each for each in needs if each is not group])
        self._makers[nest.buffer] = group

    def note_value(self, value: object, buffer: Buffer) -> None:
        self._makers[value] = self._makers[buffer]

    def in_order(self) -> Iterator[Group]:
        """Each as near to its first place as the others allow."""
        waiting = {group: len(group.needs) for group in self._groups}
        readers: dict[Group, list[Group]] = {group: [] for group in self._groups}
        for group in self._groups:
            for each in group.needs:
                readers[each].append(group)
        ready = [group.number for group in self._groups if not group.needs]
        while ready:
            yield (group := self._groups[heapq.heappop(ready)])
            for reader in readers[group]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(ready, reader.number)

    def _new_group(self, node: Node | None) -> Group:
        self._groups.append(Group(len(self._groups), self._moment, node))
        return self._groups[-1]

    def _needs(self, reads: Sequence[object]) -> list[Group]:
        found = (self._makers.get(each) or self._makers.get(getattr(each, "value", None)) for each in reads)
        return [group for group in dict.fromkeys(found) if group is not None]

    def _link(self, group: Group, needs: Sequence[Group]) -> None:
        before = group.ancestors
        for each in needs:
            group.needs[each] = None
            group.ancestors |= each.ancestors | 1 << each.number
        if group.ancestors != before and len(group.nests) > 1:
            for other in self._groups:
                if other.ancestors >> group.number & 1:
                    other.ancestors |= group.ancestors

    def _candidates(self, nest: Nest) -> list[Group]:
        """Those that share the most bytes come first. One that shares none saves only a launch, and must be close."""
        read, scored = {load.data for load in nest.loads}, []
        for group in self._regions[-_RECENT:]:
            if (distance := self._moment - group.moment) <= _FARTHEST:
                shared = sum(typical(buffer.size) * buffer.dtype.itemsize for buffer in read & group.buffers)
                if shared or not distance:
                    scored.append((shared, group.number))
        return [self._groups[number] for _, number in sorted(scored, reverse=True)]

    def _joined_loops(self, group: Group, nest: Nest, needs: Sequence[Group]) -> list[Loop] | None:
        if (
            any(each.ancestors >> group.number & 1 for each in needs)
            or (loops := _common_loops(group.loops, nest)) is None
        ):
            return None
        if sum(len(each.terms) for each in (*group.nests, nest)) > _MOST_TERMS:
            return None
        if len(group.buffers | {load.data for load in nest.loads}) > _MOST_BUFFERS:
            return None
        if _reduces(nest.loops) and _reduces(group.loops) and nest.parts != group.parts:
            return None
        has_stages = self._has_stages and group.parts is None
        if _is_per_row(nest, loops) and not has_stages:
            return None
        makers = {each.buffer: each for each in group.nests}
        looked_up = (each.load for index in nest.indices for each in index.steps if isinstance(each, Lookup))
        if any(load.data in makers for load in looked_up):
            return None
        for load in nest.loads:
            if (maker := makers.get(load.data)) is not None:
                assert load.index is not None
                read, written = (
                    Substitution(_embedding(n, loops)).index(i) for n, i in ((nest, load.index), (maker, maker.offset))
                )
                if read != written or (_reduces(maker.loops) and not has_stages):
                    return None
        return loops
