"""Reads and writes model files, leaving external weights on disk."""

import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
from google.protobuf.message import DecodeError

from ort_ops.errors import ModelError
from ort_ops.onnx_io import maps, validation

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto
Destination = str | os.PathLike[str]

LARGEST_PROTO = 2**31 - 2**26  # protobuf's limit, less room for the graph itself
_SMALL_TENSOR_BYTES = 1024  # shape inference reads these, so they stay in the model file
_DATA_FILES = "ort_ops.data_files"  # in a loaded model's `meta`
_LFS_POINTER = b"version https://git-lfs"
_LFS_REMEDY = "is a Git LFS pointer, not the data it stands for. Run `git lfs pull`, or download the file itself."


def load(source: ModelSource) -> onnx_ir.Model:
    """The model, sharing its weights with the source, which must not be changed through it."""
    folder = real_folder = None
    if isinstance(source, onnx.ModelProto):
        label, proto = "The model", source
    elif isinstance(source, bytes | bytearray):
        label, proto = "The model", _parse(bytes(source), "The model")
    elif isinstance(source, str | os.PathLike):
        label, folder, real_folder = f"'{source}'", Path(source).absolute().parent, Path(source).resolve().parent
        try:
            proto = _parse(Path(source).read_bytes(), label)
        except OSError as error:
            raise ModelError(f"Cannot read the model {label}: {error.strerror}. Check the path.") from None
    else:
        raise ModelError(f"A model is a path, bytes or an onnx.ModelProto, but this is a {type(source).__name__}.")
    if not proto.HasField("graph") or not proto.opset_import:
        raise ModelError(f"{label} is empty or truncated: it has no graph or no opset. Download or export it again.")
    validation.check(proto, label)
    try:
        model = onnx_ir.serde.deserialize_model(maps.without_types(proto))
    except onnx_ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if not isinstance(cause, NotImplementedError):
            raise ModelError(f"{label} is not a valid ONNX model: {cause}") from None
        raise ModelError(f"{label} has a map or a sparse tensor, which ort-ops does not read. Use tensors.") from None
    _locate_external_data(model, label, folder, real_folder)
    return model


def _parse(data: bytes, label: str) -> onnx.ModelProto:
    if data.startswith(_LFS_POINTER):
        raise ModelError(f"{label} {_LFS_REMEDY}")
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        if "MaxDepth" in str(error) or "levels of nesting" in str(error):  # protobuf in C, and in Python
            raise ModelError(f"{label} {validation.TOO_DEEP}") from None
        raise ModelError(
            f"{label} is truncated, or not an ONNX model ({len(data)} bytes). Download or export it again."
        ) from None


def _initializers(model: onnx_ir.Model) -> Iterator[onnx_ir.Value]:
    for graph in model.graphs():
        yield from graph.initializers.values()


def page_out(model: onnx_ir.Model) -> None:
    """Let go of the memory that reading external weights has filled. They are read again when needed."""
    for tensor in external_tensors(model):
        if tensor.raw is not None and hasattr(mmap, "MADV_DONTNEED"):
            tensor.raw.madvise(mmap.MADV_DONTNEED)


def load_to_memory(model: onnx_ir.Model) -> None:
    """onnx_ir's own way would close the files' mappings, which a session may be reading."""
    for value in _initializers(model):
        if isinstance(old := value.const_value, onnx_ir.ExternalTensor):
            value.const_value = onnx_ir.Tensor(
                np.array(old.numpy()), old.dtype, name=old.name, metadata_props=old.metadata_props
            )


def external_tensors(model: onnx_ir.Model) -> list[onnx_ir.ExternalTensor]:
    return [
        value.const_value for value in _initializers(model) if isinstance(value.const_value, onnx_ir.ExternalTensor)
    ]


def data_files(model: onnx_ir.Model) -> list[Path]:
    """The files that `load` found the model's tensors in, those that it copied to memory included."""
    return model.meta.get(_DATA_FILES, [])


def names_data_file(path: Path, data: Path) -> bool:
    """Whether `path` is a model that keeps tensors in the file `data`."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            if contents.find(os.fsencode(data.name)) < 0:  # spares parsing nearly every model
                return False
        return any(map(data.samefile, data_files(load(path))))
    return False


def _locate_external_data(model: onnx_ir.Model, label: str, folder: Path | None, real_folder: Path | None) -> None:
    found: dict[str, Path] = {}

    def located(tensor: onnx_ir.TensorProtocol, in_memory: bool) -> onnx_ir.TensorProtocol:
        if not isinstance(tensor, onnx_ir.ExternalTensor):
            return tensor
        location = str(tensor.location)
        if location not in found:
            found[location] = _data_file(location, label, folder, real_folder)
        path, offset = found[location], tensor.offset or 0
        if (size := path.stat().st_size) < offset + tensor.nbytes:
            raise ModelError(
                f"The data file '{path}' is truncated: it has {size} bytes, but '{tensor.name}' ends at byte "
                f"{offset + tensor.nbytes}. Download or export it again."
            )
        moved = onnx_ir.ExternalTensor(
            path.name,
            offset,
            tensor.nbytes,
            tensor.dtype,
            shape=tensor.shape,
            name=str(tensor.name),
            metadata_props=dict(tensor.metadata_props),
            base_dir=path.parent,
        )
        if not in_memory and tensor.nbytes > _SMALL_TENSOR_BYTES:
            return moved
        return onnx_ir.Tensor(
            np.array(moved.numpy()), tensor.dtype, name=tensor.name, metadata_props=moved.metadata_props
        )

    # Only the initializers outside functions are ever written to a data file, so only they can stay in one.
    bodies = [graph for function in model.functions.values() for graph in (function.graph, *function.subgraphs())]
    for graphs, in_memory in ((list(model.graphs()), False), (bodies, True)):
        for value in (value for graph in graphs for value in graph.initializers.values()):
            if value.const_value is not None:
                value.const_value = located(value.const_value, in_memory)
    nodes = [node for graph in (*model.graphs(), *bodies) for node in graph]
    for attributes in (*(node.attributes for node in nodes), *(each.attributes for each in model.functions.values())):
        for name, attribute in list(attributes.items()):
            if isinstance(attribute.value, onnx_ir.ExternalTensor):
                attributes[name] = onnx_ir.AttrTensor(name, located(attribute.value, in_memory=True))
            elif attribute.type == onnx_ir.AttributeType.TENSORS and attribute.value:
                attributes[name] = onnx_ir.AttrTensors(
                    name, [located(each, in_memory=True) for each in attribute.value]
                )
    model.meta[_DATA_FILES] = sorted(set(found.values()))


def _data_file(location: str, label: str, folder: Path | None, real_folder: Path | None) -> Path:
    base = folder or Path.cwd()
    try:
        path = (base / location).resolve()
        path.exists()
    except (OSError, ValueError, RuntimeError) as error:
        raise ModelError(f"{label} keeps its weights in {location[:200]!r}, which cannot be opened: {error}") from None
    # A download cache may link both files into one other folder; anything further afield is refused.
    if not any(path.is_relative_to(allowed) for allowed in (base.resolve(), real_folder or base.resolve())):
        if Path(os.path.abspath(base / location)).is_relative_to(os.path.abspath(base)):
            raise ModelError(
                f"{label} keeps its weights in '{location}', a link to '{path}' outside its own folder, which ONNX "
                "Runtime refuses too. Download the model into a folder of its own (from Hugging Face: with "
                "local_dir=..., or --local-dir), or replace the link with a copy."
            )
        raise ModelError(
            f"{label} keeps its weights in '{location}', outside its own folder. Move that file beside it."
        )
    if not path.is_file():
        remedy = "Put it beside the model." if folder else "Pass the model's path, so that the file can be found."
        raise ModelError(f"{label} keeps its weights in the data file '{base / location}', which is missing. {remedy}")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ModelError(f"The data file '{path}' {_LFS_REMEDY}")
    try:
        onnx_ir.ExternalTensor(
            path.name, 0, 0, onnx_ir.DataType.UINT8, shape=onnx_ir.Shape([0]), name="", base_dir=path.parent
        ).numpy()
    except ValueError as error:
        raise ModelError(f"The data file '{path}' cannot be used: {error} Copy it beside the model.") from None
    return path


def weight_bytes(model: onnx_ir.Model) -> int:
    return sum(value.const_value.nbytes for value in _initializers(model) if value.const_value is not None)


def to_proto(model: onnx_ir.Model) -> onnx.ModelProto:
    """The model with all its weights inside."""
    if (size := weight_bytes(model)) > LARGEST_PROTO:
        raise ModelError(f"The weights take {size / 1e9:.1f} GB, more than a ModelProto can hold. Pass path= instead.")
    proto = onnx_ir.serde.serialize_model(model)
    maps.restore_types(proto)
    if external_tensors(model):
        _embed_weights(model.graph, proto.graph)
    return proto


def _embed_weights(graph: onnx_ir.Graph, proto: onnx.GraphProto) -> None:
    """Walks the two together, because a name is unique only within its own graph."""
    for stored in proto.initializer:
        if isinstance(tensor := graph.initializers[stored.name].const_value, onnx_ir.ExternalTensor):
            with open(tensor.path, "rb") as file:
                file.seek(tensor.offset or 0)
                stored.raw_data = file.read(tensor.nbytes)
            stored.ClearField("external_data")
            stored.ClearField("data_location")
    for node, written in zip(graph, proto.node, strict=True):
        for attribute in written.attribute:
            if attribute.HasField("g"):
                _embed_weights(node.attributes[attribute.name].as_graph(), attribute.g)
            for index, subgraph in enumerate(attribute.graphs):
                _embed_weights(node.attributes[attribute.name].as_graphs()[index], subgraph)


def save(model: onnx_ir.Model, path: Destination) -> None:
    """Write the model, replacing `path` only once it is whole.

    Weights that were external, or are too large for one file, are streamed to `<path>.data`.
    """
    target = Path(path)
    apart = bool(external_tensors(model)) or weight_bytes(model) > LARGEST_PROTO
    data_name = f"{target.name}.data"
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
            staged = Path(scratch, target.name)
            external_data = data_name if apart else None
            onnx_ir.save(
                model, staged, "protobuf", external_data=external_data, size_threshold_bytes=_SMALL_TENSOR_BYTES
            )
            if maps.are_in(model):
                maps.restore_types(proto := onnx.load(staged, "protobuf", load_external_data=False))
                staged.write_bytes(proto.SerializeToString())
            for name in (data_name, target.name):
                if Path(scratch, name).exists():
                    os.replace(Path(scratch, name), target.with_name(name))
    except OSError as error:
        raise ModelError(f"Cannot write '{path}': {error.strerror or error}. Check the folder.") from None


def deliver(model: onnx_ir.Model, path: Destination | None) -> onnx.ModelProto | None:
    """What a public function does with a model that it made."""
    if path is None:
        return to_proto(model)
    save(model, path)
    return None


def sort(model: onnx_ir.Model) -> None:
    try:
        model.graph.sort()
    except ValueError as error:
        raise ModelError(f"The model is not valid: {error}") from None
