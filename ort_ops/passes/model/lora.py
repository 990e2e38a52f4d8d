"""Low-rank adapters beside matrix products and convolutions."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import onnx_ir

from ort_ops.autodiff.engine import DETACHED
from ort_ops.errors import ModelError
from ort_ops.passes import globs
from ort_ops.passes.model import edits, peft, products
from ort_ops.passes.model.layers import Layer, layers_of, without_the_last
from ort_ops.passes.model.peft import Factors
from ort_ops.passes.model.products import Product


@dataclass(frozen=True)
class LoRA:
    """Adds `x @ A @ B * alpha / rank` to each product or convolution that `targets` matches.

    `alpha` defaults to `rank`. In a convolution, A has the layer's window and B is pointwise. `dropout` applies to the
    adapters' x. With `dora`, each output also learns the length of its column of the matrix.
    """

    targets: globs.Patterns = "*"
    _: KW_ONLY
    rank: int = 8
    alpha: float | None = None
    dropout: float = 0.0
    dora: bool = False
    _start: Mapping[str, Factors] | None = field(default=None, repr=False, compare=False)  # by module

    def __post_init__(self) -> None:
        object.__setattr__(self, "targets", tuple(globs.listed(self.targets, "targets")))
        if not self.targets:
            raise ModelError("LoRA has no targets. Give glob patterns, such as ['*query*', '*value*'].")
        if not isinstance(self.rank, int | np.integer) or self.rank < 1:
            raise ModelError(f"LoRA's rank is {self.rank!r}, but must be a whole number, 1 or more.")
        if self.alpha is not None and not (isinstance(self.alpha, int | float) and 0 < self.alpha < np.inf):
            raise ModelError(f"LoRA's alpha is {self.alpha!r}, but must be a number above 0.")
        if not (isinstance(self.dropout, int | float) and 0 <= self.dropout < 1):
            raise ModelError(f"LoRA's dropout is {self.dropout!r}, but must be at least 0 and below 1.")
        if not isinstance(self.dora, bool):
            raise ModelError(f"LoRA's dora is {self.dora!r}, but must be True or False.")

    @classmethod
    def from_peft(cls, folder: str | os.PathLike[str]) -> LoRA:
        """The adapters that PEFT saved in this folder, with their weights."""
        start, dropout = peft.read(folder)
        first = next(iter(start.values()))
        rank, dora = len(first.down), first.magnitude is not None
        return cls(list(start), rank=rank, alpha=first.scale * rank, dropout=dropout, dora=dora, _start=start)


@dataclass(frozen=True)
class Adapter:
    """The names of one adapter's parts in the model."""

    output: str  # the base's product with the adapter's
    down: str
    up: str
    scale: float
    module: str | None = None
    columns: list[int] | None = None  # of a packed product, whose adapters share their output
    magnitude: str | None = None
    dropout: float = 0.0
    sites: list[list[str]] = field(default_factory=list)  # `output` and the base's own, in each file or branch

    @property
    def weights(self) -> list[str]:
        return [name for name in (self.down, self.up, self.magnitude) if name is not None]


def add_adapters(model: onnx_ir.Model, lora: LoRA, seed: int, spares_head: bool = False) -> list[Adapter] | None:
    """Add adapters in place, or return None if no layer could take one. A new B is zero, and so changes nothing.

    With `spares_head`, the pattern "*" leaves out the last product.
    """
    if not (layers := layers_of(model)):
        return None
    if lora._start is not None:
        start = peft.matched(lora._start, layers)
    else:
        names, usual = {layer: layer.names for layer in layers}, without_the_last(layers) if spares_head else layers
        others = [pattern for pattern in lora.targets if pattern != "*"]
        chosen = {*globs.select(others, names, "lora", "product with a stored matrix"), *usual * ("*" in lora.targets)}
        random = np.random.default_rng(seed)
        start = {layer: _fresh(layer, lora, random) for layer in layers if layer in chosen}
    by_product: dict[Product, dict[Layer, Factors]] = {}
    for layer, factors in start.items():
        by_product.setdefault(layer.products[0], {})[layer] = factors
    editor = edits.Editor(model)
    return [adapter for parts in by_product.values() for adapter in _attach(editor, parts, lora)]


def _fresh(layer: Layer, lora: LoRA, random: np.random.Generator) -> Factors:
    inputs, outputs, *window = layer.shape
    drawn = random.uniform(-1, 1, (lora.rank, inputs, *window) if window else (inputs, lora.rank))
    down, up = drawn / np.sqrt(inputs * math.prod(window)), np.zeros((outputs, lora.rank, *[1] * len(window)))
    return Factors(down if window else down.T, up, float(lora.alpha or lora.rank) / int(lora.rank))


class Site:
    """Adds nodes right after a product, and then has its readers read the last of them."""

    def __init__(self, editor: edits.Editor, product: Product, stem: str) -> None:
        self._editor, self._stem, self.product = editor, f"{stem}.lora", product
        self.opset = editor.graph.opset_imports.get("", 18)
        maker = product.result.producer()
        assert maker is not None and maker.graph is not None
        self._end = onnx_ir.node("Identity", [None], outputs=[onnx_ir.Value()])
        maker.graph.insert_after(maker, self._end)
        edits.hand_over(product.result, self._end.outputs[0], editor.fresh(f"{self._stem}/base"))
        self.add = partial(editor.add, self._end, self._stem)

    def constant(self, value: Any, dtype: Any = None) -> onnx_ir.Value:
        return self.add("Constant", value=onnx_ir.Tensor(np.array(value, dtype or self.product.dtype.numpy())))

    def operand(self) -> onnx_ir.Value | None:
        x = self.product.reader.inputs[0]
        return self.add("Transpose", x) if self.product.node.attributes.get_int("transA", 0) else x

    def finish(self, change: onnx_ir.Value, gain: onnx_ir.Value | None = None) -> list[str]:
        """Returns the names of the result and of the base's product. A gain leaves the base's bias as it is."""
        node, total = self.product.node, self.add("Add", self.product.result, change)
        if gain is not None:
            total = self.add("Mul", total, gain)
            if (bias := (*node.inputs, *[None] * 6)[5 if node.op_type == "MatMulNBits" else 2]) is not None:
                share = self.add(
                    "Mul",
                    self.add("Sub", self.constant(1), gain),
                    self.constant(node.attributes.get_float("beta", 1.0)),
                )
                total = self.add("Add", total, self.add("Mul", bias, share))
        edits.hand_over(self._end.outputs[0], total, self._editor.fresh("retired"))
        self._editor.discard(self._end.outputs[0])
        return [str(total.name), str(self.product.result.name)]


def _attach(editor: edits.Editor, parts: Mapping[Layer, Factors], lora: LoRA) -> list[Adapter]:
    """The adapters of one product."""
    first = next(iter(parts))
    product, is_conv = first.products[0], len(first.shape) > 2
    lengths, dtype, adapters = _column_lengths(product) if lora.dora else None, product.dtype.numpy(), []
    for layer, factors in parts.items():
        arrays = {"A": factors.down, "B": factors.up} if is_conv else {"A": factors.down.T, "B": factors.up.T}
        if lengths is not None:
            own = lengths[slice(*layer.columns or [None])]
            arrays["magnitude"] = own if factors.magnitude is None else factors.magnitude
        down, up, *magnitude = (
            str(editor.weight(f"{layer.stem}.lora_{name}", np.ascontiguousarray(array).astype(dtype)).name)
            for name, array in arrays.items()
        )
        columns = None if layer.columns is None else list(layer.columns)
        adapters.append(
            Adapter("", down, up, factors.scale, layer.module, columns, next(iter(magnitude), None), lora.dropout)
        )
    stem = first.stem if first.columns is None else re.sub("[qkv]_proj", "qkv_proj", first.stem)
    sites = [_wire(Site(editor, each, stem), editor.graph.initializers, adapters, lengths) for each in first.products]
    return [replace(adapter, output=sites[0][0], sites=sites) for adapter in adapters]


def _column_lengths(product: Product) -> np.ndarray:
    if len(product.shape) > 2 or (matrix := products.contents(product)) is None:
        raise ModelError(
            f"DoRA needs a MatMul or Gemm with a float matrix, or a MatMulNBits, which '{product.node.name}' is not. "
            "Leave it out of the targets, or use plain LoRA."
        )
    return np.sqrt(np.einsum("ij,ij->j", matrix, matrix, dtype=np.float64))


def _wire(
    site: Site, weights: Mapping[str, onnx_ir.Value], adapters: Sequence[Adapter], lengths: np.ndarray | None
) -> list[str]:
    product, first, add, x = site.product, adapters[0], site.add, site.operand()
    kind, spacing = ("Conv", dict(product.node.attributes)) if len(product.shape) > 2 else ("MatMul", {})
    if first.dropout:
        x = (
            add("Dropout", x, ratio=first.dropout)
            if site.opset < 12
            else add("Dropout", x, site.constant(first.dropout, np.float32))
        )
    if first.columns is None:
        down, up, scale = weights[first.down], weights[first.up], first.scale
    else:  # B is block-diagonal, so that two products serve all
        down, width, scale = add("Concat", *(weights[each.down] for each in adapters), axis=1), product.shape[1], 1.0
        blocks = []
        for each in adapters:
            begin, end = each.columns or (0, width)
            scaled = add("Mul", weights[each.up], site.constant(each.scale))
            blocks.append(add("Pad", scaled, site.constant([0, begin, 0, width - end], np.int64)))
        up = add("Concat", *blocks, axis=0)
    low_rank = add(kind, x, down, **spacing)
    change = add(kind, add("Mul", low_rank, site.constant(scale)) if first.columns is None else low_rank, up)
    if lengths is None:
        return site.finish(change)
    own = {(each.columns or [0])[0]: weights[str(each.magnitude)] for each in adapters}
    bounds = sorted({0, len(lengths), *(bound for each in adapters for bound in each.columns or ())})
    # Columns without an adapter keep their lengths.
    magnitudes = [own[begin] if begin in own else site.constant(lengths[begin:end]) for begin, end in pairwise(bounds)]
    scaled_up = add("Mul", up, site.constant(scale))
    return site.finish(
        change, add("Div", add("Concat", *magnitudes, axis=0), _lengths_now(site, down, scaled_up, lengths))
    )


def _lengths_now(site: Site, down: onnx_ir.Value, up: onnx_ir.Value, lengths: np.ndarray) -> onnx_ir.Value:
    """Of the columns of W + A B, which is never formed: |W|² + the sum over the rank of (2 A'W + A'A B) B.

    As in DoRA's paper, no gradient passes through them.
    """
    add, node, turned = site.add, site.product.node, site.add("Transpose", down)
    kept = {name: each for name, each in node.attributes.items() if name not in ("transA", "accuracy_level")}
    operands = node.inputs[1 : 4 if node.op_type == "MatMulNBits" else 2]
    crossed = add(node.op_type, turned, *operands, **kept)
    crossed.producer().domain = node.domain  # type: ignore[union-attr]
    terms = add("Mul", add("Add", add("Add", crossed, crossed), add("MatMul", add("MatMul", turned, down), up)), up)
    total = (
        add("ReduceSum", terms, site.constant([0], np.int64), keepdims=0)
        if site.opset >= 13
        else add("ReduceSum", terms, axes=[0], keepdims=0)
    )
    found = add("Sqrt", add("Add", total, site.constant(lengths**2)))
    found.producer().metadata_props[DETACHED] = "1"  # type: ignore[union-attr]
    return found
