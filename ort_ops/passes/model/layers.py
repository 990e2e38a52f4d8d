"""The layers that can take an adapter, and the names that patterns and PEFT know them by."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import onnx_ir

from ort_ops.passes import globs
from ort_ops.passes.model import edits, roles
from ort_ops.passes.model.head import HEAD_MARK
from ort_ops.passes.model.parts import parts_of
from ort_ops.passes.model.products import Product, product_of

_PART_OF_AN_ADAPTER = re.compile(r"[./]lora([./]|_[AB]\b|_[AB]_\d)")
_BEFORE_ATTENTION = "Add Mul Cast Split Reshape SimplifiedLayerNormalization RotaryEmbedding".split()
_PACKED, _UNPACKED = "qkv_proj", ("q_proj", "k_proj", "v_proj")


@dataclass(eq=False)
class Layer:
    """A product, or the columns of a packed one that were a product of their own."""

    stem: str  # of its adapter's names
    module: str  # its path in PyTorch
    names: list[str]
    products: list[Product] = field(default_factory=list)  # the same layer, in each file or branch that has it
    columns: tuple[int, int] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        inputs, outputs, *window = self.products[0].shape
        return inputs, outputs if self.columns is None else self.columns[1] - self.columns[0], *window


def _names(product: Product) -> list[str]:
    node, matrix = product.node, product.matrix.value
    return [*globs.node_names(node.name, node.op_type, node.metadata_props), str(matrix.name), *globs.origins(matrix)]


def _graphs(model: onnx_ir.Model) -> Iterator[onnx_ir.Graph]:
    yield model.graph
    for node in filter(edits.switches_on_cache, model.graph):
        yield from (node.attributes[name].as_graph() for name in ("else_branch", "then_branch"))


def _is_layer(product: Product) -> bool:
    is_adapter = any(map(_PART_OF_AN_ADAPTER.search, _names(product)))
    return not is_adapter and HEAD_MARK not in product.matrix.tensor.metadata_props


def _stated_module(product: Product) -> str:
    """From the exporter's notes, the path in the node's name, or the weight's name."""
    node, weight = product.node, str(product.matrix.value.name)
    path = (node.name or "").strip("/").rpartition("/")[0].replace("/", ".")
    by_weight = (
        found[1]
        for name in (weight, *globs.origins(product.matrix.value))
        if (found := re.match(r"(.+?)(\.MatMul)?\.weight", name))
    )
    return globs.module_of(node.metadata_props) or path or next(by_weight, "")


def _packed_widths(product: Product) -> list[int] | None:
    """Of Q, K and V, if onnxruntime-genai's builder has joined them for a GroupQueryAttention."""
    pending = [product.result]
    for value in pending:
        for node in value.consumers():
            if node.op_type == "GroupQueryAttention":
                counts = [node.attributes[name].as_int() for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
                return [product.shape[1] // sum(counts) * count for count in counts]
            if node.op_type in _BEFORE_ATTENTION and node.outputs[0] not in pending:
                pending.append(node.outputs[0])
    return None


def _layers_of(product: Product, by_structure: str | None) -> list[Layer]:
    names, module = _names(product), _stated_module(product) or by_structure or ""
    module = re.sub(r"^(model\.layers\.\d+\.)attn\.", r"\1self_attn.", module)  # the builder's spelling
    widths = _packed_widths(product) if module.endswith(_PACKED) else None
    if widths is None:
        return [Layer(names[0], module, [*names, *[module] * bool(module)], [product])]
    layers = []
    for part, bounds in zip(_UNPACKED, pairwise(accumulate(widths, initial=0)), strict=True):
        own = [name.replace(_PACKED, part) for name in (*names, module)]
        stem = own[0] if part in own[0] else own[-1]
        layers.append(Layer(stem, own[-1], [*own, *names], [product], bounds))
    return layers


def layers_of(model: onnx_ir.Model) -> list[Layer]:
    prefixes = [part.prefix for part in parts_of(model)[1:]]
    found: dict[object, list[Layer]] = {}
    for graph in _graphs(model):
        products = {product.node: product for product in filter(None, map(product_of, graph)) if _is_layer(product)}
        nameless = not all(map(_stated_module, products.values()))
        by_structure, seen = roles.modules_by_structure(graph, products) if nameless else {}, Counter[object]()
        for node, product in products.items():
            part = next((prefix for prefix in prefixes if str(node.name).startswith(prefix)), "")
            # Within one file or branch, each use of a matrix is a layer of its own.
            seen[part, product.matrix.value] += 1
            if (key := (product.matrix.value, product.shape, seen[part, product.matrix.value])) in found:
                for layer in found[key]:
                    layer.products.append(product)
            else:
                found[key] = _layers_of(product, by_structure.get(node))
    return [layer for layers in found.values() for layer in layers]


def without_the_last(layers: list[Layer]) -> list[Layer]:
    """Leaves out a language model's head: the widest layer whose result no other one reads."""
    own = {product.node for layer in layers for product in layer.products}
    read: set[onnx_ir.Node | None] = set()
    for graph in {node.graph for node in own if node.graph is not None}:
        for node in reversed(graph):
            if node in own or node in read:
                read.update(node.predecessors())
    ends = [layer for layer in layers if layer.products[0].node not in read]
    head = max(reversed(ends), key=lambda layer: layer.shape[1], default=None)
    return [layer for layer in layers if layer is not head]
