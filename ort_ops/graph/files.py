"""Reads and writes model files, leaving external weights on disk."""

import mmap
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ort_ops.errors import ModelError

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto
Destination = str | os.PathLike[str]

LARGEST_PROTO = 2**31 - 2**26  # protobuf's limit, less room for the graph itself
_SMALL_TENSOR_BYTES = 1024  # shape inference reads these, so they stay in the model file
_LFS_POINTER = b"version https://git-lfs"
_LFS_REMEDY = "is a Git LFS pointer, not the data it stands for. Run `git lfs pull`, or download the file itself."


def load(source: ModelSource) -> ir.Model:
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
    if proto.graph.sparse_initializer:
        raise ModelError(f"{label} has sparse initializers, which are not supported. Make them dense.")
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(f"{label} is not a valid ONNX model: {cause}") from None
    _locate_external_data(model, label, folder, real_folder)
    return model


def _parse(data: bytes, label: str) -> onnx.ModelProto:
    if data.startswith(_LFS_POINTER):
        raise ModelError(f"{label} {_LFS_REMEDY}")
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError:
        raise ModelError(
            f"{label} is truncated, or not an ONNX model ({len(data)} bytes). Download or export it again."
        ) from None


def _initializers(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.initializers.values()


def page_out(model: ir.Model) -> None:
    """Let go of the memory that reading external weights has filled. They are read again when needed."""
    for tensor in external_tensors(model):
        if tensor.raw is not None and hasattr(mmap, "MADV_DONTNEED"):
            tensor.raw.madvise(mmap.MADV_DONTNEED)


def external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    return [value.const_value for value in _initializers(model) if isinstance(value.const_value, ir.ExternalTensor)]


def _locate_external_data(model: ir.Model, label: str, folder: Path | None, real_folder: Path | None) -> None:
    found: dict[str, Path] = {}

    def located(tensor: ir.ExternalTensor, in_memory: bool) -> ir.TensorProtocol:
        location = str(tensor.location)
        if location not in found:
            found[location] = _data_file(location, label, folder, real_folder)
        path, offset = found[location], tensor.offset or 0
        if (size := path.stat().st_size) < offset + tensor.nbytes:
            raise ModelError(
                f"The data file '{path}' is truncated: it has {size} bytes, but '{tensor.name}' ends at byte "
                f"{offset + tensor.nbytes}. Download or export it again."
            )
        moved = ir.ExternalTensor(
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
        return ir.Tensor(np.array(moved.numpy()), tensor.dtype, name=tensor.name, metadata_props=moved.metadata_props)

    for value in _initializers(model):
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = located(value.const_value, in_memory=False)
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, located(attribute.value, in_memory=True))


def _data_file(location: str, label: str, folder: Path | None, real_folder: Path | None) -> Path:
    base = folder or Path.cwd()
    path = (base / location).resolve()
    # A download cache links both files into one other folder; anything further afield is refused.
    if not any(path.is_relative_to(allowed) for allowed in (base.resolve(), real_folder or base.resolve())):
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
        ir.ExternalTensor(
            path.name, 0, 0, ir.DataType.UINT8, shape=ir.Shape([0]), name="", base_dir=path.parent
        ).numpy()
    except ValueError as error:
        raise ModelError(f"The data file '{path}' cannot be used: {error} Copy it beside the model.") from None
    return path


def weight_bytes(model: ir.Model) -> int:
    return sum(value.const_value.nbytes for value in _initializers(model) if value.const_value is not None)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model with all its weights inside."""
    if (size := weight_bytes(model)) > LARGEST_PROTO:
        raise ModelError(f"The weights take {size / 1e9:.1f} GB, more than a ModelProto can hold. Pass path= instead.")
    proto = ir.serde.serialize_model(model)
    external = {tensor.name: tensor for tensor in external_tensors(model)}
    graphs = [proto.graph] if external else []
    for graph in graphs:
        graphs.extend(attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g"))
        for stored in graph.initializer:
            if stored.data_location == onnx.TensorProto.EXTERNAL:
                tensor = external[stored.name]
                with open(tensor.path, "rb") as file:
                    file.seek(tensor.offset or 0)
                    stored.raw_data = file.read(tensor.nbytes)
                stored.ClearField("external_data")
                stored.ClearField("data_location")
    return proto


def save(model: ir.Model, path: Destination) -> None:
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
            ir.save(model, staged, "protobuf", external_data=external_data, size_threshold_bytes=_SMALL_TENSOR_BYTES)
            for name in (data_name, target.name):
                if Path(scratch, name).exists():
                    os.replace(Path(scratch, name), target.with_name(name))
    except OSError as error:
        raise ModelError(f"Cannot write '{path}': {error.strerror or error}. Check the folder.") from None


def deliver(model: ir.Model, path: Destination | None) -> onnx.ModelProto | None:
    """What a public function does with a model that it made."""
    if path is None:
        return to_proto(model)
    save(model, path)
    return None
