"""The specification of one of our operators, from which every back end and check works."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ParamSpec

import numpy as np

from ort_ops.errors import InputError, nearest
from ort_ops.ir import dims, dtypes
from ort_ops.ir.dims import Shape
from ort_ops.ir.table import Autocast, register
from ort_ops.ir.value import Node, Value

DOMAIN = "ai.ort_ops"
INTERNAL_DOMAIN = "ai.ort_ops.internal"
DOMAINS = (DOMAIN, INTERNAL_DOMAIN)
_P = ParamSpec("_P")


@dataclass(frozen=True)
class Port:
    """An input or output.

    `types` holds "T" (the node's float type), "wide" (what T computes in: float64 for float64, else
    float32), the name of a type, or "any". An output has one.
    """

    name: str
    optional: bool = False
    types: tuple[str, ...] = ("T",)

    def allowed(self, float_type: dtypes.DataType | None) -> list[dtypes.DataType | None]:
        """Its types on a node of this float type; None for one that is not known."""
        tied = {"T": float_type, "wide": dtypes.wide(float_type), "any": None}
        return [tied[kind] if kind in tied else dtypes.parse(kind) for kind in self.types]


@dataclass(frozen=True)
class ValueCheck:
    """A test of input values, inside the graph, for where a kernel cannot raise.

    `message` is formatted with `index`, the first true position of the vector `bad`, and with `found`
    and `other`: vectors that are read at that position.
    """

    message: str
    bad: Value
    found: Value
    other: Value | None = None

    @property
    def vectors(self) -> list[Value]:
        return [each for each in (self.bad, self.found, self.other) if each is not None]


@dataclass(frozen=True)
class Operator:
    """Each function takes the inputs in order (None where omitted), then the attributes by name."""

    name: str
    domain: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    # Raises InputError for shapes or attributes that are wrong. Takes values or arrays.
    check: Callable[..., object]
    # Each output, from float64 and int64 arrays.
    reference: Callable[..., Sequence[np.ndarray]]
    # Each output, from values, in standard operators. It may be of a wider float type.
    decompose: Callable[..., Sequence[Value]]
    # The shape of each output, from values.
    shapes: Callable[..., Sequence[Shape | None]] = lambda first, *others, **attributes: [first.shape]
    attributes: Mapping[str, Any] = field(default_factory=dict)  # with their defaults
    value_checks: Callable[..., Sequence[ValueCheck]] = lambda *inputs, **attributes: ()
    autocast: Autocast = "never"  # concerns the ports of type T
    # The inputs whose contents may decide the outputs' shapes; None for all that hold integers.
    sized_by: tuple[str, ...] | None = None
    # Whether the kernels take the inputs and outputs of many such nodes, one after the other, as one node.
    repeats: bool = False
    # How many outputs the kernels may write over the inputs at the same positions.
    in_place: int = 0
    # Whether the first input may be given in a half type without changing the type of any other port.
    takes_halves: bool = False
    has_kernels: bool = True  # if not, a pass replaces it before any session is opened

    def arguments(self, node: Node) -> tuple[list[Value | None], dict[str, Any]]:
        """The node's inputs and attributes, as the functions above take them."""
        inputs = [node.optional(index) for index in range(len(self.inputs))]
        return inputs, {name: node.attribute(name) for name in self.attributes}

    def __call__(self, *inputs: Any, name: str | None = None, **attributes: Any) -> list[Value]:
        """Add a node, and return all its outputs. Those that nothing reads are never computed."""
        builder = next((value.builder for value in inputs if isinstance(value, Value)), None)
        if builder is None:
            raise InputError(f"{self.name} builds a graph node, so it needs a value from an ort_ops.Builder.")
        return builder.node(self.name, inputs, attributes, domain=self.domain, name=name).outputs

    def expand(self, node: Node) -> list[Value]:
        """Add the node's decomposition to the graph."""
        inputs, attributes = self.arguments(node)
        return self.typed(self.decompose(*inputs, **attributes), node.input(0))

    def typed(self, results: Sequence[Value], first: Value) -> list[Value]:
        """The results in their ports' types, given the first input."""
        pairs = zip(results, self.outputs, strict=True)
        return [result.astype(port.allowed(first.dtype)[0] or first) for result, port in pairs]

    def infer(self, node: Node) -> None:
        for output, port, shape in zip(node.outputs, self.outputs, self.validate(node), strict=True):
            output.dtype, output.shape = port.allowed(node.input(0).dtype)[0], shape

    def validate(self, node: Node) -> Sequence[Shape | None]:
        """Check the node as far as is known, and return the shapes of its outputs."""
        with blame(self.name, node.name):
            self._check_signature(node)
            inputs, attributes = self.arguments(node)
            self.check(*inputs, **attributes)
            return self.shapes(*inputs, **attributes)

    def _check_signature(self, node: Node) -> None:
        for kind, found, ports in (("inputs", node.inputs, self.inputs), ("outputs", node.outputs, self.outputs)):
            if len(found) > len(ports):
                raise InputError(f"has {len(found)} {kind}, but takes only {', '.join(port.name for port in ports)}.")
        for name in node.attributes:
            if name not in self.attributes:
                raise InputError(f"has no attribute {name!r}. {nearest(name, self.attributes)}")
            if type(node.attribute(name)) is not type(self.attributes[name]):
                needed = type(self.attributes[name]).__name__
                raise InputError(f"{name} is {node.attribute(name)!r}, but must be of type {needed}.")
        for index, port in enumerate(self.inputs):
            if node.optional(index) is None and not port.optional:
                raise InputError(f"{port.name} is required, but missing.")
        first, float_type = self.inputs[0].name, node.input(0).dtype
        if float_type is not None and float_type not in dtypes.FLOATS:
            raise InputError(
                f"{first} has type {dtypes.show(float_type)}, but needs float32, float64, float16 or bfloat16. Cast it."
            )
        for port, value in zip(self.inputs, node.inputs, strict=False):
            allowed = port.allowed(float_type)
            if value is not None and value.dtype not in (None, *allowed) and None not in allowed:
                names = [
                    f"{first}'s type, " * (kind == "T") + dtypes.show(dtype)
                    for kind, dtype in zip(port.types, allowed, strict=True)
                ]
                raise InputError(
                    f"{port.name} has type {dtypes.show(value.dtype)}, but needs {', or '.join(names)}. Cast it."
                )


def _registering(kind: Callable[_P, Operator]) -> Callable[_P, Operator]:
    return lambda *fields, **named: register(kind(*fields, **named))


define = _registering(Operator)


@contextmanager
def blame(op_type: str, node_name: str | None) -> Iterator[None]:
    """Name the node in any InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{op_type} '{node_name or ''}': {error}") from None


def check_same_shape(name: str, tensor: Any, other_name: str, shape: Shape | None) -> None:
    if tensor is not None and dims.shapes_differ(tensor.shape, shape):
        raise InputError(
            f"{name} has shape {dims.show(tensor.shape)}, but needs {other_name}'s shape, {dims.show(shape)}."
        )


def check_rank(name: str, tensor: Any, rank: int, or_more: bool = False, remedy: str = "") -> None:
    if tensor is None or tensor.shape is None:
        return
    if len(tensor.shape) < rank or (len(tensor.shape) > rank and not or_more):
        needed = f"{rank} or more" if or_more else rank
        raise InputError(f"{name} has shape {dims.show(tensor.shape)}, but needs rank {needed}. {remedy}".strip())
