"""Several files of one model as one graph, in which they share their weights, and those files again.

Optimum writes an encoder, and a decoder up to three times over. A weight that trains must change in all of them.
"""

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import PurePosixPath

import numpy as np
import onnx_ir
from onnx_ir.passes import common as ir_passes

from ort_ops.errors import ModelError
from ort_ops.onnx_io.export import renamed
from ort_ops.onnx_io.folders import ENCODER
from ort_ops.passes.model import edits

_KEY = "ort_ops.parts"


@dataclass(frozen=True)
class Part:
    file: str
    prefix: str  # of its nodes and values; the first part has none
    inputs: list[str]
    outputs: list[str]
    weights: dict[str, str]  # the names that the file has for them

    @property
    def is_encoder(self) -> bool:
        return PurePosixPath(self.file).name == ENCODER


def parts_of(model: onnx_ir.Model) -> list[Part]:
    """None for a model from one file."""
    return [Part(**fields) for fields in json.loads(model.metadata_props.get(_KEY, "[]"))]


def _named(model: onnx_ir.Model) -> Iterator[onnx_ir.Node | onnx_ir.Value]:
    """All but the initializers."""
    for graph in model.graphs():
        yield from (value for value in graph.inputs if not value.is_initializer())
        for node in graph:
            yield from [node] * bool(node.name)
            yield from (value for value in node.outputs if value.name)


def _contents(value: onnx_ir.Value) -> np.ndarray:
    assert value.const_value is not None
    return value.const_value.numpy()


def _fingerprint(value: onnx_ir.Value) -> object:
    """Weights that hold one number throughout may be equal by chance, and so must have one name too."""
    array = _contents(value)
    name = re.sub(r"_merged_\d+$", "", str(value.name)) if edits.is_uniform(array) else None
    return array.dtype, array.shape, zlib.crc32(array.tobytes()), name


def _prefix(file: str, first: onnx_ir.Model) -> str:
    """An encoder's layers get the path that they had in PyTorch, which the decoder's still have."""
    if PurePosixPath(file).name != ENCODER:
        return f"{PurePosixPath(file).stem}:"
    paths = (re.match(r"(.*?)/decoder/", node.name or "") for node in first.graph.all_nodes())
    return next((path[1] for path in paths if path), "") + "/encoder"


def join(models: Mapping[str, onnx_ir.Model]) -> onnx_ir.Model:
    """Takes the models over. Their initializers must be in their main graphs."""
    whole, parts = next(iter(models.values())), list[Part]()
    if len(models) == 1:
        return whole
    known = {_fingerprint(value): value for value in whole.graph.initializers.values()}
    for file, model in models.items():
        if any(whole.opset_imports.setdefault(*pair) != pair[1] for pair in model.opset_imports.items()):
            raise ModelError(f"'{file}' has another opset than '{parts[0].file}'. Export them together.")
        prefix = "" if model is whole else _prefix(file, whole)
        for each in _named(model):
            each.name = f"{prefix}{each.name}"
        inputs = [str(value.name) for value in model.graph.inputs if not value.is_initializer()]
        outputs = [str(value.name) for value in model.graph.outputs]
        weights = {} if model is whole else _move(model.graph, whole.graph, prefix, known)
        whole.functions.update(model.functions)
        parts.append(Part(file, prefix, inputs, outputs, weights))
    whole.metadata_props[_KEY] = json.dumps(list(map(asdict, parts)))
    return whole


def _move(part: onnx_ir.Graph, whole: onnx_ir.Graph, prefix: str, known: dict[object, onnx_ir.Value]) -> dict[str, str]:
    """Returns the names that the part had for its weights. One that is `known` already is shared."""
    nodes, outputs, initializers = list(part), list(part.outputs), dict(part.initializers)
    inputs, weights = [value for value in part.inputs if not value.is_initializer()], {}
    for members in (part.inputs, part.outputs, part.initializers):
        members.clear()
    part.remove(nodes)
    whole.inputs.extend(inputs)
    whole.extend(nodes)
    whole.outputs.extend(outputs)
    for name, value in initializers.items():
        twin = known.setdefault(_fingerprint(value), value)
        if twin is not value and twin.name not in weights and np.array_equal(_contents(twin), _contents(value)):
            value.replace_all_uses_with(twin)
        else:
            twin, value.name = value, f"{prefix.strip('/:').replace('/', '.')}.{name}"
            whole.register_initializer(value)
        weights[str(twin.name)] = name
    return weights


def split(whole: onnx_ir.Model) -> dict[str, onnx_ir.Model]:
    """Each part by its file's name."""
    models = {}
    for part in parts_of(whole):
        model = models[part.file] = whole.clone()
        graph = model.graph
        graph.outputs[:] = [value for value in graph.outputs if value.name in part.outputs]
        edits.prune(graph)
        graph.inputs[:] = [value for value in graph.inputs if value.name in part.inputs or value.is_initializer()]
        for each in _named(model):
            each.name = str(each.name).removeprefix(part.prefix)
        initializers = dict(graph.initializers)
        graph.initializers.clear()
        for name, value in initializers.items():
            assert value.const_value is not None
            original = part.weights.get(name, name)
            name = name if original in initializers and original not in part.weights else original
            value.const_value = renamed(value.const_value, name)  # the other parts hold the same tensor
            value.name = name
            graph.register_initializer(value)
        del model.metadata_props[_KEY]
        ir_passes.NameFixPass()(model)
    return models
