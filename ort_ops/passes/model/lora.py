"""Low-rank adapters beside matrix products and convolutions, and merging them into a float base."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass

import numpy as np
import onnx_ir

from ort_ops.errors import ModelError
from ort_ops.ir import dtypes
from ort_ops.passes import globs
from ort_ops.passes.model import edits
from ort_ops.passes.model.edits import is_op, maker
from ort_ops.passes.model.head import HEAD_MARK

_MOST_LOST = 0.1  # of an adapter's change, by its norm


@dataclass(frozen=True)
class LoRA:
    """Adds `x @ A @ B * alpha / rank` to each product or convolution that `targets` matches.

    `alpha` defaults to `rank`. In a convolution, A has the layer's window and B is pointwise.
    """

    targets: globs.Patterns = "*"
    _: KW_ONLY
    rank: int = 8
    alpha: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "targets", tuple(globs.listed(self.targets, "targets")))
        if not self.targets:
            raise ModelError("LoRA has no targets. Give glob patterns, such as ['*query*', '*value*'].")
        if not isinstance(self.rank, int | np.integer) or self.rank < 1:
            raise ModelError(f"LoRA's rank is {self.rank!r}, but must be a whole number, 1 or more.")
        if self.alpha is not None and not (isinstance(self.alpha, int | float) and 0 < self.alpha < np.inf):
            raise ModelError(f"LoRA's alpha is {self.alpha!r}, but must be a number above 0.")


@dataclass(frozen=True)
class Adapter:
    """The names of one adapter's parts in the model."""

    output: str  # the base's product plus the adapter's
    down: str
    up: str
    scale: float


@dataclass(frozen=True)
class _Matrix:
    """The initializer behind an operand."""

    value: onnx_ir.Value
    tensor: onnx_ir.TensorProtocol
    transposed: bool
    dtype: onnx_ir.DataType  # in which it is used


@dataclass(frozen=True, eq=False)
class _Product:
    node: onnx_ir.Node
    reader: onnx_ir.Node  # its first input is the float activation
    result: onnx_ir.Value
    matrix: _Matrix
    shape: tuple[int, ...]  # inputs, outputs, and a convolution's window
    dtype: onnx_ir.DataType


def _matrix(value: onnx_ir.Value | None) -> _Matrix | None:
    transposed, dtype = False, None
    while (node := maker(value, "Identity", "Cast", "Transpose", "DequantizeLinear")) is not None:
        if node.op_type == "Transpose":
            transposed ^= list(node.attributes.get_ints("perm", (1, 0))) == [1, 0]
        elif node.op_type == "Cast":
            dtype = dtype or onnx_ir.DataType(node.attributes.get_int("to", 0))
        elif node.op_type == "DequantizeLinear" and (scale := edits.stored(node.inputs[1])) is not None:
            dtype = dtype or scale.dtype
        value = node.inputs[0]
    if value is None or value.const_value is None or not value.is_initializer():
        return None
    return _Matrix(value, value.const_value, transposed, dtype or value.const_value.dtype)


def _is_permuted(value: onnx_ir.Value | None) -> bool:
    while (node := maker(value, "Identity", "Cast", "DequantizeLinear")) is not None:
        value = node.inputs[0]
    return maker(value, "Transpose") is not None


def _only_reader(value: onnx_ir.Value, op_type: str) -> onnx_ir.Node | None:
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and is_op(readers[0], op_type) else None


def _product(node: onnx_ir.Node) -> _Product | None:
    """The node as the product of an activation and a stored matrix, if it is one."""
    if len(node.inputs) < 2 or (matrix := _matrix(node.inputs[1])) is None:
        return None
    result, shape = node.outputs[0], tuple(matrix.tensor.shape.numpy())
    if node.op_type == "MatMulNBits" and (scales := edits.stored(node.inputs[2])) is not None:
        sizes = tuple(node.attributes[name].as_int() for name in "KN")
        return _Product(node, node, result, matrix, sizes, scales.dtype)
    if is_op(node, "Conv") and len(shape) > 2 and matrix.dtype in dtypes.FLOATS:
        # A grouped layer has few weights of its own. And a transposed kernel could not be merged into.
        is_plain = node.attributes.get_int("group", 1) == 1 and not _is_permuted(node.inputs[1])
        return (
            _Product(node, node, result, matrix, (shape[1], shape[0], *shape[2:]), matrix.dtype) if is_plain else None
        )
    if len(shape) != 2:
        return None
    shape = shape[::-1] if matrix.transposed != bool(node.attributes.get_int("transB", 0)) else shape
    if is_op(node, "MatMul", "Gemm") and matrix.dtype in dtypes.FLOATS:
        return _Product(node, node, result, matrix, shape, matrix.dtype)
    if node.op_type == "DynamicQuantizeMatMul":
        return _Product(node, node, result, matrix, shape, dtypes.FLOAT)
    if is_op(node, "MatMulInteger") and (quantiser := maker(node.inputs[0], "DynamicQuantizeLinear")) is not None:
        cast = _only_reader(result, "Cast")
        if cast is not None and (rescale := _only_reader(cast.outputs[0], "Mul")) is not None:
            return _Product(node, quantiser, rescale.outputs[0], matrix, shape, dtypes.FLOAT)
    return None


def _names(product: _Product) -> list[str]:
    node, matrix = product.node, product.matrix.value
    return [
        *globs.node_names(node.name, node.op_type, node.metadata_props),
        str(matrix.name),
        *globs.origins(matrix),
    ]


def _products(model: onnx_ir.Model) -> list[_Product]:
    products = filter(None, map(_product, model.graph))
    return [product for product in products if HEAD_MARK not in product.matrix.tensor.metadata_props]


def takes_adapters(model: onnx_ir.Model) -> bool:
    return bool(_products(model))


def add_adapters(model: onnx_ir.Model, lora: LoRA, seed: int) -> list[Adapter]:
    """Add adapters in place. B starts at zero, so the model computes what it did before."""
    names = {product: _names(product) for product in _products(model)}
    chosen = globs.select(lora.targets, names, "lora", "product with a stored matrix")
    editor, random = edits.Editor(model), np.random.default_rng(seed)
    scale = float(lora.alpha or lora.rank) / int(lora.rank)
    adapters = []
    for product in chosen:
        stem, (inputs, outputs, *window), dtype = names[product][0], product.shape, product.dtype.numpy()
        kind, spacing = ("Conv", dict(product.node.attributes)) if window else ("MatMul", {})
        shapes: list[tuple[int, ...]] = [(inputs, lora.rank), (lora.rank, outputs)]
        shapes = [(lora.rank, inputs, *window), (outputs, lora.rank, *[1] * len(window))] if window else shapes
        start = random.uniform(-1, 1, shapes[0]) / np.sqrt(inputs * math.prod(window))
        down = editor.weight(f"{stem}.lora_A", start.astype(dtype))
        up = editor.weight(f"{stem}.lora_B", np.zeros(shapes[1], dtype))
        last, x, part = product.result.producer(), product.reader.inputs[0], f"{stem}.lora"
        assert last is not None
        if product.node.attributes.get_int("transA", 0):
            x = editor.add(last, part, "Transpose", x)
        factor = editor.add(last, part, "Constant", value=onnx_ir.Tensor(np.array(scale, dtype)))
        low_rank = editor.add(last, part, "Mul", editor.add(last, part, kind, x, down, **spacing), factor)
        change = editor.add(last, part, kind, low_rank, up)
        total = onnx_ir.node("Add", [None, change], name=editor.fresh(f"{part}/Add"), outputs=[onnx_ir.Value()])
        _hand_over(product.result, total.outputs[0], editor.fresh(f"{part}/base"))
        total.replace_input_with(0, product.result)
        model.graph.insert_after(last, total)
        adapters.append(Adapter(str(total.outputs[0].name), str(down.name), str(up.name), scale))
    return adapters


def _hand_over(old: onnx_ir.Value, new: onnx_ir.Value, retired_name: str) -> None:
    """Give `new` the name and the readers of `old`."""
    name, old.name = old.name, retired_name
    new.name, new.type, new.shape, new.doc_string = name, old.type, old.shape, old.doc_string
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def merge_adapters(
    model: onnx_ir.Model, adapters: Iterable[Adapter], weights: Mapping[str, np.ndarray], force: bool
) -> None:
    """Fold each adapter whose base is float into that base, and remove it. The others stay as nodes.

    Without `force`, so do those of which the base's type would round much away.
    """
    editor, losses = edits.Editor(model), []
    sums = {node.outputs[0].name: node for node in model.graph}

    def contents(name: str) -> np.ndarray:
        tensor = model.graph.initializers[name].const_value
        assert tensor is not None
        return (weights[name] if name in weights else tensor.numpy()).astype(np.float64)

    for adapter in adapters:
        total = sums[adapter.output]
        node = maker(total.inputs[0], "MatMul", "Gemm", "Conv")
        if node is None or (matrix := _matrix(node.inputs[1])) is None or matrix.tensor.dtype not in dtypes.FLOATS:
            continue
        if (alpha := node.attributes.get_float("alpha", 1.0)) == 0:
            continue
        down, up = contents(adapter.down), contents(adapter.up) * (adapter.scale / alpha)
        change = np.tensordot(up.reshape(up.shape[:2]), down, 1) if is_op(node, "Conv") else down @ up
        change = change.T if node.attributes.get_int("transB", 0) else change
        base = contents(str(matrix.value.name))
        base, in_place = (base.T if matrix.transposed else base), _is_only_reader(node, matrix.value)
        merged = (base + change).astype((matrix.tensor.dtype if in_place else matrix.dtype).numpy())
        if (lost := _share_lost(base, change, merged, matrix.dtype)) > _MOST_LOST:
            losses.append(lost)
            if not force:
                continue
        if in_place:
            edits.set_contents(matrix.value, merged.T if matrix.transposed else merged)
        else:  # the matrix's other readers were trained without this adapter
            editor.rewire(node, 1, editor.weight(f"{matrix.value.name}.merged", np.ascontiguousarray(merged)))
        _hand_over(total.outputs[0], node.outputs[0], editor.fresh("merged"))
        editor.discard(total.outputs[0])
    if losses:
        found = f"up to {max(losses):.0%} of what {len(losses)} adapter{'s' * (len(losses) > 1)} learnt"
        warnings.warn(
            f"Merging has rounded away {found}. Pass merge=False (--no-merge) to keep adapters as nodes."
            if force
            else f"Merging would round away {found}, so these stay as nodes. merge=True (--merge) merges all the same.",
            stacklevel=3,
        )


def _share_lost(base: np.ndarray, change: np.ndarray, merged: np.ndarray, used_as: onnx_ir.DataType) -> float:
    """The norm of the rounding error, over that of the change. The model may round the matrix again as it reads it."""
    before, after = (each.astype(used_as.numpy()).astype(np.float64) for each in (base, merged))
    size = np.linalg.norm(change)
    return float(np.linalg.norm(after - before - change) / size) if size else 0.0


def _is_only_reader(node: onnx_ir.Node, matrix: onnx_ir.Value) -> bool:
    value = node.inputs[1]
    while value is not None and len(value.uses()) == 1 and not value.is_graph_output():
        if value is matrix:
            return True
        producer = value.producer()
        value = None if producer is None else producer.inputs[0]
    return False
