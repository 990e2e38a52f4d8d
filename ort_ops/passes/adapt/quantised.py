"""Quantisation-aware training: the model's integer arithmetic, simulated in floats that a gradient can cross.

A quantised activation becomes its levels as floats. A quantised weight `w` gets a float master `w.float`, which is
rounded with the file's own scales on each step, and on export. Rounding passes its gradient straight through.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir

from ort_ops.errors import ModelError, some
from ort_ops.ir import Kind, Node, Value, all_nodes, dtypes, origin
from ort_ops.ir.dtypes import DataType
from ort_ops.ir.table import MICROSOFT, RULES
from ort_ops.passes.adapt.qlinear import OPERATORS
from ort_ops.passes.adapt.replay import Replay
from ort_ops.passes.canonicalise.straight_through import rounded
from ort_ops.passes.model import edits
from ort_ops.passes.program import Program

_MOVES = ("Clip", "Concat", "Max", "Min", "Pad", "ReduceMax", "Relu", "Resize", "Split", "Where")  # as views do
_NARROW_RANGE = 64  # to which `reduce_range` holds weights, lest pairs of products overflow on processors without VNNI
_DYNAMIC = ("ConvInteger", "DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulInteger")


def _limits(dtype: DataType | None) -> tuple[int, int]:
    if dtype is None or not dtype.is_integer():
        raise ModelError(
            f"`qat` takes integer types, but the model rounds to {dtypes.show(dtype)}. Use the float model."
        )
    return int((info := ml_dtypes.iinfo(dtype.numpy())).min), int(info.max)


def _laid_along(numbers: np.ndarray, shape: Sequence[Any], axis: int, block: int) -> np.ndarray:
    """Scales or zero points, in a shape that broadcasts against the tensor."""
    if numbers.size == 1:
        return numbers.reshape(())
    if block:
        return np.take(numbers, np.arange(shape[axis]) // block, axis)
    return numbers.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))


@dataclass(frozen=True)
class _Master:
    name: str  # of the integers
    scale: np.ndarray
    zero: np.ndarray
    limits: tuple[int, int]

    def write(self, model: onnx_ir.Model, weights: Mapping[str, np.ndarray]) -> None:
        if (master := weights.get(f"{self.name}.float")) is not None:
            levels = np.rint(master / self.scale).astype(np.float64) + self.zero
            edits.set_contents(model.graph.initializers[self.name], levels.clip(*self.limits).astype(np.int64))


class Simulation(Replay):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.levels: dict[Value | None, Value] = {}
        self.masters: dict[str, _Master] = {}

    @staticmethod
    def stored(value: Value | None) -> np.ndarray | None:
        if value is None:
            return np.zeros(())
        node, tensor = (value := origin(value)).producer, value.builder.initializers.get(value)
        tensor = node.attribute("value") if node is not None and node.is_a("Constant") else tensor
        return None if tensor is None else tensor.numpy()

    def exact(self, old: Any) -> Any:
        return self.levels[old].astype(old.dtype) if old in self.levels else self.twins[old]

    def as_floats(self, old: Any) -> Value:
        return self.levels[old] if old in self.levels else self.twins[old].astype(dtypes.FLOAT)

    def _setting(self, node: Node, old: Value | None, like: Value, axis: int) -> Any:
        if (numbers := self.stored(old)) is not None and (numbers.size == 1 or like.shape):
            return _laid_along(numbers.astype(np.float32), like.shape or (), axis, node.attribute("block_size", 0))
        if old is None or old.shape not in ((), (1,)):
            raise ModelError(
                f"`qat` needs the scales of {node} to be stored, or single numbers. Quantise it statically."
            )
        return self.exact(old).astype(dtypes.FLOAT)

    def quantise(self, node: Node, x: Value, scale: Any, zero: Any, dtype: DataType | None, axis: int = 1) -> Value:
        steps = x.astype(dtypes.FLOAT) / self._setting(node, scale, x, axis)
        found = self.g.Clip(rounded(steps) + self._setting(node, zero, x, axis), *map(float, _limits(dtype)))
        if ("", "QuantizeLinear") not in RULES:
            return found
        inputs = [x, self.twins[scale], self.twins[zero]]
        return self.g.alias(
            "QuantizeLinear", "", inputs, {"axis": onnx_ir.AttrInt64("axis", axis)}, node.name, [found]
        ).output

    def dequantise(self, node: Node, first: int, axis: int = 1) -> Value:
        """From the node's inputs: the integers, their scale and their zero point."""
        old = node.input(first)
        scale, zero = (self._setting(node, node.optional(first + each), old, axis) for each in (1, 2))
        return self.real(node, old, scale, zero)

    def real(self, node: Node, old: Value, scale: Any, zero: Any) -> Value:
        source = origin(old)
        is_weight = source in source.builder.initializers and source.shape and not isinstance(scale, Value)
        if not is_weight or isinstance(zero, Value) or not self._has_master(node, source, scale, zero):
            return (self.as_floats(old) - zero) * scale
        master = self.masters[str(source.name)]
        steps = self.g.Div(self.g.named[f"{source.name}.float"], scale, name=_reader_name(node))
        return (self.g.Clip(rounded(steps) + zero, *map(float, master.limits)) - zero) * scale

    def _has_master(self, node: Node, source: Value, scale: np.ndarray, zero: np.ndarray) -> bool:
        name, (low, high) = str(source.name), _limits(source.dtype)
        if name not in self.masters:
            levels = source.builder.initializers[source].numpy().astype(np.float64)
            if levels.size == 1 and node.op_type not in ("QLinearConv", "QGemm") and source.dtype != DataType.INT32:
                return False  # a constant of some formula
            if source.dtype == DataType.INT8 and not zero.any():
                largest = abs(levels).max(initial=0)
                high = _NARROW_RANGE if largest == _NARROW_RANGE else high
                low = -high if largest <= high else low
            self.masters[name] = _Master(name, scale, zero, (low, high))
            self.g.weight(f"{name}.float", ((levels - zero) * scale).astype(np.float32))
        return True

    def add(self, node: Node) -> None:
        g, output = self.g, node.output
        g.layer = node.layer
        if node.op_type == "QuantizeLinear" and node.domain in ("", MICROSOFT):
            x, dtype = self.exact(node.input(0)), _type_of(node.optional(2), output)
            self.levels[output] = self.quantise(
                node, x, node.input(1), node.optional(2), dtype, node.attribute("axis", 1)
            )
        elif node.op_type == "DequantizeLinear" and node.domain in ("", MICROSOFT):
            self.twins[output] = self.dequantise(node, 0, node.attribute("axis", 1)).astype(node.input(1))
        elif node.op_type in OPERATORS and node.domain in ("", MICROSOFT):
            y, at = OPERATORS[node.op_type](self, node)
            if (scale := node.optional(at)) is None:
                self.twins[output] = y
            else:
                output.dtype = _type_of(node.optional(at + 1), node.input(0))
                self.levels[output] = self.quantise(node, y, scale, node.optional(at + 1), output.dtype)
        elif (kind := self._moved_type(node)) is not None:
            moved = self.copy(
                node, [self.as_floats(v) if v is not None and v.dtype == kind else self.exact(v) for v in node.inputs]
            )
            for old, new in zip(node.outputs, moved, strict=True):
                is_mixed = node.is_a("Resize") and node.attribute("mode") != "nearest"
                old.dtype = kind if new.dtype in dtypes.FLOATS else old.dtype
                (self.levels if new.dtype in dtypes.FLOATS else self.twins)[old] = rounded(new) if is_mixed else new
        else:
            self.twins.update(zip(node.outputs, self.copy(node, [*map(self.exact, node.reads)]), strict=True))
        for old in (value for value in node.outputs if value.name is not None):
            self.keep_name(old, self.exact(old))

    def _moved_type(self, node: Node) -> DataType | None:
        """The integer type, if the node only moves or picks levels."""
        moves = node.traits.kind in (Kind.VIEW, Kind.SELECTION, Kind.SIZE) or node.is_a(*_MOVES)
        return next(
            (value.dtype for value in node.inputs if value is not None and value in self.levels and moves), None
        )


def _type_of(zero: Value | None, otherwise: Value) -> DataType:
    return (otherwise.dtype if zero is None else zero.dtype) or DataType.UINT8


def _reader_name(node: Node) -> str | None:
    """Patterns then find a weight by the name of its layer."""
    return next(iter(node.output.uses), node).name if node.op_type == "DequantizeLinear" else node.name


def simulate(program: Program) -> tuple[Program, list[Callable[[onnx_ir.Model, Mapping[str, np.ndarray]], None]]]:
    """The simulation, and what rounds its masters back into the model."""
    nodes = program.builder.nodes
    kinds = {node.op_type for node in all_nodes(nodes)}
    inner = {node.op_type for each in nodes for body in each.bodies.values() for node in all_nodes(body.nodes)}
    if dynamic := sorted(kinds.intersection(_DYNAMIC)):
        raise ModelError(
            f"`qat` needs stored scales, but {dynamic[0]} finds them as it runs. Use `lora`, or quantise statically."
        )
    if others := sorted(
        {kind for kind in kinds if kind.startswith("QLinear")} - OPERATORS.keys()
        | inner & {"QuantizeLinear", *OPERATORS}
    ):
        raise ModelError(
            f"`qat` cannot follow {some(others)} here. Quantise the model in the QDQ format, outside any loops."
        )
    if kinds.isdisjoint(("DequantizeLinear", *OPERATORS)):
        raise ModelError("`qat` trains a quantised model, but this one has no QDQ or QLinear nodes. Quantise it first.")
    simulation = Simulation(program)
    for name, old in simulation.fed.items():
        simulation.twins[old] = simulation.add_input(name)
    for node in nodes:
        simulation.add(node)
    finished = simulation.finish({name: simulation.exact(value) for name, value in program.outputs.items()})
    return finished, [master.write for master in simulation.masters.values()]
