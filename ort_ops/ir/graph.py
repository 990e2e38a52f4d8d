"""A graph: it grows node by node, infers types and shapes as it goes, and knows who reads each value."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir

from ort_ops.errors import GradientError, InputError, ModelError, nearest
from ort_ops.ir import contents, control, dims, dtypes, inference, schemas
from ort_ops.ir.operator import DOMAINS
from ort_ops.ir.table import EXPANSIONS, OPERATORS
from ort_ops.ir.value import Body, Node, Value

OLDEST_OPSET = 18
RELEASED = "model/"


class Remark(NamedTuple):
    """What a pattern has to say of a node."""

    text: str
    is_miss: bool = False


class Graph:
    """`g.Relu(x)` is short for `g.op("Relu", x)`. Users get the subclass Builder."""

    def __init__(self, opset: int = OLDEST_OPSET) -> None:
        if opset < OLDEST_OPSET:
            raise ModelError(f"opset is {opset}, but a Builder needs {OLDEST_OPSET} or newer.")
        self.opsets = {"": opset}
        self.inputs: dict[str, Value] = {}
        self.initializers: dict[Value, onnx_ir.TensorProtocol] = {}
        self.nodes: list[Node] = []  # of the current scope
        self.roots: set[Value] = set()  # what passes must keep computing; these values are never swapped for others
        self.remarks: dict[Node, Remark] = {}
        self.layer = ""  # what new nodes serve
        self.named: dict[str, Value] = {}
        self.metadata: dict[str, str] = {}
        self.inferred: dict[tuple, dict[str, onnx.TypeProto]] = {}
        self._constants: ChainMap[tuple, Value] = ChainMap()
        self._unnamed_operators = 0

    def input(self, name: str, dtype: Any, shape: Sequence[int | str | None] | None) -> Any:
        """Add an input. A string in `shape` names a run-time size; equal names promise equal sizes."""
        sizes = None if shape is None else [int(size) if isinstance(size, np.integer) else size for size in shape]
        return self.add_input(name, Value(self, dtypes.parse(dtype), sizes if sizes is None else _declared(sizes)))

    def constant(self, value: Any, dtype: Any = None) -> Value:
        """A constant, which never trains. Python floats become float32 unless `dtype` says otherwise."""
        array = np.asarray(value)
        if dtype is not None:
            wanted = dtypes.parse(dtype)
            if wanted.is_integer() and array.dtype.kind == "f" and not np.array_equal(array, np.trunc(array)):
                raise InputError(f"{value!r} is not {dtypes.show(wanted)}. Convert the other operand with astype.")
            with np.errstate(over="ignore"):
                array = array.astype(wanted.numpy())
        elif array.dtype == np.float64 and not isinstance(value, np.ndarray):
            array = array.astype(np.float32 if array.size else np.int64)
        if array.size > contents.LARGEST:
            return self.node("Constant", [], {"value": array.copy()}).output
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.node("Constant", [], {"value": array.copy()}).output
        return self._constants[key]

    def op(self, op_type: str, *inputs: Any, domain: str = "", name: str | None = None, **attributes: Any) -> Value:
        """Add a node and return its first output. Numbers, lists and arrays become constants."""
        output = self.node(op_type, inputs, attributes, domain=domain, name=name).output
        if output.known is not None and contents.integers(output) is not None and type(output) is Value:
            return self.constant(output.known, output.dtype)
        return output

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        if not op_type[0].isupper():
            raise AttributeError(f"'Builder' object has no attribute {op_type!r}")
        return partial(self.op, op_type)

    def node(
        self,
        op_type: str,
        inputs: Sequence[Any],
        attributes: Mapping[str, Any] | None = None,
        outputs: int = 1,
        *,
        domain: str = "",
        name: str | None = None,
        strict: bool = True,
    ) -> Node:
        """Add a node with any number of outputs. An attribute that is a graph is given as a function.

        Without `strict`, a standard node whose inputs seem not to fit is left for ONNX Runtime to judge.
        """
        version = self.opsets.setdefault(domain, 1)
        schema, operator = schemas.find(op_type, domain, version), OPERATORS.get((domain, op_type))
        if operator is None and (domain in DOMAINS or (strict and not domain and schema is None)):
            standard = (each.name for each in onnx.defs.get_all_schemas() if schemas.find(each.name, domain, version))
            known = [*standard, *(each for owner, each in OPERATORS if owner == domain)]
            raise ModelError(f"Domain {domain!r}, version {version}, has no {op_type}. {nearest(op_type, known)}")
        given = {key: value for key, value in (attributes or {}).items() if value is not None}
        tracers = {key: self._traced(given.pop(key)) for key in list(given) if callable(given[key])}
        if operator is not None:
            outputs = max(outputs, len(operator.outputs))
            name = name or self._operator_name(op_type)
            given = {key: _like_default(value, operator.attributes.get(key)) for key, value in given.items()}
        converted = {key: schemas.attribute(key, value, schema) for key, value in given.items()}
        node = Node(self, op_type, domain, self._operands(op_type, domain, inputs), converted, name)
        node.outputs = [Value(self) for _ in range(outputs)]
        for output in node.outputs:
            output.producer = node
        if operator is not None:
            operator.infer(node)
        elif tracers:
            if domain or op_type not in control.TRACED:
                raise ModelError(f"{node} holds a subgraph, which only {', '.join(control.TRACED)} may do here.")
            control.TRACED[op_type](node, tracers)
        else:
            self._infer(node, schema, strict)
        return self.append(node)

    # What follows serves the rest of the package, and is not public.

    @property
    def is_in_body(self) -> bool:
        return len(self._constants.maps) > 1

    def append(self, node: Node) -> Node:
        """Put a finished node at the end of the current scope."""
        node.layer = node.layer or self.layer
        for output in node.outputs:
            output.producer = node
        if not self.is_in_body:
            node.link()
        self.nodes.append(node)
        return node

    def replace_all_uses(self, stand_ins: Mapping[Value, Value]) -> None:
        """Have each value's readers read its stand-in, which takes its name too. Its old producer must go.

        A root, or a value of which more is known than of its stand-in, stays as an Identity of that.
        """
        swapped = {}
        for old, new in stand_ins.items():
            is_alike = (old.dtype, old.shape) == (new.dtype, new.shape) and (old.known is None or new.known is not None)
            if old in self.roots or self.is_in_body or not is_alike:
                self.append(Node(self, "Identity", "", [new], {}, outputs=[old]))
                continue
            swapped[old] = new
            if old.name is not None and new.name is None:
                new.name, self.named[old.name] = old.name, new
        for node in dict.fromkeys(node for old in swapped for node in old.uses):
            with node.relinked():
                node.substitute(swapped)

    def infer_again(self, node: Node) -> None:
        """For when more is known of its inputs. Raises InputError if they no longer fit."""
        for output in node.outputs:
            output.shape = output.known = None
        if node.operator is not None:
            return node.operator.infer(node)
        schema = schemas.find(node.op_type, node.domain, self.opsets.get(node.domain))
        self._infer(node, schema, strict=True)

    @staticmethod
    def contents_of(tensor: onnx_ir.TensorProtocol) -> np.ndarray | None:
        """What is `known` of a value that holds this tensor."""
        if tensor.size > contents.LARGEST or tensor.dtype == dtypes.DataType.STRING:
            return None
        return contents.of_constant(tensor.numpy())

    def release(self, name: str) -> None:
        """Free a name that the model uses inside, by putting a prefix before it."""
        value, moved = self.named.pop(name), RELEASED + name
        if name in self.inputs or value in self.initializers:
            raise ModelError(
                f"The model's input or weight {name!r} has a name that is needed for a new value. Rename it."
            )
        while moved in self.named:
            moved = RELEASED + moved
        value.name, self.named[moved] = moved, value

    def copy(self) -> tuple[Graph, dict[Any, Any]]:
        """A graph that passes can change apart from this one, and its twin of each value."""
        g = type(self)(self.opsets[""])
        twins: dict[Any, Any] = {None: None}

        def copied(values: Sequence[Any]) -> list[Any]:
            for value in values:
                if value not in twins:
                    twin = twins[value] = Value(g, value.dtype, value.shape)
                    twin.name, twin.known, twin.container = value.name, value.known, value.container
            return [twins[value] for value in values]

        def add(nodes: Sequence[Node]) -> None:
            for node in nodes:
                bodies = {}
                for name, body in node.bodies.items():
                    with g.scope() as inner:
                        add(body.nodes)
                    bodies[name] = Body(copied(body.inputs), inner, copied(body.outputs))
                inputs, outputs, aliased = copied(node.inputs), copied(node.outputs), copied(node.aliased)
                g.append(replace(node, builder=g, inputs=inputs, outputs=outputs, bodies=bodies, aliased=aliased))

        add(self.nodes)
        g.inputs = dict(zip(self.inputs, copied(list(self.inputs.values())), strict=True))
        g.initializers = dict(zip(copied(list(self.initializers)), self.initializers.values(), strict=True))
        g.named = {name: twins[value] for name, value in self.named.items() if value in twins}
        g.opsets, g.metadata, g.roots = dict(self.opsets), dict(self.metadata), set(copied(list(self.roots)))
        return g, twins

    def add_input(self, name: str, value: Value) -> Value:
        self.inputs[name] = self._claim(name, value)
        return value

    def add_initializer(self, name: str, tensor: onnx_ir.TensorProtocol, overridable: bool = False) -> Value:
        """An initializer. One that is `overridable` is an input too, with the tensor as its default."""
        value = self._claim(name, Value(self, tensor.dtype, tuple(tensor.shape.numpy())))
        self.initializers[value] = tensor
        if overridable:
            self.inputs[name] = value
        else:
            value.known = self.contents_of(tensor)
        return value

    def name(self, value: Value, name: str) -> Value:
        """The value under this name; an Identity of it if it has another."""
        return self._claim(name, value if value.name is None else self.node("Identity", [value]).output)

    def alias(
        self, op_type: str, domain: str, inputs: list[Any], attributes: Any, name: str | None, results: list[Value]
    ) -> Node:
        """A node that computes nothing, so that one gradient rule can span the nodes that made `results`."""
        outputs = [value.like() for value in results]
        return self.append(Node(self, op_type, domain, inputs, attributes, name, outputs, aliased=results))

    def operand(self, operand: Any, like: Value) -> Value:
        """A value as it is; anything else as a constant of the type of `like`."""
        if isinstance(operand, Value):
            return operand
        if like.dtype is None:
            return self.constant(np.asarray(operand)).astype(like)
        return self.constant(operand, like.dtype)

    def vector(self, *parts: Any) -> Value:
        """Join integers, lists, and integer scalars and vectors into one int64 vector."""
        pieces: list[Any] = []
        for part in parts:
            for entry in part if isinstance(part, list | tuple | range) else [part]:
                if isinstance(entry, Value):
                    piece = entry.astype(dtypes.INT64)
                    pieces.append(piece if piece.rank == 1 else self.op("Reshape", piece, [-1]))
                elif pieces and isinstance(pieces[-1], list):
                    pieces[-1].append(entry)
                else:
                    pieces.append([entry])
        values = [piece if isinstance(piece, Value) else self.constant(piece, dtypes.INT64) for piece in pieces or [[]]]
        return values[0] if len(values) == 1 else self.op("Concat", *values, axis=0)

    @contextmanager
    def scope(self) -> Iterator[list[Node]]:
        """Collect new nodes apart from the graph, for the body of a control-flow node."""
        outer = self.nodes, self._constants
        self.nodes, self._constants = [], self._constants.new_child()
        try:
            yield self.nodes
        finally:
            self.nodes, self._constants = outer

    def default_attributes(self, op_type: str, domain: str) -> Mapping[str, Any]:
        operator = OPERATORS.get((domain, op_type))
        return operator.attributes if operator else schemas.defaults(op_type, domain, self.opsets.get(domain))

    def _traced(self, tracer: control.Tracer) -> control.Tracer:
        return tracer

    def _claim(self, name: str, value: Value) -> Value:
        if not isinstance(name, str) or not name or name in self.named:
            raise ModelError(f"The name {name!r} is taken or empty. Each value needs a name of its own.")
        value.name, self.named[name] = name, value
        return value

    def _operator_name(self, op_type: str) -> str:
        self._unnamed_operators += 1
        return f"{op_type}_{self._unnamed_operators}"

    def _operands(self, op_type: str, domain: str, inputs: Sequence[Any]) -> list[Value | None]:
        """Turn numbers into constants of the type that the operator ties them to."""
        operands = list(inputs)
        while operands and operands[-1] is None and op_type != "Loop":
            operands.pop()
        for index, operand in enumerate(operands):
            if isinstance(operand, Value):
                if operand.builder is not self:
                    raise ModelError(f"{op_type}: input {index} belongs to another Builder.")
            elif operand is not None:
                operator = OPERATORS.get((domain, op_type))
                kinds = schemas.input_kinds(op_type, domain, self.opsets[domain])
                kinds = tuple(port.types[0] for port in operator.inputs) if operator else kinds or ("",)
                kinds += kinds[-1:] * len(operands)
                tied = (v for v, kind in zip(inputs, kinds, strict=False) if kind == kinds[index] != "")
                like = next((value for value in tied if isinstance(value, Value)), None)
                operands[index] = self.constant(operand) if like is None else self.operand(operand, like)
        return operands

    def _infer(self, node: Node, schema: onnx.defs.OpSchema | None, strict: bool) -> None:
        if node.op_type == "Constant" and not node.domain:
            if "sparse_value" not in node.attributes:
                tensor = schemas.constant_tensor(node.attributes)
                node.output.dtype, node.output.shape = tensor.dtype, tuple(tensor.shape.numpy())
                node.output.known = self.contents_of(tensor)
        elif schema is not None:
            if strict:
                schemas.check_signature(node, schema)
            try:
                inference.infer(node, schema)
            except (ValueError, IndexError) as error:
                if strict:
                    found = (f"{dtypes.show(v.dtype)}{dims.show(v.shape)}" for v in node.inputs if v is not None)
                    raise InputError(f"{node}: cannot take {', '.join(found)}: {error}.") from None
        elif expand := EXPANSIONS.get((node.domain, node.op_type)):
            try:
                with self.scope():
                    results = expand(node)
            except (GradientError, InputError):
                return  # reported if a gradient has to pass through this node
            for output, result in zip(node.outputs, results, strict=False):
                if result is not None:
                    output.dtype, output.shape = result.dtype, result.shape


def _declared(sizes: Sequence[object]) -> dims.Shape:
    return tuple(map(dims.of_input, sizes))


def _like_default(value: Any, default: Any) -> Any:
    return float(value) if isinstance(default, float) and isinstance(value, int | np.integer) else value
