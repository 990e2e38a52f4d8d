"""Gives each stored value its nest, and its layout: that of what it is computed from, unless another node reads it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from ort_ops.ir import Node, Value
from ort_ops.ir.exact_shapes import shape_of
from ort_ops.ir.sizes import Exact, Size
from ort_ops.regions import elements, terms
from ort_ops.regions.indices import ZERO, Index, Loop, counted, flat
from ort_ops.regions.nests import Nest
from ort_ops.regions.storage import Storage, is_number
from ort_ops.regions.terms import Buffer, Term


@dataclass(frozen=True)
class _Digit:
    """A part of an axis: the position on that, divided by `step`, modulo `extent`."""

    axis: int
    step: Exact
    extent: Exact


@dataclass(frozen=True)
class _Place:
    buffer: Buffer
    digits: Sequence[_Digit] | None = None  # from the outside in; None for ONNX's layout

    def offset(self, at: Sequence[Index], shape: Sequence[Exact]) -> Index:
        if self.digits is None:
            return flat(at, shape)

        def digit(each: _Digit) -> Index:
            whole = each.step * each.extent
            return at[each.axis] // each.step - (
                ZERO if whole == shape[each.axis] else at[each.axis] // whole * each.extent
            )

        return flat([*map(digit, self.digits)], [each.extent for each in self.digits])


class Lowering:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._places: dict[Value, _Place] = {}
        self._elements: dict[tuple, Term] = {}

    def nest(self, node: Node, value: Value) -> Nest | Buffer:
        """The loops that compute the value, or the buffer that holds just its bytes already."""
        is_shared, shape = value in self._storage.shared, shape_of(value)
        buffer = Buffer(self._storage.types[value], prod(shape), value if is_shared else None)
        self._elements.clear()
        nest = self._reduction(node, buffer) if elements.is_reduction(node) else self._pointwise(node, value, buffer)
        nest = nest.linear()
        if not is_shared or nest.term.op == "reduce":
            nest = nest.in_reading_order()
        offset = flat(nest.position, shape) if is_shared else counted(nest.kept)
        source = nest.term.data if nest.term.op == "load" and nest.term.index == offset else None
        if source is not None and (source.dtype, source.size) == (buffer.dtype, buffer.size):
            buffer = source
        self._places[value] = _Place(buffer, None if is_shared else [_digit(loop, nest.position) for loop in nest.kept])
        return buffer if buffer is source else replace(nest, offset=offset).merged()

    def _pointwise(self, node: Node, value: Value, buffer: Buffer) -> Nest:
        loops = [Loop(size) for size in shape_of(value)]
        at = [*map(Index.of, loops)]
        term = terms.cast(elements.element(self._read, node, value, at), buffer.dtype)
        return Nest([loop for loop in loops if loop.extent != 1], term, buffer, position=at)

    def _reduction(self, node: Node, buffer: Buffer) -> Nest:
        x, axes = node.input(0), elements.reduced_axes(node) or []
        loops = [Loop(size, axis in axes) for axis, size in enumerate(shape_of(x))]
        term = self._read(x, [*map(Index.of, loops)])
        kept = [loop for loop in loops if node.attribute("keepdims") or not loop.is_reduced]
        loops = [loop for loop in loops if loop.extent != 1]
        if any(loop.is_reduced for loop in loops):
            term = Term("reduce", term.dtype, (term,), elements.REDUCTIONS[node.op_type])
        return Nest(loops, term, buffer, position=[ZERO if loop.is_reduced else Index.of(loop) for loop in kept])

    def _read(self, value: Value, at: Sequence[Index]) -> Term:
        if (key := (value, *at)) not in self._elements:
            self._elements[key] = self._element(value, at)
        return self._elements[key]

    def _element(self, value: Value, at: Sequence[Index]) -> Term:
        storage, node = self._storage, value.producer
        assert value.dtype is not None
        if is_number(value):
            entry = value.known.flat[0]  # type: ignore[union-attr]
            return (
                terms.position(Index(constant=entry))
                if isinstance(entry, Size)
                else terms.constant(entry, elements.computed_in(value))
            )
        if node in storage.fused and (value not in storage.types or value in storage.bypassed):
            return elements.element(self._read, node, value, at)
        if value not in self._places:
            self._places[value] = _Place(Buffer(value.dtype, prod(shape_of(value)), value))
        place = self._places[value]
        return terms.load(place.buffer, place.offset(at, shape_of(value)))


def _digit(loop: Loop, position: Sequence[Index]) -> _Digit:
    return next(
        _Digit(axis, index.step(loop), loop.extent) for axis, index in enumerate(position) if loop in index.steps
    )
