"""Train ONNX models on stock ONNX Runtime."""

import importlib
from types import ModuleType

from ort_ops import callbacks, losses, moved, ops, optim, rules, testing  # noqa: F401  (`moved` and `rules` register)
from ort_ops.api import add_head, fuse, grad, lower, training_model
from ort_ops.builder import Builder
from ort_ops.data.data_file import DataFile
from ort_ops.data.images import ImageFolder
from ort_ops.data.text import TextData
from ort_ops.errors import Error
from ort_ops.ir import rule
from ort_ops.passes.model.lora import LoRA
from ort_ops.ragged.offsets import offsets
from ort_ops.ragged.tensor import Ragged
from ort_ops.runtime.libraries import library_path, register
from ort_ops.runtime.session import session
from ort_ops.trainer.trainer import Trainer

__all__ = [
    "Builder",
    "DataFile",
    "Error",
    "ImageFolder",
    "LoRA",
    "Ragged",
    "TextData",
    "Trainer",
    "add_head",
    "callbacks",
    "fuse",
    "grad",
    "library_path",
    "losses",
    "lower",
    "offsets",
    "ops",
    "optim",
    "register",
    "rule",
    "session",
    "testing",
    "training_model",
]


def __getattr__(name: str) -> ModuleType:
    if name == "torch":  # imported on first use, since PyTorch is optional and slow to load
        return importlib.import_module("ort_ops.torch")
    raise AttributeError(f"module 'ort_ops' has no attribute {name!r}")
