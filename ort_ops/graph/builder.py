"""Builds a graph node by node, inferring types and shapes as it goes."""

from __future__ import annotations

import os
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ort_ops.errors import GradientError, InputError, ModelError, nearest
from ort_ops.graph import contents, control, dims, dtypes, export, files, inference, schemas
from ort_ops.graph.operator import DOMAINS
from ort_ops.graph.ragged import names, row_wise
from ort_ops.graph.ragged.tensor import RaggedValue, level_count, plain, with_levels
from ort_ops.graph.registry import EXPANSIONS, OPERATORS
from ort_ops.graph.value import Node, Value

OLDEST_OPSET = 18


class Builder:
    """A graph under construction. `g.Relu(x)` is short for `g.op("Relu", x)`."""

    def __init__(self, opset: int = OLDEST_OPSET) -> None:
        if opset < OLDEST_OPSET:
            raise ModelError(f"opset is {opset}, but a Builder needs {OLDEST_OPSET} or newer.")
        self.opsets = {"": opset}
        self.inputs: dict[str, Value] = {}
        self.initializers: dict[Value, ir.TensorProtocol] = {}
        self.nodes: list[Node] = []  # of the current scope
        self.named: dict[str, Value] = {}
        self.metadata: dict[str, str] = {}
        self.inferred: dict[tuple, dict[str, onnx.TypeProto]] = {}
        self._constants: ChainMap[tuple, Value] = ChainMap()
        self._unnamed_operators = 0

    def input(self, name: str, dtype: Any, shape: Sequence[int | str | None] | None, *, levels: int = 0) -> Any:
        """Add an input. A string in `shape` names a run-time size; equal names promise equal sizes.

        With `levels` it is a Ragged: `shape` is that of its rows, and each level adds an input `<name>.offsets.<i>`.
        """
        depth = level_count(levels, 0)
        sizes = None if shape is None else [int(size) if isinstance(size, np.integer) else size for size in shape]
        value = self.add_input(name, Value(self, dtypes.parse(dtype), sizes if sizes is None else _declared(sizes)))
        return with_levels(value, [self.input(names.of_level(name, level), "int64", [None]) for level in range(depth)])

    def weight(self, name: str, array: Any) -> Value:
        """Add a trainable initializer that starts as a copy of `array`."""
        start = np.array(array, dtype=None if isinstance(array, np.ndarray | np.generic) else np.float32, order="C")
        tensor = ir.tensor(start, name=name)
        tensor.metadata_props[export.WEIGHT_MARK] = "1"
        return self.add_initializer(name, tensor)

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
        if output.known is not None and contents.integers(output) is not None and plain(output) is output:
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
        if any(isinstance(value, RaggedValue) for value in inputs):
            rows = [plain(value) for value in inputs]
            added = self.node(op_type, rows, attributes, outputs, domain=domain, name=name, strict=strict)
            return row_wise.with_ragged_outputs(added, inputs)
        version = self.opsets.setdefault(domain, 1)
        schema, operator = schemas.find(op_type, domain, version), OPERATORS.get((domain, op_type))
        if operator is None and (domain in DOMAINS or (strict and not domain and schema is None)):
            standard = (each.name for each in onnx.defs.get_all_schemas() if schemas.find(each.name, domain, version))
            known = [*standard, *(each for owner, each in OPERATORS if owner == domain)]
            raise ModelError(f"Domain {domain!r}, version {version}, has no {op_type}. {nearest(op_type, known)}")
        given = {key: value for key, value in (attributes or {}).items() if value is not None}
        tracers = {key: _with_plain_results(given.pop(key)) for key in list(given) if callable(given[key])}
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
        self.nodes.append(node)
        return node

    def model(self, path: str | os.PathLike[str] | None = None, **outputs: Value) -> Any:
        """The ModelProto with these named outputs; with `path`, it is written there instead."""
        if not outputs or not all(isinstance(value, Value) and value.builder is self for value in outputs.values()):
            raise ModelError("model() takes this builder's values as named outputs, as in model(loss=value).")
        tensors: dict[str, Value] = {}
        for name, value in outputs.items():
            parts = value.to_dict(name) if isinstance(value, RaggedValue) else {name: value}
            for taken in parts.keys() & tensors.keys():
                raise ModelError(f"The output name {taken!r} is taken by a ragged output's offsets. Choose another.")
            tensors |= parts
        return files.deliver(self.export(tensors), path)

    # What follows serves the rest of the package, and is not public.

    def export(self, outputs: Mapping[str, Value]) -> ir.Model:
        """A model of the nodes that these outputs need, with our operators' functions."""
        return export.to_model(self, outputs)

    def add_input(self, name: str, value: Value) -> Value:
        self.inputs[name] = self._claim(name, value)
        return value

    def add_initializer(self, name: str, tensor: ir.TensorProtocol, overridable: bool = False) -> Value:
        """An initializer. One that is `overridable` is an input too, with the tensor as its default."""
        value = self._claim(name, Value(self, tensor.dtype, tuple(tensor.shape.numpy())))
        self.initializers[value] = tensor
        if overridable:
            self.inputs[name] = value
        else:
            value.known = _known(tensor)
        return value

    def name(self, value: Value, name: str) -> Value:
        """The value under this name; an Identity of it if it has another."""
        return self._claim(name, value if value.name is None else self.node("Identity", [value]).output)

    def alias(
        self, op_type: str, domain: str, inputs: list[Any], attributes: Any, name: str | None, results: list[Value]
    ) -> Node:
        """A node that computes nothing, so that one gradient rule can span the nodes that made `results`."""
        node = Node(
            self, op_type, domain, inputs, attributes, name, [value.like() for value in results], aliased=results
        )
        for output in node.outputs:
            output.producer = node
        self.nodes.append(node)
        return node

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
                node.output.known = _known(tensor)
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


def _with_plain_results(tracer: control.Tracer) -> control.Tracer:
    return lambda *arguments: [plain(result) for result in tracer(*arguments)]


def _declared(sizes: Sequence[object]) -> dims.Shape:
    return tuple(map(dims.of_input, sizes))


def _known(tensor: ir.TensorProtocol) -> np.ndarray | None:
    if tensor.size > contents.LARGEST or tensor.dtype == dtypes.DataType.STRING:
        return None
    return contents.of_constant(tensor.numpy())


def _like_default(value: Any, default: Any) -> Any:
    return float(value) if isinstance(default, float) and isinstance(value, int | np.integer) else value
