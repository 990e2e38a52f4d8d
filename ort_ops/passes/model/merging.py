"""Trained adapters as they are served: merged into a float matrix, beside it, or as inputs that can be switched."""

import warnings
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir

from ort_ops.errors import ModelError
from ort_ops.ir import dtypes
from ort_ops.passes import globs
from ort_ops.passes.model import edits, products
from ort_ops.passes.model.edits import is_op
from ort_ops.passes.model.lora import Adapter, Site
from ort_ops.passes.model.peft import Factors
from ort_ops.passes.model.products import Product

_MOST_LOST = 0.1  # of an adapter's change, by its norm
Weights = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class _Adapted:
    """A product in each file or branch that has it, and its adapters."""

    adapters: Sequence[Adapter]
    results: Sequence[onnx_ir.Value]
    bases: Sequence[Product]
    weights: Weights

    @property
    def is_conv(self) -> bool:
        return len(self.bases[0].shape) > 2

    def factors(self) -> tuple[np.ndarray, np.ndarray]:
        """One A and one B for all, with the scale in B."""
        downs, ups = [], []
        for adapter in self.adapters:
            up, (begin, end) = self.weights[adapter.up].astype(np.float64) * adapter.scale, adapter.columns or (0, 0)
            downs.append(self.weights[adapter.down].astype(np.float64))
            ups.append(np.pad(up, [(0, 0), (begin, self.bases[0].shape[1] - end)]) if adapter.columns else up)
        return np.concatenate(downs, 1), np.concatenate(ups)

    def gain(self) -> np.ndarray | None:
        """What DoRA multiplies each column by."""
        if self.adapters[0].magnitude is None:
            return None
        lengths = np.linalg.norm(products.contents(self.bases[0]) + np.matmul(*self.factors()), axis=0)
        magnitudes = lengths.copy()
        for adapter in self.adapters:
            magnitudes[slice(*adapter.columns or (0, len(lengths)))] = self.weights[str(adapter.magnitude)]
        return magnitudes / np.where(lengths > 0, lengths, 1)

    def detach(self, editor: edits.Editor) -> None:
        for result, base in zip(self.results, self.bases, strict=True):
            edits.hand_over(result, base.result, editor.fresh("merged"))
            editor.discard(result)


def _adapted(model: onnx_ir.Model, adapters: Iterable[Adapter], weights: Weights) -> Iterator[_Adapted]:
    values = {(node.graph, value.name): value for node in model.graph.all_nodes() for value in node.outputs}
    graphs = {name: graph for graph, name in values}
    made_by = {product.result: product for product in filter(None, map(products.product_of, model.graph.all_nodes()))}
    by_output: dict[str, list[Adapter]] = {}
    for adapter in adapters:
        by_output.setdefault(adapter.output, []).append(adapter)
    for output, alike in by_output.items():
        # Two branches may use one name for their results, but each base has a name of its own.
        sites = [(values[graphs[base], result], values[graphs[base], base]) for result, base in alike[0].sites]
        if not sites:  # older checkpoints note only the sum
            total = values[model.graph, output]
            sites = [(total, total.producer().inputs[0])]  # type: ignore[union-attr,list-item]
        stored = {name: model.graph.initializers[name].const_value for adapter in alike for name in adapter.weights}
        own = ChainMap(dict(weights), {name: tensor.numpy() for name, tensor in stored.items() if tensor is not None})
        yield _Adapted(alike, [result for result, _ in sites], [made_by[base] for _, base in sites], own)


def merge_adapters(model: onnx_ir.Model, adapters: Iterable[Adapter], weights: Weights, merge: bool | None) -> None:
    """Fold each adapter whose base is float into that base, unless `merge` is False. The others stay as nodes.

    Unless `merge` is True, so do those of which the base's type would round much away.
    """
    editor, losses = edits.Editor(model), list[float]()
    for adapted in list(_adapted(model, adapters, weights)):
        if merge is False or not _merge(editor, adapted, bool(merge), losses):
            first = adapted.adapters[0]
            if first.columns or first.magnitude or (first.dropout and not adapted.is_conv):
                _put_beside(editor, adapted)
    if losses:
        found = f"up to {max(losses):.0%} of what {len(losses)} adapter{'s' * (len(losses) > 1)} learnt"
        warnings.warn(
            f"Merging has rounded away {found}. Pass merge=False (--no-merge) to keep adapters as nodes."
            if merge
            else f"Merging would round away {found}, so these stay as nodes. merge=True (--merge) merges all the same.",
            stacklevel=3,
        )


def _merge(editor: edits.Editor, adapted: _Adapted, force: bool, losses: list[float]) -> bool:
    nodes, matrix = [base.node for base in adapted.bases], adapted.bases[0].matrix
    alpha = nodes[0].attributes.get_float("alpha", 1.0)
    if not is_op(nodes[0], "MatMul", "Gemm", "Conv") or matrix.tensor.dtype not in dtypes.FLOATS or alpha == 0:
        return False
    (down, up), gain, is_turned = adapted.factors(), adapted.gain(), nodes[0].attributes.get_int("transB", 0)
    base = adapted.weights.get(str(matrix.value.name), matrix.tensor.numpy()).astype(np.float64)
    base = base.T if matrix.transposed else base
    change = (np.tensordot(up.reshape(up.shape[:2]), down, 1) if adapted.is_conv else down @ up) / alpha
    change = change if gain is None else change * gain + (base.T if is_turned else base) * (gain - 1)
    change = change.T if is_turned else change
    adapted_only = _are_only_readers(nodes, matrix.value, adapted)
    merged = (base + change).astype((matrix.tensor.dtype if adapted_only else matrix.dtype).numpy())
    if (lost := _share_lost(base, change, merged, matrix.dtype)) > _MOST_LOST:
        losses.append(lost)
        if not force:
            return False
    adapted.detach(editor)
    if adapted_only:
        edits.set_contents(matrix.value, merged.T if matrix.transposed else merged)
    else:  # the matrix's other readers were trained without this adapter
        own = editor.weight(f"{matrix.value.name}.merged", np.ascontiguousarray(merged))
        for node in nodes:
            editor.rewire(node, 1, own)
    return True


def _share_lost(base: np.ndarray, change: np.ndarray, merged: np.ndarray, used_as: onnx_ir.DataType) -> float:
    """The norm of the rounding error, over that of the change. The model may round the matrix again as it reads it."""
    before, after = (each.astype(used_as.numpy()).astype(np.float64) for each in (base, merged))
    size = np.linalg.norm(change)
    return float(np.linalg.norm(after - before - change) / size) if size else 0.0


def _are_only_readers(nodes: Sequence[onnx_ir.Node], value: onnx_ir.Value, adapted: _Adapted) -> bool:
    """DoRA's own reading does not count."""

    def is_theirs(node: onnx_ir.Node, index: int) -> bool:
        if is_op(node, "Identity", "Cast", "Transpose"):
            return _are_only_readers(nodes, node.outputs[0], adapted)
        return index == 1 and (node in nodes or (bool(adapted.adapters[0].magnitude) and ".lora/" in str(node.name)))

    return not value.is_graph_output() and all(is_theirs(*use) for use in value.uses())


def _put_beside(editor: edits.Editor, adapted: _Adapted) -> dict[str, onnx_ir.Value]:
    """In the form that is fastest to serve: two products, and for DoRA a fixed gain. Returns the new weights."""
    (down, up), gain, dtype = adapted.factors(), adapted.gain(), adapted.bases[0].dtype.numpy()
    arrays = {"A": down, "B": up} if gain is None else {"A": down, "B": up, "gain": gain}
    stem = str(adapted.bases[0].result.name).partition(".lora/base")[0]
    adapted.detach(editor)
    editor.release(name for adapter in adapted.adapters for name in adapter.weights)
    made = {name: editor.weight(f"{stem}.lora_{name}", array.astype(dtype)) for name, array in arrays.items()}
    for base in adapted.bases:
        site = Site(editor, base, stem)
        site.finish(site.add("MatMul", site.add("MatMul", site.operand(), made["A"]), made["B"]), made.get("gain"))
    return made


def make_switchable(model: onnx_ir.Model, adapters: Iterable[Adapter], weights: Weights) -> dict[str, np.ndarray]:
    """Turn the adapters' weights into inputs whose defaults change nothing, and return what to feed them."""
    editor, feeds = edits.Editor(model), {}
    for adapted in list(_adapted(model, adapters, weights)):
        if adapted.is_conv:
            raise ModelError(
                "A convolution's adapter cannot be switched at run time. Export the model with it instead."
            )
        for kind, value in _put_beside(editor, adapted).items():
            assert value.const_value is not None
            array = feeds[str(value.name)] = value.const_value.numpy()
            edits.set_contents(value, {"A": array[..., :0], "B": array[:0], "gain": np.ones_like(array)}[kind])
            rank = str(value.name).rpartition(".lora_")[0] + ".rank"
            shapes: dict[str, list[int | str]] = {"A": [len(array), rank], "B": [rank, array.shape[-1]]}
            value.shape = onnx_ir.Shape(shapes.get(kind, array.shape))
            model.graph.inputs.append(value)
    return feeds


def by_module(model: onnx_ir.Model, adapters: Iterable[Adapter], weights: Weights) -> dict[str, Factors]:
    """The adapters as PEFT holds them."""
    found = {}
    for adapted in _adapted(model, adapters, weights):
        for adapter in adapted.adapters:
            node = adapted.bases[0].node
            module = (
                globs.layer_of(node.name, node.op_type, node.metadata_props)
                if adapter.module is None
                else adapter.module
            )
            if not module or module in found:
                raise ModelError(
                    f"The file does not tell which PyTorch module '{node.name}' was, which PEFT's format needs. Export "
                    "the model again without stripping its names, or use the format 'onnx'."
                )
            down, up = (adapted.weights[name] for name in (adapter.down, adapter.up))
            factors = Factors(down, up, adapter.scale) if adapted.is_conv else Factors(down.T, up.T, adapter.scale)
            found[module] = replace(factors, magnitude=adapted.weights.get(str(adapter.magnitude)))
    return found
