"""Writes what a run has trained: the model, as a file or a folder, or its adapters alone."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir
import onnxruntime as ort

from ort_ops.data import labels
from ort_ops.errors import InputError, some
from ort_ops.onnx_io import files, folders, writing
from ort_ops.onnx_io.folders import Folder
from ort_ops.passes.adapt import write_back
from ort_ops.passes.model import merging, parts, peft
from ort_ops.passes.program import through_graph
from ort_ops.passes.schedule import lower
from ort_ops.trainer.run import Run

Weights = Mapping[str, np.ndarray]


def is_for_folder(folder: Folder | None, path: files.Destination | None) -> bool:
    """A model that came as a folder goes to one, unless the path names an ONNX file."""
    if folder is None or not isinstance(path, str | os.PathLike):
        return False
    return (
        Path(path).is_dir() or str(path).endswith(("/", os.sep)) or (folder.was_given and Path(path).suffix != ".onnx")
    )


def check_destination(folder: Folder | None, path: files.Destination | None, inputs: list[str], remedy: str) -> None:
    if folder is not None and path is not None and is_for_folder(folder, path):
        folders.check_destination(path, folder, inputs, remedy)
    elif folder is not None and len(folder.models) > 1:
        raise InputError(f"The model is several files, {some(folder.models)}. Export it to a folder.")
    elif path is not None:
        writing.check_destination(path, inputs, remedy)


def _trained(run: Run, weights: Weights, path: files.Destination | None, overwrite: bool) -> onnx_ir.Model:
    check_destination(run.folder, path, [] if overwrite else run.sources, ", or pass overwrite=True")
    if path is not None:
        written = (
            [Path(path, name) for name in run.folder.models]
            if run.folder and is_for_folder(run.folder, path)
            else [path]
        )
        if any(writing.overwritten(each, run.sources) for each in written):
            files.load_to_memory(run.model)  # its frozen weights are about to go
    model = run.model.clone()
    write_back(model, run.adaptation, weights)
    if run.labels is not None:
        model.metadata_props[labels.METADATA_KEY] = json.dumps(run.labels)
    return model


def _deliver(run: Run, whole: onnx_ir.Model, path: files.Destination | None) -> Any:
    models = parts.split(whole) or {run.folder.models[0] if run.folder else "": whole}
    models = {name: through_graph(each) if lower.uses_our_operators(each) else each for name, each in models.items()}
    if run.folder is not None and path is not None and is_for_folder(run.folder, path):
        return folders.write(path, models, run.folder.side_files)
    return files.deliver(next(iter(models.values())), path)


def model(run: Run, weights: Weights, path: files.Destination | None, overwrite: bool, merge: bool | None) -> Any:
    trained = _trained(run, weights, path, overwrite)
    merging.merge_adapters(trained, run.adapters, weights, merge)
    return _deliver(run, trained, path)


def adapter(
    run: Run, weights: Weights, path: files.Destination, form: str, base: files.Destination | bool
) -> Path | None:
    if form not in ("onnx", "peft"):
        raise InputError(f"format is {form!r}, but must be 'onnx' or 'peft'.")
    if not run.adapters:
        raise InputError("This run has no adapters. Train with `lora`, or export the whole model.")
    if others := weights.keys() - {name for each in run.adapters for name in each.weights}:
        raise InputError(f"{some(sorted(others))} trained too, which adapters cannot hold. Export the whole model.")
    if form == "peft":
        found = merging.by_module(run.model, run.adapters, weights)
        kind = None if run.folder is None else run.folder.setting("type")
        written = peft.to_files(found, run.adapters[0].dropout, kind)
        folders.check_destination(path, Folder([], written), ())
        folders.write(path, {}, written)
        return None
    writing.check_destination(path, run.sources)
    usual = Path(path).with_suffix(".base" if run.folder and run.folder.was_given else ".base.onnx")
    target = usual if base is True else None if base is False else base
    switchable = run.model.clone() if target is None else _trained(run, weights, target, False)
    arrays = merging.make_switchable(switchable, run.adapters, weights)
    if target is not None:
        _deliver(run, switchable, target)
    writing.write_bytes(Path(path), _adapter_file(arrays))
    return None if target is None else Path(target)


def _adapter_file(arrays: Weights) -> bytes:
    file, kept = ort.AdapterFormat(), {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    file.set_parameters(
        {
            name: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, int(onnx_ir.DataType.from_numpy(array.dtype)))
            for name, array in kept.items()
        }
    )
    with tempfile.TemporaryDirectory(prefix="ort-ops-") as scratch:
        file.export_adapter(str(staged := Path(scratch, "adapter")))
        return staged.read_bytes()
