"""Builds a program again, node by node, for the passes that change the types or shapes of its values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ort_ops.builder import Builder
from ort_ops.ir import Node, Value, control
from ort_ops.passes.program import Program


class Replay:
    def __init__(self, program: Program) -> None:
        self.program, old = program, program.builder
        self.g = Builder(old.opsets[""])
        self.g.opsets.update(old.opsets)
        self.twins: dict[Any, Any] = {None: None}  # of the old values
        for value, tensor in old.initializers.items():
            self.twins[value] = self.g.add_initializer(str(value.name), tensor, overridable=value.name in old.inputs)
        self.fed = {name: value for name, value in old.inputs.items() if value not in old.initializers}

    def add_input(self, name: str) -> Value:
        """One of `fed` again, with the same type and shape."""
        old = self.fed[name]
        return self.g.add_input(name, Value(self.g, old.dtype, old.shape))

    def copy(self, node: Node, operands: Sequence[Value | None], **attributes: Any) -> list[Value]:
        """The node on other values: one for each of its `reads`."""
        self.g.layer = node.layer
        count = len(operands) - len(node.reads) + len(node.inputs)  # there may be more inputs than the node had
        inputs, hidden = operands[:count], operands[count:]
        stand_ins = dict(zip(node.reads[len(node.inputs) :], hidden, strict=False))
        return control.copied(self.g, node, inputs, stand_ins, attributes).outputs

    def keep_name(self, old: Value, new: Value) -> None:
        if old.name is not None and old.name not in self.g.named:
            self.g.name(new, old.name)

    def finish(self, outputs: Mapping[str, Value]) -> Program:
        g = self.g
        named = {name: g.named[name] if name in g.named else g.name(x, name) for name, x in outputs.items()}
        self.g.roots = set(named.values())
        return replace(self.program, builder=self.g, outputs=named)
