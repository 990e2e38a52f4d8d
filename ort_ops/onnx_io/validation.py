"""Checks what a model declares against what it holds and against our limits, before anything is allocated for it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import onnx
import onnx_ir

from ort_ops import limits
from ort_ops.errors import ModelError
from ort_ops.ir.operator import DOMAINS

TOO_DEEP = f"nests subgraphs more than {limits.DEEPEST_SUBGRAPH} deep, which is the limit. Flatten its control flow."


def check(model: onnx.ModelProto, label: str) -> None:
    try:
        walk = _Walk(model)
        inlined = walk.graph(model.graph, 0, ()).inlined
        for function in model.functions:  # those that nothing calls are read and written too
            walk.function(function, 0, ())
        if inlined > limits.MOST_INLINED:
            raise ModelError(
                f"has functions whose calls expand to {inlined:,} nodes, but the limit is {limits.MOST_INLINED:,}. "
                "Write what repeats as a Loop."
            )
    except ModelError as error:
        raise ModelError(f"{label} {error}") from None


def _check_tensor(tensor: onnx.TensorProto, name: str) -> None:
    def damaged(fault: str) -> ModelError:
        return ModelError(f"is damaged: its tensor {name!r} {fault}. Download or export it again.")

    if len(tensor.dims) > limits.MOST_AXES:
        raise damaged(f"has {len(tensor.dims)} axes, and the limit is {limits.MOST_AXES}")
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        raise damaged(f"has the type {tensor.data_type}, which onnx {onnx.__version__} does not know")
    shape, dtype = list(tensor.dims), onnx_ir.DataType(tensor.data_type)
    count = math.prod(shape)
    if min(shape, default=0) < 0 or (not count and limits.extent(shape) > limits.MOST_EMPTY):
        raise damaged(f"declares the shape {shape}")
    is_external = tensor.data_location == onnx.TensorProto.EXTERNAL
    if dtype.is_string():
        held, needed, unit = 0 if is_external else len(tensor.string_data), count, "strings"
    else:
        needed, unit = -(-count * dtype.bitwidth // 8), "bytes"
        if is_external:  # the file's size is checked once it is found
            stated = {entry.key: entry.value for entry in tensor.external_data}
            for key in ("offset", "length"):
                if not (text := stated.get(key, "0")).strip().isdecimal() or len(text) > 20:
                    raise damaged(f"has the {key} {text[:40]!r} in its data file")
            held = int(stated.get("length", "0")) or needed
        elif tensor.HasField("raw_data"):
            held = len(tensor.raw_data)
        else:
            held, unit = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type))), "numbers"
            needed = needed if dtype.bitwidth in (2, 4) else count * (2 if dtype.numpy().kind == "c" else 1)
    if held != needed:
        raise damaged(f"declares the shape {shape}, which takes {needed:,} {unit}, but holds {held:,}")


@dataclass
class _Size:
    """What some nodes amount to once their calls are inlined."""

    nodes: int = 0
    inlined: int = 0  # those of them that come from functions
    depth: int = 0  # of subgraphs
    calls: int = 0  # the longest chain

    def include(self, inner: _Size, depth: int = 0) -> None:
        self.nodes, self.inlined = self.nodes + inner.nodes, self.inlined + inner.inlined
        self.depth, self.calls = max(self.depth, inner.depth + depth), max(self.calls, inner.calls)


def _key(proto: onnx.NodeProto | onnx.FunctionProto, name: str) -> tuple[str, str, str]:
    return "" if proto.domain == "ai.onnx" else proto.domain, name, proto.overload


class _Walk:
    """Visits each function once, however often it is called."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {_key(each, each.name): each for each in model.functions}
        self._sizes: dict[tuple[str, str, str], _Size] = {}

    def graph(self, graph: onnx.GraphProto, depth: int, callers: tuple) -> _Size:
        if depth > limits.DEEPEST_SUBGRAPH:
            raise ModelError(TOO_DEEP)
        if graph.sparse_initializer:
            raise ModelError("has sparse initializers, which are not supported. Make them dense.")
        for tensor in graph.initializer:
            _check_tensor(tensor, tensor.name)
        return self._nodes(graph.node, depth, callers)

    def function(self, function: onnx.FunctionProto, depth: int, callers: tuple) -> _Size:
        key = _key(function, function.name)
        if key in callers:
            raise ModelError(f"is not valid: its function {function.name} calls itself.")
        if key not in self._sizes and len(callers) <= limits.DEEPEST_CALL:
            size = self._nodes(function.node, depth, (*callers, key))
            self._attributes(size, function.attribute_proto, function.name, depth, (*callers, key))
            self._sizes[key] = _Size(size.nodes, size.nodes, size.depth, size.calls + 1)
        if key not in self._sizes or self._sizes[key].calls > limits.DEEPEST_CALL + 1:
            raise ModelError(f"nests calls of functions more than {limits.DEEPEST_CALL} deep. Inline them.")
        if depth + self._sizes[key].depth > limits.DEEPEST_SUBGRAPH:
            raise ModelError(TOO_DEEP)
        return self._sizes[key]

    def _nodes(self, nodes: Iterable[onnx.NodeProto], depth: int, callers: tuple) -> _Size:
        size = _Size()
        for node in nodes:
            size.nodes += 1
            function = self._functions.get(_key(node, node.op_type))
            if function is not None:
                called = self.function(function, depth, callers)
                if node.domain not in DOMAINS:  # ours are never inlined
                    size.include(called)
            self._attributes(size, node.attribute, node.name or next(iter(node.output), ""), depth, callers)
        return size

    def _attributes(
        self, size: _Size, attributes: Iterable[onnx.AttributeProto], owner: str, depth: int, callers: tuple
    ) -> None:
        """Check these, and add their subgraphs to `size`."""
        for each in attributes:
            if each.type in (each.SPARSE_TENSOR, each.SPARSE_TENSORS):
                raise ModelError(f"has a sparse tensor in {owner!r}, which is not supported. Make it dense.")
            if each.type in (each.TENSOR, each.TENSORS) and not each.ref_attr_name:
                for tensor in [each.t] if each.type == each.TENSOR else each.tensors:
                    _check_tensor(tensor, owner)
            elif each.type in (each.GRAPH, each.GRAPHS):
                if each.ref_attr_name:
                    raise ModelError("hands a subgraph to a function, which is not supported. Inline that function.")
                for graph in [each.g] if each.type == each.GRAPH else each.graphs:
                    size.include(self.graph(graph, depth + 1, callers), depth=1)
