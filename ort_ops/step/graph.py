"""A finished step, or its counterpart for evaluation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir

from ort_ops.ir import INTERNAL_DOMAIN, Graph, Node, Value
from ort_ops.ir.redundancy import remove_identities
from ort_ops.onnx_io.export import to_model
from ort_ops.passes.program import Program, import_model
from ort_ops.step import layout
from ort_ops.step.layout import Description


@dataclass
class StepGraph:
    """It holds no weights: the state and the model's frozen initializers are among its inputs."""

    builder: Graph
    outputs: dict[str, Value]
    description: Description
    ir_version: int
    stored: bytes | None = None  # the file that it was read from

    @staticmethod
    def of(program: Program, outputs: Mapping[str, Value], description: Description) -> StepGraph:
        """Takes the program's graph over."""
        g = program.builder
        found = remove_identities(g, outputs)
        for value, tensor in list(g.initializers.items()):
            if value.name in program.source.graph.initializers:
                del g.initializers[value]
                if value.uses or value in g.roots:
                    g.inputs[str(value.name)], value.shape = value, tuple(tensor.shape.numpy())
        g.metadata.update(description.to_metadata())
        for node, remark in g.remarks.items():
            node.miss = remark.text if remark.is_miss else None
        g.remarks.clear()
        return StepGraph(g, found, description, program.source.ir_version)

    @staticmethod
    def read(stored: bytes, model: onnx_ir.Model) -> StepGraph:
        """From what `to_bytes` gave, and the model that the step was made for."""
        step = onnx_ir.serde.deserialize_model(onnx.ModelProto.FromString(stored))
        description = Description.from_metadata(step.metadata_props)
        for value in list(step.graph.inputs):
            if value.name not in description.batch and not layout.is_state(value.name):
                step.graph.inputs.remove(value)
                value.const_value = model.graph.initializers[str(value.name)].const_value
                step.graph.register_initializer(value)
        program = replace(import_model(step), source=model)
        return replace(StepGraph.of(program, program.outputs, description), ir_version=step.ir_version, stored=stored)

    def to_bytes(self) -> bytes:
        return self.stored or onnx_ir.serde.serialize_model(self.to_model(INTERNAL_DOMAIN)).SerializeToString()

    def to_model(self, bare_domain: str | None = None, nodes: list[Node] | None = None) -> onnx_ir.Model:
        model = to_model(self.builder, self.outputs, bare_domain, nodes)
        model.ir_version = max(model.ir_version, self.ir_version)
        return model

    def linked(self, model: onnx_ir.Model, state: Mapping[str, np.ndarray] | None = None) -> StepGraph:
        """A copy with the model's frozen weights as constants, and `state` as its inputs' defaults."""
        g, twins = self.builder.copy()
        for name, value in list(g.inputs.items()):
            if state is not None and name in state:
                g.initializers[value] = onnx_ir.Tensor(state[name], name=name)
            elif name not in self.description.batch and not layout.is_state(name):
                tensor = model.graph.initializers[name].const_value
                assert tensor is not None
                g.initializers[g.inputs.pop(name)] = tensor
        return replace(
            self, builder=g, outputs={name: twins[value] for name, value in self.outputs.items()}, stored=None
        )
