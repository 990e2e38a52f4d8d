"""Values, the nodes that make them, and the bodies of control flow."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx_ir

from ort_ops.errors import InputError
from ort_ops.ir import dims, dtypes, table
from ort_ops.ir.dims import Shape
from ort_ops.ir.dtypes import DataType

if TYPE_CHECKING:
    from ort_ops.ir.graph import Graph
    from ort_ops.ir.operator import Operator

END = np.iinfo(np.int64).max  # a Slice bound past the end of any axis
Axes = int | Sequence[int] | None
_ARITHMETIC = "Add", "Sub", "Mul", "Div", "MatMul"


def _binary(op_type: str) -> Callable[[Value, Any], Value]:
    return lambda self, other: self.builder.op(op_type, self, other)


def _reflected(op_type: str) -> Callable[[Value, Any], Value]:
    return lambda self, other: self.builder.op(op_type, other, self)


class Value:
    """A tensor in a graph under construction. Arithmetic, comparison and indexing add nodes."""

    __array_ufunc__ = None  # makes `array * value` call __rmul__

    def __init__(self, builder: Graph, dtype: DataType | None = None, shape: Shape | None = None) -> None:
        self.builder = builder
        self.dtype = dtype
        self.shape = shape
        self.name: str | None = None
        self.producer: Node | None = None
        self.uses: dict[Node, None] = {}  # the main graph's nodes that read it, if only in a body
        # Entries of a small tensor that are known before the run; see `contents`.
        self.known: np.ndarray | None = None
        # The full type of a sequence, optional or map; `dtype` is then that of its elements.
        self.container: onnx.TypeProto | None = None

    def __repr__(self) -> str:
        return f"Value({self.name or ''!r}, {dtypes.show(self.dtype)}{dims.show(self.shape)})"

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    def like(self) -> Value:
        """A new, unconnected value of this type and shape."""
        twin = Value(self.builder, self.dtype, self.shape)
        twin.container = self.container
        return twin

    def __bool__(self) -> bool:
        raise InputError("A graph value is not known while the graph is built. Use builder.Where(condition, a, b).")

    def __iter__(self) -> Any:
        raise InputError("A graph value cannot be iterated. Index it, or use builder.node('Split', ...).")

    __add__, __sub__, __mul__, __truediv__, __matmul__ = map(_binary, _ARITHMETIC)
    __radd__, __rsub__, __rmul__, __rtruediv__, __rmatmul__ = map(_reflected, _ARITHMETIC)
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"))
    __and__, __or__, equal = map(_binary, ("And", "Or", "Equal"))

    def __pow__(self, other: Any) -> Value:
        return self.builder.op("Pow", self, self.builder.operand(other, like=self))

    def __rpow__(self, other: Any) -> Value:
        return self.builder.op("Pow", self.builder.operand(other, like=self), self)

    def __neg__(self) -> Value:
        return self.builder.op("Neg", self)

    def __abs__(self) -> Value:
        return self.builder.op("Abs", self)

    def __invert__(self) -> Value:
        return self.builder.op("Not", self)

    def __getitem__(self, key: Any) -> Value:
        """NumPy's basic indexing; an integer, or a bound of a slice, may be a value."""
        g, result = self.builder, self
        keys = list(key) if isinstance(key, tuple) else [key]
        split = next((position for position, entry in enumerate(keys) if entry is ...), len(keys))
        front, back = keys[:split], keys[split + 1 :]
        if sum(isinstance(entry, list | np.ndarray) for entry in keys) > 1:
            raise InputError("Only one index of a graph value can be an array. Use builder.GatherND.")
        # Working from the middle outwards keeps the numbers of the remaining axes valid.
        for entries, from_end in ((front, False), (back[::-1], True)):
            for position in reversed(range(len(entries))):
                passed = sum(entry is not None for entry in entries[:position])
                axis, entry = -1 - passed if from_end else passed, entries[position]
                if entry is None:
                    result = g.op("Unsqueeze", result, [axis])
                elif not isinstance(entry, slice):
                    result = g.op("Gather", result, entry, axis=axis)
                elif any(part is not None for part in (entry.start, entry.stop, entry.step)):
                    step = entry.step or 1
                    first, last = (0, END) if step > 0 else (-1, -END)
                    start = g.vector(first if entry.start is None else entry.start)
                    stop = g.vector(last if entry.stop is None else entry.stop)
                    result = g.op("Slice", result, start, stop, [axis], [step])
        return result

    def astype(self, dtype: Any) -> Value:
        """Cast to a type, or to the type of another value."""
        if isinstance(dtype, Value):
            if dtype.dtype is None:
                return self.builder.op("CastLike", self, dtype)
            dtype = dtype.dtype
        wanted = dtypes.parse(dtype)
        return self if wanted == self.dtype else self.builder.op("Cast", self, to=int(wanted))

    def reshape(self, *sizes: Any) -> Value:
        """Reshape to the sizes given: integers, lists and int64 values, joined. A 0 means 0."""
        shape = self.builder.vector(*sizes)
        if self.shape is not None and shape.known is not None and tuple(shape.known) == self.shape:
            return self
        return self.builder.op("Reshape", self, shape, allowzero=1)

    def transpose(self, *axes: int) -> Value:
        if axes and axes == tuple(range(len(axes))):
            return self
        return self.builder.op("Transpose", self, perm=list(axes) or None)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self._reduce("ReduceSum", axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self._reduce("ReduceMean", axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self._reduce("ReduceMax", axis, keepdims)

    def _reduce(self, op_type: str, axis: Axes, keepdims: bool) -> Value:
        axes = [axis] if isinstance(axis, int) else None if axis is None else list(axis)
        if axes == []:
            return self
        if axes and self.rank:
            # ONNX Runtime ignores a negative axis when the input is empty.
            axes = [entry + self.rank if entry < 0 else entry for entry in axes]
        return self.builder.op(op_type, self, axes, keepdims=int(keepdims))


@dataclass(eq=False)
class Node:
    """One use of an operator. An omitted input is None."""

    builder: Graph
    op_type: str
    domain: str
    inputs: list[Value | None]
    attributes: dict[str, onnx_ir.Attr]
    name: str | None = None
    outputs: list[Value] = field(default_factory=list)
    bodies: dict[str, Body] = field(default_factory=dict)
    # Outputs that the source model left blank; they stay blank unless something reads them.
    blank: frozenset[int] = frozenset()
    metadata: dict[str, str] = field(default_factory=dict)
    # For a function that was inlined but has a rule of its own: the values that its outputs stand for.
    aliased: list[Value] = field(default_factory=list)
    # Whether ONNX infers other output sizes than ONNX Runtime computes; see `window_sizes`.
    misinferred: bool = False
    is_imported: bool = False  # from a model, and so made by no rule or pass
    layer: str = ""  # of the model, or else the pass, that it serves
    miss: str | None = None  # why a pattern that nearly matched did not
    # While its rule runs: which of the inputs, then of the captured values, need a gradient.
    wanted: list[bool] = field(default_factory=list)

    def __repr__(self) -> str:
        label = self.name or next((output.name for output in self.outputs if output.name), None)
        return f"{self.op_type} '{label}'" if label else self.op_type

    @property
    def key(self) -> table.Key:
        return self.domain, self.op_type

    @property
    def traits(self) -> table.Traits:
        return table.TRAITS.get((self.domain, self.op_type), table.UNKNOWN)

    @property
    def operator(self) -> Operator | None:
        """The specification, if the operator is ours."""
        return table.OPERATORS.get((self.domain, self.op_type))

    def is_a(self, *op_types: str, domain: str = "") -> bool:
        return self.op_type in op_types and self.domain == domain

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def input(self, index: int) -> Value:
        """An input that is required."""
        value = self.optional(index)
        if value is None:
            raise InputError(f"{self}: input {index} is required, but missing.")
        return value

    def optional(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def extra_output(self, index: int, dtype: DataType | None, shape: Shape | None) -> Value:
        """An optional output that the model may have left out, such as Dropout's mask."""
        while len(self.outputs) <= index:
            self.blank |= {len(self.outputs)}
            self.outputs.append(Value(self.builder, dtype, shape))
            self.outputs[-1].producer = self
        return self.outputs[index]

    def with_inputs(self, inputs: Sequence[Value | None]) -> Node:
        """An unconnected twin for an expansion to read."""
        return replace(self, inputs=list(inputs))

    def attribute(self, name: str, default: Any = None) -> Any:
        """An attribute as a Python value; where absent, the operator's own default, then `default`."""
        if name not in self.attributes:
            return self.builder.default_attributes(self.op_type, self.domain).get(name, default)
        value = self.attributes[name].value
        return list(value) if isinstance(value, tuple) else value

    @property
    def captured(self) -> list[Value]:
        """The outer values that this node's bodies read."""
        return list(dict.fromkeys(value for body in self.bodies.values() for value in body.captured))

    @property
    def reads(self) -> list[Value | None]:
        return [*self.inputs, *self.captured, *self.aliased] if self.bodies or self.aliased else self.inputs

    def link(self) -> None:
        for value in self.reads:
            if value is not None:
                value.uses[self] = None

    def unlink(self) -> None:
        for value in self.reads:
            if value is not None:
                value.uses.pop(self, None)

    @contextmanager
    def relinked(self) -> Iterator[None]:
        """For changing what a node of the main graph reads."""
        self.unlink()
        yield
        self.link()

    def substitute(self, stand_ins: Mapping[Any, Value]) -> None:
        """Read other values, in the bodies too."""
        self.inputs = [stand_ins.get(value, value) for value in self.inputs]
        self.aliased = [stand_ins.get(value, value) for value in self.aliased]
        for name, body in self.bodies.items():
            if not stand_ins.keys().isdisjoint(body.captured):
                for node in body.nodes:
                    node.substitute(stand_ins)
                self.bodies[name] = Body(body.inputs, body.nodes, [stand_ins.get(each, each) for each in body.outputs])


@dataclass(eq=False)
class Body:
    """A branch of If, or the body of Loop, Scan or SequenceMap."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def __post_init__(self) -> None:
        own = {*self.inputs, *(output for node in self.nodes for output in node.outputs)}
        read = [*(value for node in self.nodes for value in node.reads), *self.outputs]
        self.captured = [value for value in dict.fromkeys(read) if value is not None and value not in own]


def origin(value: Value) -> Value:
    """The value behind any Identity nodes."""
    while (node := value.producer) is not None and node.op_type == "Identity" and not node.domain:
        value = node.input(0)
    return value


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Value]) -> tuple[list[Node], set[Value | None]]:
    """The nodes that the outputs depend on, in order, and the values that are read."""
    needed: set[Value | None] = set(outputs)
    live = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            live.append(node)
            needed.update(node.reads)
    return live[::-1], needed


def all_nodes(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in node.bodies.values():
            yield from all_nodes(body.nodes)


def content_reads(node: Node) -> Sequence[Value | None]:
    """The values of which the node reads more than the shape or the type."""
    return [] if node.traits.kind is table.Kind.SIZE else node.inputs[:1] if node.is_a("CastLike") else node.reads
