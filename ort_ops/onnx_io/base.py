"""The files that a model was read from, so that a checkpoint can refer to their weights instead of copying them."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir

from ort_ops.errors import Error, InputError
from ort_ops.onnx_io import files, folders, writing
from ort_ops.onnx_io.export import renamed

_ORIGIN = "ort_ops.origin"  # in a tensor's `meta`: the number of its file, and its name there
_SMALLEST_SPARED = 1024  # bytes


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamps(paths: Sequence[str]) -> list[tuple[int, int, int] | None]:
    stats = (os.stat(path) if os.path.exists(path) else None for path in paths)
    return [stat and (stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]


@dataclass
class Base:
    source: Path  # a folder, or a model's file
    models: list[str]  # within the folder
    paths: list[str]  # of the models and their data
    stamps: list[Any]

    @staticmethod
    def load(source: Path, names: Sequence[str]) -> tuple[Base, list[onnx_ir.Model]]:
        """The models in these files of a folder, or else the one in `source`."""
        located = [source / name for name in names] if source.is_dir() else [source]
        models = list(map(files.load, located))
        for number, model in enumerate(models):
            for name, value in model.graph.initializers.items():
                if value.const_value is not None:
                    value.const_value.meta[_ORIGIN] = number, name
        paths = list(
            dict.fromkeys(path for pair in zip(located, models, strict=True) for path in writing.files_of(*pair))
        )
        return Base(source.absolute(), list(names), paths, _stamps(paths)), models

    @property
    def is_unchanged(self) -> bool:
        return _stamps(self.paths) == self.stamps

    @cached_property
    def digests(self) -> list[str]:
        return sorted(digest(Path(path)) for path in self.paths)

    def reference(self, model: onnx_ir.Model, holder: Path) -> dict[str, Any]:
        """What a file in the folder `holder` notes in place of the model's tensors that are still the base's."""
        tensors = {name: value.const_value for name, value in model.graph.initializers.items()}
        return {
            "path": str(self.source),
            "relative_path": os.path.relpath(self.source, holder),
            "models": self.models,
            "sha256": self.digests,
            "tensors": {
                name: list(tensor.meta[_ORIGIN])
                for name, tensor in tensors.items()
                if tensor is not None and _ORIGIN in tensor.meta and tensor.nbytes > _SMALLEST_SPARED
            },
        }


def without_tensors(model: onnx_ir.Model, reference: dict[str, Any]) -> onnx_ir.Model:
    """A copy in which the tensors that are referred to are empty."""
    model = model.clone()
    for name in reference["tensors"]:
        value = model.graph.initializers[name]
        assert value.const_value is not None
        value.const_value = onnx_ir.tensor([], onnx_ir.DataType.FLOAT, name=name)
        value.type = value.shape = None
    return model


class BaseError(InputError):
    """The base that a checkpoint refers to is gone, or is no longer the same."""


def restore_tensors(model: onnx_ir.Model, reference: dict[str, Any], holder: Path, given: Path | None) -> Base:
    places = (
        [given] if given else [Path(os.path.normpath(holder / reference["relative_path"])), Path(reference["path"])]
    )
    if not all(map(folders.is_inside, reference["models"])):
        raise ValueError("it names models outside the base's folder")
    remedy = "Pass a copy of the original as `base` to Trainer.load."
    problem = f"is missing from '{places[-1]}'"
    for place in dict.fromkeys(each for each in places if each.exists()):
        try:
            base, models = Base.load(place, reference["models"])
        except Error as error:
            problem = f"in '{place}' has changed, and cannot be read: {str(error).rstrip('.')}"
            continue
        problem = f"in '{place}' has changed since the checkpoint was saved"
        if base.digests == reference["sha256"]:
            for name, (number, original) in reference["tensors"].items():
                value, tensor = model.graph.initializers[name], models[number].graph.initializers[original].const_value
                assert tensor is not None
                value.const_value, value.dtype, value.shape = renamed(tensor, name), tensor.dtype, tensor.shape
                value.const_value.meta[_ORIGIN] = number, original
            return base
    raise BaseError(f"The checkpoint '{holder}' holds only what was trained, and its base model {problem}. {remedy}")
