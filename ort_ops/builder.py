"""The graph as users hold it: it takes ragged values too, and writes itself as a model."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir

from ort_ops.errors import ModelError
from ort_ops.ir import Graph, Node, Value, control
from ort_ops.onnx_io import export, files
from ort_ops.ragged import names, row_wise
from ort_ops.ragged.tensor import RaggedValue, level_count, plain, with_levels


class Builder(Graph):
    """A graph under construction. `g.Relu(x)` is short for `g.op("Relu", x)`."""

    def input(self, name: str, dtype: Any, shape: Sequence[int | str | None] | None, *, levels: int = 0) -> Any:
        """Add an input. A string in `shape` names a run-time size; equal names promise equal sizes.

        With `levels` it is a Ragged: `shape` is that of its rows, and each level adds an input `<name>.offsets.<i>`.
        """
        depth, value = level_count(levels, 0), super().input(name, dtype, shape)
        return with_levels(value, [self.input(names.of_level(name, level), "int64", [None]) for level in range(depth)])

    def weight(self, name: str, array: Any) -> Value:
        """Add a trainable initializer that starts as a copy of `array`."""
        start = np.array(array, dtype=None if isinstance(array, np.ndarray | np.generic) else np.float32, order="C")
        tensor = onnx_ir.tensor(start, name=name)
        tensor.metadata_props[export.WEIGHT_MARK] = "1"
        return self.add_initializer(name, tensor)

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
        """Add a node with any number of outputs. An attribute that is a graph is given as a function."""
        if not any(isinstance(value, RaggedValue) for value in inputs):
            return super().node(op_type, inputs, attributes, outputs, domain=domain, name=name, strict=strict)
        rows = [plain(value) for value in inputs]
        added = super().node(op_type, rows, attributes, outputs, domain=domain, name=name, strict=strict)
        return row_wise.with_ragged_outputs(added, inputs)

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

    def export(self, outputs: Mapping[str, Value]) -> onnx_ir.Model:
        return export.to_model(self, outputs)

    def _traced(self, tracer: control.Tracer) -> control.Tracer:
        return lambda *arguments: [plain(result) for result in tracer(*arguments)]
